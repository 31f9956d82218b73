import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

import bioattn
from bioattn._core.errors import InputError
from bioattn.attention.physiology.gradcam import grad_cam
from bioattn.models.frontends import LogMel, Pixels
from bioattn.models.training.loop import use_seed
from bioattn.plots import grad_cam_maps


class SharedRectifierNet(nn.Module):
    """One in-place rectifier, called twice."""

    def __init__(self, channels, class_count):
        super().__init__()
        self.first, self.second = nn.Conv2d(channels, 6, 3), nn.Conv2d(6, 5, (3, 5))
        self.relu, self.head = nn.ReLU(inplace=True), nn.Linear(5, class_count)

    def forward(self, x):
        return self.head(self.relu(self.second(self.relu(self.first(x)))).mean((2, 3)))


def build_backbone(frontend, class_count=4):
    with use_seed(0):
        model = SharedRectifierNet(3 if frontend.modality == "vision" else 1, class_count)
    return bioattn.Backbone(model.requires_grad_(False), frontend)


def compute_reference_maps(backbone, stimuli, targets, layer, gains):
    """Compute Grad-CAM by its formula, with `gains` by depth applied after the rectifiers."""
    model, x, activity = backbone.model, backbone.preprocess(stimuli).requires_grad_(), {}
    for depth, conv in enumerate((model.first, model.second), 1):
        x = activity[depth] = conv(x).relu() * gains.get(depth, 1)
    score = model.head(x.mean((2, 3)))[range(len(x)), targets].sum()
    weights = torch.autograd.grad(score, activity[layer])[0].mean((2, 3), keepdim=True)
    return (weights * activity[layer]).sum(1).relu().detach().numpy()


def test_grad_cam_matches_hand_computed_maps():
    head = nn.Linear(3, 2)
    head.weight.data = torch.tensor([[1.0, -1, 0], [0, 2, 4]])
    model = nn.Sequential(nn.Identity(), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    red, green, blue = [[4.0, 0], [2, 1]], [[1, 2], [0, 3]], [[0, 0], [1, -5]]
    inputs = torch.tensor([[red, green, blue]] * 2)
    maps = grad_cam(bioattn.Backbone(model, Pixels(2, crop=1.0), channel_axis=1), inputs, [0, 1])
    # Each of the 4 units of a map has a quarter of its head weight as its gradient, so the maps are
    # ReLU(red − green) / 4 and (2 green + 4 ReLU(blue)) / 4.
    np.testing.assert_allclose(maps, [[[0.75, 0], [0.5, 0]], [[0.5, 1], [1, 1.5]]])


@pytest.mark.parametrize("frontend", [Pixels(12), LogMel(seconds=0.25)], ids=["vision", "audio"])
@pytest.mark.parametrize(("attended", "layer"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_grad_cam_matches_formula_with_and_without_attention(frontend, attended, layer):
    backbone, stimuli, targets = build_backbone(frontend), frontend.noise(10), np.arange(10) % 4
    site = backbone.site(attended)
    f = torch.linspace(-1, 2, site.channels)
    tuning = xr.Dataset(
        {site.name: (("category", "channel"), f[None].numpy(), {"mean_activity": 1.0})},
        {"category": ["a"]},
        {"fingerprint": backbone.fingerprint()},
    )
    with bioattn.attend(backbone, tuning, cue="a", layer=attended, beta=0.5), torch.no_grad():
        attended_maps = grad_cam(backbone, stimuli, targets, layer)
    unattended_maps = grad_cam(backbone, stimuli, targets, layer)
    for actual, gains in ((attended_maps, {attended: 1 + 0.5 * f[:, None, None]}), (unattended_maps, {})):
        expected = compute_reference_maps(backbone, stimuli, targets, layer, gains)
        np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.max())
    assert abs(attended_maps - unattended_maps).max() > 0.05 * unattended_maps.max()
    assert (unattended_maps.dims, unattended_maps.attrs["depth"]) == (("stimulus", "row", "column"), layer)
    assert not any(weight.requires_grad for weight in backbone.model.parameters())


def test_grad_cam_resolves_imagenet_names():
    backbone = build_backbone(Pixels(12), class_count=1000)
    actual = grad_cam(backbone, Pixels(12).noise(2), ["toaster", "n01440764"])
    assert (actual["target"].values.tolist(), actual.attrs["depth"]) == ([859, 0], 2)


@pytest.mark.parametrize(
    ("count", "target", "message"),
    [
        (2, 4, "from 0 to 3"),
        (2, -1, "from 0 to 3"),
        (2, "cat", "output index"),
        (3, [0, 1], "each"),
        (0, 0, "one"),
    ],
)
def test_grad_cam_rejects_invalid_argument(count, target, message):
    with pytest.raises(InputError, match=message):
        grad_cam(build_backbone(Pixels(12)), Pixels(12).noise(count), target)


@pytest.mark.parametrize(("frontend", "origin"), [(Pixels(12), "upper"), (LogMel(seconds=0.25), "lower")])
def test_grad_cam_maps_overlays_each_map_on_its_stimulus(frontend, origin):
    backbone, stimuli = build_backbone(frontend), frontend.noise(2)
    actual = grad_cam(backbone, stimuli, 0)
    maps = {"without": 0 * actual, "with": actual + xr.DataArray([1, 2], dims="stimulus")}
    figure = grad_cam_maps(backbone, stimuli, maps, ["x", "y"])
    assert [len(ax.images) for ax in figure.axes] == [1, 1, 2, 2, 2, 2]
    stimulus_image, overlay = figure.axes[-1].images
    assert (overlay.get_extent(), overlay.origin) == (stimulus_image.get_extent(), origin)
    np.testing.assert_allclose(overlay.get_array(), maps["with"][1] / maps["with"][1].max())
    with pytest.raises(InputError, match="these 1 stimuli"):
        grad_cam_maps(backbone, stimuli[:1], maps)
