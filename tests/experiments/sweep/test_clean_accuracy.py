"""Readouts are tested against chance, and seeds that change no score are neither computed nor counted."""

import pytest
import torch
from torch import nn

import bioattn
from bioattn.cli.reports import print_task_summary
from bioattn.experiments.config import SweepOptions
from bioattn.experiments.sweep import scoring
from bioattn.experiments.sweep.plan_builder import build_plan
from bioattn.experiments.sweep.runtime_estimate import estimate_pass_count

SMALL_OPTIONS = {"layers": 1, "betas": 1, "fit_items": 10}


def build_network(*, is_dead):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 2)
    )
    if is_dead:
        nn.init.constant_(model[0].bias, -1e4)
    return bioattn.Backbone(model.eval(), bioattn.Pixels(16, 1.0))


def build_network_dead_at_seed_1():
    return build_network(is_dead=torch.initial_seed() == 1)


def test_sweep_flags_seed_whose_readout_is_at_chance(sweep, capsys):
    result = sweep(model=f"{__name__}:build_network_dead_at_seed_1", seeds=[0, 1], **SMALL_OPTIONS)
    for name in ("detection", "readout"):
        task = result[name].to_dataset()
        assert "at seed 1 cannot be told from chance" in task.notes
        assert task.at_chance.values.ravel().tolist() == [False, True]
        assert not bioattn.bound_gain(task, margin=0.9).equivalent.any()
        assert not bioattn.summarize(task.sel(seed=0, attention="tuning")).at_chance.any()
    print_task_summary(bioattn.summarize(task), task)
    assert "at seed 1 cannot be told from chance" in capsys.readouterr().out


@pytest.mark.usefixtures("empty_cache")
def test_sweep_computes_and_counts_equivalent_seeds_once(sweep, monkeypatch, capsys):
    branch_counts, score_branches = [], scoring.score_branches
    monkeypatch.setattr(
        scoring, "score_branches", lambda *args: branch_counts.append(len(args[2])) or score_branches(*args)
    )
    options = {"task": "detection", "categories": "a", "attention": ["tuning", "tuning:shuffled"]}
    result = sweep(seeds=[0, 1], **options | SMALL_OPTIONS)
    # Present and absent trials: the baseline and both mechanisms, then only the second seed's shuffle.
    assert branch_counts == [3, 3, 1, 1]
    assert "chance" not in result["detection"].notes
    summary = bioattn.summarize(result)
    assert summary.n_seeds.tolist() == [1, 2]
    print_task_summary(summary, result["detection"].to_dataset())
    assert "same scores for tuning," in capsys.readouterr().out


def test_estimate_pass_count_counts_only_seeds_that_change_scores(pictures):
    def compute_ratio(**overrides):
        """Return the estimate for three seeds, relative to the estimate for one."""
        options = {"data": pictures, "model": build_network(is_dead=False), **SMALL_OPTIONS} | overrides
        one, three = (build_plan(SweepOptions("vision", seeds=range(count), **options)) for count in (1, 3))
        return estimate_pass_count(three) / estimate_pass_count(one)

    assert compute_ratio() == compute_ratio(model="zoo:chain") == 1
    assert 1 < compute_ratio(attention=["tuning", "tuning:shuffled"]) < 3
    assert compute_ratio(untrained=True) == pytest.approx(3)
    assert compute_ratio(model=f"{__name__}:build_network_dead_at_seed_1") == pytest.approx(3)
