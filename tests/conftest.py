import os
from pathlib import Path

import pytest
from synthetic_data import write_hums, write_pictures

import bioattn

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # each worker has one core; torch reads this when it is imported


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BIOATTN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def real_data():
    """Return the directory that holds audiomnist, fsdd, imagenet20 and imagenette."""
    directory = os.environ.get("BIOATTN_TEST_DATA", "")
    if not directory or not Path(directory).is_dir():
        pytest.skip("BIOATTN_TEST_DATA does not name a directory of real recordings and photographs")
    return Path(directory)


@pytest.fixture(scope="session")
def gratings():
    return bioattn.load_corpus("gratings")


@pytest.fixture(scope="session")
def voices():
    return bioattn.load_corpus("voices")


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("data") / "pictures")


@pytest.fixture(scope="session")
def sweep(pictures):
    """Return a function that runs a small float32 sweep. Its keywords override the defaults."""
    defaults = {"modality": "vision", "data": pictures, "model": "zoo:chain", "trials": 8, "betas": [0.5, 2]}
    return lambda **options: bioattn.run_sweep(**defaults | {"precision": "float32", "quiet": True} | options)


@pytest.fixture(scope="session")
def make_hums():
    return lambda directory, seed=0: bioattn.load_corpus(write_hums(directory, seed))


@pytest.fixture(scope="session")
def hums(make_hums, tmp_path_factory):
    return make_hums(tmp_path_factory.mktemp("data") / "hums")
