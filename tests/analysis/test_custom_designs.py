"""Results of any task, factor and mechanism, with trials that need not be balanced."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
import xarray as xr
from simulation import simulate_task

import bioattn
from bioattn import InputError, plots
from bioattn.analysis.results import find_task
from bioattn.analysis.schema import check_reserved_names
from bioattn.output.poster.render import BUNDLED_RESULTS
from bioattn.output.poster.sweep_panels import iter_sweep_panels
from bioattn.plots.style import assign_mechanism_styles, get_mechanism_style

SPECIAL_TEXT = "=$a/b$"


def make_custom_task(name="same", kind="detection", **sizes):
    """Simulate a task in format 2, with a string-valued factor."""
    task = simulate_task(kind, effects={"custom": [1]}, betas=(0, 1), cued=3, trials=16, **sizes)
    components = {"source": "tuning", "rule": "multiplicative", "control": "", "kind": "gain"}
    task = task.assign_coords(
        {f"attention_{part}": ("attention", [text]) for part, text in components.items()}
    )
    task = task.assign_coords(trial=range(16), font=("trial", [SPECIAL_TEXT] * 8 + ["plain"] * 8))
    task["source"] = task.source.astype(str)
    return task.assign_attrs(
        task=name, factors='{"font": "Font ($)"}', training="frozen", own_code=1, modality="vision"
    ).assign_attrs(experiment="one", display_settings='{"gap": 1}')


def pad_trials(task):
    """Insert padding before and between each cue's trials, and add a cue with no trials."""
    fill_values = {
        "half": -1,
        "truth": "" if "choice" in task.dims else False,
        "source": "",
        "font": SPECIAL_TEXT,
    }
    padded_task = task.assign_coords(trial=2 * task.trial + 1).reindex(
        trial=[0, 1, 2, *range(3, 32, 2)], category=["idle", *task.category.values], fill_value=fill_values
    )
    return padded_task.assign_coords(trial=range(18))


def build_tree(*tasks):
    return xr.DataTree.from_dict({task.attrs["task"]: task for task in tasks})


@pytest.fixture
def disable_figures(monkeypatch):
    monkeypatch.setattr(plots, "gain_by_layer", lambda *args, **options: None)
    monkeypatch.setattr("bioattn.output.sweeps.render_figure_files", lambda *args: {})


@pytest.mark.parametrize("kind", ["detection", "readout"])
def test_summarize_ignores_padding(kind):
    task = make_custom_task(kind=kind, networks=2).isel(seed=[0, 1, 0])
    padded_task = pad_trials(task)
    table = bioattn.summarize(task, beta_on_test=True)
    pd.testing.assert_frame_equal(bioattn.summarize(padded_task, beta_on_test=True), table, check_exact=True)
    assert bioattn.compare(task, padded_task).difference.tolist() == [0, 0]
    title = plots.accuracy_by_condition(padded_task, table=table).get_title("left")
    assert "n = 3 cues × 8 trials × 2 seeds" in title


def test_design_requires_both_classes_per_condition_but_not_per_cue():
    task = make_custom_task().isel(item=[0])
    task["half"] = task.half.where(task.truth | (task.category != "c0"), -1)
    task["score"] = task.score.where(task.half >= 0)
    table = bioattn.summarize(task)
    responses = (task.score.sel(beta=0) > 0).where(task.half >= 0).where(task.font == SPECIAL_TEXT)
    assert table.baseline[0] == pytest.approx(
        (responses.where(task.truth).mean() + 1 - responses.where(~task.truth).mean()) / 2
    )
    assert table.auc_baseline[0] == pytest.approx(
        bioattn.summarize(task.drop_sel(category="c0")).auc_baseline[0]
    )
    assert "3 cues, 20 trials" in plots.accuracy_by_condition(task, table=table).get_title("left")
    for mask, message in ((task.truth, "needs trials"), (task.half == 0, "must fall in two halves")):
        with pytest.raises(InputError, match=f"same, font: plain {message}"):
            bioattn.summarize(task.assign(half=task.half.where(mask | (task.font == SPECIAL_TEXT), -1)))


def test_find_task_distinguishes_tasks_by_content():
    result = build_tree(
        make_custom_task("zeta"),
        make_custom_task("alpha", "readout"),
        make_custom_task("readout", "readout"),
        make_custom_task("beta"),
    )
    assert bioattn.summarize(result).task.unique().tolist() == ["readout", "alpha", "beta", "zeta"]
    assert find_task(result).task == "beta"
    assert find_task(result, prefer_choices=True).task == "readout"
    selected = bioattn.select_condition(result, font=[SPECIAL_TEXT])
    assert bioattn.trace_roc(selected, task=["zeta"]).task == "zeta"
    with pytest.raises(InputError, match="alpha has choices"):
        plots.roc_path(selected, task="alpha")
    with pytest.raises(InputError, match="layer= takes one value"):
        plots.roc_path(selected, layer=[1, 2])


def test_summarize_reports_distractor_errors_only_if_answer_is_target_label():
    task = make_custom_task(kind="readout")
    reports = xr.concat(
        [task.truth, task.truth.where(False, "b").where(task.font == SPECIAL_TEXT, "")], "item"
    )
    task["source_report"] = reports
    assert (bioattn.summarize(task).distractor_errors_baseline > 0).tolist() == [True, False]
    assert "distractor_errors" not in bioattn.summarize(task.assign(source_report=reports.roll(item=1)))


