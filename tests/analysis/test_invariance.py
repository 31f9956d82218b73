"""Statistics are invariant to order, trial count, other conditions and the extension of a grid."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from simulation import simulate_task

import bioattn
from bioattn import InputError, plots
from bioattn.analysis.confidence_intervals import adjust_holm
from bioattn.analysis.grid_boundaries import find_grid_extensions
from bioattn.analysis.grid_growth import MAX_EXTENSIONS
from bioattn.analysis.results import find_task

ALL_BETAS = (0, *(2.0**power for power in range(-6, 2)))


def join_conditions(tasks, factor="level"):
    """Join simulated tasks, given by their value of `factor`, along the trial axis."""
    parts = [
        task.assign_coords({factor: ("trial", [value] * task.sizes["trial"])})
        for value, task in tasks.items()
    ]
    joined = xr.concat(parts, "trial", data_vars="minimal", coords="minimal", compat="override")
    return joined.assign_coords(trial=range(joined.sizes["trial"])).assign_attrs(
        factors=json.dumps({factor: factor})
    )


def extend_grids(task, start=(0.125, 0.25)):
    """Reveal the βs of a simulated task round by round, as a sweep would score them."""
    task = find_task(task).copy(deep=True)
    task["swept"] = task["swept"] & task["beta"].isin([0, *start])
    task["added"] = xr.zeros_like(task["swept"], np.int8)
    for _ in range(MAX_EXTENSIONS):
        for attention, layer, beta, half in find_grid_extensions(task):
            task["swept"].loc[attention, layer, beta] = True
            task["added"].loc[attention, layer, beta] |= half + 1
    return task


def shuffle_axes(task):
    rng = np.random.default_rng(0)
    return task.isel(
        {axis: rng.permutation(size) for axis, size in task.sizes.items() if axis not in ("item", "choice")}
    )


@pytest.fixture(scope="module")
def two_levels():
    options = {
        "effects": {"tuning": [0.3, 0.8], "gradient": [0.5, 0.2]},
        "betas": (0, 0.5, 1),
        "trials": 24,
        "networks": 2,
    }
    task = join_conditions(
        {level: simulate_task(seed=level, category_shift=1, **options) for level in (0, 6)}
    )
    return task.assign_coords(seed=[0, 1])


def test_summarize_ignores_order_of_every_axis_and_source_names(two_levels):
    shuffled = shuffle_axes(two_levels.assign(source=1000 - two_levels["source"]))
    expected, actual = (
        bioattn.summarize(task).sort_values(["attention", "layer", "level"], ignore_index=True)
        for task in (two_levels, shuffled)
    )
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-9)


def test_compare_aligns_reordered_trials(two_levels):
    options = {"attention": ("tuning", "gradient")}
    expected = bioattn.compare(two_levels, **options)
    pd.testing.assert_frame_equal(bioattn.compare(two_levels, shuffle_axes(two_levels), **options), expected)


def test_holm_correction_spans_mechanisms_layers_and_conditions(two_levels):
    tables = {
        "auc_gain_p": bioattn.summarize(two_levels),
        "gain_p": bioattn.estimate_gain(two_levels),
        "slope_p": bioattn.fit_depth_trend(two_levels),
        "difference_p": bioattn.compare(two_levels, attention=("tuning", "gradient")),
    }
    for name, table in tables.items():
        np.testing.assert_allclose(table[f"{name}_holm"], adjust_holm(table[name].to_numpy()))


def test_condition_ignores_extensions_of_other_conditions():
    flat, rising = (
        simulate_task(effects={"tuning": [effect]}, betas=ALL_BETAS, memory=0.8) for effect in (0.1, 1.5)
    )
    alone, together = (
        extend_grids(join_conditions({0: flat})),
        extend_grids(join_conditions({0: flat, 6: rising})),
    )
    assert together["swept"].sum() > alone["swept"].sum()
    for tabulate in (lambda task: bioattn.summarize(task, beta_on_test=True), bioattn.bound_gain):
        expected, actual = (tabulate(task).filter(regex="(?<!_holm)$")[:1] for task in (alone, together))
        pd.testing.assert_frame_equal(actual, expected)
    assert bioattn.summarize(together)["beta_half0"][1] > 0.25


def test_compare_finds_no_difference_that_only_unequal_growth_causes():
    task = find_task(simulate_task(effects={"tuning": [2, 2]}, betas=(0, 0.125, 0.25, 0.5, 1), memory=0.99))
    task["added"] = task["swept"] & (task["beta"] > 0.25)
    task["swept"][0, 1, 3:] = False
    row = bioattn.compare(task, layer=(1, 2)).iloc[0]
    assert row["difference"] > 0.03
    assert row["difference_low"] < 0 < 0.05 < row["difference_p"]
    assert bioattn.fit_depth_trend(task)["slope_p"][0] > 0.05
    assert bioattn.compare(task.drop_vars("added"), layer=(1, 2))["difference_p"][0] < 0.05


def test_compare_reports_every_layer():
    first = simulate_task(betas=(0, 1), trials=8)
    renamed = first.assign_coords(layer=["conv1", "block2", "block3"])
    assert bioattn.compare(first, renamed)["second_layer"].tolist() == ["conv1", "block2", "block3"]
    table = bioattn.compare(first.isel(layer=[0, 1]), renamed.isel(layer=[1, 2]))
    assert table["first_layer"].fillna("").tolist() == ["conv2", "conv1", ""]
    assert table["difference"].notna().tolist() == [True, False, False]


def test_dprime_is_undefined_without_false_alarms():
    task = simulate_task(effects={"tuning": [0.5]}, betas=(0, 1))
    task["score"] = task["score"].where(task["truth"] | (task["beta"] > 0), -1)
    row = bioattn.summarize(task).iloc[0]
    assert row[["dprime_baseline", "criterion_baseline"]].isna().all()
    assert row["dprime"] > 1
    assert bioattn.estimate_gain(task, "dprime")[["gain", "gain_low", "gain_p"]].isna().all(axis=None)
    assert not bioattn.bound_gain(task, "dprime", margin=10)["equivalent"].any()
    assert "undefined: a rate is 0 or 1" in plots.dprime_and_criterion(task).get_legend_handles_labels()[1]


def test_compare_cancels_common_undefined_baseline():
    """A baseline with no false alarms has no d′, but cancels from a contrast of two gains."""
    result = bioattn.load_result(Path(__file__).parents[2] / "figures" / "results" / "array-mechanisms")
    options = {"attention": ("spatial", "tuning"), "measure": "dprime"}
    actual, expected = (bioattn.compare(result, **options, gains=gains) for gains in (True, False))
    assert actual["first"].isna().all()
    assert np.isfinite(actual["difference"]).all()
    np.testing.assert_array_equal(actual["difference_low"], expected["difference_low"])


def test_threshold_baseline_explains_shift_of_each_category():
    task = simulate_task(effects={"tuning": [0]}, betas=(0, 1), category_shift=2, memory=1, categories=20)
    row = bioattn.summarize(task).iloc[0]
    assert row["gain"] > 0.08
    assert abs(row["gain_over_threshold"]) < 0.02


def test_threshold_baseline_follows_each_cells_unattended_scores():
    task = simulate_task(effects={"plain": [0], "twin": [0]}, betas=(0, 1))
    task["score"][1, 0, 0] = 2.0 * task["truth"] - 1
    assert bioattn.summarize(task)["threshold_only"].round(1).tolist() == [0.7, 1]
    assert not plots.accuracy_by_layer(task).child_axes  # no axis of gains, which needs one baseline


def test_measure_by_beta_has_a_dimension_for_each_factor(two_levels):
    curves = bioattn.measure_by_beta(two_levels)["auc"]
    assert curves.dims == ("attention", "layer", "beta", "level")
    expected = bioattn.measure_by_beta(bioattn.select_condition(two_levels, level=6))["auc"]
    np.testing.assert_array_equal(curves.sel(level=6), expected)


@pytest.mark.parametrize(
    ("measure", "margin"), [("accuracy", 10), ("auc", 1), ("dprime", np.inf), ("hits", np.nan)]
)
def test_bound_gain_rejects_margin_outside_range(two_levels, measure, margin):
    with pytest.raises(InputError, match="margin must be above 0 and below"):
        bioattn.bound_gain(two_levels, measure, margin=margin)


def test_distractor_errors_are_empty_in_babble():
    task = simulate_task("readout", effects={"tuning": [0.5]}, betas=(0, 1), trials=16)
    task["source_report"] = xr.concat([task["truth"], task["truth"].where(False, "b")], "item")
    table = bioattn.summarize(join_conditions({"voice": task, "babble": task}, "masker"))
    assert table["distractor_errors"].isna().tolist() == [False, True]
    only_babble = task.assign_attrs(display_settings='{"masker": "babble"}')
    assert bioattn.summarize(only_babble).filter(like="errors").isna().all(axis=None)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((np.inf, 0, -np.inf), ["−∞", "0", "∞"]),
        ((np.nan, 2, 1), ["1", "2", "NaN"]),
        ((1000, 0.01, 1), ["0.01", "1", "1000"]),
        ((True, False), ["True", "False"]),
    ],
)
def test_accuracy_by_condition_spaces_unscalable_values_evenly(values, expected):
    task = join_conditions(
        dict.fromkeys(values, simulate_task(effects={"tuning": [1]}, betas=(0, 1), trials=8))
    )
    for ax in (plots.accuracy_by_condition(task), plots.accuracy_by_condition([task, task])):
        assert [label.get_text() for label in ax.get_xticklabels()] == expected
        assert list(ax.lines[0].get_xdata()) == list(range(len(values)))
