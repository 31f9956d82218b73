"""Front ends, and how a backbone determines its own."""

import librosa
import numpy as np
import pytest
import timm
import torch
from configurable_models import STIMULI, build_encoder
from torch import nn

import bioattn
from bioattn import Backbone, InputError, LogMel, Pixels, Waveform


@pytest.mark.slow  # librosa compiles its kernels
def test_log_mel_matches_librosa_independently_of_batch():
    frontend = LogMel()
    sounds = frontend.noise(2) * np.float32([[0.01], [20]])
    power = librosa.feature.melspectrogram(y=sounds[0], sr=16000, n_fft=512, hop_length=250, n_mels=64)
    actual = frontend(torch.from_numpy(sounds))
    assert actual.shape == (2, 1, 64, 64)
    np.testing.assert_allclose(actual[0, 0], np.log10(1 + power[:, :64] / 1e-5), atol=1e-4)


def test_depict_matches_grey_model_input():
    grey = Pixels(16, 1.0, mean=0, std=1, grey=True)
    expected = 255 * grey(torch.tensor(STIMULI)).permute(0, 2, 3, 1).expand(-1, -1, -1, 3)
    np.testing.assert_allclose(grey.depict(STIMULI), expected, atol=0.51)


@pytest.mark.parametrize(
    ("frontend_class", "options", "message"),
    [
        (LogMel, {"hop": 0}, "hop must be a number above 0"),
        (Waveform, {"rate": "16k"}, "rate must be a number"),
        (Pixels, {"crop": "0.9"}, "crop must be .*; got '0.9'"),
        (Pixels, {"std": (1, 0, 1)}, "std must be nonzero"),
    ],
)
def test_frontend_rejects_invalid_field(frontend_class, options, message):
    with pytest.raises(InputError, match=message):
        frontend_class(**options)


@pytest.mark.parametrize(
    ("modality", "message"), [("vision", r"bioattn\.Pixels\("), ("audio", r"bioattn\.LogMel\(")]
)
def test_backbone_requires_frontend(modality, message):
    with pytest.raises(InputError, match=message):
        bioattn.run_sweep(modality, model=build_encoder(channels=1), quiet=True)
    with pytest.raises(InputError, match=message):
        Backbone(build_encoder())


def test_backbone_reads_frontend_from_timm_config():
    frontend = Backbone(nn.Sequential(timm.create_model("vit_tiny_patch16_384", depth=1))).frontend
    assert (frontend.size, frontend.mean, frontend.interpolation) == (384, (0.5, 0.5, 0.5), "bicubic")


def test_backbone_uses_timm_config_only_if_input_is_forwarded():
    timm_model = timm.create_model("test_resnet", num_classes=0)
    timm_model.pretrained_cfg |= {"input_size": (3, 32, 48), "crop_mode": "squash"}
    frontend = Backbone(nn.Sequential(timm_model, nn.Linear(timm_model.num_features, 2))).frontend
    assert (frontend.size, frontend.crop_mode) == ((32, 48), "squash")
    with pytest.raises(InputError, match="Pixels"):
        Backbone(nn.Sequential(nn.InstanceNorm2d(3), timm_model))


def test_backbone_infers_grey_from_input_channels():
    pixels = Pixels(32, mean=0.5, std=[0.25])
    assert Backbone(build_encoder(channels=1), pixels).frontend.grey is True
    assert Backbone(build_encoder(channels=3), pixels).frontend.grey is False
    ambiguous_model = build_encoder(lambda x: x.expand(-1, 3, -1, -1))
    with pytest.raises(InputError, match="grey=True or False"):
        Backbone(ambiguous_model, pixels)


def test_sweep_accepts_and_records_rectangular_grey_frontend(sweep):
    backbone = Backbone(build_encoder(channels=1), Pixels((21, 34), 1.0, mean=0.5, std=0.25))
    result = sweep(model=backbone, display="array", layers=2, attention=["tuning"])
    assert result["readout"].clean_accuracy > 0.9
    assert eval(result["detection"].preprocessing, {"Pixels": Pixels}) == backbone.frontend
