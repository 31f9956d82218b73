"""Published counts, and counts derived from the papers' formulas. No weights are allocated."""

from itertools import pairwise

import pytest
import torch
from timm.layers import create_attn
from torch import nn
from torchvision import models

from bioattn.nn import (
    CentralAttention,
    add_gam,
    count_gam_macs,
    count_macs,
    count_parameters,
    da_swin_tiny,
    insert,
    make_module,
    swin,
)


@pytest.fixture
def meta_device():
    with torch.device("meta"):
        yield


def count_gam_overhead(model, x, **options):
    """Add GAMs to `model`, and return the added (parameters, multiply-accumulates)."""
    before = count_parameters(model)
    return count_parameters(add_gam(model, **options)) - before, count_gam_macs(model, x)


@pytest.mark.parametrize(
    ("inputs", "classes", "macs", "parameters", "added"),
    [
        pytest.param(13, 3, 384, 427, 53, id="wine"),
        pytest.param(16, 26, 2_646, 2_777, 121, id="letter"),
        pytest.param(784, 10, 945_654, 947_649, 2_769, id="mnist and fashion-mnist"),
        pytest.param(2400, 2, 8_654_406, 8_660_413, 8_405, id="swarm"),
        pytest.param(174, 7, 48_690, 49_147, 624, id="winnipeg"),
        pytest.param(16, 7, 737, 799, 71, id="dry bean"),
        pytest.param(9, 2, 155, 182, 34, id="shill"),
        pytest.param(655, 2, 645_832, 647_474, 2_295, id="dorothea"),
    ],
)
def test_gam_costs_match_paper_for_mlps(meta_device, inputs, classes, macs, parameters, added):
    widths = [inputs, *[(inputs + classes) // 2] * 5, classes]
    model, x = nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(widths))), torch.empty(3, inputs)
    assert (count_macs(model, x), count_parameters(model)) == (macs, parameters)
    assert count_gam_overhead(model, x) == (added, added)


def test_gam_macs_match_paper_for_one_convolution(meta_device):
    layer, x = add_gam(nn.Conv2d(10, 10, 3, bias=False)), torch.empty(2, 10, 16, 16)
    assert (count_macs(layer, x), count_macs(layer, x) + count_gam_macs(layer, x)) == (176_400, 178_960)


def build_cifar_model(name):
    """Build a torchvision model with a 3 × 3 stem (ResNet) or one linear layer (VGG), for ten classes."""
    model = models.get_model(name, num_classes=10)
    if name.startswith("vgg"):
        model.avgpool, model.classifier = nn.Identity(), nn.Linear(512, 10)
    else:
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model


@pytest.mark.parametrize(
    ("name", "parameters", "added", "macs"),
    [
        ("vgg11_bn", 9_231_114, 2_243, 60_416),
        ("vgg19_bn", 20_040_522, 4_995, 211_968),
        ("resnet18", 11_173_962, 3_843, 666_624),
        ("resnet50", 23_520_842, 22_531, 3_435_520),
    ],
)
def test_gam_costs_match_paper_for_cifar_networks(meta_device, name, parameters, added, macs):
    model = build_cifar_model(name)
    assert count_parameters(model) == parameters
    assert count_gam_overhead(model, torch.empty(1, 3, 32, 32), classifier=False) == (added, macs)


def test_gam_parameter_count_for_vgg16(meta_device):
    model = models.vgg16()
    assert count_gam_overhead(model.features, torch.empty(1, 3, 32, 32))[0] == 3_715
    assert count_gam_overhead(model.classifier, torch.empty(1, 25_088))[0] == 33_280


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("gam", [64, 512]),
        ("cam", [131, 1_027]),
        ("da", [13 * 64**2 + 14 * 64 + 169 * 2, 3_417_744]),
        ("se", [1_096, 33_312]),
        ("cbam", [612, 32_868]),
        ("coord", [1_552, 36_912]),
        ("eca", [3, 5]),
        ("sk", [38_672, 2_410_560]),
        ("splat", [43_168, 2_753_792]),
        ("global", [102_720, 6_556_160]),
    ],
)
def test_make_module_parameter_counts(meta_device, name, counts):
    assert [count_parameters(make_module(name, channels)) for channels in (64, 512)] == counts


