"""Patterns that vary over frequency or time, and the validation of audio mechanisms."""

import numpy as np
import pytest
import torch
from reference import compute_hooked_features

import bioattn
from bioattn import InputError
from bioattn.experiments.config import SweepOptions

SMALL_OPTIONS = {"model": "zoo:spectrogram_reader", "precision": "float32", "fit_items": 20, "quiet": True}


@pytest.fixture(scope="module")
def observer(hums):
    backbone = bioattn.load_backbone("zoo:spectrogram_reader", hums)
    return bioattn.Observer(backbone, hums, task="readout", fit_items=20, fit_trials=128, precision="float32")


@pytest.fixture(scope="module")
def trials(observer):
    return observer.trials(12, "low")


def compute_pattern(observer, trials, name):
    return observer.using(name).attention(trials, 1).modulations[0].f


@pytest.mark.parametrize(("axes", "averaged_axes"), [("", (2, 3)), ("-freq", 3), ("-time", 2)])
def test_tuning_patterns_match_formulas(observer, trials, axes, averaged_axes):
    clean_trials = observer.clean_fit
    activity = bioattn.record(observer.backbone, clean_trials.render(), [1])["relu1"].values.astype(float)
    responses, is_cued = (
        activity.mean(averaged_axes, keepdims=True),
        clean_trials.labels("category")[:, 0] == "low",
    )
    is_active = responses.std(0) > 1e-4
    tuning = (responses[is_cued].mean(0) - responses.mean(0))[is_active] / responses.std(0)[is_active]
    np.testing.assert_allclose(
        compute_pattern(observer, trials, f"tuning{axes}")[0].numpy()[is_active], tuning, atol=5e-3
    )
    uncentred = responses[is_cued].mean(0) / responses[is_cued].mean(0).max()
    np.testing.assert_allclose(compute_pattern(observer, trials, f"uncentred{axes}")[0], uncentred, atol=1e-4)


@pytest.mark.parametrize("source", ["gradient", "gaingrad", "learned", "cue"])
def test_fitted_sources_vary_over_named_axis(observer, trials, source):
    freq, time = (compute_pattern(observer, trials, f"{source}-{axes}") for axes in ("freq", "time"))
    assert (freq.shape[1:], time.shape[1:]) == ((8, 31, 1), (8, 1, 31))
    assert freq.std(2).max() > 0


def test_frequency_gains_match_hook_in_attend_and_sweep(observer, hums, trials):
    backbone, sounds = observer.backbone, trials.render()
    curves = bioattn.compute_tuning(backbone, hums, "tuning-freq", fit_items=20, precision="float32")
    gain = torch.tensor(1 + 0.5 * curves["relu1"].sel(category="low").values).clamp(min=0)[..., None]
    features = compute_hooked_features(backbone.model, backbone.preprocess(sounds), {"1": lambda x: x * gain})
    with bioattn.attend(backbone, curves, "low", 1, 0.5):
        torch.testing.assert_close(backbone(sounds), backbone.model[-1](features))
    result = bioattn.run_sweep(
        "audio", data=hums, attention="tuning-freq", betas=0.5, trials=12, **SMALL_OPTIONS
    )
    actual = result["readout"]["score"].sel(layer="relu1", beta=0.5, category="low")[0]
    expected = observer.readouts("low")["score"]({"features": features})
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_swapped_control_uses_distractor_pattern(observer, trials):
    swapped = compute_pattern(observer, trials, "tuning-freq:swapped")
    for f, distractor in zip(swapped, trials.labels("category")[:, 1], strict=True):
        assert torch.equal(f, compute_pattern(observer, trials.with_cues(distractor), "tuning-freq")[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_data": "fsdd"}, "needs train_together=True"),
        ({"hold_out": 20}, "needs train_together=True"),
        ({"cue_clips": 0}, "from 1 to 32"),
        ({"window": 100}, "from 0.25 to 30"),
        ({"distractors": 9}, "from 0 to 8"),
        ({"distractors": 1.5}, "whole number"),
        ({"levels": "loud"}, "finite number"),
        ({"levels": range(50)}, "past the limit"),
        ({"modality": "vision", "levels": 3}, "factor level of the display mixture is for audio"),
    ],
)
def test_sweep_options_reject_invalid_audio_values(options, message):
    with pytest.raises(InputError, match=message):
        SweepOptions(**{"modality": "audio"} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "uniform-freq"}, "uniform is the same for every channel"),
        ({"train_together": True}, "takes learned or cue gains, not tuning"),
        ({"train_together": True, "attention": "learned", "train_data": "voices"}, "takes cue gains"),
        ({"onsets": 0, "attention": "spatial-time"}, "leave out onsets="),
    ],
)
def test_sweep_rejects_invalid_audio_mechanism_before_measuring(hums, empty_cache, options, message):
    with pytest.raises(InputError, match=message):
        bioattn.run_sweep("audio", data=hums, **options, **SMALL_OPTIONS)
    assert not (empty_cache / "responses").exists()
