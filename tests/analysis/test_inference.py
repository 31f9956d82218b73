"""Intervals against textbook tests, and the public functions of inference."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from calibration import estimate_error_rates
from scipy import stats
from simulation import simulate_task

from bioattn import bound_gain, compare, estimate_gain, fit_depth_trend, measure_by_beta, summarize
from bioattn._core.errors import InputError
from bioattn.analysis.confidence_intervals import adjust_holm


@pytest.fixture(scope="module")
def sweep():
    return simulate_task(effects={"tuning": [0, 0.3, 0.6, 0.9], "uniform": [0] * 4}, categories=20)


def compute_correctness(task):
    """Return the first mechanism's (layer, beta, category, trial) correctness."""
    return ((task.score[0] > 0) == task.truth).values.astype(float)


def make_sources_unique(task):
    """Give every item of every trial a unique source id."""
    return task.assign(source=task.source.copy(data=np.arange(task.source.size).reshape(task.source.shape)))


@pytest.fixture
def zero_pseudocount(monkeypatch):
    """Remove the pseudocount, to compare with textbook formulas exactly."""
    monkeypatch.setattr("bioattn.analysis.confidence_intervals.PSEUDOCOUNT", 0)


@pytest.mark.usefixtures("zero_pseudocount")
def test_interval_equals_paired_t_over_categories_without_shared_sources():
    task = make_sources_unique(simulate_task(variance_fractions=(0.7, 0, 0), memory=0.1))
    by_category = compute_correctness(task)[2].mean(axis=-1)
    test = stats.ttest_rel(by_category[4], by_category[0])
    row = estimate_gain(task, beta=1).iloc[2]
    assert (row.gain_low, row.gain_high) == pytest.approx(test.confidence_interval())
    assert row.gain_p == pytest.approx(test.pvalue)


@pytest.mark.usefixtures("zero_pseudocount")
def test_interval_equals_paired_t_over_items_for_one_category():
    task = make_sources_unique(simulate_task("readout", cued=1, trials=40)).isel(item=[0])
    is_correct = (task.score[0, 2].idxmax("choice") == task.truth).values[:, 0].astype(float)
    expected = stats.ttest_rel(is_correct[4], is_correct[0]).confidence_interval()
    for repeats in (1, 5):
        row = estimate_gain(task.isel(trial=np.tile(np.arange(40), repeats)), beta=1).iloc[2]
        assert (row.gain_low, row.gain_high) == pytest.approx(expected)


def test_interval_widens_with_distractors_shared_across_categories():
    task = simulate_task(
        effects={"tuning": [0] * 12}, sources=4, trials=200, variance_fractions=(0, 0, 0.9), memory=0.1
    )
    private = task.assign(source=task.source + 1000 * xr.DataArray(np.arange(6), dims="category"))
    shared, unshared = (estimate_gain(data, beta=1).eval("gain_high - gain_low") for data in (task, private))
    assert shared.mean() > 1.2 * unshared.mean()


def test_interval_is_wider_for_selected_beta_than_for_fixed_beta():
    task = simulate_task(effects={"tuning": [1.5]}, betas=(0, 1, 7, 8, 9), memory=0.01, categories=20)
    selected, fixed = estimate_gain(task).iloc[0], estimate_gain(task, beta=1).iloc[0]
    assert selected.gain == fixed.gain
    assert selected.gain_high - selected.gain > 1.08 * (fixed.gain_high - fixed.gain)


