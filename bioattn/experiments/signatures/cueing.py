"""Spatial cueing: a valid cue raises sensitivity, and an invalid cue lowers it."""

import math
from collections.abc import Iterator

import numpy as np

from bioattn.experiments.signatures.base import Curve, Signature
from bioattn.experiments.signatures.context import Setup
from bioattn.experiments.signatures.jackknife import Interval, groupings
from bioattn.experiments.signatures.reference_values import compute_size_range, select_published
from bioattn.experiments.signatures.sensitivity import TARGET_MULTIPLIER, Sensitivity
from bioattn.experiments.signatures.verdicts import ENHANCEMENT_RANGE, SUPPRESSION_RANGE, DoesNotApply, Value
from bioattn.paradigms.image_displays import Array
from bioattn.paradigms.trials import Trials

SEARCH_BETAS = np.array([0, 0.125, 0.25, 0.5, 1, 3])
"""Tried in order, until one gives the cueing benefit of human observers."""
VALID_MEASURE, INVALID_MEASURE = "d′, valid ÷ neutral", "d′, invalid ÷ neutral"
GAIN_RATIO_MEASURE = "gain ratio that matches people"
GAIN_RATIO_TRIALS = 8


class Cueing(Signature):
    """Detection in a 2 × 2 array, under a valid cue, an invalid cue or none (Fox et al., 2023)."""

    modality = "vision"
    axis_labels = ("β", VALID_MEASURE)

    def measure(self, setup: Setup) -> Iterator[Value | Curve]:
        """Yield d′ under valid and invalid cues relative to none, and the gain ratio that matches humans."""
        trials = setup.trials(Array(4), times=TARGET_MULTIPLIER, absent=True)
        if not setup.follows_place(trials):
            raise DoesNotApply("the mechanism takes no spatial cue")
        if len(setup.observer.mechanism.sources) > 1:
            raise DoesNotApply("a sum of sources has no neutral spatial cue")
        neutral, groups = Sensitivity(setup, trials, 0), groupings(trials)
        neutral.check_as_baseline()
        valid = Sensitivity(setup, trials).estimate_ratio(neutral, groups)
        invalid = Sensitivity(setup, trials.with_cues(trials.cues, item=1)).estimate_ratio(neutral, groups)
        size = compute_size_range(select_published("cueing", VALID_MEASURE), no_effect=1)
        yield Value(VALID_MEASURE, valid, ENHANCEMENT_RANGE, decides=True, size=size)
        yield Value(INVALID_MEASURE, invalid, SUPPRESSION_RANGE, decides=True)
        if len(setup.attended) == 1:  # gains at several sites have no single ratio
            yield from _match_human_benefit(setup, trials, neutral)


def _match_human_benefit(setup: Setup, trials: Trials, neutral: Sensitivity) -> Iterator[Value | Curve]:
    """Yield the gain ratio where d′ ÷ the uncued `neutral` d′ matches humans, and that benefit against β."""
    human_benefit, benefits = select_published("cueing", VALID_MEASURE)["value"].item(), [[1.0, 1.0, 1.0]]
    betas = SEARCH_BETAS * setup.observer.mechanism.rule.beta_factor
    for beta in betas[1:]:
        benefit = Sensitivity(setup, trials, beta).estimate_ratio(neutral, groupings(trials))
        benefits.append([benefit.value, benefit.high, benefit.low])  # the upper bound crosses at the lowest β
        if benefit.low >= human_benefit:
            break
    betas, curves = betas[: len(benefits)], np.transpose(benefits)
    crossings = [_find_first_crossing(betas, curve, human_benefit) for curve in curves]
    gain_ratio = Interval(*(_measure_gain_ratio(setup, trials, beta) for beta in crossings))
    size = compute_size_range(select_published("cueing", GAIN_RATIO_MEASURE, "primate neurons"), no_effect=1)
    yield Value(GAIN_RATIO_MEASURE, gain_ratio, size=size)
    yield Curve("valid cue", betas, curves[0])


def _measure_gain_ratio(setup: Setup, trials: Trials, beta: float) -> float:
    """Return the attended layer's cued / uncued response ratio at one position; infinite if `beta` is."""
    if math.isinf(beta):
        return math.inf
    location, setup = trials.places[0, 0], setup.copy_with_beta(beta)
    sample, box = trials[trials.places[:, 0] == location][:GAIN_RATIO_TRIALS], Array().places[location]
    cued, uncued = (
        np.abs(setup.responses(sample.with_cues(sample.cues, item), within=box)[setup.layers[0]]).sum()
        for item in (0, 1)
    )
    # For `spatial` this is (1 + β) / (1 − β), since the gain elsewhere is 1 − β.
    return float(cued / uncued) if uncued else math.inf


def _find_first_crossing(x: np.ndarray, y: np.ndarray, level: float) -> float:
    """Interpolate the `x` at which `y`, which starts below `level`, first reaches it, or return infinity."""
    index = int(np.argmax(y >= level))
    return float(np.interp(level, y[index - 1 : index + 1], x[index - 1 : index + 1])) if index else math.inf
