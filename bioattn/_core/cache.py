"""The on-disk cache of arrays, whose entries are written atomically and verified by checksum."""

import errno
import functools
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from filelock import FileLock

from bioattn._core.cache_keys import hash_values
from bioattn._core.errors import attach_path_to_errors
from bioattn._core.logging import logger

Arrays = dict[str, np.ndarray]


def get_cache_directory() -> Path:
    """Return the directory in BIOATTN_CACHE or, by default, the platform's cache directory for bioattn."""
    if directory := os.environ.get("BIOATTN_CACHE"):
        return Path(directory).expanduser()
    import pooch

    return pooch.os_cache("bioattn")


def get_entries_directory() -> Path:
    """Return the cache's subdirectory for everything recomputable, which bioattn alone writes to."""
    return get_cache_directory() / "bioattn-entries"


def get_entry_path(kind: str, cache_key: str) -> Path:
    """Return the file of a cache entry. `kind` names its subdirectory, such as `readouts`."""
    return get_entries_directory() / kind / f"{cache_key}.safetensors"


def serialize_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Return the bytes of a safetensors file with `arrays` and their checksum."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous, metadata={"checksum": hash_values(contiguous)})


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a cache entry atomically. In a directory that this account cannot write to, skip it."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    with suppress_read_only_errors(warn=True), attach_path_to_errors(path):
        _make_directory(path.parent)
        try:
            temporary_path.write_bytes(serialize_arrays(arrays))
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def load_arrays(path: Path) -> Arrays | None:
    """Return the arrays that `save_arrays` wrote, by name, or None if the file is unreadable or damaged."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return arrays if file.metadata() == {"checksum": hash_values(arrays)} else None
    except FileNotFoundError, PermissionError, safetensors.SafetensorError:
        return None


def load_or_compute(kind: str, cache_key: str, compute: Callable[[], Arrays]) -> Arrays:
    """Load the entry `cache_key` in subdirectory `kind`, or `compute` and save it once, under a file lock."""
    path = get_entry_path(kind, cache_key)
    if (arrays := load_arrays(path)) is not None:
        return arrays
    with ExitStack() as stack:
        with suppress_read_only_errors():  # without the lock, two runs may compute the same entry
            _make_directory(path.parent)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if (arrays := load_arrays(path)) is None:
            save_arrays(path, arrays := compute())
    return arrays


@contextmanager
def suppress_read_only_errors(*, warn: bool = False) -> Iterator[None]:
    """Suppress a permission or read-only error in the block. With `warn`, log one warning per process."""
    try:
        yield
    except OSError as error:
        if not isinstance(error, PermissionError) and error.errno != errno.EROFS:
            raise
        if warn:
            _warn_read_only(get_cache_directory())


@functools.cache
def _warn_read_only(directory: Path) -> None:
    logger.warning(f"Cannot write to the cache in {directory}, so new results are not kept there.")


def _make_directory(directory: Path) -> None:
    """Create a directory in the cache with its parent's permissions, so that other accounts can add to it."""
    if directory.is_dir():
        return
    if not directory.parent.is_relative_to(get_cache_directory()):
        directory.mkdir(parents=True, exist_ok=True)
        return
    _make_directory(directory.parent)
    with suppress(FileExistsError):
        directory.mkdir()
        with suppress(OSError):  # some file systems have no permissions
            shutil.copymode(directory.parent, directory)
