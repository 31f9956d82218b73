import numpy as np
import pytest
from torch import nn
from toy_models import (
    OBSERVER_OPTIONS,
    OwnAndSharedChannels,
    OwnChannel,
    PixelsToChannels,
    build_image_corpus,
    build_patch_corpus,
    build_squaring_backbone,
)

import bioattn


@pytest.fixture(scope="session")
def patch_observer():
    """Its last layer squares the responses, so a gain ratio r at the first gives a modulation of r² − 1."""
    backbone, corpus = build_squaring_backbone(nn.Identity()), build_patch_corpus(0, 150, 20, 40)
    return bioattn.Observer(backbone, corpus, OwnChannel(), **OBSERVER_OPTIONS)


@pytest.fixture(scope="session")
def shared_channel_observer():
    """Each of 8 categories drives its own channel, and about half of the items also drive a shared one."""
    categories, rng = np.arange(8).repeat(40), np.random.default_rng(0)
    pixels = np.c_[100 * np.eye(8)[categories], rng.choice([0, 200], len(categories))].astype(np.uint8)
    corpus = build_image_corpus(
        "shared", categories, lambda row, _: pixels[row].reshape(3, 3, 1).repeat(3, 2)
    )
    layers = [PixelsToChannels(), nn.ReLU(), nn.Identity(), nn.ReLU(), nn.Flatten(), nn.Linear(9, 2)]
    frontend = bioattn.Pixels(3, crop=1.0, mean=(0, 0, 0), std=(1, 1, 1))
    backbone = bioattn.Backbone(
        nn.Sequential(*layers), frontend, sites={"one": "1", "two": "3"}, channel_axis=1
    )
    return bioattn.Observer(backbone, corpus, OwnAndSharedChannels(), **OBSERVER_OPTIONS)
