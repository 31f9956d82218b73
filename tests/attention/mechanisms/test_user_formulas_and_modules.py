"""User-defined formulas and attention modules."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
import zoo
from torch import nn

import bioattn
from bioattn import InputError
from bioattn.cli.parser import main

NOISE_STD = 0
SMALL_OPTIONS = {"task": "detection", "layers": 3, "categories": "c", "fit_trials": 32}


def scale_tuning(responses, categories):
    responses *= 3  # in place, which must not affect the cached responses
    return bioattn.tuning_values(responses, categories) / 2


class Gate(nn.Module):
    """Works in place, and does not start as the identity."""

    slope = 1

    def __init__(self, channels):
        super().__init__()
        self.logits = nn.Parameter(torch.linspace(-1, 1, channels).view(-1, 1, 1))

    def forward(self, x):
        return x.mul_((self.slope * self.logits).sigmoid())


class Logarithm(Gate):
    def forward(self, x):
        return self.logits * x.log()


class Root(Gate):
    """Has a finite output, but an infinite gradient at 0."""

    def forward(self, x):
        return (x * self.logits.exp()).sqrt()


def test_sweep_raises_when_module_gradient_is_nan(sweep):
    with pytest.raises(InputError, match="x gives NaN"):
        sweep(**SMALL_OPTIONS, modules={"x": Root})


def select_scores(result, attention):
    return result["detection"]["score"].sel(attention=attention, drop=True)


def test_formula_combines_with_rules_and_controls(sweep):
    names = [source + suffix for source in ("half", "tuning") for suffix in ("", "-additive", ":wrong-cue")]
    result = sweep(**SMALL_OPTIONS, attention=names, sources={"half": scale_tuning}, betas=[1, 2])
    for user_name, built_in_name in zip(names[:3], names[3:], strict=True):
        np.testing.assert_allclose(
            select_scores(result, user_name).sel(beta=2),
            select_scores(result, built_in_name).sel(beta=1),
            atol=1e-3,
        )
    assert json.loads(result["detection"].attrs["config"])["sources"] == {
        "half": "<Python object: scale_tuning>"
    }


def test_formula_object_equals_its_registered_name(sweep):
    result = sweep(**SMALL_OPTIONS, attention=[scale_tuning, "half"], sources={"half": scale_tuning})
    xr.testing.assert_equal(select_scores(result, "scale_tuning"), select_scores(result, "half"))


def test_user_module_starts_as_identity_and_learns(sweep):
    result = sweep(**SMALL_OPTIONS, modules={"gate": Gate, "plain": lambda channels: nn.Tanh()})["detection"]
    assert result["attention"].values.tolist() == ["tuning", "gate", "plain", "learned"]
    assert result["parameters"][1:3, 0].values.tolist() == [48 + 1, 1]
    curves = result["validation"][1:, 0, 0]
    np.testing.assert_allclose(curves[:, 0], curves[-1, 0].item(), rtol=1e-5)
    assert curves[0].min() < curves[0, 0]


def test_fit_leaves_shared_module_instance_unchanged(sweep):
    instance = Gate(48)
    sweep(**SMALL_OPTIONS | {"categories": ["a", "b"]}, modules={"x": lambda channels: instance})
    assert instance.logits.requires_grad
    assert torch.equal(instance.logits, Gate(48).logits)


@pytest.mark.slow
def test_edited_module_is_recomputed_and_does_not_overwrite_result(sweep, tmp_path, monkeypatch):
    options = SMALL_OPTIONS | {"attention": "gate", "modules": {"gate": Gate}}
    first = sweep(**options, out=tmp_path)
    xr.testing.assert_equal(
        select_scores(sweep(**options, out=tmp_path), "gate"), select_scores(first, "gate")
    )
    monkeypatch.setattr(Gate, "slope", -4)
    assert not select_scores(sweep(**options), "gate").equals(select_scores(first, "gate"))
    with pytest.raises(InputError, match="different experiment"):
        sweep(**options, out=tmp_path)


@pytest.mark.slow
def test_command_line_finds_code_in_working_directory(pictures, tmp_path, monkeypatch):
    (tmp_path / "ideas.py").write_text(
        "import bioattn\ndef signs(r, c):\n    return bioattn.tuning_values(r, c) > 0\n", "utf-8"
    )
    monkeypatch.chdir(tmp_path)
    arguments = "sweep --modality vision --model zoo:chain --layers 3 --sources up=ideas.py:signs"
    main([*arguments.split(), "--sources", "too=ideas:signs", "--out", "run", "--data", str(pictures)])
    assert set(pd.read_csv("run/summary.csv")["attention"]) == {"tuning", "up", "too"}


def test_compute_tuning_accepts_user_sources(pictures):
    backbone, corpus = zoo.chain(), bioattn.load_corpus(pictures)
    halved = bioattn.compute_tuning(backbone, corpus, "half", sources={"half": scale_tuning})
    xr.testing.assert_allclose(2 * halved, bioattn.compute_tuning(backbone, corpus), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": {"tuning": scale_tuning}}, "a new name"),
        ({"sources": {"a-b": scale_tuning}}, "a new name"),
        ({"sources": {"x": scale_tuning}, "modules": {"x": Gate}}, "a new name"),
        ({"sources": scale_tuning}, "name=module:function"),
        ({"sources": ["x=nowhere:f"]}, "No module named"),
        ({"sources": {"x": lambda r, c: r}}, "must give a DataFrame"),
        (
            {"sources": {"x": lambda r, c: scale_tuning(r, c).reset_index(drop=True)}},
            "categories as its index",
        ),
        ({"sources": {"x": lambda r, c: scale_tuning(r, c) * np.nan}}, "NaN"),
        ({"modules": {"x": lambda channels: 3}}, "must be an nn.Module"),
        ({"modules": {"x": Gate(48)}}, "got an instance"),
        ({"modules": {"x": lambda channels: nn.MaxPool2d(2)}}, "keep the shape"),
        ({"modules": {"x": lambda channels: Gate(5)}}, "fails on maps of shape"),
        ({"modules": {"x": Logarithm}}, "x gives NaN"),
        ({"attention": 3.5}, "source must be a name or a subclass"),
        ({"modules": {"x": Gate}, "attention": "x-freq"}, "takes no axes"),
    ],
)
def test_sweep_rejects_invalid_user_code_before_measuring(sweep, empty_cache, options, message):
    with pytest.raises(InputError, match=message):
        sweep(**SMALL_OPTIONS | options)
    assert not (empty_cache / "responses").exists()


class NoisyGains(nn.Module):
    """Uses views, a frozen parameter, and a global that matters only in training mode."""

    def __init__(self, channels):
        super().__init__()
        self.fixed = nn.Parameter(torch.ones(()), requires_grad=False)
        self.gains = nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, x):
        x = x + NOISE_STD * torch.randn_like(x) if self.training else x
        return x.view(len(x) * 4, -1).view_as(x) * self.gains * self.fixed


@pytest.mark.slow
def test_module_cache_key_covers_training_mode(sweep, monkeypatch):
    options = SMALL_OPTIONS | {"attention": "x", "modules": {"x": NoisyGains}}
    noiseless = select_scores(sweep(**options), "x")
    monkeypatch.setitem(globals(), "NOISE_STD", 0.05)
    assert not select_scores(sweep(**options), "x").equals(noiseless)


@dataclass
class ScaledTuning:
    """Applies `scale` only to real responses, not to the random probe, and reverses the columns."""

    scale: float

    def __call__(self, responses, categories):
        f = bioattn.tuning_values(responses, categories)
        return (f * (self.scale if len(responses) > 100 else 1)).iloc[:, ::-1]


@pytest.mark.slow
def test_saved_result_is_extended_only_with_equal_scores(sweep, tmp_path):
    first = sweep(**SMALL_OPTIONS, sources={"x": ScaledTuning(1)}, out=tmp_path)
    xr.testing.assert_equal(select_scores(first, "x"), select_scores(first, "tuning"))
    extended_options = SMALL_OPTIONS | {"layers": [2, 3], "attention": ["tuning", "se"], "out": tmp_path}
    sweep(**extended_options, sources={"x": ScaledTuning(1)})
    with pytest.raises(InputError, match="different experiment"):
        sweep(**extended_options, sources={"x": ScaledTuning(2)})
    assert bioattn.load_result(tmp_path)["detection"].sizes["layer"] == 2
