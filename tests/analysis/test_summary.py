"""The summary table: cross-fitting, the measures, and the validation of results."""

import csv
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import norm
from simulation import simulate_task
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from bioattn import measure_by_beta, summarize, trace_roc
from bioattn._core.errors import InputError
from bioattn.output.serialization import serialize_table

FIXED_COLUMNS = "task attention layer depth baseline accuracy gain gain_low gain_high"
FIXED_COLUMNS += " auc_baseline auc dprime criterion threshold_only"


def build_task(scores):
    """Build a one-category task from 8 scores per β. Each half alternates present and absent trials."""
    task = simulate_task(effects={"tuning": [0]}, betas=range(len(scores)), cued=1, trials=8)
    task["half"][:] = [0, 0, 0, 0, 1, 1, 1, 1]
    task["score"][0, 0, :, 0] = np.array(list(scores.values()), float)
    return task.assign_coords(beta=list(scores))


def test_summarize_scores_each_half_at_beta_of_other_half():
    task = build_task(
        {
            0: [-1, -1, -1, -1, -1, -1, -1, -1],
            1: [+1, -1, +1, -1, -1, +1, -1, -1],  # 4 of 4, then 1 of 4
            2: [+1, -1, +1, +1, +1, -1, +1, -1],  # 3 of 4, then 4 of 4
        }
    )
    row = summarize(task, beta_on_test=True).iloc[0]
    assert (row.beta_half0, row.beta_half1) == (1, 2)
    assert (row.baseline, row.accuracy, row.hits, row.false_alarms) == (0.5, 0.5, 0.5, 0.5)
    assert row.auc == (0.75 + 0.25) / 2
    assert np.isnan(row.criterion_baseline)
    assert row.accuracy_beta_chosen_on_test == 7 / 8


@pytest.mark.parametrize(
    ("tied_betas", "expected"), [((-2, 0, 1), 1), ((-2, 1), 1), ((-0.5, 1), -0.5), ((-1, 1), 1)]
)
def test_summarize_breaks_ties_by_smallest_beta_magnitude(tied_betas, expected):
    task = build_task(
        {beta: [1, -1] * 4 if beta in tied_betas else [-1] * 8 for beta in (-2, -1, -0.5, 0, 1)}
    )
    assert summarize(task).iloc[0][["beta_half0", "beta_half1"]].tolist() == [expected, expected]


def test_threshold_baseline_is_cross_fitted():
    # Half 0 selects -3, where half 1 gets 2 of 4; half 1 selects -6, where half 0 gets 3 of 4.
    task = build_task({0: [-1, -4, -2, -7, -5, -7, -4, -8], 1: [0] * 8})
    assert summarize(task).threshold_only[0] == 5 / 8


def test_summarize_attributes_criterion_shift_to_accuracy_only():
    task = simulate_task(effects={"tuning": [0]}, shift=1.5, memory=1, categories=20)
    row = summarize(task).iloc[0]
    assert row.gain_low > 0.05
    assert row.criterion < row.criterion_baseline - 1
    assert row.auc_gain == row.auc_gain_by_auc == 0
    assert row.gain_over_threshold_low < 0 < row.gain_over_threshold_high


def test_measures_match_scikit_learn_on_odd_counts_and_tied_scores():
    task = simulate_task(trials=31, shift=0.5)
    task["score"] = task.score.round(0).astype("float32")
    actual = measure_by_beta(task).sel(attention="tuning", layer="conv3", beta=0.5)
    score = task.score.sel(attention="tuning", layer="conv3", beta=0.5).values
    truth, half = task.truth.values, task.half.values
    areas = [roc_auc_score(truth[c, half[c] == h], score[c, half[c] == h]) for c, h in np.ndindex(6, 2)]
    z_hits, z_false = norm.ppf([(score[truth] > 0).mean(), (score[~truth] > 0).mean()])
    assert actual.accuracy == pytest.approx(balanced_accuracy_score(truth.ravel(), score.ravel() > 0))
    assert actual.auc == pytest.approx(np.mean(areas))
    assert actual.dprime == pytest.approx(z_hits - z_false)
    assert actual.criterion == pytest.approx(-(z_hits + z_false) / 2)

    roc = trace_roc(task)
    pooled = roc_auc_score(truth.ravel(), task.score[0, 0, 0].values.ravel())
    assert np.trapezoid(roc.hits, roc.false_alarms) == pytest.approx(pooled)


def test_auc_ignores_offsets_between_categories_and_between_betas():
    task = simulate_task(effects={"tuning": [0.1] * 4})
    offsets = xr.DataArray(np.random.default_rng(0).normal(0, 9, (7, 6)), dims=("beta", "category"))
    expected, shifted = summarize(task), summarize(task.assign(score=task.score + offsets))
    columns = ["auc_baseline", "auc_gain_by_auc", "auc_gain_by_auc_low"]
    pd.testing.assert_frame_equal(expected[columns], shifted[columns])


