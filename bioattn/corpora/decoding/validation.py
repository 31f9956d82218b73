"""Validate media files by decoding them once, cache the results, and detect later changes to the files."""

import hashlib
import os
import stat
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from bioattn._core import cache
from bioattn._core.cache_keys import build_cache_key, hash_values
from bioattn._core.errors import InputError
from bioattn.corpora.corpus import Decoder, ImageFormat, ItemFormat, Modality
from bioattn.corpora.decoding.audio import decode_audio, read_audio, resample_audio
from bioattn.corpora.decoding.images import decode_image, read_image, resize_and_crop
from bioattn.corpora.splitting import audio_duplicates, image_duplicates

TIMESTAMP_RESOLUTION_SECONDS = 2
"""A file that is newer than this could change again with no change to its timestamps."""
MAX_LISTED_PROBLEMS = 200


class FileInfo(NamedTuple):
    """The result of validating one file."""

    digest: str = ""  # The hash of the decoded content, so that a FLAC copy of a WAV file has the same one.
    seconds: float = 0.0
    fingerprint: bytes = b""
    conversions: int = 0  # A `Conversion` bit mask.
    problem: str = ""  # Why the file is unusable, or "" if it is valid.


def validate_files(paths: pd.Series, modality: Modality) -> pd.DataFrame:
    """Decode each of `paths` unless cached, and return a table of `FileInfo` fields with the same index."""
    # The cache has one entry per directory, so an interrupted run keeps the directories that it finished.
    paths_by_directory: dict[str, list[str]] = {}
    for path in paths.unique():
        paths_by_directory.setdefault(path.rpartition(os.sep)[0], []).append(path)

    infos: dict[str, FileInfo] = {}
    total = paths.nunique()
    with (
        warnings.catch_warnings(),
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
        tqdm(desc="Checking files", total=total, unit="file", delay=2, leave=False, disable=None) as bar,
    ):
        # Pillow warns of large images, which raise an InputError, and of corrupt metadata, which is ignored.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        for directory, directory_paths in paths_by_directory.items():
            cached = _load_cache_entry(directory)
            signatures = {path: _compute_signature(path) for path in directory_paths}
            infos |= {path: cached[key] for path, key in signatures.items() if key in cached}
            pending = [path for path in directory_paths if path not in infos]
            bar.update(len(directory_paths) - len(pending))
            for path, info in zip(pending, pool.map(_validate_file, pending, repeat(modality)), strict=True):
                infos[path] = info
                bar.update()
            # Problems are not cached, because a disk or a library can fail temporarily.
            valid = {key: infos[path] for path, key in signatures.items() if key and not infos[path].problem}
            if not valid.keys() <= cached.keys():
                _save_cache_entry(directory, valid)
    return pd.DataFrame([infos[path] for path in paths.tolist()], paths.index, FileInfo._fields)


def get_problems(files: pd.DataFrame) -> dict[str, str]:
    """Return {`id`: why it is unusable} for the rows of `files` in which validation recorded a `problem`."""
    return dict(files.loc[files["problem"] != "", ["id", "problem"]].to_numpy())


def make_unusable_files_error(source_name: str, problems: dict[str, str], remedy: str) -> InputError:
    """Return an error that lists `problems`, {file id: reason}, of `source_name`, and advises `remedy`."""
    lines = [f"  {file_id}: {problems[file_id]}" for file_id in sorted(problems)[:MAX_LISTED_PROBLEMS]]
    if len(problems) > len(lines):
        lines.append(f"  and {len(problems) - len(lines)} more")
    count = "1 file" if len(problems) == 1 else f"{len(problems)} files"
    return InputError("\n".join([f"{count} in {source_name} cannot be used; {remedy}:", *lines]))


def make_file_decoder(files: pd.DataFrame) -> Decoder:
    """Return a decoder that reads the `path` of a row of `files`, and checks it against its `digest`."""
    paths, digests = files["path"].tolist(), files["digest"].tolist()
    return Decoder.of(files, lambda row, item_format: _decode_verified(paths[row], digests[row], item_format))


