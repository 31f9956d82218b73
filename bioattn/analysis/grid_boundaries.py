"""Find the βs that a sweep must still score because the optimum may lie outside a grid."""

from typing import NamedTuple

import xarray as xr

from bioattn.analysis.cell import iter_cells
from bioattn.analysis.conditions import split_conditions


class GridExtension(NamedTuple):
    """A β that one half of the trials requests. Only that half may select it, since the other scores it."""

    attention: str
    layer: str
    beta: float
    half: int


def find_grid_extensions(task: xr.Dataset) -> set[GridExtension]:
    """Return the unscored βs that a half of any condition adds to a grid. Cue controls add none."""
    return {
        GridExtension(cell.attention, cell.layer, beta, half)
        for _, subset in split_conditions(task)
        for cell in iter_cells(subset)
        if not (cell.at_chance or cell.reference_name)
        for half in (0, 1)
        for beta in cell.extend_grid(half).missing_betas
    }
