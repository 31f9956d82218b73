"""Set size: sensitivity falls as items are added to a display, and a selective cue must slow the fall."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bioattn.experiments.signatures import verdicts
from bioattn.experiments.signatures.base import Curve, Signature
from bioattn.experiments.signatures.context import Setup
from bioattn.experiments.signatures.jackknife import groupings, jackknife
from bioattn.experiments.signatures.sensitivity import TARGET_MULTIPLIER, Sensitivity
from bioattn.experiments.signatures.verdicts import ENHANCEMENT_RANGE, NEGATIVE_RANGE, POSITIVE_RANGE, Value
from bioattn.paradigms.image_displays import Array

SET_SIZES = (1, 2, 4)
NO_FALL_NOTE = "d′ does not fall with set size in the unattended network, so no cue can slow its fall"


class SetSize(Signature):
    """The slope of log d′ against log set size, in a 2 × 2 array, with and without the cue."""

    name = "set-size"
    modality = "vision"
    axis_labels = ("Set size", "d′")
    passes = 2 * TARGET_MULTIPLIER * len(SET_SIZES)

    def measure(self, setup: Setup) -> Iterator[Value | Curve]:
        """Yield the slopes with and without the cue, their difference, the cue's benefit and d′ curves."""
        trial_sets = [setup.trials(Array(size), times=TARGET_MULTIPLIER, absent=True) for size in SET_SIZES]
        uncued = [Sensitivity(setup, trials, 0) for trials in trial_sets]
        uncued[-1].check_as_baseline()
        cued = [Sensitivity(setup, trials) for trials in trial_sets]

        groups = groupings(trial_sets[0])
        estimate = partial(jackknife, over=groups, least_error=cued[0].min_error)
        slope_change = estimate(lambda mask: _fit_slope(cued, mask) - _fit_slope(uncued, mask))
        flattening = Value("flattening by the cue", slope_change, POSITIVE_RANGE, decides=True)
        # The slope with no cue is a property of the network, so it does not decide a mechanism's verdict.
        baseline = Value("slope with no cue", estimate(partial(_fit_slope, uncued)), NEGATIVE_RANGE)
        reason = NO_FALL_NOTE if baseline.verdict == verdicts.DISAGREES else ""
        yield from (verdicts.suppress_verdict(flattening, reason), baseline)
        yield Value("slope with the cue", estimate(partial(_fit_slope, cued)))
        # A cue that only lowers d′ would also flatten the curve, so it must raise d′ at the largest size.
        benefit = cued[-1].estimate_ratio(uncued[-1], groups)
        yield Value("d′ among 4, cued ÷ uncued", benefit, ENHANCEMENT_RANGE, decides=True)
        for label, sensitivities in (("cued", cued), ("no attention", uncued)):
            yield Curve(label, SET_SIZES, [sensitivity.dprime for sensitivity in sensitivities])


def _fit_slope(sensitivities: list[Sensitivity], mask: np.ndarray) -> float:
    """Return the slope of log d′ against log size, from a `Sensitivity` per set size and a trial `mask`."""
    dprimes = [sensitivity.compute_dprime(mask) for sensitivity in sensitivities]
    return np.polyfit(np.log(SET_SIZES), np.log(dprimes), 1)[0]
