"""Read a manifest: a table of file paths and their labels."""

import contextlib
import functools
import os
import posixpath
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import pandas as pd

from bioattn._core.errors import InputError, format_names, format_option, make_unknown_choice_error
from bioattn.corpora.corpus import Modality
from bioattn.corpora.discovery.csv_reader import FILE_HEADINGS, Table, find_column, read_table
from bioattn.corpora.discovery.file_index import SPLIT_NAMES, Listing, choose_modality, get_file_modality
from bioattn.corpora.discovery.speaker_metadata import SEX_NAMES
from bioattn.corpora.discovery.speech_layouts import add_filename_ties
from bioattn.corpora.labels import check_spelling, fold_case, normalize_name

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")

_CUE_HEADINGS = ("category", "speaker", "label", "class")
_SPEAKER_HEADINGS = ("client id", "speaker id")
"""Cued if the manifest has none of `_CUE_HEADINGS`. Common Voice uses the first."""
_REPORT_HEADINGS = ("report", "digit", "word", "colour", "color")
_OPTIONAL_HEADINGS = {"split": ("split",), "sex": ("sex", "gender")}
_TIE_HEADINGS = {
    "group": ("group", "source file", "src file", "fsid"),  # The last two are ESC-50's and UrbanSound8K's.
    "sitting": (
        *("sitting", "session", "session id", "chapter", "chapter id", "video", "video id"),
        *("recording", "recording id"),  # Not a group, because each category may number its own from 1.
    ),
}
_REQUIRED_ROLES = ("id", "category", "report", "split")
"""The columns of a `Listing` that must not have empty cells."""
_SEARCH_PATHS = (
    *("*", "../audio", "../clips", "../images"),
    *("audio/*", "clips/*", "images/*", "../audio/*", "../clips/*", "../images/*"),
)
"""Glob patterns, relative to a table, of the directories that its paths may omit. docs/data.md lists them."""


def is_manifest(path: Path) -> bool:
    """Return whether `path` is a table with a file column, or a CSV or TSV file that cannot be parsed."""
    try:
        table = read_table(path) if path.suffix.lower() in MANIFEST_SUFFIXES else None
        return table is not None and table.file_column in FILE_HEADINGS
    except InputError:
        return path.suffix.lower() != ".txt"


def read_manifest(
    path: Path, modality: Modality | None, cue_column: str | None = None, report_column: str | None = None
) -> Listing:
    """List the files of the manifest at `path`. `cue_column` and `report_column` name its label columns."""
    try:
        if (table := read_table(path)) is None:
            raise InputError("no header names a path column and a label column, as in 'path,category'")
        columns = _choose_columns(table, cue_column, report_column)
        table.check_columns(columns.values(), [columns[role] for role in _REQUIRED_ROLES if role in columns])
        for role in columns.keys() & {"category", "report", "group"}:
            check_spelling(table.cells[columns[role]])
        files = pd.DataFrame({role: table.cells[column] for role, column in columns.items()})
        notes = _normalize_split_and_sex(files)
        files = _drop_repeated_rows(resolve_paths(files, path.parent))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error

    modalities = list(map(get_file_modality, files["path"].tolist()))
    modality = choose_modality(modalities, modality, path)
    if len(set(modalities) - {None}) > 1:
        raise InputError(f"{path} lists both images and recordings; make a manifest for each")
    nouns = {"label": "category", "class": "category", **dict.fromkeys(_SPEAKER_HEADINGS, "speaker")}
    category_word = nouns.get(columns["category"], columns["category"])
    if "sitting" in files:  # Session numbers are unique only within a category.
        files["sitting"] = (files["category"] + "/" + files["sitting"]).where(files["sitting"] != "", "")
    if "sex" in files and category_word == "speaker":
        files["sex"] = _fill_speaker_sex(files)
    if modality == "audio":
        files = add_filename_ties(files)
    return Listing(modality, files, category_word, columns.get("report"), notes, is_from_manifest=True)


def _choose_columns(table: Table, cue: str | None, report: str | None) -> dict[str, str]:
    """Return {`Listing` column: heading of `table`}. `cue` and `report` override the label headings."""
    headings = [heading for heading in table.cells if heading != table.file_column]
    for heading in (cue, report):
        if heading is not None and normalize_name(heading) not in headings:
            raise make_unknown_choice_error("column", heading, headings)
    cue, report = cue and normalize_name(cue), report and normalize_name(report)
    if cue and cue == report:
        raise InputError(f"column {cue!r} cannot be both cued and reported")

    columns = {role: find_column(names, headings, "rename one") for role, names in _OPTIONAL_HEADINGS.items()}
    unused = [heading for heading in headings if heading not in (cue, report, *columns.values())]
    remedy = f"pass {format_option('cue_column')}"
    cue = cue or find_column(_CUE_HEADINGS, unused, remedy) or find_column(_SPEAKER_HEADINGS, unused, remedy)
    if not cue and len(candidates := [heading for heading in unused if heading != "group"]) == 1:
        cue = candidates[0]
    if not cue:
        raise InputError(f"cannot infer the cued column; {remedy} with one of {format_names(headings, 20)}")
    unused = [heading for heading in unused if heading != cue]
    report = report or find_column(_REPORT_HEADINGS, unused, f"pass {format_option('report_column')}")
    for role, names in _TIE_HEADINGS.items():
        columns[role] = next((name for name in names if name in unused), "")
    columns = {"id": table.file_column, "category": cue, "report": report, **columns}
    return {role: heading for role, heading in columns.items() if heading}


