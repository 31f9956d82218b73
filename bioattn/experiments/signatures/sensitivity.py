"""Detection sensitivity. d′ is computed from the AUC, so that a criterion shift does not change it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from bioattn.experiments.signatures.context import Setup
from bioattn.experiments.signatures.jackknife import Interval, jackknife
from bioattn.experiments.signatures.verdicts import DoesNotApply
from bioattn.paradigms.trials import Trials

TARGET_MULTIPLIER = 2
"""Multiplies the number of targets in detection experiments, because scores are noisier than activity."""
MIN_DPRIME = 0.05
"""d′ is clipped below at this value, so that its ratios and logarithms are finite."""
MAX_DPRIME = float(np.sqrt(2) * ndtri(0.99))
"""d′ is clipped above at this constant, so that d′ at an AUC of 1 does not grow with the trial count."""


class Sensitivity:
    """The detection d′ of `trials`, and of any subset of them, at `beta` or else at the setup's β."""

    def __init__(self, setup: Setup, trials: Trials, beta: float | None = None) -> None:
        scores, is_present = setup.scores(trials, "detection", beta)["present"].to_numpy(), trials.present
        # The AUC is the mean outcome of all (present, absent) pairs of trials that share a cue.
        pairs = []
        for cue in setup.cues:
            rows = np.flatnonzero(trials.cues == cue)
            pairs.append(rows[np.argwhere(is_present[rows, None] & ~is_present[rows])])
        self._present_rows, self._absent_rows = np.concatenate(pairs).T
        self._outcomes = (1 + np.sign(scores[self._present_rows] - scores[self._absent_rows])) / 2
        self.min_error = 2 / len(trials)  # the `least_error` for a jackknife of log d′
        self.dprime = self.compute_dprime(np.ones(len(trials), bool))

    def compute_dprime(self, mask: np.ndarray) -> float:
        """Return d′ = √2 · z(AUC) of the trials that a (trial,) `mask` selects."""
        auc = self._outcomes[mask[self._present_rows] & mask[self._absent_rows]].mean()
        return float(np.clip(np.sqrt(2) * ndtri(auc), MIN_DPRIME, MAX_DPRIME))

    def check_as_baseline(self) -> None:
        """Raise `DoesNotApply` if d′ is at its ceiling or at chance, where no change can be measured."""
        if self.dprime >= MAX_DPRIME:
            raise DoesNotApply("detection is at its ceiling with no cue")
        if self.dprime <= MIN_DPRIME:
            raise DoesNotApply("detection is at chance with no cue")

    def estimate_ratio(self, baseline: "Sensitivity", over: Sequence[np.ndarray]) -> Interval:
        """Jackknife this d′ divided by that of `baseline`, on the same trials, over the groupings `over`."""

        def compute_log_ratio(mask: np.ndarray) -> float:
            return np.log(self.compute_dprime(mask) / baseline.compute_dprime(mask))

        ratio = jackknife(compute_log_ratio, over, self.min_error).mapped(math.exp)
        # A clipped d′ bounds the ratio on one side only.
        if self.dprime >= MAX_DPRIME:
            return replace(ratio, high=math.inf)
        return replace(ratio, low=0.0) if self.dprime <= MIN_DPRIME else ratio
