"""The manifest of an output directory: bioattn's files, by checksum. Any other file belongs to the user."""

import hashlib
import json
from pathlib import Path

MANIFEST_NAME = ".bioattn.json"
OUTPUT_FILE_NAMES = {
    "sweep": ("summary.csv", "sweep.png", "sweep.pdf"),
    "signatures": (
        *("signatures.nc", "signatures.csv", "scorecard.csv", "curves.csv"),
        *("scorecard.png", "scorecard.pdf"),
    ),
    "tuning": ("tuning.nc", "tuning.png", "tuning.pdf"),
    "train": ("training.nc", "training.csv", "training.png", "training.pdf"),
    "data": ("examples.png", "examples.pdf"),
    "figures": ("poster-panels.csv",),
    "export": ("trials.csv.gz", "methods.md"),
}
"""By command. `sweep` also writes a file for each task, `signatures` a figure for each signature, and
`figures` the panels that its table lists."""
PANEL_SUFFIXES = ("png", "pdf", "svg", "csv")

Checksums = dict[str, str]  # by file name
Manifest = dict[str, dict[str, Checksums]]
"""By command: its `files` and, while they are being replaced, the `incoming` ones."""


def list_owned_files(directory: Path) -> set[str]:
    """Return the names of the unmodified files that any command wrote in `directory`."""
    return {name for command in read_manifest(directory) for name in get_owned_checksums(command, directory)}


def get_owned_checksums(command: str, directory: Path) -> Checksums:
    """Return, by file name, the checksums of the unmodified files that `command` wrote in `directory`."""
    stages = read_manifest(directory).get(command, {}).values()
    recorded = [entry for checksums in stages for entry in checksums.items()]
    paths = {name: directory / name for name, _ in recorded if Path(name).name == name}  # no subdirectories
    files = {name: path for name, path in paths.items() if path.is_file(follow_symlinks=False)}
    current = {name: compute_checksum(path) for name, path in files.items()}
    return {name: expected for name, expected in recorded if (name, expected) in current.items()}


def read_manifest(directory: Path) -> Manifest:
    """Return the checksums of `directory` by command, stage and file name; {} if missing or corrupt."""
    try:
        manifest = json.loads((directory / MANIFEST_NAME).read_bytes())
        return {
            command: {stage: dict(checksums) for stage, checksums in entry.items()}
            for command, entry in manifest.items()
        }
    except OSError, ValueError, TypeError, AttributeError:
        return {}


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 hash of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
