"""Gradient sources: how a small change in each feature map would reduce the readout's loss in clutter."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from bioattn._core.cache import Arrays, load_or_compute
from bioattn._core.cache_keys import build_cache_key
from bioattn._core.precision import enforce_strict_arithmetic
from bioattn.attention.mechanisms.source import Source
from bioattn.attention.memo import CueKey
from bioattn.models.sites import Site
from bioattn.paradigms.readouts import Readout
from bioattn.paradigms.trials import Trials

if TYPE_CHECKING:
    from bioattn.attention.observer import Observer

OFFSET_ROW, GAIN_ROW = 0, 1
MIN_DIVISOR = np.float32(1e-30)


class Gradient(Source):
    """f = −∂loss/∂x, the gradient of the readout's loss for an offset to each unit x."""

    needs_gradients = True
    gradient_row = OFFSET_ROW

    def values(self, observer: "Observer", site: Site, trials: Trials) -> np.ndarray:
        """Return the (unit,) negative loss gradient for the cue, over its largest magnitude in the site."""
        gradient = _load_gradients(observer, trials.cue, self.axes)[site.point][self.gradient_row]
        return gradient / np.maximum(np.abs(gradient).max(), MIN_DIVISOR)


class GainGradient(Gradient):
    """Like `Gradient`, but of −x · ∂loss/∂x, which is the gradient for a gain instead of an offset."""

    gradient_row = GAIN_ROW


class MapGradient(Gradient):
    """Like `Gradient`, but normalized separately for each map (Lindsay and Miller, 2018)."""

    def values(self, observer: "Observer", site: Site, trials: Trials) -> np.ndarray:
        """Return each unit's negative loss gradient for the cue, over its peak magnitude among categories."""

        def get_gradient(cue: str) -> np.ndarray:
            return _load_gradients(observer, cue, self.axes)[site.point][OFFSET_ROW]

        def compute_peaks() -> np.ndarray:
            # Every category counts, cued or not, so that f does not depend on which others a run cues.
            return np.abs([*map(get_gradient, observer.corpus.categories)]).max(0, initial=MIN_DIVISOR)

        return get_gradient(trials.cue) / observer.remember((self, observer.paradigm, site), compute_peaks)


def _load_gradients(observer: "Observer", cue: str, axes: str | None) -> Arrays:
    """Return the cached `_compute_gradients` of the readout for category `cue`, on its cluttered trials."""
    network, readout = observer.network, observer.readouts(cue)["score"]

    def load_from_disk() -> Arrays:
        answers = observer.paradigm.encode_answers(trials := observer.clutter(cue))
        inputs = {"network": observer.cache_key, "trials": trials.key, "readout": readout.content_hash}
        key = build_cache_key("observer", **inputs, answers=answers, axes=axes)
        compute = partial(_compute_gradients, observer, trials, answers, readout, axes)
        return load_or_compute("gains", key, partial(network.retry_on_out_of_memory, compute))

    return observer.remember((CueKey(observer.paradigm, cue), axes), load_from_disk)


@torch.enable_grad()
def _compute_gradients(
    observer: "Observer", trials: Trials, answers: np.ndarray, readout: Readout, axes: str | None
) -> Arrays:
    """Return (−∂loss/∂offset, −∂loss/∂gain) as (2, unit) by site point; units are channels × `axes`."""
    # With an offset and a gain of 0 per unit, one backward pass sums ∂loss/∂x and x · ∂loss/∂x at every site.
    network, sites = observer.network, observer.backbone.sites
    make_zeros = partial(torch.zeros, device=network.device, requires_grad=True)
    probes = {site.point: make_zeros(2, site.count_units(axes)) for site in sites}

    def apply_probe(site: Site, activity: Tensor) -> Tensor:
        offset, gain = site.broadcast_to_activity(probes[site.point], axes).to(activity)
        return torch.addcmul(offset, activity, 1 + gain)

    edits = {site.point: partial(apply_probe, site) for site in sites}
    with enforce_strict_arithmetic():
        for rows in network.split_batches(len(trials), max_size=16):
            loss = readout.compute_loss(network(trials[rows].render(), edits), answers[rows])
            loss.sum().backward(inputs=list(probes.values()))
    return {
        point: np.zeros(probe.shape, np.float32) if probe.grad is None else -probe.grad.cpu().numpy()
        for point, probe in probes.items()
    }
