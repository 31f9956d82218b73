"""A small CNN on log-mel spectrograms, trained to classify the speaker and the word of single clips."""

import math
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from bioattn._core.cache import Arrays
from bioattn._core.cache_keys import build_cache_key, build_portable_key
from bioattn._core.errors import InputError
from bioattn._core.precision import select_fastest_dtype
from bioattn._core.weight_store import load_or_train_weights
from bioattn.corpora import Corpus
from bioattn.models.audio_augmentation import add_noise, render_jittered_clips, sample_excerpts
from bioattn.models.backbone import Backbone
from bioattn.models.frontends import LogMel
from bioattn.models.leakage import check_training_leakage, record_training_items
from bioattn.models.names import TRAINS_IN_NOISE
from bioattn.models.training.checkpoints import Checkpoint, run_cached_training
from bioattn.models.training.classifier import MIN_TRAINING_STEPS, sample_batch_indices, train_classifier
from bioattn.models.training.loop import get_state_arrays, load_state_arrays, use_seed
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.paradigms.trials import build_clean_trials

WIDTHS = (32, 32, 64, 64, 128, 128)
FEATURE_COUNT = 256
BATCH_SIZE = 32
EPOCHS = 12
LEARNING_RATE = 3e-3
MAX_STEPS = 3000
MAX_WINDOW_SECONDS = 10.0
EXCERPT_SECONDS = 1.5


