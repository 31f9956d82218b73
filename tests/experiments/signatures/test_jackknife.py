import math

import numpy as np
import pytest
from scipy.stats import ttest_rel

from bioattn.experiments.signatures.jackknife import compute_p_value, estimate_mean, subtract_paired
from bioattn.signatures import Interval, jackknife


@pytest.mark.parametrize(("category_count", "category_sd"), [(3, 1), (6, 1), (6, 0), (12, 0.3)])
def test_jackknife_covers_mean_when_pairs_share_categories_and_items(category_count, category_sd):
    rng, intervals = np.random.default_rng(0), []
    for _ in range(300):
        targets = np.arange(category_count).repeat(6)
        pairs = np.c_[targets, (targets + rng.integers(1, category_count, len(targets))) % category_count]
        items = 6 * pairs + rng.integers(6, size=pairs.shape)
        effects = (
            rng.normal(0, category_sd, category_count)[pairs] + rng.normal(0, 1, 6 * category_count)[items]
        )
        outcomes = effects.sum(1) + rng.normal(0, 1, len(pairs))
        intervals.append(jackknife(lambda mask, values=outcomes: values[mask].mean(), [pairs, items % 20]))
    estimates, lows, highs = np.transpose([(ci.value, ci.low, ci.high) for ci in intervals])
    assert np.mean((lows < 0) & (highs > 0)) > 0.94
    assert np.median(highs - estimates) < (8 if category_count == 3 else 4) * np.std(estimates)


def test_jackknife_interval_is_infinite_with_one_valid_group():
    values, labels = np.array([1.0, np.nan, np.nan]), np.arange(3)[:, None]
    assert jackknife(lambda mask: np.nanmean(values[mask]), [labels]) == Interval(1, -math.inf, math.inf)
    assert jackknife(lambda mask: 1, [labels * 0]).high == math.inf


def test_jackknife_adds_minimum_error():
    interval = jackknife(lambda mask: 1, [np.arange(3)[:, None]], least_error=0.1)
    assert interval.high == pytest.approx(1.4303, abs=1e-4)


def test_subtract_paired_matches_paired_t_test():
    values, groups = np.array([0.0, 10, 20, 30]), [np.arange(4)[:, None]]
    shifted = values + np.array([0.9, 1.1, 0.9, 1.1])
    first, second = estimate_mean(shifted, groups), estimate_mean(values, groups)
    assert first.low < second.value < first.high  # the separate intervals do not resolve the difference
    difference, expected = subtract_paired(first, second), ttest_rel(shifted, values)
    assert (difference.low, difference.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert compute_p_value(difference) == pytest.approx(expected.pvalue)


def test_subtract_paired_returns_none_for_different_groupings():
    first, second = (
        estimate_mean(np.arange(4.0), [np.c_[labels]]) for labels in ([0, 1, 2, 3], [0, 0, 1, 1])
    )
    assert subtract_paired(first, second) is None
