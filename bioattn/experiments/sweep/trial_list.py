"""The test trials of each task, drawn from a corpus or listed in a stimulus table, and their batches."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from bioattn._core.cache_keys import hash_values
from bioattn._core.components import is_built_in
from bioattn._core.errors import InputError, format_option
from bioattn.corpora.stimulus_table import StimulusTable
from bioattn.models.backbone import Backbone
from bioattn.paradigms.conditions import MAX_CONDITIONS
from bioattn.paradigms.paradigm import Paradigm
from bioattn.paradigms.prerendered import build_table_trials, encode_table_answers
from bioattn.paradigms.tasks import Report
from bioattn.paradigms.trials import BOX_COLUMNS, Trials, sample_cluttered_trials

MAX_BALANCED_RATIO = 2
"""Report labels are imbalanced if one has more than this many times the test items of another."""
MACS_PER_BATCH = 6e11
"""Sizes a batch so that scoring one β at each layer takes a few seconds in any network."""


class Block(NamedTuple):
    """Consecutive trials of one cue in one condition."""

    trials: Trials
    answers: np.ndarray
    start: int  # the index of the first trial along the result's `trial` axis
    sequence_key: Hashable
    """Blocks of different tasks that have the same key are prefixes of one sequence of trials."""


class Batch(NamedTuple):
    """Trials that are scored and cached together. They have one cue and serve the same tasks."""

    trials: Trials
    trial_indices: dict[Paradigm, np.ndarray]
    """The indices of the trials along each task's `trial` axis."""


@dataclass(frozen=True, eq=False)
class TrialList:
    """The test trials of one task, in the layout of its result."""

    paradigm: Paradigm
    blocks: list[Block]
    conditions: pd.DataFrame
    """A row for each index along the `trial` axis, and a column for each factor."""
    factor_labels: dict[str, str]
    display_name: str
    notes: Sequence[str] = ()

    @property
    def distinct_answer_count(self) -> int:
        return len(np.unique(np.concatenate([block.answers for block in self.blocks])))

    @property
    def is_imbalanced(self) -> bool:
        """Whether some answers may be much more frequent than others, so that statistics must weight them."""
        task, items = self.paradigm.task, self.paradigm.renderer.corpus.items
        if self.blocks[0].trials.materials.cue_renderer or not is_built_in(task):
            return True
        if not isinstance(task, Report):
            return False
        counts = items["report"][items["split"] == "test"].value_counts()
        return bool(counts.max() > MAX_BALANCED_RATIO * counts.min())

    def validate_task(self, backbone: Backbone) -> None:
        """Raise an InputError if the task reads an output that `backbone` lacks, or has only one answer."""
        question = self.paradigm.question
        if missing := set(self.paradigm.task.reads.values()) - set(backbone.output_names):
            raise InputError(f"{question} reads the {min(missing)}, which {backbone.name} lacks")
        if self.distinct_answer_count < 2:
            remedy = f"cue more {format_option('categories')}"
            raise InputError(f"every trial of {question} has the same answer; {remedy}")

    def validate_and_hash_display(self) -> list[str]:
        """Render and check two trials of every condition, and return hashes of them with their answers."""
        display, blocks = self.paradigm.display, {block.start: block for block in self.blocks}.values()
        first, second = (np.concatenate([block.trials[:2].render() for block in blocks]) for _ in range(2))
        if not np.array_equal(first, second):
            raise InputError(
                f"the display {display.name} is nondeterministic: it renders the same trial in two ways; "
                "draw random values from canvas.rng"
            )
        if first.ndim == 4 and first.max() <= 1 and not is_built_in(display):
            raise InputError(
                f"the display {display.name} must give pixel values from 0 to 255; its pictures are almost "
                f"black, with a maximum of {first.max():g}"
            )
        return [hash_values(block.trials[:2].key, block.answers) for block in blocks]


def draw_trial_list(paradigm: Paradigm, cues: Sequence[str], trial_count: int, seed: int) -> TrialList:
    """Draw `trial_count` test trials for each cue in each condition of `paradigm`."""
    displays, labels, blocks = paradigm.conditions.displays, paradigm.conditions.factor_labels, []
    for cue in cues:
        start = 0
        for display in displays:
            for present, size in paradigm.count_trials_by_presence(trial_count).items():
                trials = sample_cluttered_trials(paradigm.renderer, display, "test", cue, size, present, seed)
                sequence_key = (cue, present, id(type(display)), repr(vars(display)))
                blocks.append(Block(trials, paradigm.encode_answers(trials), start, sequence_key))
                start += size
    values = {name: [display.condition(name) for display in displays] for name in labels}
    conditions = pd.DataFrame(values, range(len(displays)))
    conditions = conditions.loc[conditions.index.repeat(trial_count)]
    return TrialList(paradigm, blocks, conditions, labels, paradigm.display.name)


