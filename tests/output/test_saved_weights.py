"""A result directory has the weights to repeat its run on a machine where training would give others."""

import shutil
import tomllib

import miniature
import pytest
import xarray as xr

import bioattn
from bioattn import InputError
from bioattn._core import weight_store
from bioattn.attention.joint_training import trainer
from bioattn.attention.mechanisms import fitting
from bioattn.models import audio_cnn

SMALL = {"task": "readout", "layers": 6, "betas": 1, "categories": "low", "precision": "float32"}
RUNS = {
    "frozen": {"attention": ["cue-freq", "learned"]},
    "together": {"attention": "learned", "train_together": True, "train_steps": 10},
}


@pytest.fixture
def run_uncached(hums, tmp_path, monkeypatch, skip_figures):
    """Return a function that runs a small audio sweep with an empty cache."""
    miniature.shrink_defaults(monkeypatch)
    monkeypatch.setattr(audio_cnn, "MAX_STEPS", 6)

    def run_sweep(name, **options):
        monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / f"cache of {name}"))
        return bioattn.run_sweep("audio", data=hums, out=tmp_path / name, **options)

    return run_sweep


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.slow
def test_run_sweep_with_saved_config_loads_weights_without_training(
    kind, run_uncached, tmp_path, monkeypatch, capsys
):
    first = run_uncached("original", **SMALL, **RUNS[kind])
    bioattn.save_result(bioattn.load_result(tmp_path / "original"), tmp_path / "copy")
    shutil.rmtree(tmp_path / "original")
    bioattn.save_result(first["readout"], tmp_path / "copy")  # saving one task keeps the weights
    forward = audio_cnn.AudioCNN.forward
    monkeypatch.setattr(audio_cnn.AudioCNN, "forward", lambda model, x: forward(model, x))  # new bytecode
    for module in (audio_cnn, trainer, fitting):
        monkeypatch.setattr(module, "run_cached_training", lambda *args: pytest.fail("retrained"))
    monkeypatch.setattr(
        "bioattn.attention.mechanisms.embedding.VoiceEmbedding._fit", lambda *args: pytest.fail("refitted")
    )
    xr.testing.assert_equal(run_uncached("rerun", config=tmp_path / "copy" / "config.toml"), first)
    assert "anew" not in capsys.readouterr().out
    assert (tmp_path / "rerun" / "weights.safetensors").exists()


@pytest.mark.slow
def test_run_sweep_ignores_mismatched_weights_and_reports_corrupt_ones(
    run_uncached, tmp_path, monkeypatch, capsys
):
    first = run_uncached("original", **SMALL)
    other = run_uncached("other", config=tmp_path / "original" / "config.toml", seed=1)
    assert capsys.readouterr().out.count("trains those anew") == 1
    assert other["readout"].attrs["weights_digest"] != first["readout"].attrs["weights_digest"]

    (tmp_path / "original" / "weights.safetensors").write_bytes(b"half a download")
    with pytest.raises(InputError, match=r"weights\.safetensors is missing or damaged"):
        run_uncached("again", config=tmp_path / "original" / "config.toml")
    xr.testing.assert_equal(bioattn.load_result(tmp_path / "original"), first)

    monkeypatch.setattr(weight_store, "MAX_BYTES", 1000)
    run_uncached("large", **SMALL)
    assert weight_store.TOO_LARGE_NOTE in capsys.readouterr().out
    assert "weights" not in tomllib.loads((tmp_path / "large" / "config.toml").read_text("utf-8"))
