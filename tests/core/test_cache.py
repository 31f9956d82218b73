"""Cache entries, and the command that measures and clears them."""

import subprocess
import sys

import numpy as np
import pytest

from bioattn._core import cache
from bioattn.cli.parser import main


def test_cache_command_clears_entries_and_keeps_other_files(empty_cache, capsys):
    other_files = ["notes.txt", "scores/exam.csv", "networks/vgg.safetensors", "data/fsdd/0.wav"]
    for name in other_files:
        (empty_cache / name).parent.mkdir(parents=True, exist_ok=True)
        (empty_cache / name).write_bytes(bytes(2000))
    cache.load_or_compute("gains", "key", lambda: {"f": np.ones(500_000, np.float32)})

    main(["cache"])
    output = " ".join(capsys.readouterr().out.split())
    assert all(text in output for text in (str(empty_cache), "gains 2.0 MB", "downloads 2.0 kB"))
    assert "networks" not in output
    script = "import sys; from bioattn.cli.parser import main; main(['cache', 'clear'])"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"], check=True)
    remaining = {path.relative_to(empty_cache).as_posix() for path in empty_cache.rglob("*")}
    assert remaining == {*other_files, "scores", "networks", "data", "data/fsdd"}


def deny_permission(*args, **kwargs):
    raise PermissionError(13, "Permission denied")


def test_load_or_compute_reads_without_lock(empty_cache, monkeypatch):
    cache.load_or_compute("gains", "key", lambda: {"f": np.ones(2)})
    monkeypatch.setattr(cache, "FileLock", lambda path: pytest.fail("a read took the lock"))
    assert cache.load_or_compute("gains", "key", lambda: pytest.fail("it was recomputed"))["f"].tolist() == [
        1,
        1,
    ]


def test_load_or_compute_works_in_read_only_cache(empty_cache, monkeypatch, capsys):
    monkeypatch.setattr(cache.Path, "mkdir", deny_permission)
    assert cache.load_or_compute("gains", "key", lambda: {"f": np.ones(2)})["f"].tolist() == [1, 1]
    assert "not kept" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")
def test_cache_directories_inherit_permissions_of_root(empty_cache):
    empty_cache.mkdir()
    empty_cache.chmod(0o775)
    cache.save_arrays(path := empty_cache / "scores" / "key" / "entry.safetensors", {"f": np.ones(2)})
    assert [directory.stat().st_mode & 0o777 for directory in path.parents[:2]] == [0o775, 0o775]
