"""Detect truncated audio files, which the decoders read as shorter clips without an error."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from soundfile import SoundFile

_UNKNOWN_SIZE = 0x7F000000  # Programs that write to a pipe declare about 2 or 4 GB.
_SIZE_MISMATCH = re.compile(r"^ *(?:data|SSND|Data Size|riff) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
"""In libsndfile's log: the declared and actual byte counts of a WAV, CAF, AIFF, AU or W64 file."""
_RF64_MISMATCH = re.compile(r"frame count (\d+) does not match value from 'ds64' chunk of (\d+)")
_MP3_FRAME_SAMPLES = 1152
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


def is_truncated(file: "SoundFile", sample_count: int) -> bool:
    """Return whether `sample_count`, the decoded length per channel, is less than `file` declares."""
    log = file.extra_info
    if "lacks an end-of-stream bit" in log and "Junk after the last page" in log:
        return True
    if sizes := _SIZE_MISMATCH.search(log):
        return int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE
    if counts := _RF64_MISMATCH.search(log):
        return int(counts[1]) < int(counts[2]) < _UNKNOWN_SIZE
    if file.format == "NIST":
        declared = re.search(rb"^sample_count -i (\d+)", _read_bytes(file.name, 0, 4096), re.MULTILINE)
        return declared is not None and sample_count < int(declared[1])
    if file.format == "MP3":
        return sample_count < file.frames - 2 * _MP3_FRAME_SAMPLES and _has_mp3_length_tag(file.name)
    return sample_count < file.frames


def is_truncated_asf(path: str) -> bool:
    """Return whether a WMA file is smaller than the size in its File Properties Object."""
    _, guid, fields = _read_bytes(path, 0, 2**20).partition(_ASF_FILE_PROPERTIES_GUID)
    return bool(guid) and Path(path).stat().st_size < int.from_bytes(fields[24:32], "little")


def _has_mp3_length_tag(source: str | BinaryIO) -> bool:
    """Return whether an MP3's first frame states its length. Otherwise libsndfile only estimates it."""
    header, offset = _read_bytes(source, 0, 10), 0
    if header.startswith(b"ID3"):  # Its size has seven bits per byte.
        offset = 10 + sum(byte << 7 * index for index, byte in enumerate(reversed(header[6:])))
    return re.search(rb"Xing|Info", _read_bytes(source, offset, 64)) is not None


def _read_bytes(source: str | BinaryIO, offset: int, byte_count: int) -> bytes:
    if isinstance(source, str):
        with Path(source).open("rb") as file:
            return _read_bytes(file, offset, byte_count)
    source.seek(offset)
    return source.read(byte_count)
