"""Plots of several results, and plots under the user's matplotlib settings."""

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text

import bioattn
from bioattn import InputError, plots
from bioattn.output.poster.render import BUNDLED_RESULTS

SINGLE_COLUMN_SETTINGS = {"font.size": 7, "figure.figsize": (3.4, 3)}


@pytest.fixture(scope="module")
def pair():
    result = bioattn.load_result(BUNDLED_RESULTS / "merged-mechanisms").isel(category=slice(6))
    return {"tuning": result.sel(attention=["tuning"]), "negated": result.sel(attention=["tuning:negated"])}


@pytest.fixture(scope="module")
def levels():
    return bioattn.load_result(BUNDLED_RESULTS / "party-level").sel(seed=[0])


def test_accuracy_by_layer_draws_two_results_with_paired_test(pair):
    ax = plots.accuracy_by_layer(pair)
    for name, result in pair.items():
        (line,) = (line for line in ax.lines if line.get_label().startswith(name))
        np.testing.assert_allclose(line.get_ydata(), bioattn.summarize(result)["gain"])
    tests = bioattn.compare(*pair.values())
    assert f"{tests['difference'].iloc[-1]:+.3f} [{tests['difference_low'].iloc[-1]:+.3f}" in ax.get_title(
        "left"
    )
    (stars,) = (line for line in ax.lines if line.get_marker() == "*")
    assert 0 < len(stars.get_xdata()) == (tests["difference_p_holm"] < 0.05).sum()
    assert len({line.get_color() for line in ax.lines if "from" in line.get_label()}) == 2


def test_accuracy_by_layer_stars_ignore_layer_order(pair):
    def count_stars(results):
        return sum(
            len(line.get_xdata())
            for line in plots.accuracy_by_layer(results).lines
            if line.get_marker() == "*"
        )

    assert count_stars(pair | {"negated": pair["negated"].isel(layer=[2, 1, 0])}) == count_stars(pair) > 0


def test_gain_by_layer_omits_test_of_unpaired_results(pair):
    other = bioattn.load_result(BUNDLED_RESULTS / "untrained")
    figure = plots.gain_by_layer([pair["tuning"], other])
    titles = [" ".join(ax.get_title("left").split()) for ax in figure.axes]
    assert len(titles) == 2
    assert all(
        "different trials or seeds: no paired test" in title and "p =" not in title for title in titles
    )


def test_accuracy_by_layer_rejects_axes_with_result(pair):
    ax = plots.accuracy_by_layer(pair["tuning"])
    with pytest.raises(InputError, match="give both at once"):
        plots.accuracy_by_layer(pair["negated"], ax=ax)


def test_accuracy_by_condition_draws_two_results_with_paired_test(levels):
    results = {name: levels.sel(attention=[name]) for name in ("learned", "learned-freq")}
    ax = plots.accuracy_by_condition(results)
    (line,) = (line for line in ax.lines if line.get_label().startswith("learned-freq"))
    np.testing.assert_allclose(line.get_ydata(), bioattn.summarize(results["learned-freq"])["accuracy"])
    (stars,) = (line for line in ax.lines if line.get_marker() == "*")
    assert -6 in stars.get_xdata()
    title = plots.accuracy_by_condition({"a": levels, "b": levels}).get_title("left")
    assert " ".join(title.split()).count("at none") == 2


def test_gain_by_layer_uses_dot_plot_for_many_mechanisms():
    result = bioattn.load_result(BUNDLED_RESULTS / "modules-vgg16-middle")
    table = bioattn.summarize(result)
    _, ax = plots.gain_by_layer(result, table=table).axes
    assert [label.get_text() for label in ax.get_yticklabels()] == table["attention"].tolist()
    np.testing.assert_allclose(ax.lines[0].get_xdata(), table["auc_gain"])


def test_plots_follow_figsize_and_font_size_settings(pair, levels):
    with matplotlib.rc_context(SINGLE_COLUMN_SETTINGS):
        axes = [
            plots.accuracy_by_layer(pair),
            plots.roc_path(pair["tuning"]),
            plots.accuracy_by_condition(levels),
        ]
        for figure in [*(ax.figure for ax in axes), plots.gain_by_layer(pair["tuning"])]:
            figure.draw_without_rendering()
            sizes = [text.get_fontsize() for text in figure.findobj(Text) if text.get_text()]
            assert 5.5 < min(sizes) <= max(sizes) < 8.5
            box = figure.get_tightbbox()
            assert figure.get_figwidth() == 3.4
            assert -0.02 < box.x0 < box.x1 < 3.42
