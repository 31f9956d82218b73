"""A rerun is rejected when an object has lost its recorded state, and only then."""

from dataclasses import dataclass, field

import pytest

from bioattn import InputError
from bioattn.experiments.config.object_state import check_state, format_state


@dataclass
class Lesion:
    channels: list = field(default_factory=list)


class Scaled:
    def __init__(self, scale=1):
        self.scale, self.memo = float(scale), {}


class Shifted:
    def __init__(self, layer, offsets=None):
        self.layer, self.offsets = layer, offsets or [0]


@pytest.mark.parametrize(
    ("saved", "current"), [(Lesion([1, 2]), Lesion()), (Scaled(-3), Scaled()), (Shifted(1, [2]), Shifted(1))]
)
def test_check_state_rejects_converted_default(saved, current):
    with pytest.raises(InputError, match="pass the original object"):
        check_state("source", format_state(saved), format_state(current), current)


def test_check_state_accepts_filled_memo_but_not_lost_argument():
    saved, current = format_state(Scaled()), Scaled()
    current.memo["cue"] = 1
    check_state("source", saved, format_state(current), current)
    with pytest.raises(InputError, match="scale"):
        check_state("source", format_state(Scaled(2)), format_state(current), current)
