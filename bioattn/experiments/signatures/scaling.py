"""Multiplicative scaling: attention raises an orientation tuning curve's amplitude, but not its width."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from bioattn.corpora.builtin import COLOURS, MASK_GRID_SIZE, ORIENTATIONS, Grating
from bioattn.experiments.signatures import response_metrics
from bioattn.experiments.signatures.base import Curve, Signature
from bioattn.experiments.signatures.context import Setup
from bioattn.experiments.signatures.jackknife import Interval
from bioattn.experiments.signatures.verdicts import ENHANCEMENT_RANGE, Value
from bioattn.paradigms.display import Canvas
from bioattn.paradigms.image_displays import Array

EXPECTED_RATIOS = {"amplitude": ENHANCEMENT_RANGE, "width": (0.9, 1.1)}
MIN_TUNING_DEPTH = 0.3
"""A unit is included if orientation changes its unattended response by over this fraction of its peak."""


class Scaling(Signature):
    """A grating is presented at nine orientations (McAdams and Maunsell, 1999).

    It is attended when the cue names its place and a category that the unit prefers, and ignored when the cue
    names another place and another category. Each series of gratings has its own colour, phase and cues.
    """

    modality = "vision"
    axis_labels = ("From the preferred orientation (°)", "Response ÷ unattended peak")
    passes = 4

    def measure(self, setup: Setup) -> Iterator[Value | Curve]:
        """Yield each layer's attended ÷ ignored tuning amplitude and width, and the mean tuning curves."""
        setup.need_three_cues()
        box, other_box = Array().places["top left"], Array().places["bottom right"]
        series_count = len(setup.cues) * max(math.ceil(8 / len(setup.cues)), setup.targets // 4)
        cue_pairs = np.resize(np.c_[setup.cues, np.roll(setup.cues, len(setup.cues) // 2)], (series_count, 2))
        indices = defaultdict(list)  # by (quantity, layer), the modulation index of each series
        median_curves, is_silenced = defaultdict(list), []
        for series, (cue, other_cue) in enumerate(cue_pairs.tolist()):
            gratings = _render_gratings(setup, series)
            attended = setup.responses(setup.made(gratings, cue, box), within=box)
            ignored = setup.responses(setup.made(gratings, other_cue, other_box), within=box)
            unattended = setup.responses(setup.made(gratings, cue), attended=False, within=box)
            is_silenced.append(response_metrics.is_any_site_silenced(setup.attended, ignored, attended))
            for layer in setup.recorded:
                baseline, curves = unattended[layer], (attended[layer], ignored[layer])
                preference = setup.tuning(layer).loc[cue] - setup.tuning(layer).loc[other_cue]
                units = response_metrics.select_preferring_units(preference.to_numpy())
                units &= (baseline.max(0) > 0) & (np.ptp(baseline, 0) > MIN_TUNING_DEPTH * baseline.max(0))
                compute_index = partial(response_metrics.compute_median_index, unit_mask=units)
                widths = [compute_tuning_width(curve, baseline) for curve in curves]
                indices["amplitude", layer].append(compute_index(*np.ptp(curves, axis=1)))
                indices["width", layer].append(compute_index(*widths))
            for label, curve in zip(("attended", "ignored"), curves, strict=True):  # of the last layer
                aligned = _align_curves(curve, baseline)
                median_curves[label].append(response_metrics.compute_masked_median(aligned, units))

        groups = [cue_pairs, np.arange(series_count)[:, None]]
        withheld = {}
        for layer in setup.recorded:
            is_saturated = response_metrics.is_saturated(np.array(indices["amplitude", layer]))
            if is_saturated or np.mean(is_silenced) > 0.5:
                withheld[layer] = response_metrics.SILENCED_NOTE

        def estimate_ratio(quantity: str, layer: str) -> Interval:
            return response_metrics.estimate_ratio(np.array(indices[quantity, layer]), groups)

        for quantity, expected in EXPECTED_RATIOS.items():
            measure = f"{quantity}, attended ÷ ignored"
            yield from setup.by_layer(measure, partial(estimate_ratio, quantity), expected, withheld=withheld)
        for label, by_series in median_curves.items():
            yield Curve(label, np.array(ORIENTATIONS) - 80, pd.DataFrame(np.array(by_series)).mean())


def compute_tuning_width(curves: np.ndarray, unattended: np.ndarray) -> np.ndarray:
    """Return the area above the trough divided by the amplitude, in degrees, of (orientation, unit) `curves`.

    The width is NaN for a curve that is flat, or nearly flat relative to its `unattended` curve.
    """
    amplitude = np.ptp(curves, axis=0)
    is_flat = (amplitude == 0) | response_metrics.is_silenced(amplitude, np.ptp(unattended, axis=0))
    return 180 * (curves - curves.min(0)).mean(0) / np.where(is_flat, np.nan, amplitude)


def _align_curves(curves: np.ndarray, unattended: np.ndarray) -> np.ndarray:
    """Roll and scale (orientation, unit) `curves` so that each `unattended` peak is central and equals 1."""
    rows = (np.arange(len(curves))[:, None] + unattended.argmax(0) - len(curves) // 2) % len(curves)
    return np.take_along_axis(curves, rows, 0) / np.where(unattended.max(0) > 0, unattended.max(0), np.nan)


def _render_gratings(setup: Setup, series: int) -> np.ndarray:
    """Render a new grating at top left, one image per orientation. `series` selects its colour and phase."""
    canvas = Canvas(setup.observer.paradigm.renderer.stimulus_shape, 0, (setup.observer.seed, series))
    colour, phase = list(COLOURS)[series % len(COLOURS)], canvas.rng.random()
    rows, columns, _ = canvas.shape
    mask = np.ones((MASK_GRID_SIZE, MASK_GRID_SIZE), bool)
    tiles = [Grating(angle, colour, phase, mask).draw(rows // 2, columns // 2) for angle in ORIENTATIONS]
    return np.stack([Array().compose([tile], ["top left"], canvas) for tile in tiles])
