"""Controls: manipulations of a mechanism that test what its effect depends on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bioattn._core.components import Component, copy_component, wrap_component_errors
from bioattn._core.errors import InputError
from bioattn.attention.mechanisms.module_adapter import ModuleSource
from bioattn.attention.mechanisms.source import Source
from bioattn.paradigms.trials import Trials


class Control(Component):
    """A change to a mechanism's cue or to its f. Subclass it and write `cue` or `pattern`.

    Attributes:
        by_trial: Whether it depends on what a trial shows and not only on its cue. False by default.
        is_random: Whether it uses `rng`, so that the seed changes it. False by default.

    Examples:
        >>> class Rolled(Control):
        ...     def pattern(self, f, rng):
        ...         return f.roll(1, dims=1)
    """

    by_trial = False
    is_random = False

    def cue(self, trials: Trials, rng: np.random.Generator) -> Trials:
        """Change the cues that the mechanism receives. By default they are unchanged.

        Args:
            trials: Trials that all have the same cue.
            rng: A generator that is reset to the run's seed for every call.

        Returns:
            The same trials with other cues, from `trials.with_cues`.
        """
        return trials

    def pattern(self, f: Tensor, rng: np.random.Generator) -> Tensor:
        """Change the pattern f. By default it is unchanged.

        Args:
            f: (trial, channel, row, column), in which any axis may have length 1.
            rng: A generator that is seeded by the run's seed, the site and the cue for every call.

        Returns:
            A tensor of the same shape.
        """
        return f

    def adapt(self, sources: Sequence[Source]) -> Sequence[Source]:
        """Change the mechanism's sources, or raise an InputError if the control does not apply to them.

        Args:
            sources: The sources whose f are summed, or the one module.

        Returns:
            The sources to use; by default, `sources`.
        """
        source, changes_pattern = sources[0], type(self).pattern is not Control.pattern
        if isinstance(source, ModuleSource) and (self.by_trial or changes_pattern):
            raise InputError(
                f"the module {source.name} takes the controls uncued and wrong-cue; got {self.name}"
            )
        return sources


def apply_cue_control(control: Control | None, trials: Trials, seed: int) -> Trials:
    """Return `trials` with the cues that a mechanism receives under `control`."""
    if control is None:
        return trials
    with wrap_component_errors(control):
        recued_trials = control.cue(trials, np.random.default_rng(seed))
    if not isinstance(recued_trials, Trials) or not np.array_equal(recued_trials.items, trials.items):
        raise InputError(f"the control {control.name} must give the same trials, from trials.with_cues")
    return recued_trials


class Shuffled(Control):
    """Tests whether it matters which unit gets which value of f."""

    is_random = True

    def pattern(self, f: Tensor, rng: np.random.Generator) -> Tensor:
        """Permute `f` across the channels and positions that it varies over, identically in all trials."""
        return torch.empty_like(f).copy_(f.flatten(1)[:, rng.permutation(f[0].numel())].view(f.shape))


class Negated(Control):
    """Replaces f by −f."""

    def pattern(self, f: Tensor, rng: np.random.Generator) -> Tensor:
        """Return −f, which suppresses the units that `f` enhances."""
        return -f


class WrongCue(Control):
    """Cues another category and, for spatial attention, a distractor's location."""

    name = "wrong-cue"
    is_random = True

    def cue(self, trials: Trials, rng: np.random.Generator) -> Trials:
        """Return `trials` cued with the preceding category in a random order, and with an uncued item."""
        # In corpus order, adjacent categories are often similar: orientations 20° apart, related wnids.
        corpus = (trials.materials.cue_renderer or trials.materials).corpus
        categories = rng.permutation(corpus.categories).tolist()
        return trials.with_cues(categories[categories.index(trials.cue) - 1], item=_get_uncued_item(trials))


class Swapped(Control):
    """Cues each trial with the category of its first distractor."""

    by_trial = True

    def cue(self, trials: Trials, rng: np.random.Generator) -> Trials:
        """Return `trials` with each one cued for an item that was not cued, and for that item's category."""
        if trials.items.shape[1] < 2:
            raise InputError("the control swapped needs trials that have a known distractor")
        item = _get_uncued_item(trials)
        return trials.with_cues(trials.labels("category")[:, item], item)


def _get_uncued_item(trials: Trials) -> int:
    """Return an uncued column of `trials.items`: 1, the first distractor, or 0 if a distractor is cued."""
    return 0 if trials.cued_item else 1


class Uncued(Control):
    """Fits a single module for all cues, as the modules' original papers do."""

    def adapt(self, sources: Sequence[Source]) -> Sequence[Source]:
        """Return a list with a copy of the module `sources[0]` that is fitted once for all cues, or raise."""
        if not isinstance(sources[0], ModuleSource):
            raise InputError(f"the control uncued is for modules; got {sources[0].name}")
        return [copy_component(sources[0], per_cue=False)]


class OneKey(Control):
    """Removes the second key projection from Double Attention, which leaves plain window attention."""

    name = "one-key"

    def adapt(self, sources: Sequence[Source]) -> Sequence[Source]:
        """Return a list with a copy of Double Attention, `sources[0]`, without its second key, or raise."""
        if sources[0].name != "da":
            raise InputError(f"the control one-key is for da; got {sources[0].name}")
        return [copy_component(sources[0], second_key=False)]
