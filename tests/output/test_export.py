"""The table of trials, the methods text, and their export."""

import codecs
import gzip
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from simulation import simulate_task

import bioattn
from bioattn import InputError
from bioattn._core.registry import CONTROLS, DISPLAYS, RULES, SOURCES
from bioattn.cli.parser import main
from bioattn.experiments.config.toml import OBJECT_MARKER
from bioattn.output.export import trials
from bioattn.output.export.methods_text import DESCRIPTIONS, PLACEHOLDER, REFERENCES
from bioattn.output.poster.render import BUNDLED_RESULTS
from bioattn.output.serialization import serialize_table
from bioattn.paradigms.audio_displays import BUILTIN_MASKERS

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def result(sweep):
    return sweep(
        attention=["tuning", "uniform"], layers=[2, 3], display="array", set_sizes=[2, 4], seeds=[0, 1]
    )


def test_tabulate_trials_reproduces_summary(result):
    table, keys = bioattn.tabulate_trials(result), ["task", "set_size", "attention", "layer"]
    assert not table.duplicated([*keys, "beta", "seed", "cue", "trial"]).any()
    # Neither seed changes a score, so there are 8 attended sets of trials and one baseline.
    assert len(table) == 2 * 2 * (8 + 1) * 5 * 8
    weighted = table.assign(weighted_correct=table["correct"] * table["weight"])
    summary = bioattn.summarize(result).set_index(keys).sort_index()
    np.testing.assert_allclose(
        weighted.query("chosen == 1").groupby(keys)["weighted_correct"].mean(), summary["accuracy"]
    )
    np.testing.assert_allclose(
        weighted.query("beta == 0 and attention == 'none'").groupby(keys[:2])["weighted_correct"].mean(),
        summary.groupby(keys[:2])["baseline"].first(),
    )
    readout = table[table["task"] == "readout"]
    assert ((readout["score"] > 0) == readout["correct"]).all()
    assert (readout["truth"] == readout["place_1"]).all()

    row = table.query("task == 'detection' and beta > 0").iloc[377]
    coordinates = {name: row[name] for name in ("attention", "layer", "beta", "seed", "trial")}
    stored = result["detection"].to_dataset().sel(category=row["cue"], **coordinates)
    assert (row["score"], row["item_1"]) == (stored["score"].item(), stored["source"].values[0])


def test_tabulate_trials_keeps_seeds_and_baselines_that_differ(result):
    task = result["detection"].to_dataset().copy(deep=True)
    task["score"].loc[{"attention": "uniform", "beta": 2, "seed": 1}] += 1
    table = bioattn.tabulate_trials(task)
    assert table.groupby("attention")["seed"].nunique().to_dict() == {"none": 1, "tuning": 1, "uniform": 2}
    task["score"].loc[{"attention": "uniform", "beta": 0}] += 1
    baselines = bioattn.tabulate_trials(task).query("beta == 0")
    assert baselines.groupby("attention").size().to_dict() == {"tuning": 80, "uniform": 80}


@pytest.mark.parametrize(
    ("name", "column"),
    [(name, f"condition_{name}") for name in ("correct", "cue", "weight", "item_1")]
    + [("p", "p"), ("f0", "f0")],
)
def test_export_result_accepts_factor_with_name_of_column(result, tmp_path, name, column):
    task = result["detection"].to_dataset().isel(attention=[0], layer=[0]).rename(set_size=name)
    table_path, methods_path = bioattn.export_result(
        task.assign_attrs(factors=f'{{"{name}": "F"}}'), tmp_path
    )
    table = pd.read_csv(table_path)
    assert (set(table[column]), set(table["correct"])) == ({2, 4}, {0, 1})
    assert "\n| 4 | tuning |" in methods_path.read_text("utf-8")


def test_csv_files_have_byte_order_mark_unless_ascii(result, tmp_path):
    task = result["detection"].to_dataset().isel(attention=[0], layer=[0])
    for label, has_mark in (("a", False), ("café", True)):
        path, _ = bioattn.export_result(task.assign_coords(category=[*"bcde", label]), tmp_path / label)
        for content in (
            gzip.decompress(path.read_bytes()),
            serialize_table(pd.DataFrame({"task": 1, "cue": [label]})),
        ):
            assert content.startswith(codecs.BOM_UTF8) == has_mark
            table = pd.read_csv(io.BytesIO(content))
            assert (table.columns[0], table["cue"].iloc[-1]) == ("task", label)


