"""Front ends: the preprocessing that converts images or sounds to a network's input."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn.corpora import ImageFormat, Modality, SoundFormat

CROP_MODES = ("center", "squash", "border")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
LUMA = (0.299, 0.587, 0.114)
"""The weights of red, green and blue in greyscale, as in Pillow and torchvision."""
SLANEY_MEL = {"norm": "slaney", "mel_scale": "slaney"}
"""The torchaudio options that reproduce librosa's mel filter bank."""


@dataclass(frozen=True)
class Pixels:
    """Resize, crop and standardize images. The defaults are torchvision's for ImageNet.

    Args:
        size: The side length in pixels, or (height, width). Default 224. An image of that size is uncropped.
        crop: The image is resized to `size / crop` and then cropped at its center. Default 0.875.
        interpolation: `bilinear` (the default), `bicubic`, `nearest`, `box`, `hamming` or `lanczos`.
        mean: Subtracted from pixel values in [0, 1]: one number, or one each for red, green and blue.
            Default (0.485, 0.456, 0.406).
        std: The divisor after that, in the same form. Default (0.229, 0.224, 0.225).
        crop_mode: `center` (the default) preserves the aspect ratio and fills the frame; `squash` stretches
            the image; `border` preserves the aspect ratio and pads with the mean color.
        grey: Whether the model receives one channel. By default, true if `mean` and `std` are scalars and
            the model accepts only one channel.

    Examples:
        >>> Pixels(32, crop=1.0)(torch.zeros(5, 32, 32, 3)).shape
        torch.Size([5, 3, 32, 32])
    """

    modality: ClassVar[Modality] = "vision"
    output_names: ClassVar[tuple[str, ...]] = ("features", "map")
    """The possible inputs of a readout. Only images have a position to decode from the last map."""
    axes: ClassVar[tuple[str, ...]] = ("row", "column")
    """The axes of the model's input, other than item and channel."""

    size: int | tuple[int, int] = 224
    crop: float = 0.875
    interpolation: str = "bilinear"
    mean: float | tuple[float, ...] = (0.485, 0.456, 0.406)
    std: float | tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_mode: str = "center"
    grey: bool | None = None

    def __post_init__(self) -> None:
        sides = np.ravel(self.size)
        if len(sides) not in (1, 2) or sides.dtype.kind not in "iu" or sides.min() < 1:
            raise InputError(f"size must be a positive integer or (height, width); got {self.size!r}")
        if not isinstance(self.crop, Real) or not 0 < self.crop < 2:
            raise InputError(f"crop must be a fraction in (0, 2), such as 0.875; got {self.crop!r}")
        if str(self.interpolation).lower() not in INTERPOLATIONS:
            raise make_unknown_choice_error("interpolation", self.interpolation, INTERPOLATIONS)
        if self.crop_mode not in CROP_MODES:
            raise make_unknown_choice_error("crop_mode", self.crop_mode, CROP_MODES)
        mean, std = np.ravel(self.mean).astype(float), np.ravel(self.std).astype(float)
        channels = len(mean) if sides.max() == 1 else 3  # tabular data: one pixel, a channel per column
        if not {len(mean), len(std)} <= ({1} if self.grey else {1, channels}):
            raise InputError(f"mean and std must be one number, or three unless grey; got {mean} and {std}")
        if not std.all():
            raise InputError(f"std must be nonzero; got {self.std}")
        if np.abs(mean).max() > 1 and sides.max() > 1:
            raise InputError(f"mean and std are for values in [0, 1]; got mean={mean}: divide both by 255")
        # Convert lists, arrays and tensors to Python numbers, which can be compared, hashed and serialized.
        object.__setattr__(self, "size", sides.item() if len(sides) == 1 else tuple(sides.tolist()))
        object.__setattr__(self, "mean", tuple(mean.tolist()))
        object.__setattr__(self, "std", tuple(std.tolist()))

    @property
    def form(self) -> ImageFormat:
        """The format in which a corpus decodes images for this front end."""
        border = (0, 0, 0)
        if self.crop_mode == "border":
            border = tuple(np.broadcast_to(np.rint(255 * np.array(self.mean)).astype(int), 3).tolist())
        return ImageFormat(self.size, self.crop, self.interpolation, crop_mode=self.crop_mode, border=border)

    def noise(self, count: int) -> np.ndarray:
        """Generate deterministic noise stimuli, for probing a network.

        Args:
            count: The number of stimuli.

        Returns:
            (item, row, column, RGB), from 0 to 255.
        """
        return np.random.default_rng(0).integers(0, 256, (count, *self.form.shape, 3), dtype=np.uint8)

    def depict(self, stimuli: ArrayLike) -> np.ndarray:
        """Convert stimuli to images for plotting.

        Args:
            stimuli: (item, row, column, RGB), from 0 to 255.

        Returns:
            The images in uint8, converted to greyscale if `grey` is set.
        """
        images = np.asarray(stimuli)
        if self.grey:
            images = np.repeat(images @ np.array(LUMA)[:, None], 3, axis=-1).round()
        return images.astype(np.uint8)

    def __call__(self, images: Tensor) -> Tensor:
        """Standardize (item, row, column, RGB) from 0 to 255, and return (item, channel, row, column)."""
        values = images / 255
        if self.grey:
            values = (values * values.new_tensor(LUMA)).sum(-1, keepdim=True)
        return ((values - values.new_tensor(self.mean)) / values.new_tensor(self.std)).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Waveform:
    """Pass mono sound of a fixed length unchanged, for a network that computes its own features.

    Args:
        rate: The sample rate in Hz. Default 16,000.
        seconds: The duration of a stimulus. Default 1.

    Examples:
        >>> Waveform(rate=8000, seconds=0.5).samples
        4000
    """

    modality: ClassVar[Modality] = "audio"
    output_names: ClassVar[tuple[str, ...]] = ("features",)
    axes: ClassVar[tuple[str, ...]] = ("time",)

    rate: int = 16_000
    seconds: float = 1.0

    def __post_init__(self) -> None:
        for name in ("rate", "seconds", "bands", "window", "hop", "floor"):  # LogMel's fields too
            if not isinstance(value := getattr(self, name, 1), Real) or not float(value) > 0:
                raise InputError(f"{name} must be a number above 0; got {value!r}")

    @property
    def form(self) -> SoundFormat:
        """The format in which a corpus decodes sounds for this front end."""
        return SoundFormat(self.rate)

    @property
    def samples(self) -> int:
        """The number of samples in a stimulus."""
        return round(self.rate * self.seconds)

    def noise(self, count: int) -> np.ndarray:
        """Generate deterministic noise stimuli, for probing a network.

        Args:
            count: The number of stimuli.

        Returns:
            (item, sample).
        """
        return np.random.default_rng(0).normal(0, 0.05, (count, self.samples)).astype(np.float32)

    def depict(self, stimuli: ArrayLike) -> np.ndarray:
        """Convert stimuli to images for plotting.

        Args:
            stimuli: (item, sample).

        Returns:
            (item, band, frame) log-mel spectrograms.
        """
        mel = self if isinstance(self, LogMel) else LogMel(self.rate, window=max(256, self.rate // 32))
        return mel(torch.tensor(np.asarray(stimuli), dtype=torch.float32))[:, 0].numpy()

    def __call__(self, sounds: Tensor) -> Tensor:
        """Return the (item, sample) waveforms unchanged."""
        return sounds


@dataclass(frozen=True)
class LogMel(Waveform):
    """Compute a log-mel spectrogram that equals librosa's. By default, one second gives 64 bands × 64 frames.

    Args:
        rate: The sample rate in Hz. Default 16,000.
        seconds: The duration of a stimulus. Default 1.
        bands: The number of mel bands. Default 64.
        window: The frame length in samples. Default 512.
        hop: The frame step in samples. Default 250.
        floor: Added to the power before the logarithm. It is constant, so that each clip is independent
            of the rest of its batch. Default 1e-5.

    Examples:
        >>> LogMel(bands=40)(torch.zeros(5, 16_000)).shape
        torch.Size([5, 1, 40, 64])
    """

    axes: ClassVar[tuple[str, ...]] = ("freq", "time")

    bands: int = 64
    window: int = 512
    hop: int = 250
    floor: float = 1e-5

    @cached_property
    def _mel(self) -> torch.nn.Module:
        from torchaudio.transforms import MelSpectrogram

        options = {"n_fft": self.window, "hop_length": self.hop, "n_mels": self.bands}
        return MelSpectrogram(self.rate, pad_mode="constant", **options, **SLANEY_MEL)

    def __call__(self, sounds: Tensor) -> Tensor:
        """Map (item, sample) to (item, 1, band, frame) as log10(1 + power / floor), so that silence is 0."""
        power = self._mel.to(sounds.device)(sounds)[..., : sounds.shape[-1] // self.hop]
        return torch.log10(1 + power / self.floor).unsqueeze(1)


Frontend = Pixels | Waveform


def make_probe_batches(frontend: Frontend) -> tuple[np.ndarray, np.ndarray]:
    """Return (two stimuli, three stimuli) for tracing. The first of the two equals the last of the three.

    That stimulus is batched with a low-amplitude one, then with two high-amplitude ones. Half of it is blank,
    since a floor that depends on the batch's peak affects only low values.
    """
    noise = frontend.noise(4).astype(np.float32)
    blank, gain = (64, 1) if isinstance(frontend, Pixels) else (0, 10)
    shared, weak, strong = blank + noise[0] / 4, blank + noise[1] / 50, gain * noise[2:]
    shared[len(shared) // 2 :] = blank
    return np.stack([shared, weak]), np.stack([*strong, shared])
