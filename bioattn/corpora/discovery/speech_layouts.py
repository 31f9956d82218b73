"""Infer speakers, words and recording sessions from the paths of audio files."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from bioattn._core.errors import InputError, format_names
from bioattn.corpora.discovery.file_index import SPLIT_NAMES, FileIndex, PathParts
from bioattn.corpora.labels import fold_case, is_one_to_one

# Each pattern matches the end of a path without its extensions. Its groups are columns of a `Listing`.
_SPEECH_PATTERNS = {
    # yes/0a7c2a8d_nohash_0
    "Speech Commands": r"(?P<report>[^/]+)/(?!(?P=report)_nohash)(?P<category>[^/]+)_nohash_\d+",
    # 19/198/19-198-0000, 19/198/19_198_000000_000001, or Multilingual LibriSpeech's 19/198/19_198_000000
    "LibriSpeech and LibriTTS": (
        r"(?P<category>\d+)/(?:\d+/)?(?P<group>(?P<sitting>(?P=category)[-_]\d+)(?:-\d{4}|(?:_\d{6}){1,2}))"
    ),
    # id10001/1zcIwhmdeo4/00001
    "VoxCeleb": r"(?P<group>(?P<sitting>(?P<category>id\d{5})/[^/]+)/\d+)",
    # p225/p225_001_mic1. Both microphones record the same utterance.
    "VCTK": r"(?P<category>p\d{3}|s5)/(?P<group>(?P=category)_\d{3})(?:_mic\d)?",
    # FCJF0/SA1, in upper or lower case
    "TIMIT": r"(?i:(?P<category>(?P<sex>[FM])[A-Z]{3}\d)/S[AIX]\d{1,4})",
}
_SOUND_PATTERNS = (
    # ESC: fold-recording-take, and in ESC-50 the class number, as in 1-100032-A-0
    r"[1-5]-(?P<group>\d+)-[A-Z](?:-\d{1,2})?",
    # UrbanSound8K: recording-class-occurrence-slice, as in 100032-3-0-0
    r"(?P<group>\d+)-(?P<class_number>\d)-\d+-\d+",
)
_PUBLIC_MANIFESTS = {
    "validated.tsv": "clips",
    "meta/esc50.csv": "audio",
    "metadata/UrbanSound8K.csv": "audio",
}
"""The manifests of Common Voice, ESC-50 and UrbanSound8K, and the directory of each one's recordings."""

_WORD_SPEAKER_TAKE = re.compile(r"(?P<word>[^_]+)_(?P<speaker>.+)_\d+[^_]*")
_SPEAKER_NAME = re.compile(r"(?i)(?:speaker|talker|spkr?|voice|actor|reader)(?:[-_ ].+|\d+)|id\d{5}")
_SESSION_NAME = re.compile(
    r"(?i)(?:ses|sess|day|week|visit|ch|vid|rec|recording|take|run|block)(?:[-_ ]?\d+|[-_ ][a-z])"
    r"|(?:session|sitting|chapter|video).+|\d{4}[-_]?\d\d[-_]?\d\d"
)
_SHORT_SESSION_NAME = re.compile(r"(?i)[sv]\d+")
"""Applies only inside a speaker's directory. At the top level, s1 could equally be a speaker."""


class SpeechLabels(NamedTuple):
    """The speaker and the word of each file."""

    speakers: list[str]
    words: list[str]


def parse_public_layout(root: Path, files: FileIndex) -> pd.DataFrame | None:
    """Return a label table indexed by path if the `files` under `root` match a public corpus, else None."""
    paths = pd.Series({path: "/".join((*root.parts[-2:], *parts)) for path, parts in files.items()})
    for corpus_name, pattern in _SPEECH_PATTERNS.items():
        labels = _extract_groups(paths, pattern)
        if corpus_name == "Speech Commands":  # Skip _background_noise_, _silence_ and _unknown_.
            labels = labels[~paths.str.contains(r"/_[^/]*/[^/]*$")]
        is_match = labels["category"] != ""
        if not is_match.mean() > 0.5:
            continue
        # Files directly in `root`, such as a demonstration clip, are not part of the corpus.
        unmatched = ["/".join(files[path]) for path in labels.index[~is_match] if len(files[path]) > 1]
        labels = labels[is_match]
        if not unmatched:
            return labels
        if labels["category"].tolist() == [files[path][0] for path in labels.index]:
            return None  # Each directory is a speaker, whatever the names of its files.
        raise InputError(
            f"most recordings under {root} are named as in {corpus_name}; pass that corpus's own directory, "
            f"or rename or remove {format_names(unmatched)}"
        )
    return None


