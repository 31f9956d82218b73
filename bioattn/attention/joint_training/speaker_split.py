"""Separate the training speakers from the test speakers, so that a network is tested on new voices."""

from collections.abc import Sequence
from dataclasses import fields, replace
from numbers import Integral
from typing import Any

import numpy as np

from bioattn._core.errors import InputError, format_names, format_option
from bioattn._core.validation import as_list, validate_integer
from bioattn.corpora import Corpus, SoundFormat, load_corpus
from bioattn.corpora.splitting.groups import compute_tie_ids
from bioattn.corpora.splitting.split import compute_shuffle_keys
from bioattn.models.backbone import Backbone
from bioattn.models.frontends import LogMel
from bioattn.models.leakage import HeldOutCorpus
from bioattn.models.loading import Model, is_audio_cnn_name
from bioattn.paradigms.cue_sampler import find_uncueable_categories

MIN_SPEAKERS = 3
"""On each side of the split, since a trial without the cued speaker mixes two others."""


def hold_out(corpus: Corpus | str, speakers: int | Sequence[str], *, seed: int = 0) -> tuple[Corpus, Corpus]:
    """Split a corpus into training speakers and held-out speakers.

    Args:
        corpus: Recordings: a `Corpus`, or a name or path that `load_corpus` takes.
        speakers: The names of the speakers to hold out, or their number. A number is sampled from the
            speakers with enough clips to be cued, and a larger sample contains every smaller one.
        seed: The seed of that sample; 0 by default.

    Returns:
        The training corpus and the held-out corpus. A duplicate of a held-out clip is in neither. The
        held-out corpus rejects a network that bioattn trained on its speakers, in any corpus.

    Examples:
        >>> training, held_out = hold_out("voices", 3)
        >>> len(training.categories), len(held_out.categories)
        (5, 3)
    """
    corpus = load_corpus(corpus, modality="audio")
    if isinstance(speakers, Integral):
        cueable = np.setdiff1d(corpus.categories, find_uncueable_categories(corpus))
        if validate_integer("speakers", speakers, 0) > len(cueable):
            raise InputError(f"only {len(cueable)} speakers of {corpus.name} have enough clips to hold out")
        shuffle_keys = compute_shuffle_keys(cueable, str(validate_integer("seed", seed, 0)))
        names = set(cueable[np.argsort(shuffle_keys)[: int(speakers)]])
    else:
        names = {corpus.find_category(name) for name in as_list(speakers)}
    if not MIN_SPEAKERS <= len(names) <= len(corpus.categories) - MIN_SPEAKERS:
        raise InputError(
            f"hold out at least {MIN_SPEAKERS} speakers and leave {MIN_SPEAKERS} to train on; "
            f"got {len(names)} of the {len(corpus.categories)} in {corpus.name}"
        )
    items, tie_ids = corpus.items, compute_tie_ids(corpus.items)
    is_held_out = items["category"].isin(names).to_numpy()
    training_items = items[~np.isin(tie_ids, tie_ids[is_held_out])]
    training = replace(corpus, name=f"{corpus.name} less {len(names)} speakers", items=training_items)
    attributes = {field.name: getattr(corpus, field.name) for field in fields(corpus)}
    return training, HeldOutCorpus(**attributes | {"items": items[is_held_out]})


def load_training_corpora(train_data: Sequence[Any], test_corpus: Corpus) -> list[Corpus]:
    """Load `train_data`, which must cover the words of `test_corpus` and share no clip or speaker with it."""
    corpora = [load_corpus(data, modality="audio") for data in train_data]
    test_fingerprints, option = test_corpus.remember(test_corpus.items), format_option("train_data")
    for corpus in corpora:
        if bool(corpus.report_word) != bool(test_corpus.report_word):
            raise InputError(f"{option} {corpus.name} must be audio with the labels of {test_corpus.name}")
        if (is_shared := corpus.recognise(test_fingerprints)).any():
            raise InputError(
                f"{option} {corpus.name} shares clips with {test_corpus.name}, which is held out; "
                f"remove {format_names(corpus.items['id'][is_shared])}"
            )
        if shared_speakers := set(corpus.categories) & set(test_corpus.categories):
            raise InputError(
                f"the speaker {min(shared_speakers)} is in both {option} and {format_option('data')}; "
                "leave one out, or rename one if they are different people"
            )
    if label := test_corpus.report_word:
        training_words = set().union(*(corpus.items["report"] for corpus in corpora))
        if missing_words := set(test_corpus.items["report"]) - training_words:
            raise InputError(f"the speakers to train on have no clip of the {label} {min(missing_words)}")
    return corpora


def adapt_frontend_for_new_speakers(model: Model, backbone: Backbone, corpora: Sequence[Corpus]) -> Backbone:
    """If `model` names the audio CNN, return `backbone` with half as many, longer frames, to halve cost."""
    # If any corpus was recorded at 8 kHz, limit all to 4 kHz, so that bandwidth identifies no corpus.
    if not is_audio_cnn_name(model):
        return backbone
    assert isinstance(backbone.frontend, LogMel)
    rate = 8000 if any(map(_is_narrowband, corpora)) else 16_000
    frontend = replace(backbone.frontend, rate=rate, window=rate * 48 // 1000, hop=rate // 32)
    return backbone.changed(frontend=frontend)


def _is_narrowband(corpus: Corpus) -> bool:
    """Return whether most of 15 evenly spaced clips of `corpus` have almost no power above 4 kHz."""
    sound_format, high_fractions = SoundFormat(16_000), []
    for clip in corpus.read(np.linspace(0, len(corpus.items) - 1, 15).astype(int).tolist(), sound_format):
        power = np.abs(np.fft.rfft(clip * np.hanning(len(clip)))) ** 2
        frequencies = np.fft.rfftfreq(len(clip), 1 / sound_format.rate)
        high_fractions.append(power[frequencies > 4400].sum() / power.sum())
    return bool(np.median(high_fractions) < 1e-6)
