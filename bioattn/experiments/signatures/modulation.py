"""Response modulation: attention raises the response to a stimulus, and more so along the hierarchy."""

import functools
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np
from scipy.optimize import brentq

from bioattn._core.errors import ActivityOverflowError
from bioattn.experiments.signatures import response_metrics
from bioattn.experiments.signatures.base import Signature
from bioattn.experiments.signatures.context import FULL_BOX, MEASUREMENT_HALF, LayerArrays, Setup
from bioattn.experiments.signatures.jackknife import Interval, groupings
from bioattn.experiments.signatures.reference_values import compute_size_range, select_published
from bioattn.experiments.signatures.verdicts import MIN_EFFECT, POSITIVE_RANGE, DoesNotApply, Value
from bioattn.paradigms.image_displays import Array

MODULATION_MEASURE = "attended ÷ ignored − 1"
GROWTH_RANGE = (MIN_EFFECT / 2, math.inf)
"""A small change in the modulation index is half the change in the ratio."""
BRACKET_FACTORS = (1, 4, 16, 64)
"""Multiples of the setup's β that `match_modulation` tries in turn as the far end of its bracket."""
SEARCH_PASSES = 10
"""The approximate number of stimuli per target that `match_modulation` presents."""


class Modulation(Signature):
    """One item is presented. The cue names its category and place, or another category and place."""

    def measure(self, setup: Setup) -> Iterator[Value]:
        """Yield attended ÷ ignored − 1 at each layer, and the growth of the modulation index with depth."""
        indices, groups, withheld = _measure_indices(setup)

        def estimate(layer: str) -> Interval:
            return response_metrics.estimate_ratio(indices[layer], groups).mapped(lambda ratio: ratio - 1)

        size = compute_size_range(select_published("modulation", MODULATION_MEASURE))
        yield from setup.by_layer(MODULATION_MEASURE, estimate, POSITIVE_RANGE, size=size, withheld=withheld)
        yield from setup.measure_growth("growth of the index", indices, groups, GROWTH_RANGE, withheld)


def _measure_indices(setup: Setup) -> tuple[LayerArrays, list[np.ndarray], dict[str, str]]:
    """Return each layer's (trial,) modulation indices, jackknife groupings, and notes by withheld layer."""
    if setup.observer.corpus.modality == "vision":
        pairs, box = setup.trials(Array(2), pairs=True), Array().places["top left"]
        isolated = pairs.only(0, "top left")
    else:
        pairs, box = setup.trials(pairs=True), FULL_BOX
        isolated = pairs.only(0)
    attended = setup.responses(isolated, within=box)
    ignored = setup.responses(isolated.with_cues(pairs.labels("category")[:, 1], item=1), within=box)
    is_silenced = response_metrics.is_any_site_silenced(setup.attended, ignored, attended)
    indices, withheld = {}, {}
    for layer in setup.recorded:
        # A trial's index is the median over the units that prefer its item.
        units = response_metrics.select_preferring_units(setup.tuning(layer).loc[isolated.cues].to_numpy())
        indices[layer] = response_metrics.compute_median_index(attended[layer], ignored[layer], units)
        if is_silenced or response_metrics.is_saturated(indices[layer]):
            withheld[layer] = response_metrics.SILENCED_NOTE
    return indices, groupings(pairs, 2), withheld


def match_modulation(setup: Setup, modulation: float) -> float:
    """Return the β at which attended ÷ ignored − 1 equals `modulation` at `setup.judged`, or else NaN."""
    if setup.judged is None:
        return math.nan
    target_index = modulation / (2 + modulation)

    @functools.cache
    def measure_index_error(beta: float) -> float:
        """Return the mean modulation index at `beta`, minus the target index."""
        if beta == 0:
            return -target_index
        search_setup = setup.copy_with_beta(beta)
        search_setup.half = 1 - MEASUREMENT_HALF  # the test items that no signature is measured on
        indices_by_layer, *_ = _measure_indices(search_setup)
        indices = indices_by_layer[setup.recorded[-1]]
        return (float(np.nanmean(indices)) if np.isfinite(indices).any() else 0) - target_index

    max_beta = max(1, abs(setup.beta)) if setup.observer.mechanism.full_at_one else math.inf
    bounds = np.clip(np.multiply(BRACKET_FACTORS, setup.beta), -max_beta, max_beta).tolist()
    with suppress(DoesNotApply, ActivityOverflowError):
        for near, far in pairwise([0.0, *bounds]):
            if measure_index_error(far) >= 0:
                return float(f"{brentq(measure_index_error, near, far, rtol=0.02):.3g}")
    return math.nan
