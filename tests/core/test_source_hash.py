"""The source hash changes with the code that computes numbers, and with nothing else."""

import ast
import runpy
import shutil
from pathlib import Path

import pytest

from bioattn._core import source_hash

SOURCE = '''"""Bars."""
WIDTH = 3
"""In pixels."""
def draw(count):
    """Draw bars."""
    if count < 1:
        raise InputError(f"count is {count}")
    logger.info("Drawing")
    notes.append("too thin")
    remedy = "widen them"
    train(label=f"Step {count}")
    height = remove_rounding_error(0.5)
    return "bars"  # a comment
'''
NON_NUMERICAL_MODULES = ("_core/", "corpora/", "analysis/", "experiments/config/", "attention/physiology/")
"""Outside a stage's files, these only store values or produce values that enter the keys themselves."""


@pytest.fixture
def source_path(tmp_path):
    """Return a source file in a minimal package that has the files of the stage `corpus`."""
    for name in ("_core/other.py", "corpora/decoding/a.py", "corpora/splitting/b.py", "corpora/corpus.py"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(SOURCE)
    shutil.copy(source_hash.__file__, tmp_path / "_core")
    return path


def import_hash_function(source_path):
    """Return `hash_stage_source` as a newly started process would have it."""
    return runpy.run_path(str(source_path.parents[1] / "_core" / "source_hash.py"))["hash_stage_source"]


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        *((text, "other words", True) for text in ("Bars.", "In pixels.", "Draw bars.", "a comment")),
        *((text, "other words", True) for text in ("count is", "Drawing", "too thin", "widen them", "Step")),
        ("3", "(3)", True),
        ("3", "4", False),
        ("< 1", "< 2", False),
        ("0.5", "0.25", False),
        ('"bars"', '"dots"', False),
    ],
)
def test_source_hash_ignores_only_text_and_layout(source_path, old, new, is_same):
    original = import_hash_function(source_path)("corpus")
    source_path.write_text(SOURCE.replace(old, new))
    assert (import_hash_function(source_path)("corpus") == original) == is_same


@pytest.mark.parametrize("edited_source", [SOURCE + "WIDTH = 4", SOURCE + "def ("])
def test_source_hash_is_unique_after_edit_during_run(source_path, edited_source):
    hashes = [import_hash_function(source_path)("corpus")]
    running = [import_hash_function(source_path) for _ in range(2)]
    source_path.write_text(edited_source)
    hashes += [hash_source("corpus") for hash_source in running]
    source_path.write_text(SOURCE + "WIDTH = 4")
    assert len({*hashes, import_hash_function(source_path)("corpus")}) == 4


def test_source_hash_raises_for_pattern_without_files(source_path):
    with pytest.raises(FileNotFoundError, match=r"paradigms/.*matches no file"):
        import_hash_function(source_path)("network")


def iter_imported_paths(node):
    """Yield the file of each bioattn module that `node` imports at run time."""
    if isinstance(node, ast.ImportFrom) and node.module.startswith("bioattn."):
        package = source_hash.PACKAGE_DIRECTORY.parent / node.module.replace(".", "/")
        for alias in node.names:
            candidates = package / f"{alias.name}.py", package.with_suffix(".py"), package / "__init__.py"
            yield next(filter(Path.is_file, candidates))
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from iter_imported_paths(child)


@pytest.mark.parametrize("stage", source_hash.STAGES)
def test_stage_includes_every_numerical_import(stage):
    files = source_hash.get_stage_files(stage)
    imported = {path for file in files.values() for path in iter_imported_paths(ast.parse(file.source))}
    names = [path.relative_to(source_hash.PACKAGE_DIRECTORY).as_posix() for path in imported - files.keys()]
    assert [name for name in names if not name.startswith(NON_NUMERICAL_MODULES)] == []
