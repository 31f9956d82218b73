"""Decode the items of a corpus for one network, and compose them into stimuli."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from bioattn._core.components import is_built_in, resolve_component, wrap_component_errors
from bioattn._core.errors import InputError
from bioattn._core.presets import DEFAULT_CUE_CLIPS, MODALITIES
from bioattn._core.registry import DISPLAYS
from bioattn.corpora import Corpus, ImageFormat, SoundFormat
from bioattn.paradigms.audio_displays import normalize_clip
from bioattn.paradigms.cue_sampler import CueSampler
from bioattn.paradigms.display import Canvas, Display, position_to_place
from bioattn.paradigms.item_sampler import ItemSampler
from bioattn.paradigms.maskers import MaskerRequest, RecordedMasker, SpeechShapedNoise

MAX_CACHE_BYTES = 200e6  # of decoded items, for each item format


class StimulusSpec(Protocol):
    """The members of a network's front end that determine the format and shape of its stimuli."""

    @property
    def modality(self) -> str:
        """`vision` or `audio`."""

    @property
    def form(self) -> ImageFormat | SoundFormat:
        """The format in which items are decoded."""

    def noise(self, count: int, /) -> np.ndarray:
        """Return `count` random stimuli, as (stimulus, *stimulus_shape)."""


class StimulusRenderer:
    """Renders a corpus for one front end. All conditions of a run share one, so that items are decoded once.

    Attributes:
        cue_renderer: If the items are ready-made stimuli, the renderer of the corpus that defines their cues.
        cue_clip_count: The number of clean items that present a cue, for mechanisms that use them.
        clean_display: The modality's default display, which presents a single item at full size.
        sample_rate: In Hz; 0 for images.
    """

    def __init__(
        self,
        corpus: Corpus,
        frontend: StimulusSpec,
        cue_renderer: StimulusRenderer | None = None,
        cue_clip_count: int = DEFAULT_CUE_CLIPS,
    ) -> None:
        if frontend.modality != corpus.modality:
            raise InputError(f"the model is for {frontend.modality}, but {corpus.name} is {corpus.modality}")
        self.corpus, self.frontend = corpus, frontend
        self.cue_renderer, self.cue_clip_count = cue_renderer, cue_clip_count
        self.defaults = MODALITIES[corpus.modality]
        self.clean_display = resolve_component(Display, self.defaults.display, DISPLAYS)
        self.stimulus_shape: tuple[int, ...] = frontend.noise(0).shape[1:]
        self.sample_rate = getattr(frontend.form, "rate", 0)
        self.get_item_sampler = functools.cache(functools.partial(ItemSampler, corpus))
        self.get_masker = functools.cache(self._build_masker)
        self._get_decoder = functools.cache(self._build_decoder)

    @functools.cached_property
    def cue_sampler(self) -> CueSampler:
        """The sampler of clean fit items that present a cue, built on first use."""
        return CueSampler(self.corpus)

    def get_item_format(self, display: Display) -> ImageFormat | SoundFormat:
        """Return the format in which the items of `display` are decoded."""
        item_format = self.frontend.form
        if isinstance(item_format, SoundFormat):
            return item_format
        if self.cue_renderer:  # A ready-made stimulus is never cropped.
            return replace(item_format, crop=1.0, crop_mode="border")
        return replace(item_format, shrink=display.shrink)

    def render(self, display: Display, items: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Compose (trial, *stimulus_shape) stimuli from (trial, item) corpus rows and their `positions`."""
        unique_rows, decode = np.unique(items).tolist(), self._get_decoder(self.get_item_format(display))
        with ThreadPoolExecutor(4) as executor:
            decoded = dict(zip(unique_rows, executor.map(decode, unique_rows), strict=True))
        stimuli = np.empty((len(items), *self.stimulus_shape), np.float32)
        with wrap_component_errors(display):
            for index, rows in enumerate(items.tolist()):
                seed, background = _derive_canvas_seed(rows, positions[index]), None
                if display.background:
                    masker = self.get_masker(display.background)
                    background = masker.render(self._build_request(rows[0], seed))
                canvas = Canvas(self.stimulus_shape, self.sample_rate, seed, background)
                places = [position_to_place(display, position) for position in positions[index].tolist()]
                stimulus = display.compose([decoded[row].astype(np.float32) for row in rows], places, canvas)
                if not is_built_in(display):
                    _validate_stimulus(display, stimulus, canvas.shape)
                stimuli[index] = stimulus
        return stimuli

    def list_masker_names(self, display: Display, items: np.ndarray, positions: np.ndarray) -> list[str]:
        """Return each trial's masker recording id, or "". `items` (corpus rows) and `positions` are 2-D."""
        masker = self.get_masker(display.background) if display.background else None
        if not isinstance(masker, RecordedMasker):  # Each trial has its own noise, which is no shared source.
            return [""] * len(items)
        seeds = map(_derive_canvas_seed, items.tolist(), positions, strict=True)
        requests = map(self._build_request, items[:, 0].tolist(), seeds, strict=True)
        return list(map(masker.get_source_id, requests))

    def _build_request(self, row: int, canvas_seed: tuple[int, ...]) -> MaskerRequest:
        """Return the split and half of corpus item `row`, and an RNG from `canvas_seed`, to draw a masker."""
        split = self.corpus.items["split"].iat[row]
        rng = np.random.default_rng(canvas_seed).spawn(1)[0]  # independent of `Canvas.rng`
        return MaskerRequest(split, self.get_item_sampler(split).half_by_row[row], rng)

    def _build_masker(self, name: str) -> SpeechShapedNoise | RecordedMasker:
        """Build the masker for a `Display.background`: "noise", or the path of a directory of sounds."""
        sound_format, sample_count = self.frontend.form, self.stimulus_shape[0]
        if not isinstance(sound_format, SoundFormat):
            raise InputError(f"Display.background is for sounds; got {name!r} with a corpus of images")
        if name == "noise":
            return SpeechShapedNoise(self.corpus, self._get_decoder(sound_format), sound_format, sample_count)
        return RecordedMasker(name, self.corpus, sound_format, sample_count)

    def _build_decoder(self, item_format: ImageFormat | SoundFormat) -> Callable[[int], np.ndarray]:
        """Return a cached function that decodes a corpus row, and normalizes any sound not ready-made."""
        should_normalize = self.sample_rate and not self.cue_renderer

        def decode_row(row: int) -> np.ndarray:
            item = self.corpus.decode(row, item_format)
            return normalize_clip(item, self.sample_rate, *self.stimulus_shape) if should_normalize else item

        if isinstance(item_format, ImageFormat):
            item_bytes = 3 * math.prod(item_format.item_shape)  # uint8 RGB
        else:
            item_bytes = 4 * self.stimulus_shape[0]  # float32
        return functools.lru_cache(int(MAX_CACHE_BYTES // item_bytes))(decode_row)


def _validate_stimulus(display: Display, stimulus: Any, shape: tuple[int, ...]) -> None:
    """Raise an InputError unless the `stimulus` that `display` composed is finite and has this `shape`."""
    if np.shape(stimulus) != shape:
        raise InputError(
            f"the display {display.name} must return an array of canvas.shape, {shape}; "
            f"got {type(stimulus).__name__} of shape {np.shape(stimulus)}"
        )
    if not np.isfinite(np.asarray(stimulus, np.float32)).all():
        raise InputError(f"the display {display.name} returned NaN or infinity")


def _derive_canvas_seed(rows: list[int], positions: np.ndarray) -> tuple[int, ...]:
    """Return a trial's RNG seed, from its items' corpus `rows` and the first of their `positions`."""
    return *rows, int(float(positions[0]) * 2**32)
