"""The untrained control resets every learned value, and restores constants such as layer scales."""

import math

import pytest
import timm
import torch
import transformers as hf
import zoo
from configurable_models import STIMULI, build_encoder
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchvision.models.convnext import CNBlock
from torchvision.models.swin_transformer import ShiftedWindowAttentionV2
from torchvision.ops import FrozenBatchNorm2d

import bioattn
from bioattn.models.cloning import make_untrained_copy

BLOCKS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
STEM = {"conv_dim": (8,), "conv_stride": (20,), "conv_kernel": (40,), "num_conv_pos_embeddings": 4}
WHISPER = {"d_model": 12, "encoder_layers": 1, "encoder_ffn_dim": 8, "max_source_positions": 10}


class UserNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.ones(1, 4, 1, 1)), nn.Parameter(torch.zeros(4))


def build_convnext(name, **options):
    return timm.create_model(name, depths=(1, 1, 1, 1), dims=(8, 8, 8, 8), **options)


@pytest.mark.parametrize(
    ("build_model", "suffix"),
    [
        (lambda: hf.Dinov2Model(hf.Dinov2Config(**BLOCKS)), "lambda1"),
        (lambda: nn.Sequential(hf.Dinov2Model(hf.Dinov2Config(**BLOCKS, layerscale_value=0.3))), "lambda1"),
        (lambda: hf.WavLMModel(hf.WavLMConfig(**BLOCKS, **STEM)), "gru_rel_pos_const"),
        (
            lambda: hf.models.whisper.modeling_whisper.WhisperEncoder(hf.WhisperConfig(**WHISPER)),
            "embed_positions.weight",
        ),
        (lambda: build_convnext("convnext_atto"), "gamma"),
        (lambda: build_convnext("convnext_atto", ls_init_value=0.25), "gamma"),
        (lambda: build_convnext("convnextv2_atto"), "grn.weight"),
        (lambda: CNBlock(4, 1e-6, 0), "layer_scale"),
        (lambda: ShiftedWindowAttentionV2(4, [2, 2], [0, 0], 2), "logit_scale"),
        (lambda: nn.MultiheadAttention(4, 2), "in_proj_bias"),
        (UserNorm, "gamma"),
        (UserNorm, "beta"),
    ],
)
@torch.no_grad()
def test_untrained_copy_restores_constants(build_model, suffix):
    model = build_model()
    expected = {name: value.clone() for name, value in model.named_parameters() if name.endswith(suffix)}
    assert expected
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter)
    actual = dict(make_untrained_copy(model, 0).named_parameters())
    torch.testing.assert_close({name: actual[name].data for name in expected}, expected, atol=0, rtol=1e-6)


def test_untrained_copy_draws_other_parameters():
    control = make_untrained_copy(hf.Dinov2Model(hf.Dinov2Config(**BLOCKS)), 0)
    assert control.embeddings.position_embeddings.std().item() == pytest.approx(0.02, rel=0.1)
    assert control.encoder.layer[0].mlp.fc1.weight.std().item() == pytest.approx(math.sqrt(2 / 16), rel=0.1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_untrained_copy_resets_all_parameters_and_buffers():
    model = nn.Sequential(nn.utils.weight_norm(nn.ConvTranspose2d(3, 4, 3)), FrozenBatchNorm2d(4))
    for tensor in model.state_dict().values():
        tensor += 0.5
    state = make_untrained_copy(model, 0).state_dict()
    assert [name for name, tensor in model.state_dict().items() if torch.equal(tensor, state[name])] == []


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    ("reparametrize", "expected_norm"),
    [
        (nn.utils.weight_norm, 24**0.5),
        (parametrizations.weight_norm, 24**0.5),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), 12**0.5),
        (nn.utils.spectral_norm, 2.1),
        (parametrizations.spectral_norm, 2.1),
    ],
)
def test_untrained_copy_resets_reparametrized_weights(reparametrize, expected_norm):
    """He-initialized weights of 12 maps have a norm of √24, or about 2.1 after spectral normalization."""
    model = build_encoder()
    zoo.seeded(lambda: reparametrize(model.conv1))
    backbone = bioattn.Backbone(model, zoo.SMALL)
    original_output = backbone(STIMULI)
    control = bioattn.load_backbone(backbone, untrained=True)
    assert not torch.allclose(control(STIMULI), original_output)
    assert control.model.conv1.weight.norm().item() == pytest.approx(expected_norm, rel=0.2)
    assert torch.equal(backbone(STIMULI), original_output)


def test_untrained_backbone_is_reproducible_and_preserves_original():
    backbone = zoo.chain()
    original_hash, control = backbone.digest(), bioattn.load_backbone(backbone, untrained=True)
    assert backbone.digest() == original_hash != control.digest()
    assert control.digest() == bioattn.load_backbone(backbone, untrained=True).digest()
    assert control.name == "untrained chain"
