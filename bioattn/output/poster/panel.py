"""A panel: one plot, with the table of its numbers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from bioattn.analysis.schema import UNTRAINED_PREFIX
from bioattn.plots.elements import merge_legends
from bioattn.plots.figure import PaperFigure

_WIDTH_INCHES, _HEIGHT_INCHES = 5.2, 4.8
DrawFunction = Callable[..., object]  # takes the keyword `figure`: the figure or subfigure to draw in


@dataclass(frozen=True)
class Panel:
    """A plot that is saved as its own files, under `name`, and can appear on the poster."""

    name: str
    table: pd.DataFrame
    draw: DrawFunction
    priority: tuple[bool, ...] = ()  # The default layout takes panels in descending order of this key.
    notes: tuple[str, ...] = ()  # footnotes of the panel's own figure and of the poster
    width: int = 1  # in columns of the poster
    height: float = 1.0  # relative to the standard row height


def is_trained(attrs: Mapping[Any, Any]) -> bool:
    """Return whether a result's `attrs` name a trained network, and not a control with random weights."""
    return not attrs.get("model", "").startswith(UNTRAINED_PREFIX)


def get_priority(attrs: Mapping[Any, Any]) -> tuple[bool, ...]:
    """Return (is trained, has real data) from a result's `attrs`: a sort key in which higher ranks first."""
    return is_trained(attrs), not attrs.get("builtin")


def draw_standalone_panel(panel: Panel) -> PaperFigure:
    """Draw `panel` as a figure of its own, with its notes as a footnote."""
    figure = PaperFigure(_WIDTH_INCHES * (1 + 0.6 * (panel.width - 1)), _HEIGHT_INCHES * panel.height)
    panel.draw(figure=figure.add_footnote(panel.notes))
    return figure


def bind_plot(plot: Callable[..., Any], *args: Any, **options: Any) -> DrawFunction:
    """Return a function of `figure` that calls `plot(*args, **options)` on new axes, with a legend below."""
    return lambda figure: merge_legends(plot(*args, **options, ax=figure.add_subplot()))
