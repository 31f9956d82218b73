"""Sources that need no fitting: formulas of the responses to clean fit items, and a uniform gain."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bioattn._core.errors import InputError, format_names
from bioattn._core.plugins import wrap_user_errors
from bioattn.attention.mechanisms.source import NON_FINITE_MESSAGE, Source
from bioattn.attention.tuning import tuning_values
from bioattn.models.sites import Site
from bioattn.paradigms.trials import Trials

if TYPE_CHECKING:
    from bioattn.attention.observer import Observer


class Tuning(Source):
    """The tuning values of Lindsay and Miller (2018). Subclasses replace the formula."""

    def compute_table(self, responses: np.ndarray, categories: np.ndarray) -> pd.DataFrame:
        """Return f as (category, unit), from (item, unit) responses and their (item,) categories."""
        return tuning_values(responses, categories)

    def values(self, observer: "Observer", site: Site, trials: Trials) -> pd.Series:
        """Return the (unit,) f of the cued category, from `compute_table` of the clean fit responses."""

        def compute_site_table() -> pd.DataFrame:
            responses = observer.responses(site.name, self.axes)
            return self.compute_table(np.ascontiguousarray(responses), responses.index.to_numpy())

        code_key = observer.inspector.hash_component(self, self.name).cache_key
        return observer.remember((code_key, site), compute_site_table).loc[trials.cue]


class Uncentred(Tuning):
    """Tuning values that are never negative, so that nothing is suppressed."""

    def compute_table(self, responses: np.ndarray, categories: np.ndarray) -> pd.DataFrame:
        """Return (category, unit) magnitudes of the mean response, divided by each category's largest."""
        means = pd.DataFrame(responses.astype(float)).groupby(categories).mean().abs()
        return means.div(means.max(axis=1).replace(0, 1), axis=0)


class Formula(Tuning):
    """Wraps a user's function that has the signature of `tuning_values`, and validates its result."""

    def __init__(self, function: Callable[[np.ndarray, np.ndarray], Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", "formula").strip("<>")

    def compute_table(self, responses: np.ndarray, categories: np.ndarray) -> pd.DataFrame:
        """Call the user's function on (item, unit) `responses`; return its validated (category, unit) f."""
        with wrap_user_errors(f"the source {self.name} fails"):
            f = self.function(responses.copy(), categories.copy())
            message = (
                f"the source {self.name} must give a DataFrame with the categories as its index, and a "
                f"column for each of the {responses.shape[1]} units"
            )
            if not isinstance(f, pd.DataFrame):
                raise InputError(f"{message}; got {type(f).__name__} {getattr(f, 'shape', '')}".rstrip())
            if sorted(map(str, f.index)) != sorted(set(categories)) or f.shape[1] != responses.shape[1]:
                raise InputError(f"{message}; got shape {f.shape}, with rows {format_names(f.index, 2)}")
            f = f.astype(float).rename(index=str)
        if not np.isfinite(f.to_numpy()).all():
            raise InputError(f"the source {self.name} {NON_FINITE_MESSAGE}")
        return f.sort_index(axis=1) if set(f.columns) == set(range(f.shape[1])) else f


class Uniform(Source):
    """A control for gain that is not selective."""

    has_parameters = False

    def values(self, observer: "Observer", site: Site, trials: Trials) -> np.ndarray:
        """Return f = 1 for every channel of `site`, whatever the cue."""
        return np.ones(site.channels)