class AudioCNN(nn.Module):
    """Six 3 × 3 convolutions, a mean over time that preserves frequency, a dense layer and a classifier."""

    def __init__(self, bands: int, class_count: int) -> None:
        """Build the layers for `bands` mel bands and `class_count` logits: speakers plus words."""
        super().__init__()
        self.features = nn.Sequential()
        for depth, (in_channels, width) in enumerate(pairwise((1, *WIDTHS)), 1):
            self.features.add_module(f"conv{depth}", nn.Conv2d(in_channels, width, 3, padding=1, bias=False))
            self.features.add_module(f"norm{depth}", nn.BatchNorm2d(width))
            self.features.add_module(f"relu{depth}", nn.ReLU(inplace=True))
            if depth % 2 == 0:
                self.features.add_module(f"pool{depth}", nn.MaxPool2d(2))
        self.dense = nn.Sequential(nn.Linear(WIDTHS[-1] * (bands // 8), FEATURE_COUNT), nn.ReLU())
        self.classifier = nn.Linear(FEATURE_COUNT, class_count)

    def forward(self, spectrograms: Tensor) -> Tensor:
        """Map (item, 1, band, frame) to logits (item, speakers + words), each group in sorted order."""
        return self.classifier(self.dense(self.features(spectrograms).mean(-1).flatten(1)))


def build_log_mel(corpus: Corpus) -> LogMel:
    """Build a front end whose window, a multiple of 0.5 s, is long enough for 95% of the fit clips."""
    seconds = corpus.fit_items()["seconds"].quantile(0.95)
    return LogMel(seconds=float(np.clip(math.ceil(2 * seconds) / 2, 1, MAX_WINDOW_SECONDS)))


def build_audio_cnn(name: str, corpus: Corpus | None, window: float | None, seed: int) -> Backbone:
    """Build the untrained audio CNN `name` for `corpus`'s labels. `window` is in seconds; None infers it."""
    if corpus is None or corpus.modality != "audio":
        raise InputError(f"{name} is trained on the fit split of the corpus, so it needs audio data")
    frontend = LogMel(seconds=window) if window else build_log_mel(corpus)
    with use_seed(seed):
        model = AudioCNN(frontend.bands, int((_encode_labels(corpus.fit_items()).max(0) + 1).sum()))
    sites = {f"conv{depth}": f"features.relu{depth}" for depth in range(1, len(WIDTHS) + 1)}
    return Backbone(model.eval(), frontend, sites=sites, name=name)


def count_training_examples(corpus: Corpus) -> int:
    """Return the number of examples over all training steps. An epoch counts a clip's speed variants once."""
    items = corpus.fit_items()
    clip_count = items["original"].nunique() if "original" in items else len(items)
    return BATCH_SIZE * int(np.clip(EPOCHS * clip_count // BATCH_SIZE, MIN_TRAINING_STEPS, MAX_STEPS))


def train_audio_cnn(backbone: Backbone, corpus: Corpus, seed: int, device: torch.device) -> None:
    """Set the network's weights from a weights file or the cache, or else train it on the fit split."""
    portable_key = build_portable_key(
        corpus=corpus.digest(corpus.fit_items(), backbone.frontend.form),
        frontend=[asdict(backbone.frontend), asdict(backbone.frontend.form)],
        training=[backbone.name, seed, count_training_examples(corpus)],
    )
    dtype = str(select_fastest_dtype(device))
    cache_key = build_cache_key("network", portable_key=portable_key, device=device.type, dtype=dtype)
    train = partial(_train_weights, backbone, corpus, seed, device)
    weights = load_or_train_weights(portable_key, lambda: run_cached_training("networks", cache_key, train))
    load_state_arrays(backbone.model, weights)
    record_training_items(backbone.model, corpus, corpus.fit_items())


@torch.no_grad()
def compute_test_accuracy(backbone: Backbone, corpus: Corpus) -> dict[str, float]:
    """Return {kind of label, such as "speaker": accuracy} of `backbone`'s classifier on clean test clips."""
    check_training_leakage(backbone.model, backbone.name, corpus)
    test_items = corpus.items[corpus.items["split"] == "test"]
    trials = build_clean_trials(StimulusRenderer(corpus, backbone.frontend), test_items, seed=0)
    starts = range(0, len(test_items), BATCH_SIZE)
    logits = np.concatenate([backbone(trials[start : start + BATCH_SIZE].render()) for start in starts])
    accuracy = {}
    for column, label_kind in (("category", corpus.category_word), ("report", corpus.report_word)):
        if label_kind:
            _, classes = pd.factorize(corpus.fit_items()[column], sort=True)
            head_logits, logits = np.split(logits, [len(classes)], axis=1)
            predictions = classes[head_logits.argmax(1)]
            accuracy[label_kind] = float(np.mean(predictions == test_items[column].to_numpy()))
    return accuracy


def _encode_labels(items: pd.DataFrame) -> np.ndarray:
    """Return (item, head) class indices: of the category and, if there is one, of the reported word."""
    columns = [column for column in ("category", "report") if column in items]
    return np.stack([pd.factorize(items[column], sort=True)[0] for column in columns], axis=1)


def _train_weights(
    backbone: Backbone, corpus: Corpus, seed: int, device: torch.device, checkpoint: Checkpoint
) -> Arrays:
    """Train `backbone` on augmented fit clips, resuming from `checkpoint`; return its state dict's arrays."""
    items, frontend, rng = corpus.fit_items(), backbone.frontend, np.random.default_rng(seed)
    assert isinstance(frontend, LogMel)
    labels = _encode_labels(items)
    clip_seconds = excerpt_seconds = frontend.seconds
    if not corpus.report_word:
        # Short excerpts of whole clips suffice: the network averages over time, so it accepts any length.
        clip_seconds = max(frontend.seconds, build_log_mel(corpus).seconds)
        excerpt_seconds = min(frontend.seconds, EXCERPT_SECONDS)
    renderer = StimulusRenderer(corpus, replace(frontend, seconds=clip_seconds))
    excerpt_length = round(excerpt_seconds * frontend.rate)

    def render_batch(indices: np.ndarray) -> Tensor:
        """Return augmented spectrograms of the fit clips at the positions `indices` in `items`."""
        sounds = render_jittered_clips(renderer, items.index.to_numpy()[indices], rng)
        if excerpt_length < sounds.shape[1]:
            sounds = sample_excerpts(sounds, excerpt_length, rng)
        if TRAINS_IN_NOISE[backbone.name]:
            sounds = add_noise(sounds, frontend.rate, rng)
        return frontend(torch.from_numpy(sounds).to(device))

    train_classifier(
        backbone.model,
        render_batch,
        torch.from_numpy(labels).to(device),
        (labels.max(0) + 1).tolist(),
        sample_batch_indices(len(items), count_training_examples(corpus) // BATCH_SIZE, BATCH_SIZE, rng),
        # The dtype ignores the precision option, so that both precisions evaluate the same network.
        dtype=select_fastest_dtype(device),
        learning_rate=LEARNING_RATE,
        name=backbone.name,
        checkpoint=checkpoint,
        rng=rng,
    )
    backbone.model.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return get_state_arrays(backbone.model)
