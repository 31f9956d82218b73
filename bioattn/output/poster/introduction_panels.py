"""The panels that need no result: a diagram of the method, and examples of the built-in stimuli."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from bioattn.output.poster.panel import Panel
from bioattn.plots.figure import set_title
from bioattn.plots.style import BLACK, GREY, get_mechanism_style

_STEPS = {
    "1  Measure tuning": "f = (mean response to the category − mean response) / SD, for each feature map",
    "2  Fit readouts": "linear, on clean and unattended items that no test trial shows",
    "3  Attend": "multiply one layer's maps by 1 + βf for the cued category",
    "4  Score in clutter": "detection (is it there?) and readout (where, or which?)",
}
_LAYER_HEIGHTS = (1.0, 1.0, 0.8, 0.8, 0.6, 0.6)
_ATTENDED_INDEX = 3


def build_introduction_panels() -> list[Panel]:
    """Return the `method` and `stimuli` panels."""
    steps, examples = pd.DataFrame(_STEPS.items(), columns=["step", "what"]), _sample_examples()
    stimuli = Panel("stimuli", examples.drop(columns="image"), partial(_draw_examples, examples))
    return [Panel("method", steps, _draw_method, width=2), stimuli]


def _draw_method(figure: FigureBase) -> None:
    """Draw a network with one attended layer, above the steps of an experiment."""
    ax, color = figure.add_subplot(xlim=(0, 10), ylim=(-3.1, 2.2)), get_mechanism_style("tuning")["color"]
    ax.set_axis_off()
    set_title(ax, "The experiment", "The same in vision and in hearing")
    heights, x = 1.3 * np.array(_LAYER_HEIGHTS), 3 + 0.8 * np.arange(len(_LAYER_HEIGHTS))
    bars = ax.bar(x, heights, 0.45, -heights / 2, color="#CCCCCC", edgecolor=GREY, linewidth=0.6)
    bars[_ATTENDED_INDEX].set_facecolor(color)
    box, arrow = {"boxstyle": "round,pad=0.5", "facecolor": "white"}, {"arrowstyle": "-|>", "color": BLACK}
    for label, center, end, head in (("Cluttered\nstimulus", 1, 2.7, "-|>"), ("Readout", 8.9, 7.3, "<|-")):
        line = arrow | {"arrowstyle": head}
        ax.annotate(label, (end, 0), (center, 0), ha="center", va="center", bbox=box, arrowprops=line)
    cue_x, label = x[_ATTENDED_INDEX], "Cue:  x = (1 + βf) · relu(I)"
    ax.annotate(label, (cue_x, 0.55), (cue_x, 1.7), ha="center", color=color, size="large", arrowprops=arrow)
    ax.text(5, -1.05, "Frozen network", ha="center", color=GREY, size="small")
    for row, (step, description) in enumerate(_STEPS.items()):
        ax.text(0, -1.65 - 0.45 * row, step, weight="bold", size="small")
        ax.text(2.05, -1.65 - 0.45 * row, description, size="small")


def _sample_examples() -> pd.DataFrame:
    """Return four example stimuli, with the columns `data`, `display`, `items` and `image`."""
    # These import torch, which the processes that draw the panels do not need.
    from bioattn.attention.physiology.stimuli import sample_stimuli
    from bioattn.corpora import load_corpus
    from bioattn.models.frontends import LogMel, Pixels
    from bioattn.paradigms.renderer import StimulusRenderer

    rows = []
    for data, frontend, displays in (
        ("gratings", Pixels(), [("merged", True), ("array", True)]),
        ("voices", LogMel(), [("mixture", False), ("mixture", True)]),
    ):
        corpus = load_corpus(data)
        renderer = StimulusRenderer(corpus, frontend)
        for display, is_cluttered in displays:
            stimuli = sample_stimuli(renderer, corpus.categories[2:3], display, is_cluttered, 0)
            label = display if is_cluttered else "target alone"
            rows.append((data, label, stimuli["caption"].item(), frontend.depict(stimuli)[0]))
    return pd.DataFrame(rows, columns=["data", "display", "items", "image"])


def _draw_examples(examples: pd.DataFrame, figure: FigureBase) -> None:
    """Draw the four images of `_sample_examples` in a grid."""
    figure.suptitle("Displays\nBuilt-in gratings and voices", x=0.05, ha="left", fontsize="medium")
    axes = figure.subplots(2, 2).flat
    for ax, label, image in zip(axes, examples["display"], examples["image"], strict=True):
        ax.imshow(image, **{"origin": "lower", "cmap": "magma"} if image.ndim == 2 else {})
        ax.set(xticks=[], yticks=[])
        ax.set_xlabel(label, fontsize="small")