def _decode_verified(path: str, expected_digest: str, item_format: ItemFormat) -> np.ndarray:
    """Decode `path` to `item_format`. Raise an InputError unless its content hash is `expected_digest`."""
    try:
        if isinstance(item_format, ImageFormat):
            image = read_image(path)
            if hash_values(np.asarray(image)) == expected_digest:
                return resize_and_crop(image, item_format)
        else:
            waveform, rate = read_audio(path)
            if _hash_waveform(waveform, rate) == expected_digest:
                return resample_audio(waveform, rate, item_format)
    except InputError as error:
        raise InputError(f"{path} has changed since it was checked: {error}") from error
    _get_cache_path(path.rpartition(os.sep)[0]).unlink(missing_ok=True)
    raise InputError(f"{path} has changed since it was checked; run again, or load the corpus again")


def _hash_waveform(waveform: np.ndarray, rate: int) -> str:
    return hash_values(waveform + 0.0, rate)  # Adding 0 turns −0 into 0.


def _validate_file(path: str, modality: Modality) -> FileInfo:
    """Decode the file at `path`, and return its hash and fingerprint, or the `problem` if it is unusable."""
    try:
        status = os.stat(path)  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            return FileInfo(problem="empty file")
        if modality == "vision":
            image, conversions = decode_image(path)
            fingerprint = image_duplicates.compute_fingerprint(image)
            return FileInfo(hash_values(np.asarray(image)), 0.0, fingerprint, int(conversions))
        waveform, rate, conversions = decode_audio(path)
        fingerprint = audio_duplicates.compute_fingerprint(waveform, rate)
        return FileInfo(_hash_waveform(waveform, rate), len(waveform) / rate, fingerprint, int(conversions))
    except OSError as error:
        return FileInfo(problem=error.strerror or str(error))
    except InputError as error:
        return FileInfo(problem=str(error))


def _compute_signature(path: str) -> bytes:
    """Return 16 bytes that change whenever the file does, or b"" if the file is unreadable or too new."""
    try:
        status = os.stat(path)  # noqa: PTH116
        # Windows has no inode change time, and programs that copy files restore the other timestamps.
        content_hash = hashlib.sha256(Path(path).read_bytes()).digest() if os.name == "nt" else b""
    except OSError:
        return b""
    if abs(time.time() - status.st_mtime) < TIMESTAMP_RESOLUTION_SECONDS:
        return b""
    metadata = (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return hashlib.sha256(ascii(metadata).encode() + content_hash).digest()[:16]


def _get_cache_path(directory: str) -> Path:
    """Return the path of the cache entry that stores validation results for the files in `directory`."""
    return cache.get_entry_path("checks", build_cache_key("corpus", directory=directory))


def _load_cache_entry(directory: str) -> dict[bytes, FileInfo]:
    """Return the cached validation results of the files in `directory`, keyed by `_compute_signature`."""
    if not (arrays := cache.load_arrays(_get_cache_path(directory))):
        return {}
    digests = [row.tobytes().hex() for row in arrays["digests"]]
    fingerprints = map(bytes, np.split(arrays["fingerprints"], arrays["fingerprint_ends"][:-1]))
    seconds, conversions = arrays["seconds"].tolist(), arrays["conversions"].tolist()
    results = map(FileInfo, digests, seconds, fingerprints, conversions, strict=True)
    return dict(zip(map(bytes, arrays["signatures"]), results, strict=True))


def _save_cache_entry(directory: str, results: dict[bytes, FileInfo]) -> None:
    """Cache the validation `results` of the files in `directory`, which are keyed by `_compute_signature`."""
    digests, seconds, fingerprints, conversions, _ = zip(*results.values(), strict=True)
    arrays = {
        "signatures": np.frombuffer(b"".join(results), np.uint8).reshape(len(results), -1),
        "digests": np.frombuffer(bytes.fromhex("".join(digests)), np.uint8).reshape(len(results), -1),
        "seconds": np.array(seconds),
        "conversions": np.array(conversions),
        "fingerprints": np.frombuffer(b"".join(fingerprints), np.uint8),
        "fingerprint_ends": np.cumsum(list(map(len, fingerprints))),
    }
    cache.save_arrays(_get_cache_path(directory), arrays)
