"""Record activations during forward passes, reducing each batch at once to limit memory use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bioattn._core.cache import Arrays
from bioattn._core.cache_keys import hash_values
from bioattn._core.precision import enforce_strict_arithmetic
from bioattn.models.backbone import Outputs
from bioattn.models.engine.batch_scoring import Modulation, build_edits
from bioattn.models.engine.eager_executor import EagerExecutor, PassState, duplicate_single_item
from bioattn.models.sites import Site
from bioattn.models.tracing.hooks import Edit

MAX_REDUCTION_UNITS = 2**20
BEFORE_EDIT_SUFFIX = "_before"
"""Appended to a site's point to name its activations before its own edit."""

Reduce = Callable[[Site, Tensor], Tensor]
"""Maps a site's activations to the values to record. Axis 0 remains the item axis."""


@dataclass(eq=False)
class ActivationCache:
    """Unattended passes paused at a point, for stimuli that one executor runs repeatedly."""

    budget_fraction: float = 0.25
    """Its share of the executor's `cache_budget_bytes`: small, since one mechanism repeats few stimuli."""
    _states: dict[tuple[str, str], PassState] = field(default_factory=dict, repr=False)
    _used_bytes: int = 0

    def get_state(self, executor: EagerExecutor, stimuli: np.ndarray, point: str) -> PassState:
        """Return the unattended pass of a batch of `stimuli` up to `point`, computing it on a cache miss."""
        if (key := (hash_values(stimuli), point)) in self._states:
            return self._states[key]
        state = executor.advance(executor.start(stimuli), point)
        if self._used_bytes < self.budget_fraction * executor.cache_budget_bytes:
            self._states[key] = state
            self._used_bytes += sum(getattr(value, "nbytes", 0) for value in state.values.values())
        return state


@dataclass(eq=False)
class Recorder:
    """Fills `arrays` with the reduced activations of each site, keyed by point, one row per stimulus."""

    executor: EagerExecutor
    stimulus_count: int
    sites: Sequence[Site]
    reduce: Reduce
    records_before_edit: bool = False
    activation_cache: ActivationCache | None = None
    arrays: Arrays = field(default_factory=dict)

    def split_chunks(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split the stimulus indices `rows` into chunks that are rendered and run together."""
        return np.array_split(rows, max(1, len(rows) // max(32, self.executor.batch_size)))

    def run(
        self, rows: np.ndarray, stimuli: Any, modulations: Sequence[Modulation] = (), beta: float = 0.0
    ) -> Outputs:
        """Run `stimuli` under `modulations` at `beta`, record them in `rows` of `arrays`; return outputs."""

        @torch.no_grad()
        @enforce_strict_arithmetic()
        def run_batches() -> Outputs:
            indices, states = duplicate_single_item(np.arange(len(rows))), []
            for batch_slice in self.executor.split_batches(len(indices)):
                batch = indices[batch_slice]
                edits = build_edits([modulation[batch] for modulation in modulations], beta)
                hooks = {s.point: partial(self._record_site, s, rows[batch], edits) for s in self.sites}
                state = self._start_pass(stimuli[batch], modulations)
                states.append(self.executor.resume(state, edits | hooks))
            return {name: output[: len(rows)] for name, output in self.executor.finish(states).items()}

        return self.executor.retry_on_out_of_memory(run_batches)

    def store(self, name: str, rows: np.ndarray, values: Tensor) -> None:
        """Write `values` to `rows` of `arrays[name]`. One preallocated array avoids heap fragmentation."""
        if name not in self.arrays:
            self.arrays[name] = np.empty((self.stimulus_count, *values.shape[1:]), np.float32)
        self.arrays[name][rows] = values.float().cpu().numpy()

    def _start_pass(self, stimuli: Any, modulations: Sequence[Modulation]) -> PassState:
        """Return a pass of `stimuli`: cached up to the first modulation, if no recorded site precedes it."""
        cache = self.activation_cache
        if cache and modulations and all(site.order >= modulations[0].site.order for site in self.sites):
            return cache.get_state(self.executor, stimuli, modulations[0].point)
        return self.executor.start(stimuli)

    def _record_site(self, site: Site, rows: np.ndarray, edits: dict[str, Edit], activity: Tensor) -> Tensor:
        """Return `activity` after any edit of `site` in `edits`, and record it in `rows` of `arrays`."""
        if edit := edits.get(site.point):
            if self.records_before_edit:
                self._store_reduced(site.point + BEFORE_EDIT_SUFFIX, site, rows, activity)
            activity = edit(activity)
        self._store_reduced(site.point, site, rows, activity)
        return activity

    def _store_reduced(self, name: str, site: Site, rows: np.ndarray, activity: Tensor) -> None:
        """Reduce `site`'s `activity` into `arrays[name][rows]`, in chunks: big float32 copies are slow."""
        size = max(1, MAX_REDUCTION_UNITS // activity[0].numel()) if activity.is_cpu else len(activity)
        for start in range(0, len(rows), size):
            self.store(name, rows[start : start + size], self.reduce(site, activity[start : start + size]))
