"""Find near copies of images: re-encoded, resized, mirrored, brightened or converted to greyscale."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from bioattn.corpora.splitting.nearest_neighbors import find_candidate_pairs

GREY_SIZE = 24
CHROMA_SIZE = 4
GRAIN_SIZE = 16
FINGERPRINT_DTYPE = np.dtype(
    [
        ("grey", np.uint8, (GREY_SIZE, GREY_SIZE)),
        ("colour", np.int8, (CHROMA_SIZE**2, 2)),
        ("grain", np.int8, GRAIN_SIZE**2),
        ("size", "<u4", 2),
    ]
)
_BLUR = np.exp(-0.5 * np.subtract.outer(np.arange(GREY_SIZE), np.arange(GREY_SIZE)) ** 2).astype(np.float32)
_BLUR /= _BLUR.sum(axis=1, keepdims=True)

DETAIL_SATURATION = 1.0
"""In grey levels. Detail saturates at this scale, so that a few shared edges cannot cause a match."""
MIN_DETAILED_PIXELS = 40
MAX_AUTOCORRELATION = 0.95
"""An image above this at some shift is periodic, like a grating, and resembles images that are not copies."""
MIN_CORRELATION = 0.94
MAX_GREY_DIFFERENCE, MAX_MEAN_GREY_DIFFERENCE = 40, 10
"""Limits on the pixels of two thumbnails, after brightness and contrast are matched."""
MAX_GREY_CHROMA = 3
"""An image whose chroma never exceeds this is greyscale, and its colours are not compared."""
MAX_CHROMA_DIFFERENCE = 4  # A limit on the mean difference.
MIN_VISIBLE_GRAIN = 2  # An image is noisy if half of its adjacent pixels differ by this many grey levels.
MIN_GRAIN_CORRELATION = 0.25
MAX_GRAIN_RATIO = 1.25
"""Two noise samples have similar amplitudes, whereas compressing or blurring an image weakens its grain."""
MIN_FLAT_FRACTION = 0.75  # An image is a drawing if this fraction of its pixels equal their neighbour.
REENCODING_TOLERANCE = 3
"""Re-encoding a drawing of any size may change its thumbnail by this many grey levels."""
FLIP_AXES = ((-1,), (-2,), (-2, -1))  # Horizontal, vertical and both.
MAX_INVARIANT_ANGLE = 0.25
"""As a fraction of π. Flip-invariant vectors are short, so unrelated ones are closer by chance."""
MIN_COHERENCE, MIN_OBLIQUENESS = 0.66, 0.22
"""An oblique pattern has one dominant orientation, more than about 8° from horizontal and from vertical."""
MAX_TEXTURE_STEP, MIN_TEXTURE_FRACTION = 24, 0.04
"""A photograph has nonzero steps of at most this many grey levels at this fraction of its pixels or more."""
MIN_BACKGROUND_FRACTION = 0.25
"""A plain shape lies on a background of one grey level, which fills this fraction of the thumbnail."""


def compute_fingerprint(image: Image.Image) -> bytes:
    """Return a grey thumbnail, a coarser chroma map, a sample of the grain and the size, as bytes."""
    thumbnail = image.resize((GREY_SIZE, GREY_SIZE), Image.Resampling.BICUBIC, reducing_gap=4)
    ycbcr = np.asarray(thumbnail.convert("YCbCr").reduce(GREY_SIZE // CHROMA_SIZE), np.int16)
    colour = (ycbcr[..., 1:] - 128).astype(np.int8)
    fields = (thumbnail.convert("L"), colour.reshape(-1, 2), _sample_grain(image), image.size)
    return np.array(fields, FINGERPRINT_DTYPE).tobytes()


def get_aspect_ratio(image_fingerprint: bytes) -> float:
    """Return the upright image's width divided by its height, from the bytes of `compute_fingerprint`."""
    width, height = np.frombuffer(image_fingerprint, FINGERPRINT_DTYPE)["size"][0].tolist()
    return width / height


def _sample_grain(image: Image.Image) -> np.ndarray:
    """Return the grey-level difference between horizontally adjacent pixels, on a regular grid of points."""
    width, height = image.size
    if width == 1:
        return np.zeros(GRAIN_SIZE**2)
    left, right = (
        image.resize((GRAIN_SIZE, GRAIN_SIZE), Image.Resampling.NEAREST, (x, 0, x + width - 1, height))
        for x in (0, 1)
    )
    step = np.asarray(right.convert("L"), int) - np.asarray(left.convert("L"), int)
    return step.clip(-127, 127).ravel()


