"""The layout of the poster, and its TOML file: a title, and sections of panels with their conclusions."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn.experiments.config.toml import read_toml
from bioattn.output.poster.panel import Panel

DEFAULT_TITLE = "Attention as gain, layer by layer"
MAX_COLUMNS, MAX_ROWS = 4, 6
MAX_DEFAULT_RESULT_ROWS = 4


class Entry(NamedTuple):
    """A panel on the poster, with an optional sentence above it."""

    panel: Panel
    headline: str = ""


class Section(NamedTuple):
    """A titled group of panels, with one conclusion above them."""

    title: str
    conclusion: str
    entries: Sequence[Entry]


class Layout(NamedTuple):
    """The content of a poster, from top to bottom."""

    title: str
    subtitle: str
    sections: Sequence[Section]


def split_into_rows(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Wrap `entries`, in order, into rows of at most `MAX_COLUMNS` columns."""
    rows: list[list[Entry]] = [[]]
    for entry in entries:
        if entry.panel.width + sum(panel.width for panel, _ in rows[-1]) > MAX_COLUMNS:
            rows.append([])
        rows[-1].append(entry)
    return rows


def build_default_layout(introduction: Sequence[Panel], panels: Sequence[Panel]) -> Layout:
    """Return a layout of the `introduction` panels, then as many result `panels` as fit, by priority."""
    ranked = sorted(panels, key=lambda panel: panel.priority, reverse=True)
    rows = split_into_rows(list(map(Entry, ranked)))[:MAX_DEFAULT_RESULT_ROWS]
    results = [Section(f"Results ({number})", "", row) for number, row in enumerate(rows, 1) if row]
    method = Section("Method and stimuli", "", list(map(Entry, introduction)))
    return Layout(DEFAULT_TITLE, "", [method, *results])


def serialize_layout(layout: Layout) -> bytes:
    """Encode `layout` as a TOML file that `read_layout` accepts."""
    sections = [
        {"title": title, "conclusion": conclusion, "panels": {panel.name: text for panel, text in entries}}
        for title, conclusion, entries in layout.sections
    ]
    text = tomlkit.dumps({"title": layout.title, "subtitle": layout.subtitle, "section": sections})
    comment = "# Edit this, and give it to bioattn figures as --layout. poster-panels.csv lists the panels."
    return f"{comment}\n{text}".encode()


def read_layout(path: Path, panels: Mapping[str, Panel]) -> Layout:
    """Read and validate a layout file, which may refer to any of `panels` by name."""
    document = read_toml(path)
    try:
        _check_keys(document, ("title", "subtitle", "section"))
        if not isinstance(tables := document.get("section"), list) or not tables:
            raise InputError("a layout needs sections, each beginning with the line [[section]]")
        sections = [_parse_section(table, panels) for table in tables]
        if (row_count := sum(len(split_into_rows(section.entries)) for section in sections)) > MAX_ROWS:
            raise InputError(f"the panels take {row_count} rows, and the limit is {MAX_ROWS}")
        return Layout(_get_text(document, "title"), _get_text(document, "subtitle"), sections)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse_section(table: Any, panels: Mapping[str, Panel]) -> Section:
    """Parse a TOML `[[section]]` `table`, whose names (a list, or keys of headlines) index `panels`."""
    headlines = table.get("panels") if isinstance(table, dict) else None
    if not isinstance(headlines, list | dict) or not headlines:
        raise InputError('a section needs panels, as in panels = ["method", "stimuli"]')
    _check_keys(table, ("title", "conclusion", "panels"))
    if isinstance(headlines, list):
        headlines = dict.fromkeys(map(str, headlines), "")
    for name in headlines:
        if name not in panels:
            raise make_unknown_choice_error("panel", name, get_close_matches(name, panels, n=8, cutoff=0))
    entries = [Entry(panels[name], _get_text(headlines, name)) for name in headlines]
    return Section(_get_text(table, "title"), _get_text(table, "conclusion"), entries)


def _check_keys(table: Mapping[str, Any], valid_keys: Collection[str]) -> None:
    """Raise an InputError if the TOML `table` has a key that is not in `valid_keys`."""
    if unknown_keys := [key for key in table if key not in valid_keys]:
        raise make_unknown_choice_error("key", unknown_keys[0], valid_keys)


def _get_text(table: Mapping[str, Any], key: str) -> str:
    """Return the string at `key` of the TOML `table`, with whitespace collapsed, or "" if it is missing."""
    if not isinstance(text := table.get(key, ""), str):
        raise InputError(f"{key} takes text in quotes, not {text}")
    return " ".join(text.split())
