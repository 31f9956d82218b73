"""A control of the cue is scored at the β that its mechanism chose."""

import pytest
from simulation import simulate_task

import bioattn
from bioattn import InputError, plots
from bioattn.analysis.grid_boundaries import find_grid_extensions
from bioattn.analysis.results import find_task
from bioattn.analysis.schema import BETA_COLUMNS

CONTROL = "spatial:wrong-cue"


@pytest.fixture(scope="module")
def task():
    """A result in format 1, whose valid cue is best at β = 1 and whose controls are least harmful at 0.05."""
    effects = {CONTROL: [-1.0], "spatial": [1.0], "spatial:negated": [-1.0]}
    return simulate_task(effects=effects, betas=(0, 0.05, 1), memory=0.95)


def test_summarize_scores_only_cue_control_at_reference_beta(task):
    table = bioattn.summarize(task, beta_on_test=True)
    assert table[BETA_COLUMNS].values.tolist() == [[1, 1], [1, 1], [0.05, 0.05]]
    assert table["beta_source"].tolist() == ["spatial", "spatial", "spatial:negated"]
    at_full_strength = bioattn.estimate_gain(task, beta=1)["gain"][0]
    assert table.loc[0, ["gain", "gain_beta_chosen_on_test"]].tolist() == pytest.approx(
        [at_full_strength] * 2
    )
    assert table["auc_gain_by_auc"][0] < -0.2


def test_inference_scores_cue_control_at_reference_beta(task):
    expected = bioattn.estimate_gain(task, beta=1)["gain"][0]
    assert bioattn.estimate_gain(task)["gain"][0] == expected
    assert bioattn.compare(task, attention=(CONTROL, "spatial"))["first"][0] == expected
    assert expected < bioattn.bound_gain(task)["at_most"][0] < -0.2


def test_summarize_uses_recorded_reference_of_user_control(task):
    named = find_task(task).assign_coords(attention_reference=("attention", ["", "", "spatial"]))
    assert bioattn.summarize(named)["beta_half0"].tolist() == [0.05, 1, 1]


def test_summarize_rejects_selection_without_reference(task):
    selected = find_task(task).sel(attention=CONTROL)
    with pytest.raises(InputError, match="β that spatial chooses"):
        bioattn.summarize(selected)
    assert bioattn.summarize(selected.sel(beta=[0, 1]))["gain"][0] < -0.2
    assert bioattn.measure_by_beta(selected)["accuracy"].notnull().all()


def test_summarize_uses_strongest_beta_if_reference_was_never_run(task):
    row = bioattn.summarize(task.sel(attention=[CONTROL])).iloc[0]
    assert (row["beta_half0"], row["beta_half1"], row["beta_source"]) == (1, 1, "strongest")


def test_summarize_reports_control_that_lacks_reference_beta(task):
    partial = task.copy(deep=True)
    partial["swept"][0, 0, 2] = False
    assert bioattn.summarize(partial)["beta_source"][0] == "spatial, on the shared grid"


def test_find_grid_extensions_ignores_cue_control():
    effects = {"tuning": [0.0], "tuning:swapped": [2.0], "tuning:shuffled": [2.0]}
    extensions = find_grid_extensions(
        find_task(simulate_task(effects=effects, betas=(0, 0.1, 0.3), memory=1))
    )
    assert {extension.attention for extension in extensions} == {"tuning:shuffled"}


def test_summarize_flags_grid_that_only_harms():
    task = simulate_task(effects={"good": [1], "harmful": [-1], "good:swapped": [-1]}, betas=(0, 0.5, 1))
    assert bioattn.summarize(task)["grid_may_start_too_high"].tolist() == [False, True, False]


def test_figures_show_chosen_beta(task):
    assert [text.get_text() for text in plots.accuracy_by_layer(task).texts][1::2] == ["1", "1", "0.05"]
    assert sorted(text.get_text() for text in plots.gain_by_mechanism(task).texts) == ["β 0.05", "β 1", "β 1"]
    (footnote, _) = sorted(plots.gain_by_layer(task).texts, key=lambda text: text.get_text(), reverse=True)
    assert f"{CONTROL} is scored at the β of spatial" in footnote.get_text()


def test_accuracy_by_layer_compares_cue_controls_of_two_results(task):
    title = plots.accuracy_by_layer({"a": task, "b": task}).get_title("left")
    assert title.count("p = 1") == 3
