"""Find near copies of recordings: re-encoded, resampled, attenuated, padded or trimmed.

A fingerprint is a set of spectrogram patches. They are centred on loudness peaks, which fall on the same
events in a copy wherever it starts.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bioattn.corpora.splitting import nearest_neighbors, stationary_duplicates

RATE = 8000
FRAME_LENGTH, HOP_LENGTH, FRAME_COUNT = 384, 160, 11
"""The lengths are in samples. A patch of this many frames spans a quarter of a second."""
BAND_COUNT = 32
_BAND_EDGE_HERTZ = np.rint(np.geomspace(100 + 500, 3300 + 500, BAND_COUNT + 1) - 500).astype(int)
_BAND_EDGES = _BAND_EDGE_HERTZ * FRAME_LENGTH // RATE
_FRAME_TAPER = np.hanning(FRAME_LENGTH).astype(np.float32)
SAMPLES_PER_MS = 8
DYNAMIC_RANGE_DB = 40
"""Levels this far below a patch's maximum are masked: codecs and quantization do not preserve them."""
STEPS_PER_DB = 8
MASKED = -128  # The value of a texture cell that is too faint, or outside the clip.
CELL_COUNT = (FRAME_COUNT - 1) * (BAND_COUNT - 1)
PHASE_WINDOW, PARTIAL_COUNT = 2048, 128
"""A patch stores the phases of the strongest frequencies in a window of this many samples."""
_PHASE_TAPER = np.sqrt(np.hanning(PHASE_WINDOW)).astype(np.float32)
PATCH_DTYPE = np.dtype(
    [
        ("time", "<i4"),
        ("texture", "i1", CELL_COUNT),
        ("partials", "<u2", PARTIAL_COUNT),
        ("phases", "i1", PARTIAL_COUNT),
    ]
)

MIN_CELLS = 40
MIN_TEXTURE_DB = 0.5
"""Half of a patch's valid cells must reach this. Steady tones do not, and would all match at equal pitch."""
MATCH_THRESHOLDS = np.array([(0.4, 0.965), (0.7, 0.95), (0.985, 0.8)])
"""(texture correlation, phase coherence): two patches match if they reach both values of any row. A codec
lowers the first, and trimming the second. Separate utterances of a word can score high on either alone."""
UNSHARED_WEIGHT = 0.1
"""The weight of a partial that only one patch has. It is low because codecs reorder similar amplitudes."""
TOLERANCE_MS = 8  # How far a loudness peak may shift in a copy.
TEXTURED, STATIONARY = b"T", b"S"  # The first byte of a fingerprint, which identifies its format.


def compute_fingerprint(waveform: np.ndarray, rate: int) -> bytes:
    """Encode a mono `waveform` at `rate` Hz as spectrogram patches, or a spectral sketch if it is steady."""
    import soxr

    resampled = waveform if rate == RATE else soxr.resample(waveform, rate, RATE)
    peak_times = _find_loudness_peaks(resampled)
    textures = _compute_textures(resampled, peak_times)
    is_valid = textures != MASKED
    valid_counts = is_valid.sum(axis=1)
    textured_counts = (is_valid & (np.abs(textures) >= MIN_TEXTURE_DB * STEPS_PER_DB)).sum(axis=1)
    patches = np.empty(len(peak_times), PATCH_DTYPE)
    patches["time"], patches["texture"] = peak_times, textures
    patches["partials"], patches["phases"] = _compute_phases(resampled, peak_times)
    patches = patches[(valid_counts >= MIN_CELLS) & (2 * textured_counts >= valid_counts)]
    if len(patches):
        return TEXTURED + patches.tobytes()
    # Resampling removes high tones, and would make different ones match.
    is_in_band = resampled.var() >= (1 - stationary_duplicates.MAX_DISTANCE**2) * waveform.var()
    fingerprint = stationary_duplicates.compute_fingerprint(resampled if is_in_band else waveform)
    return STATIONARY + fingerprint if fingerprint else b""


