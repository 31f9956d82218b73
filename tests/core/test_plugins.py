"""A `module:name` reference gives the code directory's file as it is saved now."""

import importlib
import os
import py_compile
import sys
import time

import pytest

from bioattn import InputError
from bioattn._core.plugins import import_reference, use_code_directory, wrap_user_errors


@pytest.fixture(autouse=True)
def _isolate_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in [name for name in sys.modules if name.startswith("lab_")]:
        del sys.modules[name]


def write_files(directory, **sources):
    for name, source in sources.items():
        path = directory / f"{name.replace('__', '/', 1)}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)


def resolve_reference(reference, directory=None):
    with use_code_directory(directory and str(directory)), wrap_user_errors("the reference fails"):
        return import_reference(reference)


def test_reference_follows_code_directory_with_its_helpers(tmp_path):
    for value in (1, 2):
        write_files(
            tmp_path / str(value), lab_main="from lab_helper import VALUE", lab_helper=f"VALUE = {value}"
        )
    assert [resolve_reference("lab_main:VALUE", tmp_path / name) for name in "121"] == [1, 2, 1]


def test_reference_follows_working_directory(tmp_path, monkeypatch):
    for value in (1, 2):
        write_files(tmp_path / str(value), lab_package__main=f"VALUE = {value}")
        monkeypatch.chdir(tmp_path / str(value))
        assert resolve_reference("lab_package.main:VALUE") == value


def test_reference_does_not_fall_back_to_previous_directory(tmp_path):
    write_files(tmp_path / "first", lab_main="VALUE = 1")
    resolve_reference("lab_main:VALUE", tmp_path / "first")
    with pytest.raises(InputError, match="No module named 'lab_main'"):
        resolve_reference("lab_main:VALUE", tmp_path / "second")


def test_reference_does_not_fall_back_to_working_directory(tmp_path, monkeypatch):
    write_files(tmp_path, lab_main="VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)  # as python -m does
    with pytest.raises(InputError, match="has no module lab_main"):
        resolve_reference("lab_main:VALUE", tmp_path / "moved")


@pytest.mark.parametrize("edited_name", ["lab_main", "lab_helper"])
def test_reference_reloads_file_edited_after_user_import(tmp_path, monkeypatch, edited_name):
    sources = {"lab_main": "from lab_helper import A\nVALUE = A + 1", "lab_helper": "A = 1"}
    write_files(tmp_path, **sources)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("lab_main")
    write_files(tmp_path, **{edited_name: sources[edited_name].replace("1", "5")})
    assert resolve_reference("lab_main:VALUE") == 6


def test_reference_ignores_bytecode_of_same_size_and_second(tmp_path):
    path = tmp_path / "lab_main.py"
    path.write_text("VALUE = 1")
    resolve_reference("lab_main:VALUE")
    bytecode, second = sys.modules.pop("lab_main").__spec__.cached, int(path.stat().st_mtime)
    path.write_text("VALUE = 2")
    os.utime(bytecode, (second + 0.1,) * 2)
    os.utime(path, (second + 0.2,) * 2)
    assert resolve_reference("lab_main:VALUE") == 2


def test_reference_forgets_deleted_name(tmp_path):
    write_files(tmp_path, lab_main="OLD = 1")
    resolve_reference("lab_main:OLD")
    write_files(tmp_path, lab_main="NEW = 1")
    with pytest.raises(InputError, match="unknown function"):
        resolve_reference("lab_main:OLD")


def test_reference_keeps_runtime_values_of_unedited_circular_modules(tmp_path):
    write_files(tmp_path, lab_main="import lab_helper\nVALUE = 1", lab_helper="import lab_main")
    resolve_reference("lab_main:VALUE")
    write_files(tmp_path, lab_main="import lab_helper\nVALUE = 2")
    resolve_reference("lab_main:VALUE")
    sys.modules["lab_main"].VALUE = 3
    assert resolve_reference("lab_main:VALUE") == 3


def test_reference_follows_subdirectory_that_module_adds_to_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = (
        "import os, sys\nsys.path.append(os.path.dirname(__file__) + '/lib')\nfrom lab_helper import VALUE"
    )
    for value in (1, 2):
        write_files(tmp_path / str(value), lab_main=source, lib__lab_helper=f"VALUE = {value}")
        assert resolve_reference("lab_main:VALUE", tmp_path / str(value)) == value


@pytest.mark.parametrize(
    ("source", "edited_file"),
    [
        ("import lab_package.util\nVALUE = lab_package.VALUE", "lab_package/__init__.py"),
        (
            "import importlib\nhelper = importlib.import_module('lab_helper')\nVALUE = helper.VALUE",
            "lab_helper.py",
        ),
        (
            "import pathlib\nVALUE = int((pathlib.Path('lab_package') / 'n.txt').read_text()[8:])",
            "lab_package/n.txt",
        ),
    ],
)
def test_reference_follows_edited_dependency(tmp_path, source, edited_file):
    write_files(tmp_path, lab_main=source, lab_package__util="")
    for value in (1, 20):
        (tmp_path / edited_file).write_text(f"VALUE = {value}")
        assert resolve_reference("lab_main:VALUE") == value


def test_reference_keeps_value_assigned_after_user_import(tmp_path, monkeypatch):
    write_files(tmp_path, lab_main="VALUE = 1\ndef get_value(): return VALUE")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("lab_main")
    module.VALUE = 2
    os.utime(module.__spec__.cached, (time.time() + 1,) * 2)  # else both files may fall in one clock tick
    assert resolve_reference("lab_main:get_value")() == 2


def test_reference_reloads_edit_that_another_process_compiled(tmp_path, monkeypatch):
    write_files(tmp_path, lab_main="def get_value(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("lab_main")
    write_files(tmp_path, lab_main="def get_value(): return 20")
    py_compile.compile(tmp_path / "lab_main.py")
    assert resolve_reference("lab_main:get_value")() == 20
