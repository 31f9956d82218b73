"""Biased competition: the response to a pair is a weighted mean, and attention shifts the weights."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import trim_mean

from bioattn.experiments.signatures.base import Curve, Signature
from bioattn.experiments.signatures.context import LayerArrays, Setup
from bioattn.experiments.signatures.jackknife import NAN_INTERVAL, Interval, groupings, jackknife
from bioattn.experiments.signatures.reference_values import compute_size_range, select_published
from bioattn.experiments.signatures.verdicts import NEGATIVE_RANGE, POSITIVE_RANGE, DoesNotApply, Value

TRIM_FRACTION = 0.2
"""Trimmed from each tail, because the weights are ill-conditioned if both items drive the same units."""
MIN_SLOPE_CATEGORIES = 8
"""With fewer, a slope describes those few pairs of categories, and its sign can change with the sample."""
SLOPE_MEASURE = "slope of Δw against similarity"


class Competition(Signature):
    """Items x and y are presented alone, and superimposed with each cued in turn (Doostani et al., 2024)."""

    axis_labels = ("Selectivity: x alone − y alone", "Pair − y alone")
    passes = 4

    def measure(self, setup: Setup) -> Iterator[Value | Curve]:
        """Yield the weight shift Δw at each layer, related measures, and a curve for each cue condition."""
        pairs, layer = setup.trials(pairs=True), setup.recorded[-1]
        categories, groups = pairs.labels("category"), groupings(pairs, 2)
        cued = [setup.responses(pairs.with_cues(categories[:, item], item)) for item in (0, 1)]
        isolated = [pairs.only(item).with_cues(categories[:, item]) for item in (0, 1)]
        unattended = [setup.responses(trials, attended=False) for trials in isolated]
        try:
            attended = [setup.responses(trials) for trials in isolated]
        except DoesNotApply as error:  # the control `swapped` has no cue for an isolated item
            yield Value("Δw", NAN_INTERVAL, recorded_layer=layer, decides=True, note=str(error))
        else:
            yield from _measure_weights(setup, attended, cued, groups)
        # `Δw` uses attended isolated items, as the study did. Any gain that differs between cues then shifts
        # the weights, so the shift must also hold against unattended isolated items.
        estimate_shift = partial(_estimate_shift, unattended, cued, groups)
        yield from setup.by_layer("Δw, isolated stimuli unattended", estimate_shift, POSITIVE_RANGE)
        uncued = setup.responses(pairs, attended=False)
        for label, pair in {"x cued": cued[0], "no attention": uncued, "y cued": cued[1]}.items():
            yield _build_interaction_curve(label, unattended[0][layer], unattended[1][layer], pair[layer])


def _measure_weights(
    setup: Setup, isolated: list[LayerArrays], cued: list[LayerArrays], groups: list[np.ndarray]
) -> Iterator[Value]:
    """Yield Doostani et al.'s Δw, weight sum and slope of Δw against similarity, jackknifed over `groups`.

    `isolated` holds the responses to x and to y, and `cued` those to the pair with x cued and with y cued.
    """
    layer, estimate_shift = setup.recorded[-1], partial(_estimate_shift, isolated, cued, groups)
    size = compute_size_range(select_published("competition", "Δw"))
    yield from setup.by_layer("Δw", estimate_shift, POSITIVE_RANGE, size=size)
    weights = _fit_weights(isolated, cued, layer)
    weight_sum = _estimate_trimmed_mean(weights.sum(0).sum(1) / 2, groups)
    yield Value("sum of the weights", weight_sum, recorded_layer=layer)

    # Non-negative weights give −1 ≤ Δw ≤ 1. One ill-conditioned pair beyond that would dominate the slope.
    shifts = pd.Series(_compute_shifts(weights)).clip(-1, 1)
    x, y = (pd.DataFrame(responses[layer].T) for responses in isolated)
    similarity = x.corrwith(y).where(shifts.notna())
    slope = jackknife(lambda mask: shifts[mask].cov(similarity[mask]) / similarity[mask].var(), groups)
    note, decides = "", setup.judged is not None
    if len(setup.cues) < MIN_SLOPE_CATEGORIES:
        slope = Interval(slope.value, -math.inf, math.inf)
        note = f"the slope against similarity needs {MIN_SLOPE_CATEGORIES} cued categories to be decided"
    yield Value(SLOPE_MEASURE, slope, NEGATIVE_RANGE if decides else None, layer, decides, note=note)


def _fit_weights(isolated: list[LayerArrays], cued: list[LayerArrays], layer: str) -> np.ndarray:
    """Fit pair = w₁x + w₂y by least squares over units, and return (cued item, trial, item) weights.

    `isolated` holds the responses to x and to y, and `cued` those to the pair with x cued and with y cued.
    """
    inverse = np.linalg.pinv(np.stack([responses[layer] for responses in isolated], axis=-1).astype(float))
    return np.stack([(inverse @ responses[layer][..., None])[..., 0] for responses in cued])


@np.errstate(divide="ignore", invalid="ignore")
def _compute_shifts(weights: np.ndarray) -> np.ndarray:
    """Return each trial's Δw from (cued item, trial, item) `weights`: x's fraction, x cued minus y cued."""
    x_cued, y_cued = weights[..., 0] / weights.sum(-1)
    return x_cued - y_cued


def _estimate_shift(
    isolated: list[LayerArrays], cued: list[LayerArrays], groups: list[np.ndarray], layer: str
) -> Interval:
    """Estimate the trimmed mean of the attentional weight shift Δw at `layer`, jackknifed over `groups`.

    `isolated` holds the responses to x and to y, and `cued` those to the pair with x cued and with y cued.
    """
    return _estimate_trimmed_mean(_compute_shifts(_fit_weights(isolated, cued, layer)), groups)


def _estimate_trimmed_mean(values: np.ndarray, groups: list[np.ndarray]) -> Interval:
    """Estimate the trimmed mean of finite (trial,) `values`, by a jackknife over the groupings `groups`."""
    return jackknife(lambda mask: trim_mean(values[mask & np.isfinite(values)], TRIM_FRACTION), groups)


def _build_interaction_curve(label: str, x: np.ndarray, y: np.ndarray, pair: np.ndarray) -> Curve:
    """Relate pair − y to x − y, from (trial, unit) responses to the items `x` and `y` and to their `pair`."""
    # Medians in seven quantile bins of the more active half of the responses. The slope is the weight of x.
    scale = np.abs(x) + np.abs(y)
    is_active = scale > np.median(scale)
    points = pd.DataFrame({"x": (x - y)[is_active], "y": (pair - y)[is_active]}).div(scale[is_active], axis=0)
    medians = points.groupby((7 * points["x"].rank(pct=True)).clip(upper=6.5) // 1).median()
    return Curve(label, medians["x"].to_numpy(), medians["y"].to_numpy())
