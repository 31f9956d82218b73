"""Feature similarity: enhancement turns into suppression as the cue moves away from a unit's preference."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from operator import itemgetter

import numpy as np

from bioattn.experiments.signatures import verdicts
from bioattn.experiments.signatures.base import Curve, Signature
from bioattn.experiments.signatures.context import Setup
from bioattn.experiments.signatures.jackknife import Interval, groupings, jackknife
from bioattn.experiments.signatures.response_metrics import compute_masked_median


class FeatureSimilarity(Signature):
    """The same isolated items are presented under every cue (after Martínez-Trujillo and Treue, 2004)."""

    name = "feature-similarity"
    modality = "vision"
    axis_labels = ("Cue, from preferred to least preferred", "Attended ÷ unattended")
    passes = 3

    def measure(self, setup: Setup) -> Iterator[verdicts.Value | Curve]:
        """Yield each layer's median slope and ratios at the first and last rank, and a median curve."""
        setup.need_three_cues()
        trials, cue_count = setup.trials().only(0), len(setup.cues)
        items_per_cue = max(math.ceil(8 / cue_count), setup.targets // 3)
        rows = [np.flatnonzero(trials.cues == cue)[:items_per_cue] for cue in setup.cues]
        trials = trials[np.concatenate(rows)]
        responses_by_cue = [setup.responses(trials.with_cues(cue)) for cue in setup.cues]
        unattended = setup.responses(trials, attended=False)
        # The jackknife has one row per (cue, item), and leaves a category out both as cue and as item.
        categories, item_groups = (np.tile(labels, (cue_count, 1)) for labels in groupings(trials))
        groups = [np.c_[np.repeat(setup.cues, len(trials)), categories], item_groups]
        preferences = {layer: setup.tuning(layer).loc[setup.cues].to_numpy() for layer in setup.recorded}

        @cache  # the three measures share each jackknife replicate
        def compute_ratios(layer: str, mask_bytes: bytes) -> np.ndarray:
            """Return (cue rank, responsive unit) attended ÷ unattended, under a (cue, item) byte mask."""
            mask = np.frombuffer(mask_bytes, bool).reshape(cue_count, -1)
            cue_mask, item_mask = mask.any(1), mask.any(0)
            attended = np.stack([responses[layer][item_mask].sum(0) for responses in responses_by_cue])
            ranked = sort_by_preference(attended[cue_mask], preferences[layer][cue_mask])
            baseline = unattended[layer][item_mask].sum(0)
            return ranked[:, baseline > 0] / baseline[baseline > 0]

        def estimate_median(statistic: Callable[[np.ndarray], np.ndarray], layer: str) -> Interval:
            """Jackknife the median of `statistic`, which maps (cue rank, unit) ratios to one per unit."""
            return jackknife(lambda mask: np.median(statistic(compute_ratios(layer, mask.tobytes()))), groups)

        # Each unit's line fits attended ÷ unattended against cue rank: 0 most preferred, 1 least preferred.
        yield from setup.by_layer("slope", partial(estimate_median, _fit_slopes), verdicts.NEGATIVE_RANGE)
        estimate_first, estimate_last = (partial(estimate_median, itemgetter(rank)) for rank in (0, -1))
        yield from setup.by_layer("ratio at the preferred cue", estimate_first, verdicts.ENHANCEMENT_RANGE)
        yield from setup.by_layer("ratio at the least preferred", estimate_last, verdicts.SUPPRESSION_RANGE)
        ratios = compute_ratios(setup.recorded[-1], np.ones(len(item_groups), bool).tobytes())
        medians = compute_masked_median(ratios, np.isfinite(ratios))
        yield Curve("median unit", np.linspace(0, 1, cue_count), medians)


def sort_by_preference(responses: np.ndarray, preference: np.ndarray) -> np.ndarray:
    """Sort each unit's (cue, unit) `responses` by descending `preference`. Tied cues share their mean."""
    is_tied = np.sort(preference, axis=0)[::-1, None] == preference
    return np.einsum("rcu,cu->ru", is_tied, responses) / is_tied.sum(1)


def _fit_slopes(ratios: np.ndarray) -> np.ndarray:
    """Return each unit's least-squares slope of (cue rank, unit) `ratios`, with ranks scaled to [0, 1]."""
    centered_ranks = np.linspace(-0.5, 0.5, len(ratios))
    return centered_ranks @ ratios / (centered_ranks @ centered_ranks)