def _find_loudness_peaks(waveform: np.ndarray) -> np.ndarray:
    """Return the times, in ms, of the local loudness maxima. A longer clip uses a wider neighbourhood."""
    duration_ms = len(waveform) // SAMPLES_PER_MS
    # Band-pass: the difference removes rumble, and the smoothing kernel removes hiss.
    differences = np.diff(waveform, prepend=waveform[:1])
    filtered = np.convolve(differences, np.array([1, 3, 4, 3, 1], np.float32), "same")
    power = np.square(filtered[: duration_ms * SAMPLES_PER_MS], dtype=float).reshape(-1, SAMPLES_PER_MS)
    loudness = np.convolve(power.sum(axis=1), np.hanning(33))[16:-16]
    peaks = 1 + np.flatnonzero((loudness[1:-1] > loudness[:-2]) & (loudness[1:-1] >= loudness[2:]))
    peaks = peaks[loudness[peaks] >= loudness.max() * 10 ** (-25 / 10)]
    radius = int(np.clip(duration_ms // 24, 20, 250))
    return peaks[loudness[peaks] >= _extract_windows(loudness, peaks - radius, 2 * radius + 1).max(axis=1)]


def _extract_windows(values: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Return the (*starts.shape, length) windows of `values` that begin at `starts`, zero-padded."""
    padded = np.concatenate([[0], values, [0]], dtype=values.dtype)
    return padded.take(starts[..., None] + np.arange(1, length + 1), mode="clip")


def _compute_textures(waveform: np.ndarray, peak_times: np.ndarray) -> np.ndarray:
    """Return int8 (peak, cell): frame-to-frame change in adjacent bands' level ratio at `peak_times` (ms)."""
    # Nearly invariant to gain, microphone and the spectral envelope of a word (Haitsma and Kalker, 2002).
    offsets = HOP_LENGTH * (np.arange(FRAME_COUNT) - FRAME_COUNT // 2) - FRAME_LENGTH // 2
    starts = SAMPLES_PER_MS * peak_times[:, None] + offsets
    frames = _extract_windows(waveform, starts, FRAME_LENGTH)
    spectra = np.square(np.abs(np.fft.rfft(frames * _FRAME_TAPER)[..., : _BAND_EDGES[-1]]), dtype=float)
    levels = 10 * np.log10(np.add.reduceat(spectra, _BAND_EDGES[:-1], axis=2) + 1e-30)
    is_faint = levels < levels.max(axis=(1, 2), keepdims=True) - DYNAMIC_RANGE_DB
    is_outside = (starts < -FRAME_LENGTH // 8) | (starts + FRAME_LENGTH > len(waveform) + FRAME_LENGTH // 8)
    levels[is_faint | is_outside[..., None]] = np.nan
    change = np.diff(np.diff(levels, axis=1), axis=2).reshape(len(peak_times), CELL_COUNT)
    return np.where(np.isnan(change), MASKED, np.rint(STEPS_PER_DB * change.clip(-4, 4))).astype(np.int8)


def _compute_phases(waveform: np.ndarray, peak_times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (peak, partial) strongest FFT bins at `peak_times` (ms), and phases in 1/256 cycles."""
    windows = _extract_windows(waveform, SAMPLES_PER_MS * peak_times - PHASE_WINDOW // 2, PHASE_WINDOW)
    bins = np.arange(*_BAND_EDGES[[0, -1]] * PHASE_WINDOW // FRAME_LENGTH)
    spectra = np.fft.rfft(windows * _PHASE_TAPER)[:, bins]
    strongest = np.argpartition(np.abs(spectra) * np.sqrt(bins), -PARTIAL_COUNT, axis=1)[:, -PARTIAL_COUNT:]
    turns = np.angle(np.take_along_axis(spectra, strongest, axis=1)) / (2 * np.pi)
    return bins[strongest], np.floor(256 * turns).clip(-128, 127)


def _compute_coherence(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the phase coherence of two (pair,) arrays of patches: 1 if equal up to a delay and a filter."""
    spectra = np.zeros((2, len(first), PHASE_WINDOW), np.complex64)
    for spectrum, patches in zip(spectra, (first, second), strict=True):
        np.put_along_axis(spectrum, patches["partials"], np.exp(2j * np.pi / 256 * patches["phases"]), axis=1)
    products = spectra[0] * spectra[1].conj()
    shared_count = np.count_nonzero(products, axis=1)
    # Delays are tried in steps of a quarter of a sample.
    peak_correlation = np.abs(np.fft.fft(products, 4 * PHASE_WINDOW)).max(axis=1)
    return peak_correlation / (shared_count + UNSHARED_WEIGHT * (PARTIAL_COUNT - shared_count))


def find_duplicates(fingerprints: Sequence[bytes]) -> list[tuple[int, int]]:
    """Return the index pairs of fingerprints that share a segment of one recording."""
    pairs = []
    for kind, find in ((TEXTURED, _find_textured_pairs), (STATIONARY, stationary_duplicates.find_duplicates)):
        if rows := [row for row, fingerprint in enumerate(fingerprints) if fingerprint.startswith(kind)]:
            matches = find([fingerprints[row].removeprefix(kind) for row in rows])
            pairs += [(rows[first], rows[second]) for first, second in matches]
    return pairs


def _find_textured_pairs(fingerprints: Sequence[bytes]) -> list[tuple[int, int]]:
    """Return the index pairs of `fingerprints` (packed patch arrays) that match where their clips overlap."""
    clips = [np.frombuffer(fingerprint, PATCH_DTYPE) for fingerprint in fingerprints]
    patches = np.frombuffer(b"".join(fingerprints), PATCH_DTYPE)
    clip_indices = np.repeat(np.arange(len(clips)), [len(clip) for clip in clips])
    textures = patches["texture"]
    pairs = nearest_neighbors.find_candidate_pairs(np.where(textures == MASKED, 0, textures))
    pairs = pairs[clip_indices[pairs[:, 0]] != clip_indices[pairs[:, 1]]]

    delays = defaultdict(set)
    for batch in np.array_split(pairs, 1 + len(pairs) // 500):
        for first, second in batch[_match_patches(patches[batch[:, 0]], patches[batch[:, 1]])].tolist():
            delay = patches["time"][second] - patches["time"][first]
            delays[int(clip_indices[first]), int(clip_indices[second])].add(int(delay))
    return [
        (first, second)
        for (first, second), candidates in delays.items()
        if any(_match_overlap(clips[first], clips[second], delay) for delay in candidates)
    ]


def _match_patches(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether each spectrogram patch of `first` matches that of `second`, by `MATCH_THRESHOLDS`."""
    correlation, coherence = _correlate_textures(first["texture"], second["texture"]), np.zeros(len(first))
    is_candidate = correlation >= MATCH_THRESHOLDS[:, 0].min()
    coherence[is_candidate] = _compute_coherence(first[is_candidate], second[is_candidate])
    return ((correlation >= MATCH_THRESHOLDS[:, :1]) & (coherence >= MATCH_THRESHOLDS[:, 1:])).any(axis=0)


def _correlate_textures(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cosine of each row pair of two (pair, cell) textures; 0 if too few cells are unmasked."""
    is_valid = (first != MASKED) & (second != MASKED)
    first, second = (first * is_valid).astype(np.float32), (second * is_valid).astype(np.float32)
    norms = np.sqrt(np.square(first).sum(axis=1) * np.square(second).sum(axis=1))
    return np.where(is_valid.sum(axis=1) >= MIN_CELLS, (first * second).sum(axis=1) / norms.clip(min=1), 0)


def _match_overlap(first: np.ndarray, second: np.ndarray, delay: int) -> bool:
    """Return whether, with patch array `first` delayed `delay` ms, half of the overlap matches `second`."""
    # The half is of the sparser clip's patches, in the interval in which both clips have patches.
    times, other_times = first["time"] + delay, second["time"]
    start, end = max(times[0], other_times[0]) - TOLERANCE_MS, min(times[-1], other_times[-1]) + TOLERANCE_MS
    min_count = min(((values >= start) & (values <= end)).sum() for values in (times, other_times))
    rows, other_rows = np.nonzero(np.abs(times[:, None] - other_times) <= TOLERANCE_MS)
    return bool(2 * _match_patches(first[rows], second[other_rows]).sum() >= min_count)
