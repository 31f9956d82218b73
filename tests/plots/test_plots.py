"""Plots of a single result, of tuning and of stimuli."""

import io
import itertools
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from simulation import simulate_task

from bioattn import measure_by_beta, plots, summarize
from bioattn._core.errors import InputError
from bioattn.plots.style import assign_mechanism_styles

MATHTEXT = "$x^$"
ATTRS = {"data": MATHTEXT, "builtin": 1, "model": "vgg16"}


@pytest.fixture(scope="module")
def result():
    effects = {"tuning": np.linspace(0, 0.8, 14), "tuning:shuffled": np.zeros(14)}
    layers = {"layer": [*(f"conv{n}" for n in range(1, 14)), "together"]}
    tasks = {
        name: simulate_task(name, effects=effects, shift=1)
        .assign_coords(layers | {"depth": ("layer", [*range(1, 14), np.nan])})
        .assign_attrs(ATTRS, notes="A sample note. " * 30)
        for name in ("detection", "readout")
    }
    tasks["detection"]["swept"][0, 0, -1] = False
    return xr.DataTree.from_dict(tasks)


@pytest.fixture(scope="module")
def tuning():
    f = np.array([[0.1, -3.0, 0.0, 0.5, 2.0], [-0.1, 1.0, 0.0, -0.5, -2.0]])
    layers = {f"conv{n}": (("category", f"conv{n}_channel"), f * n, {"depth": n}) for n in (1, 2)}
    return xr.Dataset(layers, coords={"label": ("category", ["toaster", MATHTEXT])}, attrs=ATTRS)


@pytest.fixture(scope="module")
def profile():
    slope = (("layer", "channel"), [[-3, -1, np.nan], [1, 2, 6], [np.nan] * 3])
    return xr.Dataset(
        {"slope": slope, "intercept": slope},
        coords={"layer": ["a", "b", "c"], "depth": ("layer", [7, 8, 9])},
        attrs=ATTRS | {"attention": "tuning", "attended_layer": "a", "beta": 0.5},
    )


def find_line(ax, label):
    return next(artist for artist in ax.lines if artist.get_label() == label)


def render_svg(figure):
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg")
    return buffer.getvalue()


def test_gain_by_layer_draws_summary_values(result):
    rows = summarize(result).query("task == 'detection' and attention == 'tuning'")
    accuracy, auc, readout = plots.gain_by_layer(result).axes
    np.testing.assert_allclose(find_line(accuracy, "tuning").get_ydata(), rows.accuracy[:13])
    np.testing.assert_allclose(find_line(auc, "tuning").get_ydata(), rows.auc[:13])
    bars = np.array(auc.collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(
        bars, (rows[["auc_gain_low", "auc_gain_high"]] + rows.auc_baseline[0]).clip(0, 1)
    )
    assert find_line(accuracy, "no attention, threshold moved").get_ydata()[0] == rows.threshold_only[0]
    assert readout.get_ylim()[0] < find_line(readout, "chance").get_ydata()[0] == 0.25


@pytest.mark.slow
def test_gain_by_layer_saves_captions_as_editable_text(result):
    figure = plots.gain_by_layer(result)
    text = render_svg(figure)
    for fragment in ("not real data", f"built-in {MATHTEXT}", "6 cues × 60 trials", "A sample note."):
        assert fragment in text
    assert "<text" in text
    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf")
    assert b"/Type3" not in pdf.getvalue()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert "--data" not in render_svg(plots.gain_by_layer(simulate_task()))


@pytest.mark.parametrize("tasks", [("detection", "readout"), ("detection",), ("readout",)])
def test_gain_by_layer_elements_do_not_overlap(result, tasks):
    figure = plots.gain_by_layer(xr.DataTree.from_dict({name: result[name].to_dataset() for name in tasks}))
    figure.draw_without_rendering()
    for artists in (
        [*figure.axes, *figure.subfigs[0].legends, *figure.texts],
        figure.axes[0].get_xticklabels(),
    ):
        boxes = [artist.get_tightbbox() for artist in artists]
        assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
        assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)


def test_plots_escape_mathtext_and_preserve_rc_params(result, tuning, profile):
    rc_params = matplotlib.rcParams.copy()
    for plot, arguments in (
        (plots.layer_beta_map, (result, "tuning")),
        (plots.roc_path, (result, "tuning")),
        (plots.dprime_and_criterion, (result, "tuning")),
        (plots.tuning_curves, (tuning,)),
        (plots.tuning_quality, (tuning,)),
        (plots.feature_similarity, (profile,)),
    ):
        standalone = plot(*arguments)
        assert f"built-in {MATHTEXT}</text>" in render_svg(standalone.figure)
        assert standalone._repr_png_().startswith(b"\x89PNG")
        ax = Figure().add_subplot()
        assert plot(*arguments, ax=ax) is ax
        assert ax.has_data()
    assert matplotlib.rcParams.copy() == rc_params


