"""The panels, the layout and the files of the poster."""

import itertools
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from pypdf import PdfReader
from simulation import simulate_task

import bioattn
from bioattn import InputError
from bioattn.cli.parser import main
from bioattn.output.poster import render
from bioattn.output.poster.layout import build_default_layout, read_layout
from bioattn.output.poster.panel import Panel, bind_plot, draw_standalone_panel
from bioattn.output.poster.render import BUNDLED_RESULTS
from bioattn.output.poster.sweep_panels import iter_sweep_panels


@pytest.mark.slow
def test_figures_command_writes_panels_and_a0_poster(sweep, tmp_path, monkeypatch):
    result = sweep(task="readout", out=tmp_path / "runs" / "mine")
    main(["figures", str(tmp_path / "runs"), "--out", str(tmp_path / "out")])
    names = {path.name for path in (tmp_path / "out").iterdir()}
    suffixes = ("pdf", "svg", "png", "csv")
    assert names >= {
        f"{name}.{suffix}" for name in ("method", "stimuli", "mine-readout") for suffix in suffixes
    }
    table = pd.read_csv(tmp_path / "out" / "mine-readout.csv")
    np.testing.assert_allclose(table["accuracy"], bioattn.summarize(result)["accuracy"])

    page = PdfReader(tmp_path / "out" / "poster.pdf").pages[0]
    assert np.array([page.mediabox.width, page.mediabox.height]) / 72 * 25.4 == pytest.approx(
        [841, 1189], abs=1
    )
    assert "Position readout" in page.extract_text()
    svg = ElementTree.parse(tmp_path / "out" / "poster.svg").getroot()
    assert (svg.get("width"), svg.get("height")) == ("841mm", "1189mm")
    sections = pd.read_csv(tmp_path / "out" / "poster-panels.csv").set_index("panel")["row_on_sheet"]
    assert sections["mine-readout"] == "Results (1)"
    assert "Results (2)" not in "".join(svg.itertext())

    layout = tmp_path / "out" / "poster.toml"
    edited = layout.read_text("utf-8").replace('conclusion = ""', 'conclusion = "It costs $5 or $6."')
    layout.write_text(edited.replace('stimuli = ""', ""), "utf-8-sig")
    monkeypatch.setattr(render, "_render_panel", lambda panel: {})
    main(["figures", str(tmp_path / "runs"), "--out", str(tmp_path / "out"), "--layout", str(layout)])
    text = "".join(ElementTree.parse(tmp_path / "out" / "poster.svg").getroot().itertext())
    assert "It costs $5 or $6." in text
    assert "Displays" not in text
    assert "It costs" in layout.read_text("utf-8")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('title = "Mine"', r"needs sections"),
        ('[section]\npanels = ["method"]', r"needs sections"),
        ('[[section]]\ntitle = "One"', r"needs panels"),
        ('[[section]]\npanels = ["metod"]', r"unknown panel 'metod'; choose from method"),
        ('[[section]]\npanels = ["method"]\nconclusions = "So."', r"unknown key 'conclusions'"),
        ('[[section]]\npanels = ["method"]\ntitle = 3', r"title takes text"),
        ('[[section]]\npanels = ["method"]\n' * 7, r"7 rows"),
    ],
)
def test_read_layout_reports_invalid_file(text, cause, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=rf"mine\.toml: .*{cause}"):
        read_layout(tmp_path / "mine.toml", {"method": Panel("method", pd.DataFrame(), print)})


def test_draw_figures_rejects_missing_results_and_preserves_user_poster(sweep, tmp_path):
    with pytest.raises(InputError, match="holds no results"):
        bioattn.draw_figures(tmp_path, out=tmp_path)
    sweep(task="readout", layers=3, out=tmp_path / "run")
    (tmp_path / "poster.pdf").write_text("the user's own")
    with pytest.raises(InputError, match="would be replaced"):
        bioattn.draw_figures(tmp_path / "run", out=tmp_path)
    assert (tmp_path / "poster.pdf").read_text() == "the user's own"


def test_standalone_panel_footnote_does_not_overlap():
    plot = bind_plot(bioattn.plots.accuracy_by_layer, simulate_task())
    figure = draw_standalone_panel(Panel("any", pd.DataFrame(), plot, notes=("A sample note. " * 12,)))
    figure.draw_without_rendering()
    boxes = [artist.get_tightbbox() for artist in (*figure.axes, *figure.subfigs[0].legends, *figure.texts)]
    assert len(boxes) == 3
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_draw_figures_preserves_user_file_with_panel_name(sweep, tmp_path):
    sweep(task="readout", layers=3, out=tmp_path / "run")
    (tmp_path / "method.svg").write_text("the user's own")
    with pytest.raises(InputError, match=r"method\.svg would be replaced"):
        bioattn.draw_figures(tmp_path / "run", out=tmp_path)


def test_draw_figures_keeps_earlier_panels_until_overwrite(tmp_path, monkeypatch):
    names = ["old", "edited"]
    monkeypatch.setattr(render, "read_layout", lambda path, panels: build_default_layout([], []))
    monkeypatch.setattr(render, "build_introduction_panels", list)
    monkeypatch.setattr(
        render, "_iter_result_panels", lambda files: [Panel(name, pd.DataFrame(), print) for name in names]
    )
    monkeypatch.setattr(render, "_render_panel", lambda panel: {"svg": b"drawn"})
    monkeypatch.setattr(render, "render_poster", lambda layout: {})
    bioattn.draw_figures(out=tmp_path)
    (tmp_path / "edited.svg").write_text("mine")
    with pytest.raises(InputError, match=r"edited\.svg would be replaced"):
        bioattn.draw_figures(out=tmp_path, overwrite=True)
    names = ["tuning:negated"]
    for overwrite, retained in ((False, {"old"}), (True, set())):
        bioattn.draw_figures(out=tmp_path, overwrite=overwrite)
        assert {file.stem for file in tmp_path.glob("*.svg")} == {"edited", "tuning_negated", *retained}


def test_listener_panel_excludes_untrained_control():
    task = bioattn.load_result(BUNDLED_RESULTS / "together")["readout"].to_dataset()
    control = task.assign(score=-task["score"]).assign_attrs(model="untrained audio-cnn")
    *_, listeners = iter_sweep_panels({"control": control, "main": task})
    assert listeners.table["accuracy"].min() > 0.9


def test_condition_panels_include_threshold_and_auc():
    task = bioattn.load_result(BUNDLED_RESULTS / "unheard-room")["detection"].to_dataset()
    accuracy, auc = iter_sweep_panels({"party": task})
    for panel, label, column in (
        (accuracy, "no attention, threshold moved", "threshold_only"),
        (auc, "cue-freq", "auc"),
    ):
        (line,) = (line for line in draw_standalone_panel(panel).axes[0].lines if line.get_label() == label)
        rows = panel.table.query("attention == 'cue-freq'")
        np.testing.assert_allclose(line.get_ydata(), rows[column])
    control, _ = iter_sweep_panels({"control": task.assign_attrs(model="untrained audio-cnn")})
    entries = build_default_layout([], [control, auc, accuracy]).sections[1].entries
    assert [panel.name for panel, _ in entries] == ["party", "party-auc", "control"]
