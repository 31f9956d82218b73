"""Sites of recurrent models: time steps that ignore the stimulus, and the wildcard for every call."""

import numpy as np
import pytest
import torch
import zoo
from torch import nn

import bioattn
from bioattn import Backbone, InputError

STIMULI = zoo.SMALL.noise(3)


class DelayedNet(nn.Module):
    """The upper area receives input from step 2 on, and the lower area's step 3 is never read."""

    def __init__(self, initialize_state=lambda drive: torch.zeros(drive.shape), bias=True):
        super().__init__()
        self.lower = nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.ReLU())
        self.upper = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=bias), nn.ReLU(inplace=True))
        self.head, self.initialize_state = nn.Linear(4, 3), initialize_state

    def forward(self, x):
        lower = upper = self.initialize_state(x[:, [0, 1, 2, 0], :8, :8])
        for _ in range(3):
            upper, lower = self.upper(lower + upper), self.lower(x)
        return self.head(upper.mean((2, 3)))


def build_backbone(*arguments, **options):
    return Backbone(zoo.seeded(lambda: DelayedNet(*arguments)), zoo.SMALL, **options)


def get_names(sites):
    return [site.name for site in sites]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "initialize_state",
    [
        lambda drive: torch.zeros(drive.shape),
        torch.zeros_like,
        lambda drive: 0 * drive,
        lambda drive: drive.new_full(drive.shape, 0.3),
        lambda drive: torch.stack([drive, torch.zeros(drive.shape)], 1)[:, 1],
    ],
)
def test_default_sites_exclude_constant_steps(initialize_state, bias):
    sites = build_backbone(initialize_state, bias).sites
    assert get_names(sites) == ["lower.1", "upper.1#2", "lower.1#2", "upper.1#3"]


@pytest.mark.parametrize("inplace", [True, False])
def test_default_sites_include_subthreshold_branch(inplace):
    class ThresholdNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = nn.Conv2d(3, 4, 3, 4), nn.Linear(4, 3)
            self.branch = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(inplace), nn.Conv2d(4, 4, 1), nn.ReLU())
            nn.init.constant_(self.branch[0].bias, -50)

        def forward(self, x):
            x = self.stem(x)
            return self.head((x + self.branch(x)).mean((2, 3)))

    assert get_names(Backbone(ThresholdNet(), zoo.SMALL).sites) == ["branch.1", "branch.3"]


@pytest.mark.parametrize(
    "select_constant_site",
    [
        lambda: build_backbone().site_set("upper.1"),
        lambda: build_backbone().site_set("lower.1+upper.1"),
        lambda: build_backbone(sites=["lower", "upper"]),
        lambda: build_backbone(sites={"V2": "upper"}),
        lambda: build_backbone(last_map="upper"),
        lambda: build_backbone(features="upper"),
    ],
)
def test_backbone_rejects_named_constant_site(select_constant_site):
    with pytest.raises(InputError, match=r"does not depend on the stimulus; name upper\S*#2, or upper\S*#\*"):
        select_constant_site()


@pytest.mark.parametrize(
    ("sites", "layer", "expected"),
    [
        (None, "upper.1#*", ["upper.1#2", "upper.1#3"]),
        (None, "lower.1", ["lower.1"]),
        (None, "lower.1#*+upper.1#3", ["lower.1", "lower.1#2", "upper.1#3"]),
        ("upper#*", "all", ["upper#2", "upper#3"]),
        (["lower#*", "upper#*"], "lower#*", ["lower", "lower#2"]),
        ({"V1": "lower#*", "V2": "upper#*"}, ["V1", "V2#*"], ["V1", "V2#2", "V2#3"]),
        ({"early": "upper#2", "late": "upper#3"}, "upper#*", ["early", "late"]),
    ],
)
def test_site_set_expands_wildcard(sites, layer, expected):
    assert get_names(build_backbone(sites=sites).site_set(layer)) == expected


def test_site_set_expands_wildcard_for_sequential_and_function_calls():
    shared = nn.ReLU()
    model = nn.Sequential(nn.Conv2d(3, 4, 3), shared, nn.Conv2d(4, 4, 3), shared)
    assert get_names(Backbone(model, zoo.SMALL).site_set("relu1#*")) == ["relu1", "relu1#2"]
    assert get_names(zoo.untidy().site_set("gelu#*")) == ["gelu"]


@pytest.mark.parametrize(
    ("sites", "layer", "message"),
    [
        ("lower", "lower#*", r"includes lower#2, which is not a site; add 'lower#\*'"),
        (None, "upper#*", r"no call of upper is a site; add 'upper#\*'"),
        (None, "missing#*", "unknown layer"),
        ("missing#*", 1, "unknown site"),
    ],
)
def test_site_set_rejects_incomplete_wildcard(sites, layer, message):
    with pytest.raises(InputError, match=message):
        build_backbone(sites=sites).site_set(layer)


def test_site_rejects_wildcard_of_several_calls():
    with pytest.raises(InputError, match="must be one site"):
        build_backbone().site("upper.1#*")


def test_attend_wildcard_scales_every_step(pictures):
    backbone = build_backbone()
    observer = bioattn.Observer(backbone, pictures, "uniform", fit_items=2, precision="float32")
    with bioattn.attend(backbone, observer, "a", "lower.1#*", 0.5):
        actual = backbone(STIMULI)
    with backbone.model.lower.register_forward_hook(lambda module, inputs, output: 1.5 * output):
        expected = backbone(STIMULI)
    torch.testing.assert_close(actual, expected)
    recording = bioattn.record(backbone, STIMULI, "lower.1#*")
    assert list(recording) == ["lower.1", "lower.1#2"]
    assert np.ptp(recording["lower.1#2"].values, axis=0).max() > 0
