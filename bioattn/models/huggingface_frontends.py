"""Batched torch front ends that reproduce the processors of transformers' models."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor
from torch.nn import functional

from bioattn._core.errors import InputError
from bioattn.models.frontends import SLANEY_MEL, Pixels, Waveform

MIN_SAMPLE_COUNT = 400
"""One frame of AST's filter bank or of wav2vec2's convolutions, so that silence is not masked entirely."""


def compute_sample_mask(sounds: Tensor) -> Tensor:
    """Return a boolean (item, sample) mask of `sounds` that is False on trailing zeros, the padding."""
    nonzero_remaining = (sounds != 0).flip(-1).cumsum(-1).flip(-1)
    return (nonzero_remaining > 0) | (torch.arange(sounds.shape[-1], device=sounds.device) < MIN_SAMPLE_COUNT)


@dataclass(frozen=True)
class StandardWaveform(Waveform):
    """wav2vec2's input: each (item, sample) waveform with zero mean and unit variance."""

    def __call__(self, sounds: Tensor) -> Tensor:
        """Standardize each (item, sample) waveform over all its samples, including any padding."""
        return functional.layer_norm(sounds, sounds.shape[-1:], eps=1e-7)


@dataclass(frozen=True)
class MaskedStandardWaveform(Waveform):
    """The input of wav2vec2 models that take an attention mask: standardized without its padding."""

    def __call__(self, sounds: Tensor) -> Tensor:
        """Standardize each (item, sample) waveform, and leave its padding at 0."""
        mask = compute_sample_mask(sounds)
        sample_count = mask.sum(-1, keepdim=True)
        centered = (sounds - sounds.sum(-1, keepdim=True) / sample_count) * mask
        return centered / (centered.square().sum(-1, keepdim=True) / sample_count + 1e-7).sqrt()


@dataclass(frozen=True)
class WhisperMel(Waveform):
    """The first frames of the log-mel spectrogram that Whisper's processor computes for a 30 s window."""

    bands: int = 80
    window: int = 400
    hop: int = 160

    @property
    def frames(self) -> int:
        """The number of frames, which is even because the encoder downsamples by 2."""
        return self.samples // (2 * self.hop) * 2

    def __call__(self, sounds: Tensor) -> Tensor:
        """Map (item, sample) to (item, band, frame), with a floor 80 dB below each item's own peak."""
        from torchaudio.transforms import MelSpectrogram

        options = {"n_fft": self.window, "hop_length": self.hop, "n_mels": self.bands}
        mel = MelSpectrogram(self.rate, f_max=8000, **options, **SLANEY_MEL)
        # The processor pads with silence, which the last frames overlap.
        log_mel = mel.to(sounds.device)(functional.pad(sounds, (0, self.window))).clamp(min=1e-10).log10()
        log_mel = torch.maximum(log_mel, log_mel.amax((1, 2), keepdim=True) - 8)
        return (log_mel[..., : self.frames] + 4) / 4


@dataclass(frozen=True)
class KaldiBank(Waveform):
    """AST's input: Kaldi's log-mel filter bank, normalized as (x − mean) / (2 std)."""

    axes: ClassVar[tuple[str, ...]] = ("freq", "time")
    frame_rate: ClassVar[int] = 100

    bands: int = 128
    mean: float = 0.0
    std: float = 0.5
    padding_value: float = 0.0
    """Fills the frames after the last nonzero sample, before scaling. Digital silence would give −15.9."""

    def depict(self, stimuli: ArrayLike) -> np.ndarray:
        """Map (item, sample) to (item, band, frame) for plotting, with silence instead of `padding_value`."""
        log_mel = self._compute_filter_bank(torch.tensor(np.asarray(stimuli), dtype=torch.float32))
        return ((log_mel - self.mean) / (2 * self.std)).mT.numpy()

    def __call__(self, sounds: Tensor) -> Tensor:
        """Map (item, sample) to (item, frame, band)."""
        window, hop = int(0.025 * self.rate), int(self.rate / self.frame_rate)
        is_complete = compute_sample_mask(sounds)[:, window - 1 :: hop, None]
        log_mel = self._compute_filter_bank(sounds).where(is_complete, self.padding_value)
        return (log_mel - self.mean) / (2 * self.std)

    def _compute_filter_bank(self, sounds: Tensor) -> Tensor:
        """Map (item, sample) to unnormalized log energies (item, frame, band)."""
        from torchaudio.compliance.kaldi import fbank

        bank = partial(fbank, sample_frequency=self.rate, window_type="hanning", num_mel_bins=self.bands)
        return torch.vmap(bank)(sounds[:, None].contiguous())


def convert_image_processor(processor: Any) -> Pixels:
    """Return the `Pixels` with the resize, crop, mean and std of a transformers image processor."""
    size, edge = (processor.size.height, processor.size.width), processor.size.shortest_edge
    resized = (edge, edge) if edge else size
    cropped = (processor.crop_size.height, processor.crop_size.width) if processor.do_center_crop else size
    is_unit_range = processor.do_rescale and math.isclose(processor.rescale_factor, 1 / 255)
    has_fixed_size = processor.do_resize and None not in (*resized, *cropped)
    if not (is_unit_range and has_fixed_size) or cropped[0] * resized[1] != cropped[1] * resized[0]:
        raise InputError(
            "the image processor must resize images to one size and rescale their values to [0, 1]; "
            "wrap the model as bioattn.Backbone(model, bioattn.Pixels(...))"
        )
    crop = cropped[0] / resized[0]
    if cropped[0] / crop < resized[0]:  # rounding error would make the resized image one pixel too small
        crop = math.nextafter(crop, 0)
    return Pixels(
        size=cropped[0] if cropped[0] == cropped[1] else cropped,
        crop=crop,
        interpolation=Image.Resampling(processor.resample).name.lower(),
        mean=processor.image_mean if processor.do_normalize else 0,
        std=processor.image_std if processor.do_normalize else 1,
        crop_mode="center" if edge else "squash",
    )
