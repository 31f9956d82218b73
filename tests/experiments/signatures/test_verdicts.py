import math

import pytest

from bioattn.experiments.signatures.verdicts import combine_verdicts
from bioattn.signatures import Interval, Value


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ((0.95, 1.05), "agrees"),
        ((0.8, 1.05), "undecided"),
        ((0.8, 1.2), "undecided"),
        ((1.11, 1.2), "disagrees"),
        ((0.1, 0.89), "disagrees"),
        ((math.nan, math.nan), "undecided"),
    ],
)
def test_value_verdict_depends_on_whole_interval(bounds, expected):
    assert Value("width", Interval(1, *bounds), (0.9, 1.1)).verdict == expected


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["agrees", "agrees"], "agrees"),
        (["agrees", "undecided"], "undecided"),
        (["agrees", "undecided", "disagrees"], "disagrees"),
        (["agrees", "does not apply"], "does not apply"),
        ([], "does not apply"),
    ],
)
def test_combine_verdicts_agrees_only_if_all_agree(verdicts, expected):
    assert combine_verdicts(verdicts) == expected
