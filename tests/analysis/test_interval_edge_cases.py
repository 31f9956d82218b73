"""Intervals in edge cases: harmful mechanisms, few items, readouts at chance and identical seeds."""

import json
import tracemalloc
from itertools import chain

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from simulation import simulate_task

from bioattn import bound_gain, compare, estimate_gain, fit_depth_trend, measure_by_beta, plots, summarize
from bioattn.analysis.training_summary import summarize_training
from bioattn.paradigms.chance_test import is_above_chance

SMALL_DESIGN = {"betas": (0, 0.5, 1), "effects": {"tuning": [0.3, 1.5]}}


def iter_intervals(table):
    """Yield the columns of lower limits, upper limits and p values (or None) of each statistic."""
    for low in table.filter(regex="_low$"):
        name = low.removesuffix("_low")
        yield table[low], table[f"{name}_high"], table.get(f"{name}_p")


@pytest.mark.parametrize("task", ["detection", "readout"])
def test_summarize_reports_negative_gain_of_harmful_mechanism(task):
    result = simulate_task(task, betas=(0, 0.5, 1), effects={"bad": [-1], "idle": [0]}, memory=0.9)
    row = summarize(result, beta_on_test=True).iloc[0]
    assert row.gain_high < 0
    assert row.gain_beta_chosen_on_test < 0
    assert row.beta_half0 == row.beta_half1 == 0.5
    assert compare(result, attention=("bad", "idle")).difference_high[0] < 0
    if task == "detection":
        assert row.auc_gain_by_auc_high < 0


@pytest.mark.parametrize("margin", [1, -1, 0])
def test_interval_has_width_at_ceiling_at_floor_and_for_constant_scores(margin):
    task = simulate_task(networks=2, **SMALL_DESIGN)
    task["score"] = 0 * task.score + margin * (2 * task.truth - 1)
    tables = [summarize(task), compare(task, layer=(1, 2)), fit_depth_trend(task)]
    tables += [estimate_gain(task, name) for name in ("hits", "false_alarms")]
    for low, high, p in chain.from_iterable(map(iter_intervals, tables)):
        assert (high - low > 0.01).all()
        assert p is None or (p == 1).all()
    assert not bound_gain(task, "auc", margin=0.01).equivalent.any()
    assert bound_gain(task, "auc", margin=0.05).equivalent.all()


@pytest.mark.parametrize("changed_count", [0, 1, 3])
def test_interval_matches_exact_binomial_bound_despite_repeated_items(changed_count):
    task = simulate_task("readout", betas=(0, 1), effects={"tuning": [0]}, cued=1, trials=100, sources=100)
    is_improved = (task.beta == 1) & (task.trial < changed_count)
    task["score"] = 0 * task.score + (task.choice == task.truth) * (2 * is_improved - 1)
    exact = stats.binomtest(changed_count, 100).proportion_ci().high
    for repeats in (1, 10):
        row = estimate_gain(task.isel(trial=np.tile(np.arange(100), repeats))).iloc[0]
        assert 0.99 * exact < row.gain_high < 1.2 * exact


def test_p_value_agrees_with_interval_if_few_decisions_change():
    table = summarize(simulate_task(betas=(0, 1), effects={"tuning": np.linspace(0, 0.3, 12)}, memory=0.999))
    assert 0 < (table.gain_p < 0.05).mean() < 1
    for low, high, p in iter_intervals(table):
        assert p is None or (((low > 0) | (high < 0)) == (p < 0.05)).all()


@pytest.mark.parametrize(("gain", "is_significant"), [(0, False), (0.01, False), (0.1, True)])
def test_summarize_training_applies_pseudocount_to_identical_seeds(gain, is_significant):
    result = xr.Dataset(
        {
            "accuracy": (("attention", "seed"), [[1 - gain] * 3, [1.0] * 3]),
            "parameters": ("attention", [1, 2]),
            **dict.fromkeys(("seconds", "best_step"), (("attention", "seed"), np.ones((2, 3)))),
        },
        {"attention": ["none", "se"], "step": [0, 1]},
        {"test_items": 100},
    )
    row = summarize_training(result).iloc[1]
    assert row.accuracy_low == pytest.approx(stats.binomtest(100, 100).proportion_ci().low, abs=0.005)
    assert (row.gain_low > 0) == (row.p_holm < 0.05) == is_significant
    assert row.gain_high > gain + 0.03


