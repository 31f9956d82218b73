"""Selection: early auditory cortex represents both voices of a mixture, and later cortex the attended one."""

from collections.abc import Iterator

import numpy as np
import torch

from bioattn.experiments.signatures.base import Curve, Signature
from bioattn.experiments.signatures.context import Setup
from bioattn.experiments.signatures.jackknife import estimate_mean, groupings
from bioattn.experiments.signatures.response_metrics import SILENCED_NOTE, is_silenced
from bioattn.experiments.signatures.verdicts import POSITIVE_RANGE, Value

BATCH_SIZE = 32


class Selection(Signature):
    """r(mixture, target alone) − r(mixture, distractor alone), over every unit and the whole time course."""

    modality = "audio"
    axis_labels = ("Layers after the first attended", "Correlation with the voice alone")
    passes = 4

    def measure(self, setup: Setup) -> Iterator[Value | Curve]:
        """Yield each layer's r(target) − r(distractor), its growth with depth, and a curve of each r."""
        pairs, layers = setup.trials(pairs=True), setup.recorded
        target_r, distractor_r = np.zeros((2, len(layers), len(pairs)))
        silenced_fractions = np.zeros((len(setup.attended), len(pairs)))
        for start in range(0, len(pairs), BATCH_SIZE):
            batch = pairs[rows := slice(start, start + BATCH_SIZE)]
            isolated = [setup.activity(batch.only(voice), attended=False) for voice in (0, 1)]
            # Each voice of a mixture is cued in turn, so the measure is exactly 0 without attention.
            for voice, (target, distractor) in enumerate((isolated, isolated[::-1])):
                mixture = setup.activity(batch.with_cues(batch.labels("category")[:, voice], item=voice))
                for index, layer in enumerate(layers):
                    target_r[index, rows] += _correlate_activity(mixture[layer], target[layer]) / 2
                    distractor_r[index, rows] += _correlate_activity(mixture[layer], distractor[layer]) / 2
                for index, site in enumerate(setup.attended):
                    fraction = _compute_silenced_fraction(mixture[site.name], distractor[site.name])
                    silenced_fractions[index, rows] += fraction / 2

        groups, differences = groupings(pairs, 2), dict(zip(layers, target_r - distractor_r, strict=True))
        means = {layer: estimate_mean(differences[layer], groups) for layer in layers}
        yield from setup.by_layer("r(target) − r(distractor)", means.__getitem__, POSITIVE_RANGE)
        # Once most of the distractor has been removed, later layers have nothing left to select.
        withheld = dict.fromkeys(layers, SILENCED_NOTE) if (silenced_fractions.mean(1) > 0.5).any() else None
        yield from setup.measure_growth("growth", differences, groups, POSITIVE_RANGE, withheld)
        for label, correlations in (("target", target_r), ("distractor", distractor_r)):
            yield Curve(label, np.arange(len(setup.layers)), correlations.mean(1)[: len(setup.layers)])


def _compute_silenced_fraction(mixture: np.ndarray, distractor: np.ndarray) -> np.ndarray:
    """Return, per trial, the share of |`distractor`| in units where `is_silenced(mixture, distractor)`."""
    axes, magnitude = tuple(range(1, mixture.ndim)), np.abs(distractor)
    silenced = (magnitude * is_silenced(mixture, distractor)).sum(axes)
    return silenced / np.maximum(magnitude.sum(axes), np.finfo(magnitude.dtype).tiny)


def _correlate_activity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return each trial's Pearson r between two (trial, ...) arrays, or 0 if either is constant."""
    x, y = (torch.from_numpy(activity).flatten(1) for activity in (first, second))
    return torch.cosine_similarity(x - x.mean(1, keepdim=True), y - y.mean(1, keepdim=True)).numpy()
