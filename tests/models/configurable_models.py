"""Small models whose forward pass a test supplies, and helpers that run them."""

import numpy as np
import torch
import zoo
from torch import nn

from bioattn import Backbone
from bioattn.models.engine.executor_selection import select_executor
from bioattn.models.engine.graph_executor import GraphExecutor

STIMULI = zoo.SMALL.noise(4)


class Encoder(nn.Module):
    """Two convolutions and no classifier. `transform` maps the input, and `pool` both layers' maps."""

    def __init__(self, transform=lambda x: x, pool=lambda early, late: late.mean((2, 3)), channels=3):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(channels, 12, 3, 2), nn.Conv2d(12, 8, 3, 2)
        self.transform, self.pool = transform, pool

    def forward(self, x):
        early = self.conv1(self.transform(x)).relu()
        return self.pool(early, self.conv2(early).relu())


class LayerSet(nn.Module):
    """Two blocks, a side block and two heads, which `forward_function(model, x)` connects."""

    def __init__(self, forward_function):
        super().__init__()
        self.block1, self.block2 = (nn.Sequential(nn.Conv2d(width, 6, 3, 2), nn.ReLU()) for width in (3, 6))
        self.side_block = nn.Sequential(nn.Conv2d(6, 6, 1), nn.ReLU())
        self.head, self.side_head = nn.Linear(6, 3), nn.Linear(6, 3)
        self.forward_function = forward_function

    def forward(self, x):
        return self.forward_function(self, x)

    def embed(self, x):
        return pool_maps(self.block2(self.block1(x)))

    def classify(self, x):
        return self.head(self.embed(x))


def pool_maps(maps):
    return maps.mean((2, 3))


def build_encoder(*args, **kwargs):
    return zoo.seeded(lambda: Encoder(*args, **kwargs)).eval()


def wrap_layer_set(forward_function, **options):
    return Backbone(zoo.seeded(lambda: LayerSet(forward_function)), zoo.SMALL, **options)


@torch.no_grad()
def compute_engine_features(backbone):
    """Return the features that a sweep reads for four probes, and whether it uses the graph executor."""
    stimuli, points = backbone.frontend.noise(4).astype(np.float32), [site.point for site in backbone.sites]
    executor = select_executor(backbone, points, stimuli, torch.device("cpu"), "float32")
    return executor(stimuli, {})["features"], isinstance(executor, GraphExecutor)


@torch.no_grad()
def run_unwrapped(backbone, model=None):
    """Return the output of `model`, by default the backbone's, for four probes without interception."""
    return (model or backbone.model).eval()(backbone.preprocess(backbone.frontend.noise(4)))
