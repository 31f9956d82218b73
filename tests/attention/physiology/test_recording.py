"""`record`, checked against forward hooks and against the scores of a sweep."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr
import zoo
from reference import compute_hooked_features, compute_relative_error
from torch import nn

import bioattn
from bioattn import InputError, record
from bioattn.models.engine.recorder import ActivationCache

OBSERVER_OPTIONS = {"fit_items": 6, "fit_trials": 16, "precision": "float32"}
MECHANISMS = ["tuning", "spatial", "cue", "tuning:swapped", "gam", "tuning-additive"]
BETA = 0.5


@pytest.fixture(scope="module")
def observer(backbone, corpus):
    return bioattn.Observer(backbone, corpus, MECHANISMS, display="array", **OBSERVER_OPTIONS)


def compute_sweep_scores(backbone, corpus, attention, display):
    """Return a sweep's detection scores for 4 trials of category b, with attention at layer 2."""
    options = {"task": "detection", "layers": 2, "betas": BETA, "trials": 4, "categories": "b", "quiet": True}
    options |= {"data": corpus, "model": backbone, "attention": attention, "display": display}
    result = bioattn.run_sweep("vision", **options, **OBSERVER_OPTIONS)
    return result["detection"]["score"].sel(beta=BETA, category="b").isel(layer=0)


def build_reference_hooks(observer, trials):
    """Return forward hooks that attend at the second rectifier, whose maps are 15 × 15."""
    name = observer.mechanism.name
    responses = observer.responses(2)
    tuning = bioattn.tuning_values(responses, responses.index)
    cues = trials.labels("category")[:, 1] if name == "tuning:swapped" else trials.cues
    f = torch.tensor(tuning.loc[cues].to_numpy("float32"))[:, :, None, None]
    if name == "tuning-additive":
        return {"first": lambda x: x + responses.to_numpy().mean() * BETA * f}
    if name == "gam":
        (fitted,) = observer.attention(trials, 2).modulations
        return {"relu#2": lambda x: x + BETA * (fitted.module(x / fitted.scale) * fitted.scale - x)}
    if name == "cue":
        f = observer.attention(trials, 2).modulations[0].f
    if name == "spatial":
        first_half = torch.tensor([1] * 7 + [0.5] + [0] * 7)
        profiles = {"top": first_half, "left": first_half, "bottom": 1 - first_half, "right": 1 - first_half}
        coverage = [torch.outer(*map(profiles.get, place.split())) for place in trials.places[:, 0]]
        f = 2 * torch.stack(coverage)[:, None] - 1
    return {"relu#2": lambda x: x * (1 + BETA * f).clamp(min=0)}


@pytest.mark.parametrize("attention", MECHANISMS)
def test_record_matches_forward_hook(observer, backbone, attention):
    observer, hooked_activity = observer.using(attention), []
    trials = observer.trials(4, "b")
    hooks = build_reference_hooks(observer, trials) | {"relu#3": hooked_activity.append}
    compute_hooked_features(backbone.model, backbone.preprocess(trials.render()), hooks)
    attended = record(observer, trials, [2, 3], attend=2, beta=BETA)
    assert compute_relative_error(attended[3].values, hooked_activity[0]) < 1e-5
    assert compute_relative_error(record(observer, trials, 3)[3].values, hooked_activity[0]) > 1e-4


def test_record_scores_match_sweep(observer, backbone, corpus):
    expected, trials = compute_sweep_scores(backbone, corpus, MECHANISMS, "array"), observer.trials(4, "b")
    for attention in MECHANISMS:
        actual = record(observer.using(attention), trials, 3, attend=2, beta=BETA)["score"][:, 0]
        np.testing.assert_allclose(actual, expected.sel(attention=attention), atol=1e-5, err_msg=attention)


def test_record_scores_match_sweep_in_condition(backbone, corpus):
    display = bioattn.Array(set_size=[1, 2, 9])
    observer = bioattn.Observer(backbone, corpus, "spatial", display=display, **OBSERVER_OPTIONS)
    trials = observer.trials(4, "b", condition={"set_size": 2})
    actual = record(observer, trials, 3, attend=2, beta=BETA)["score"][:, 0]
    expected = compute_sweep_scores(backbone, corpus, "spatial", display)[0]
    np.testing.assert_allclose(actual, expected[expected["set_size"] == 2], atol=1e-5)


@pytest.mark.parametrize("attention", ["tuning", "spatial"])
def test_record_keeps_order_of_mixed_cues_and_matches_single_trials(observer, attention):
    observer, trials = observer.using(attention), observer.trials(2, ["c", "a"])[[2, 0, 3, 1]]
    batched = record(observer, trials, 3, attend=2)
    assert batched["cue"].values.tolist() == ["a", "c", "a", "c"]
    singles = [record(observer, trials[row], 3, attend=2) for row in range(4)]
    xr.testing.assert_allclose(xr.concat(singles, "stimulus"), batched, atol=1e-4)


def test_record_takes_cues_and_places_from_coordinates_or_arguments(observer, backbone, corpus):
    observer = observer.using("tuning+spatial")
    trials = observer.trials(6, "b")[:3]
    expected, places = record(observer, trials, 3, attend=2), trials.places[:, 0]
    labelled = bioattn.sample_trials(backbone, corpus, 3, cue="b", display="array")
    unlabelled = bioattn.make_stimuli(backbone, corpus, trials.labels("id"), "array", places=trials.places)
    for stimuli, arguments, rows in (
        (labelled, {}, [0, 1, 2]),
        (labelled[::-2], {}, [2, 0]),
        (labelled[1], {}, [1]),
        (unlabelled, {"cue": "B", "place": places}, [0, 1, 2]),
        (unlabelled[1], {"cue": "b", "place": places[1]}, [1]),
    ):
        actual = record(observer, stimuli, 3, attend=2, **arguments)
        xr.testing.assert_allclose(actual, expected.isel(stimulus=rows), atol=1e-4)
    overridden = record(observer, labelled[0], 3, attend=2, place=places[1])
    assert not np.allclose(overridden[3], expected[3][:1], atol=1e-3)


