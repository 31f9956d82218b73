"""The in-memory results that an observer shares with all its copies from `Observer.using`."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from bioattn.models.sites import Site
from bioattn.paradigms.paradigm import Paradigm


class CueKey(NamedTuple):
    """Identifies what is fitted for a task and a cue. A `cue` of None stands for all cues."""

    paradigm: Paradigm
    cue: str | None


class FitKey(NamedTuple):
    """Identifies the fitted parameters of the source whose code and settings hash to `source_hash`."""

    source_hash: str
    sites: tuple[Site, ...]
    paradigm: Paradigm
    cue: str | None


class LruCache:
    """Memoizes values, and evicts the least recently used while the sum of `get_size` exceeds `capacity`."""

    def __init__(self, capacity: float = math.inf, get_size: Callable[[Any], int] = lambda value: 1) -> None:
        self._capacity, self._get_size = capacity, get_size
        self._values: dict[Hashable, Any] = {}
        self._total_size = 0

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value for `key`, and call `compute` only if there is none."""
        if key in self._values:
            value = self._values.pop(key)
        else:
            value = compute()
            self._total_size += self._get_size(value)
        self._values[key] = value
        while self._total_size > self._capacity:
            self._total_size -= self._get_size(self._values.pop(next(iter(self._values))))
        return value

    def clear(self) -> None:
        self._values.clear()
        self._total_size = 0


class ObserverMemo:
    """Holds what a sweep would otherwise recompute for every batch, mechanism and layer of a cue."""

    def __init__(self, budget_bytes: float) -> None:
        self.values = LruCache()
        self.sample_trials = functools.lru_cache(16)(Paradigm.sample_trials)
        self.fit_trials = LruCache(8)
        # At four bytes each, the parameters take at most a quarter of the budget.
        self.fits = LruCache(budget_bytes / 16, lambda fit: fit[1].parameters)
        """Pairs of fitted parameters and their `FitSummary`, by `FitKey`."""
        self.paused_passes = LruCache(1)
        """By batch, the `Site.order` reached and the `PassState`, for only the `FitTrials` in use."""
        self._code_keys: dict[Paradigm, Sequence[str]] = {}

    def clear_if_edited(self, paradigm: Paradigm, code_keys: Sequence[str]) -> None:
        """Discard the results if `code_keys`, the hashes of the user's display and task, have changed."""
        if self._code_keys.setdefault(paradigm, code_keys) != code_keys:
            self._code_keys[paradigm] = code_keys
            self.sample_trials.cache_clear()
            for cache in (self.values, self.fit_trials, self.fits):
                cache.clear()
