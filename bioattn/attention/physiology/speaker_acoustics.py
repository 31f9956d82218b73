"""The acoustic features that distinguish speakers: spectrum and pitch."""

import numpy as np
import torch
import xarray as xr

from bioattn._core.errors import InputError
from bioattn._core.validation import validate_integer
from bioattn.corpora import Corpus, load_corpus
from bioattn.models.frontends import LogMel
from bioattn.models.loading import Model, build_backbone
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.paradigms.trials import build_clean_trials

MIN_PITCH_HZ, MAX_PITCH_HZ = 60, 400
QUARTILES = [25, 50, 75]


def describe_voices(backbone: Model, corpus: Corpus | str, clips: int = 30) -> xr.Dataset:
    """Measure each speaker's spectrum, and the quartiles of their pitch by pYIN over voiced frames.

    Args:
        backbone: A `Backbone` with a `LogMel` front end, or its name. It determines the mel bands.
        corpus: A `Corpus` of sounds, or a name or path that `load_corpus` takes.
        clips: The number of fit clips per speaker; 30 by default.

    Returns:
        The mean `spectrum` in dB over (category, hertz), and `pitch` in Hz over (category, percentile).
    """
    import librosa

    corpus = load_corpus(corpus)
    frontend = build_backbone(backbone, corpus).frontend
    if not isinstance(frontend, LogMel):
        raise InputError(f"backbone must have a LogMel front end; got {type(frontend).__name__}")
    items = corpus.fit_items(validate_integer("clips", clips, 1))
    trials, rate = build_clean_trials(StimulusRenderer(corpus, frontend), items, 0), frontend.rate
    spectra, pitches = [], []
    for speaker in corpus.categories:
        sounds = trials[trials.cues == speaker].render()
        spectra.append(10 * (10 ** frontend(torch.from_numpy(sounds))).mean((0, 1, 3)).log10().numpy())
        frame_pitches, *_ = librosa.pyin(
            sounds, fmin=MIN_PITCH_HZ, fmax=MAX_PITCH_HZ, sr=rate, frame_length=rate // 16, resolution=0.5
        )
        voiced = frame_pitches[np.isfinite(frame_pitches)]
        pitches.append(np.percentile(voiced, QUARTILES) if voiced.size else np.full(3, np.nan))
    band_centers = librosa.mel_frequencies(frontend.bands + 2, fmax=rate / 2)[1:-1]
    return xr.Dataset(
        {"spectrum": (("category", "hertz"), spectra), "pitch": (("category", "percentile"), pitches)},
        {"category": corpus.categories, "hertz": band_centers, "percentile": QUARTILES},
        {"data": corpus.name, "builtin": int(corpus.builtin), "clips": clips},
    )