def test_record_ignores_places_from_different_grid(backbone, corpus):
    observer = bioattn.Observer(
        backbone, corpus, "spatial", display=bioattn.Array(grid=4), **OBSERVER_OPTIONS
    )
    stimuli = bioattn.sample_trials(backbone, corpus, 2, display=bioattn.Array(grid=3))
    with pytest.raises(InputError, match="needs a place"):
        record(observer, stimuli, attend=2)


@pytest.mark.parametrize("axes", [("row", "column"), "column", ("channel", "row", "column")])
def test_record_mean_over_equals_mean_of_full_recording(observer, axes):
    trials = observer.trials(2, "a")
    full, reduced = (record(observer, trials, [1, 3], attend=1, mean_over=over) for over in ((), axes))
    xr.testing.assert_allclose(reduced[3], full["relu#3"].mean(axes))
    xr.testing.assert_allclose(reduced["relu"], full[1].mean(axes))


def test_record_names_sequence_axis_time_or_token():
    backbone = zoo.listener()
    assert record(backbone, backbone.frontend.noise(2))[1].dims == ("stimulus", "channel", "time")
    assert replace(backbone.sites[0], axes=()).axis_names == ("token",)


def test_record_size_limit_applies_after_averaging(observer):
    trials, gigabytes = observer.trials(2, "a"), 2 * 32 * 15 * 15 * 4 / 1e9
    record(observer, trials, 3, most_gigabytes=gigabytes)
    with pytest.raises(InputError, match="mean_over"):
        record(observer, trials, [2, 3], most_gigabytes=gigabytes)
    record(observer, trials, mean_over="row", most_gigabytes=gigabytes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cue": None}, "pass cue="),
        ({"cue": ["a", "b", "c"]}, "each of the 2 stimuli"),
        ({"place": None}, "needs a place"),
        ({"place": "middle"}, "top left"),
        ({"beta": [1, 2]}, "one finite number"),
        ({"mean_over": "time"}, "channel, row, column"),
        ({"within": "top left"}, "top, bottom, left, right"),
        ({"stimuli": ["pictures"]}, "must be numbers"),
        ({"stimuli": "trials.csv"}, "cannot be read"),
        ({"backbone": "zoo:residual"}, "need an Observer"),
    ],
)
def test_record_rejects_invalid_argument(observer, overrides, message):
    arguments = {"backbone": observer.using("spatial"), "stimuli": zoo.SMALL.noise(2)}
    with pytest.raises(InputError, match=message):
        record(**arguments | {"attend": 2, "cue": "a", "place": "top left"} | overrides)


def test_record_within_averages_region_of_each_map(observer):
    trials = observer.trials(2, "b")
    full = record(observer, trials, 2, attend=1)[2].values
    actual = record(observer, trials, 2, attend=1, within=bioattn.Array().places["bottom left"])[2]
    np.testing.assert_allclose(actual, full[:, :, 7:, :8].mean((2, 3)), rtol=1e-5)


def test_record_before_attention_has_only_inherited_modulation(observer):
    trials = observer.trials(2, "b")
    recording = record(observer, trials, [1, 2], attend="1+2", before_attention=True)
    first, second = (observer.backbone.site(depth).name for depth in (1, 2))
    np.testing.assert_array_equal(recording[f"{first}_before"], record(observer, trials, 1)[1])
    np.testing.assert_array_equal(recording[f"{second}_before"], record(observer, trials, 2, attend=1)[2])


@pytest.mark.parametrize("attention", ["tuning", "tuning-additive"])
def test_record_is_unchanged_by_activation_cache(observer, attention):
    uncached, cached, trials = observer.using(attention), observer.using(attention), observer.trials(2, "b")
    cached.activation_cache = ActivationCache()
    for layers, beta in (([2, 3], 1), ([2, 3], 0.5), ([1, 3], 0.5)):
        actual = record(cached, trials, layers, attend=2, beta=beta)
        xr.testing.assert_identical(actual, record(uncached, trials, layers, attend=2, beta=beta))


def test_record_inside_attend_includes_gain(backbone, tuning, stimuli):
    unattended = record(backbone, stimuli)
    with bioattn.attend(backbone, tuning, "d", 2, 1):
        attended = record(backbone, stimuli)
    xr.testing.assert_equal(attended["relu"], unattended["relu"])
    gains = (1 + tuning["relu#2"].sel(category="d", drop=True)).clip(0)
    xr.testing.assert_allclose(attended["relu#2"], unattended["relu#2"] * gains)


def test_record_copies_activity_before_in_place_rectifier(backbone, stimuli):
    assert record(backbone.changed(sites=["stem"]), stimuli)["stem"].min() < 0


def build_group_norm_backbone():
    layers = (nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    return bioattn.Backbone(nn.Sequential(*layers), zoo.SMALL)


@pytest.mark.parametrize("build_backbone", [zoo.branching, zoo.untidy, build_group_norm_backbone])
def test_respond_ignores_later_changes_to_weights(build_backbone, corpus, stimuli):
    backbone = build_backbone()
    observer = bioattn.Observer(backbone, corpus, precision="float32")
    expected = observer.respond(stimuli[:1], "a", 1, 0.5)
    with torch.no_grad():
        for parameter in backbone.model.parameters():
            parameter[:4] = 0
    xr.testing.assert_equal(observer.respond(stimuli[:1], "a", 1, 0.5), expected)
    assert expected.sizes["stimulus"] == 1
