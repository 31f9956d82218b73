"""Recognize the word that one voice says in a mixture, cued by a few clips of that voice."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import ArrayLike

from bioattn._core.errors import InputError
from bioattn._core.logging import logger
from bioattn.attention.mechanisms.cue import CueDriven, CueGains
from bioattn.attention.mechanisms.learned import Gains
from bioattn.attention.mechanisms.name_parser import DEFAULT_RULE
from bioattn.attention.mechanisms.rules import Multiplicative, RuleModulation
from bioattn.attention.observer import Layer, Observer
from bioattn.attention.physiology.attention_context import validate_beta
from bioattn.attention.physiology.layer_dataset import LayerDataset
from bioattn.attention.physiology.recording import record
from bioattn.attention.tuning import compute_gain
from bioattn.corpora.decoding.audio import MIN_SECONDS, decode_audio, resample_audio
from bioattn.models.backbone import Backbone
from bioattn.models.engine.batch_scoring import build_edits
from bioattn.models.engine.eager_executor import duplicate_single_item
from bioattn.models.frontends import Waveform
from bioattn.models.tracing.hooks import use_eval_mode
from bioattn.paradigms.audio_displays import VOICE_RMS, Mixture, normalize_clip, trim_silence
from bioattn.paradigms.display import Canvas
from bioattn.paradigms.readouts import Readout
from bioattn.paradigms.tasks import Report

Sound = str | os.PathLike[str] | ArrayLike
NO_WORDS_MESSAGE = "listen reports a word, so it needs a network whose corpus has words"


@dataclass(frozen=True)
class Recognition:
    """The result of `listen`: the most probable word, and the probability of each word."""

    word: str
    probability: pd.Series
    gains: xr.Dataset
    """1 + βf at each attended layer, by channel and, for `cue-freq`, by frequency."""
    activity: xr.Dataset
    """Every layer's activity under those gains, as `record` returns it for one stimulus."""


@torch.no_grad()
def listen(
    listener: Backbone | Observer,
    mixture: Sound,
    voice: Sound | Sequence[Sound],
    *,
    rate: int | None = None,
    layer: Layer | None = None,
    beta: float = 1.0,
) -> Recognition:
    """Report the word that a voice says in a mixture. The voice need not be in the training data.

    Args:
        listener: A network from `train_together`, or an `Observer`, with the mechanism `cue` or `cue-freq`.
        mixture: A sound file or mono array that fits the network's window once silence at its ends is cut.
        voice: One clean clip of the voice, or a list of them, as files or arrays. They may say anything.
        rate: The sample rate in Hz, which is required for arrays. Files state their own.
        layer: Where an observer attends. By default, where its network was trained to, or else `together`.
        beta: The strength of attention; 1 by default, and 0 for none.

    Returns:
        The `word`, the `probability` of each word, and two datasets with one variable per layer: the `gains`
        (channel, freq) and the attended `activity` (channel, row, column), whose rows are frequencies.

    Examples:
        >>> import bioattn
        >>> voices = bioattn.load_corpus("voices")
        >>> network = bioattn.load_backbone("audio-cnn", voices, untrained=True)
        >>> trained = bioattn.train_together(network, voices, "cue-freq", steps=10)
        >>> first, *_, last = clips = voices.read(range(40), network.frontend.form)
        >>> result = listen(trained, first[:4000] + last[:4000], clips[1:4], rate=16000)
        >>> result.probability.shape, result.gains["conv3"].shape, result.activity["conv3"].shape
        ((10,), (64, 32), (64, 32, 32))
    """
    validate_beta(beta)
    backbone = listener.backbone if isinstance(listener, Observer) else listener
    if not isinstance(backbone, Backbone) or not isinstance(frontend := backbone.frontend, Waveform):
        raise InputError(
            f"listener must be an audio Backbone from train_together, or an Observer; got {listener!r}"
        )
    backbone.refuse_attention()
    stimulus = _render_mixture(_load_waveform(mixture, rate, frontend), frontend)
    clips: Any = voice if isinstance(voice, list | tuple) else [voice]
    if not all(np.ndim(clip) or isinstance(clip, str | os.PathLike) for clip in clips):
        clips = [voice]  # a list of samples is one clip
    if not clips:
        raise InputError("voice must have at least one clip; got none")
    cue_stimuli = np.stack([_render_cue(_load_waveform(clip, rate, frontend), frontend) for clip in clips])

    if isinstance(listener, Observer):
        gains, readout, words = _fit_recognizer(listener, layer)
    else:
        gains, readout, words = _get_trained_recognizer(backbone, layer)
    assert isinstance(gains.made, CueGains)
    axis, device = gains.learner.axes, next(backbone.model.parameters()).device
    patterns = gains.made.compute_patterns(gains.made.embedding.embed_stimuli(cue_stimuli)[None])
    modulations, gain_variables = [], {}
    for site, values in zip(gains.sites, patterns, strict=True):
        pattern = site.reshape_to_pattern(values.to(device), axis)
        modulations.append(RuleModulation(site, Multiplicative(), pattern))
        gain = compute_gain(pattern[0], beta).flatten(1).squeeze(1).cpu().numpy()
        dims = (f"{site.name}_channel", f"{site.name}_{axis}")
        gain_variables[site.name] = (dims[: gain.ndim], gain, {"depth": backbone.depth(site)})
    edits = build_edits(modulations, beta)
    with use_eval_mode(backbone.model):
        outputs = backbone.outputs(backbone.preprocess(duplicate_single_item(stimulus[None])), edits)
    with backbone.editing(edits):
        activity = record(backbone, stimulus).isel(stimulus=0)
    probability = pd.Series(readout(outputs)[0].softmax(0).cpu().numpy(), list(words), name="probability")
    return Recognition(str(probability.idxmax()), probability, LayerDataset(gain_variables), activity)


