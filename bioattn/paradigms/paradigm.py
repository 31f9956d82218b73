"""A paradigm combines a corpus, a display in all its conditions, and a task."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bioattn._core.components import resolve_component, wrap_component_errors
from bioattn._core.errors import InputError, format_option, make_unknown_choice_error
from bioattn._core.presets import MODALITIES
from bioattn._core.registry import TASKS
from bioattn.corpora import Corpus
from bioattn.paradigms.conditions import Conditions, choose_display
from bioattn.paradigms.display import Display
from bioattn.paradigms.item_sampler import Split
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.paradigms.tasks import Task
from bioattn.paradigms.trials import Trials, concatenate_trials, sample_cluttered_trials


class Paradigm:
    """A validated task and display on a corpus, which samples trials and encodes their answers.

    `task` and `display` may be names, `module:name` references, classes or instances. `factors` has lists of
    values to vary, and `fit_in` names the factors for whose every value a mechanism is fitted separately.
    """

    def __init__(
        self,
        renderer: StimulusRenderer,
        task: Any = "detection",
        display: Any = None,
        factors: Mapping[str, Sequence[Any]] | None = None,
        fit_in: Sequence[str] = (),
    ) -> None:
        self.renderer, corpus = renderer, renderer.corpus
        task = resolve_component(Task, task, TASKS)
        with wrap_component_errors(task):
            self.task: Task = task.settle(corpus)
            self.name, self.question = self.task.name, self.task.question(corpus)
            self.conditions = resolve_conditions(corpus, display, factors, self.task)
            self.display = self.conditions.standard
            self.choices = tuple(map(str, self.task.offer(corpus, self.display)))
        self._validate_task()
        self.chance = 1 / (len(self.choices) or 2)
        for name in set(fit_in) - set(self.conditions.factor_labels):
            choices = self.conditions.factor_labels or ["the factors that the run varies"]
            raise make_unknown_choice_error(f"factor for {format_option('fit_in')}:", name, choices)
        self._fit_in = fit_in
        self._fit_paradigms: dict[tuple[Any, ...], Paradigm] = {}
        for condition in self.conditions.displays if fit_in else ():
            values = {name: getattr(condition, name) for name in fit_in}
            self._fit_paradigms[tuple(values.values())] = paradigm = copy.copy(self)
            paradigm.display = self.conditions.build_display(values).settle(corpus, self.conditions.displays)

    def _validate_task(self) -> None:
        """Raise an InputError if an attribute of the task, which may be a user's class, is invalid."""
        task, name, choices = self.task, type(self.task).__name__, self.choices
        if len(set(choices)) < len(choices) or len(choices) == 1:
            raise InputError(f"{name} needs two or more different choices, or none for yes/no; got {choices}")
        if task.fitted_on not in (valid_values := ("items", "places", "clutter")):
            raise make_unknown_choice_error("fitted_on", task.fitted_on, valid_values)
        if "score" not in task.reads:
            raise InputError(f'{name}.reads must contain "score"; got {list(task.reads)}')
        if not 0 <= (task.absent or 0) < 1:
            raise InputError(f"{name}.absent must be in [0, 1); got {task.absent}")

    def get_fit_paradigm(self, display: Display) -> Paradigm:
        """Return the paradigm in which to fit mechanisms that are then tested in the condition `display`."""
        return self._fit_paradigms.get(tuple(getattr(display, name) for name in self._fit_in), self)

    @property
    def fit_condition_count(self) -> int:
        """The number of times that a mechanism is fitted for each cue."""
        return len(self._fit_paradigms) or 1

    def count_trials_by_presence(self, trial_count: int) -> dict[bool, int]:
        """Return {whether the target is present: its share of `trial_count`}, omitting counts of zero."""
        default_fraction = 0 if self.choices else 0.5
        absent_count = int(trial_count * (default_fraction if self.task.absent is None else self.task.absent))
        counts = {True: trial_count - absent_count, False: absent_count}
        return {present: count for present, count in counts.items() if count}

    def sample_trials(
        self, split: Split, cue: str, count: int, seed: int, display: Display | None = None
    ) -> Trials:
        """Sample `count` trials of category `cue`, target-present first, in `display` or the standard one."""
        blocks = [
            sample_cluttered_trials(self.renderer, display or self.display, split, cue, size, present, seed)
            for present, size in self.count_trials_by_presence(count).items()
        ]
        return concatenate_trials(blocks)

    def encode_answers(self, trials: Trials) -> np.ndarray:
        """Return the (trial,) correct answers: indices into `choices` or, for a yes-or-no task, booleans."""
        with wrap_component_errors(self.task):
            answers = np.asarray(self.task.answers(trials))
        if answers.shape != (len(trials),):
            raise InputError(
                f"{self.question} needs an answer for each of {len(trials)} trials; got shape {answers.shape}"
            )
        choices = self.choices or (False, True)
        codes = pd.Index(choices, dtype=object).get_indexer(answers.astype(str if self.choices else object))
        if not self.choices and answers.dtype.kind in "iuf":
            codes = np.select([answers == 0, answers == 1], [0, 1], -1)
        if (codes < 0).any():
            raise make_unknown_choice_error(f"answer to {self.question}:", answers[codes.argmin()], choices)
        return codes if self.choices else codes.astype(bool)


def resolve_conditions(
    corpus: Corpus, display: Any, factors: Mapping[str, Sequence[Any]] | None = None, task: Task | None = None
) -> Conditions:
    """Expand `display` (by default the task's, corpus's or modality's) over `factors`, {field: values}."""
    defaults = (task and task.display, corpus.usual_display, MODALITIES[corpus.modality].display)
    display = choose_display(display, list(filter(None, defaults)), corpus.modality, factors or {})
    return Conditions.from_display(display, corpus, factors or {})
