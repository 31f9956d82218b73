"""Write atomically to an output directory. It holds one experiment, and a command replaces only its files.

New files are staged under hidden names and listed as `incoming` in the manifest before any old file is
deleted. If the process is killed after that, the next reader or writer commits the remaining files.
"""

import json
import os
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from bioattn._core import output_manifest
from bioattn._core.errors import InputError, attach_path_to_errors, format_option
from bioattn._core.output_manifest import MANIFEST_NAME, OUTPUT_FILE_NAMES, get_owned_checksums, read_manifest
from bioattn._core.weight_store import Weights, serialize_weights
from bioattn.experiments.config.toml import build_config_files
from bioattn.output.serialization import list_task_files, read_attributes

LOCK_NAME = ".bioattn.lock"
IDENTITY_ATTRIBUTES = ("data", "data_digest", "model", "weights_digest")
"""The attributes on which the results of two commands must agree to share a directory."""


@dataclass(frozen=True)
class OutputDirectory:
    """The directory that a command writes to, with the rules for what it may replace there."""

    path: Path
    command: str
    attrs: Mapping[str, Any] = field(default_factory=dict)  # those of the new result that are known so far
    overwrite: bool = False
    contains_saved: Callable[[], bool] = lambda: True
    """Reads the command's saved result, and returns whether the new result contains all of it."""
    extra_names: Collection[str] = ()  # files to be written, other than those in `OUTPUT_FILE_NAMES`

    def check(self) -> None:
        """Raise an InputError if the directory is not writable, or if writing would lose any data."""
        _check_writable(self.path)
        if (self.path / LOCK_NAME).exists():
            with FileLock(self.path / LOCK_NAME):
                _commit_pending_files(self.path)
                self._check_overwrite(self.extra_names)
        else:
            self._check_overwrite(self.extra_names)

    def write(
        self, files: Mapping[str, bytes], keep: Collection[str] = (), weights: Weights | None = None
    ) -> None:
        """Replace the command's saved files, except those in `keep`, with `files` (contents by name).

        If `attrs` has a config, also write it and any `weights`, under the first unused name: config.toml,
        config-2.toml and so on.
        """
        with attach_path_to_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / LOCK_NAME):
            _commit_pending_files(self.path)
            self._check_overwrite(files)  # the directory may have changed since `check`
            owned = get_owned_checksums(self.command, self.path)
            if "config" in self.attrs:
                used_names = {path.name.lower() for path in self.path.iterdir()} - owned.keys()
                serialized = serialize_weights(weights) if weights else None
                config_files = build_config_files(self.command, self.attrs["config"], serialized, used_names)
                files = {**files, **config_files}
            incoming = {name: checksum for name, checksum in owned.items() if name in keep}
            try:
                for name, content in files.items():
                    staged = _write_staged_file(self.path / name, content)
                    incoming[name] = output_manifest.compute_checksum(staged)
                _update_manifest(self.path, self.command, {"files": owned, "incoming": incoming})
            finally:
                _commit_pending_files(self.path)

    def _check_overwrite(self, new_names: Collection[str]) -> None:
        """Raise an InputError if writing the files `new_names` would fail or lose a user's file or result."""
        owned = get_owned_checksums(self.command, self.path)
        names = [*_list_reserved_names(self.command, self.path), *new_names]
        _check_ownership(self.path, self.command, names, owned)
        if self.attrs:
            self._check_other_commands()
        if owned and not self.overwrite and not self.contains_saved():
            raise InputError(
                f"{self.path} holds a different experiment, or numbers that this run does not reproduce; "
                f"choose another {format_option('out')}, or add {format_option('overwrite', True)}"
            )
        for file in (self.path / name for name in owned):
            try:
                file.rename(file)  # on Windows, an open file cannot be renamed even to itself
            except PermissionError as error:
                remedy = "close it wherever it is open, as in Excel, and run this again"
                raise InputError(f"{file} cannot be replaced; {remedy}") from error

    def _check_other_commands(self) -> None:
        """Raise an InputError if another command saved a result here for a different model or data."""
        for command in OUTPUT_FILE_NAMES.keys() - {self.command}:
            for name in _list_reserved_names(command, self.path):
                saved = read_attributes(self.path / name) if name.endswith(".nc") else {}
                # A network that `train` trains from scratch is never the model of another command.
                is_other_model = "train" in (command, self.command) and "model" in self.attrs
                differs = is_other_model or has_conflict(saved, self.attrs, IDENTITY_ATTRIBUTES)
                if "experiment" in saved and differs:
                    raise InputError(
                        f"{self.path / name} is from another experiment, which bioattn {self.command} never "
                        f"overwrites; choose another {format_option('out')}"
                    )


