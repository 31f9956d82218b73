"""Print the numbers of docs/modules.md from the committed results, and draw its figure.

python figures/side_by_side.py
"""

import xarray as xr
from findings import FIGURES_DIRECTORY, RESULTS_DIRECTORY, load_committed_result, print_sweep, print_table

import bioattn
from bioattn import plots
from bioattn.output.poster.panel import bind_plot
from bioattn.plots.figure import PaperFigure

SWEEPS = ["modules-audio-detection", "modules-audio-readout", "modules-vgg16-middle", "modules-vgg16-late"]
PAIRS = [("da", "da:one-key"), ("se", "learned"), ("da", "learned")]
PAIRS += [("coord", "learned-freq"), ("global", "learned-freq")]


def print_contrasts(name: str) -> None:
    """Print the bounds on AUC gain, and the contrasts in `PAIRS` that the sweep `name` contains."""
    for task in load_committed_result(name):
        measure = "auc" if task == "detection" else "accuracy"
        if task == "detection":
            print_table(
                f"Bounds on AUC: {name}", bioattn.bound_gain(load_committed_result(name), "auc", margin=0.02)
            )
        mechanisms = set(load_committed_result(name)[task].coords["attention"].values)
        for pair in (pair for pair in PAIRS if mechanisms.issuperset(pair)):
            table = bioattn.compare(
                load_committed_result(name), attention=pair, task=str(task), measure=measure, beta=measure
            )
            print_table(f"{name}, {measure}: {' minus '.join(pair)}", table)


def print_correlations(name: str) -> None:
    """Print the mean correlation of each module's gains with tuning and gradient values."""
    means = xr.load_dataset(RESULTS_DIRECTORY / name / "correlation.nc")["correlation"].mean("category")
    print_table(f"Correlations: {name}", means.to_series().unstack("reference").reset_index())


def draw_figure() -> None:
    """Draw side-by-side.png."""
    draw_functions = [
        bind_plot(plots.gain_by_mechanism, load_committed_result("modules-audio-detection"), "auc"),
        bind_plot(plots.gain_by_mechanism, load_committed_result("modules-audio-readout")),
        bind_plot(plots.gain_by_mechanism, load_committed_result("modules-vgg16-middle"), "auc"),
        bind_plot(plots.gain_by_mechanism, load_committed_result("modules-vgg16-late"), "auc"),
    ]
    figure = PaperFigure(11, 11)
    for draw_panel, subfigure in zip(
        draw_functions, figure.subfigures(2, 2, squeeze=False).flat, strict=True
    ):
        draw_panel(subfigure)
    figure.savefig(FIGURES_DIRECTORY / "side-by-side.png", dpi=90)


if __name__ == "__main__":
    for sweep in SWEEPS:
        print_sweep(sweep)
        print_contrasts(sweep)
    print_correlations("modules-audio-readout")
    print_correlations("modules-vgg16-middle")
    draw_figure()
