"""Read a table of ready-made stimuli, so that a model can run the trials that human participants ran."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from bioattn._core.errors import InputError, format_names, make_unknown_choice_error
from bioattn.corpora.corpus import ITEM_NOUNS, Corpus, Modality
from bioattn.corpora.decoding import validation
from bioattn.corpora.decoding.conversions import describe_conversions
from bioattn.corpora.discovery.csv_reader import Table, read_table
from bioattn.corpora.discovery.file_index import expand_path, get_file_modality
from bioattn.corpora.discovery.manifest import resolve_paths
from bioattn.corpora.labels import check_spelling, normalize_name
from bioattn.corpora.splitting.groups import compute_tie_ids
from bioattn.corpora.splitting.image_duplicates import get_aspect_ratio
from bioattn.corpora.splitting.recording_cuts import find_source_recordings
from bioattn.corpora.splitting.split import compute_shuffle_keys

_TRIAL_COLUMNS = ["cue", "answer", "group", "place"]
_BOUND_COLUMNS = {"vision": ["top", "bottom", "left", "right"], "audio": ["start", "stop"]}
"""The columns that locate the target, as pairs of a lower and an upper bound."""
_STOP_TOLERANCE_SECONDS = 0.05  # How far a rounded `stop` may exceed the duration of its clip.
_NUMBER_PATTERN = r"[-+−]?(?:(?:0|[1-9][0-9]*)(?:[.,][0-9]+)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
_THOUSANDS_PATTERN = r"[-+−]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_MISSING_VALUES = ["", "NA", "NaN", "nan", "None", "null", "undefined"]
"""An empty cell, as spreadsheets, R, MATLAB, Python and JavaScript write it."""
_JSPSYCH_COLUMNS = {"trial type", "trial index"}
_EXPORT_RUN_COLUMNS = ["task", "attention", "layer", "beta", "seed"]
"""`bioattn export` repeats each trial for every combination of these."""
_EXPORT_SCORE_COLUMNS = ["depth", "chosen", "response", "correct", "score", "weight", "trial", "half"]


@dataclass(frozen=True, eq=False)
class StimulusTable:
    """A validated table. `stimuli.items`, `trials` and `extra_columns` have one row per trial, in order."""

    name: str
    stimuli: Corpus
    """Test items whose `category` is the cue. Their `half` is a placeholder: see `assign_halves`."""
    trials: pd.DataFrame = field(repr=False)
    """`cue`, `answer`, `group`, `place` ("" if none), `top`, `bottom`, `left`, `right`, `start` and `stop`
    (NaN if none), and `line`. Rows that are connected by equal content or by groups share a `group`."""
    extra_columns: pd.DataFrame = field(repr=False)
    """The remaining columns, renamed to lower-case identifiers. Any of them can define conditions."""
    seed: int = 0

    def assign_halves(self, conditions: Sequence[str]) -> np.ndarray:
        """Return each trial's cross-fitting fold, 0 or 1, balanced by cue, answer and `conditions` columns.

        No group is divided. The result depends on the seed and the files' content, not on file names or row
        order. A condition's halves depend on another condition only through the groups that they share.
        """
        for name in conditions:
            if name not in self.extra_columns:
                raise make_unknown_choice_error("condition", name, self.extra_columns.columns)
            check_spelling(self.extra_columns[name].astype(str).set_axis(self.trials["line"]))
        labels = pd.concat([self.extra_columns[list(conditions)], self.trials[["answer", "cue"]]], axis=1)
        groups = self.stimuli.items["digest"].groupby(self.trials["group"]).transform("min").tolist()
        strata: dict[str, list[tuple[object, ...]]] = {}
        for group, stratum in zip(groups, labels.itertuples(index=False, name=None), strict=True):
            strata.setdefault(group, []).append(stratum)
        shuffle_keys = dict(zip(strata, compute_shuffle_keys(strata, str(self.seed)), strict=True))

        # Greedily add each group, largest first, to the half with fewer trials in its strata. If the counts
        # are equal, coarser strata decide: (condition, answer), and then the condition alone.
        depths = [len(conditions) + extra for extra in (2, 1, 0)]
        imbalance: Counter[tuple[object, ...]] = Counter()  # trials in half 1 minus trials in half 0
        halves = {}
        for group in sorted(strata, key=lambda group: (-len(strata[group]), shuffle_keys[group])):
            totals = [sum(imbalance[stratum[:depth]] for stratum in strata[group]) for depth in depths]
            halves[group] = int(totals < [0] * len(depths))
            for stratum in strata[group]:
                for depth in depths:
                    imbalance[stratum[:depth]] += 1 if halves[group] else -1
        return np.array([halves[group] for group in groups])


def load_stimulus_table(path: str | os.PathLike[str], corpus: Corpus, *, seed: int = 0) -> StimulusTable:
    """Read and validate a table of trials cued by categories of `corpus`. `seed` is for `assign_halves`."""
    path, bound_columns = expand_path(path), _BOUND_COLUMNS[corpus.modality]
    try:
        table, directory, notes = _read_trial_table(path)
        rows = _validate_trials(table, directory, corpus)
        extra_cells = table.cells.drop(columns=[table.file_column, *_TRIAL_COLUMNS], errors="ignore")
        trials = rows.join(_parse_bounds(rows, extra_cells.reindex(columns=bound_columns, fill_value="")))
        trials["group"] = _compute_group_names(rows, corpus.modality)
        conditions = _parse_conditions(extra_cells, bound_columns)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error

    items = rows[["id", "digest"]].assign(category=rows["cue"], split="test", half=0)
    if corpus.modality == "audio":
        items = items.assign(seconds=rows["seconds"], sex="")
    else:
        items = items.assign(aspect=rows["fingerprint"].map(get_aspect_ratio))
    stimuli = Corpus(
        path.stem,
        corpus.modality,
        items,
        validation.make_file_decoder(rows),
        category_word=corpus.category_word,
        aliases=corpus.aliases,
        notes=(*notes, *describe_conversions(rows)),
        fingerprints=dict(zip(rows["digest"], rows["fingerprint"], strict=True)),
    )
    if len(leaks := stimuli.items["id"][stimuli.recognise(corpus.remember(corpus.fit_items()))].unique()):
        raise InputError(
            f"{path}: some stimuli are copies or near copies of the fit items of {corpus.name}, on which "
            f"tuning and readouts are fitted; remove them from the table or the corpus: {format_names(leaks)}"
        )
    trials = trials.reindex(columns=[*_TRIAL_COLUMNS, *_BOUND_COLUMNS["vision"], *_BOUND_COLUMNS["audio"]])
    trials = trials.assign(line=trials.index).reset_index(drop=True)
    return StimulusTable(path.stem, stimuli, trials, conditions.reset_index(drop=True), seed)


def _read_trial_table(path: Path) -> tuple[Table, Path, list[str]]:
    """Return (table of the trial rows at `path`, base directory of their files, notes on skipped rows)."""
    table, directory = read_table(path), path.parent
    if table is not None and {*_EXPORT_RUN_COLUMNS, "stimulus", "cue", "trial"} <= set(table.cells):
        table.cells = _convert_export(table.cells)
        # An export keeps the paths of the original table, but is written to another directory.
        if not any((directory / name).exists() for name in table.cells[table.file_column]):
            directory = Path.cwd()
    if table is None or not {"cue", "answer"} <= set(table.cells):
        raise InputError("no header names the columns of the file, cue and answer, as in 'path,cue,answer'")
    is_trial = _find_trial_rows(table)
    if not is_trial.any():
        raise InputError("no row has a file, a cue and an answer")
    table.cells = table.cells[is_trial]
    note = f"Table rows skipped because they have no answer, such as instructions: {(~is_trial).sum()}."
    return table, directory, [] if is_trial.all() else [note]


def _convert_export(cells: pd.DataFrame) -> pd.DataFrame:
    """Reduce `cells`, a `bioattn export` table, to one row per trial with the original table's columns."""
    trials = cells[~cells.duplicated(["cue", "trial", "stimulus"])]
    trials = trials.drop(columns=[*_EXPORT_RUN_COLUMNS, *_EXPORT_SCORE_COLUMNS], errors="ignore")
    renamed = {"truth": "answer", "item 1": "group"}
    trials = trials.rename(columns={old: new for old, new in renamed.items() if new not in trials})
    return trials.replace(r"^'(?=[-=+@])", "", regex=True)  # The export escapes spreadsheet formulas.


