"""Scores, and the names in saved files, equal the golden values."""

import numpy as np
import pytest
from golden_runs import RUN_NAMES, compute_relative_error, compute_values, load_values

TOLERANCE = 0.02
"""Relative RMS error. Readouts and gains are fitted iteratively, so rounding differs between processors."""
RUNS_WITH_CUE = ("learned", "joint")
"""The keys of `cue` gains hash a fitted embedding, so they repeat only with the same weights file."""


@pytest.mark.slow
@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_run_matches_golden_values(run_name, pictures, hums, tmp_path):
    actual = compute_values(run_name, {"pictures": pictures, "hums": hums}, tmp_path)
    expected = load_values(run_name)
    assert actual.keys() == expected.keys()
    if run_name in RUNS_WITH_CUE:
        for values in (actual, expected):
            values["weight keys"] = np.sort([key.partition("/")[2] for key in values["weight keys"]])
    errors = {name: compute_relative_error(actual[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if error > TOLERANCE} == {}
