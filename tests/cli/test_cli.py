"""End-to-end tests of the command line."""

import shutil
import subprocess
import sys

import pandas as pd
import pytest
import xarray as xr

import bioattn
from bioattn.cli.parser import main

MODEL_ARGUMENTS = ["--modality", "vision", "--model", "zoo:chain"]


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("--help", 0, "--attention"),
        ("", 2, "--modality (audio or vision)"),
        ("--modality smell", 2, "audio"),
        ("--modality audio --layer 3", 2, "unknown option '--layer'; did you mean --layers?"),
        ("--modality audio --attention tunning", 2, "choose from tuning"),
        ("--modality audio --betas nan", 2, "finite"),
        ("--modality audio --display array", 2, "for vision"),
        ("--modality audio --data nowhere", 2, "does not exist"),
    ],
)
def test_help_and_invalid_options_do_not_import_torch(arguments, status, expected):
    command = [sys.executable, "-X", "importtime", "-m", "bioattn.sweep", *arguments.split()]
    process = subprocess.run(command, capture_output=True, encoding="utf-8")
    imported = [
        line.rpartition("|")[2].strip()
        for line in process.stderr.splitlines()
        if line.startswith("import time")
    ]
    assert "bioattn.cli.parser" in imported
    assert "torch" not in imported
    assert process.returncode == status
    assert expected in (process.stderr.splitlines()[-1] if status else process.stdout)
    assert len(process.stderr.splitlines()) - len(imported) == (status != 0)


def test_sweep_command_reports_builtin_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["sweep", *MODEL_ARGUMENTS, "--trials", "4", "--layers", "3", "together"])
    output, (directory,) = capsys.readouterr().out, (tmp_path / "results").iterdir()
    assert (
        output.index("built-in stimuli; use --data") < output.index("Time:") < output.index("threshold_only")
    )
    assert "beta_half0 beta_half1" in output
    assert all(str(file.relative_to(tmp_path)) in output for file in directory.glob("[!.]*"))
    table = pd.read_csv(directory / "summary.csv")
    assert table["builtin"].all()
    assert table["depth"].isna().tolist() == [False, True] * 2


@pytest.mark.slow
def test_commands_escape_labels_in_paths_figures_and_csv(pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(pictures, tmp_path / "=1+1")
    (data / "a").rename(data / "$x^$")
    main(["data", str(data)])
    for command in (["sweep", "--layers", "3", "--categories", "$x^$"], ["tuning"]):
        main([*command, *MODEL_ARGUMENTS, "--data", str(data)])
    assert all(directory.name.startswith("1-1-") for directory in (tmp_path / "results").iterdir())
    assert len(list(tmp_path.glob("results/*/*.png"))) == 3
    assert ",=1+1" not in next(tmp_path.glob("results/*/summary.csv")).read_text("utf-8")


def test_tuning_command_saves_and_protects_result(pictures, tmp_path, capsys):
    command = ["tuning", "--modality", "vision", "--model", "zoo:residual"]
    command += ["--data", str(pictures), "--out", str(tmp_path)]
    main(command)
    main(command)
    assert xr.load_dataset(tmp_path / "tuning.nc")["relu#2"].shape == (5, 32)
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--seed", "1"])
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.slow
def test_pretrain_command_caches_network_for_sweep(tmp_path, empty_cache, monkeypatch, capsys):
    monkeypatch.setattr("bioattn.models.audio_cnn.MAX_STEPS", 10)
    main(["pretrain", "--window", "0.25"])
    assert "Accuracy of digit on clean test clips" in capsys.readouterr().out
    monkeypatch.delattr("bioattn.models.training.classifier.minimize_loss")
    arguments = "sweep --modality audio --window 0.25 --layers 6 --trials 4 --fit-items 20"
    main([*arguments.split(), "--out", str(tmp_path / "out")])
    assert pd.read_csv(tmp_path / "out" / "summary.csv")["layer"].tolist() == ["conv6", "conv6"]


def test_version_flag_prints_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"bioattn {bioattn.__version__}\n"
