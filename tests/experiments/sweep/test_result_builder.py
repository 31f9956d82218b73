"""The caveats that are derived from a result's variables."""

import numpy as np
import pytest
import xarray as xr

from bioattn.experiments.sweep.result_builder import describe_caveats
from bioattn.paradigms.chance_test import AT_CHANCE_NOTE, SINGLE_ANSWER_NOTE


@pytest.fixture
def task():
    """A result with no caveat. The last trial of cue b is padding."""
    variables = {
        "truth": (("category", "trial"), np.array([[True, False, True], [True, False, False]])),
        "half": (("category", "trial"), [[0, 1, 0], [0, 1, -1]]),
        "at_chance": (("attention", "layer", "seed"), np.zeros((2, 1, 2), bool)),
    }
    coords = {"category": ["a", "b"], "attention": ["tuning", "learned"], "seed": [3, 4]}
    return xr.Dataset(variables, coords, {"question": "detection"})


def test_describe_caveats_names_cue_with_one_answer_ignoring_padding(task):
    assert describe_caveats(task) == []
    task["truth"][1, 1] = True
    assert describe_caveats(task) == [f"{SINGLE_ANSWER_NOTE}: b."]


@pytest.mark.parametrize(
    ("index", "scope"),
    [(np.s_[:], ""), (np.s_[1], " with learned"), (np.s_[0, :, 1], " with tuning at seed 4")],
)
def test_describe_caveats_names_mechanisms_and_seeds_at_chance(task, index, scope):
    task["at_chance"][index] = True
    assert describe_caveats(task) == [f"The readout for detection{scope} {AT_CHANCE_NOTE}."]
