"""Spatial attention: f = +1 in the cued region and −1 elsewhere.

In an array, the region is a cell. In a mixture, it is the half of the time that holds the voice, the quarter
of the frequency axis to which the cued speaker is most tuned, or both. On a trial with no target it is a
distractor's region. It never depends on which item is there, since that would reveal the answer.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from bioattn._core.cache import Arrays, load_or_compute
from bioattn._core.cache_keys import build_cache_key
from bioattn._core.errors import InputError, format_option
from bioattn.attention.mechanisms.source import Source, check_axis
from bioattn.attention.tuning import tuning_values
from bioattn.models.backbone import Backbone
from bioattn.models.sites import Site
from bioattn.paradigms.paradigm import Paradigm
from bioattn.paradigms.trials import Trials

if TYPE_CHECKING:
    from bioattn.attention.observer import Observer

BAND_COUNT = 4


class Spatial(Source):
    """The same f in every channel. A unit on an edge of the cued box gets f in proportion to its overlap."""

    by_trial = True
    full_at_one = True
    has_parameters = False
    varies_over_grid = True

    def check(self, backbone: Backbone, sites: Sequence[Site], paradigm: Paradigm, trials: Trials) -> None:
        """Raise an InputError unless `sites` and `trials` have locations, and the task does not ask them."""
        super().check(backbone, sites, paradigm, trials)
        if backbone.frontend.modality == "audio" and not self.axes:
            check_axis("spatial, unlike spatial-time,", "freq", backbone, sites)
        if flat_names := [site.name for site in sites if not site.axes]:
            raise InputError(
                f"spatial needs maps with rows and columns, unlike {', '.join(flat_names)}; "
                "if those are a transformer's patches, declare them with Backbone(patches=(rows, columns))"
            )
        if paradigm.task.asks_place:
            remedy = f"use {format_option('task', 'detection')}"
            raise InputError(f"spatial attention gives away the answer to {paradigm.question}; {remedy}")
        self._get_boxes(trials)  # raises if the display has no locations

    def values(self, observer: "Observer", site: Site, trials: Trials) -> np.ndarray:
        """Return f, from −1 outside the cued box to +1 inside, as (trial, 1, [row,] column)."""
        boxes = self._get_boxes(trials)
        if "freq" in site.axes and self.axes != "time":
            band = observer.remember("bands", lambda: _find_preferred_bands(observer))[trials.cue]
            boxes[:, :2] = band / BAND_COUNT, (band + 1) / BAND_COUNT
        top, bottom, left, right = boxes.T
        column_overlap = _compute_overlap(left, right, site.grid[-1])[:, None]
        if site.axes == ("time",):
            return 2 * column_overlap - 1
        overlap = _compute_overlap(top, bottom, site.grid[0])[:, :, None] * column_overlap
        return 2 * overlap[:, None] - 1

    def _get_boxes(self, trials: Trials) -> np.ndarray:
        """Return (trial, 4) cued (top, bottom, left, right) fractions; for `spatial-freq`, the whole map."""
        return np.tile([0.0, 1, 0, 1], (len(trials), 1)) if self.axes == "freq" else trials.boxes


def _compute_overlap(start: np.ndarray, stop: np.ndarray, size: int) -> np.ndarray:
    """Return the (trial, unit) fraction of each of `size` units inside [`start`, `stop`], on a 0–1 axis."""
    edges = np.arange(size)
    overlap = np.minimum(stop[:, None] * size, edges + 1) - np.maximum(start[:, None] * size, edges)
    return overlap.clip(0, 1)


def _find_preferred_bands(observer: "Observer") -> pd.Series:
    """Return, by speaker, the index of the frequency band with the highest tuning value on the fit clips."""
    trials = observer.clean_fit

    def measure_levels() -> Arrays:
        batches = observer.network.split_batches(len(trials))
        spectrograms = (observer.backbone.frontend.depict(trials[rows].render()) for rows in batches)
        spectra = torch.cat([torch.from_numpy(batch).mean(2) for batch in spectrograms])
        levels = [band.mean(1) for band in spectra.tensor_split(BAND_COUNT, dim=1)]
        return {"levels": torch.stack(levels, dim=1).numpy()}

    cache_key = build_cache_key("observer", network=observer.cache_key, band_trials=trials.key)
    levels = load_or_compute("responses", cache_key, measure_levels)["levels"]
    return tuning_values(levels, trials.cues).idxmax(axis=1)