def test_cam_with_plane_norm_has_five_parameters():
    assert count_parameters(CentralAttention(512, norm="plane")) == 5


@pytest.mark.parametrize(
    ("name", "parameters", "mmacs_at_32", "gmacs_at_224"),
    [("resnet34", 21_797_672, 75.3, 3.66), ("resnet50", 25_557_032, 85.5, 4.09)],
)
def test_resnet_costs_match_cam_paper(meta_device, name, parameters, mmacs_at_32, gmacs_at_224):
    model = models.get_model(name)
    at_32, at_224 = (count_macs(model, torch.empty(1, 3, size, size)) for size in (32, 224))
    assert count_parameters(model) == parameters
    assert (round(at_32 / 1e6, 1), round(at_224 / 1e9, 2)) == (mmacs_at_32, gmacs_at_224)


def test_baseline_module_sizes_match_cam_paper(meta_device):
    def count_weights(module):
        return sum(p.numel() for p in module.parameters() if p.ndim > 1)

    assert count_weights(make_module("se", 512)) == 32_768
    assert count_weights(create_attn("coord", 512, rd_channels=512 // 16)) == 49_152
    model = models.resnet34()
    sites = [name for name, _ in model.named_modules() if name.endswith("bn2")]
    insert(
        model, sites, lambda c: create_attn("se", c, rd_channels=c // 16, bias=False), torch.empty(1, 3, 8, 8)
    )
    assert count_parameters(model) - 21_797_672 == 157_184


def test_swin_and_da_swin_costs_match_formulas(meta_device):
    baseline, double, x = swin(), da_swin_tiny(), torch.empty(1, 3, 224, 224)
    assert (count_parameters(baseline), count_macs(baseline, x)) == (28_288_354, 4_490_566_656)
    assert count_parameters(double) == 30_449_314 == 28_288_354 + 2_160_960
    assert sum(p.numel() for name, p in double.named_parameters() if name.endswith("key2.bias")) == 4_416
    # Summing the keys saves a product of n · M² · C in each block.
    stages = zip((2, 2, 6, 2), (56, 28, 14, 7), (96, 192, 384, 768), strict=True)
    saved, macs = sum(depth * size**2 * 49 * width for depth, size, width in stages), count_macs(double, x)
    assert macs + saved == 4_907_453_952 == 4_490_566_656 + 416_887_296
    assert round(macs / 4_490_566_656, 3) == 1.077


@pytest.mark.parametrize(("second_key", "projections"), [(True, 5), (False, 4)])
def test_count_macs_includes_cpu_attention(second_key, projections):
    n, c = 7 * 14, 32
    module = make_module("da", c, second_key=second_key)
    assert count_macs(module, torch.randn(3, c, 7, 14)) == (projections + 8) * n * c**2 + 2 * n * 49 * c


def test_count_macs_includes_fused_encoder_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True)
    assert count_macs(layer, torch.randn(3, 5, 8)) == 12 * 5 * 8**2 + 2 * 5**2 * 8
    assert torch.backends.mha.get_fastpath_enabled()


def test_count_macs_leaves_module_unchanged():
    module = CentralAttention(4)
    assert count_macs(module, torch.randn(1, 4, 3, 3)) == 2 * 4
    assert module.norm.training
    assert module.norm.num_batches_tracked == 0


def test_mac_counters_reject_uncalled_layers_and_unbatched_input():
    x = torch.randn(5, 2, 8)
    with pytest.raises(ValueError, match=r"never calls \['out_proj'\]"):
        count_gam_macs(add_gam(nn.MultiheadAttention(8, 2)), x, x, x)
    with pytest.raises(ValueError, match="a batch of example inputs"):
        count_macs(nn.Linear(8, 2), torch.randn(8))