def has_conflict(first: Mapping[Any, Any], second: Mapping[Any, Any], keys: Collection[str]) -> bool:
    """Return whether any of `keys` is in both mappings with different values."""
    return any(first[key] != second[key] for key in keys if key in first and key in second)


def finish_pending_write(directory: Path) -> None:
    """Wait for a process that is replacing files in `directory`, or complete the write of a killed one."""
    if any("incoming" in entry for entry in read_manifest(directory).values()):
        with FileLock(directory / LOCK_NAME):
            _commit_pending_files(directory)


def _list_reserved_names(command: str, directory: Path) -> list[str]:
    """List `command`'s file names in `directory`; for "sweep", also every file that `load_result` reads."""
    task_files = list_task_files(directory) if command == "sweep" else []
    return [*(file.name for file in task_files), *OUTPUT_FILE_NAMES[command]]


def _commit_pending_files(directory: Path) -> None:
    """Commit the manifest's `incoming` files, and delete other staged files. Requires the lock."""
    for command, entry in read_manifest(directory).items():
        if "incoming" in entry:
            _replace_files(directory, command, entry["incoming"])
            _update_manifest(directory, command, {"files": entry["incoming"]})
    for staged in directory.glob(_get_staging_path(directory / "*").name):
        staged.unlink(missing_ok=True)


def _replace_files(directory: Path, command: str, incoming: output_manifest.Checksums) -> None:
    """Replace `command`'s files in `directory` with the staged files of `incoming` (checksums by name).

    Outdated files are deleted first, so that old and new results never coexist. The first rename replaces the
    last outdated file, where possible, so that the directory is never empty.
    """
    owned = get_owned_checksums(command, directory)
    staged = [name for name in incoming if _get_staging_path(directory / name).exists()]
    _check_ownership(directory, command, staged, owned)
    staged.sort(key=lambda name: name not in owned)
    for name in reversed(owned):
        if owned[name] != incoming.get(name) and name not in staged[:1]:
            (directory / name).unlink()
    for file in (directory / name for name in staged):
        with attach_path_to_errors(file):
            _get_staging_path(file).replace(file)


def _check_ownership(directory: Path, command: str, names: Collection[str], owned: Collection[str]) -> None:
    """Raise an InputError if a file of `names` is in `directory` but not in `owned`, `command`'s files."""
    for name in names:
        if name not in owned and os.path.lexists(directory / name):
            raise InputError(
                f"{directory / name} would be replaced, but {MANIFEST_NAME} does not list it for bioattn "
                f"{command} with its current checksum; move it or choose another {format_option('out')}, "
                f"since {format_option('overwrite', True)} replaces only listed files"
            )


def _get_staging_path(file: Path) -> Path:
    """Return the hidden path where `file` is written before it is renamed to its final name."""
    return file.with_name(f".bioattn-{file.name}.part")


def _write_staged_file(file: Path, content: bytes) -> Path:
    """Write `content` to the staging path of `file`, and return that path."""
    staged = _get_staging_path(file)
    with attach_path_to_errors(file), staged.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())  # otherwise a power failure could replace the old file with an empty one
    return staged


def _update_manifest(directory: Path, command: str, entry: Mapping[str, output_manifest.Checksums]) -> None:
    """Atomically set `command`'s manifest `entry`: checksums by file name, under "files" or "incoming"."""
    file, manifest = directory / MANIFEST_NAME, {**read_manifest(directory), command: entry}
    try:
        _write_staged_file(file, json.dumps(manifest, indent=1).encode()).replace(file)
    finally:
        _get_staging_path(file).unlink(missing_ok=True)


def _check_writable(directory: Path) -> None:
    """Raise an InputError unless a file can be written in `directory` or its nearest existing ancestor."""
    try:
        ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        # On Windows, tempfile responds to a PermissionError by trying two billion other names.
        probe = ancestor / f".{uuid.uuid4().hex}"
        probe.touch()
        try:
            probe.write_bytes(b"probe")
        finally:
            probe.unlink()
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}") from error
