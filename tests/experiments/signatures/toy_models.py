"""Networks, corpora and sources so simple that a signature's values can be computed by hand."""

import numpy as np
import pandas as pd
from torch import nn

import bioattn
from bioattn.corpora.corpus import Decoder
from bioattn.signatures import Setup, Signature, Value

OBSERVER_OPTIONS = {"precision": "float32", "fit_items": 400}
RAW_PIXELS = bioattn.Pixels(4, crop=1.0, mean=(0, 0, 0), std=(1, 1, 1))


class Square(nn.Module):
    def forward(self, x):
        return x * x


class OwnChannel(bioattn.Source):
    """f = +1 in the cued category's channel, and −1 in the others."""

    def values(self, observer, site, trials):
        return np.where(np.array(observer.corpus.categories) == trials.cue, 1, -1)


class OwnAndSharedChannels(bioattn.Source):
    """f = +1 in the cued category's channel, 0 in the shared one, and −1 elsewhere."""

    def values(self, observer, site, trials):
        return np.r_[np.where(np.array(observer.corpus.categories) == trials.cue, 1, -1), 0]


class PixelsToChannels(nn.Module):
    """Turn each of the 9 pixels of an image into a channel."""

    def forward(self, x):
        return nn.functional.pixel_unshuffle(x[:, :1], 3)


class CallbackSignature(Signature):
    """Returns whatever `callback(setup)` does."""

    name = "callback"

    def __init__(self, callback):
        self._callback = callback

    def measure(self, setup):
        return self._callback(setup)


def build_image_corpus(name, categories, decode):
    """Return a corpus with one item per element of `categories`, of which half are fit items."""
    half = np.resize([-1, -1, 0, 1], len(categories))
    items = pd.DataFrame({"id": np.arange(len(half)), "category": categories}).astype(str)
    items = items.assign(split=np.where(half < 0, "fit", "test"), half=half, digest=f"{name} " + items["id"])
    fingerprints = dict.fromkeys(items["digest"], b"")
    return bioattn.Corpus(name, "vision", items, Decoder.of(items, decode), fingerprints=fingerprints)


def build_patch_corpus(background, signal, noise, items_per_category):
    """Return uniform colour patches in three categories, each with `signal` added to its own channel."""
    categories = np.arange(3).repeat(items_per_category)
    one_hot, rng = np.eye(3)[categories], np.random.default_rng(0)
    colours = (
        background + signal * one_hot + rng.normal(0, noise, one_hot.shape) * (1 if background else one_hot)
    )

    def decode(row, image_format):
        return np.full((*image_format.item_shape, 3), colours[row].round(), np.uint8)

    return build_image_corpus(f"patches{background}", categories, decode)


def build_squaring_backbone(first_layer, channels=3, frontend=RAW_PIXELS):
    """Return a backbone whose site `one` follows `first_layer`, `two` copies it and `three` squares it."""
    layers = [first_layer, nn.ReLU(), nn.Identity(), nn.ReLU(), Square(), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 2))
    return bioattn.Backbone(model, frontend, sites={"one": "1", "two": "3", "three": "5"}, channel_axis=1)


def get_row(card, measure, recorded_layer=""):
    """Return the only row of `card.values` with this measure and recorded layer."""
    (row,) = card.values.query("measure == @measure and recorded_layer == @recorded_layer").itertuples()
    return row


def measure_values(signature, observer, layer, beta, **options):
    """Run one signature without the bias control, and return its values by (measure, recorded layer)."""
    results = signature.measure(Setup(observer, layer, beta, **options))
    return {(value.measure, value.recorded_layer): value for value in results if isinstance(value, Value)}
