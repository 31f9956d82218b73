"""Read a delimited table of files with the `csv` module, keeping line numbers for error messages."""

import contextlib
import csv
import gzip
import io
import itertools
import re
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from bioattn._core.errors import InputError, format_names
from bioattn.corpora.discovery.file_index import get_file_modality
from bioattn.corpora.labels import normalize_name

FILE_HEADINGS = {"path", "file", "filename", "file name", "filepath", "file path", "slice file name"}
_FALLBACK_FILE_HEADING = "stimulus"
"""The file column of jsPsych's tables and of `bioattn export`. Beside another file column, it is a label."""
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50
_COMMON_VOICE_PREFIX = "client_id\t"
"""The start of Common Voice's tables, whose quotation marks are text unless they enclose a line break."""


@dataclass
class Table:
    """The rows under the header of a table."""

    cells: pd.DataFrame  # Strings, indexed by line number and by the `normalize_name` of each heading.
    file_column: str
    open_quote_lines: dict[str, int]
    """For each column, the first line on which a stray quotation mark makes its value ambiguous."""

    def check_columns(self, columns: Iterable[str], required: Collection[str]) -> None:
        """Raise an InputError if `columns` have stray quotes, or the `required` columns have empty cells."""
        for column in columns:
            cells = self.cells[column]
            if line := self.open_quote_lines.get(column):
                raise InputError(f"line {line}: a quotation mark is left open, so {column} is ambiguous")
            if len(lines := cells.index[cells.str.contains("\n")]):
                raise InputError(f"line {lines[0]}: {column} has a line break; check its quotation marks")
            if column in required and len(lines := cells.index[cells == ""]):
                raise InputError(f"no {column} on line {format_names(lines)}")


class _Row(NamedTuple):
    line: int
    cells: list[str]
    has_stray_quote: bool


def find_column(candidates: Collection[str], header: Iterable[str], remedy: str) -> str:
    """Return the cell of `header` in `candidates`, or "". If several, raise an error advising `remedy`."""
    matches = [heading for heading in header if heading in candidates]
    if len(matches) > 1:
        raise InputError(f"cannot choose between the columns {' and '.join(matches)}; {remedy}")
    return matches[0] if matches else ""


def read_table(path: Path) -> Table | None:
    """Read the table whose header is the first row to name a file column, or return None if no row does."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            text = unicodedata.normalize("NFC", file.read())
    except UnicodeDecodeError as error:
        raise InputError("not UTF-8 text; save it as CSV UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot be read: {error}") from error
    if "\0" in text:
        raise InputError("not plain text; save it as CSV UTF-8")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # jsPsych stores recordings in cells
    for delimiter in _DELIMITERS:
        # `csv` skips the spaces before an opening quotation mark, but rejects those after a closing one.
        lines = io.StringIO(re.sub(rf'" +(?=[{delimiter}\n]|$)', '"', text)).readlines()
        header: list[str] = []
        for row in itertools.islice(_parse_rows(lines, delimiter), _MAX_TITLE_ROWS):
            headings = list(map(normalize_name, row.cells))
            file_headings = FILE_HEADINGS if header else {*FILE_HEADINGS, _FALLBACK_FILE_HEADING}
            # A row that names a media file is data, even if its label is "file".
            is_data = any(map(get_file_modality, row.cells))
            if not is_data and sum(map(bool, headings)) > 1 and not file_headings.isdisjoint(headings):
                header = headings  # A title can resemble a header, so the next row is tested too.
            elif header:
                return _parse_table(header, lines, delimiter, row.line)
        if header:
            raise InputError("no rows under the header")
    return None


def _parse_table(header: list[str], lines: list[str], delimiter: str, first_line: int) -> Table:
    """Parse `lines` from the 1-based `first_line` into a table, checking row widths against `header`."""
    columns = [heading for heading in header if heading]
    if repeated := {heading for heading in columns if columns.count(heading) > 1}:
        raise InputError(f"more than one column is named {format_names(sorted(repeated))}")
    records: dict[int, list[str]] = {}
    open_quote_lines: dict[str, int] = {}
    candidates = {"path"} if "path" in header else FILE_HEADINGS
    file_column = find_column(candidates, header, "rename one of them to 'path'") or _FALLBACK_FILE_HEADING
    width, file_index = len(header), header.index(file_column)
    for line, cells, has_stray_quote in _parse_rows(lines, delimiter, first_line, width, file_index):
        if has_stray_quote:
            if any(cells[width:]) or any(header[len(cells) :]):
                raise _make_quote_error(line)
            for heading, cell in zip(header, cells, strict=False):
                if cell.count('"') % 2 or (cell.startswith('"') and cell.endswith('"')):
                    open_quote_lines.setdefault(heading, line)
        if any(cells[width:]):
            raise InputError(f"line {line} has more cells than the header; quote any that has the separator")
        # Concatenated tables repeat the header.
        if normalize_name(cells[0]) != header[0] or list(map(normalize_name, cells)) != header:
            records[line] = (cells + [""] * width)[:width]
    return Table(pd.DataFrame(records.values(), [*records], header)[columns], file_column, open_quote_lines)


def _parse_rows(
    lines: list[str], delimiter: str, line: int = 1, width: int = 0, file_index: int = 0
) -> Iterator[_Row]:
    """Yield the non-empty rows of `lines` from the 1-based `line` on, with their cells stripped.

    A stray quotation mark would make `csv` merge the cells and rows up to the next mark, so a line that has
    one is split at every delimiter instead. The header's cell count `width` (0 until it is known) and
    `file_index`, the index of its file column, serve to detect two stray marks that pair up.
    """
    is_common_voice = bool(lines) and lines[0].startswith(_COMMON_VOICE_PREFIX)
    while line <= len(lines):
        cells, line_count, has_stray_quote = lines[line - 1].split(delimiter), 1, False
        if '"' in lines[line - 1]:
            remaining_lines = map(lines.__getitem__, range(line - 1, len(lines)))
            reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
            parsed: list[str] = []
            with contextlib.suppress(csv.Error):
                parsed = next(reader)
            has_merged_rows = width > 0 and _has_quoted_row(parsed, delimiter, file_index)
            if has_merged_rows and delimiter != "\t":
                raise _make_quote_error(line)
            # Typed text contains no tabs, so a quoted tab is a delimiter if that completes the row.
            has_merged_cells = delimiter == "\t" and len(parsed) < len(cells) == width
            has_stray_quote = not parsed or has_merged_rows or has_merged_cells
            if not has_stray_quote and (reader.line_num > 1 or not is_common_voice):
                cells, line_count = parsed, reader.line_num
        if any(cells := [cell.strip() for cell in cells]):
            yield _Row(line, cells, has_stray_quote and not is_common_voice)
        line += line_count


def _has_quoted_row(cells: list[str], delimiter: str, file_index: int) -> bool:
    """Return whether a line inside a quoted cell would name a media file in column `file_index`."""
    texts = [delimiter * index + cell for index, cell in enumerate(cells) if "\n" in cell]
    rows = [line.split(delimiter) for text in texts for line in text.split("\n") if delimiter in line]
    return any(get_file_modality(row[file_index].strip('" ')) for row in rows if file_index < len(row))


def _make_quote_error(line: int) -> InputError:
    """Return the error for an unbalanced quotation mark on line number `line` of a table."""
    return InputError(
        f"line {line}: a quotation mark is left open, or encloses only part of a cell; "
        "remove it, or quote the whole cell and double the marks in it"
    )
