import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import bioattn.nn
from bioattn.nn import MODULES, CentralAttention, GlobalAttention, make_module


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_make_module_starts_as_identity_and_learns(name, training, dtype):
    module = make_module(name, 32, identity=True).train(training)
    x = torch.randn(4, 32, 9, 5).to(dtype, memory_format=torch.channels_last)
    target, optimizer = torch.randn(x.shape), torch.optim.SGD(module.parameters(), 1.0)
    for step in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            y = module(x)
        assert (y.dtype, y.stride()) == (dtype, x.stride())
        assert torch.equal(y, x) == (step == 0)
        (y * target).sum().backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5, error_if_nonfinite=True)
        optimizer.step()
    # After one step, gradients reach the layers before the zero-initialized ones.
    assert all(p.grad.any() for p in module.parameters() if p.ndim > 1)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("shape", [(2, 2, 1, 1), (2, 3, 2, 9), (2, 100, 8, 3)])
def test_make_module_preserves_shape_or_rejects_odd_channels(name, shape):
    if name in ("sk", "splat") and shape[1] % 2:
        with pytest.raises(ValueError, match="even number"):
            make_module(name, shape[1])
        return
    x = torch.randn(shape)
    y = make_module(name, shape[1])(x)
    assert (y.shape, y.is_contiguous()) == (shape, True)
    assert y.isfinite().all()
    assert not torch.equal(y, x)


def randomize_parameters(module):
    for parameter in module.double().parameters():
        parameter.data.normal_()
    return module


@pytest.mark.parametrize("norm", ["channel", "plane"])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_cam_matches_paper_formula(reduce, norm):
    cam, x = (
        randomize_parameters(CentralAttention(6, reduce=reduce, norm=norm)),
        torch.randn(4, 6, 5, 5).double(),
    )
    planes = torch.stack([x.mean(2), x.mean(3)], 1)
    reduced = planes.mean(3, keepdim=True) if reduce == "mean" else planes.amax(3, keepdim=True)
    mixed = functional.conv2d(reduced, cam.mix.weight[..., None, None], cam.mix.bias).flatten(1)
    variance, mean = torch.var_mean(mixed, 0 if norm == "channel" else None, correction=0)
    gate = ((mixed - mean) / (variance + 1e-5).sqrt() * cam.norm.weight + cam.norm.bias).sigmoid()
    assert_close(cam(x), x * gate[..., None, None])


@pytest.mark.parametrize(("reduce", "is_equal"), [("mean", True), ("max", False)])
def test_cam_mean_gate_depends_only_on_global_average(reduce, is_equal):
    cam, x = randomize_parameters(CentralAttention(6, reduce=reduce)), torch.randn(4, 6, 3, 8).double()
    gate = cam.norm(cam.mix.weight.sum() * x.mean((2, 3)) + cam.mix.bias).sigmoid()
    assert torch.allclose(cam(x), x * gate[..., None, None]) == is_equal


def test_global_attention_applies_channel_then_spatial_gate():
    module, x = GlobalAttention(8), torch.randn(2, 8, 3, 5)
    gated = x.clone()
    for i in range(3):
        for j in range(5):
            gated[:, :, i, j] *= module.channel(x[:, :, i, j]).sigmoid()
    assert_close(module(x), gated * module.spatial(gated).sigmoid())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_module("squeeze", 8), "choose from gam, cam, da"),
        (lambda: make_module("se", 0), "channels must be at least 1"),
        (lambda: make_module("da", 1), "channels must be at least 2"),
        (lambda: CentralAttention(8, reduce="sum"), "'mean' or 'max'"),
        (lambda: CentralAttention(8, norm="layer"), "'channel' or 'plane'"),
        (lambda: CentralAttention(8, norm="plane")(torch.ones(2, 4, 3, 3)), r"\(batch, 8, height, width\)"),
    ],
)
def test_modules_reject_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_nn_package_imports_without_timm_or_bioattn(monkeypatch):
    # Loaded under another name, as if someone had copied the directory into their own project.
    spec = importlib.util.spec_from_file_location("copied_nn", bioattn.nn.__file__)
    copied = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, copied)
    for name in [name for name in ("timm", *sys.modules) if name.partition(".")[0] in ("bioattn", "timm")]:
        monkeypatch.setitem(sys.modules, name, None)
    spec.loader.exec_module(copied)
    assert type(copied.make_module("da", 8)).__module__ == "copied_nn.double"


def test_module_registry_imports_without_torch():
    code = "import sys; from bioattn.nn.registry import MODULES; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nn_documentation_examples_run():
    page = (Path(__file__).parents[2] / "docs" / "nn.md").read_text("utf-8")
    examples, namespace = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    assert examples
    for example in examples:
        exec(example, namespace)


@pytest.mark.parametrize("name", MODULES)
def test_modules_freeze_parameters_whose_gradient_is_rounding_error(name):
    module, x = make_module(name, 64).double(), torch.randn(4, 64, 8, 8, dtype=torch.float64)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def find_nonzero_gradients(training):
        gradients = torch.autograd.grad((module.train(training)(x) * torch.randn_like(x)).sum(), trainable)
        return [bool(gradient.abs().max() > 1e-9) for gradient in gradients]

    assert find_nonzero_gradients(training=True) == find_nonzero_gradients(training=False)
