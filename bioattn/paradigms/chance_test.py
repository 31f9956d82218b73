"""Test a readout against chance. A readout at chance supports neither an effect nor a null result."""

SIGNIFICANCE_LEVEL = 0.01
AT_CHANCE_NOTE = (
    "cannot be told from chance on clean test items, so it supports no finding and no null result"
)
SINGLE_ANSWER_NOTE = "A gain may come from the cue alone, since all the trials of these cues have one answer"


def is_above_chance(accuracy: float, chance: float, item_count: float) -> bool:
    """Return whether `accuracy` on `item_count` independent items exceeds `chance` (exact binomial test)."""
    from scipy.special import betainc  # slow to import, and the command line starts without it

    # P(X ≥ k) is the regularized incomplete beta function, which also accepts fractional counts.
    correct_count = accuracy * item_count
    p_value = betainc(correct_count, item_count - correct_count + 1, chance)
    return bool(accuracy > chance and p_value < SIGNIFICANCE_LEVEL)