def build_table_trial_list(
    table: StimulusTable, paradigm: Paradigm, cues: Sequence[str], factors: Sequence[str]
) -> TrialList:
    """List the rows of `table` with one of `cues`. The values of the columns `factors` define conditions."""
    trials = build_table_trials(table, paradigm, table.assign_halves(factors))
    answers = encode_table_answers(table, paradigm)
    factor_values = table.extra_columns[list(factors)][np.isin(trials.cues, cues)]
    groups = [group for _, group in factor_values.groupby(list(factors))] if factors else [factor_values]
    if len(groups) > MAX_CONDITIONS:
        raise InputError(
            f"{' and '.join(factors)} make {len(groups)} conditions in {table.name}, past the limit of "
            f"{MAX_CONDITIONS}; name fewer columns with {format_option('conditions')}"
        )
    blocks, conditions = [], list[pd.DataFrame]()
    for group in groups:
        rows, start = group.index.to_numpy(), sum(map(len, conditions))
        has_both_halves = {0, 1} <= set(trials.half[rows])
        if not has_both_halves or (not paradigm.choices and len(set(answers[rows])) < 2):
            raise InputError(
                f"{table.name} has too few trials for {group.iloc[0].to_dict() or 'its task'}: a condition "
                "needs both answers of a yes/no task, and two stimuli that share neither a file nor a value "
                "of the column `group`; rename that column if it is a group of people"
            )
        rows_by_cue = [subset for cue in cues if len(subset := rows[trials.cues[rows] == cue])]
        blocks += [Block(trials[subset], answers[subset], start, subset[0]) for subset in rows_by_cue]
        # A condition spans as much of the `trial` axis as the cue that has the most trials in it.
        conditions.append(group.iloc[[0] * max(map(len, rows_by_cue))])
    notes = [f"The trials are those of the table {table.name}. Tuning and readouts are fitted on the data."]
    notes += table.stimuli.notes
    value_counts = table.extra_columns.drop(columns=list(factors)).nunique()
    if pooled_columns := list(value_counts.index[value_counts > 1]):
        notes.append(f"Trials are pooled over the table's columns {', '.join(pooled_columns)}.")
    if (decibels := 20 * np.log10(vars(trials.display)["amplitude"])) != 0:
        notes.append(f"All its sounds are played {decibels:+.1f} dB from their level in the files.")
    labels = {name: name.replace("_", " ") for name in factors}
    return TrialList(paradigm, blocks, pd.concat(conditions), labels, trials.display.name, notes)


def split_into_batches(trial_lists: Sequence[TrialList], cues: Sequence[str], model_macs: int) -> list[Batch]:
    """Split the trials into batches, ordered by `cues`, sized for `model_macs` multiply-accumulates."""
    batch_size = int(np.clip(MACS_PER_BATCH // max(1, model_macs), 16, 256))
    # Tasks that share a display share the batches in which the target is present.
    sequences: dict[Hashable, dict[Paradigm, Block]] = {}
    for trial_list in trial_lists:
        for block in trial_list.blocks:
            sequences.setdefault(block.sequence_key, {})[trial_list.paradigm] = block
    batches = []
    for blocks in sequences.values():
        trials = max((block.trials for block in blocks.values()), key=len)
        order = _compute_batch_order(trials)
        # Within each segment between two block lengths, the trials serve the same tasks.
        for first, last in pairwise(sorted({0, *(len(block.trials) for block in blocks.values())})):
            offsets = {task: block.start for task, block in blocks.items() if last <= len(block.trials)}
            batch_count = max(1, round((last - first) / batch_size))
            for start, stop in pairwise(np.linspace(first, last, batch_count + 1).astype(int).tolist()):
                rows = order[start:stop]
                batches.append(Batch(trials[rows], {task: offset + rows for task, offset in offsets.items()}))
    cue_indices = {cue: index for index, cue in enumerate(cues)}
    return sorted(batches, key=lambda batch: cue_indices[batch.trials.cue])


def _compute_batch_order(trials: Trials) -> np.ndarray:
    """Return the indices of `trials` in batch order: by content for a stimulus table, whatever its order."""
    if not trials.materials.cue_renderer:
        return np.arange(len(trials))
    rows = trials.materials.corpus.items.take(trials.items[:, 0]).reset_index(drop=True)
    return rows.sort_values(["digest", *BOX_COLUMNS, "id"]).index.to_numpy()
