"""After an edit to user code, a sweep gives the scores that it would give with an empty cache."""

import numpy as np
import pytest
import torch
import zoo
from torch import nn

import bioattn
from bioattn.attention.mechanisms import fitting
from bioattn.experiments.sweep import scoring

SMALL = {"task": "detection", "layers": 3, "categories": "c", "fit_items": 8, "fit_trials": 16, "betas": 1}


def build_lesioned_model(get_scale):
    class Lesioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = zoo.chain().model

        def forward(self, x):
            mask = np.where(np.arange(32) < 16, get_scale(), 1).astype(np.float32)
            return self.layers[2:](self.layers[:2](x) * torch.tensor(mask).view(-1, 1, 1))

    return {"model": bioattn.Backbone(Lesioned().eval(), zoo.SMALL)}


def build_saturating_rule(get_scale):
    class Saturating(bioattn.Rule):
        def apply(self, activity, f, beta, mean_activity):
            attended, is_large = activity * (1 + beta * f), activity > 3 * mean_activity
            return (
                torch.where(is_large, get_scale() * attended, attended)
                if beta and is_large.any()
                else attended
            )

    return {"attention": bioattn.Mechanism("tuning", Saturating())}


def build_branching_module(get_scale):
    class Branching(nn.Conv2d):
        def forward(self, x):
            return get_scale() * super().forward(x) if len(x) > 3 else super().forward(x)

    return {
        "modules": {"branching": lambda channels: Branching(channels, channels, 1)},
        "attention": "branching",
    }


def build_branching_learner(get_scale):
    class Gains(nn.Module):
        def __init__(self, channel_count):
            super().__init__()
            self.f = nn.Parameter(torch.zeros(channel_count))

        def forward(self, trials, network):
            return [get_scale() * self.f if self.f.any() else self.f]

    class Branching(bioattn.Learner):
        def make(self, observer, sites, cues):
            return Gains(sites[0].channels)

    return {"attention": Branching()}


def compute_scores(sweep, options):
    return sweep(**SMALL | options)["detection"]["score"].values


def assert_edit_reaches_scores(compute, monkeypatch, tmp_path):
    before, actual = compute(0.5), compute(0.1)
    monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / "empty"))
    expected = compute(0.1)
    assert not np.allclose(before, expected, atol=1e-3)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [build_lesioned_model, build_saturating_rule, build_branching_module, build_branching_learner]
)
def test_cache_follows_edited_closure(sweep, build, monkeypatch, tmp_path):
    assert_edit_reaches_scores(
        lambda scale: compute_scores(sweep, build(lambda: scale)), monkeypatch, tmp_path
    )


@pytest.mark.slow
@pytest.mark.parametrize("build", [build_lesioned_model, build_saturating_rule, build_branching_module])
def test_cache_follows_input_that_only_real_batch_reveals(sweep, build, monkeypatch, tmp_path):
    def compute_at_scale(scale):
        monkeypatch.setattr(torch, "scale_for_test", scale, raising=False)  # libraries' state is not hashed
        return compute_scores(sweep, build(lambda: torch.scale_for_test))

    assert_edit_reaches_scores(compute_at_scale, monkeypatch, tmp_path)


@pytest.mark.slow
def test_saved_weights_do_not_serve_edited_learner(sweep, monkeypatch, tmp_path):
    sweep(**SMALL | build_branching_learner(lambda: 0.5), out=tmp_path / "first")
    edited = build_branching_learner(lambda: 0.1)
    actual = compute_scores(sweep, edited | {"weights": tmp_path / "first" / "weights.safetensors"})
    np.testing.assert_array_equal(actual, compute_scores(sweep, edited))


@pytest.mark.slow
def test_saved_weights_of_user_code_must_reproduce_their_loss(sweep, monkeypatch, tmp_path):
    def compute_at_scale(scale, **options):
        monkeypatch.setattr(torch, "scale_for_test", scale, raising=False)  # no cache key depends on this
        monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / f"cache-{scale}-{len(options)}"))
        return compute_scores(sweep, build_branching_learner(lambda: torch.scale_for_test) | options)

    original = compute_at_scale(1.0, out=tmp_path / "first")
    weights = {"weights": tmp_path / "first" / "weights.safetensors", "fit_trials": 16}
    np.testing.assert_array_equal(compute_at_scale(0.1, **weights), compute_at_scale(0.1))
    monkeypatch.setattr(fitting, "minimize_loss", lambda *args, **kwargs: pytest.fail("it was fitted again"))
    np.testing.assert_array_equal(compute_at_scale(1.0, **weights), original)


def test_cache_serves_unedited_code_and_computes_only_new_beta(sweep, monkeypatch):
    def build_options():
        return build_lesioned_model(lambda: 0.3) | build_saturating_rule(lambda: 0.3)

    compute_scores(sweep, build_options())
    computed_betas, compute = [], scoring._compute_scores

    def record_betas(network, stimuli, requests):
        computed_betas.extend(request.beta for request in requests)
        return compute(network, stimuli, requests)

    monkeypatch.setattr(scoring, "_compute_scores", record_betas)
    compute_scores(sweep, build_options() | {"betas": [1, 2]})
    assert set(computed_betas) == {2}


@pytest.mark.slow
def test_module_that_counts_its_calls_is_fitted_once(sweep, empty_cache, monkeypatch):
    calls, fits, minimize = [], [], fitting.minimize_loss
    monkeypatch.setattr(
        fitting, "minimize_loss", lambda *args, **kwargs: fits.append(1) or minimize(*args, **kwargs)
    )
    compute_scores(sweep, build_branching_module(lambda: calls.append(1) or 0.7))
    assert len(fits) == 2  # the module and its rival, `learned`


@pytest.mark.slow
def test_workers_accept_pickled_user_code(sweep):
    options = build_lesioned_model(lambda: 0.4) | build_saturating_rule(lambda: 0.4)
    actual = compute_scores(sweep, options | {"device": ["cpu", "cpu"]})
    np.testing.assert_allclose(actual, compute_scores(sweep, options), atol=1e-3)


def test_observer_follows_edited_formula(pictures):
    settings = {"scale": 1}

    def scale_tuning(responses, categories):
        return settings["scale"] * bioattn.tuning_values(responses, categories)

    observer = bioattn.Observer("zoo:chain", pictures, scale_tuning, fit_items=8, precision="float32")
    trials = observer.trials(2, "a")
    original = observer.attention(trials, 1).modulations[0].f
    settings["scale"] = 2
    torch.testing.assert_close(observer.attention(trials, 1).modulations[0].f, 2 * original)


def test_observer_follows_edited_display(pictures):
    settings = {"share": 0.9}

    class Blended(bioattn.Display):
        def compose(self, items, places, canvas):
            return settings["share"] * items[0] + (1 - settings["share"]) * items[1]

    def build_observer():
        options = {"fit_items": 8, "fit_trials": 8, "precision": "float32"}
        return bioattn.Observer("zoo:chain", pictures, "gradient", display=Blended(), **options)

    def compute_pattern(observer):
        return observer.attention(observer.trials(2, "a"), 1).modulations[0].f

    original = compute_pattern(observer := build_observer())
    settings["share"] = 0.2
    actual = compute_pattern(observer)
    assert not torch.allclose(actual, original)
    torch.testing.assert_close(actual, compute_pattern(build_observer()))
