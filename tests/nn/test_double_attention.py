import copy
import itertools

import pytest
import timm
import torch
from torch.testing import assert_close

from bioattn.nn import DoubleAttention, DoubleAttentionBlock, da_swin, da_swin_tiny, make_module, swin


def compute_reference(block, x, heads, window, roll=(0, 0), second_key=True, wrap=True, rescale=False):
    """Compute softmax((Q K₁ᵀ + Q K₂ᵀ) / √d + bias) V one query at a time. `x` is (height, width, channel)."""
    attn, z, size = block.attn, block.norm1(x), x.shape[:2]
    q, k1, v = attn.qkv(z).unflatten(-1, (3, heads, -1)).unbind(2)
    table = attn.relative_position_bias_table.view(2 * window[0] - 1, 2 * window[1] - 1, heads)
    positions, rows = list(itertools.product(*map(range, size))), []

    def get_window_index(position):
        return [(index - offset) // side for index, offset, side in zip(position, roll, window, strict=True)]

    def compute_second_key(i, j):
        i, j = i + window[0] // 2, j + window[1] // 2
        source = z[i % size[0], j % size[1]] * (wrap or (i < size[0] and j < size[1]))
        return attn.key2(source).view(heads, -1)

    for query in positions:
        keys = [key for key in positions if get_window_index(key) == get_window_index(query)]
        products = torch.stack([(q[query] * k1[key]).sum(-1) for key in keys])
        if second_key:
            products = products + torch.stack([(q[query] * compute_second_key(*key)).sum(-1) for key in keys])
        bias = torch.stack(
            [table[query[0] - i + window[0] - 1, query[1] - j + window[1] - 1] for i, j in keys]
        )
        weights = (products / (q.shape[-1] * (1 + rescale)) ** 0.5 + bias).softmax(0)
        rows.append((weights[..., None] * torch.stack([v[key] for key in keys])).sum(0))
    x = x + attn.proj(torch.stack(rows).view(x.shape))
    return x + block.mlp(block.norm2(x))


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((6, 3), {}),
        ((4, 5), {}),
        ((4, 5), {"wrap": False}),
        ((4, 5), {"second_key": False}),
        ((3, 3), {"rescale": True}),
        ((4, 5), {"window": (7, 7)}),
        ((2, 5), {"window": (7, 7), "wrap": False}),
        ((4, 8), {"window": (2, 4), "roll": (1, 2)}),
        ((6, 3), {"roll": (1, 1), "wrap": False}),
    ],
)
def test_block_matches_reference_formula(size, options):
    options = {"heads": 2, "window": (3, 3)} | options
    block, x = DoubleAttentionBlock(6, **options).double(), torch.randn(2, *size, 6, dtype=torch.float64)
    for parameter in block.parameters():
        parameter.data.normal_(std=0.5)
    expected, output = compute_reference(block, x[1], **options), block(x)[1]
    assert_close(output, expected)
    assert_close(
        *(torch.autograd.grad(y.square().sum(), list(block.parameters())) for y in (output, expected))
    )
    with torch.no_grad():  # selects the fused kernel
        assert_close(block(x)[1], expected)


@pytest.mark.parametrize("wrap", [True, False])
def test_zero_fill_separates_lowest_and_highest_bands(wrap):
    x = torch.randn(1, 8, 21, 7, requires_grad=True)
    make_module("da", 8, wrap=wrap)(x)[:, :, 14:].square().sum().backward()
    assert x.grad[:, :, :14].any() == wrap


def test_bfloat16_gradients_are_close_to_float32():
    module, x = DoubleAttention(64), torch.randn(2, 64, 9, 16)
    float32_gradients = torch.autograd.grad(module(x).square().sum(), list(module.parameters()))
    with torch.autocast("cpu", torch.bfloat16):
        loss = module(x.bfloat16()).float().square().sum()
    for (name, parameter), expected in zip(module.named_parameters(), float32_gradients, strict=True):
        if name != "attn.key2.bias":  # which cancels in the softmax
            (actual,) = torch.autograd.grad(loss, parameter, retain_graph=True)
            assert (actual - expected).norm() < 0.05 * expected.norm(), name


@pytest.mark.pretrained
def test_pretrained_da_swin_equals_swin_and_second_key_has_gradient():
    baseline = timm.create_model("swin_tiny_patch4_window7_224.ms_in1k", pretrained=True).eval()
    double, x = da_swin_tiny(pretrained=True).eval().requires_grad_(False), torch.randn(1, 3, 224, 224)
    keys = [p.requires_grad_() for name, p in double.named_parameters() if name.endswith("key2.weight")]
    output = double(x)
    with torch.no_grad():
        assert_close(output, baseline(x))
    assert len(keys) == 12
    assert all(gradient.any() for gradient in torch.autograd.grad(output.max(), keys))


SMALL_SWIN_OPTIONS = {
    "img_size": (32, 64),
    "in_chans": 1,
    "patch": 2,
    "width": 16,
    "depths": (2, 2),
    "window": 4,
}


@pytest.mark.parametrize(
    ("options", "is_equal"),
    [
        ({"shifted": True, "second_key": False}, True),
        ({"shifted": True}, False),
        ({"second_key": False}, False),
    ],
)
def test_da_swin_differs_from_swin_only_by_second_key_and_shift(options, is_equal):
    x, outputs = torch.randn(4, 1, 32, 64), []
    for build_model in (
        lambda: swin(5, drop_path=0.5, **SMALL_SWIN_OPTIONS),
        lambda: da_swin(5, drop_path=0.5, **SMALL_SWIN_OPTIONS, **options),
    ):
        torch.manual_seed(1)
        model = build_model()
        torch.manual_seed(2)  # the same paths are dropped
        outputs.append(copy.deepcopy(model)(x))
    assert outputs[1].shape == (4, 5)
    assert torch.allclose(*outputs, rtol=0, atol=3e-7) == is_equal


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DoubleAttention(8, heads=3), "heads must be a divisor of channels=8; got 3"),
        (lambda: DoubleAttention(8, window=0), "window must be at least 1"),
        (lambda: DoubleAttention(8, roll=(7, 0)), "roll must be"),
        (lambda: DoubleAttentionBlock(8)(torch.ones(1, 8, 7, 7)), "height, width, 8"),
        (lambda: swin(width=16, depths=(2, 2), heads=(3, 3)), "divisor of each stage"),
        (lambda: swin(width=16, pretrained=True), "weights are Swin-T's"),
        (lambda: da_swin_tiny(pretrained=True, img_size=256), "do not tile"),
    ],
)
def test_double_attention_and_swin_reject_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
