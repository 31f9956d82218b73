"""Read the sex of each speaker from the metadata files of public corpora."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path

from bioattn._core.errors import InputError
from bioattn.corpora.discovery.file_index import FileIndex, read_metadata_text

SEX_NAMES = {
    **dict.fromkeys(["female", "f", "woman", "female_feminine"], "female"),
    **dict.fromkeys(["male", "m", "man", "male_masculine"], "male"),
}

_LIBRISPEECH_ROW = r"(\d+) *\| *([FM]) *\|"
_VOXCELEB_ROW = r"(id\d+)\b.*[\t,;] *([fm]) *[\t,;]"
_ROW_PATTERNS = {
    "SPEAKERS.TXT": _LIBRISPEECH_ROW,  # 19   | F | train-clean-100  | 25.19 | Kara Shallenberg
    "SPEAKERS.txt": _LIBRISPEECH_ROW,  # LibriTTS
    "metainfo.txt": _LIBRISPEECH_ROW,  # Multilingual LibriSpeech: 10087 | F | train | 12.30 | 9668 | title
    "vox1_meta.csv": _VOXCELEB_ROW,  # id10001, A.J._Buckley, m, Ireland and dev, separated by tabs
    "vox2_meta.csv": _VOXCELEB_ROW,  # id00012 ,n000012 ,m ,dev
    "speaker-info.txt": r"p?(\w+)[ \t]+\d+[ \t]+([FM])\b",  # VCTK: p225  23  F  English, or without the p
}
"""For each metadata file name, a pattern that captures the speaker and the sex in a row."""
_MAX_PARENT_LEVELS = 3  # Enough to reach a table in voxceleb/ from voxceleb/2/dev/aac/.


def read_speaker_sexes(root: Path, all_files: FileIndex, speakers: Collection[str]) -> dict[str, str]:
    """Return {speaker: sex} for `speakers`, from metadata files in `all_files` or at or above `root`."""
    directories = [root, *root.parents[:_MAX_PARENT_LEVELS]]
    tables = [directory / name for directory in reversed(directories) for name in _ROW_PATTERNS]
    tables += [Path(path) for path, parts in all_files.items() if parts[-1] in _ROW_PATTERNS]
    sexes: dict[str, str] = {}
    for table in filter(os.path.isfile, tables):
        rows = re.findall(f"(?im)^ *{_ROW_PATTERNS[table.name]}", read_metadata_text(table))
        prefixes = ("", "p") if table.name == "speaker-info.txt" else ("",)
        sexes |= {prefix + speaker: SEX_NAMES[sex.lower()] for speaker, sex in rows for prefix in prefixes}
    return {speaker: sexes[speaker] for speaker in speakers if speaker in sexes}


def read_audiomnist_sexes(root: Path) -> dict[str, str]:
    """Return {speaker: sex} from AudioMNIST's metadata file in `root`, or {} if there is no such file."""
    path = root / "audioMNIST_meta.txt"
    if not path.is_file():
        return {}
    try:
        speakers = json.loads(path.read_bytes())
        return {name: SEX_NAMES.get(row["gender"].strip().lower(), "") for name, row in speakers.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not AudioMNIST's metadata; restore or remove it ({error})") from error
