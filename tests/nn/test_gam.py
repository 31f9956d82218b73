import copy
import math

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from torchvision import models

from bioattn.nn import GAM, add_gam, count_macs, fold_gam


def compute_reference_gains(layer):
    u = layer.parametrizations.weight[0].u
    return len(u) * u.sigmoid().softmax(0)


@pytest.mark.parametrize(
    ("build", "shape", "axis"),
    [
        (lambda: nn.Linear(6, 4), (2, 3, 6), -1),
        (lambda: nn.Conv1d(6, 4, 3, padding=1, padding_mode="reflect"), (2, 6, 9), 1),
        (lambda: nn.Conv2d(6, 4, 3, bias=False), (2, 6, 5, 8), 1),
        (lambda: nn.Conv2d(6, 4, 3, groups=2), (2, 6, 5, 8), 1),
        (lambda: nn.Conv2d(6, 12, 3, groups=6), (2, 6, 5, 8), 1),
        (lambda: nn.Conv3d(6, 9, 2, groups=3), (2, 6, 3, 4, 5), 1),
    ],
)
def test_add_gam_scales_layer_inputs(build, shape, axis):
    baseline, x = build().double(), torch.randn(shape, dtype=torch.float64)
    layer = add_gam(copy.deepcopy(baseline), fresh=True)
    expected = baseline((x.movedim(axis, -1) * compute_reference_gains(layer)).movedim(-1, axis))
    standalone_gam = GAM(6, axis=axis).double()
    standalone_gam.load_state_dict(layer.parametrizations.weight[0].state_dict())
    for output in (layer(x), fold_gam(layer)(x), baseline(standalone_gam(x))):
        assert_close(output, expected)
    u = layer.parametrizations.weight[0].u
    assert_close(*(torch.autograd.grad(y.square().sum(), u) for y in (layer(x), expected)))


@pytest.mark.parametrize(("n", "low", "high"), [(2, 0.538, 1.462), (64, 0.372, 2.647), (512, 0.368, 2.709)])
def test_gam_gains_are_bounded(n, low, high):
    gam = GAM(n)
    for sign, bound in ((-1, low), (1, high)):
        gam.u.data = sign * 50 * (2 * torch.eye(n)[0] - 1)
        assert round(gam.gains()[0].item(), 3) == bound
        assert gam.gains().mean().item() == pytest.approx(1)
        assert (gam.gains().max() / gam.gains().min()).item() == pytest.approx(math.e)


def test_gam_initial_gains():
    assert all((GAM(n).gains() == 1).all() for n in range(1, 100))
    assert GAM(20_000, fresh=True).gains().std().item() == pytest.approx(0.21, abs=0.01)
    assert GAM(1, fresh=True).gains().item() == 1


def build_vgg16():
    """Build all 16 layers of VGG16, with a narrower classifier."""
    features = models.vgg.make_layers(models.vgg.cfgs["D"])
    for layer in features[:-1]:
        if isinstance(layer, nn.Conv2d):
            layer.weight.data *= 6**0.5  # He's scale, so that the input still reaches the output
    head = [nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)]
    return nn.Sequential(features, nn.Flatten(), *head)


def build_mobilenet():
    model = models.mobilenet_v2(width_mult=0.25, num_classes=10)
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 32, 32)], model)  # otherwise its activations vanish
    return model


