"""Record the items that a network was trained on, to prevent testing it on those items or speakers.

The record is an attribute of each module, so it follows any submodule into copies, pickles and other models.
It is also written to the metadata of a `state_dict`, where it adds no key that a strict load would reject.
For formats that drop that metadata, and modules without the load hook, the cache stores it by weight hash.
"""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from bioattn._core import cache
from bioattn._core.errors import InputError, format_names
from bioattn.corpora import Corpus
from bioattn.corpora.splitting.groups import FingerprintSet
from bioattn.models.tracing.graph_hash import hash_weight_sample

RECORD_ATTRIBUTE = "bioattn_training_items"


class HeldOutCorpus(Corpus):
    """A corpus of the speakers that `hold_out` excluded from training."""


@dataclass(frozen=True, eq=False)
class TrainingRecord(FingerprintSet):
    """The items and speakers of one training run."""

    speakers: tuple[str, ...] = ()
    is_held_out: bool = False
    """Whether the training corpus was itself a `HeldOutCorpus`, which makes the overlap intentional."""

    @cached_property
    def as_json(self) -> str:
        """The record without its near-duplicate fingerprints, which can be larger than the network."""
        return json.dumps([self.modality, list(self.fingerprints), self.speakers, self.is_held_out])

    @staticmethod
    @lru_cache(8)  # so that all the modules of a model share one record
    def from_json(text: str) -> "TrainingRecord":
        """Rebuild a record from its `as_json` text, with empty near-duplicate fingerprints."""
        modality, item_hashes, speakers, is_held_out = json.loads(text)
        return TrainingRecord(modality, dict.fromkeys(item_hashes, b""), tuple(speakers), is_held_out)


def record_training_items(model: nn.Module, corpus: Corpus, items: pd.DataFrame) -> None:
    """Record, on `model`'s modules and in the cache, that it was trained on `items`, rows of `corpus`."""
    speakers = items["category"].unique() if corpus.modality == "audio" else []
    if "original" in items:  # pooled speakers are named corpus/speed/speaker
        speakers = {name.split("/", 2)[-1] for name in speakers}
    fingerprints = corpus.remember(items).fingerprints
    record = TrainingRecord(corpus.modality, fingerprints, tuple(speakers), isinstance(corpus, HeldOutCorpus))
    for module in model.modules():
        _set_records(module, (*_get_records(module), record))
    text = json.dumps([record.as_json for record in _find_records(model)])
    arrays = {"json": np.frombuffer(text.encode(), np.uint8)}
    cache.load_or_compute("training", hash_weight_sample(model), lambda: arrays)


def copy_training_records(copy: nn.Module, original: nn.Module) -> None:
    """Attach the training records of `original` to its `copy`, before training changes the weights."""
    records = tuple(_find_records(original))
    for module in copy.modules():
        _set_records(module, records)


def clear_training_records(model: nn.Module) -> None:
    """Clear the training records of `model` as its weights are reset. Loading a state restores them."""
    for module in model.modules():
        _set_records(module, ())


def check_training_leakage(model: nn.Module, name: str, corpus: Corpus) -> None:
    """Raise an InputError if `model`, called `name`, was trained on test items or held-out speakers."""
    is_test = corpus.items["split"] == "test"
    for record in _find_records(model):
        if count := int((corpus.recognise(record) & is_test).sum()):  # duplicates count too
            raise InputError(
                f"{name} was trained on {count:,} of the {is_test.sum():,} test items of {corpus.name}, or "
                "on duplicates; test it on the Corpus that it was trained with (the seed of load_corpus "
                "determines the split), or train it on this one"
            )
        is_from_corpus = record.is_held_out and set(corpus.categories) <= set(record.speakers)
        if isinstance(corpus, HeldOutCorpus) and not is_from_corpus:
            _check_speaker_overlap(record, name, corpus)


def check_speaker_leakage(model: nn.Module, name: str, corpus: Corpus) -> None:
    """Raise an InputError if `model`, called `name` in the message, was trained on a speaker of `corpus`."""
    for record in _find_records(model):
        _check_speaker_overlap(record, name, corpus)


def _check_speaker_overlap(record: TrainingRecord, name: str, corpus: Corpus) -> None:
    """Raise an InputError if model `name`'s `record` has a speaker of `corpus`, by name or by a clip."""
    speakers = corpus.items["category"]
    if len(overlap := speakers[corpus.recognise(record) | speakers.isin(record.speakers)].unique()):
        raise InputError(
            f"{name} was trained on {format_names(overlap)}, who must be held out to test on {corpus.name}; "
            "start from a network that was not trained on them, such as the name audio-cnn, or rename "
            "speakers who only share a name"
        )


def _find_records(model: nn.Module) -> list[TrainingRecord]:
    """Return the training records on `model`'s modules, or else those cached under its weights' hash."""
    if records := [record for module in model.modules() for record in _get_records(module)]:
        return list(dict.fromkeys(records))
    arrays = cache.load_arrays(cache.get_entry_path("training", hash_weight_sample(model)))
    return list(map(TrainingRecord.from_json, json.loads(arrays["json"].tobytes()))) if arrays else []


def _get_records(module: nn.Module) -> tuple[TrainingRecord, ...]:
    return vars(module).get(RECORD_ATTRIBUTE, ())


def _set_records(module: nn.Module, records: tuple[TrainingRecord, ...]) -> None:
    """Replace `module`'s training records, and register its `state_dict` hooks on first use."""
    if RECORD_ATTRIBUTE not in vars(module):
        module.register_state_dict_post_hook(_save_records)
        module.register_load_state_dict_pre_hook(_load_records)
    setattr(module, RECORD_ATTRIBUTE, records)


def _save_records(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """State-dict hook: write `module`'s training records to `metadata` as JSON."""
    metadata[RECORD_ATTRIBUTE] = [record.as_json for record in _get_records(module)]


def _load_records(module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """Load hook: add the training records in `metadata` that `module` does not have yet."""
    existing = {record.as_json for record in _get_records(module)}
    new_texts = [text for text in metadata.get(RECORD_ATTRIBUTE, ()) if text not in existing]
    _set_records(module, (*_get_records(module), *map(TrainingRecord.from_json, new_texts)))
