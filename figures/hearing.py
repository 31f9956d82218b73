"""Print the numbers of docs/hearing.md from the committed results, and draw its figure.

python figures/hearing.py
"""

from findings import FIGURES_DIRECTORY, format_interval, load_committed_result, print_table

import bioattn
from bioattn import plots
from bioattn.output.poster.panel import bind_plot
from bioattn.plots.figure import PaperFigure

UNHEARD = ["unheard", "unheard-one-clip", "unheard-layers", "unheard-channels", "unheard-room"]
SPEECH_MODELS = ["whisper", "wav2vec2", "wav2vec2-learned"]
COLUMNS = ["task", "attention", "layer", "sex", "masker", "level", "baseline", "accuracy", "gain"]
COLUMNS += ["gain_p_holm", "threshold_only", "auc_baseline", "auc", "distractor_errors", "clean_accuracy"]
COLUMNS += ["still_improving"]


def print_summary(name: str) -> None:
    """Print the summary of the committed sweep `name`, with its conditions."""
    table = bioattn.summarize(load_committed_result(name))
    rows = table.to_dict("records")
    intervals = {
        column: [format_interval(row, column) for row in rows] for column in ("baseline", "accuracy", "gain")
    }
    print_table(name, table.assign(**intervals).filter(COLUMNS).dropna(axis="columns", how="all"))


def draw_figure() -> None:
    """Draw hearing.png."""
    figure = PaperFigure(15, 4.6)
    for name, subfigure in zip(
        ("unheard-layers", "whisper", "wav2vec2-learned"),
        figure.subfigures(1, 3, squeeze=False)[0],
        strict=True,
    ):
        bind_plot(plots.accuracy_by_layer, load_committed_result(name)["readout"])(subfigure)
    figure.savefig(FIGURES_DIRECTORY / "hearing.png", dpi=90)


if __name__ == "__main__":
    for sweep in (*UNHEARD, "noise", *SPEECH_MODELS):
        print_summary(sweep)
    for sweep in SPEECH_MODELS:
        for task, dataset in load_committed_result(sweep).children.items():
            measure = "auc" if task == "detection" else "accuracy"
            print_table(f"Bounds on {measure}: {sweep}", bioattn.bound_gain(dataset, measure))
    print_table(
        "Trend with depth: unheard-layers", bioattn.fit_depth_trend(load_committed_result("unheard-layers"))
    )
    draw_figure()
