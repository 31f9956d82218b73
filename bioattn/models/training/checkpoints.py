"""Periodic checkpoints in the cache, from which interrupted training resumes."""

import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bioattn._core import cache
from bioattn._core.devices import wrap_out_of_memory_errors

MIN_INTERVAL_SECONDS = 5.0  # a shorter training run saves no checkpoint
MAX_TIME_FRACTION = 0.01  # of training time, spent on saving


class Checkpoint:
    """The checkpoint file of one training run, and the time when it should next be saved."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._due_time = time.monotonic() + MIN_INTERVAL_SECONDS

    def load(self) -> dict[str, Any] | None:
        """Load the last saved state onto the CPU, or return None if the file is missing or corrupt."""
        if (saved := cache.load_arrays(self.path)) is None:
            return None
        return torch.load(io.BytesIO(saved["state"].data), map_location="cpu", weights_only=True)

    def is_due(self) -> bool:
        """Return whether enough time has passed to save the next checkpoint."""
        return time.monotonic() >= self._due_time

    def save(self, state: dict[str, Any]) -> None:
        """Save `state` atomically, and schedule the next checkpoint."""
        start = time.monotonic()
        torch.save(state, buffer := io.BytesIO())
        cache.save_arrays(self.path, {"state": np.frombuffer(buffer.getbuffer(), np.uint8)})
        end = time.monotonic()
        self._due_time = end + max(MIN_INTERVAL_SECONDS, (end - start) / MAX_TIME_FRACTION)


def run_cached_training(kind: str, key: str, train: Callable[[Checkpoint], cache.Arrays]) -> cache.Arrays:
    """Load the cache entry `kind`/`key`, or compute it with `train(checkpoint)` and delete the checkpoint."""
    path = cache.get_entry_path("checkpoints", key)
    with wrap_out_of_memory_errors():
        arrays = cache.load_or_compute(kind, key, lambda: train(Checkpoint(path)))
    with cache.suppress_read_only_errors():
        path.unlink(missing_ok=True)
    return arrays