def test_plots_use_factor_labels_and_mechanism_components():
    task = make_custom_task()
    ax = plots.accuracy_by_condition(task)
    assert ax.get_xlabel() == r"Font (\$)"
    assert [label.get_text() for label in ax.get_xticklabels()] == [r"=\$a/b\$", "plain"]
    assert assign_mechanism_styles(task) == {"custom": get_mechanism_style("tuning")}
    duplicated = task.isel(attention=[0, 0]).assign_coords(attention=["custom", "tuning"])
    assert (
        assign_mechanism_styles(duplicated)["custom"]
        != assign_mechanism_styles(duplicated)["tuning"]
        == get_mechanism_style("tuning")
    )
    assert [panel.name for panel in iter_sweep_panels({"run": task})] == ["run", "run-auc"]
    assert len(plots.gain_by_layer(build_tree(task, simulate_task("readout"))).axes) == 5


@pytest.mark.slow
def test_save_result_applies_overwrite_rules_to_custom_task(tmp_path, disable_figures):
    task = pad_trials(make_custom_task())
    task.to_netcdf(tmp_path / "notes.nc")
    bioattn.save_result(task, tmp_path, compact=True)
    saved = bioattn.load_result(tmp_path)
    assert list(saved) == ["same"]
    assert bioattn.summarize(saved).gain_low.equals(bioattn.summarize(task).gain_low)
    for other in (
        task.assign_attrs(task="other"),
        task.assign_attrs(display_settings='{"gap": 2}'),
        task.assign(score=task.score + 1),
        task.assign(truth=task.truth ^ (task.half == 0)),
        task.assign(half=task.half.where(task.trial < 17, -1)),
        task.assign_coords(font=task.font.str.upper()),
    ):
        with pytest.raises(InputError, match="different experiment"):
            bioattn.save_result(other, tmp_path)
    bioattn.save_result(task.drop_sel(category="idle"), tmp_path)
    bioattn.save_result(make_custom_task("other"), tmp_path, overwrite=True)
    assert sorted(file.name for file in tmp_path.glob("*.nc")) == ["notes.nc", "other.nc"]
    (tmp_path / "other.nc").write_text("cut short")
    with pytest.raises(InputError, match="damaged"):
        bioattn.load_result(tmp_path)


def test_upgrade_format_infers_fields_of_format_2():
    names = ["tuning-freq-additive:wrong-cue", "tuning+spatial", "se:uncued", "custom"]
    config = {"modules": {"custom": "lab:Block"}, "train_together": True, "train_data": ["fsdd"]}
    task = simulate_task(effects={name: [0] for name in names}, trials=4)
    task = find_task(task.assign_coords(level=("trial", [0] * 4)).assign_attrs(config=json.dumps(config)))
    assert task.attention_source.values.tolist() == ["tuning-freq", "tuning+spatial", "se", "custom"]
    assert task.attention_rule.values.tolist() == ["additive", *["multiplicative"] * 3]
    assert task.attention_control.values.tolist() == ["wrong-cue", "", "uncued", ""]
    assert task.attention_kind.values.tolist() == ["gain", "gain", "module", "module"]
    assert (task.training, task.own_code) == ("together on other speakers", 1)
    assert list(json.loads(task.factors)) == ["level"]


def test_check_reserved_names_rejects_every_name_in_results():
    task = find_task(simulate_task(effects={"tuning": [0, 1]}, betas=(0, 1), trials=8))
    task = task.assign(score_refit=task.score, score_features=task.score).drop_vars(
        ["true_accuracy", "true_auc"]
    )
    tables = [bioattn.summarize(task, beta_on_test=True), bioattn.bound_gain(task, margin=0.1)]
    tables += [
        bioattn.compare(task, layer=(1, 2)),
        bioattn.fit_depth_trend(task),
        bioattn.estimate_gain(task),
    ]
    tables += [pd.read_csv(file, nrows=0) for file in BUNDLED_RESULTS.glob("*/summary.csv")]
    names = {*task.variables, *task.dims, *bioattn.trace_roc(task).variables}.union(*tables)
    manual_text = (Path(__file__).parents[2] / "docs" / "results.md").read_text("utf-8")
    variables = manual_text[manual_text.index("| Name |") : manual_text.index("| Attribute |")]
    for row in re.findall(r"^\| `(.*?) \| (.*?) \|", variables, re.MULTILINE):
        names |= {*re.findall(r"`(\w+)`", f"`{row[0]}"), *re.findall(r"(\w+)(?:,|$)", row[1])}
    for name in names - {"level", "distractors", "sex", "onset", "masker"}:
        with pytest.raises(InputError, match="results use"):
            check_reserved_names([], [name])
    for tasks in (["tuning"], ["Training"], ["a/b"], ["same", "SAME"]):
        with pytest.raises(InputError, match="task"):
            check_reserved_names(tasks, [])
    check_reserved_names(["detection", "search_2"], ["set_size", "cutoff_low", "noise level", "masker"])
