"""The built-in sources, rules and controls, and the names that combine them."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
import zoo
from reference import compute_hooked_features

import bioattn
from bioattn import InputError
from bioattn.attention.mechanisms.mechanism import resolve_mechanism
from bioattn.attention.tuning import tuning_values


def test_tuning_values_match_formula():
    responses = np.array([[1, 0, 7], [3, 0, 7], [5, 0, 7], [7, 4, 7]])
    # First map: mean 4 and SD √5 over all four items. Second: mean 1 and SD √3. The third never varies.
    expected = [[(3 - 4) / 5**0.5, (0 - 1) / 3**0.5, 0], [(7 - 4) / 5**0.5, (4 - 1) / 3**0.5, 0]]
    np.testing.assert_allclose(tuning_values(responses, np.array(list("aaab"))), expected)


@pytest.mark.parametrize(
    ("name", "sources", "rule", "control"),
    [
        ("tuning", ["tuning"], "multiplicative", None),
        ("gaingrad-positive:wrong-cue", ["gaingrad"], "positive", "wrong-cue"),
        ("tuning+spatial-time-additive:negated", ["tuning", "spatial"], "additive", "negated"),
    ],
)
def test_resolve_mechanism_parses_components(name, sources, rule, control):
    mechanism = resolve_mechanism(name)
    assert [source.name for source in mechanism.sources] == sources
    assert (mechanism.rule.name, mechanism.control and mechanism.control.name) == (rule, control)


@pytest.mark.parametrize(
    "name",
    ["", "tune", "tuning-", "tuning:", "tuning:odd", "tuning+tuning", "uniform:shuffled", "learned-additive"],
)
def test_resolve_mechanism_rejects_invalid_names(name):
    with pytest.raises(InputError):
        resolve_mechanism(name)


@pytest.fixture(scope="module")
def observer(pictures):
    corpus = bioattn.load_corpus(pictures)
    return bioattn.Observer(zoo.chain(), corpus, display="array", precision="float32", fit_trials=64)


@pytest.fixture(scope="module")
def trials(observer):
    return observer.trials(8, "c")


def compute_pattern(observer, trials, name, layer=2):
    return observer.using(name).attention(trials, layer).modulations[0].f


def test_controls_and_sums_transform_pattern(observer, trials):
    compute_f = partial(compute_pattern, observer, trials)
    assert torch.equal(compute_f("tuning:negated"), -compute_f("tuning"))
    assert not torch.equal(compute_f("tuning:shuffled"), compute_f("tuning"))
    assert torch.equal(compute_f("tuning:shuffled").sort(1).values, compute_f("tuning").sort(1).values)
    by_cue = {name: compute_pattern(observer, trials.with_cues(name), "tuning") for name in "abcde"}
    (wrong_cue,) = (name for name in by_cue if torch.equal(by_cue[name], compute_f("tuning:wrong-cue")))
    assert wrong_cue != "c"
    assert torch.equal(compute_f("tuning+spatial"), compute_f("tuning") + compute_f("spatial"))
    assert (compute_f("uniform") == 1).all()


def test_spatial_pattern_covers_target_quadrant(observer, trials):
    for name, item in (("spatial", 0), ("spatial:wrong-cue", 1)):
        single_item = dataclasses.replace(
            trials, items=trials.items[:, [item]], positions=trials.positions[:, [item]]
        )
        is_occupied = single_item.render().any(-1)
        np.testing.assert_array_equal(
            compute_pattern(observer, trials, name)[:, 0], np.where(is_occupied, 1, -1)
        )


def compute_overlap(start, stop, unit_count):
    """Return the fraction of each unit in a row that lies between two fractions of the row."""
    return np.diff(np.clip(np.arange(unit_count + 1), start * unit_count, stop * unit_count))


def test_spatial_audio_pattern_follows_voice_and_ignores_speaker(voices):
    observer = bioattn.Observer("zoo:spectrogram_reader", voices, fit_items=10)
    trials = observer.trials(24, voices.categories[0])
    present, absent = trials[trials.present], trials[~trials.present]
    single_item = dataclasses.replace(present, items=present.items[:, :1], positions=present.positions[:, :1])
    time_patterns = compute_pattern(observer, present, "spatial-time", layer=1)[:, 0]
    for (*_, start, stop), f, voice in zip(present.boxes, time_patterns, single_item.render(), strict=True):
        np.testing.assert_allclose(f, np.tile(2 * compute_overlap(start, stop, 31) - 1, (31, 1)), atol=1e-5)
        first, last = np.flatnonzero(voice)[[0, -1]] / 16000
        assert min(stop, last) - max(start, first) == pytest.approx(min(0.5, last - first), abs=1e-3)
    relocated = dataclasses.replace(absent, positions=present.positions)
    f = compute_pattern(observer, present, "spatial", layer=1)
    assert torch.equal(compute_pattern(observer, relocated, "spatial", layer=1), f)
    overlap = (f[:, 0] + 1) / 2
    np.testing.assert_allclose(overlap.amax(2).mean(1), 0.25, atol=1e-5)  # of the frequencies
    np.testing.assert_allclose(overlap.amax(1).mean(1), 0.5, atol=1e-5)  # of the time


@pytest.mark.parametrize("source", ["gradient", "gaingrad"])
def test_gradient_values_match_finite_differences(observer, trials, source):
    clutter, readout = observer.clutter("c"), observer.readouts("c")["score"]
    model, inputs = zoo.chain().model.double(), observer.backbone.preprocess(clutter.render()).double()

    def compute_loss(channel, step):
        perturbation = step * torch.eye(48, dtype=torch.double)[channel].view(-1, 1, 1)
        features = compute_hooked_features(
            model, inputs, {"7": lambda x: x + perturbation * (x if source == "gaingrad" else 1)}
        )
        logits = features.numpy() @ readout.weight[0] + readout.bias
        return np.logaddexp(0, np.where(clutter.labels("category")[:, 0] == "c", -logits, logits)).sum()

    actual = compute_pattern(observer, trials, source, layer=3).flatten().numpy()
    channels = [np.abs(actual).argmax(), 0, 1, 2, 3]
    slopes = np.array([compute_loss(channel, -1e-6) - compute_loss(channel, 1e-6) for channel in channels])
    np.testing.assert_allclose(actual[channels], slopes / abs(slopes[0]), atol=2e-3)


def test_mapgrad_scales_each_map_by_its_peak_over_categories(observer, trials):
    model, slopes = zoo.chain().model.eval(), {}
    for name in observer.corpus.categories:
        clutter, readout = observer.clutter(name), observer.readouts(name)["score"]
        activity = model[:8](observer.backbone.preprocess(clutter.render()).contiguous())
        logits = model[8:13](activity) @ torch.tensor(readout.weight[0]) + readout.bias[0]
        present = torch.tensor(clutter.labels("category")[:, 0] == name).float()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, present)
        slopes[name] = -torch.autograd.grad(loss, activity)[0].mean((0, 2, 3))
    expected = slopes["c"] / torch.stack(list(slopes.values())).abs().amax(0)
    np.testing.assert_allclose(
        compute_pattern(observer, trials, "mapgrad", layer=3).flatten(), expected, atol=2e-3
    )


@pytest.mark.slow
def test_learned_gains_generalize_to_test_trials(sweep):
    result = sweep(
        attention=["learned", "learned:negated"], layers=[3, "together"], task="detection", trials=40, betas=1
    )
    gains = bioattn.summarize(result).set_index(["attention", "layer"])["gain"]
    assert (gains["learned"] > 0.03).all()
    assert (gains["learned:negated"] <= 0).all()


def test_tuning_from_shuffled_labels_does_not_raise_auc(sweep):
    def compute_shuffled_tuning(responses, categories):
        return tuning_values(responses, np.random.default_rng(0).permutation(categories))

    options = {"task": "detection", "trials": 100, "betas": [0.25, 0.5, 1, 2]}
    unshuffled = bioattn.summarize(sweep(**options))
    shuffled = bioattn.summarize(
        sweep(**options, attention="mixed", sources={"mixed": compute_shuffled_tuning})
    )
    assert unshuffled["gain"].max() > shuffled["gain"].max() + 0.02
    assert (shuffled["auc_gain_low"] <= 0).all()
    assert shuffled["auc_gain"].max() < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "spatial", "task": "detection"}, 'display="array"'),
        ({"attention": "spatial", "task": "readout"}, "gives away the answer"),
        ({"attention": "spatial-freq", "task": "detection", "display": "array"}, "is for audio"),
        ({"attention": "tuning-additive", "sites": ["2"]}, "no rectifier"),
        ({"task": "readout", "display": "merged"}, 'display="array"'),
    ],
)
def test_sweep_rejects_mechanism_that_does_not_suit_task_or_site(sweep, options, message):
    with pytest.raises(InputError, match=message):
        sweep(**options)