def _find_trial_rows(table: Table) -> pd.Series:
    """Return a mask of the rows of `table` that are trials, not instructions, fixation or feedback.

    Those have no answer. A row that names a media file is a trial, so its missing answer is an error, except
    a jsPsych row with no cue either, because jsPsych logs every image that it shows under `stimulus`.
    """
    cells, file_column = table.cells, table.file_column
    is_missing = cells[[file_column, "cue", "answer"]].isin(_MISSING_VALUES)
    is_trial_file = cells[file_column].map(get_file_modality).notna() & (not set(cells) >= _JSPSYCH_COLUMNS)
    return ~(is_missing["answer"] & (is_missing[file_column] | (is_missing["cue"] & ~is_trial_file)))


def _validate_trials(table: Table, directory: Path, corpus: Corpus) -> pd.DataFrame:
    """Return the rows of `table` with `FileInfo`, resolving paths in `directory` and cues in `corpus`."""
    rows = table.cells.filter([table.file_column, *_TRIAL_COLUMNS])
    table.check_columns(rows.columns, required=[table.file_column, "cue", "answer"])
    rows = rows.reindex(columns=_TRIAL_COLUMNS, fill_value="").assign(id=rows[table.file_column])
    check_spelling(rows["group"])
    rows["place"] = rows["place"].replace(_MISSING_VALUES, "").map(normalize_name)

    categories = {}
    for line, cue in rows["cue"].drop_duplicates().items():
        try:
            categories[cue] = corpus.find_category(cue)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from error
    rows = resolve_paths(rows.assign(cue=rows["cue"].map(categories)), directory)
    for modality in map(get_file_modality, rows["path"]):
        if modality and modality != corpus.modality:
            raise InputError(f"the table lists {ITEM_NOUNS[modality]}, but {corpus.name} has none")
    rows = rows.join(validation.validate_files(rows["path"], corpus.modality))
    if problems := validation.get_problems(rows):
        raise validation.make_unusable_files_error("the table", problems, "repair them, or remove their rows")
    return rows


