"""The base class of tasks, and the built-in detection and readout tasks."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bioattn._core.components import Component
from bioattn._core.errors import InputError, format_option
from bioattn.corpora import Corpus
from bioattn.paradigms.display import Display
from bioattn.paradigms.trials import Trials


class Task(Component):
    """A question about every trial. Subclass it, implement `answers`, and set any `choices`.

    A linear readout of the network is fitted to the answers on unattended fit items, for each cue.

    Attributes:
        choices: The possible answers. With none, the default, the question is yes or no, and is scored as
            detection is: with AUC, d′ and the threshold-only baseline.
        absent: The fraction of trials without the target. By default half for yes or no, and otherwise none.
        fitted_on: What the readout is fitted on: `items`, each alone and whole (the default); `places`, each
            alone in one of the display's places; or `clutter`, for a question about several items.
        display: The default display, or its name. By default, the corpus's default display.
        betas: The grid of β for tuning at one layer. By default, the preset's.
        reads: The network output that is read for each score variable: `features` or, for pictures, `map`. By
            default there is one, `score`, from the features.
        asks_place: Whether a spatial cue would reveal the answer, and so is rejected. False by default.

    Examples:
        >>> class Parity(Task):
        ...     choices = ("even", "odd")
        ...
        ...     def answers(self, trials):
        ...         return np.where(trials.labels("report")[:, 0].astype(int) % 2, "odd", "even")
        >>> Parity().name
        'parity'
    """

    choices: Sequence[str] = ()
    absent: float | None = None
    fitted_on: str = "items"
    display: Any = None
    betas: Sequence[float] = ()
    reads: Mapping[str, str] = {"score": "features"}
    asks_place: bool = False

    @abstractmethod
    def answers(self, trials: Trials) -> Any:
        """Return the correct answer for each trial.

        Args:
            trials: Their `cues`, `present`, `labels(column)` and `places` describe each trial. Unless the
                readout is fitted on clutter, some trials have one item only.

        Returns:
            For each trial, one of the choices, or True or False if there are none.
        """

    def settle(self, corpus: Corpus) -> "Task":
        """Resolve any attributes that depend on the corpus. By default, none do.

        Args:
            corpus: The corpus of the items.

        Returns:
            The task to use.
        """
        return self

    def offer(self, corpus: Corpus, display: Display) -> Sequence[str]:
        """List the choices. Override this if they depend on the corpus or the display.

        Args:
            corpus: The corpus of the items.
            display: The display in its standard condition.

        Returns:
            By default, `choices`.
        """
        return self.choices

    def question(self, corpus: Corpus) -> str:
        """Return the task's label in tables and figures.

        Args:
            corpus: The corpus of the items.

        Returns:
            By default, its name.
        """
        return self.name.replace("_", " ")


class Detection(Task):
    """Detect whether the cued category is present."""

    def answers(self, trials: Trials) -> np.ndarray:
        """Return, for each trial, whether the cued category is present."""
        return trials.present

    def question(self, corpus: Corpus) -> str:
        """Return the task's label in tables and figures, such as "speaker detection"."""
        return f"{corpus.category_word} detection"


class Report(Task):
    """Report the target's second label, such as the cued speaker's digit or the cued grating's colour."""

    name = "readout"
    display = "array"

    def settle(self, corpus: Corpus) -> Task:
        """Return this task, or a `Position` task if the items of `corpus` have no report label."""
        return self if corpus.report_word else Position()

    def offer(self, corpus: Corpus, display: Display) -> list[str]:
        """Return the answer choices: the sorted report labels of `corpus`, which must all have fit items."""
        choices = sorted(corpus.items["report"].unique())
        if missing_choices := set(choices) - set(corpus.fit_items()["report"]):
            raise InputError(f"no fit item has the {corpus.report_word} {', '.join(sorted(missing_choices))}")
        return choices

    def answers(self, trials: Trials) -> np.ndarray:
        """Return the report label of each trial's target."""
        return trials.labels("report")[:, 0]

    def question(self, corpus: Corpus) -> str:
        """Return the task's label in tables and figures, such as "digit readout"."""
        return f"{corpus.report_word} readout"


class Position(Task):
    """Report the place that contains the cued category, with a readout that is blind to category."""

    name = "readout"
    display = "array"
    fitted_on = "places"
    reads = {"score": "map", "score_features": "features"}  # noqa: RUF012
    asks_place = True

    def offer(self, corpus: Corpus, display: Display) -> list[str]:
        """Return the answer choices: the place names of `display`. Raise an InputError if it has none."""
        if not display.places:
            raise InputError(
                f"readout on {corpus.name} needs a second label, such as the word spoken, or places, "
                f"as with {format_option('display', 'array')}; or use {format_option('task', 'detection')}"
            )
        return list(display.places)

    def answers(self, trials: Trials) -> np.ndarray:
        """Return the name of the target's place in each trial."""
        return trials.places[:, 0]

    def question(self, corpus: Corpus) -> str:
        """Return the task's label in tables and figures."""
        return "position readout"