def _normalize_split_and_sex(files: pd.DataFrame) -> list[str]:
    """Normalize the `split` and `sex` columns of `files` in place, and return a note on unknown values."""
    if "split" in files:
        splits = files["split"].str.lower().map(SPLIT_NAMES)
        if splits.isna().any():
            line = splits.isna().idxmax()
            error = make_unknown_choice_error("split", files["split"][line], SPLIT_NAMES)
            raise InputError(f"line {line}: {error}")
        if splits.nunique() < 2:
            raise InputError(f"every row's split is {splits.iloc[0]}; remove the column to split at random")
        files["split"] = splits
    if "sex" in files:
        values = files["sex"].str.lower()
        files["sex"] = values.map(SEX_NAMES).fillna("")
        if unrecognized := sorted(set(values) - {"", *SEX_NAMES}):
            return [f"Sex is taken as unknown where the manifest says {format_names(unrecognized)}."]
    return []


def _fill_speaker_sex(files: pd.DataFrame) -> pd.Series:
    """Return the `sex` column of `files`, with empty cells filled from the speaker's rows if those agree."""
    # Common Voice has a speaker's sex only for the clips that were recorded after they stated it.
    sexes = files["sex"].where(files["sex"] != "")
    by_speaker = sexes.groupby(files["category"])
    return sexes.fillna(by_speaker.transform("first").where(by_speaker.transform("nunique") == 1)).fillna("")


def _drop_repeated_rows(files: pd.DataFrame) -> pd.DataFrame:
    """Return `files` without duplicate rows. Raise an InputError if a path has conflicting labels."""
    files = files[~files.drop(columns="id").duplicated()]
    if (is_repeated := files["path"].duplicated()).any():
        line = is_repeated.idxmax()
        raise InputError(f"line {line} lists {files['id'][line]} again, with other labels")
    return files


def resolve_paths(files: pd.DataFrame, directory: Path) -> pd.DataFrame:
    """Return `files`, a table read from `directory`, with a normalized `id` and each file's absolute `path`.

    If no relative path exists in `directory`, the `_SEARCH_PATHS` are tried. A missing file also gets a path,
    so that validation reports it together with the other unusable files.
    """
    names = [posixpath.normpath(name.replace("\\", "/")) for name in files["id"].tolist()]
    list_entries = functools.cache(_list_entries)
    paths = [_join_path(directory, name, list_entries) for name in names]
    relative = [path for name, path in zip(names, paths, strict=True) if not os.path.isabs(name)]  # noqa: PTH117
    if any(map(os.path.exists, relative or paths)):
        return files.assign(id=names, path=paths)

    directories_by_entry: dict[str, list[Path]] = {}
    for candidate in _list_search_directories(directory.resolve()):
        for entry in list_entries(candidate):
            directories_by_entry.setdefault(entry, []).append(candidate)
    for row, name in enumerate(names):
        parents = directories_by_entry.get(fold_case(name.partition("/")[0]), ())
        matches = list(filter(os.path.exists, (_join_path(parent, name, list_entries) for parent in parents)))
        if len(matches) > 1 and len(set(map(os.path.realpath, matches))) > 1:
            raise InputError(f"{name} is ambiguous: it could be {format_names(matches)}; add its directory")
        paths[row] = matches[0] if matches else paths[row]
    if not any(map(os.path.exists, paths)):
        raise InputError(
            f"none of its files exists, such as {paths[0]}; "
            f"paths must be absolute or relative to the table, as in ../stimuli/{Path(names[0]).name}"
        )
    return files.assign(id=names, path=paths)


def _list_search_directories(directory: Path) -> list[Path]:
    """Return the directories near a manifest's `directory` that may have its files, per `_SEARCH_PATHS`."""
    patterns = _SEARCH_PATHS + (("..", "../*") if directory.name.lower() in ("meta", "metadata") else ())
    matches = (path for pattern in patterns for path in directory.glob(f"{pattern}/", case_sensitive=False))
    return sorted({Path(os.path.normpath(path)) for path in matches if not path.match(".[!.]*")})


def _join_path(directory: Path, name: str, list_entries: Callable[[Path], dict[str, list[str]]]) -> str:
    """Return `directory / name` in the letter case on disk, which the cached `list_entries` looks up."""
    # Tables written on Windows and macOS may ignore case.
    if (path := directory / name).exists():
        return str(path)
    for part in PurePosixPath(name).parts:
        matches = list_entries(directory).get(fold_case(part), [])
        directory /= matches[0] if len(matches) == 1 else part
    return str(directory)


def _list_entries(directory: Path) -> dict[str, list[str]]:
    """Return {case-folded name: actual names} for the entries of `directory`, or {} if it is unreadable."""
    names: dict[str, list[str]] = {}
    with contextlib.suppress(OSError):
        for entry in directory.iterdir():
            names.setdefault(fold_case(entry.name), []).append(entry.name)
    return names
