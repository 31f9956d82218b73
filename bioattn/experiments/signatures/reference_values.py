"""Published values from physiology and psychophysics, which signatures are compared with."""

import functools
import tomllib
from importlib.resources import files

import pandas as pd

COLUMNS = ["signature", "measure", "where", "x", "value", "low", "high", "claim", "citation", "read"]
SIZE_TOLERANCE = 2
"""The factor by which an effect may lie outside the published range, which covers few cortical areas."""


def published_values() -> pd.DataFrame:
    """List the published findings that the signatures are based on.

    Returns:
        One row per value: its `signature`, `measure` and `where` it was measured; its `x` if it is a point of
        a curve; `value`, `low` and `high`; the `claim`, its `citation`, and how it was `read`. A claim with
        no number has one row.

    Examples:
        >>> published_values().query("signature == 'modulation'")[["where", "value"]].values.tolist()
        [['V1', 0.08], ['V4', 0.26]]
    """
    return _read_findings().copy()


def select_published(signature: str, measure: str, where: str | None = None) -> pd.DataFrame:
    """Return the `published_values` rows of a signature's `measure`; `where` selects one, such as "V4"."""
    rows = _read_findings().query("signature == @signature and measure == @measure")
    return rows if where is None else rows[rows["where"] == where]


def compute_size_range(rows: pd.DataFrame, no_effect: float = 0.0) -> tuple[float, float]:
    """Return (half the least, twice the greatest) effect in published `rows`, relative to `no_effect`."""
    effects = rows[["value", "low", "high"]] - no_effect
    smallest, largest = effects.min().min(), effects.max().max()
    return float(no_effect + smallest / SIZE_TOLERANCE), float(no_effect + largest * SIZE_TOLERANCE)


@functools.cache
def _read_findings() -> pd.DataFrame:
    """Read reference_values.toml into the table that `published_values` describes."""
    findings = tomllib.loads((files(__package__) / "reference_values.toml").read_text("utf-8"))["finding"]
    rows = [finding | value for finding in findings for value in finding.get("values", [{}])]
    table = pd.DataFrame(rows, columns=COLUMNS).explode(["x", "value"], ignore_index=True)
    return table.astype({"x": float, "value": float}).fillna({"measure": "", "where": ""})
