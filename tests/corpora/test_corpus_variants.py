import numpy as np
import pandas as pd
import pytest
from corpus_variants import CATEGORIES, RATE, SPEAKERS, VARIANTS, make_items, write_corpus

from bioattn.corpora import ImageFormat, SoundFormat, load_corpus

FORMATS = {"audio": SoundFormat(), "vision": ImageFormat(32, crop=0.875)}


@pytest.fixture(scope="module")
def clean_corpora(tmp_path_factory):
    return {
        modality: load_corpus(write_corpus(tmp_path_factory.mktemp(modality), modality))
        for modality in VARIANTS
    }


def test_load_corpus_reads_clean_recordings(clean_corpora):
    corpus = clean_corpora["audio"]
    assert (corpus.modality, corpus.category_word, corpus.report_word) == ("audio", "speaker", "word")
    assert corpus.categories == list(SPEAKERS)
    assert list(corpus.items) == ["id", "category", "report", "split", "half", "digest", "seconds", "sex"]
    expected = {f"{item.category}/{item.stem}.wav": item for item in make_items("audio")}
    assert set(corpus.items["id"]) == set(expected)
    for row in corpus.items.itertuples():
        item = expected[row.id]
        assert (row.category, row.report, row.seconds) == (item.category, item.word, len(item.content) / RATE)
        np.testing.assert_array_equal(corpus.decode(row.Index, SoundFormat(RATE)), item.content / 32768)


def test_load_corpus_reads_clean_images(clean_corpora):
    corpus = clean_corpora["vision"]
    assert (corpus.modality, corpus.category_word, corpus.report_word) == ("vision", "category", None)
    assert corpus.categories == list(CATEGORIES)
    assert list(corpus.items) == ["id", "category", "split", "half", "digest"]
    expected = {f"{item.category}/{item.stem}.png": item.content for item in make_items("vision")}
    for row in corpus.items.itertuples():
        np.testing.assert_array_equal(corpus.decode(row.Index, ImageFormat(40)), expected[row.id][:, 8:48])


@pytest.mark.parametrize(
    ("modality", "variant"),
    [(modality, variant) for modality in VARIANTS for variant in VARIANTS[modality][1:]],
)
def test_load_corpus_is_invariant_to_lossless_variants(clean_corpora, tmp_path, modality, variant):
    expected, corpus = clean_corpora[modality], load_corpus(write_corpus(tmp_path, modality, variant))
    pd.testing.assert_frame_equal(corpus.items.drop(columns="id"), expected.items.drop(columns="id"))
    for attribute in ("name", "modality", "category_word", "report_word", "notes"):
        assert getattr(corpus, attribute) == getattr(expected, attribute)
    rows, item_format = corpus.items.index, FORMATS[modality]
    for actual_array, expected_array in zip(
        corpus.read(rows, item_format), expected.read(rows, item_format), strict=True
    ):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)
