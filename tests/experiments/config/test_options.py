"""Option validation, generated signatures and config files."""

import inspect
import itertools
import json
import os
import pydoc
import shutil
import sys
import tomllib

import numpy as np
import pytest
import xarray as xr

import bioattn
from bioattn._core.errors import InputError
from bioattn.cli.parser import main, parse_arguments
from bioattn.experiments.config import SweepOptions
from bioattn.experiments.config.fields import get_option_specs
from bioattn.experiments.config.toml import build_config_files
from bioattn.output.directory import OutputDirectory
from bioattn.paradigms.display import list_factor_values


@pytest.fixture
def parse_config(tmp_path):
    """Return a function that parses a command with `text` as its config file."""

    def parse_text(text, *arguments, command="sweep"):
        (tmp_path / "run.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return parse_arguments([command, "--config", str(tmp_path / "run.toml"), *arguments])[1]

    return parse_text


@pytest.mark.parametrize("name", ["run_sweep", "compare_training", "trained_backbone"])
def test_generated_docstring_documents_every_parameter(name):
    function = getattr(bioattn, name)
    help_text = pydoc.plain(pydoc.render_doc(function))
    parameters = inspect.signature(function).parameters
    assert all(f" {parameter}: " in function.__doc__ for parameter in parameters)
    assert parameters["precision"].default == "auto"
    assert "Choices: auto, float32. Default: auto." in " ".join(help_text.split())
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values())
    with pytest.raises(InputError, match=r"unknown option 'fititems'; did you mean fit_items=\?"):
        function(fititems=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": [8, 9]}, "trials= takes one value"),
        ({"trials": True}, "trials= must be a whole number"),
        ({"refit": "no"}, "refit takes true or false"),
        ({"data": ["fsdd", "voices"]}, "data= takes one value"),
        ({"preset": max}, "preset= takes a name"),
        ({"layers": []}, "at least one value"),
        (
            {"factors": "level"},
            r"takes name=value,value or, in Python, \{name: \[value, value\]\}; got 'level'",
        ),
    ],
)
def test_run_sweep_rejects_wrong_types(options, message):
    with pytest.raises(InputError, match=message):
        bioattn.run_sweep("audio", **options)


def test_options_accept_scalar_or_list():
    assert SweepOptions("audio", trials=[8], betas=0.5) == SweepOptions(["audio"], trials=8, betas=[0.5, 0.5])


def test_config_file_accepts_bom_and_crlf_and_yields_to_flags(parse_config, tmp_path):
    text = "\ufeffmodality = 'audio'\r\nfit-items = 5\r\nfit_trials = 16\r\nlayers = 3\r\nrefit = true\r\n"
    assert parse_config(text) == SweepOptions(
        "audio", fit_items=5, fit_trials=16, layers=3, refit=True, config=tmp_path / "run.toml"
    )
    options = parse_config(text, "--layers", "1", "--layers", "2", "--no-refit")
    assert (options.layers, options.refit, options.fit_items) == (("1", "2"), False, 5)