@pytest.mark.parametrize("measure", ["auc", "dprime", "criterion"])
def test_standard_error_matches_jackknife_over_categories(measure):
    task = make_sources_unique(
        simulate_task(effects={"tuning": [0.3]}, betas=(0, 1), categories=20, variance_fractions=(0.3, 0, 0))
    )
    task["score"] = task.score + task.beta * xr.DataArray(np.linspace(-0.5, 0.5, 20), dims="category")
    jackknife_values = [
        measure_by_beta(task.drop_isel(category=c))[measure].diff("beta").item() for c in range(20)
    ]
    row = estimate_gain(task, measure, beta=1).iloc[0]
    half_width = stats.t.ppf(0.975, 19) * np.sqrt(19 * np.var(jackknife_values))
    assert row.gain_high - row.gain == pytest.approx(half_width, rel=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("categories", [5, 6, 20])
def test_intervals_are_calibrated(categories):
    rates = estimate_error_rates(range(5000, 5150), categories=categories)
    # 450 intervals give a standard error of 0.01; the benchmark pins the rates down.
    assert rates[["accuracy_covers", "auc_covers"]].min() > 0.93
    assert rates.filter(like="null").max() < 0.08
    assert rates["accuracy_found"] > 0.45


def test_adjust_holm_skips_nan():
    corrected = adjust_holm(np.array([0.04, np.nan, 0.01, 0.03, 0.6]))
    np.testing.assert_allclose(corrected, [0.09, np.nan, 0.04, 0.09, 0.6])


def test_fit_depth_trend_equals_least_squares_slope_over_single_layers(sweep):
    sweep = sweep.assign_coords(depth=("layer", [1, 2, 7, np.nan]))
    trend = fit_depth_trend(sweep).set_index("attention")
    assert trend.slope["tuning"] == pytest.approx(
        stats.linregress([1, 2, 7], summarize(sweep).gain[:3]).slope
    )
    assert trend.slope_p["tuning"] < 0.001
    assert trend.slope_low["uniform"] < 0 < trend.slope_high["uniform"]


def test_bound_gain_covers_every_beta_and_separates_null_from_effect(sweep):
    table = bound_gain(sweep, "auc", margin=0.15)
    per_beta = pd.concat(bound_gain(sweep, "auc", beta=beta) for beta in sweep.beta.values[1:])
    assert table.at_most.tolist() == per_beta.groupby(level=0).at_most.max().tolist()
    assert table.equivalent.tolist()[2:] == [False, False, True, True, True, True]

    one_sided, two_sided = bound_gain(sweep, beta=1), estimate_gain(sweep, beta=1)
    ratio = (one_sided.at_most - two_sided.gain) / (two_sided.gain_high - two_sided.gain)
    assert ratio.between(stats.t.ppf(0.95, 19) / stats.t.ppf(0.975, 19) - 0.01, 0.9).all()


@pytest.mark.parametrize("measure", ["accuracy", "auc", "dprime", "criterion"])
def test_compare_agrees_within_and_across_results(sweep, measure):
    within = compare(sweep, attention=("tuning", "uniform"), measure=measure)
    across = compare(sweep.sel(attention="tuning"), sweep.sel(attention="uniform"), measure=measure)
    pd.testing.assert_frame_equal(within, across)
    levels = summarize(sweep)[measure].to_numpy()
    assert within.difference.to_numpy() == pytest.approx(levels[:4] - levels[4:])


def test_compare_pairs_trials(sweep):
    same = compare(sweep, sweep.copy(), attention="tuning", layer=4).iloc[0]
    assert (same.difference, same.difference_p) == (0, 1)
    assert 0 < same.difference_high == -same.difference_low < 0.01
    between_layers = compare(sweep, attention="tuning", layer=(4, "conv1")).iloc[0]
    assert (between_layers.first_layer, between_layers.second_layer) == ("conv4", "conv1")
    assert between_layers.difference_low > 0.1


def test_compare_uses_own_baseline_of_each_result(sweep):
    constant = sweep.assign(score=sweep.score * 0)
    options = {"attention": "tuning", "layer": 4}
    row = summarize(sweep).iloc[3]
    assert compare(sweep, constant, **options).difference[0] == pytest.approx(row.gain)
    assert compare(sweep, constant, gains=False, **options).difference[0] == pytest.approx(row.accuracy - 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: compare(r, simulate_task(categories=20, seed=1), attention="tuning"), "differ in source"),
        (lambda r: compare(r, r.assign_attrs(data_digest="x"), attention="tuning"), "differ in data_digest"),
        (lambda r: compare(r, simulate_task("readout"), attention="tuning"), "needs the detection task"),
        (lambda r: compare(r, layer=(1, 2)), "name one of tuning, uniform"),
        (lambda r: compare(r, attention="tuning"), "both sides are the same"),
        (lambda r: compare(r, attention=("tuning", "gam")), "unknown mechanism 'gam'"),
        (lambda r: compare(r, attention="tuning", layer=(1, 9)), r"choose from conv1 \(1\)"),
        (lambda r: compare(r, attention="tuning", layer=(1, 2, 3)), "one value or a pair"),
        (lambda r: estimate_gain(r, "speed"), "unknown measure"),
        (lambda r: estimate_gain(r, beta=0.3), "choose from 0.0, 0.25"),
        (lambda r: estimate_gain(simulate_task("readout"), "auc"), "choose from accuracy$"),
        (lambda r: fit_depth_trend(r.isel(layer=[0])), "two or more"),
        (lambda r: bound_gain(r, margin=0), "above 0"),
        (lambda r: bound_gain(r.isel(beta=[0])), "no β but 0"),
    ],
)
def test_inference_rejects_invalid_arguments(sweep, call, message):
    with pytest.raises(InputError, match=message):
        call(sweep)


@pytest.mark.usefixtures("zero_pseudocount")
def test_interval_widens_only_for_distinct_seeds():
    single_seed = simulate_task("readout", effects={"tuning": [0.6]})
    same = single_seed.assign(score=single_seed.score.expand_dims(seed=3))
    pd.testing.assert_frame_equal(estimate_gain(same, beta=1), estimate_gain(single_seed, beta=1))

    varied = simulate_task(
        "readout", effects={"tuning": [0.6]}, networks=3, network_sd=2, variance_fractions=(0, 0, 0)
    )
    seed_gains = [estimate_gain(varied.isel(seed=seed), beta=1)["gain"].item() for seed in range(3)]
    row, over_seeds = (
        estimate_gain(varied, beta=1).iloc[0],
        stats.ttest_1samp(seed_gains, 0).confidence_interval(),
    )
    assert row.gain == pytest.approx(np.mean(seed_gains))
    assert (row.gain_low, row.gain_high) == pytest.approx(np.clip(over_seeds, -1, 1), abs=0.03)
