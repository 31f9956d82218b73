"""β grids are extended towards the best β."""

import numpy as np
import pytest
from simulation import simulate_task

import bioattn
from bioattn.analysis.cell import iter_cells
from bioattn.analysis.grid_boundaries import find_grid_extensions
from bioattn.analysis.results import find_task


class Weak(bioattn.Rule):
    """A rule whose best β lies past the end of the default grid."""

    def apply(self, activity, f, beta, mean_activity):
        return activity * (1 + beta / 12 * f).clamp(min=0)


class Overflowing(Weak):
    """A rule whose activity is not finite for β > 1."""

    def apply(self, activity, f, beta, mean_activity):
        return super().apply(activity, f, beta, mean_activity) / (beta <= 1)


@pytest.mark.parametrize(
    ("betas", "effect", "expected"),
    [
        ((0, 0.05, 0.25), 0.8, {0.5}),  # the effect peaks at β = 1
        ((0, 1.5, 4), 0.8, {0.75}),
        ((0, 0.25, 1, 4), 0.8, set()),
        ((0, 0.05, 0.25), -0.8, set()),
        ((0, 0.5, 1), -0.8, set()),
    ],
)
def test_find_grid_extensions_extends_only_ends_where_attention_helps(betas, effect, expected):
    task = simulate_task(effects={"tuning": [effect]}, betas=betas, trials=400, sources=200, memory=0.9)
    extensions = find_grid_extensions(find_task(task))
    assert {(extension.beta, extension.half) for extension in extensions} == {
        (beta, half) for beta in expected for half in (0, 1)
    }


def test_find_grid_extensions_halves_beta_when_second_overshoots():
    task = find_task(simulate_task(effects={"tuning": [0.0]}, betas=(0, 1, 2), trials=200, memory=1))
    assert not find_grid_extensions(task)
    overshot = task.assign(score=task["score"] + 3 * (task["beta"] == 2))
    assert {extension.beta for extension in find_grid_extensions(overshot)} == {0.5}


def test_best_selection_excludes_beta_that_only_other_half_requested():
    task = find_task(
        simulate_task(effects={"tuning": [1.5]}, betas=(0, 0.1, 0.2, 0.4), trials=400, memory=0.9)
    )
    task["added"] = task["swept"] * np.array([0, 0, 0, 1])
    is_flat = (task["half"] == 1) & (task["beta"] < 0.4)
    task["score"] = task["score"].where(~is_flat, task["score"].sel(beta=0))
    (cell,) = iter_cells(task)
    assert cell.betas[cell.best_selection.beta_indices].tolist() == [0.4, 0.1]


@pytest.mark.slow
def test_sweep_extends_default_grid_towards_best_beta(sweep, tmp_path):
    options = {
        "task": "detection",
        "layers": 3,
        "trials": 200,
        "model": "zoo:residual",
        "attention": bioattn.Mechanism("tuning", Weak()),
    }
    fixed, extended = sweep(**options, betas=[0.25, 0.5, 1]), sweep(**options, betas=None, out=tmp_path)
    assert "added" not in fixed["detection"]
    assert extended["detection"]["added"].sel(beta=[0, 1, 2]).values.ravel().tolist() == [0, 0, 3]
    before, after = (bioattn.summarize(result).iloc[0] for result in (fixed, extended))
    assert before["beta_half0"] == 1 < after["beta_half0"] <= 8
    assert after["gain"] > before["gain"]

    sweep(**options, betas=None, out=tmp_path)
    assert bioattn.summarize(bioattn.load_result(tmp_path))["gain"].item() == after["gain"]
    with pytest.raises(bioattn.InputError, match="different experiment"):
        sweep(**options, betas=[0.25, 0.5, 1], out=tmp_path)

    options["attention"] = [bioattn.Mechanism("tuning", Overflowing()), options["attention"]]
    both = sweep(**options, betas=None)["detection"]
    assert both["swept"].sel(beta=2).values.ravel().tolist() == [False, True]
    assert "tuning-overflowing at relu#3 stops short of β = 2" in both.attrs["notes"]


@pytest.mark.slow
def test_sweep_extends_cue_control_with_its_reference(sweep):
    control = bioattn.Mechanism("tuning", Weak(), "wrong-cue")
    result = sweep(
        task="detection", layers=3, trials=200, model="zoo:residual", attention=control, betas=None
    )
    np.testing.assert_array_equal(*result["detection"]["added"])
    control_betas, reference_betas = bioattn.summarize(result)[["beta_half0", "beta_half1"]].values.tolist()
    assert control_betas == reference_betas
    assert max(control_betas) > 1