def test_config_file_resolves_paths_against_its_directory_and_keeps_names(parse_config, tmp_path):
    (tmp_path / "voices").mkdir()
    (tmp_path / "fsdd").mkdir()
    options = parse_config(
        "modality='audio'\ndata='voices'\nout='voices'\nattention='cue'\ntrain-together=true\n"
        "train-data=['fsdd', 'audiomnist', 'mine/clips.csv']"
    )
    assert (options.data, options.out) == ("voices", str(tmp_path / "voices"))
    assert options.train_data == (str(tmp_path / "fsdd"), "audiomnist", str(tmp_path / "mine/clips.csv"))
    assert parse_config("data='mine'", command="data").data == str(tmp_path / "mine")
    assert parse_config("data='mine'", "--seed", "1", "other", command="data").data == "other"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer = 3", "at layer: unknown option 'layer'; did you mean layers"),
        ("trials = 'many'", "at trials: .*whole number"),
        ("config = 'other.toml'", "at config: unknown option"),
        ("data = 3", "at data: .*in quotes"),
        ("fit-items = 3\nfit_items = 4", "at fit_items: .*twice"),
        ("seed = 1\nmodality = audio", "line 2"),
        ('seed = 1\ndata = "C:\\data"', "line 2.*single quotes"),
        ('data = "C:\\temp\\new"', "at data: .*single quotes"),
        ("seed = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_config_file_error_names_key_or_line(parse_config, text, message):
    with pytest.raises(InputError, match=rf"run\.toml.*{message}"):
        parse_config(text)


def test_config_file_requires_objects_again(parse_config, gratings):
    recorded = SweepOptions("vision", data=gratings, sources={"mine": max}).as_json()
    (text,) = build_config_files("sweep", json.dumps(recorded), None, ()).values()
    with pytest.raises(InputError, match=r"at data: .*again"):
        parse_config(text)
    with pytest.raises(InputError, match=r"at sources: .*again"):
        parse_config(text, "--data", "gratings")
    assert parse_config(text, "--data", "gratings", "--sources", "mine=a:b").attention == ("tuning", "mine")
    assert build_config_files("sweep", '{"modality": "vision", "data": "gratings"}', None, ()) == {}


def test_config_file_round_trips_every_recorded_option(parse_config):
    options = SweepOptions(
        "audio", attention="da", modules="mine=a:B", betas=1e-7, levels=-6, categories=['β "\\ 😀', 7], seed=2
    )
    (text,) = build_config_files("sweep", json.dumps(options.as_json()), None, ()).values()
    assert parse_config(text).as_json() == options.as_json()
    assert get_option_specs(SweepOptions).keys() - options.as_json().keys() == {
        "config",
        "out",
        "overwrite",
        "quiet",
        "weights",
    }


def test_config_file_repeats_run_from_another_directory(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr("bioattn.output.sweeps.render_figure_files", lambda *args: {})
    monkeypatch.setattr("bioattn.plots.gain_by_layer", lambda *args, **kwargs: None)
    (project := tmp_path / "here").mkdir()
    (project / "my_network.py").write_text("from zoo import chain")
    monkeypatch.chdir(project)
    small = {"task": "detection", "layers": 3, "betas": 1, "trials": 4, "categories": "a", "seed": 1}
    data = os.path.relpath(shutil.copytree(pictures, project / "photos"))
    first = bioattn.run_sweep("vision", data=data, model="my_network:chain", **small, out="run", quiet=True)

    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "my_network")
    main(["sweep", "--config", "here/run/config.toml", "--out", "here/run"])
    xr.testing.assert_equal(bioattn.load_result("here/run"), first)
    assert [file.name for file in project.glob("run/*.toml")] == ["config.toml"]


def test_output_directory_preserves_user_config_file(tmp_path):
    (tmp_path / "config.toml").write_text("seed = 1  # mine")
    for seed in (2, 3):
        directory = OutputDirectory(tmp_path, "train", {"config": json.dumps({"seeds": [seed]})})
        directory.check()
        directory.write({})
    assert (tmp_path / "config.toml").read_text() == "seed = 1  # mine"
    assert tomllib.loads((tmp_path / "config-2.toml").read_text()) == {"seeds": [3]}
    assert len(list(tmp_path.glob("*.toml"))) == 2


def test_train_command_requires_attention(parse_config):
    with pytest.raises(InputError, match="bioattn pretrain"):
        parse_arguments(["train", "--data", "fsdd"])
    assert parse_config("attention = 'se'\nseeds = [1, 2]", "--seed", "4", command="train").seeds == (4,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 10**12}, "from 4 to 1,000,000"),
        ({"fit_trials": 10**9}, "to 1,000,000"),
        ({"fit_items": 10**12}, "to 4,294,967,295"),
        ({"seeds": range(10**5)}, "100,000 values, past the limit of 1,000"),
        ({"betas": np.linspace(0, 1, 20_000)}, "past the limit of 10,000"),
        ({"layers": range(10**12)}, "more than 100,000 values"),
        ({"levels": itertools.count()}, "more than 100,000 values"),
        ({"factors": {"level": np.linspace(0, 1, 10**6)}}, "more than 100,000 values"),
        ({"display": bioattn.Mixture(level=range(10**7))}, "more than 100,000 values"),
        ({"levels": np.linspace(0, 1, 49)}, "49 conditions are past the limit"),
    ],
)
def test_run_sweep_states_limit_that_is_exceeded(hums, options, message):
    with pytest.raises(InputError, match=message):
        bioattn.run_sweep("audio", data=hums, untrained=True, **options)


def test_options_keep_close_floats_distinct_and_remove_rounding_error():
    values = [3 * 0.1, np.float32(0.3), 0.3, 0.3000001, 0.3000002]
    options = SweepOptions("audio", levels=values, betas=values)
    assert options.levels == options.betas == (0.3, 0.3000001, 0.3000002)
    assert list_factor_values(bioattn.Mixture(level=values), {}) == {"level": list(options.levels)}


def test_config_records_model_and_masker_directories_as_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "encoder").mkdir()
    (tmp_path / "encoder" / "config.json").touch()
    saved = SweepOptions("audio", model="encoder", factors={"masker": ["noise", "streets"]}).as_json()
    assert saved["model"] == str(tmp_path / "encoder")
    assert saved["factors"] == {"masker": ["noise", str(tmp_path / "streets")]}
