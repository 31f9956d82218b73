"""Models that cannot be a backbone are rejected with the cause."""

import numpy as np
import pytest
import torch
import zoo
from configurable_models import STIMULI, Encoder, LayerSet, build_encoder, wrap_layer_set
from torch import nn
from torch.nn import functional

import bioattn
from bioattn import Backbone, InputError
from bioattn.models.engine.executor_selection import select_executor


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def build_model(flatten=None):
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), flatten or nn.Flatten(), nn.Linear(64, 3)).eval()


@pytest.mark.parametrize(
    ("flatten", "batch_size"),
    [
        (lambda x: x.flatten(1) + torch.zeros(50, 64), 50),
        (lambda x: x.view(16, -1), 16),
        (lambda x: x.view(1, -1), 1),
        (lambda x: x.view(3, 64), 3),
    ],
)
def test_backbone_reports_fixed_batch_size(flatten, batch_size):
    with pytest.raises(InputError, match=f"runs with a batch size of {batch_size} but fails"):
        Backbone(build_model(Lambda(flatten)), zoo.SMALL)


def test_backbone_reports_mismatched_input_shape():
    with pytest.raises(
        InputError, match=r"fails on input of shape \(3, 3, 48, 48\).*Backbone\(model, frontend\)"
    ):
        Backbone(build_model(), bioattn.Pixels(48))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_backbone_rejects_exported_model():
    program = torch.export.export(build_model(), (torch.zeros(2, 3, 32, 32),))
    for model in (
        program,
        program.module(),
        nn.Sequential(program.module()),
        torch.export.unflatten(program),
    ):
        with pytest.raises(InputError, match=r"torch\.export"):
            Backbone(model, zoo.SMALL)
        with pytest.raises(InputError, match=r"torch\.export"):
            bioattn.load_backbone(model)


def test_backbone_accepts_symbolically_traced_model():
    assert len(Backbone(torch.fx.symbolic_trace(build_model()), zoo.SMALL).sites) == 1


def test_backbone_rejects_dropout_in_eval_mode():
    with pytest.raises(InputError, match="dropout"):
        Backbone(build_encoder(functional.dropout), zoo.SMALL)


def test_backbone_rejects_buffer_updates_in_eval_mode():
    model = LayerSet(lambda model, x: model.classify(x - model.running_mean.lerp_(x.mean(), 1e-5)))
    model.register_buffer("running_mean", torch.zeros(()))
    with pytest.raises(InputError, match="updates its buffers"):
        Backbone(model, zoo.SMALL)


def test_backbone_rejects_site_that_is_modified_through_alias():
    class AliasingEncoder(Encoder):
        def __init__(self):
            super().__init__()
            self.first_channels = Lambda(lambda x: x[:, :4])

        def forward(self, x):
            x = self.conv1(x)
            self.first_channels(x).mul_(5)
            return self.conv2(x).relu()

    with pytest.raises(InputError, match="changes when the activity at its sites is copied"):
        Backbone(AliasingEncoder(), zoo.SMALL, sites=["first_channels"])


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: functional.batch_norm(x, None, None, training=True),
        lambda x: x / x.abs().max(),
        lambda x: x - x.mean(),
        lambda x: x - x.min(),
        lambda x: x / len(x),
        lambda x: x + torch.arange(len(x)).view(-1, 1, 1, 1),
    ],
)
def test_backbone_rejects_batch_dependence(transform):
    with pytest.raises(InputError, match="at relu depends on the other items of its batch"):
        Backbone(build_encoder(transform), zoo.SMALL)


def test_backbone_rejects_decibel_floor_from_batch_peak():
    from torchaudio.transforms import AmplitudeToDB, Spectrogram

    layers = [Spectrogram(128), AmplitudeToDB(top_db=80), nn.Flatten(1, -2), nn.Conv1d(65, 4, 3), nn.ReLU()]
    with pytest.raises(InputError, match="batch"):
        Backbone(nn.Sequential(*layers), bioattn.Waveform(2000))
    # With a channel axis, torchaudio takes the peak of each item.
    per_item_model = nn.Sequential(nn.Unflatten(1, (1, -1)), *layers)
    assert Backbone(per_item_model, bioattn.Waveform(2000)).feature_count == 4


def scale_if_any_item_is_bright(model, x):
    return model.classify(x / 2 if x.mean((1, 2, 3)).max() > 1 else x)


def center_with_large_offset(model, x):
    vector = model.embed(x)
    return model.head(1000 + vector - vector.mean(0))


@pytest.mark.parametrize("forward", [scale_if_any_item_is_bright, center_with_large_offset])
def test_select_executor_rejects_batch_dependence_that_probes_miss(forward):
    backbone, stimuli = wrap_layer_set(forward), STIMULI.astype(np.float32)
    stimuli[0] = 250
    with pytest.raises(InputError, match="other items of its batch"):
        select_executor(backbone, [], stimuli, torch.device("cpu"), "float32")


def test_sweep_rejects_batch_dependent_attention_module(sweep):
    class SubtractBatchMean(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.strength = nn.Parameter(torch.zeros(1))

        def forward(self, x):
            return x - self.strength * x.mean(0)

    with pytest.raises(InputError, match="other items of its batch"):
        sweep(modules={"relative": SubtractBatchMean})
