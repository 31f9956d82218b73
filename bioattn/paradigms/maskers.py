"""Maskers that fill the whole stimulus: speech-shaped noise, and recordings from a directory."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bioattn._core.cache_keys import hash_values
from bioattn._core.errors import InputError, format_names, format_option
from bioattn.corpora import Corpus, SoundFormat
from bioattn.corpora.loading import load_masker_corpus
from bioattn.corpora.splitting.split import assign_fit_halves
from bioattn.paradigms.audio_displays import VOICE_RMS

MAX_SPECTRUM_CLIPS = 300  # fit clips for the long-term spectrum, rounded up to a whole number per category
MIN_RELATIVE_ENERGY = 0.25
"""An excerpt's minimum energy, relative to its recording's loudest excerpt. This excludes pauses."""


class MaskerRequest(NamedTuple):
    """The properties of a trial that determine its masker. Using a request consumes its `rng`."""

    split: str
    half: int
    rng: np.random.Generator


class SpeechShapedNoise:
    """Stationary Gaussian noise with the long-term spectrum of the fit clips, balanced over speakers."""

    def __init__(
        self, corpus: Corpus, decode: Callable[[int], np.ndarray], sound_format: SoundFormat, length: int
    ) -> None:
        """Estimate the spectrum for noise of `length` samples. `decode` returns a corpus row's waveform."""
        from scipy.signal import welch

        items, rate = corpus.fit_items(-(-MAX_SPECTRUM_CLIPS // len(corpus.categories))), sound_format.rate
        frequencies, power = welch(np.concatenate(list(map(decode, items.index))), rate, nperseg=rate // 32)
        self._amplitudes = np.sqrt(np.interp(np.fft.rfftfreq(length, 1 / rate), frequencies, power))
        self._length, self.content_hash = length, corpus.digest(items, sound_format)

    def render(self, request: MaskerRequest) -> np.ndarray:
        """Return one trial's noise, drawn from `request.rng`, as (sample,) at `VOICE_RMS`."""
        white_spectrum = np.fft.rfft(request.rng.standard_normal(self._length))
        return _normalize_rms(np.fft.irfft(white_spectrum * self._amplitudes, self._length))


class RecordedMasker:
    """The recordings in a directory, divided into splits and halves as the items of a corpus are."""

    def __init__(self, directory: str, speech: Corpus, sound_format: SoundFormat, length: int) -> None:
        """Load `directory` for excerpts of `length` samples. It must share no clip with corpus `speech`."""
        self._corpus = corpus = load_masker_corpus(directory)
        if (is_shared := corpus.recognise(speech.remember(speech.items))).any():
            raise InputError(
                f"the masker {corpus.name} shares clips with {speech.name}, so it could contain the cued "
                f"voice; remove {format_names(corpus.items['id'][is_shared])}, "
                f"or use {format_option('maskers', 'babble')}"
            )
        items = assign_fit_halves(corpus.items)
        self._rows = items.groupby(["split", "half"]).groups
        self._length, self.content_hash = length, hash_values(corpus.digest(items, sound_format))
        self._decode = functools.lru_cache(256)(lambda row: corpus.decode(row, sound_format))

    def _sample_recording_index(self, request: MaskerRequest) -> int:
        """Return the row of a random masker recording in the split and half of `request`."""
        return request.rng.choice(self._rows[request.split, request.half]).item()

    def get_source_id(self, request: MaskerRequest) -> str:
        """Return "corpus/id" of the recording that `render` would draw for `request`, consuming its `rng`."""
        return f"{self._corpus.name}/{self._corpus.items['id'][self._sample_recording_index(request)]}"

    def render(self, request: MaskerRequest) -> np.ndarray:
        """Return a random excerpt of a random recording, as (sample,). A short recording is looped."""
        recording, length = self._decode(self._sample_recording_index(request)), self._length
        recording = np.resize(recording - recording.mean(), max(len(recording), length))
        cumulative_energy = np.cumsum(np.r_[0, np.square(recording, dtype=float)])
        energies = cumulative_energy[length:] - cumulative_energy[:-length]
        start = request.rng.choice(np.flatnonzero(energies >= MIN_RELATIVE_ENERGY * energies.max()))
        return _normalize_rms(recording[start : start + length])


def _normalize_rms(sound: np.ndarray) -> np.ndarray:
    """Scale a zero-mean `sound` to `VOICE_RMS`, as float32."""
    return (sound * (VOICE_RMS / sound.std())).astype(np.float32)
