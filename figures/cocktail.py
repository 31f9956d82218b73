"""Print the numbers of docs/cocktail-party.md from the committed results, and draw its figure.

python figures/cocktail.py
"""

import xarray as xr
from findings import FIGURES_DIRECTORY, RESULTS_DIRECTORY, load_committed_result, print_sweep, print_table

import bioattn
from bioattn import plots
from bioattn.output.poster.panel import bind_plot
from bioattn.plots.figure import PaperFigure

FACTORIALS = ["factorial-readout", "factorial-detection", "factorial-fsdd", "factorial-weak"]
CONDITIONS = ["party-level", "party-distractors", "party-sex", "party-onset"]
WITH_CONTROLS = ["party-controls", "together"]


def print_null_bounds() -> None:
    """Print upper bounds on tuning's gain, and the contrasts of the factorial study."""
    for name in FACTORIALS:
        for task, dataset in load_committed_result(name).items():
            tuning = dataset.to_dataset().sel(attention=["tuning"])
            measure = "auc" if task == "detection" else "accuracy"
            print_table(f"Bounds on {measure}: {name}", bioattn.bound_gain(tuning, measure))
    for pair in (("learned-freq", "learned"), ("tuning-freq", "tuning"), ("learned-freq", "tuning-freq")):
        print_table(
            " minus ".join(pair), bioattn.compare(load_committed_result("factorial-readout"), attention=pair)
        )


def print_controls() -> None:
    """Print the effects of the cue controls at β = 1, so that no β is selected."""
    for name in WITH_CONTROLS:
        for measure in ("accuracy", "distractor_errors"):
            print_table(
                f"Change in {measure} at β = 1: {name}",
                bioattn.estimate_gain(load_committed_result(name), measure, task="readout", beta=1),
            )
    for name in WITH_CONTROLS:
        task = load_committed_result(name)["readout"].to_dataset().sel(beta=1, layer="together")
        responses, reports = task["score"].idxmax("choice"), task["source_report"]
        is_cued_correct = responses.sel(attention="learned-freq") == reports.isel(item=0)
        is_swapped_correct = responses.sel(attention="learned-freq:swapped") == reports.isel(item=1)
        cued_rate, swapped_rate = is_cued_correct.mean(), is_swapped_correct.mean()
        both_rate = (is_cued_correct & is_swapped_correct).mean()
        print(f"\n{name}: cued {cued_rate:.1%}, swapped {swapped_rate:.1%}, both {both_rate:.1%}")
        print("By seed:", is_cued_correct.mean(["category", "trial"]).values.round(3))


def draw_figure() -> None:
    """Draw cocktail-party.png."""
    figure = PaperFigure(11.5, 9.4)
    top, bottom = figure.subfigures(2, 2, squeeze=False)
    bind_plot(plots.factorial_study, load_committed_result("factorial-readout"))(top[0])
    bind_plot(plots.factorial_study, load_committed_result("factorial-detection"))(top[1])
    gains, voices = (
        xr.load_dataset(RESULTS_DIRECTORY / "party-pattern" / f"{name}.nc") for name in ("gains", "voices")
    )
    low, *_, high = voices.sortby(voices["pitch"].sel(percentile=50))["category"].values
    plots.gain_pattern(gains, voices, (low, high), figure=bottom[0])
    bind_plot(plots.accuracy_by_condition, load_committed_result("party-level"))(bottom[1])
    figure.savefig(FIGURES_DIRECTORY / "cocktail-party.png", dpi=100)


if __name__ == "__main__":
    for sweep in (*FACTORIALS, *WITH_CONTROLS, *CONDITIONS, "overlaid", "overlaid-learned"):
        print_sweep(sweep)
    print_null_bounds()
    print_controls()
    draw_figure()