def find_duplicates(fingerprints: Sequence[bytes]) -> list[tuple[int, int]]:
    """Return the sorted index pairs of fingerprints that show the same image, mirrored or not."""
    images = np.frombuffer(b"".join(fingerprints), FINGERPRINT_DTYPE)
    batches = [_compute_detail(batch) for batch in np.array_split(images["grey"], 1 + len(images) // 1000)]
    distinctive = np.flatnonzero(np.concatenate([_is_distinctive(batch) for batch in batches]))
    images, details = images[distinctive], np.concatenate(batches)[distinctive]
    candidates = find_candidate_pairs(details.reshape(len(details), (GREY_SIZE - 2) ** 2))
    pairs = {
        (first, second)
        for first, second in candidates.tolist()
        if _correlate_arrays(details[first], details[second]) >= MIN_CORRELATION
        and _match_thumbnails(images[first], images[second])
        and not _are_distinct_stimuli(images[first], images[second])
    }
    pairs.update(_find_mirrored_pairs(images, details))
    return sorted((int(distinctive[first]), int(distinctive[second])) for first, second in pairs)


def _find_mirrored_pairs(images: np.ndarray, details: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of `images` (fingerprints) that match once flipped; `details` are their edges."""
    # The sum of a detail map's four flips is the same for every flip of an image, so one search finds all.
    half = details.shape[1] // 2
    invariants = sum(np.flip(details, axes)[:, :half, :half].astype(np.int16) for axes in [(), *FLIP_AXES])
    candidates = find_candidate_pairs(np.reshape(invariants, (len(details), half**2)), MAX_INVARIANT_ANGLE)
    norms = np.sqrt(np.einsum("pij,pij->p", details, details, dtype=np.float32))
    for batch in np.array_split(candidates, 1 + len(candidates) // 1000):
        firsts, seconds = details[batch.T].astype(np.float32)
        for axes in FLIP_AXES:
            correlations = np.einsum("pij,pij->p", firsts, np.flip(seconds, axes)) / norms[batch].prod(1)
            for first, second in batch[correlations >= MIN_CORRELATION].tolist():
                is_simple = any(_is_simple_stimulus(images[i], details[i]) for i in (first, second))
                if not is_simple and _is_mirror_image(images[first], images[second], axes):
                    yield first, second


def _is_simple_stimulus(image: np.void, detail: np.ndarray) -> bool:
    """Return whether fingerprint `image`, with edge map `detail`, is an oblique pattern or a plain shape."""
    # The mirror image of such a stimulus is a different stimulus, not a copy.
    vertical, horizontal = np.gradient(detail.astype(np.float32))
    # The structure tensor's anisotropy, as coherence × exp(2i × orientation).
    anisotropy = np.sum((horizontal + 1j * vertical) ** 2) / np.sum(horizontal**2 + vertical**2)
    if abs(anisotropy) > MIN_COHERENCE and abs(anisotropy.imag) > MIN_OBLIQUENESS:
        return True
    texture_fraction = np.mean((image["grain"] != 0) & (np.abs(image["grain"]) <= MAX_TEXTURE_STEP))
    background_fraction = np.bincount(image["grey"].ravel()).max() / GREY_SIZE**2
    return bool(texture_fraction < MIN_TEXTURE_FRACTION and background_fraction > MIN_BACKGROUND_FRACTION)


def _is_mirror_image(first: np.void, second: np.void, axes: tuple[int, ...]) -> bool:
    """Return whether the image fingerprint `first` matches `second` flipped along `axes`."""
    colour = np.flip(second["colour"].T.reshape(2, CHROMA_SIZE, CHROMA_SIZE), axes).reshape(2, -1).T
    grain = np.flip(second["grain"].reshape(GRAIN_SIZE, GRAIN_SIZE), axes).ravel() * (-1 if -1 in axes else 1)
    flipped = np.array([(np.flip(second["grey"], axes), colour, grain, second["size"])], FINGERPRINT_DTYPE)[0]
    # At some sizes the grain is sampled asymmetrically, so it differs even after a lossless flip.
    flipped_matches, unflipped_matches = (np.mean(first["grey"] == x["grey"]) for x in (flipped, second))
    is_lossless = bool(flipped_matches > 0.9 and unflipped_matches < 0.5)
    return _match_thumbnails(first, flipped) and (is_lossless or not _are_distinct_stimuli(first, flipped))


def _compute_detail(thumbnails: np.ndarray) -> np.ndarray:
    """Return the saturated Laplacian of blurred (image, row, column) thumbnails, from −127 to 127."""
    # Blur first, because JPEG does not preserve the finest detail of a small image.
    grey = _BLUR @ thumbnails.astype(np.float32) @ _BLUR.T
    neighbor_mean = (grey[:, :-2, 1:-1] + grey[:, 2:, 1:-1] + grey[:, 1:-1, :-2] + grey[:, 1:-1, 2:]) / 4
    return np.rint(127 * np.tanh((grey[:, 1:-1, 1:-1] - neighbor_mean) / DETAIL_SATURATION)).astype(np.int8)


def _is_distinctive(details: np.ndarray) -> np.ndarray:
    """Return whether each (image, row, column) edge map in `details` has enough edges and is not periodic."""
    values, size = details.astype(np.float32), (2 * GREY_SIZE, 2 * GREY_SIZE)

    def compute_autocorrelation(maps: np.ndarray) -> np.ndarray:
        """Return the zero-padded 2-D autocorrelation of `maps` over their last two axes."""
        return np.fft.irfft2(np.abs(np.fft.rfft2(maps, size)) ** 2, size)

    shift = np.abs(np.fft.fftfreq(2 * GREY_SIZE, 1 / (2 * GREY_SIZE)))
    distance = np.maximum(shift[:, None], shift)
    is_tested = (distance >= 3) & (distance <= GREY_SIZE // 3)
    overlap = compute_autocorrelation(np.ones(values.shape[1:]))[is_tested]
    means = compute_autocorrelation(values)[:, is_tested] / overlap
    is_periodic = means.max(axis=1) > MAX_AUTOCORRELATION * np.square(values).mean(axis=(1, 2))
    return ~is_periodic & ((np.abs(values) > 40).sum(axis=(1, 2)) >= MIN_DETAILED_PIXELS)


def _correlate_arrays(first: np.ndarray, second: np.ndarray) -> float:
    """Return the cosine similarity of two arrays."""
    first, second = first.astype(np.float32).ravel(), second.astype(np.float32).ravel()
    return float(first @ second / np.sqrt((first @ first) * (second @ second)))


def _match_thumbnails(first: np.void, second: np.void) -> bool:
    """Return whether two image fingerprints agree in colour and at every pixel; a local edit is no match."""
    if _compute_chroma_difference(first, second).mean() > MAX_CHROMA_DIFFERENCE:
        return False
    difference = _compute_grey_difference(first, second)
    return bool(difference.max() <= MAX_GREY_DIFFERENCE and difference.mean() <= MAX_MEAN_GREY_DIFFERENCE)


def _are_distinct_stimuli(first: np.void, second: np.void) -> bool:
    """Return whether two matching same-size fingerprints differ by noise sample, pixel shift or colour."""
    if (first["size"] != second["size"]).any():
        return False
    grains = first["grain"], second["grain"]
    if all(np.median(np.abs(grain)) >= MIN_VISIBLE_GRAIN for grain in grains):
        weaker, stronger = sorted(np.abs(grain).mean() for grain in grains)
        is_uncorrelated = _correlate_arrays(*map(np.sign, grains)) < MIN_GRAIN_CORRELATION
        return bool(is_uncorrelated and stronger < MAX_GRAIN_RATIO * weaker)
    if all(np.mean(grain == 0) >= MIN_FLAT_FRACTION for grain in grains):
        one_pixel_shift = np.ptp(first["grey"]) * (GREY_SIZE / first["size"].max())
        max_chroma = np.abs(first["colour"], dtype=float).max()
        return bool(
            _compute_grey_difference(first, second).max() > max(one_pixel_shift / 2, REENCODING_TOLERANCE)
            or _compute_chroma_difference(first, second).max() > max(max_chroma / 2, MAX_CHROMA_DIFFERENCE)
        )
    return False


def _compute_grey_difference(first: np.void, second: np.void) -> np.ndarray:
    """Return the absolute difference of two fingerprints' thumbnails at matched brightness and contrast."""
    first_grey, second_grey = (image["grey"] - image["grey"].mean() for image in (first, second))
    contrast = np.sqrt(second_grey.std() / first_grey.std())
    return np.abs(first_grey * contrast - second_grey / contrast)


def _compute_chroma_difference(first: np.void, second: np.void) -> np.ndarray:
    """Return the absolute (cell, Cb or Cr) difference of two fingerprints; zeros if either is greyscale."""
    colour, other = first["colour"].astype(float), second["colour"].astype(float)
    if min(np.abs(colour).max(), np.abs(other).max()) <= MAX_GREY_CHROMA:
        return np.zeros_like(colour)
    # Brightening may scale the chroma too, or leave it unchanged.
    gains = (1, second["grey"].mean() / first["grey"].mean())
    return min((np.abs(colour * gain - other) for gain in gains), key=np.mean)
