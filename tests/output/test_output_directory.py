"""Atomic writes to an output directory, and the protection of files in it."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import bioattn
from bioattn import InputError
from bioattn._core import cache
from bioattn._core.output_manifest import MANIFEST_NAME, OUTPUT_FILE_NAMES, list_owned_files
from bioattn.cli.parser import main
from bioattn.output.directory import OutputDirectory, finish_pending_write
from bioattn.output.serialization import read_dataset, serialize_dataset

FORMAT1 = Path(__file__).parent / "format1"


def make_files(marker, *tasks):
    """Return the files of a sweep, whose contents start with `marker`."""
    return {name: f"{marker} {name}".encode() for name in (*(f"{task}.nc" for task in tasks), "summary.csv")}


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.glob("[!.]*")}


@contextmanager
def limit_file_size(size):
    """Simulate a full disk by limiting files to `size` bytes."""
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("before", "after"),
    [("detection readout", "detection readout"), ("detection readout", "readout"), ("readout", "detection")],
)
def test_write_killed_at_any_step_leaves_one_complete_result(tmp_path, monkeypatch, before, after):
    old, new, snapshots = make_files("old", *before.split()), make_files("new", *after.split()), []
    directory = OutputDirectory(tmp_path / "out", "sweep", overwrite=True)
    directory.write(old)

    def wrap_with_snapshot(operation):
        def wrapper(*args, **options):
            snapshots.append(shutil.copytree(directory.path, tmp_path / str(len(snapshots))))
            return operation(*args, **options)

        return wrapper

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", wrap_with_snapshot(Path.replace))
        patch.setattr(Path, "unlink", wrap_with_snapshot(Path.unlink))
        directory.write(new)
    assert any(read_files(snapshot) not in (old, new) for snapshot in snapshots)
    for snapshot in snapshots:
        assert len({content[:3] for content in read_files(snapshot).values()}) == 1
        assert list_owned_files(snapshot) == read_files(snapshot).keys()
        finish_pending_write(snapshot)
        assert read_files(snapshot) in (old, new)
        OutputDirectory(snapshot, "sweep", overwrite=True).write(new)
        assert read_files(snapshot) == new
        assert not list(snapshot.glob("*.part"))


def test_check_reports_file_open_on_windows(tmp_path, monkeypatch):
    def rename_unless_summary(path, target, rename=Path.rename):
        if path.name == "summary.csv":
            raise PermissionError(13, "The file is being used by another process")
        return rename(path, target)

    directory, old = OutputDirectory(tmp_path, "sweep", overwrite=True), make_files("old", "detection")
    directory.write(old)
    monkeypatch.setattr(Path, "rename", rename_unless_summary)
    for operation in (directory.check, lambda: directory.write(make_files("new", "detection"))):
        with pytest.raises(InputError, match=r"summary\.csv cannot be replaced; close it"):
            operation()
    assert read_files(tmp_path) == old


def test_write_rejects_all_but_one_concurrent_run(tmp_path):
    def try_write(marker):
        try:
            OutputDirectory(tmp_path, "sweep", contains_saved=lambda: False).write(
                make_files(marker, "detection", "readout")
            )
        except InputError:
            return None
        return marker

    with ThreadPoolExecutor(4) as pool:
        (winner,) = filter(None, pool.map(try_write, "abcd"))
    assert read_files(tmp_path) == make_files(winner, "detection", "readout")


@pytest.mark.parametrize("name", ["summary.csv", "readout.nc", "sweep.pdf"])
def test_write_preserves_file_edited_or_added_by_user(tmp_path, name):
    directory = OutputDirectory(tmp_path, "sweep", overwrite=True)
    directory.write(make_files("old", "detection", "readout"))
    (tmp_path / name).write_text("user content")
    before = read_files(tmp_path)
    for operation in (directory.check, lambda: directory.write(make_files("new", "detection"))):
        with pytest.raises(InputError, match=f"{name} would be replaced"):
            operation()
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("command", "arguments", "computation"),
    [
        (
            "sweep",
            "--modality vision --model zoo:chain --overwrite --data",
            "experiments.sweep.workers.dispatch_scoring",
        ),
        (
            "tuning",
            "--modality vision --model zoo:chain --overwrite --data",
            "attention.physiology.responses.compute_observer_tuning",
        ),
        (
            "train",
            "--model resnet18 --attention gam --overwrite --data",
            "experiments.module_training.comparison.TrainingComparison.run",
        ),
        ("data", "", "plots.corpus_examples.draw_example_trials"),
    ],
)
def test_commands_check_directory_before_computing(
    pictures, tmp_path, monkeypatch, capsys, command, arguments, computation
):
    monkeypatch.setattr(f"bioattn.{computation}", None)
    (user_file := tmp_path / OUTPUT_FILE_NAMES[command][-1]).write_text("user content")
    with pytest.raises(SystemExit, match="2"):
        main([command, *arguments.split(), str(pictures), "--out", str(tmp_path)])
    assert f"{user_file} would be replaced" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [user_file]


def test_write_ignores_manifest_entries_outside_directory(tmp_path):
    OutputDirectory(tmp_path, "sweep").write(make_files("outer", "detection"))
    checksums = json.loads((tmp_path / MANIFEST_NAME).read_text())["sweep"]["files"]
    (inner := tmp_path / "inner").mkdir()
    (inner / MANIFEST_NAME).write_text(
        json.dumps({"sweep": {"files": {f"../{k}": v for k, v in checksums.items()}}})
    )
    OutputDirectory(inner, "sweep", overwrite=True).write(make_files("inner", "detection"))
    assert (tmp_path / "detection.nc").exists()


def test_check_requires_same_model_and_data_across_commands(tmp_path):
    shutil.copy(FORMAT1 / "sweep" / "detection.nc", tmp_path)
    attrs = read_dataset(tmp_path / "detection.nc").attrs
    OutputDirectory(tmp_path, "tuning", attrs).check()
    OutputDirectory(tmp_path, "data", {"data": attrs["data"]}).check()
    for command, new_attrs in (
        ("tuning", attrs | {"weights_digest": "other"}),
        ("data", {"data": "other"}),
        ("train", attrs),
    ):
        with pytest.raises(InputError, match=r"detection\.nc is from another experiment"):
            OutputDirectory(tmp_path, command, new_attrs, overwrite=True).check()
    readout = read_dataset(FORMAT1 / "sweep" / "readout.nc")
    (tmp_path / "readout.nc").write_bytes(serialize_dataset(readout.assign_attrs(data_digest="other")))
    with pytest.raises(InputError, match="more than one experiment"):
        bioattn.load_result(tmp_path)


def test_command_reports_full_cache_in_one_line(pictures, empty_cache, tmp_path, capsys):
    arguments = ["tuning", "--modality", "vision", "--model", "zoo:chain", "--data", str(pictures)]
    with pytest.raises(SystemExit, match="1"), limit_file_size(2000):
        main([*arguments, "--out", str(tmp_path / "out")])
    (line,) = capsys.readouterr().err.splitlines()
    assert str(empty_cache) in line
    assert "make room" in line


def test_write_on_full_disk_names_file_and_keeps_saved_result(tmp_path):
    old = make_files("old", "readout")
    (directory := OutputDirectory(tmp_path, "sweep", overwrite=True)).write(old)
    for name, operation in {
        "sweep.png": lambda: directory.write(make_files("new", "detection") | {"sweep.png": bytes(9000)}),
        "entry": lambda: cache.save_arrays(tmp_path / "entry", {"zeros": [0.0] * 9000}),
    }.items():
        with pytest.raises(OSError, match=name), limit_file_size(4000):
            operation()
        assert read_files(tmp_path) == old
        assert not list(tmp_path.glob("*.part"))
