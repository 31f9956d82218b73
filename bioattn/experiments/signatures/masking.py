"""Masking: word report by level and masker, against 195 listeners (Griffith, Hess and McDermott, 2026)."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from scipy.stats import rankdata

from bioattn.experiments.signatures.base import Curve, Signature
from bioattn.experiments.signatures.context import Setup
from bioattn.experiments.signatures.jackknife import groupings, jackknife
from bioattn.experiments.signatures.reference_values import select_published
from bioattn.experiments.signatures.verdicts import MIN_EFFECT, POSITIVE_RANGE, DoesNotApply, Value
from bioattn.paradigms.audio_displays import Mixture

LEVELS = (-9, -6, -3, 0, 3)
"""The target's level in dB, relative to all maskers together."""
MASKERS = {
    "1 talker": ("voice", 1),
    "2 talkers": ("voice", 2),
    "4 talkers": ("voice", 4),
    "babble": ("babble", 1),
    "noise": ("noise", 1),
}
"""For each condition of the study, the `masker` and `distractors` of its `Mixture`."""
MIN_RANK_ERROR = 0.1 / len(LEVELS) ** 0.5
"""Swapping two adjacent ranks changes a level's ρ by 0.1, even if no jackknife replicate swaps any."""
SCORING_NOTE = "scored on the one target word, whereas the listeners were credited for any word of an excerpt"
CEILING_NOTE = "the unattended network already orders the maskers as people do"

Statistic = Callable[[np.ndarray, np.ndarray], float]
"""Takes the `report_matches` from `_match_reports` and a boolean (trial,) `trial_mask`."""


class Masking(Signature):
    """Word report at five levels against each masker. Listeners had 800 words, so only ranks compare."""

    modality = "audio"
    axis_labels = ("Target over all maskers (dB)", "Share right")
    passes = len(LEVELS) * len(MASKERS)

    def __init__(self, scenes: str | os.PathLike[str] | None = None) -> None:
        """Add the study's sixth masker if `scenes`, a directory of natural sounds, is set."""
        self.maskers = MASKERS | ({"natural scene": (os.fspath(scenes), 1)} if scenes else {})

    def measure(self, setup: Setup) -> Iterator[Value | Curve]:
        """Yield rank correlations with listeners, distractor and sex effects, and each masker's hit rates."""
        if not setup.observer.corpus.report_word:
            raise DoesNotApply("the corpus has no words to report")
        pairs = setup.trials()
        groups, words, rate_error = groupings(pairs), pairs.labels("report"), 2 / len(pairs)
        attended, unattended = (self._match_reports(setup, words, beta) for beta in (None, 0))
        published = select_published("masking", "share right").set_index(["where", "x"])["value"].unstack()
        human_rates = published.loc[list(self.maskers)].to_numpy()

        def estimate_values(
            measure: str, statistic: Statistic, min_error: float = rate_error, over: list[np.ndarray] = groups
        ) -> Iterator[Value]:
            """Yield `statistic`, named `measure`, jackknifed `over`: gain, attended, then unattended."""
            estimate = partial(jackknife, over=over, least_error=min_error)
            gain = estimate(lambda mask: statistic(attended, mask) - statistic(unattended, mask))
            yield Value(f"{measure}, gain over no attention", gain)
            yield Value(measure, estimate(partial(statistic, attended)))
            yield Value(f"{measure}, no attention", estimate(partial(statistic, unattended)))

        # Level and masker order any listener's scores, so a mechanism is judged by its gain over none.
        correlate = partial(_correlate_hit_rates, human_rates)
        gain, value, baseline = estimate_values("ρ within levels", correlate, MIN_RANK_ERROR)
        if baseline.found.value > 1 - MIN_EFFECT:
            yield replace(gain, decides=True, note=CEILING_NOTE)
        else:
            yield replace(gain, expected=POSITIVE_RANGE, decides=True, note=SCORING_NOTE)
        yield from (replace(value, expected=POSITIVE_RANGE, decides=True), baseline)
        correlate_pooled = partial(_correlate_hit_rates, human_rates.reshape(-1, 1))
        yield from estimate_values("ρ with people", correlate_pooled, MIN_RANK_ERROR)

        *deciding, baseline = estimate_values("target − distractor's word, at −3 dB", _compute_target_lead)
        yield from (*(replace(value, expected=POSITIVE_RANGE, decides=True) for value in deciding), baseline)
        yield from estimate_values("distractor's word, at +3 less −9 dB", _compute_error_change)

        sexes = pairs.labels("sex") if "sex" in setup.observer.corpus.items else np.full((len(pairs), 2), "")
        has_sexes, is_same = (sexes != "").all(1), sexes[:, 0] == sexes[:, 1]
        if len(set(is_same[has_sexes])) == 2:
            benefit = partial(_compute_sex_benefit, has_sexes & ~is_same, has_sexes & is_same)
            gain, *others = estimate_values("different − same sex", benefit, over=groupings(pairs, 2))
            yield from (replace(gain, expected=POSITIVE_RANGE), *others)
        for masker, hit_rates in zip(self.maskers, attended[0].mean(-1), strict=True):
            yield Curve(masker, LEVELS, hit_rates)

    def _match_reports(self, setup: Setup, words: np.ndarray, beta: float | None) -> np.ndarray:
        """Return (item, masker, level, trial) booleans: whether the word reported at `beta` is the item's.

        `words` is (trial, item): the target, which is the same in every condition, then the first distractor.
        `beta` is 0 for no attention, or None for the β of `setup`.
        """
        reports = []
        for (masker, count), level in product(self.maskers.values(), LEVELS):
            trials = setup.trials(Mixture(level + 10 * np.log10(count), count, masker=masker))
            reports.append(setup.scores(trials, "readout", beta).idxmax(axis=1))
        return np.array(reports, str).reshape(len(self.maskers), len(LEVELS), -1) == words.T[:, None, None]


