"""End-to-end tests of `run_sweep`."""

import json

import numpy as np
import pytest
import torch
import xarray as xr
import zoo
from PIL import Image
from reference import compute_hooked_features, make_gain_edit
from sklearn.linear_model import LogisticRegression

import bioattn
from bioattn import InputError


def test_detection_scores_match_independent_reference(sweep, pictures):
    result, model = sweep(task="detection")["detection"], zoo.seeded(zoo.chain_model)
    fit = bioattn.load_corpus(pictures).fit_items()

    def load_inputs(ids):
        pixels = np.array([[np.asarray(Image.open(pictures / name)) for name in row] for row in ids]).mean(1)
        return torch.tensor((pixels / 255 - zoo.SMALL.mean) / zoo.SMALL.std).float().permute(0, 3, 1, 2)

    means, clean = [], load_inputs(fit[["id"]].to_numpy())
    features = (
        compute_hooked_features(model, clean, {"4": lambda x: means.append(x.mean((2, 3)))}).double().numpy()
    )
    is_target = (fit["category"] == "d").to_numpy()
    f = ((means[0][is_target.copy()].mean(0) - means[0].mean(0)) / means[0].std(0, correction=0)).nan_to_num()
    readout = LogisticRegression(
        alpha=features.var(0).sum() / 16, class_weight="balanced", tol=1e-8, max_iter=5000
    )
    readout.fit(features, is_target)
    cued = result.to_dataset().sel(category="d", layer="relu4", attention="tuning")
    for beta in (0, 0.5, 2):
        attended = compute_hooked_features(
            model, load_inputs(cued["source"].values), {"4": make_gain_edit(f, beta)}
        )
        np.testing.assert_allclose(
            cued["score"].sel(beta=beta), readout.decision_function(attended), atol=0.03, rtol=0.01
        )
    assert cued["truth"].values.tolist() == ["d" in row for row in cued["source_category"].values]
    assert cued["truth"].sum() == 4


@pytest.mark.parametrize("task", ["detection", "readout"])
def test_sweep_shares_no_source_between_splits_or_halves(sweep, pictures, task):
    result = sweep(trials=30)[task]
    halves = [set(result["source"].values[result["half"].values == half].flat) for half in (0, 1)]
    assert all(halves)
    assert not halves[0] & halves[1]
    assert not (halves[0] | halves[1]) & set(bioattn.load_corpus(pictures).fit_items()["id"])


@pytest.mark.slow
def test_sweep_is_reproducible_from_empty_cache(sweep, tmp_path, monkeypatch):
    results = []
    for run, seed in enumerate((3, 3, 4)):
        monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / str(run)))
        options = {
            "attention": ["tuning:shuffled", "learned"],
            "layers": 3,
            "categories": "a",
            "fit_trials": 16,
        }
        results.append(sweep(seed=seed, precision="auto", **options))
    for task in results[0]:
        xr.testing.assert_identical(*(run[task].to_dataset().drop_vars("fit_seconds") for run in results[:2]))
    assert not results[0]["detection"]["score"].equals(results[2]["detection"]["score"])


def test_tasks_with_shared_display_match_separate_sweeps(sweep, tmp_path, monkeypatch):
    options = {"data": "gratings", "categories": [0, 40], "trials": 7, "betas": None, "layers": [1, 3]}
    both = sweep(**options)
    assert both["readout"].attrs["question"] == "colour readout"
    for task in both:
        monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / task))
        xr.testing.assert_allclose(
            both[task].to_dataset(), sweep(task=task, **options)[task].to_dataset(), atol=1e-4
        )


def test_attention_raises_position_readout_above_chance(sweep):
    table = bioattn.summarize(sweep(task="readout", trials=24, betas=[2, 8], layers=3))
    assert table["baseline"].item() == pytest.approx(0.25, abs=0.1)
    assert table["accuracy"].item() > 0.6


