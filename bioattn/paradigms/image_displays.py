"""Displays of images: a superposition and a search array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Self

import numpy as np

from bioattn.paradigms.display import Box, Canvas, Display, Place, factor

if TYPE_CHECKING:
    from bioattn.corpora import Corpus

QUADRANTS = ("top left", "top right", "bottom left", "bottom right")


@dataclass(frozen=True)
class Merged(Display):
    """The pixel mean of two pictures."""

    modality = "vision"

    def compose(self, items: list[np.ndarray], places: list[Place], canvas: Canvas) -> np.ndarray:
        # Average the `items` pixel by pixel.
        return np.add.reduce(items) / len(items)


@dataclass(frozen=True)
class Array(Display):
    """Small pictures in the cells of a square grid, on black: visual search.

    The places of a 2 × 2 grid are `top left`, `top right`, `bottom left` and `bottom right`. Those of a
    larger one are `row 1 column 1` and so on.

    Args:
        set_size: The number of items, 1 to 16, or a list of them. By default 4, or 2 where each has a label
            to report.
        grid: Cells per side, 2 to 4. By default, the minimum that holds the largest set size, so that items
            have one size throughout a run.
    """

    set_size: int | Sequence[int] | None = factor(None, "Set size", limits=(1, 16))
    grid: int | Sequence[int] | None = factor(None, "Cells a side", limits=(2, 4))
    modality = "vision"

    @property
    def size(self) -> int:
        """The number of items in a trial: `set_size`, or 4 if it is None."""
        return vars(self)["set_size"] or 4

    @property
    def shrink(self) -> int:
        """The factor by which items are downscaled: the number of grid cells per side."""
        return vars(self)["grid"] or 2

    @property
    def places(self) -> dict[str, Box]:
        """The box of each cell, in row-major order."""
        side = self.shrink
        cells = list(product(range(side), repeat=2))
        names = QUADRANTS if side == 2 else [f"row {row + 1} column {column + 1}" for row, column in cells]
        boxes = [(row / side, (row + 1) / side, column / side, (column + 1) / side) for row, column in cells]
        return dict(zip(names, boxes, strict=True))

    def settle(self, corpus: "Corpus", conditions: Sequence[Self]) -> Self:
        # Default `set_size` by the corpus's labels, and `grid` by the largest set size in `conditions`.
        default_grid = math.ceil(math.sqrt(max(4, *(condition.size for condition in conditions))))
        default_set_size = 2 if corpus.report_word else 4
        return replace(self, set_size=self.set_size or default_set_size, grid=self.grid or default_grid)

    def compose(self, items: list[np.ndarray], places: list[Place], canvas: Canvas) -> np.ndarray:
        # Paste each of `items` into the cell that its place names, on black.
        image, boxes = np.zeros(canvas.shape, np.float32), self.places
        for tile, place in zip(items, places, strict=True):
            top, _, left, _ = boxes[place]
            row, column = int(top * canvas.shape[0] + 1e-6), int(left * canvas.shape[1] + 1e-6)
            image[row : row + tile.shape[0], column : column + tile.shape[1]] = tile
        return image