def test_beta_plots_match_measure_by_beta(result):
    curves = measure_by_beta(result).sel(attention="tuning")
    image = plots.layer_beta_map(result, "tuning", measure="auc").images[0].get_array()
    np.testing.assert_allclose(image.filled(np.nan), curves.auc - curves.auc.sel(beta=0))
    at_layer = curves.sel(layer="conv7")
    path = find_line(plots.roc_path(result, "tuning", 7), "tuning")
    np.testing.assert_allclose(path.get_data(), [at_layer.false_alarms, at_layer.hits])
    ax = plots.dprime_and_criterion(result, "tuning", "conv7")
    np.testing.assert_allclose(find_line(ax, "d′").get_ydata(), at_layer.dprime)
    np.testing.assert_allclose(find_line(ax, "criterion").get_ydata(), at_layer.criterion)


def test_tuning_curves_ranks_maps_by_largest_absolute_value(tuning):
    ax = plots.tuning_curves(tuning)
    assert ax.get_legend_handles_labels()[1] == ["map 1", "map 4", "map 3", "map 0"]
    assert find_line(plots.tuning_curves(tuning, 1, channels=1), "map 1").get_ydata().tolist() == [-3, 1]
    assert find_line(plots.tuning_overview(tuning).axes[-1], "median map").get_ydata().tolist() == [0.5, 1]


def test_feature_similarity_ignores_nan_padding(profile):
    ax = plots.feature_similarity(profile, "intercept")
    np.testing.assert_array_equal(find_line(ax, "median map").get_data(), [[7, 8, 9], [-2, 2, np.nan]])
    assert find_line(ax, "no effect").get_ydata()[0] == 1


def test_stimuli_draws_spectrograms_upright_on_shared_scale():
    tiles = [np.zeros((8, 8, 3), np.uint8), np.eye(4), -2 * np.eye(4)]
    figure = plots.stimuli(tiles, [MATHTEXT, "b", "c"], columns=2)
    images = [ax.images[0] for ax in figure.axes]
    assert [image.origin for image in images] == ["upper", "lower", "lower"]
    assert images[1].get_clim() == images[2].get_clim() == (-2, 1)
    assert f">{MATHTEXT}</text>" in render_svg(figure)


def test_assign_mechanism_styles_returns_distinct_styles():
    names = (
        "tuning gradient learned spatial uniform tuning+spatial tuning-additive tuning-positive learned-freq"
    )
    styles = assign_mechanism_styles(xr.Dataset(coords={"attention": names.split()}))
    assert len({style["color"] for style in styles.values()}) == len(names.split())
    names += " gam cam da se cbam coord eca sk splat global tuning:shuffled tuning:negated gam:uncued"
    builtin_styles = assign_mechanism_styles(xr.Dataset(coords={"attention": names.split()}))
    assert not any("$" in style["marker"] for style in builtin_styles.values())
    names += "".join(f" own{n} tuning:control{n}" for n in range(20))
    styles = assign_mechanism_styles(xr.Dataset(coords={"attention": names.split()}))
    assert len({(s["color"], s["marker"], s["fillstyle"]) for s in styles.values()}) == len(names.split())
    assert all(styles[name] == builtin_styles[name] for name in builtin_styles)


def test_plots_reject_invalid_arguments(result, tuning, profile):
    for draw, message in (
        (lambda: plots.roc_path(result["readout"], "tuning"), "needs a yes-or-no task"),
        (lambda: plots.layer_beta_map(result, "tuning", measure="auc", task="readout"), "from accuracy$"),
        (lambda: plots.tuning_curves(tuning, channels=[5]), "maps 0 to 4"),
        (lambda: plots.tuning_curves(tuning, "fc7"), "unknown layer"),
        (lambda: plots.tuning_quality(profile), "not tuning curves"),
        (lambda: plots.feature_similarity(tuning), "not a feature-similarity profile"),
        (lambda: plots.stimuli([np.eye(2)], ["a", "b"]), "a label for each"),
        (lambda: plots.stimuli([np.zeros((3, 8, 8))]), "a stimulus is uint8"),
    ):
        with pytest.raises(InputError, match=message):
            draw()


def test_gain_by_layer_imports_neither_pyplot_nor_torch():
    code = """
import io, sys
from simulation import simulate_task
from bioattn.plots import gain_by_layer
gain_by_layer(simulate_task()).savefig(io.BytesIO())
sys.exit("matplotlib.pyplot" in sys.modules or "torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2] / "benchmarks")
