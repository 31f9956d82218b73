"""Compare the engine with forward hooks in a full float32 pass."""

from functools import partial

import numpy as np
import pytest
import torch
import zoo
from reference import compute_hooked_features, compute_relative_error, make_gain_edit
from torch import nn

import bioattn
from bioattn._core import precision
from bioattn.attention.mechanisms.rules import Additive, Multiplicative, Normalized, Positive, RuleModulation
from bioattn.models.engine import executor_selection, kernels, winograd
from bioattn.models.engine.batch_scoring import Branch, score_branches
from bioattn.models.engine.graph_executor import GraphExecutor
from bioattn.models.tracing.hooks import get_input_point

CPU = torch.device("cpu")
# With f uniform in [-1, 0.6], these clamp the gain at 0 in no channel, in about a fifth, and in most.
BETAS = (0.5, 1.5, 12.0)


def build_executor(backbone, stimuli, precision_name="float32", extra_points=()):
    points = [site.point for site in backbone.sites] + list(extra_points)
    return executor_selection.select_executor(backbone, points, stimuli, CPU, precision_name)


def make_gain(site, f):
    return RuleModulation(site, Multiplicative(), f)


def compute_features(executor, stimuli, branches):
    return score_branches(executor, stimuli, branches, lambda outputs: outputs["features"])


def compute_max_error(backbone, executor, stimuli, betas, paths=None, channels_last=False):
    """Return the largest error relative to the hook, over every site and β and the unattended pass."""
    rng, inputs = np.random.default_rng(0), backbone.preprocess(stimuli)
    patterns = [
        torch.tensor(rng.uniform(-1, 0.6, site.channels), dtype=torch.float32) for site in backbone.sites
    ]
    branches = [
        Branch([make_gain(site, f.view(1, -1, *[1] * len(site.extent)))], betas)
        for site, f in zip(backbone.sites, patterns, strict=True)
    ]
    actual = compute_features(executor, stimuli, [*branches, baseline := Branch()])
    unattended = compute_hooked_features(backbone.model, inputs)
    errors = [compute_relative_error(actual[baseline, 0], unattended)]
    for path, f, branch in zip(paths or [s.name for s in backbone.sites], patterns, branches, strict=True):
        for beta in betas:
            expected = compute_hooked_features(
                backbone.model, inputs, {path: make_gain_edit(f, beta, channels_last)}
            )
            assert compute_relative_error(unattended, expected) > 1e-3, "the gain must change the output"
            errors.append(compute_relative_error(actual[branch, beta], expected))
    return max(errors)


@pytest.fixture(scope="module")
def two_gratings(gratings):
    return np.stack(gratings.read([0, 200], bioattn.Pixels().form)).astype(np.float32)


@pytest.mark.parametrize("build_backbone", [zoo.chain, zoo.residual, zoo.branching, zoo.listener])
def test_executor_matches_hook_at_every_site_of_small_models(build_backbone):
    backbone = build_backbone()
    stimuli = backbone.frontend.noise(5).astype(np.float32)
    executor = build_executor(backbone, stimuli)
    executor.batch_size = 2
    assert isinstance(executor, GraphExecutor) == (build_backbone is not zoo.branching)
    assert ("full passes" in executor.note) == (build_backbone is zoo.branching)
    assert compute_max_error(backbone, executor, stimuli, BETAS) < 1e-5


@pytest.mark.pretrained
def test_executor_matches_hook_at_every_site_of_vgg16(two_gratings):
    backbone = bioattn.load_backbone("vgg16")
    paths = [
        f"features.{i}" for i, module in enumerate(backbone.model.features) if isinstance(module, nn.ReLU)
    ]
    assert len(paths) == len(backbone.sites) == 13
    assert (
        compute_max_error(backbone, build_executor(backbone, two_gratings), two_gratings, (0.5, 1.5), paths)
        < 1e-4
    )
    auto_executor = build_executor(backbone, two_gratings, "auto")
    if auto_executor.precision != "float32":
        assert compute_max_error(backbone, auto_executor, two_gratings, (1.5,), paths) < 0.05


@pytest.mark.parametrize(
    ("name", "sites", "channels_last"),
    [
        ("resnet50.a1_in1k", 49, False),
        ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 12, True),
        ("swin_tiny_patch4_window7_224.ms_in1k", 12, True),
    ],
)
@pytest.mark.pretrained
def test_executor_matches_hook_at_every_site_of_timm_models(name, sites, channels_last, two_gratings):
    backbone = bioattn.load_backbone(f"timm/{name}")
    executor = build_executor(backbone, two_gratings)
    assert len(backbone.sites) == sites
    assert isinstance(executor, GraphExecutor)
    assert compute_max_error(backbone, executor, two_gratings, (1.5,), channels_last=channels_last) < 1e-3