def test_scores_are_nan_only_outside_each_cells_grid(sweep):
    options = {"attention": ["tuning", "spatial"], "layers": ["3+1", 2, "together"], "betas": None}
    result = sweep(task="detection", display="array", **options)["detection"]
    assert result["layer"].values.tolist() == ["relu4", "relu1+relu7", "together"]
    np.testing.assert_array_equal(result["depth"], [2, np.nan, np.nan])
    assert (result["score"].notnull() == result["swept"]).all()
    assert ((result["swept"] & (result["added"] == 0)).sum("beta") == 4).all()
    assert not result["swept"].all()


def test_betas_from_arange_are_selectable(sweep):
    assert sweep(betas=np.arange(4) * 0.1, layers=3)["detection"]["score"].sel(beta=0.3).notnull().all()


def test_refitted_readout_exceeds_clean_readout(sweep):
    table = bioattn.summarize(
        sweep(refit=True, display="array", task="detection", layers=3, trials=40, fit_trials=200)
    )
    assert table["baseline_refit"].item() > table["baseline"].item() + 0.1


@pytest.mark.parametrize("model", ["zoo:listener", "zoo:spectrogram_reader"])
def test_sweep_runs_both_tasks_with_user_audio_model(sweep, voices, model):
    result = sweep(modality="audio", data=voices, model=model, categories=voices.categories[:2], fit_items=30)
    assert result["readout"]["choice"].values.tolist() == list("0123456789")
    assert result["readout"].attrs["clean_accuracy"] > 2 * result["readout"].attrs["chance"]
    assert result["detection"].attrs["builtin"] == 1
    assert len(bioattn.summarize(result)) == 4


def test_sweep_reports_eager_fallback_for_unexportable_model(sweep, capsys):
    eager, graph = sweep(model="zoo:branching", quiet=False), sweep(model="zoo:residual")
    assert "full passes" in capsys.readouterr().out
    assert "full passes" in eager["detection"].attrs["notes"]
    xr.testing.assert_allclose(eager["detection"]["score"], graph["detection"]["score"], atol=0.02, rtol=0.01)


def test_paper_preset_adds_beta_chosen_on_test_and_yields_to_explicit_options(sweep):
    result = sweep(preset="paper", task="detection", layers=3)
    assert (
        result["detection"].sizes["trial"] == json.loads(result["detection"].attrs["config"])["trials"] == 8
    )
    table = bioattn.summarize(result)
    assert table["accuracy_beta_chosen_on_test"].item() >= table["accuracy"].item() - 1e-9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 9}, "unknown layer '9'; choose from 1 to 3"),
        ({"categories": "z"}, "choose from a, b, c, d, e"),
        ({"betas": [float("inf")]}, "finite"),
        ({"trials": 3}, "trials= must be a whole number from 4"),
        ({"trials": 10**7}, "past the limit"),
        ({"model": "vgg"}, "choose from vgg16"),
        ({"model": "timm/resnet5"}, "resnet50"),
        ({"model": "zoo:nothing"}, "chain"),
        ({"model": "nowhere:net"}, "No module named"),
        ({"model": "zoo:seeded"}, "TypeError"),
        ({"model": "torchvision.models:resnet18"}, "random weights"),
        ({"model": "zoo:listener"}, "is for audio"),
        ({"device": "cuda:99"}, "cpu"),
        ({"layer": 3}, "unknown option 'layer'"),
    ],
)
def test_sweep_rejects_invalid_options_in_one_line_before_computing(sweep, empty_cache, options, message):
    with pytest.raises(InputError, match=message) as error:
        sweep(**options)
    assert "\n" not in str(error.value)
    assert not any(empty_cache.rglob("responses"))


def test_sweep_rejects_too_few_categories(sweep, pictures):
    with pytest.raises(InputError, match="at least 3"):
        sweep(data=bioattn.load_corpus(pictures, only=["a", "b"]))