def test_describe_methods_states_numbers_of_run():
    result = bioattn.load_result(BUNDLED_RESULTS / "party-level")
    text, table = bioattn.describe_methods(result), bioattn.summarize(result)
    row = table.query("attention == 'learned-freq' and level == -6").iloc[0]
    assert f"{100 * row['gain']:.1f} [{100 * row['gain_low']:.1f}, {100 * row['gain_high']:.1f}]" in text
    for fragment in (
        "-12, -6, 0, 6 or 12",
        "3 seeds",
        "resolved in frequency",
        "- Becker et al., 2024. AudioMNIST",
    ):
        assert fragment in text
    assert "Simonyan" not in text
    assert PLACEHOLDER not in text


def test_describe_methods_states_fixed_fields_and_fit_conditions(hums):
    small = {"data": hums, "untrained": True, "layers": 6, "trials": 4, "fit_trials": 16, "betas": 1}
    small |= {"task": "readout", "attention": "learned", "levels": -6, "distractors": 2, "quiet": True}
    text = bioattn.describe_methods(bioattn.run_sweep("audio", fit_in="level", fit_items=10, **small))
    assert "The network heard 1 s in each trial." in text
    assert "The number of other talkers was 2. The sex of the other talkers was unconstrained." in text
    assert "fitted anew for each value of target-to-distractor level (dB)." in text
    assert "at the standard value of distractors, whatever value was tested." in text


def test_describe_methods_distinguishes_fixed_masker_directory_from_builtin_noise():
    task = bioattn.load_result(BUNDLED_RESULTS / "unheard")["readout"].to_dataset().isel(attention=[0])
    task.attrs["display_settings"] = '{"level": -3.0, "distractors": 1, "masker": "/home/me/noise"}'
    text = bioattn.describe_methods(task)
    assert "a recording in the directory *noise*" in text
    assert not re.search("Gaussian|talkers|home", text)


def test_describe_methods_distinguishes_varied_masker_directory_from_builtin_noise():
    task = bioattn.load_result(BUNDLED_RESULTS / "noise")["readout"].to_dataset()
    builtin, recorded = (task.isel(trial=task["masker"] == name) for name in ("noise", "esc10"))
    recorded = recorded.assign_coords(masker=builtin["masker"].variable)
    assert ["Gaussian" in bioattn.describe_methods(selection) for selection in (builtin, recorded)] == [
        True,
        False,
    ]


def test_describe_methods_states_revision_and_flags_user_class_with_builtin_name(result):
    task = result["detection"].to_dataset().isel(attention=[0], layer=[0])
    config = json.loads(task.attrs["config"]) | {"display": "mine:Array"}
    text = bioattn.describe_methods(
        task.assign_attrs(model_revision="abc123", own_code=1, config=json.dumps(config))
    )
    assert "at revision abc123" in text
    assert f"the display *array* {PLACEHOLDER}" in text
    assert "revision" not in bioattn.describe_methods(task)


def test_describe_methods_states_correction_thresholds_and_cue_controls():
    task = simulate_task(effects={"tuning": [1], "tuning:wrong-cue": [-1]}, betas=(0, 0.5, 1), trials=8)
    attrs = bioattn.load_result(BUNDLED_RESULTS / "whisper")["detection"].attrs
    text = bioattn.describe_methods(task.assign_attrs(attrs | task.attrs))
    for fragment in (
        "over the mechanisms, layers and conditions",
        "threshold for each category",
        "for its mechanism",
    ):
        assert fragment in text


def test_describe_methods_states_held_out_speakers_and_cue_clips():
    text = bioattn.describe_methods(bioattn.load_result(BUNDLED_RESULTS / "unheard"))
    assert "30 speakers were drawn at random" in text
    assert "clean examples in each trial was 3." in text


