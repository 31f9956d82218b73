"""Timing, options and table printing that the benchmarks share."""

import argparse
import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import pandas as pd
import torch
from torch import Tensor

MODEL_MODALITIES = {
    "vgg16": "vision",
    "audio-cnn": "audio",
    "timm/resnet50.a1_in1k": "vision",
    "hf/google/vit-base-patch16-224": "vision",
    "hf/openai/whisper-tiny": "audio",
    "hf/facebook/wav2vec2-base-960h": "audio",
}
FIT_ITEMS = 4
"""Small, since the quality of the tuning and the readout does not affect the timed work."""


def time_call(function: Callable[[], Tensor]) -> tuple[float, Tensor]:
    """Return the wall time of `function` in seconds, and its result."""
    start = time.perf_counter()
    result = function().cpu()  # also synchronizes a GPU
    return time.perf_counter() - start, result


@contextmanager
def use_empty_cache() -> Iterator[None]:
    """Point bioattn's cache at a temporary directory within the block."""
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, BIOATTN_CACHE=directory):
        yield


def parse_model_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the model, data and device options to `parser`, and parse. `.data` maps models to corpora."""
    models = list(MODEL_MODALITIES)
    parser.add_argument("--model", nargs="+", choices=models, default=models, metavar="NAME")
    parser.add_argument("--pictures", default="gratings", help="an image corpus (default: %(default)s)")
    parser.add_argument("--sounds", default="voices", help="an audio corpus (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=3, help="(default: %(default)s)")
    parser.add_argument("--device")
    options = parser.parse_args()
    corpora = {"vision": options.pictures, "audio": options.sounds}
    options.data = {model: corpora[MODEL_MODALITIES[model]] for model in options.model}
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {platform.machine()}")
    return options


def print_table(title: str, table: pd.DataFrame, digits: int = 3) -> None:
    print(f"\n{title}\n{table.to_string(float_format=lambda x: f'{x:.{digits}g}')}", flush=True)