def _get_trained_recognizer(backbone: Backbone, layer: Layer | None) -> tuple[Gains, Readout, Sequence[str]]:
    """Return the cue gains, readout and words that `backbone` was jointly trained with, at `layer` if set."""
    trained = backbone.trained
    if not (trained and trained.gains and isinstance(trained.gains.learner, CueDriven)):
        raise InputError(
            f'{backbone.name} has no cue gains; pass train_together(model, corpus, "cue-freq"), '
            'or Observer(model, corpus, "cue-freq")'
        )
    site_names = [site.name for site in trained.gains.sites]
    if layer is not None and site_names != [site.name for site in backbone.site_set(layer)]:
        raise InputError(f"{backbone.name} was trained to attend at {'+'.join(site_names)}; omit layer=")
    if not trained.words:
        raise InputError(NO_WORDS_MESSAGE)
    return trained.gains, trained.get_word_readout(trained.words), trained.words


def _fit_recognizer(observer: Observer, layer: Layer | None) -> tuple[Gains, Readout, Sequence[str]]:
    """Return the observer's cue gains at `layer`, its word readout and the words, fitting if necessary."""
    mechanism, backbone = observer.mechanism, observer.backbone
    source, *other_sources = mechanism.sources
    is_modified = other_sources or mechanism.control or mechanism.rule.name != DEFAULT_RULE
    if is_modified or not isinstance(source, CueDriven):
        raise InputError(f"listen needs an Observer whose mechanism is cue or cue-freq, not {mechanism.name}")
    if not observer.corpus.report_word:
        raise InputError(NO_WORDS_MESSAGE)
    if layer is None and backbone.trained and backbone.trained.gains:
        layer = [site.name for site in backbone.trained.gains.sites]
    observer, cue = observer.using(task=Report()), observer.corpus.categories[0]
    sites = backbone.site_set("together" if layer is None else layer)
    source.check(backbone, sites, observer.paradigm, observer.clutter(cue, 4))
    gains, _ = source.fitted(observer, sites, cue)
    return gains, observer.readouts(cue)["score"], observer.paradigm.choices


def _load_waveform(sound: Sound, rate: int | None, frontend: Waveform) -> np.ndarray:
    """Decode a file or validate an array at `rate`, and return (sample,) audio at the front end's rate."""
    if isinstance(sound, str | os.PathLike):
        if not (path := Path(sound).expanduser()).is_file():
            raise InputError(f"there is no audio file {str(sound)!r}")
        try:
            waveform, rate, conversions = decode_audio(str(path))
        except InputError as error:
            raise InputError(f"{path.name}: {error}") from error
        if conversions:
            logger.info(f"Note: {path.name} has several channels, which are mixed to mono.")
    else:
        waveform = np.asarray(sound)
        if waveform.ndim != 1 or waveform.dtype.kind not in "if" or not np.isfinite(waveform).all():
            actual = f"{waveform.dtype} {waveform.shape}"
            raise InputError(f"a sound must be a file, or finite numbers of shape (sample,); got {actual}")
        if not isinstance(rate, Integral) or rate < 1000:
            raise InputError(f"an array needs rate=, an integer of at least 1000 Hz; got {rate!r}")
        if len(waveform) < MIN_SECONDS * rate or waveform.min() == waveform.max():
            raise InputError(f"a sound is silent, or shorter than {MIN_SECONDS} s")
    return resample_audio(waveform.astype(np.float32), int(rate), frontend.form)


def _render_mixture(waveform: np.ndarray, frontend: Waveform) -> np.ndarray:
    """Pad a mixture to the window and scale it to a sweep's level. Silence is trimmed only if it must be."""
    trimmed = trim_silence(waveform, frontend.rate)
    if len(trimmed) > frontend.samples:
        raise InputError(
            f"the mixture lasts {len(trimmed) / frontend.rate:.2f} s and the network hears "
            f"{frontend.seconds:g} s; cut it to the word, or train with a longer window="
        )
    samples = waveform - waveform.mean() if len(waveform) <= frontend.samples else trimmed
    return np.pad(samples, (0, frontend.samples - len(samples))) * np.float32(VOICE_RMS / trimmed.std())


def _render_cue(waveform: np.ndarray, frontend: Waveform) -> np.ndarray:
    """Normalize a cue clip and center it in the window, as a sweep does."""
    clip = normalize_clip(waveform, frontend.rate, frontend.samples)
    return Mixture().compose([clip], [0.5], Canvas((frontend.samples,), frontend.rate, (0,)))