def _correlate_hit_rates(
    human_rates: np.ndarray, report_matches: np.ndarray, trial_mask: np.ndarray
) -> float:
    """Return Spearman's ρ of target hit rates with `human_rates`, averaged over the latter's columns.

    `human_rates` is (masker, level), or (condition, 1) to pool. `report_matches` is from `_match_reports`.
    """
    hit_rates = report_matches[0][..., trial_mask].mean(-1).reshape(human_rates.shape)
    return float(np.mean(list(map(_correlate_ranks, hit_rates.T, human_rates.T, strict=True))))


def _compute_target_lead(report_matches: np.ndarray, trial_mask: np.ndarray) -> float:
    """Return the target minus distractor word rate in `_match_reports` output, for one talker at −3 dB."""
    target_rate, distractor_rate = report_matches[:, 0, LEVELS.index(-3), trial_mask].mean(-1)
    return target_rate - distractor_rate


def _compute_error_change(report_matches: np.ndarray, trial_mask: np.ndarray) -> float:
    """Return the distractor-word rate in `_match_reports` output at +3 minus −9 dB, against one talker."""
    return report_matches[1, 0, -1, trial_mask].mean() - report_matches[1, 0, 0, trial_mask].mean()


def _compute_sex_benefit(
    is_different: np.ndarray, is_same: np.ndarray, report_matches: np.ndarray, trial_mask: np.ndarray
) -> float:
    """Return the hit rate against one talker in trials whose sexes differ minus that in same-sex trials."""
    hits = report_matches[0, 0]  # (level, trial); the levels are averaged
    return (hits[:, trial_mask & is_different].mean(-1) - hits[:, trial_mask & is_same].mean(-1)).mean()


def _correlate_ranks(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's ρ between two 1-D arrays, or 0 if either is constant."""
    is_defined = np.ptp(first) and np.ptp(second)
    return float(np.corrcoef(rankdata(first), rankdata(second))[0, 1]) if is_defined else 0.0