def find_public_manifest(root: Path, all_files: FileIndex, recordings: FileIndex) -> Path | None:
    """Return the public corpus manifest in `all_files` that labels the `recordings` under `root`, or None."""
    clip_counts = {}
    for manifest, clip_directory in _PUBLIC_MANIFESTS.items():
        suffix = tuple(manifest.split("/"))
        for path, parts in all_files.items():
            if parts[-len(suffix) :] == suffix:
                prefix = (*parts[: -len(suffix)], clip_directory)
                if count := sum(clip_parts[: len(prefix)] == prefix for clip_parts in recordings.values()):
                    clip_counts[path] = count
    if not clip_counts:
        return None
    if len(clip_counts) > 1 or sum(clip_counts.values()) <= len(recordings) / 2:
        names = format_names("/".join(all_files[path]) for path in clip_counts)
        raise InputError(f"{root} has more than one corpus; pass one directory or manifest, such as {names}")
    return Path(next(iter(clip_counts)))


def add_filename_ties(files: pd.DataFrame) -> pd.DataFrame:
    """Return `files` with any missing `group` and `sitting` parsed from paths named as in a public corpus."""
    paths = files["path"].str.replace("\\", "/")
    for pattern in (*_SOUND_PATTERNS, *_SPEECH_PATTERNS.values()):
        fields = _extract_groups(paths, pattern)
        # Dates and speaker-take numbers match UrbanSound8K's pattern too, but not its class numbering.
        numbers = fields.get("class_number")
        if numbers is not None and not is_one_to_one(numbers.tolist(), files["category"].tolist()):
            continue
        ties = fields.filter(["group", "sitting"])
        if (ties != "").any(axis=1).mean() > 0.5:
            return files.join(ties.drop(columns=files.columns, errors="ignore"))
    return files


def _extract_groups(paths: pd.Series, pattern: str) -> pd.DataFrame:
    """Match `pattern` to the last components of `paths`, less extensions; return its named groups, or ""."""
    regex = re.compile(rf"(?:^|/){pattern}(?:\.\w+)+$")
    # No pattern spans more than three path components, and searching whole paths is slow.
    matches = (regex.search("/".join(path.rsplit("/", 3)[-3:])) for path in paths.tolist())
    rows = [match.groups() if match else ("",) * regex.groups for match in matches]
    return pd.DataFrame(rows, index=paths.index, columns=list(regex.groupindex))


def parse_filenames(files: Sequence[PathParts]) -> SpeechLabels | None:
    """Return the labels in `word_speaker_take` names, flat (FSDD) or by speaker (AudioMNIST), or None."""
    speakers, words, others = [], [], []
    for parts in files:
        match = _WORD_SPEAKER_TAKE.fullmatch(parts[-1])
        if match and (len(parts) == 1 or fold_case(parts[0]) == fold_case(match["speaker"])):
            speakers.append(parts[0] if len(parts) > 1 else match["speaker"])
            words.append(match["word"])
        else:
            others.append("/".join(parts))
    # In dog_bark_1 and door_slam_1, or in common_voice_en_1, the two fields form one name.
    if len(others) >= len(words) or is_one_to_one(words, speakers):
        return None
    if others:
        raise InputError(f"most files are named word_speaker_take; rename or remove {format_names(others)}")
    return SpeechLabels(speakers, words)


def parse_word_directories(files: Sequence[PathParts]) -> SpeechLabels | None:
    """Return the labels in `speaker/word/file` paths, or None unless every speaker has the same words."""
    if any(len(parts) != 3 or parts[1].lower() in SPLIT_NAMES for parts in files) or has_sessions(files):
        return None
    speakers, words = [parts[0] for parts in files], [parts[1] for parts in files]
    if all(map(_SESSION_NAME.fullmatch, set(speakers))):
        return None
    has_every_pair = len({parts[:2] for parts in files}) == len(set(speakers)) * len(set(words))
    return SpeechLabels(speakers, words) if has_every_pair and len(set(words)) > 1 else None


def has_sessions(files: Sequence[PathParts]) -> bool:
    """Return whether the paths are `category/session/file`, with names such as session2 or 2024-05-31."""
    names = {parts[1] if len(parts) > 2 else "" for parts in files}
    return all(_SESSION_NAME.fullmatch(name) or _SHORT_SESSION_NAME.fullmatch(name) for name in names)


def are_speaker_names(parent: str, names: Iterable[str]) -> bool:
    """Return whether subdirectory `names` of `parent` denote speakers, as speaker01/ and speakers/ann/ do."""
    return parent.lower() in {"speakers", "talkers", "voices"} or all(map(_SPEAKER_NAME.fullmatch, names))
