"""Measure the coverage of each signature's 95% intervals over samples of categories.

    python benchmarks/signature_coverage.py [--runs 60]

A small random network is tested on a synthetic population of 48 categories, of which each run cues 8. The
mean of a measure over the runs serves as its true value.
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

import bioattn
from bioattn._core.logging import suppress_output
from bioattn.corpora.corpus import Decoder, Modality
from bioattn.experiments.signatures.scorecard import resolve_signatures
from bioattn.experiments.signatures.tables import tabulate_signature
from bioattn.signatures import Setup

CATEGORY_COUNT, ITEMS_PER_CATEGORY, CUE_COUNT, WORD_COUNT = 48, 100, 8, 5
MODALITIES: list[Modality] = ["vision", "audio"]


def build_population(modality: Modality) -> bioattn.Corpus:
    """Build a corpus in which each item is its category's colour pattern or spectrum, plus noise."""
    rng, ids = np.random.default_rng(0), np.arange(CATEGORY_COUNT * ITEMS_PER_CATEGORY)
    category, word = ids // ITEMS_PER_CATEGORY, ids % WORD_COUNT
    half = np.array([-1, -1, 0, 1])[ids // WORD_COUNT % 4]
    patterns = rng.normal(size=(CATEGORY_COUNT, 12))[category] + rng.normal(0, 0.6, (len(ids), 12))
    hertz = rng.uniform(200, 3500, (WORD_COUNT, 12))[word]
    hertz *= np.exp(rng.normal(0, 0.05, CATEGORY_COUNT))[category, None]
    items = pd.DataFrame({"id": ids, "digest": ids, "category": category, "report": word}).astype(str)
    items = items.assign(split=np.where(half < 0, "fit", "test"), half=half)

    def decode_item(row: int, item_format: Any) -> np.ndarray:
        if modality == "audio":
            sinusoids = np.sin(np.outer(hertz[row], np.arange(1200) * 2 * np.pi / 8000))
            return (np.exp(patterns[row]) @ sinusoids).astype(np.float32)
        colours = (128 + 40 * patterns[row].reshape(2, 2, 3)).clip(0, 255).astype(np.uint8)
        return np.tile(colours, (item_format.item_shape[0] // 2, item_format.item_shape[1] // 2, 1))

    decoder, fingerprints = Decoder.of(items, decode_item), dict.fromkeys(items["digest"], b"")
    report = "word" if modality == "audio" else None
    return bioattn.Corpus(
        "synthetic", modality, items, decoder, report_word=report, fingerprints=fingerprints
    )


def build_backbone(modality: Modality) -> bioattn.Backbone:
    """Build a random three-layer convolutional network."""
    torch.manual_seed(0)
    first = nn.Conv2d(3, 48, 4, 4) if modality == "vision" else nn.Conv2d(1, 48, (32, 1))
    layers = [first, nn.ReLU(), nn.Conv2d(48, 48, 1), nn.ReLU(), nn.Conv2d(48, 48, 1), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    frontend = bioattn.Pixels(32, 1.0) if modality == "vision" else bioattn.LogMel(8000, 0.2, 32, 256, 200)
    return bioattn.Backbone(nn.Sequential(*layers, nn.Linear(48, 2)), frontend)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=60)
    run_count, rng, tables = parser.parse_args().runs, np.random.default_rng(0), []
    for modality in MODALITIES:
        corpus, backbone = build_population(modality), build_backbone(modality)
        task = "readout" if corpus.report_word else "detection"
        base_observer = bioattn.Observer(backbone, corpus, task=task, fit_items=20, precision="float32")
        for signature in resolve_signatures([], modality):
            observer = base_observer.using("spatial" if signature.name in ("cueing", "scaling") else "tuning")
            for seed in range(run_count):
                observer.seed, cues = seed, rng.choice(corpus.categories, CUE_COUNT, replace=False).tolist()
                table = tabulate_signature(signature, Setup(observer, 1, 0.3, cues, targets=4), "1").values
                tables.append(table[table["decides"]].assign(modality=modality))
    values = pd.concat(tables, ignore_index=True).dropna(subset="value")
    keys = ["modality", "signature", "measure"]
    true_values = values.groupby(keys)["value"].transform("mean")
    values["covers"] = true_values.between(values["low"] - 1e-6, values["high"] + 1e-6)
    values["width"] = values["high"] - values["low"]
    summary = values.groupby(keys, sort=False).agg(
        runs=("value", "size"),
        mean=("value", "mean"),
        sd=("value", "std"),
        width=("width", "median"),
        coverage=("covers", "mean"),
    )
    print(summary.round(3).to_string(), f"\nOverall: {values['covers'].mean():.1%}")


if __name__ == "__main__":
    with suppress_output():
        main()
