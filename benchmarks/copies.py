"""Measure the miss rate and the scaling of near-copy detection on a directory of images or recordings.

    python benchmarks/copies.py DIRECTORY

A sample of the files is transformed in several ways, and the copies are searched for among all the files.
Matches between the original files are listed for manual inspection.
"""

import argparse
import io
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from PIL import Image, ImageEnhance, ImageOps
from scipy.signal import correlate

from bioattn._core.errors import InputError
from bioattn.corpora import Modality
from bioattn.corpora.decoding.audio import read_audio
from bioattn.corpora.decoding.images import read_image
from bioattn.corpora.discovery.file_index import choose_modality, get_file_modality
from bioattn.corpora.splitting import audio_duplicates, image_duplicates
from bioattn.corpora.splitting.groups import DUPLICATE_FINDERS

Sound = tuple[np.ndarray, int]


def reencode_image(image: Image.Image, container: str, **options: Any) -> Image.Image:
    image.save(file := io.BytesIO(), container, **options)
    return Image.open(file).convert("RGB")


def reencode_audio(waveform: np.ndarray, rate: int, container: str, subtype: str, **options: Any) -> Sound:
    soundfile.write(file := io.BytesIO(), waveform, rate, subtype, format=container, **options)
    file.seek(0)
    return soundfile.read(file, dtype="float32")