def _compute_group_names(rows: pd.DataFrame, modality: Modality) -> pd.Series:
    """Return each trial's group name: the lowest `group`, or else `id`, among the `rows` tied to it."""
    names = rows["group"].where(rows["group"] != "", rows["id"])
    cut_of = find_source_recordings(rows.assign(category="")) if modality == "audio" else ""
    tie_ids = compute_tie_ids(rows.assign(group=names, cut_of=cut_of))
    explicit_names = names.where(rows["group"] != "").astype("string").groupby(tie_ids).transform("min")
    return explicit_names.fillna(names.groupby(tie_ids).transform("min"))


def _parse_bounds(rows: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    """Parse `cells`, the target's box or time columns, to floats (NaN if empty) valid for trial `rows`."""
    bounds, names = cells.apply(_parse_numbers).astype(float), ", ".join(cells.columns)
    lower, upper = bounds.to_numpy()[:, 0::2], bounds.to_numpy()[:, 1::2]
    if "stop" in cells:
        maximum, unit = rows[["seconds"]].to_numpy() + _STOP_TOLERANCE_SECONDS, "seconds within the clip"
    else:
        maximum, unit = np.ones(1), "fractions of the image, from 0 at its top left to 1"
    has_bounds = ~cells.isin(_MISSING_VALUES).all(axis=1)
    is_valid = ((lower >= 0) & (lower < upper) & (upper <= maximum)).all(axis=1)
    if len(lines := rows.index[has_bounds & ~is_valid]):
        raise InputError(
            f"line {lines[0]}: {names} must all be empty, or be increasing pairs of {unit}; "
            f"got {cells.loc[lines[0]].tolist()}"
        )
    if len(lines := rows.index[has_bounds & (rows["place"] != "")]):
        raise InputError(f"line {lines[0]} has both a place and {names}; keep one or the other")
    return bounds


def _parse_conditions(table: pd.DataFrame, skipped_columns: list[str]) -> pd.DataFrame:
    """Return `table` without `skipped_columns`, with identifier headings and parsed numbers and bools."""
    columns, has_decimal_commas = {}, any(_has_decimal_mark(cells, ",") for _, cells in table.items())
    for heading, cells in table.drop(columns=skipped_columns, errors="ignore").items():
        name = "_".join(re.findall(r"\w+", str(heading)))
        name = name if name.isidentifier() else f"column_{name}"
        if name in columns:
            raise InputError(f"more than one column would be called {name}; rename {heading!r}")
        # 1,000 may be a thousand, and so may 1.000 in a table with decimal commas.
        is_ambiguous = any(
            cells.str.contains(mark, regex=False).any() and not _has_decimal_mark(cells, mark)
            for mark in (",." if has_decimal_commas else ",")
        )
        is_numeric = cells.str.fullmatch(_NUMBER_PATTERN).all() and not is_ambiguous
        columns[name] = _parse_numbers(cells) if is_numeric else cells
        if cells.str.lower().isin(["true", "false"]).all():
            columns[name] = cells.str.lower() == "true"
    return pd.DataFrame(columns, index=table.index)


def _has_decimal_mark(cells: pd.Series, mark: str) -> bool:
    """Return whether a number in `cells` has `mark` ("," or ".") where it cannot be a thousands separator."""
    marked = cells[cells.str.contains(mark, regex=False)]
    return bool((marked.str.fullmatch(_NUMBER_PATTERN) & ~marked.str.fullmatch(_THOUSANDS_PATTERN)).any())


def _parse_numbers(cells: pd.Series) -> pd.Series:
    """Parse numbers with a decimal point or comma. Any other cell becomes NaN."""
    return pd.to_numeric(cells.str.replace(",", ".").str.replace("−", "-"), errors="coerce")