def test_executor_matches_hook_at_every_site_of_audio_cnn(voices):
    backbone = bioattn.load_backbone("audio-cnn", voices, untrained=True)
    stimuli, paths = backbone.frontend.noise(4), [f"features.relu{depth}" for depth in range(1, 7)]
    assert compute_max_error(backbone, build_executor(backbone, stimuli), stimuli, BETAS, paths) < 1e-5


def test_graph_executor_supports_functional_sites_and_mutation_through_views():
    backbone = zoo.untidy()
    model, stimuli = backbone.model, backbone.frontend.noise(3).astype(np.float32)
    assert [site.name for site in backbone.sites] == ["relu", "gelu"]
    f = torch.linspace(-1, 1, 32)
    with torch.no_grad():
        x = model.second(make_gain_edit(f, 2)(model.first(backbone.preprocess(stimuli)).relu()))
        expected = nn.functional.gelu(x * torch.tensor([3, 3, 1, 1, 1, 1, 1, 1]).view(8, 1, 1)).flatten(1)
    executor = build_executor(backbone, stimuli)
    branch = Branch([make_gain(backbone.sites[0], f.view(1, 32, 1, 1))], [2])
    assert isinstance(executor, GraphExecutor)
    assert compute_relative_error(compute_features(executor, stimuli, [branch])[branch, 2], expected) < 1e-5


@pytest.mark.parametrize("build_backbone", [zoo.chain, zoo.residual, zoo.branching])
def test_score_branches_combines_rules_site_sets_and_per_trial_cues(build_backbone):
    backbone = build_backbone()
    stimuli, (first, second, third) = backbone.frontend.noise(4).astype(np.float32), backbone.sites
    executor = build_executor(
        backbone, stimuli, extra_points=[get_input_point(site.point) for site in backbone.sites]
    )
    executor.batch_size = 2
    generator = torch.Generator().manual_seed(0)
    f = {site: torch.randn(4, site.channels, 1, 1, generator=generator) for site in backbone.sites}
    spatial_f = torch.randn(4, 1, *second.extent, generator=generator)
    second_input_path = "3" if build_backbone is zoo.chain else "first"

    def apply_gain(site, x):
        return x * (1 + 0.7 * f[site]).clamp(min=0)

    def apply_normalized_gain(x):
        pool = partial(torch.mean, dim=(1, 2, 3), keepdim=True)
        return apply_gain(first, x) * (0.2 + pool(x)) / (0.2 + pool(apply_gain(first, x)))

    cases = [
        ([make_gain(site, f[site]) for site in f], {site.name: partial(apply_gain, site) for site in f}),
        (
            [make_gain(first, f[first]), make_gain(third, f[third])],
            {s.name: partial(apply_gain, s) for s in (first, third)},
        ),
        ([make_gain(second, spatial_f)], {second.name: lambda x: x * (1 + 0.7 * spatial_f).clamp(min=0)}),
        (
            [RuleModulation(first, Positive(), f[first])],
            {first.name: lambda x: x * (1 + 0.7 * f[first].relu())},
        ),
        (
            [RuleModulation(second, Additive(), f[second], 0.3)],
            {second_input_path: lambda x: x + 0.3 * 0.7 * f[second]},
        ),
        ([RuleModulation(first, Normalized(), f[first], 2.0)], {first.name: apply_normalized_gain}),
    ]
    branches = [Branch(modulations, [0.0, 0.7]) for modulations, _ in cases]
    actual, inputs = compute_features(executor, stimuli, branches), backbone.preprocess(stimuli)
    for branch, (_, edits) in zip(branches, cases, strict=True):
        for beta, expected_edits in ((0.7, edits), (0, {})):
            expected = compute_hooked_features(backbone.model, inputs, expected_edits)
            assert compute_relative_error(actual[branch, beta], expected) < 1e-5


def test_select_executor_exports_under_and_preserves_user_tf32_setting():
    backbone, convolutions = zoo.residual(), torch.backends.cudnn.conv
    original, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        assert isinstance(
            build_executor(backbone, backbone.frontend.noise(4).astype(np.float32)), GraphExecutor
        )
        assert convolutions.fp32_precision == "ieee"
    finally:
        convolutions.fp32_precision = original


