"""Index the files under a directory, and define the `Listing` that discovery produces from them."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from bioattn._core.cache import get_cache_directory
from bioattn._core.errors import InputError
from bioattn._core.output_manifest import MANIFEST_NAME, list_owned_files
from bioattn.corpora.corpus import ITEM_NOUNS, Modality
from bioattn.corpora.decoding import audio, images

PathParts = tuple[str, ...]  # A file's directories, relative to some root, followed by its name.
FileIndex = dict[str, PathParts]  # The `PathParts` of each file, keyed by its absolute path.

SPLIT_NAMES = {
    **dict.fromkeys(["fit", "train", "training"], "fit"),
    **dict.fromkeys(["test", "testing", "val", "valid", "validation", "dev", "eval"], "test"),
}
"""Maps the conventional names of a data set's partitions to `fit` or `test`."""
_MODALITY_BY_SUFFIX: dict[str, Modality] = {
    **dict.fromkeys(audio.SUFFIXES, "audio"),
    **dict.fromkeys(images.SUFFIXES, "vision"),
}
_IGNORED_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


@dataclass
class Listing:
    """The files of a corpus and their labels, before any file is opened. See `Corpus` for the fields.

    `files` has `id`, `path` and `category`, and optionally `report`, `split`, `sex`, `group` and `sitting`.
    The files of a `group`, such as cuts of one recording, are never separated. Those of a `sitting`, such as
    a chapter or a video, are separated only if their category has too few sittings. "" means no value.
    """

    modality: Modality
    files: pd.DataFrame
    category_word: str = "category"
    report_word: str | None = None
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    is_from_manifest: bool = False


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path with `~` expanded. Unlike `Path.expanduser`, accept an unknown `~name`."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def find_files(directory: Path) -> FileIndex:
    """Index the files under `directory`, except hidden files, system files and bioattn's output and cache."""
    # Symbolic links are followed unless they lead to an ancestor directory.
    excluded = {os.path.realpath(get_cache_directory())} - {os.path.realpath(directory)}
    return dict(_walk_directory(str(directory), (), excluded))


def _walk_directory(directory: str, parts: PathParts, excluded: set[str]) -> Iterator[tuple[str, PathParts]]:
    """Yield each file's path and components, prefixed by `parts`, skipping the real paths in `excluded`."""
    real_path = os.path.realpath(directory)
    if real_path in excluded:
        return
    try:
        with os.scandir(directory) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        is_output_directory = any(entry.name == MANIFEST_NAME for entry in entries)
        output_names = list_owned_files(Path(directory)) if is_output_directory else set()
    except OSError as error:
        raise InputError(f"cannot list {directory}: {error.strerror}") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _IGNORED_NAMES or entry.name in output_names:
            continue
        # macOS stores accents as combining characters, and old archives have names that are not UTF-8.
        name = unicodedata.normalize("NFC", entry.name.encode(errors="backslashreplace").decode())
        if entry.is_dir():
            yield from _walk_directory(entry.path, (*parts, name), excluded | {real_path})
        else:
            yield entry.path, (*parts, name)


def read_metadata_text(path: Path) -> str:
    """Read a public corpus's metadata file as UTF-8, replacing any invalid bytes."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def get_file_modality(filename: str) -> Modality | None:
    """Return the modality that the extension of `filename` implies, or None if it is not a media file."""
    return _MODALITY_BY_SUFFIX.get(os.path.splitext(filename)[1].lower())  # noqa: PTH122 (ten times faster)


def choose_modality(
    detected: Iterable[Modality | None], requested: Modality | None, source: Path
) -> Modality:
    """Return `requested`, or by default the most frequent modality `detected` among the files in `source`."""
    counts = Counter(detected)
    majority = max(ITEM_NOUNS, key=counts.__getitem__)
    if not counts[majority]:
        raise InputError(f"found no images or recordings in {source}")
    modality = requested if requested and counts[requested] else majority
    check_modality(source, modality, requested)
    return modality


def check_modality(source: object, actual: Modality, requested: Modality | None) -> None:
    """Raise an InputError if a modality is requested and differs from the `actual` modality of `source`."""
    if requested not in (None, actual):
        raise InputError(f"{source} has {ITEM_NOUNS[actual]}, but the modality is {requested}; use {actual}")