def test_summarize_uses_largest_logit_of_each_readout():
    task = simulate_task("readout")
    task["score_features"] = task.score.roll(choice=1)
    row = summarize(task).iloc[0]
    for column, variable in (("baseline", "score"), ("baseline_features", "score_features")):
        assert row[column] == pytest.approx((task[variable][0, 0, 0].idxmax("choice") == task.truth).mean())
    assert row.accuracy_features < 0.3 < row.accuracy
    assert row[FIXED_COLUMNS.split()[-5:]].isna().all()


def test_summarize_agrees_for_tree_file_and_selection(tmp_path):
    tasks = {name: simulate_task(name) for name in ("detection", "readout")}
    table = summarize(xr.DataTree.from_dict(tasks))
    assert list(table)[:14] == FIXED_COLUMNS.split()
    assert table.task.tolist() == ["detection"] * 3 + ["readout"] * 3
    tasks["detection"].to_netcdf(tmp_path / "detection.nc", engine="h5netcdf")
    with xr.open_dataset(tmp_path / "detection.nc", engine="h5netcdf") as opened:
        pd.testing.assert_frame_equal(summarize(opened), table[:3])
    selected = summarize(tasks["detection"].sel(attention="tuning", layer="conv2"))
    assert selected.iloc[0][FIXED_COLUMNS.split()].tolist() == table.iloc[1][FIXED_COLUMNS.split()].tolist()
    assert summarize(tasks["readout"].sel(category="c1")).n_trials.tolist() == [60] * 3


def test_summarize_supports_unequal_grids_and_layer_sets():
    task = simulate_task(effects={"tuning": [1, 1], "learned": [1, 1]})
    task = task.assign_coords(layer=["conv1", "together"], depth=("layer", [1, np.nan]))
    task["swept"][0, 0, 2:] = False
    task["swept"][1, 0] = False
    task["score"] = task.score.where(task.swept)
    table = summarize(task)
    assert table.attention.tolist() == ["tuning", "tuning", "learned"]
    assert table.depth.dtype == "Int64"
    assert table.depth.isna().tolist() == [False, True, True]
    assert table.beta_half0[0] == 0.25 < table.beta_half0[1]
    assert table.gain_p_holm.min() == 3 * table.gain_p.min()
    assert (measure_by_beta(task).auc.notnull() == task.swept).all()


@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_summarize_selects_beta_on_test_only_for_paper_preset(preset):
    task = simulate_task().assign_attrs(config=json.dumps({"preset": preset}))
    assert ("gain_beta_chosen_on_test" in summarize(task)) == (preset == "paper")


@pytest.mark.parametrize("task", ["detection", "readout"])
@pytest.mark.parametrize(("cued", "trials"), [(1, 4), (1, 5), (2, 4)])
def test_summarize_finds_no_effect_in_smallest_null_runs(task, cued, trials):
    table = summarize(
        simulate_task(task, effects={"tuning": [0] * 20}, cued=cued, trials=trials, memory=0.01)
    )
    assert table.gain.between(table.gain_low, table.gain_high).all()
    assert table.gain_p.min() > 0.05


def test_auc_is_nan_if_no_half_has_both_classes():
    task = simulate_task(trials=4)
    table = summarize(task.assign(half=task.truth.astype(int)))
    assert table[["auc", "auc_gain_low", "auc_gain_p_holm"]].isna().all(axis=None)
    assert table.gain_low.notna().all()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda task: "detection.nc", "got a str"),
        (lambda task: xr.DataTree(), "not a sweep's result"),
        (lambda task: task.drop_sel(beta=0), "lacks β = 0"),
        (lambda task: task.sel(beta=1), "single β"),
        (lambda task: task.assign(half=task.half * 0), "two halves"),
        (lambda task: task.isel(trial=slice(0, None, 2)), "without it"),
        (lambda task: task.assign(score=task.score.where(task.beta < 2)), "not finite"),
    ],
)
def test_summarize_rejects_invalid_result(corrupt, message):
    with pytest.raises(InputError, match=message):
        summarize(corrupt(simulate_task()))


def test_serialize_table_escapes_formulas_but_not_numbers(tmp_path):
    table = pd.DataFrame(
        {
            "data": ["=1+1", " @sum", "-x", "tuning+spatial"],
            "gain": [-0.25, 0.5, np.nan, 0],
            "depth": pd.array([1, None, 3, 4], "Int64"),
        }
    )
    (tmp_path / "summary.csv").write_bytes(serialize_table(table))
    with (tmp_path / "summary.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file))[1:] == [
            ["'=1+1", "-0.25", "1"],
            ["' @sum", "0.5", ""],
            ["'-x", "", "3"],
            ["tuning+spatial", "0.0", "4"],
        ]


@pytest.mark.parametrize(
    ("modules", "libraries"),
    [
        ("curves, inference, summary, training_summary", {"torch", "matplotlib"}),
        ("schema", {"torch", "xarray", "pandas"}),
    ],
)
def test_analysis_imports_no_heavy_library(modules, libraries):
    code = f"import sys; from bioattn.analysis import {modules}; assert not {libraries} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
