"""The default sites, features and channel axes of models with varied layers, outputs and control flow."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import timm
import torch
import zoo
from configurable_models import (
    STIMULI,
    Encoder,
    LayerSet,
    build_encoder,
    compute_engine_features,
    pool_maps,
    run_unwrapped,
    wrap_layer_set,
)
from torch import nn
from torch.nn import functional

import bioattn
from bioattn import Backbone, InputError

NamedTupleOutput = collections.namedtuple("NamedTupleOutput", "maps vector")


@dataclasses.dataclass(frozen=True)
class DataclassOutput:
    early: torch.Tensor
    vector: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class SlotsOutput:
    states: list


class TimeFirstTransformer(nn.Module):
    """Its blocks have the axes (time, item, channel)."""

    def __init__(self, frame_count):
        super().__init__()
        self.conv = nn.Conv1d(64, 8, 64 // frame_count, 64 // frame_count)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2)))

    def forward(self, x):
        return self.blocks(self.conv(x[:, 0]).permute(2, 0, 1))


def run_with_side_head(model, x):
    early = model.block1(x)
    logits = model.head(pool_maps(model.block2(model.block2(early))))
    return logits, model.side_head(pool_maps(model.side_block(early)))


def run_through_slice(model, x):
    buffer = torch.zeros(len(x), 8)
    buffer[:, :6].add_(model.embed(x))
    return model.head(buffer[:, 1:7])


def run_through_numpy(model, x):
    return model.head(pool_maps(model.block2(torch.from_numpy(model.block1(x).detach().numpy()))))


def test_sites_include_each_call_of_shared_module():
    assert [site.name for site in zoo.residual().sites] == ["relu", "relu#2", "relu#3"]


def test_sites_exclude_dense_rectifiers_unless_named():
    assert [site.name for site in zoo.chain().sites] == ["relu1", "relu4", "relu7"]
    named = bioattn.load_backbone("zoo:chain", sites=["12", "2"])
    assert [(site.name, site.channels) for site in named.sites] == [("conv2d2", 32), ("relu12", 1536)]


def test_sites_include_torch_transformer_layers():
    layers = [nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Flatten(1, 2), nn.Linear(64, 16), *layers, nn.Flatten(), nn.Linear(64 * 16, 3))
    assert [(site.name, site.channels, site.extent) for site in Backbone(model, bioattn.LogMel()).sites] == [
        ("transformerencoderlayer2", 16, (64,)),
        ("transformerencoderlayer3", 16, (64,)),
    ]


def test_sites_exclude_transformer_with_attention_pooling():
    backbone = Backbone(timm.create_model("test_vit3", depth=2))
    assert [site.name for site in backbone.sites] == ["blocks.0", "blocks.1"]
    assert backbone.features.name == "head.linear.input"


@pytest.mark.parametrize("forward", [run_through_slice, run_through_numpy])
def test_sites_reach_features_through_views_and_numpy(forward):
    assert len(wrap_layer_set(forward).sites) == 2


@pytest.mark.parametrize("frame_count", [2, 8, 16])
def test_time_first_site_is_edited_with_items_first(frame_count):
    model = zoo.seeded(lambda: TimeFirstTransformer(frame_count)).eval()
    backbone = Backbone(model, bioattn.LogMel())
    assert [(site.channels, site.extent) for site in backbone.sites] == [(8, (frame_count,))] * 2
    assert Backbone(backbone.model, backbone.frontend, channel_axis=2).sites == backbone.sites
    site, gains = backbone.sites[0], torch.rand(4, 8, generator=torch.Generator().manual_seed(0))
    edits = {site.point: lambda x: x * site.broadcast_to_activity(gains)}
    with torch.no_grad():
        actual = backbone.outputs(backbone.preprocess(backbone.frontend.noise(4)), edits)["features"]
    with model.blocks[0].register_forward_hook(lambda module, args, output: output * gains):
        torch.testing.assert_close(actual, run_unwrapped(backbone).mean(0), atol=1e-5, rtol=1e-4)


def test_time_first_model_runs_in_graph_executor():
    backbone = Backbone(zoo.seeded(lambda: TimeFirstTransformer(4)), bioattn.LogMel())
    actual, uses_graph_executor = compute_engine_features(backbone)
    torch.testing.assert_close(actual, run_unwrapped(backbone).mean(0), atol=1e-5, rtol=1e-4)
    assert uses_graph_executor


@pytest.mark.parametrize(
    "pack_output",
    [
        lambda early, vector: vector,
        lambda early, vector: (early, vector),
        lambda early, vector: [None, [vector]],
        lambda early, vector: NamedTupleOutput(early, vector),
        lambda early, vector: {"early": early, "best": vector.argmax(1), "embedding": vector},
        lambda early, vector: DataclassOutput(early, vector),
        lambda early, vector: types.SimpleNamespace(size=vector.norm(dim=1, keepdim=True), vector=vector),
    ],
)
def test_features_default_to_output_that_all_sites_reach(pack_output):
    def slice_and_flip(x):
        return x[:, [2, 1, 0]] - x[..., :1, :]

    model = build_encoder(slice_and_flip, lambda early, late: pack_output(early, pool_maps(late)))
    backbone = Backbone(model, zoo.SMALL)
    inputs = backbone.preprocess(STIMULI)
    actual = backbone.outputs(inputs, {})["features"]
    torch.testing.assert_close(actual, run_unwrapped(backbone, build_encoder(slice_and_flip)))
    with backbone.editing({backbone.features.point: torch.clone}):
        assert type(backbone(inputs)) is type(run_unwrapped(backbone))


def test_features_accept_output_key():
    model = build_encoder(pool=lambda early, late: {"maps": late, "peaks": late.amax((2, 3))})
    backbone = Backbone(model, zoo.SMALL, features="output[maps]")
    actual, uses_graph_executor = compute_engine_features(backbone)
    torch.testing.assert_close(actual, run_unwrapped(backbone)["maps"].flatten(1))
    assert uses_graph_executor


@pytest.mark.parametrize(
    ("build_layers", "expected"),
    [
        (lambda: [Encoder(), nn.Linear(8, 6), nn.ReLU(), nn.Dropout()], "output"),
        (lambda: [Encoder(pool=lambda early, late: late), bioattn.nn.make_module("se", 8)], "output"),
        (lambda: [Encoder(), nn.Linear(8, 6), nn.Softmax(1)], "1.linear.input"),
    ],
)
def test_features_distinguish_classifier_from_hidden_layer(build_layers, expected):
    assert Backbone(zoo.seeded(lambda: nn.Sequential(*build_layers())), zoo.SMALL).features.name == expected


def test_features_ignore_side_head_that_runs_last():
    backbone = wrap_layer_set(run_with_side_head)
    assert backbone.features.name == "head.linear.input"
    assert [site.name for site in backbone.sites] == ["block1.1", "block2.1", "block2.1#2"]
    assert backbone.last_map.name == "block2.1#2"


@pytest.mark.parametrize(
    "postprocess",
    [
        lambda model, vector: SlotsOutput([vector]),
        lambda model, vector: types.MappingProxyType({"vector": vector}),
        lambda model, vector: model.head(vector).detach().numpy(),
        lambda model, vector: (
            model.head(vector) + torch.randn(len(vector), 3) * model.side_head(vector).exp()
        ),
    ],
)
@torch.no_grad()
def test_features_ignore_postprocessing(postprocess):
    backbone = wrap_layer_set(lambda model, x: postprocess(model, model.embed(x)))
    inputs = backbone.preprocess(STIMULI)
    torch.testing.assert_close(backbone.outputs(inputs, {})["features"], backbone.model.embed(inputs))


def test_features_of_transformers_encoders_are_their_output():
    from transformers import Dinov2Config, Dinov2Model, WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    dino_model = zoo.seeded(lambda: Dinov2Model(Dinov2Config(image_size=32, patch_size=8, **sizes)))
    sizes = {"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    config = WhisperConfig(num_mel_bins=64, max_source_positions=32, **sizes)
    whisper_model = zoo.seeded(lambda: nn.Sequential(nn.Flatten(1, 2), WhisperEncoder(config)))
    dino, whisper = Backbone(dino_model, zoo.SMALL), Backbone(whisper_model, bioattn.LogMel())
    assert len(dino.sites) == len(whisper.sites) == 2
    torch.testing.assert_close(compute_engine_features(dino)[0], run_unwrapped(dino).pooler_output)
    expected = run_unwrapped(whisper).last_hidden_state.mean(1)
    torch.testing.assert_close(compute_engine_features(whisper)[0], expected)


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: model.head(torch.no_grad()(model.embed)(x)),
        lambda model, x: model.head(model.embed(x).squeeze()),
        lambda model, x: functional.linear(
            bias=model.head.bias, weight=model.head.weight, input=model.embed(x)
        ),
    ],
)
def test_equivalent_forward_gives_same_features_and_grad_cam(forward):
    variant, reference = wrap_layer_set(forward), wrap_layer_set(LayerSet.classify)
    assert variant.features.shape == reference.features.shape
    maps = bioattn.grad_cam(reference, STIMULI, 0, layer=1)
    assert maps.max() > 0
    for count in (1, 4):
        np.testing.assert_allclose(bioattn.grad_cam(variant, STIMULI[:count], 0, 1), maps[:count], atol=1e-7)


def test_grad_cam_finds_logits_in_mapping():
    maps = bioattn.grad_cam(zoo.untidy(), zoo.SMALL.noise(2), 1)
    assert maps.shape == (2, 8, 8)
    assert maps.max() > 0


def test_check_reach_rejects_site_without_path_to_features(sweep):
    sites, features = ["block1", "block2"], "side_head.linear.input"
    backbone = wrap_layer_set(run_with_side_head, sites=sites, features=features)
    with pytest.raises(InputError, match=r"does not compute its features, .* from block2"):
        sweep(model=backbone)


@pytest.mark.parametrize("stop_gradient", [torch.detach, lambda x: x.data])
def test_check_reach_rejects_stopped_gradient(stop_gradient, sweep):
    backbone = wrap_layer_set(
        lambda model, x: model.head(pool_maps(model.block2(stop_gradient(model.block1(x)))))
    )
    with pytest.raises(InputError, match=r"no gradient reaches block1\.1"):
        sweep(model=backbone, attention="gradient")
    with pytest.raises(InputError, match="no gradient"):
        bioattn.grad_cam(backbone, STIMULI, 0, layer=1)


@pytest.mark.parametrize(
    ("rearrange", "channels"),
    [
        (lambda x: functional.layer_norm(x, x.shape[1:]), 12),
        (lambda x: x.permute(0, 2, 3, 1)[..., :5], 5),
        (lambda x: x.flatten(1, 2).mT, 12 * 15),
        (lambda x: x.mean(2).unsqueeze(1), 12),
        (lambda x: x.permute(3, 0, 2, 1).flatten(2), 12 * 15),
        (lambda x: (x.flatten(2) @ (x.flatten(2).mT @ x.flatten(2))).view_as(x) + x, 12),
        (lambda x: [x, functional.linear(x, torch.ones(3, 15))][0], 12),
    ],
)
def test_channel_axis_is_tracked_through_rearrangement(rearrange, channels):
    class Rearranged(Encoder):
        def forward(self, x):
            return rearrange(self.conv1(x)).relu()

    assert Backbone(Rearranged(), zoo.SMALL).sites[0].channels == channels


def test_channel_axis_is_distinguished_from_axis_of_same_length():
    class ConvLSTM(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.squeeze = nn.Conv2d(1, 64, 1), nn.Linear(64, 64)
            self.lstm, self.head = nn.LSTM(128, 40, batch_first=True), nn.Linear(40, 2)

        def forward(self, x):
            x = self.conv(x)
            x = (x * self.squeeze(x.mean((2, 3)))[..., None, None]).relu()
            x = torch.cat([x, x], 1).relu()
            return self.head(self.lstm(x.mean(2).transpose(1, 2))[0].mean(1))

    inferred = Backbone(ConvLSTM(), bioattn.LogMel(), sites=["relu", "relu#2", "lstm"])
    assert [(site.channel_axis, site.channels) for site in inferred.sites] == [(1, 64), (1, 128), (2, 40)]
    explicit = Backbone(ConvLSTM(), bioattn.LogMel(), sites=["relu", "relu#2", "lstm"], channel_axis=-1)
    assert [site.channel_axis for site in explicit.sites] == [3, 3, 2]
