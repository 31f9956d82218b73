"""`compute_tuning` and `measure_responses`, and the metrics of their results."""

import inspect
import pickle

import numpy as np
import pytest
import torch
import xarray as xr
import zoo

import bioattn
from bioattn import InputError


@pytest.fixture(scope="module")
def responses(backbone, corpus):
    return bioattn.measure_responses(backbone, corpus, precision="float32")


def test_compute_tuning_equals_z_score_of_recorded_means(backbone, corpus, tuning):
    items = corpus.fit_items()
    recording = bioattn.record(backbone, bioattn.make_stimuli(backbone, corpus, items["id"]))
    means = recording["relu#3"].values.mean((2, 3))
    is_varying = means.std(0) > 1e-4
    deviations = means[items["category"] == "e"].mean(0) - means.mean(0)
    expected = deviations[is_varying] / means.std(0)[is_varying]
    np.testing.assert_allclose(tuning["relu#3"].sel(category="e")[is_varying], expected, atol=1e-3)


@pytest.mark.parametrize(
    "function", [bioattn.compute_tuning, bioattn.correlate_gains, bioattn.measure_responses]
)
def test_observer_options_are_in_signature_and_help(function):
    assert inspect.signature(function).parameters["precision"].default == "auto"
    assert "\n    fit_items: " in function.__doc__
    assert "observer_options" not in function.__doc__


@pytest.mark.parametrize(("name", "suggestion"), [("layer", "layers"), ("fit_item", "fit_items")])
def test_compute_tuning_suggests_closest_option(backbone, corpus, name, suggestion):
    with pytest.raises(InputError, match=f"did you mean {suggestion}"):
        bioattn.compute_tuning(backbone, corpus, **{name: 1})


def test_measure_responses_raises_inside_attend(backbone, corpus, tuning, empty_cache):
    with bioattn.attend(backbone, tuning, "a", 1, 1), pytest.raises(InputError, match="inside attend"):
        bioattn.measure_responses(backbone, corpus)
    assert not (empty_cache / "responses").exists()


def test_measure_responses_reuses_executor_until_model_changes(corpus):
    backbone = zoo.residual()
    first, second = (bioattn.Observer(backbone, corpus, precision="float32") for _ in range(2))
    assert first.network is second.network
    assert pickle.loads(pickle.dumps(backbone)).prepared == {}

    def measure_first_layer():
        return bioattn.measure_responses(backbone, corpus, precision="float32")["relu"]

    original = measure_first_layer()
    with backbone.model.stem.register_forward_hook(lambda module, inputs, output: output / 2):
        xr.testing.assert_allclose(measure_first_layer(), original / 2)
    with torch.no_grad():
        for parameter in backbone.model.stem.parameters():
            parameter *= 4
    xr.testing.assert_allclose(measure_first_layer(), original * 4)


@pytest.fixture(scope="module")
def responses_by_beta(backbone, corpus):
    """Responses to the test items under attention at layer 2, and under the key 0 without attention."""
    options = {"split": "test", "precision": "float32"}
    return {
        beta: bioattn.measure_responses(backbone, corpus, layer=2 if beta else None, beta=beta, **options)
        for beta in (0, 0.5, 1.5)
    }


def test_fit_feature_similarity_recovers_gains_at_attended_layer(tuning, responses_by_beta):
    unattended, gains = responses_by_beta[0], (1 + 1.5 * tuning["relu#2"]).clip(0).values
    fits = bioattn.fit_feature_similarity(tuning, unattended, responses_by_beta[1.5])
    assert fits["layer"].values.tolist() == ["relu#2", "relu#3"]
    for channel in np.flatnonzero((unattended["relu#2"] > 0).all("item")):
        fit = fits.isel(layer=0, channel=channel)
        expected = np.polyfit(range(5), np.sort(gains[:, channel])[::-1], 1)
        np.testing.assert_allclose([fit["slope"], fit["intercept"]], expected, atol=1e-4)


def test_measure_modulation_follows_gains_at_attended_layer(corpus, tuning, responses_by_beta):
    unattended, weak, strong = responses_by_beta.values()
    rows = np.searchsorted(corpus.categories, unattended["category"].values)
    baseline, gains = unattended["relu#2"].values, (1 + 1.5 * tuning["relu#2"]).clip(0).values[rows]
    actual = bioattn.measure_modulation(unattended, strong).isel(layer=0)
    assert actual["silenced"] == pytest.approx((gains[baseline > 0] == 0).mean())
    assert actual["silenced"] > 0
    assert actual["change"] == pytest.approx(
        np.abs(baseline * (gains - 1)).mean() / baseline.mean(), rel=1e-4
    )
    assert bioattn.measure_modulation(unattended, weak)["change"][0] < actual["change"]
    with pytest.raises(InputError, match="unattended recording first"):
        bioattn.measure_modulation(strong, unattended)


def test_assess_tuning_distinguishes_tuned_maps_from_noise():
    rng, categories = np.random.default_rng(0), np.repeat(np.arange(20), 35)
    noise = rng.normal(size=(700, 200))
    tuned = np.c_[noise + rng.normal(size=(20, 200))[categories], np.zeros((700, 50))]
    layers = {"noise": (("item", "a"), noise, {"depth": 1}), "tuned": (("item", "b"), tuned, {"depth": 2})}
    metrics = bioattn.assess_tuning(xr.Dataset(layers, {"category": ("item", categories)}))
    # Lindsay and Miller report 0.372 under shuffled labels at this size.
    np.testing.assert_allclose(metrics["quality_shuffled"], 0.372, atol=0.025)
    np.testing.assert_allclose(metrics["reliability"], [0, 17 / 18], atol=0.05)
    np.testing.assert_allclose(metrics["tuned"], [0.05, 1], atol=0.04)
    np.testing.assert_allclose(metrics["dead"], [0, 0.2])


def test_correlate_tuning_equals_pearson_over_channels(backbone, corpus, tuning):
    gradient = bioattn.compute_tuning(
        backbone, corpus, "gradient", layers=[3], precision="float32", fit_trials=16
    )
    correlations = bioattn.correlate_tuning(tuning, gradient)
    assert dict(correlations.sizes) == {"layer": 1, "category": 5}
    expected = np.corrcoef(tuning["relu#3"][1], gradient["relu#3"][1])[0, 1]
    assert correlations[0, 1] == pytest.approx(expected, abs=1e-5)


def test_preferred_items_belong_to_preferred_category(backbone, corpus, tuning, responses):
    channel = int(tuning["relu"].sel(category="a").values.argmax())
    top_responses = bioattn.preferred_items(responses, 1, channel, count=4)
    assert (top_responses["category"] == "a").all()
    assert (top_responses.diff("item") <= 0).all()
    assert bioattn.make_stimuli(backbone, corpus, top_responses["item"].values).shape == (4, 32, 32, 3)


def test_metrics_reject_invalid_arguments(backbone, tuning, responses):
    for function, arguments, message in (
        (bioattn.assess_tuning, [tuning], "responses must be the dataset that measure_responses"),
        (bioattn.measure_modulation, [responses, responses[1]], "^attended must be"),
        (bioattn.correlate_tuning, [tuning[["relu"]], tuning[["relu#2"]]], "a layer in common"),
        (bioattn.preferred_items, [responses, 1, "a"], "channel must be a whole number"),
        (bioattn.describe_voices, [backbone, "voices"], "LogMel"),
    ):
        with pytest.raises(InputError, match=message):
            function(*arguments)
