"""Find near copies of sounds that have no spectral texture: tones, chords, chirps and very short clips."""

from collections.abc import Sequence

import numpy as np

from bioattn.corpora.splitting.nearest_neighbors import find_candidate_pairs

SKETCH_SIZE = 128
FINGERPRINT_DTYPE = np.dtype([("sketch", "<c8", SKETCH_SIZE), ("length", "<i4"), ("noise_floor", "<f4")])

MAX_DISTANCE = 0.08  # The largest RMS difference between two waveforms that are normalized to unit RMS.
MAX_PHASE_DIFFERENCE = 0.003
"""In radians. Codecs preserve phase, and tones of one pitch with random phases are not copies."""
QUANTIZATION_NOISE = 2**-15
"""As a fraction of full scale. A lower noise floor is attributed to 16-bit quantization."""


def compute_fingerprint(waveform: np.ndarray) -> bytes:
    """Return a count sketch of the spectrum, which preserves distances, with the length and noise floor."""
    spectrum = np.fft.rfft(waveform - waveform.mean())
    spectrum = np.pad(spectrum, (0, -len(spectrum) % SKETCH_SIZE))
    # Each block of frequencies is spread over the whole sketch by its own permutation.
    rng = np.random.default_rng(0)
    blocks = (spectrum * rng.choice([-1, 1], len(spectrum))).reshape(-1, SKETCH_SIZE)
    sketch = rng.permuted(blocks, axis=1).sum(axis=0)
    if not sketch.any():
        return b""
    taper = np.hanning(len(waveform) + 2)[1:-1]
    noise_floor = np.median(np.abs(np.fft.rfft(waveform * taper))) / np.linalg.norm(taper)
    relative_noise = noise_floor / waveform.std() if noise_floor > QUANTIZATION_NOISE else 0
    fields = (sketch / np.linalg.norm(sketch), len(waveform), relative_noise)
    return np.array(fields, FINGERPRINT_DTYPE).tobytes()


def find_duplicates(fingerprints: Sequence[bytes]) -> list[tuple[int, int]]:
    """Return the index pairs of fingerprints whose whole waveforms agree, up to a gain."""
    # A partial match is insufficient, because many distinct stationary sounds are similar.
    sounds = np.frombuffer(b"".join(fingerprints), FINGERPRINT_DTYPE)
    # Both polarities are indexed, because a copy may be inverted.
    vectors = np.ascontiguousarray(sounds["sketch"]).view(np.float32)
    pairs = np.sort(find_candidate_pairs(np.concatenate([vectors, -vectors])) % len(sounds), axis=1)
    pairs = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)
    return [
        (first, second)
        for batch in np.array_split(pairs, 1 + len(pairs) // 5000)
        for first, second in batch[_match_sounds(sounds[batch[:, 0]], sounds[batch[:, 1]])].tolist()
    ]


def _match_sounds(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, for two (pair,) arrays of fingerprints, whether re-encoding explains their difference."""
    product = (first["sketch"] * second["sketch"].conj()).sum(axis=1)
    distance = np.linalg.norm(first["sketch"] - np.sign(product.real)[:, None] * second["sketch"], axis=1)
    # Separate recordings of one tone differ by about their independent noise floors.
    noise_floor = np.minimum(first["noise_floor"], second["noise_floor"])
    are_separate_takes = (distance > noise_floor) & (distance < 4 * noise_floor)
    are_in_phase = np.abs(product.imag) <= MAX_PHASE_DIFFERENCE
    is_close = (first["length"] == second["length"]) & (distance <= MAX_DISTANCE)
    return is_close & are_in_phase & ~are_separate_takes