IMAGE_TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG, quality 75": lambda image: reencode_image(image, "JPEG", quality=75),
    "JPEG, quality 30": lambda image: reencode_image(image, "JPEG", quality=30),
    "WebP": lambda image: reencode_image(image, "WEBP"),
    "GIF": lambda image: reencode_image(image, "GIF"),
    "half size, JPEG": lambda image: reencode_image(image.reduce(2), "JPEG"),
    "squashed to 96 × 64": lambda image: image.resize((96, 64)),
    "15% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.15),
    "mirrored": ImageOps.mirror,
    "mirrored, JPEG": lambda image: reencode_image(ImageOps.mirror(image), "JPEG"),
    "mirrored, half size, JPEG": lambda image: reencode_image(ImageOps.mirror(image).reduce(2), "JPEG"),
    "flipped vertically": ImageOps.flip,
    "flipped vertically, JPEG": lambda image: reencode_image(ImageOps.flip(image), "JPEG"),
    "grey": lambda image: image.convert("L").convert("RGB"),
}
AUDIO_TRANSFORMS: dict[str, Callable[[np.ndarray, int], Sound]] = {
    "MP3": lambda waveform, rate: reencode_audio(waveform, rate, "MP3", "MPEG_LAYER_III"),
    "MP3, nearly the lowest rate": lambda waveform, rate: reencode_audio(
        waveform, rate, "MP3", "MPEG_LAYER_III", compression_level=0.9
    ),
    "Vorbis": lambda waveform, rate: reencode_audio(waveform, rate, "OGG", "VORBIS"),
    "Opus": lambda waveform, rate: reencode_audio(
        soxr.resample(waveform, rate, 16_000), 16_000, "OGG", "OPUS"
    ),
    "resampled to 11,025 Hz": lambda waveform, rate: (soxr.resample(waveform, rate, 11_025), 11_025),
    "20 dB quieter, 16 bits": lambda waveform, rate: reencode_audio(waveform / 10, rate, "WAV", "PCM_16"),
    "padded by 137 ms": lambda waveform, rate: (np.pad(waveform, (int(0.137 * rate), 0)), rate),
    "a tenth off each end": lambda waveform, rate: (
        waveform[len(waveform) // 10 : -len(waveform) // 10],
        rate,
    ),
}


def make_overlapping_cuts(waveform: np.ndarray, rate: int) -> list[Sound]:
    """Return two cuts that share half of their length."""
    third = len(waveform) // 3
    return [(waveform[: 2 * third], rate), (waveform[third:], rate)]


def correlate_waveforms(first: Sound, second: Sound) -> float:
    """Return the peak cross-correlation of two waveforms, as a check that is independent of fingerprints."""
    first_signal, second_signal = (
        np.diff(soxr.resample(waveform, rate, 8000)) for waveform, rate in (first, second)
    )
    return float(
        np.abs(correlate(first_signal, second_signal)).max()
        / np.linalg.norm(first_signal)
        / np.linalg.norm(second_signal)
    )


def read_item(path: Path, modality: Modality) -> Any:
    return read_audio(str(path)) if modality == "audio" else read_image(str(path))


def compute_fingerprint(item: Image.Image | Sound) -> bytes:
    if isinstance(item, Image.Image):
        return image_duplicates.compute_fingerprint(item)
    return audio_duplicates.compute_fingerprint(*item)


def compute_pair_fingerprints(item: Image.Image | Sound) -> dict[str, list[bytes]]:
    """Return, for each transform, the fingerprints of `item` and of its copy, or of two cuts."""
    pairs: dict[str, Sequence[Image.Image | Sound]]
    if isinstance(item, Image.Image):
        pairs = {name: [item, transform(item)] for name, transform in IMAGE_TRANSFORMS.items()}
    else:
        pairs = {name: [item, transform(*item)] for name, transform in AUDIO_TRANSFORMS.items()}
        if len(item[0]) > 3 * item[1]:  # longer than 3 s
            pairs["cuts that overlap by half"] = make_overlapping_cuts(*item)
    return {name: list(map(compute_fingerprint, pair)) for name, pair in pairs.items()}


def compute_file_fingerprints(paths: Sequence[Path], modality: Modality) -> dict[Path, bytes]:
    """Return the fingerprint of each readable file, and print the mean time and size."""
    fingerprints, seconds = {}, 0.0
    for path in paths:
        try:
            item = read_item(path, modality)
        except InputError:
            continue
        start = time.process_time()
        fingerprints[path] = compute_fingerprint(item)
        seconds += time.process_time() - start
    size, milliseconds = np.mean(list(map(len, fingerprints.values()))), 1000 * seconds / len(fingerprints)
    print(f"{len(fingerprints)} files; a fingerprint takes {milliseconds:.2f} ms and {size:.0f} bytes")
    return fingerprints


def time_larger_searches(fingerprints: list[bytes], modality: Modality) -> None:
    """Time searches of 1, 4 and 16 times as many fingerprints, made by permuting the cells of real ones."""
    prefix, dtype, field = b"", image_duplicates.FINGERPRINT_DTYPE, "grey"
    if modality == "audio":
        prefix, dtype, field = audio_duplicates.TEXTURED, audio_duplicates.PATCH_DTYPE, "texture"
    fingerprints = [fingerprint for fingerprint in fingerprints if fingerprint.startswith(prefix)]
    rng, enlarged = np.random.default_rng(0), list(fingerprints)
    for factor in (1, 4, 16):
        while len(enlarged) < factor * len(fingerprints):
            order = rng.permutation(dtype[field].shape[0])
            for fingerprint in fingerprints:
                synthetic = np.frombuffer(fingerprint.removeprefix(prefix), dtype).copy()
                synthetic[field] = synthetic[field][:, order]
                enlarged.append(prefix + synthetic.tobytes())
        start = time.process_time()
        DUPLICATE_FINDERS[modality](enlarged)
        print(f"Search of {len(enlarged)}: {time.process_time() - start:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sample", type=int, default=100, help="the number of files to copy (default: 100)")
    args = parser.parse_args()

    modalities = {path: get_file_modality(path.name) for path in sorted(args.directory.rglob("*"))}
    modality = choose_modality(modalities.values(), None, args.directory)
    find_duplicates = DUPLICATE_FINDERS[modality]
    by_path = compute_file_fingerprints(
        [path for path in modalities if modalities[path] == modality], modality
    )
    paths, fingerprints = list(by_path), list(by_path.values())

    original_pairs = [(paths[first], paths[second]) for first, second in find_duplicates(fingerprints)]
    print(f"Matching pairs among the originals: {len(original_pairs)}")
    for pair in original_pairs:
        fields = [str(path.relative_to(args.directory)) for path in pair]
        if modality == "audio":
            fields.append(f"waveforms correlate {correlate_waveforms(*map(read_audio, map(str, pair))):.2f}")
        print("", *fields, sep="  ")

    sampled_rows = set(np.random.default_rng(1).permutation(len(paths))[: args.sample].tolist())
    unsampled = [fingerprint for row, fingerprint in enumerate(fingerprints) if row not in sampled_rows]
    copies = [compute_pair_fingerprints(read_item(paths[row], modality)) for row in sorted(sampled_rows)]
    for name in dict.fromkeys(itertools.chain(*copies)):
        pairs = [by_transform[name] for by_transform in copies if name in by_transform]
        matches = set(find_duplicates([*itertools.chain(*pairs), *unsampled]))
        miss_count = sum((2 * index, 2 * index + 1) not in matches for index in range(len(pairs)))
        print(f"Missed, {name}: {miss_count} of {len(pairs)}")
    time_larger_searches(fingerprints, modality)


if __name__ == "__main__":
    main()
