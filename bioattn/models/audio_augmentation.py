"""Data augmentation for audio training: random onset and level, random excerpts, and synthetic noise."""

import numpy as np
from numpy.random import Generator
from scipy import fft

from bioattn.paradigms.audio_displays import VOICE_RMS
from bioattn.paradigms.renderer import StimulusRenderer

NOISE_PROBABILITY = 0.8
SNR_RANGE_DB = (-10, 20)
SLOPE_RANGE_DB = (-6, 1)
"""The slope of the noise spectrum per octave: from brown to slightly above white."""
MAX_RIPPLE_DB = 8
"""The maximum standard deviation of the spectral ripple, which is sampled every half octave."""
CORNER_FREQUENCY_HZ = 100
"""The spectrum is flat below this. Otherwise most of the power of brown noise would lie below speech."""
STATIONARY_PROBABILITY = 0.4
MAX_ENVELOPE_STD_DB = 20
ENVELOPE_RATE_RANGE_HZ = (3, 60)
TONAL_PROBABILITY = 0.3
"""The probability that a noise has a pitch, as animal and machine sounds do."""
PITCH_RANGE_HZ = (150, 1500)


def render_jittered_clips(renderer: StimulusRenderer, rows: np.ndarray, rng: Generator) -> np.ndarray:
    """Render the corpus items with indices `rows` as (item, sample), with random onsets and ±6 dB gains."""
    sounds = renderer.render(renderer.clean_display, rows[:, None], rng.random((len(rows), 1)))
    sounds *= 10 ** (rng.uniform(-6, 6, (len(rows), 1)) / 20)
    return sounds


def sample_excerpts(sounds: np.ndarray, sample_count: int, rng: Generator) -> np.ndarray:
    """Cut a random excerpt of `sample_count` samples from the nonzero span of each (item, sample) sound."""
    excerpts = []
    for sound in sounds:
        first, last = np.flatnonzero(sound)[[0, -1]]
        earliest, latest = sorted([first, last + 1 - sample_count])  # a shorter span lies within its excerpt
        start = np.clip(rng.integers(earliest, latest + 1), 0, len(sound) - sample_count)
        excerpts.append(sound[start : start + sample_count])
    return np.stack(excerpts)


def add_noise(sounds: np.ndarray, rate: int, rng: Generator) -> np.ndarray:
    """Add independent noise in place to a `NOISE_PROBABILITY` share of (item, sample) `sounds` at `rate`."""
    length = sounds.shape[1]
    for sound in sounds:
        if rng.random() < NOISE_PROBABILITY:
            if rng.random() < TONAL_PROBABILITY:
                spectrum = fft.rfft(_sample_pulse_train(length, rate, rng))
            else:
                spectrum = rng.standard_normal(2 * (length // 2 + 1), np.float32).view(np.complex64)
            noise = fft.irfft(spectrum * _sample_filter(length, rate, rng), length)
            if rng.random() >= STATIONARY_PROBABILITY:
                noise *= _sample_envelope(length, rate, rng)
            sound += noise * (VOICE_RMS / noise.std() * 10 ** (-rng.uniform(*SNR_RANGE_DB) / 20))
    return sounds


def _sample_filter(length: int, rate: int, rng: Generator) -> np.ndarray:
    """Return a gain per rFFT bin of `length` samples at `rate` Hz, with a random slope and ripple."""
    octaves = np.log2(np.maximum(fft.rfftfreq(length, 1 / rate) / CORNER_FREQUENCY_HZ, 1))
    knots = np.arange(0, octaves[-1] + 0.5, 0.5)
    decibels = rng.uniform(*SLOPE_RANGE_DB) * knots + rng.normal(0, rng.uniform(0, MAX_RIPPLE_DB), len(knots))
    return np.interp(octaves, knots, 10 ** (decibels / 20)).astype(np.float32)


def _sample_pulse_train(length: int, rate: int, rng: Generator) -> np.ndarray:
    """Return `length` samples at `rate` Hz of pulses whose pitch drifts, SD ≤ 0.25 octaves per 0.2 s."""
    octaves = rng.normal(0, rng.uniform(0, 0.25), 2 + 5 * length // rate).cumsum()
    pitch_hz = np.exp(rng.uniform(*np.log(PITCH_RANGE_HZ))) * 2 ** (octaves - octaves.mean())
    cycles = _resample_linearly(pitch_hz, length).cumsum() / rate
    return np.diff(cycles % 1, prepend=0).astype(np.float32)


def _sample_envelope(length: int, rate: int, rng: Generator) -> np.ndarray:
    """Return `length` gains at `rate` Hz, interpolated between log-normal knots with a random spacing."""
    knot_count = 2 + int(length / rate * np.exp(rng.uniform(*np.log(ENVELOPE_RATE_RANGE_HZ))))
    decibels = rng.normal(0, rng.uniform(0, MAX_ENVELOPE_STD_DB), knot_count)
    return _resample_linearly(10 ** (decibels / 20), length)


def _resample_linearly(values: np.ndarray, length: int) -> np.ndarray:
    """Interpolate the 1-D `values` at `length` evenly spaced points, from the first value to the last."""
    return np.interp(np.linspace(0, len(values) - 1, length), np.arange(len(values)), values)
