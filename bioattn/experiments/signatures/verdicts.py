"""The values that a signature measures, and the rules that turn their intervals into verdicts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from bioattn._core.errors import InputError
from bioattn.experiments.signatures.jackknife import Interval

VERDICTS = ("agrees", "undecided", "disagrees", "does not apply")  # closest to agreement first
AGREES, UNDECIDED, DISAGREES, DOES_NOT_APPLY = VERDICTS
MIN_EFFECT = 0.02
"""The smallest effect that can agree: about a tenth of the published effects."""
POSITIVE_RANGE, NEGATIVE_RANGE = (MIN_EFFECT, math.inf), (-math.inf, -MIN_EFFECT)
"""Expected ranges of a difference or a slope."""
ENHANCEMENT_RANGE, SUPPRESSION_RANGE = (1 + MIN_EFFECT, math.inf), (-math.inf, 1 - MIN_EFFECT)
"""Expected ranges of a ratio."""


class DoesNotApply(InputError):
    """Raised by a signature whose experiment is impossible with this mechanism or corpus.

    Args:
        *args: The reason, which becomes the `note` in the scorecard.
    """


@dataclass(frozen=True)
class Value:
    """One measured number of a signature, with the range that is expected of it.

    Args:
        measure: The name of the measure.
        found: The estimate and its interval.
        expected: The (minimum, maximum) that agree with the brain in direction. The value agrees if its
            whole interval is inside this range, disagrees if the whole interval is outside, and is otherwise
            undecided. With None, the default, it has no verdict.
        recorded_layer: The layer at which it was measured. Empty by default, for a behavioural measure.
        decides: Whether it counts towards the signature's verdict. False by default.
        size: The (minimum, maximum) that agree with the published effect size. Size is judged by the same
            rule as direction, and separately. With None, the default, it is not judged.
        note: A caveat, or the reason why the value has no verdict. Empty by default.
    """

    measure: str
    found: Interval
    expected: tuple[float, float] | None = None
    recorded_layer: str = ""
    decides: bool = False
    size: tuple[float, float] | None = None
    note: str = ""

    @property
    def verdict(self) -> str:
        """The verdict on the direction of the effect."""
        return _compute_verdict(self.found, self.expected)

    @property
    def size_verdict(self) -> str:
        """The verdict on the size of the effect."""
        return _compute_verdict(self.found, self.size)


def _compute_verdict(interval: Interval, expected: tuple[float, float] | None) -> str:
    """Return whether `interval` is inside (agrees), outside (disagrees) or across the `expected` range."""
    if expected is None:
        return DOES_NOT_APPLY
    minimum, maximum = expected
    if minimum <= interval.low and interval.high <= maximum:
        return AGREES
    return DISAGREES if interval.high < minimum or interval.low > maximum else UNDECIDED


def suppress_verdict(value: Value, reason: str) -> Value:
    """Return `value` with no verdicts and with `reason` as its note. An empty `reason` changes nothing."""
    return replace(value, expected=None, size=None, note=reason) if reason else value


def combine_verdicts(verdicts: Iterable[str]) -> str:
    """Reduce verdicts to one, which disagrees if any of them does and agrees only if all of them do."""
    return min(verdicts, key=(DISAGREES, DOES_NOT_APPLY, UNDECIDED, AGREES).index, default=DOES_NOT_APPLY)
