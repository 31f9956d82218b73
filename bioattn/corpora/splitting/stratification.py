"""Select a holdout set that is stratified by category and report label, and that separates no tied items."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from bioattn.corpora.splitting.groups import TIE_COLUMNS, compute_tie_ids

_MAX_DEFICIT_FRACTION = 0.5
"""A side is unbalanced if it lacks this fraction of its expected count of a report label."""
MinTieCounts = Mapping[str, tuple[int, int]]
"""By column, the minimum (retained, held out) number of ties of each label. An untied item is one tie."""
_ONE_TIE_PER_SIDE = {"category": (1, 1), "report": (1, 1)}


class Label(NamedTuple):
    """A value of the column `category` or `report`."""

    column: str
    value: str


def select_holdout(
    items: pd.DataFrame,
    fraction: float,
    min_tie_counts: MinTieCounts = _ONE_TIE_PER_SIDE,
    initial_mask: np.ndarray | None = None,
) -> np.ndarray:
    """Return a mask of the rows of `items` to hold out: about `fraction` of each category.

    Tied items stay together, as does a sitting unless that leaves a label below `min_tie_counts`. Rows must
    be shuffled, optionally within labels. `initial_mask`, a proposed holdout, is kept where these rules
    allow.
    """
    if items.empty:
        return np.zeros(0, bool)
    tie_ids = compute_tie_ids(items)
    sittings = items.get("sitting", pd.Series("", items.index)).fillna("")
    sittings = (items["category"] + "/" + sittings).where(sittings != "", "")
    columns = (*TIE_COLUMNS, "sitting")
    while True:
        block_ids = compute_tie_ids(items.assign(sitting=sittings), columns) if sittings.any() else tie_ids
        partition = _Partition(items.assign(block=block_ids, tie=tie_ids), fraction, min_tie_counts)
        mask = partition.solve(initial_mask)
        # Categories come first, because dividing their sittings may fix the report labels too.
        for column in items.filter(["category", "report"]):
            values = [label.value for label, _ in partition.find_deficits() if label.column == column]
            if (is_divisible := items[column].isin(values) & (sittings != "")).any():
                sittings = sittings.mask(items["category"].isin(items["category"][is_divisible]), "")
                break
        else:
            return mask


class _Partition:
    """Assigns blocks, the sets of rows that stay together, to side 0 (retained) or side 1 (held out)."""

    def __init__(self, items: pd.DataFrame, fraction: float, min_tie_counts: MinTieCounts) -> None:
        """Count the labels of each `block` and `tie` id in `items`. `fraction` is the share to hold out."""
        self.block_ids, self.min_tie_counts = items["block"].to_numpy(), min_tie_counts
        self.item_counts: dict[int, Counter[Label]] = defaultdict(Counter)  # by block
        self.tie_counts: dict[int, Counter[Label]] = defaultdict(Counter)  # by block
        self.blocks_by_label: dict[Label, list[int]] = defaultdict(list)
        for column in items.filter(["category", "report"]):
            tie_sizes = Counter(zip(*(items[key].tolist() for key in ("block", "tie", column)), strict=True))
            labels = {value: Label(column, value) for value in items[column].unique()}
            for (block, _, value), size in tie_sizes.items():
                if (label := labels[value]) not in self.item_counts[block]:
                    self.blocks_by_label[label].append(block)
                self.item_counts[block][label] += size
                self.tie_counts[block][label] += 1

        # A small category holds out a larger fraction to reach the minimum, if a block is left to retain.
        min_count = min_tie_counts["category"][1]
        self.fractions = {
            label: max(fraction, min_count / len(blocks)) if len(blocks) > min_count else fraction
            for label, blocks in self.blocks_by_label.items()
        }
        self.sides: dict[int, int] = {}  # by block
        self.side_tie_counts: tuple[Counter[Label], Counter[Label]] = (Counter(), Counter())

    def solve(self, initial_mask: np.ndarray | None) -> np.ndarray:
        """Return the mask of held-out rows, starting from the mask `initial_mask` if it splits no block."""
        if initial_mask is not None and (initial_mask == initial_mask[self.block_ids]).all():
            self._set_sides({block: int(initial_mask[block]) for block in self.item_counts})
        else:
            self._set_sides(self._assign_sequentially())
        if self._is_unbalanced():
            self._set_sides(self._balance_reports())
        for label, side in list(self.find_deficits()):
            self._fill_deficit(label, side)
        return np.array([self.sides[block] for block in self.block_ids.tolist()], bool)

    def find_deficits(self) -> Iterator[tuple[Label, int]]:
        """Yield each (label, side) below `min_tie_counts`, if the label has enough ties for both sides."""
        for label in filter(self._is_feasible, self.blocks_by_label):
            yield from ((label, side) for side in (0, 1) if self._count_surplus(label, side) < 0)

    def _assign_sequentially(self) -> dict[int, int]:
        """Return each block's side: 1 if holding it out brings its categories nearer their fractions."""
        # If the rows are sorted by report label, each label gets its fraction of a category to within a
        # block.
        visited: Counter[Label] = Counter()
        held_out: Counter[Label] = Counter()
        sides = {}
        for block, counts in self.item_counts.items():
            sizes = {label: size for label, size in counts.items() if label.column == "category"}
            visited.update(sizes)
            deficits = {label: self.fractions[label] * visited[label] - held_out[label] for label in sizes}
            sides[block] = int(sum(size * (deficits[label] - size / 2) for label, size in sizes.items()) > 0)
            if sides[block]:
                held_out.update(sizes)
        return sides

    def _is_unbalanced(self) -> bool:
        """Return whether the retained or held-out side has far fewer ties of a report label than expected."""
        # With few items per label, sequential assignment holds out the same labels from every category.
        reports = [label for label in self.blocks_by_label if label.column == "report"]
        totals = [sum(counts[label] for label in reports) for counts in self.side_tie_counts]
        for label in filter(self._is_feasible, reports):
            frequency = sum(counts[label] for counts in self.side_tie_counts) / sum(totals)
            for counts, total in zip(self.side_tie_counts, totals, strict=True):
                actual, expected = counts[label], frequency * total
                if not actual or actual <= min(expected - 1, (1 - _MAX_DEFICIT_FRACTION) * expected):
                    return True
        return False

    def _balance_reports(self) -> dict[int, int]:
        """Return each block's side, after swaps of single-label blocks per category to balance reports."""
        sides = dict(self.sides)
        queues: dict[Label, dict[Label, list[int]]] = defaultdict(lambda: defaultdict(list))
        deficits: dict[Label, float] = defaultdict(float)  # by report label, over the categories so far
        for block, counts in self.item_counts.items():
            if len(counts) == 2:
                category, report = counts
                queues[category][report].append(block)
        for by_report in queues.values():
            blocks = [block for queue in by_report.values() for block in queue]
            holdout_count = sum(sides[block] for block in blocks)
            sides |= dict.fromkeys(blocks, 0)
            quotas = {report: len(queue) * holdout_count / len(blocks) for report, queue in by_report.items()}
            for report, quota in quotas.items():
                deficits[report] += quota
            for _ in range(holdout_count):
                # Whole quotas come first, and the remainders go to the labels with the largest deficits.
                report = max(quotas, key=lambda key: (np.floor(quotas[key]), quotas[key] > 0, deficits[key]))
                sides[by_report[report].pop(0)] = 1
                quotas[report] -= 1
                deficits[report] -= 1
        return sides

    def _fill_deficit(self, label: Label, side: int) -> None:
        """Move blocks with `label` to `side` (1 is held out), smallest first, up to its minimum tie count."""
        candidates = [block for block in self.blocks_by_label[label] if self.sides[block] != side]
        candidates.sort(key=lambda block: self.item_counts[block].total())
        for move in (lambda block: self._try_swap(block, label), self._try_move):
            for block in candidates:
                if self._count_surplus(label, side) >= 0:
                    return
                if self.sides[block] != side:
                    move(block)

    def _try_swap(self, block: int, label: Label) -> None:
        """Swap `block` with the first suitable one of its category, on the other side, that lacks `label`."""
        category = next(iter(self.item_counts[block]))
        for other in self.blocks_by_label[category]:
            is_candidate = self.sides[other] != self.sides[block] and label not in self.item_counts[other]
            if is_candidate and self._try_move(block, other):
                return

    def _try_move(self, *blocks: int) -> bool:
        """Move `blocks` (ids) to the other side unless a label's deficit would grow. Return whether moved."""
        keys = [(label, side) for block in blocks for label in self.tie_counts[block] for side in (0, 1)]
        floors = {key: min(0, self._count_surplus(*key)) for key in keys if self._is_feasible(key[0])}
        self._flip_sides(blocks)
        if all(self._count_surplus(*key) >= floor for key, floor in floors.items()):
            return True
        self._flip_sides(blocks)
        return False

    def _flip_sides(self, blocks: tuple[int, ...]) -> None:
        """Move each of `blocks` (ids) from retained to held out or the reverse, and update the tie counts."""
        for block in blocks:
            self.side_tie_counts[self.sides[block]].subtract(self.tie_counts[block])
            self.sides[block] = 1 - self.sides[block]
            self.side_tie_counts[self.sides[block]].update(self.tie_counts[block])

    def _set_sides(self, sides: dict[int, int]) -> None:
        """Store `sides`, which maps block id to 0 (retained) or 1 (held out), and recount the ties."""
        self.sides, self.side_tie_counts = sides, (Counter(), Counter())
        for block, side in sides.items():
            self.side_tie_counts[side].update(self.tie_counts[block])

    def _count_surplus(self, label: Label, side: int) -> int:
        """Count ties (inseparable item sets) of `label` on `side` (0 kept, 1 held out), minus the minimum."""
        return self.side_tie_counts[side][label] - self.min_tie_counts[label.column][side]

    def _is_feasible(self, label: Label) -> bool:
        """Return whether `label` has enough ties for `min_tie_counts` on the retained and held-out sides."""
        return self._count_surplus(label, 0) + self._count_surplus(label, 1) >= 0