@pytest.mark.parametrize(
    ("correct_count", "item_count", "chance"), [(7, 8, 0.5), (60, 100, 0.5), (600, 1000, 0.5), (9, 20, 0.1)]
)
def test_is_above_chance_matches_binomial_test(correct_count, item_count, chance):
    expected = stats.binomtest(correct_count, item_count, chance, "greater").pvalue < 0.01
    assert is_above_chance(correct_count / item_count, chance, item_count) == expected


@pytest.mark.parametrize("name", ["detection", "readout"])
def test_statistics_are_unbounded_if_legacy_clean_accuracy_is_at_chance(name):
    task = simulate_task(name, **SMALL_DESIGN)
    above_chance, at_chance = (
        task.assign_attrs(clean_accuracy=task.chance + offset) for offset in (0.25, 0.04)
    )
    assert summarize(above_chance).gain_low[1] > 0
    assert bound_gain(above_chance, margin=0.9).equivalent.all()
    for table in (
        summarize(at_chance),
        estimate_gain(at_chance),
        fit_depth_trend(at_chance),
        compare(above_chance, at_chance),
    ):
        assert table.at_chance.all()
        for low, high, p in iter_intervals(table):
            assert (low <= 0).all()
            assert (high >= 1).all()
            assert p is None or (p == 1).all()
    assert not bound_gain(at_chance, margin=0.99)[["no_gain", "equivalent"]].any(axis=None)
    assert measure_by_beta(at_chance).at_chance.all()


def test_plots_label_readout_at_chance_and_omit_intervals():
    task = simulate_task(**SMALL_DESIGN).assign_attrs(clean_accuracy=0.5)
    figure = plots.gain_by_layer(task)
    assert any("from chance" in text.get_text() for text in figure.texts)
    assert figure.axes[0].get_ylim() == (0, 1)
    for ax in (figure.axes[0], plots.dprime_and_criterion(task)):
        assert "At chance" in ax.get_title("left")
        assert not any(
            np.isfinite(path.vertices).all() for bars in ax.collections for path in bars.get_paths()
        )
    assert {text.get_text() for text in plots.factorial_study(task).texts} == {"at\nchance"}


@pytest.mark.parametrize("make_scores", [np.zeros, np.random.default_rng(0).standard_normal])
def test_upgrade_format_detects_single_seed_at_chance(make_scores):
    config = json.dumps({"seeds": [0, 1, 2]})
    task = simulate_task(networks=3, **SMALL_DESIGN).assign_attrs(clean_accuracy=0.8, config=config)
    assert not summarize(task).at_chance.any()
    task["score"][:, :, :, 1] = make_scores((6, 60))
    assert summarize(task).at_chance.all()
    assert not summarize(task.isel(seed=[0, 2])).at_chance.any()


def test_summarize_counts_only_seeds_with_distinct_scores():
    varied = simulate_task(betas=(0, 1), effects={"fixed": [1], "fitted": [1]}, networks=3, network_sd=1)
    first = varied.score.isel(seed=0)
    task = varied.assign(score=varied.score.where((varied.attention == "fitted") & (varied.beta > 0), first))
    table, single_seed = summarize(task), summarize(task.isel(seed=0))
    assert table.n_seeds.tolist() == [1, 3]
    pd.testing.assert_frame_equal(*(rows[:1].filter(regex="(?<!_holm)$") for rows in (table, single_seed)))
    assert table.gain_high[1] - table.gain[1] > 1.5 * (single_seed.gain_high[1] - single_seed.gain[1])
    pd.testing.assert_frame_equal(summarize(task.isel(seed=[0, 1, 1, 2, 0])), table)

    row = compare(task, attention=("fitted", "fixed")).iloc[0]
    assert row.difference_high - row.difference == pytest.approx(table.gain_high[1] - table.gain[1], rel=0.3)
    fixed = task.sel(attention="fixed")
    assert compare(fixed, fixed.isel(seed=0)).difference[0] == 0
    assert "1 to 3 seeds" in plots.accuracy_by_layer(task).get_title("left")
    assert "seeds" not in plots.accuracy_by_layer(fixed).get_title("left")


@pytest.mark.parametrize("name", ["detection", "readout"])
def test_summarize_allocates_under_one_kilobyte_per_trial(name):
    task = simulate_task(name, effects={"tuning": [0.3]}, trials=4000, items=4)
    task["source"] = task.source.astype("U100")
    tracemalloc.start()
    summarize(task)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / 24_000 < 1000
