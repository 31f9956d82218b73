"""The two formulas of feature similarity gain (Lindsay and Miller, 2018): tuning values and the gain."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


def compute_gain(f: Any, beta: float) -> Any:
    """Return max(0, 1 + βf), the gain of feature maps with tuning values `f` at attention strength `beta`."""
    return (1 + beta * f).clip(min=0)  # so that a suppressed map never changes sign


def tuning_values(responses: ArrayLike, categories: ArrayLike) -> pd.DataFrame:
    """Compute f = (mean response to the category − mean over all items) / SD over all items.

    Args:
        responses: (item, channel) spatial means.
        categories: (item,) labels.

    Returns:
        A table with one row per category and one column per channel. A constant channel has f = 0.

    Examples:
        >>> tuning_values([[3.0, 1.0], [1.0, 1.0]], ["cat", "dog"])
               0    1
        cat  1.0  0.0
        dog -1.0  0.0
    """
    responses = np.asarray(responses, float)
    std = np.where(np.ptp(responses, axis=0) > 0, responses.std(0), np.inf)
    return (pd.DataFrame(responses).groupby(np.asarray(categories)).mean() - responses.mean(0)) / std
