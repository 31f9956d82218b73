"""Download, verify and unpack public corpora into the cache."""

import hashlib
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from bioattn._core.cache import get_cache_directory
from bioattn._core.errors import InputError, format_option
from bioattn.corpora.corpus import Modality

_ARCHIVE_ERRORS = (shutil.ReadError, tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError)


class ExpectedRecordings(NamedTuple):
    """The WAV files of an archive. They identify it after GitHub repacks it, which changes its checksum."""

    file_count: int
    sample_pattern: str
    sample_hash: str  # The `hash_recordings` of the files that match the glob `sample_pattern`.


class Download(NamedTuple):
    """The source of one public corpus."""

    modality: Modality
    url: str
    checksum: str
    archive_name: str  # The name of the downloaded file in the cache, until it is unpacked.
    recordings: ExpectedRecordings | None = None
    """If set, an archive with another checksum is accepted if it contains these recordings."""


DOWNLOADS = {
    "audiomnist": Download(
        "audio",
        "https://codeload.github.com/soerenab/AudioMNIST/zip/630d7dab4c040882834de6fa21baf9a60372accd",
        "sha256:f0420069d684baff1688658d1ba53316f9b3f742a7d0ab2963a064c591f9c573",
        "audiomnist.zip",
        ExpectedRecordings(
            30_000, "*_02_*", "0d3fe2b696feaafc231066bdc6a92c6a19ce377268ce48688b7f1c21ff60326a"
        ),
    ),
    "fsdd": Download(
        "audio",
        "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/v1.0.10.tar.gz",
        "sha256:feb479fad3a37883c3d21ed7f982281c2dd1c18d5aefd7e8a5d50f58023392aa",
        "fsdd.tar.gz",
        ExpectedRecordings(3000, "*", "77947617313d3f726e993adb4adfeb18b16c3a98445262a93f097fa2c4b1b9c1"),
    ),
    "imagenette": Download(
        "vision",
        "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz",
        "md5:3df6f0d01a2c9592104656642f5e78a3",
        "imagenette2-320.tgz",
    ),
}


def fetch_corpus(name: str) -> Path:
    """Return the cache directory of corpus `name`, downloading it if missing, atomically and under a lock."""
    directory = get_cache_directory() / "data" / name
    if directory.is_dir():
        return directory
    archive = directory.with_name(DOWNLOADS[name].archive_name)
    staging_directory = directory.with_name(f".{name}.part")
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_name(f".{name}.lock")):
            if not directory.is_dir():
                shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
                try:
                    _stage_corpus(name, archive, staging_directory).rename(directory)
                finally:
                    shutil.rmtree(staging_directory, ignore_errors=True)
                archive.unlink()
    except OSError as error:
        raise InputError(
            f"cannot store {name} in {directory.parent}: {error.strerror or error}; "
            "free disk space, or set BIOATTN_CACHE to another directory"
        ) from error
    return directory


def hash_recordings(paths: Iterable[Path]) -> str:
    """Hash the names and samples of audio files, independently of their lossless container format."""
    import soundfile

    hasher = hashlib.sha256()
    for path in sorted(paths, key=lambda path: path.stem):
        samples, rate = soundfile.read(path, dtype="int16")
        hasher.update(f"{path.stem} {rate} {samples.shape}".encode() + samples.astype("<i2").tobytes())
    return hasher.hexdigest()


def _stage_corpus(name: str, archive: Path, staging_directory: Path) -> Path:
    """Download `archive` of corpus `name` if missing, verify and unpack it, and return that directory."""
    import pooch
    import soundfile

    source, content_directory, was_cached = DOWNLOADS[name], staging_directory / "files", archive.exists()
    if not was_cached:
        _download_archive(name, archive, staging_directory)
    is_valid = pooch.hashes.hash_matches(str(archive), source.checksum)
    try:
        if is_valid or source.recordings:
            shutil.unpack_archive(archive, content_directory)  # confines every member to that directory
        if is_valid or (source.recordings and _contains_recordings(content_directory, source.recordings)):
            return content_directory
    except (*_ARCHIVE_ERRORS, soundfile.SoundFileError) as error:
        if is_valid:
            raise InputError(f"cannot unpack {archive}: {error}") from error
    remedy = f"clone or unpack the data yourself and pass its directory as {format_option('data')}"
    if was_cached:
        raise InputError(f"{archive} does not match its checksum; delete it to try again, or {remedy}")
    archive.unlink()
    raise InputError(f"the download of {name} from {source.url} does not match its checksum; {remedy}")


def _download_archive(name: str, archive: Path, staging_directory: Path) -> None:
    """Download the corpus `name` into `staging_directory`, and rename the complete file to `archive`."""
    import pooch

    url = DOWNLOADS[name].url
    staging_directory.mkdir()
    try:
        pooch.HTTPDownloader(progressbar=True)(url, staging_directory / archive.name, None)
    except OSError as error:
        if not hasattr(error, "response"):  # a file system error; every network error has this attribute
            raise
        cause = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
        raise InputError(
            f"cannot download {name} ({cause}); try again, or fetch {url} elsewhere and save it as {archive}"
        ) from error
    (staging_directory / archive.name).rename(archive)


def _contains_recordings(directory: Path, expected: ExpectedRecordings) -> bool:
    """Return whether the WAV files under `directory` have the `expected` count and sample hash."""
    paths = list(directory.rglob("*.wav"))
    sample = [path for path in paths if path.match(expected.sample_pattern)]
    return len(paths) == expected.file_count and hash_recordings(sample) == expected.sample_hash
