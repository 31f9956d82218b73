"""The bias control, which adds β · (mean response to the cued category − mean response to all).

This offset ignores the stimulus, so it adds no sensitivity. It is added to recordings and to the readout's
input, but is not passed to the next layer, whose nonlinearity could turn it into sensitivity.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from bioattn.attention.mechanisms.source import Source
from bioattn.models.engine.recorder import BEFORE_EDIT_SUFFIX
from bioattn.models.sites import Site
from bioattn.paradigms.readouts import Readout
from bioattn.paradigms.trials import Trials

if TYPE_CHECKING:
    from bioattn.attention.observer import Layer, Observer


class Bias(Source):
    """The source of the bias control. `add_bias` and `compute_score_offset` supply its offset."""

    has_parameters = False

    def values(self, observer: "Observer", site: Site, trials: Trials) -> np.ndarray:
        """Return f = 0 for every channel of `site`, which leaves the forward pass unattended."""
        return np.zeros(site.channels)


def is_bias(observer: "Observer") -> bool:
    """Return whether the observer's mechanism is the bias control."""
    return isinstance(observer.mechanism.sources[0], Bias)


def compute_score_offset(observer: "Observer", cue: str, readout: Readout) -> np.ndarray:
    """Return the (choice,) offset that the bias control adds to scores at β = 1; 0 for other mechanisms."""
    if not is_bias(observer):
        return np.zeros_like(readout.bias)
    return readout.weight @ _compute_offsets(observer)[readout.output_name].loc[cue].to_numpy()


def add_bias[D: xr.Dataset](
    observer: "Observer", recording: D, cues: Sequence[str] | np.ndarray, layer: "Layer", beta: float
) -> D:
    """Copy an unattended `recording`, with each stimulus's cue offset added to scores and from `layer` on."""
    backbone, biased = observer.backbone, recording.copy(deep=True)
    first_depth = backbone.depth(backbone.site_set(layer)[0])
    for depth, site in enumerate(backbone.sites[first_depth - 1 :], first_depth):
        offsets = beta * _compute_offsets(observer)[site.point].loc[cues].to_numpy()
        names = [site.name] if depth == first_depth else [site.name, site.name + BEFORE_EDIT_SUFFIX]
        for name in filter(biased.variables.__contains__, names):
            activity, channel_axis = biased.variables[name], f"{name}_channel"
            offset = xr.Variable(("stimulus", channel_axis), offsets)
            activity += offset if channel_axis in activity.dims else offset.mean(channel_axis)
    score_offsets = {
        cue: beta * compute_score_offset(observer, cue, observer.readouts(cue)["score"]) for cue in set(cues)
    }
    biased.variables["score"].values += np.stack([score_offsets[cue] for cue in cues])
    return biased


def _compute_offsets(observer: "Observer") -> dict[str, pd.DataFrame]:
    """Return the bias control's (category, unit) offsets at β = 1, by site point and by output name."""

    def average_responses() -> dict[str, pd.DataFrame]:
        return {
            name: pd.DataFrame(responses - responses.mean(0)).groupby(observer.clean_fit.cues).mean()
            for name, responses in observer.measure(observer.clean_fit, observer.backbone.sites).items()
        }

    return observer.remember("bias offsets", average_responses)
