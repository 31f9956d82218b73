"""Discover, decode, validate and split corpora of labelled images and recordings."""

from bioattn.corpora.corpus import Corpus as Corpus
from bioattn.corpora.corpus import ImageFormat as ImageFormat
from bioattn.corpora.corpus import Modality as Modality
from bioattn.corpora.corpus import SoundFormat as SoundFormat
from bioattn.corpora.discovery.imagenet import PAPER_CATEGORIES as PAPER_CATEGORIES
from bioattn.corpora.loading import load_corpus as load_corpus
from bioattn.corpora.summary import describe as describe
