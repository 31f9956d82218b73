"""Detect seeds with identical scores, which count as one replicate."""

from collections.abc import Sequence

import numpy as np
import xarray as xr


def find_duplicate_seeds(scores: Sequence[np.ndarray]) -> np.ndarray:
    """Return, for each seed, the index of the first identical seed. `scores` is (seed, ...) for each β."""

    def is_identical(seed: int, other: int) -> bool:
        return seed == other or all(np.array_equal(row[seed], row[other], equal_nan=True) for row in scores)

    indices = range(len(scores[0]))
    return np.array([next(other for other in indices if is_identical(seed, other)) for seed in indices])


def count_distinct_seeds(task: xr.Dataset) -> list[int]:
    """Count the seeds with distinct scores, for each mechanism at each of its layers."""
    if "seed" not in task.dims:
        return [1]
    swept, counts = task["swept"].values, []
    for row, column in np.argwhere(swept.any(axis=-1)):
        scores = task["score"].variable[row, column].values
        counts.append(len(set(find_duplicate_seeds([scores[i] for i in np.flatnonzero(swept[row, column])]))))
    return counts