def test_score_branches_disables_tf32_in_every_convolution(monkeypatch):
    backbone, precisions, run = zoo.chain(), set(), kernels.Convolution._run
    stimuli = backbone.frontend.noise(4).astype(np.float32)
    executor = build_executor(backbone, stimuli)
    branch = Branch([make_gain(backbone.sites[0], torch.ones(1, 32, 1, 1))], [1])
    monkeypatch.setattr(
        kernels.Convolution,
        "_run",
        lambda *args: precisions.add(torch.backends.cudnn.conv.fp32_precision) or run(*args),
    )
    compute_features(executor, stimuli, [branch])
    assert precisions == {"ieee"}


def test_kernels_fall_back_when_fused_operators_are_missing(monkeypatch):
    def raise_missing(*args):
        raise AttributeError("not in this build")

    monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", raise_missing, raising=False)
    kernels.can_fuse.cache_clear()
    try:
        backbone = zoo.residual()
        stimuli = backbone.frontend.noise(3).astype(np.float32)
        executor = build_executor(backbone, stimuli)
        assert isinstance(executor, GraphExecutor)
        assert compute_max_error(backbone, executor, stimuli, BETAS) < 1e-5
    finally:
        kernels.can_fuse.cache_clear()


@pytest.mark.parametrize(("items", "rows", "columns"), [(1, 12, 5), (5, 14, 14), (3, 29, 7), (2, 64, 3)])
def test_winograd_matches_conv2d_by_tiles_and_by_rows(items, rows, columns, monkeypatch):
    monkeypatch.setattr(winograd, "CHUNK_TILES", 40)
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, residual = (
        torch.randn(size, generator=generator)
        for size in ((items, 6, rows, columns), (4, 6, 3, 3), 4, (items, 4, rows, columns))
    )
    expected = nn.functional.conv2d(x, weight, bias, padding=1).add(residual).relu()
    by_tiles = kernels.WinogradConvolution(weight, bias, True, torch.float32)(x, residual)
    assert compute_relative_error(by_tiles, expected) < 1e-5
    filters = [
        partial(nn.functional.conv2d, weight=row, padding=(0, 1)) for row in winograd.make_row_filters(weight)
    ]
    by_rows = winograd.convolve_rows(x, filters, bias).add(residual).relu()
    assert compute_relative_error(by_rows, expected) < 1e-5


@pytest.mark.parametrize(
    ("ratio", "expected_dtype"), [(0.3, torch.float32), (1.1, torch.float32), (1.9, torch.bfloat16)]
)
def test_select_fastest_dtype_chooses_bfloat16_only_when_faster(monkeypatch, ratio, expected_dtype):
    monkeypatch.setattr(
        precision, "measure_throughput", lambda device, dtype: ratio if dtype == torch.bfloat16 else 1
    )
    assert precision.select_fastest_dtype(CPU) == expected_dtype


def test_select_executor_falls_back_to_float32_when_bfloat16_is_inaccurate(monkeypatch):
    monkeypatch.setattr(executor_selection, "select_fastest_dtype", lambda *_: torch.bfloat16)
    backbone = zoo.chain()
    stimuli = backbone.frontend.noise(4).astype(np.float32)
    assert build_executor(backbone, stimuli, "auto").precision == "bfloat16"
    with torch.no_grad():  # a large offset that the next layer subtracts again
        backbone.model[6].bias += 300
        backbone.model[11].bias -= 300 * backbone.model[11].weight.sum(1)
    executor = build_executor(backbone, stimuli, "auto")
    assert executor.precision == "float32"
    assert "too coarse" in executor.note


@pytest.mark.skipif(
    not kernels.can_fuse(torch.device("cpu"), torch.float32), reason="torch has no fused kernels"
)
@pytest.mark.parametrize(
    ("size", "padding"), [((3, 3), [1, 1]), ((5, 1), [0, 0]), ((1, 3), [1, 2]), ("winograd", [1, 1])]
)
def test_fused_kernel_gradients_match_unfused(size, padding):
    generator = torch.Generator().manual_seed(0)
    shapes = ((2, 6, 13, 9), (8, 6, *((3, 3) if size == "winograd" else size)), 8, (5, 8))
    x, weight, bias, matrix = (torch.randn(shape, generator=generator) for shape in shapes)

    def compute_gradient(fused):
        convolve = kernels.Convolution(weight, bias, padding=padding, rectify=True, fused=fused)
        if size == "winograd" and fused:
            convolve = kernels.WinogradConvolution(weight, bias, True, torch.float32)
        dense = kernels.Dense(matrix, None, rectify=True, fused=fused)
        return torch.autograd.grad(dense(convolve(x.requires_grad_()).square().mean((2, 3))).sum(), x)[0]

    assert compute_relative_error(compute_gradient(True), compute_gradient(False)) < 1e-4
