"""Decode audio files to mono waveforms, and resample them."""

from typing import BinaryIO

import numpy as np

from bioattn._core.errors import InputError
from bioattn.corpora.corpus import SoundFormat
from bioattn.corpora.decoding.conversions import Conversion
from bioattn.corpora.decoding.truncation import is_truncated, is_truncated_asf

MIN_SECONDS = 0.01
MAX_SECONDS = 300
SILENCE_THRESHOLD = 1e-4
"""Peak to peak, as a fraction of full scale: three steps of 16-bit audio, so that dither is silence."""

MAX_INVERTED_CORRELATION = -0.5  # Two channels whose correlation is below this are in opposite phase.
CANCELLED_ENERGY_RATIO = 0.02
"""A time block or frequency band is cancelled if the channels' sum has less than this of their energy."""
MAX_CANCELLED_FRACTION = 0.1  # Of the clip's energy. Spaced microphones cancel about 6%, at some frequencies.
BLOCK_SECONDS, BAND_HERTZ = 0.02, 20

_FFMPEG_SUFFIXES = (".m4a", ".aac", ".wma")  # libsndfile cannot read these. VoxCeleb2 is published as M4A.
SUFFIXES = (
    *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc"),
    *(".au", ".caf", ".w64", ".sph", *_FFMPEG_SUFFIXES),
)
_M4A_TOLERANCE_SECONDS = 0.3  # The declared duration may include the encoder's delay and padding.
_TOO_LONG_MESSAGE = f"longer than the limit of {MAX_SECONDS} s"
_TRUNCATED_MESSAGE = "truncated: it has fewer samples than its header declares"


def read_audio(source: str | BinaryIO) -> tuple[np.ndarray, int]:
    """Decode the audio file `source`, and return its mono waveform and its sample rate in Hz."""
    return decode_audio(source)[:2]


def decode_audio(source: str | BinaryIO) -> tuple[np.ndarray, int, Conversion]:
    """Return (mono waveform, sample rate, lossy conversions) of `source`. An InputError omits the path."""
    if isinstance(source, str) and source.lower().endswith(_FFMPEG_SUFFIXES):
        waveform, rate = _read_with_ffmpeg(source)
    else:
        waveform, rate = _read_with_libsndfile(source)
    if len(waveform) < MIN_SECONDS * rate:
        raise InputError(f"empty or shorter than {MIN_SECONDS} s")
    if not np.isfinite(waveform).all():
        raise InputError("has samples that are not finite")
    mono = _mix_to_mono(waveform, rate)
    if np.ptp(mono) < SILENCE_THRESHOLD:
        raise InputError("silent")
    channels_differ = (waveform[:, 1:] != waveform[:, :1]).any()
    return mono, rate, Conversion.MONO if channels_differ else Conversion.NONE


def _read_with_libsndfile(source: str | BinaryIO) -> tuple[np.ndarray, int]:
    """Return the (sample, channel) waveform and the sample rate."""
    import soundfile

    try:
        with soundfile.SoundFile(source) as file:
            if file.frames > MAX_SECONDS * file.samplerate:
                raise InputError(_TOO_LONG_MESSAGE)
            waveform = file.read(file.frames, dtype="float32", always_2d=True)
            if is_truncated(file, len(waveform)):
                raise InputError(_TRUNCATED_MESSAGE)
            return waveform, file.samplerate
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot be decoded: {error.error_string.rstrip('.')}") from error


def _read_with_ffmpeg(path: str) -> tuple[np.ndarray, int]:
    """Return the (sample, channel) waveform and the sample rate of an M4A, AAC or WMA file."""
    import av

    float_converter = av.AudioResampler(format="fltp")
    blocks, sample_count, rate = [], 0, 0
    try:
        # FFmpeg detects the format by content, and would follow a playlist to other files or to the network.
        with av.open(path, container_options={"format_whitelist": "mov,aac,asf"}) as file:
            if not file.streams.audio:
                raise InputError("cannot be decoded: it has no audio")
            if file.format.name == "asf" and is_truncated_asf(path):
                raise InputError(_TRUNCATED_MESSAGE)
            for frame in file.decode(audio=0):
                blocks += [converted.to_ndarray().T for converted in float_converter.resample(frame)]
                sample_count, rate = sample_count + frame.samples, frame.sample_rate
                if sample_count > MAX_SECONDS * rate:
                    raise InputError(_TOO_LONG_MESSAGE)
            # An M4A file states its duration. FFmpeg only estimates that of a raw AAC stream.
            declared_seconds = (file.duration or 0) / av.time_base if "m4a" in file.format.name else 0
            if len(file.streams) == 1 and sample_count < (declared_seconds - _M4A_TOLERANCE_SECONDS) * rate:
                raise InputError(_TRUNCATED_MESSAGE)
    except av.FFmpegError as error:
        raise InputError(f"cannot be decoded: {error.strerror}") from error
    if not blocks:
        raise InputError("cannot be decoded: it has no audio")
    return np.concatenate(blocks), rate


def resample_audio(waveform: np.ndarray, rate: int, sound_format: SoundFormat) -> np.ndarray:
    """Resample a waveform from `rate` to `sound_format.rate`."""
    import soxr

    return waveform if rate == sound_format.rate else soxr.resample(waveform, rate, sound_format.rate)


def _mix_to_mono(channels: np.ndarray, rate: int) -> np.ndarray:
    """Return the polarity-aligned mean of (sample, channel) audio, or its loudest channel if that cancels."""
    if channels.shape[1] == 1:
        return channels[:, 0]
    centred = channels - channels.mean(axis=0, dtype=np.float64)
    signs = _estimate_polarities(centred)
    aligned = centred * signs
    in_blocks = _measure_cancellation(aligned, round(BLOCK_SECONDS * rate))
    in_bands = _measure_cancellation(np.fft.rfft(aligned, axis=0), round(BAND_HERTZ * len(channels) / rate))
    if max(in_blocks, in_bands) > MAX_CANCELLED_FRACTION:
        return channels[:, centred.std(axis=0).argmax()].copy()
    return (channels * signs).mean(axis=1).astype(np.float32)


def _estimate_polarities(centred: np.ndarray) -> np.ndarray:
    """Return the ±1 that aligns each channel of zero-mean (sample, channel) audio with earlier ones."""
    products = centred.T @ centred
    norms = np.sqrt(products.diagonal()).clip(min=1e-12)
    correlations = products / np.outer(norms, norms)
    signs = np.ones(len(norms))
    for channel in range(1, len(signs)):
        with_earlier = correlations[channel, :channel] * signs[:channel]
        if with_earlier[np.abs(with_earlier).argmax()] < MAX_INVERTED_CORRELATION:
            signs[channel] = -1
    return signs


def _measure_cancellation(values: np.ndarray, block_size: int) -> float:
    """Return the energy fraction of (sample or bin, channel) `values` in blocks whose channels cancel out."""
    starts = np.arange(0, len(values), max(block_size, 1))
    energy = np.add.reduceat((np.abs(values) ** 2).sum(axis=1), starts)
    mixed = np.add.reduceat(np.abs(values.sum(axis=1)) ** 2, starts)
    return energy[mixed < CANCELLED_ENERGY_RATIO * energy].sum() / energy.sum() if energy.any() else 0.0
