"""The β values at which a sweep scores each task, mechanism and layer, including the cue's controls."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple, Self

from bioattn._core.presets import BetaGrid, Preset
from bioattn.attention.mechanisms.controls import Control
from bioattn.attention.mechanisms.mechanism import Mechanism, compute_default_betas
from bioattn.models.code_hash import hash_code
from bioattn.models.sites import Site
from bioattn.paradigms.paradigm import Paradigm


class CellKey(NamedTuple):
    """The names of one mechanism and of the layer at which it acts."""

    attention: str
    layer: str


class GridKey(NamedTuple):
    """The task and the cell that have one β grid."""

    task: str
    cell: CellKey


class BetaRequest(NamedTuple):
    """A β that one half of the trials requests for a grid. Only that half may choose it."""

    grid: GridKey
    beta: float
    half: int


@dataclass(frozen=True)
class BetaGrids:
    """The nonzero β values of every grid. A search over β derives new grids with `extend`."""

    initial: Mapping[GridKey, BetaGrid]
    max_betas: Mapping[GridKey, float]
    """The upper limit of each grid that may be extended. Other grids have no entry."""
    added: Mapping[GridKey, tuple[BetaRequest, ...]] = field(default_factory=dict)

    def get_betas(self, task: str, cell: CellKey) -> list[float]:
        """Return the sorted initial and added β values of the grid of `task` and a (mechanism, layer)."""
        key = GridKey(task, cell)
        return sorted({*self.initial[key], *(request.beta for request in self.added.get(key, ()))})

    def get_axis(self, task: str) -> list[float]:
        """Return the `beta` coordinate of a task's result: the sorted union of its grids, and 0."""
        return sorted({0.0}.union(*(self.get_betas(*key) for key in self.initial if key.task == task)))

    def extend(self, requests: Iterable[BetaRequest]) -> Self:
        """Return a copy that includes the requested β values."""
        added = dict(self.added)
        for request in requests:
            added[request.grid] = (*added.get(request.grid, ()), request)
        return replace(self, added=added)

    def count_scores_per_trial(self, paradigms: Sequence[Paradigm]) -> int:
        """Count the scores that the result allocates for one trial and seed, summed over tasks."""
        cell_count = len(self.initial) // len(paradigms)
        return cell_count * sum(
            len(self.get_axis(paradigm.name)) * len(paradigm.task.reads) * (len(paradigm.choices) or 1)
            for paradigm in paradigms
        )


def build_beta_grids(
    user_betas: Sequence[float],
    preset: Preset,
    paradigms: Sequence[Paradigm],
    mechanisms: Sequence[Mechanism],
    layers: Mapping[str, Sequence[Site]],
) -> BetaGrids:
    """Build a grid per task, mechanism and layer, from `user_betas`, else the task's β, else `preset`."""
    initial, max_betas = {}, {}
    for paradigm, mechanism, (layer, sites) in product(paradigms, mechanisms, layers.items()):
        key = GridKey(paradigm.name, CellKey(mechanism.name, layer))
        if user_betas:
            initial[key] = tuple(filter(None, user_betas))
            continue
        corpus, task_grid = paradigm.renderer.corpus, tuple(filter(None, paradigm.task.betas))
        detection_grid = (corpus.builtin and preset.built_in_betas.get(corpus.name)) or preset.detection_betas
        preset_grid = preset.choice_betas if paradigm.choices else detection_grid
        initial[key] = compute_default_betas(mechanism, task_grid or preset_grid, len(sites))
        # Only the preset's grids may be extended, and never past a mechanism's full strength, if it has one.
        if preset.extends_grids and not paradigm.task.betas:
            max_betas[key] = max(initial[key]) if mechanism.full_at_one else math.inf
    return BetaGrids(initial, max_betas)


def resolve_references(
    mechanisms: Sequence[Mechanism], betas: Sequence[float]
) -> tuple[list[Mechanism], dict[str, str]]:
    """Return the mechanisms with any missing reference appended, and each reference's name by control name.

    An observer cannot know that a cue is invalid, so a control that changes the cue cannot choose its own β.
    Its reference is the mechanism without the control, and is not appended if `betas` has one nonzero value.
    """
    resolved, references = list(mechanisms), {}
    for mechanism in mechanisms:
        if mechanism.control is None or type(mechanism.control).cue is Control.cue:
            continue
        reference = next((other for other in resolved if _is_reference(other, mechanism)), None)
        if reference is None and len(set(betas) - {0}) != 1:
            reference = Mechanism(mechanism.sources, mechanism.rule)
            if any(other.name == reference.name for other in resolved):
                reference.name = f"{mechanism.name}_valid"
            resolved.append(reference)
        if reference is not None:
            references[mechanism.name] = reference.name
    return resolved, references


def _is_reference(candidate: Mechanism, controlled: Mechanism) -> bool:
    """Return whether `candidate` has no control and the same sources and rule as `controlled`."""
    if candidate.control or candidate.source_name != controlled.source_name:
        return False
    first, second = ([*mechanism.sources, mechanism.rule] for mechanism in (candidate, controlled))
    return hash_code(first).content_hash == hash_code(second).content_hash