IMAGE_SHAPE = (2, 3, 32, 32)
NETWORKS = {
    "vgg16": (build_vgg16, IMAGE_SHAPE),
    "resnet": (models.resnet18, IMAGE_SHAPE),
    "depthwise": (build_mobilenet, IMAGE_SHAPE),
    # These two read `layer.weight` and never call the layer.
    "swin": (lambda: models.SwinTransformer([4, 4], 16, [2], [2], [4, 4]), IMAGE_SHAPE),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
    "shared layer": (lambda: nn.Sequential(*[nn.Linear(8, 8), nn.Tanh()] * 2), (2, 8)),
}


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_add_gam_and_fold_gam_preserve_output(name):
    build, shape = NETWORKS[name]
    baseline, x = build().eval(), torch.randn(shape)
    before, model = baseline(x), add_gam(copy.deepcopy(baseline))
    assert_close(model(x), before)
    for key, parameter in model.named_parameters():
        if key.endswith(".u"):
            parameter.normal_()
    learned, folded = model(x), fold_gam(model)
    assert (learned - before).abs().max() > 0.01 * before.std()
    assert repr(folded) == repr(baseline)
    assert list(folded.state_dict()) == list(baseline.state_dict())
    baseline.load_state_dict(folded.state_dict())
    for equivalent in (folded, baseline, model):
        assert_close(equivalent(x), learned)


def test_add_gam_has_gradient_when_weight_is_read_directly():
    attention, x = add_gam(nn.MultiheadAttention(8, 2)), torch.randn(5, 2, 8)
    attention(x, x, x)[0].square().sum().backward()
    assert attention.out_proj.parametrizations.weight[0].u.grad.abs().min() > 0


def test_fold_gam_preserves_requires_grad_and_strides():
    layer = nn.Conv2d(4, 4, 3, groups=2).to(memory_format=torch.channels_last).requires_grad_(False)
    x = torch.randn(1, 4, 5, 5)
    stride, macs = layer.weight.stride(), count_macs(layer, x)
    assert [p.shape for p in add_gam(layer).parameters() if p.requires_grad] == [(4,)]
    folded = fold_gam(layer)
    assert (folded.weight.stride(), count_macs(folded, x)) == (stride, macs)
    assert not folded.weight.requires_grad


def test_add_gam_excludes_skipped_layers_and_classifier():
    def find_wrapped_layers(model, **options):
        keys = add_gam(model, **options).state_dict()
        return {key.partition(".parametrizations")[0] for key in keys if key.endswith(".u")}

    def build_chain():
        return nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 2))

    assert find_wrapped_layers(build_chain()) == {"0.0", "0.1", "1"}
    assert find_wrapped_layers(build_chain(), classifier=False) == {"0.0", "0.1"}
    assert find_wrapped_layers(build_chain(), skip=["0"]) == {"1"}
    with torch.device("meta"):
        two_heads = timm.create_model("deit_tiny_distilled_patch16_224", depth=1)
    assert not find_wrapped_layers(two_heads, classifier=False) & {"head", "head_dist"}


def build_tied_layers():
    embedding, head = nn.Embedding(5, 4), nn.Linear(4, 5)
    head.weight = embedding.weight
    return [embedding, head]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (build_tied_layers, "shares its weight"),
        (lambda: [add_gam(nn.Linear(2, 2))], "already has a GAM"),
        (lambda: [nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))], "computes its weight"),
        (lambda: [nn.utils.spectral_norm(nn.Linear(2, 2))], "computes its weight"),
        (lambda: [nn.LazyLinear(2)], "is lazy"),
    ],
)
def test_add_gam_rejects_unfoldable_layer_before_modifying_model(build, message):
    model = nn.Sequential(nn.Linear(2, 2), *build())
    with pytest.raises(ValueError, match=message):
        add_gam(model)
    assert type(model[0]) is nn.Linear
    assert type(add_gam(model, skip=[str(len(model) - 1)])[0]) is not nn.Linear


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: add_gam(nn.ReLU()), "no Linear or convolution"),
        (lambda: add_gam(nn.Linear(2, 2), skip=["head"]), "no submodule 'head'"),
        (lambda: fold_gam(nn.Linear(2, 2)), "no layer of the model has a GAM"),
        (lambda: fold_gam(nn.utils.parametrizations.weight_norm(add_gam(nn.Linear(2, 2)))), "another param"),
        (lambda: GAM(4)(torch.ones(2, 1, 4)), "4 channels on axis 1"),
    ],
)
def test_gam_functions_reject_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
