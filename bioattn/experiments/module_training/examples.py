"""Labeled images or audio clips for training: splitting, preprocessing and augmentation."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bioattn._core.cache_keys import hash_values
from bioattn._core.errors import InputError, format_option
from bioattn.corpora import Corpus, ImageFormat
from bioattn.corpora.loading import UnknownCorpusError
from bioattn.corpora.splitting import groups, stratification
from bioattn.experiments.config.training import DATASETS, MODEL_DEFAULTS, TrainingOptions
from bioattn.experiments.module_training.datasets import ArrayDataset, load_array_dataset
from bioattn.models.audio_augmentation import render_jittered_clips
from bioattn.models.audio_cnn import build_log_mel
from bioattn.models.frontends import Frontend, Pixels
from bioattn.paradigms.renderer import StimulusRenderer

HOLDOUT_FRACTION = 0.2
"""The fraction of items for validation, and also for testing if the data has no test set."""
DEFAULT_IMAGE_SIZE = 32  # pixels per side, as in CIFAR


class Split(NamedTuple):
    """The item indices of each subset."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


class Examples(ABC):
    """The items of a dataset or corpus, with one or more label columns."""

    default_model: str
    supported_models: Collection[str] = MODEL_DEFAULTS
    default_augment: str
    """The strongest augmentation that preserves the labels."""
    can_flip = False
    wraps_edges = False
    """Whether Double Attention wraps around the edges of the input."""
    content_hash: str  # of the items, their labels and the test set

    def __init__(self, source: ArrayDataset | Corpus, device: torch.device) -> None:
        self.name, self.device = source.name, device
        if isinstance(source, ArrayDataset):
            labels = pd.DataFrame({"class": source.labels})
            self.is_test, self.builtin, self.corpus = source.is_test, False, None
        else:
            column_names = {"category": source.category_word, "report": source.report_word}
            labels = source.items.filter(list(column_names)).rename(columns=column_names)
            self.is_test, self.builtin = (source.items["split"] == "test").to_numpy(), source.builtin
            groups.check_ties(source.items, source.name)
            self.corpus = source
        self.label_names = list(labels.columns)
        self.labels = np.stack([pd.factorize(column, sort=True)[0] for _, column in labels.items()], axis=1)
        self.class_counts: list[int] = (self.labels.max(0) + 1).tolist()  # `labels` is (item, label column)

    def split(self, seed: int, max_per_category: int | None) -> Split:
        """Split the items, stratified by label. `max_per_category` caps those outside a given test set."""
        pool = pd.DataFrame(self.labels)[~self.is_test].sample(frac=1, random_state=seed)
        # Interleave the label combinations, so that every prefix of a category is balanced.
        pool = pool.iloc[np.argsort(pool.groupby(list(pool.columns)).cumcount().to_numpy(), kind="stable")]
        pool = pool.groupby(0).head(max_per_category or len(pool))  # label column 0 is the category
        quantile = ((pool.groupby(0).cumcount() + 0.5) / pool.groupby(0)[0].transform("size")).to_numpy()
        rows, test = pool.index.to_numpy(), np.flatnonzero(self.is_test)
        is_validation, validation_fraction = quantile < HOLDOUT_FRACTION, HOLDOUT_FRACTION
        if not len(test):
            is_next_fraction = ~is_validation & (quantile < 2 * HOLDOUT_FRACTION)
            is_test = self._select_holdout(rows, HOLDOUT_FRACTION, is_next_fraction)
            rows, test, is_validation = rows[~is_test], rows[is_test], is_validation[~is_test]
            validation_fraction = HOLDOUT_FRACTION / (1 - HOLDOUT_FRACTION)
        is_validation = self._select_holdout(rows, validation_fraction, is_validation)
        split = Split(rows[~is_validation], rows[is_validation], test)
        if not all(map(len, split)):
            raise InputError(f"{self.name} has too few items to hold out {HOLDOUT_FRACTION:.0%} per category")
        return split

    def _select_holdout(self, rows: np.ndarray, fraction: float, mask: np.ndarray) -> np.ndarray:
        """Return `mask`, which holds out `fraction` of the item indices `rows`, splitting no tied items."""
        if self.corpus is None:
            return mask
        return stratification.select_holdout(self.corpus.items.take(rows), fraction, initial_mask=mask)

    @abstractmethod
    def build_frontend(self, train_rows: np.ndarray) -> Frontend:
        """Build the preprocessing, with any statistics computed from the item indices `train_rows` only."""

    @abstractmethod
    def get_stimuli(self, rows: np.ndarray, augment: str = "none", rng: Any = None) -> Tensor:
        """Return the front end's input for the item indices `rows`. `augment` draws from a NumPy `rng`."""