@pytest.mark.parametrize(("source", "takes_clips"), [("tuning+cue-freq", True), ("tuning+spatial", False)])
def test_describe_methods_describes_each_source_of_sum(source, takes_clips):
    task = bioattn.load_result(BUNDLED_RESULTS / "unheard")["readout"].to_dataset().isel(attention=[0])
    text = bioattn.describe_methods(task.assign_coords(attention_source=("attention", [source])))
    assert DESCRIPTIONS["sources"]["tuning"] in text
    assert f" plus {DESCRIPTIONS['sources']['cue' if takes_clips else 'spatial']}" in text
    assert ("clean examples in each trial" in text) == takes_clips


def test_describe_methods_omits_what_selection_excludes():
    result = bioattn.load_result(BUNDLED_RESULTS / "modules-vgg16-middle")
    selection = result.sel(attention=["tuning"], beta=[0, 0.5]).isel(category=[0])
    for fragment in ("with Adam", "choice of β", "over cues"):
        assert fragment in bioattn.describe_methods(result)
        assert fragment not in bioattn.describe_methods(selection)


def test_export_result_escapes_user_text_and_flags_user_components(result, tmp_path):
    task = (
        result["detection"].to_dataset().assign_coords(category=["=1+1", *"bcde"], attention=["a|*b*", "u"])
    )
    task = task.assign_coords(attention_source=("attention", ["mine", "uniform"]))
    table, text = bioattn.export_result(task, tmp_path)
    assert pd.read_csv(table)["cue"].iloc[0] == "'=1+1"
    assert r"*a\|\*b\** multiplied" in text.read_text("utf-8")
    assert f"f was mine {PLACEHOLDER}" in text.read_text("utf-8")


def test_export_command_reads_format1_and_preserves_files(result, tmp_path):
    old, out = shutil.copytree(HERE / "format1" / "sweep", tmp_path / "old"), tmp_path / "out"
    for _ in range(2):
        main(["export", str(old), "--out", str(out)])
    assert len(pd.read_csv(out / "trials.csv.gz")) == len(bioattn.tabulate_trials(bioattn.load_result(old)))
    before = gzip.decompress((out / "trials.csv.gz").read_bytes())
    with pytest.raises(InputError, match="different experiment"):
        bioattn.export_result(result, out)
    (out / "methods.md").write_text("As I have rewritten it.")
    with pytest.raises(InputError, match=r"methods\.md would be replaced"):
        bioattn.export_result(result, out, overwrite=True)
    assert gzip.decompress((out / "trials.csv.gz").read_bytes()) == before


def test_export_result_rejects_too_many_rows_before_writing(result, tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "MAX_ROWS", 1000)
    with pytest.raises(InputError, match="1,440 rows"):
        bioattn.export_result(result, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kind", "names"),
    {
        "displays": DISPLAYS,
        "maskers": BUILTIN_MASKERS,
        "sources": SOURCES,
        "rules": RULES,
        "controls": CONTROLS,
    }.items(),
)
def test_descriptions_cover_registered_components(kind, names):
    assert set(DESCRIPTIONS[kind]) == set(names)


def test_references_are_listed_in_citation_file():
    titles = re.findall(r'title: "?(.*?)"?\n', (HERE.parents[1] / "CITATION.cff").read_text("utf-8"))
    assert {entry["title"] for entry in REFERENCES.values()} <= set(titles)


@pytest.mark.parametrize("source", ["tuning", "custom"])
def test_describe_methods_flags_mechanism_object_once(source):
    task = bioattn.load_result(BUNDLED_RESULTS / "unheard")["readout"].to_dataset().isel(attention=[0])
    config = json.loads(task.attrs["config"]) | {
        "attention": [f"{OBJECT_MARKER}: {task['attention'].item()}>"]
    }
    task = task.assign_coords(attention_source=("attention", [source]))
    text = bioattn.describe_methods(task.assign_attrs(own_code=1, config=json.dumps(config)))
    assert text.count(PLACEHOLDER) == 1


@pytest.mark.slow
def test_export_command_does_not_import_torch(tmp_path):
    code = "import sys, bioattn.cli.parser as cli; cli.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    arguments = ["export", HERE / "format1" / "sweep", "--out", tmp_path]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
