"""The hot path: score one set of stimuli under many modulations without repeating work.

1. The unattended pass runs once, and each modulation branches from it at its own site.
2. The convolution after a gain is linear in β, so `NextConvolution` computes it twice and not once per β.
3. The final dense layers process hundreds of branches in one batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from bioattn._core.precision import enforce_strict_arithmetic
from bioattn.models.backbone import Outputs
from bioattn.models.engine.eager_executor import EagerExecutor, PassState
from bioattn.models.engine.graph_executor import GraphExecutor, NextConvolution
from bioattn.models.sites import Site
from bioattn.models.tracing.hooks import Edit

DENSE_BATCH_SIZE = 256


class Modulation(Protocol):
    """An edit of variable strength β at a site, for a set of trials: the engine's view of attention."""

    @property
    def site(self) -> Site: ...

    @property
    def point(self) -> str:
        """The point of the pass that it edits: the site's output or the site's input."""

    @property
    def slope(self) -> Tensor | None:
        """s, if the edit is exactly a multiplication by max(0, 1 + βs), and otherwise None."""

    def __call__(self, activity: Tensor, beta: float) -> Tensor:
        """Return the batch `activity` at `point`, modulated with strength `beta`."""

    def __getitem__(self, trials: slice | np.ndarray) -> Self:
        """Restrict the modulation to a subset of its trials."""


def build_edits(modulations: Iterable[Modulation], beta: float) -> dict[str, Edit]:
    """Bind `beta` to each modulation, and key the resulting edits by point."""
    return {modulation.point: partial(modulation, beta=beta) for modulation in modulations}


@dataclass(frozen=True, eq=False)
class Branch:
    """Modulations applied together, in order of depth, at each of `betas`. `Branch()` is unattended."""

    modulations: Sequence[Modulation] = ()
    betas: Sequence[float] = (0.0,)


PassKey = tuple[Branch, float]
Scores = dict[PassKey, np.ndarray]
ReadOutputs = Callable[[Outputs], Tensor]


def score_branches(
    executor: EagerExecutor, stimuli: np.ndarray, branches: Sequence[Branch], read: ReadOutputs
) -> Scores:
    """Return {(branch, β): `read(outputs)`, one row per stimulus} for each of `branches` at each of its β."""

    @torch.no_grad()
    @enforce_strict_arithmetic()  # `NextConvolution` and the readouts run outside `executor.use_precision`
    def score_all() -> Scores:
        scores: dict[PassKey, list[Tensor]] = defaultdict(list)
        pending: list[tuple[PassKey, PassState, int]] = []

        def finish_pending() -> None:
            """Run the final dense layers on all `pending` passes at once, and append to `scores`."""
            keys, states, row_counts = zip(*pending, strict=True)
            for key, rows in zip(keys, read(executor.finish(states)).split(row_counts), strict=True):
                scores[key].append(rows)
            pending.clear()

        for rows in executor.split_batches(len(stimuli)):
            row_count = rows.stop - rows.start
            for key, state in _run_branches(executor, executor.start(stimuli[rows]), branches, rows):
                pending.append((key, state, row_count))
                if len(pending) * row_count >= DENSE_BATCH_SIZE:
                    finish_pending()
        if pending:
            finish_pending()
        return {key: torch.cat(batches).cpu().numpy() for key, batches in scores.items()}

    return executor.retry_on_out_of_memory(score_all)


def _run_branches(
    executor: EagerExecutor, trunk: PassState, branches: Sequence[Branch], rows: slice
) -> Iterator[tuple[PassKey, PassState]]:
    """Yield ((branch, β), pass before the dense layers) from `trunk`, the trials `rows` run unattended."""

    def get_branching_order(branch: Branch) -> tuple[int, bool, str]:
        """Return a sort key by the depth of `branch`'s first edit, with a site's input before its output."""
        first = branch.modulations[0]
        return first.site.order, first.point == first.site.point, first.point

    attended = sorted((branch for branch in branches if branch.modulations), key=get_branching_order)
    for point, group in groupby(attended, lambda branch: branch.modulations[0].point):
        trunk = executor.advance(trunk, point)  # from one branching point to the next
        shortcut: NextConvolution | None = None
        for branch in group:
            first, *later = (modulation[rows] for modulation in branch.modulations)
            slope = first.slope
            if slope is not None and slope[0].numel() != slope.shape[1]:
                slope = None  # the shortcut needs a gain that is constant over space
            if slope is not None and not shortcut and isinstance(executor, GraphExecutor):
                shortcut = executor.find_next_convolution(trunk)
            if slope is not None and shortcut:
                states, remaining = shortcut.apply_gain(first, slope, branch.betas), later
            else:
                states, remaining = (trunk for _ in branch.betas), [first, *later]
            for beta, state in zip(branch.betas, states, strict=True):
                yield (branch, beta), executor.resume(state, build_edits(remaining, beta))
        if shortcut:
            trunk = shortcut.apply_no_gain()
    for branch in branches:
        if not branch.modulations:
            yield (branch, 0.0), executor.resume(trunk, {})