class ImageExamples(Examples):
    """(item, row, column, channel) images, stored as bytes and augmented on the device."""

    can_flip = wraps_edges = True

    def __init__(self, source: ArrayDataset | Corpus, values: np.ndarray, device: torch.device) -> None:
        """Copy `values`, the (item, row, column, channel) images of `source`, to `device`."""
        super().__init__(source, device)
        if isinstance(source, ArrayDataset):
            self.content_hash = hash_values(source.values, source.labels, source.is_test)
        else:
            self.content_hash = source.digest(source.items, ImageFormat(values.shape[1]))
        self.values = torch.from_numpy(values).to(device)
        self.default_model = "resnet18" if values.shape[1] > 1 else "mlp"
        self.supported_models = MODEL_DEFAULTS.keys() - {"audio-cnn"} if values.shape[1] > 1 else ["mlp"]
        # Flipping would change the label of a digit or a grating.
        self.default_augment = "shift" if self.builtin or values.shape[-1] == 1 else "shift-flip"

    def build_frontend(self, train_rows: np.ndarray) -> Pixels:
        """Build a front end that standardizes each channel by the first 5,000 items in `train_rows`."""
        sample = self.values[train_rows[:5000]].cpu().flatten(0, 2).double() / 255
        mean, std = sample.mean(0), sample.std(0).clamp(min=1e-6)
        return Pixels(self.values.shape[1], 1.0, mean=tuple(mean.tolist()), std=tuple(std.tolist()))

    def get_stimuli(self, rows: np.ndarray, augment: str = "none", rng: Any = None) -> Tensor:
        """Return the images at the indices `rows`; `augment` randomly shifts, or shifts and flips, them."""
        images = self.values[rows]
        if augment == "none":
            return images
        count, height, width, _ = images.shape
        margin = height // 8  # zero padding before the crop: 4 pixels for CIFAR
        y, x = (rng.integers(2 * margin + 1, size=(count, 1)) + np.arange(size) for size in (height, width))
        if augment == "shift-flip":
            x = np.where(rng.random((count, 1)) < 0.5, x[:, ::-1], x)
        padded = torch.nn.functional.pad(images, (0, 0, *[margin] * 4))
        index = (np.arange(count)[:, None, None], y[:, :, None], x[:, None])
        return padded[tuple(torch.from_numpy(axis).to(self.device) for axis in index)]


class AudioExamples(Examples):
    """The clips of an audio corpus, rendered on demand for a log-mel front end."""

    default_model, default_augment = "audio-cnn", "shift"

    def __init__(self, corpus: Corpus, device: torch.device) -> None:
        super().__init__(corpus, device)
        self.log_mel = build_log_mel(corpus)
        self.content_hash = corpus.digest(corpus.items, self.log_mel.form)
        self.renderer = StimulusRenderer(corpus, self.log_mel)

    def build_frontend(self, train_rows: np.ndarray) -> Frontend:
        """Return the log-mel front end, which does not depend on the training items `train_rows`."""
        return self.log_mel

    def get_stimuli(self, rows: np.ndarray, augment: str = "none", rng: Any = None) -> Tensor:
        """Render the clips at the indices `rows`: centered if `augment` is "none", else jittered by `rng`."""
        if augment == "none":
            centered = np.full((len(rows), 1), 0.5)
            waveforms = self.renderer.render(self.renderer.clean_display, rows[:, None], centered)
        else:
            waveforms = render_jittered_clips(self.renderer, rows, rng)
        return torch.from_numpy(waveforms).to(self.device)


def load_examples(options: TrainingOptions, device: torch.device) -> Examples:
    """Load `options.data` as a standard dataset if it names one, and otherwise as a corpus."""
    try:
        source = load_array_dataset(options.data) or options.load_corpus()
    except UnknownCorpusError as error:
        raise UnknownCorpusError(error.data, [*error.choices, *DATASETS]) from error
    if isinstance(source, Corpus) and source.modality == "vision":
        images = source.read(source.items.index, ImageFormat(options.size or DEFAULT_IMAGE_SIZE))
        return ImageExamples(source, np.stack(images), device)
    if options.size:
        raise InputError(f"{format_option('size')} is for an image corpus, which {source.name} is not")
    if isinstance(source, Corpus):
        return AudioExamples(source, device)
    return ImageExamples(source, source.values, device)
