"""Track the weights that a run trains, which are saved with its result so that a rerun can load them.

Floating-point reductions vary with the CPU model and thread count, so the cache keys trained weights by
device and code. A weights file uses portable keys instead.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from bioattn._core.cache import Arrays, load_arrays, serialize_arrays
from bioattn._core.cache_keys import build_portable_key
from bioattn._core.errors import InputError
from bioattn._core.logging import logger

MAX_BYTES = 200_000_000  # in total, per process
TOO_LARGE_NOTE = f"Weights past {MAX_BYTES // 10**6} MB are not saved, so a rerun trains some of them anew."

Weights = dict[str, Arrays]
"""The arrays of each training, by portable key."""


@dataclass
class _WeightTracker:
    """The weights that a run loaded from a file, if any, and those that it has used."""

    loaded: Weights | None
    used: Weights = field(default_factory=dict)
    byte_count: int = 0
    logged_notes: set[str] = field(default_factory=set)

    def log_note(self, note: str) -> None:
        """Log `note` unless this run already has."""
        if note not in self.logged_notes:
            self.logged_notes.add(note)
            logger.info(note)


_tracker = ContextVar[_WeightTracker | None]("weight_tracker", default=None)


@contextmanager
def track_trained_weights(path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Record the weights that the block uses, and load those in the file at `path` instead of training."""
    with _tracker.set(_WeightTracker(None if path is None else read_weights(Path(path).expanduser()))):
        yield


def load_or_train_weights(
    portable_key: str,
    train: Callable[[], Arrays],
    *code_hashes: str,
    is_valid: Callable[[Arrays], bool] = bool,
) -> Arrays:
    """Return the weights that the run's weights file holds for these keys, or else call `train`.

    `portable_key` hashes the model, items and settings; `code_hashes`, the model's calls and the user code
    that the training runs. Loaded weights are used only if they pass `is_valid`.
    """
    tracker = _tracker.get()
    if tracker is None:
        return train()
    key, loaded = build_portable_key(training=portable_key, code=code_hashes), tracker.loaded or {}
    arrays = loaded.get(key) or loaded.get(portable_key)  # keys of format 2 have no code hashes
    if arrays is None or not is_valid(arrays):
        if tracker.loaded is not None:
            tracker.log_note("This run needs weights that its weights file lacks, so it trains those anew.")
        arrays = train()
    if key not in tracker.used:
        byte_count = tracker.byte_count + sum(array.nbytes for array in arrays.values())
        if byte_count <= MAX_BYTES:
            tracker.used[key], tracker.byte_count = arrays, byte_count
        else:
            tracker.log_note(TOO_LARGE_NOTE)
    return dict(arrays)


def get_used_weights() -> Weights:
    """Return the weights that the current run has loaded or trained in this process."""
    tracker = _tracker.get()
    return dict(tracker.used) if tracker else {}


def serialize_weights(weights: Mapping[str, Arrays]) -> bytes:
    """Return the bytes of a safetensors file whose tensors are named `<portable key>/<array name>`."""
    tensors = {f"{key}/{name}": array for key, arrays in weights.items() for name, array in arrays.items()}
    return serialize_arrays(tensors)


def read_weights(path: Path) -> Weights:
    """Return a weights file's arrays by portable key and name; raise an InputError if missing or damaged."""
    arrays = load_arrays(path) if path.is_file() else None
    if arrays is None:
        raise InputError(
            f"{path} is missing or damaged; copy it with its config file or, to train anew, delete the line "
            "that names it there"
        )
    weights: Weights = {}
    for tensor_name, array in arrays.items():
        key, _, name = tensor_name.partition("/")
        weights.setdefault(key, {})[name] = array
    return weights
