"""Every kind of training gives the same weights whether or not it is interrupted and resumed."""

import numpy as np
import pytest
import torch
from torch import nn

import bioattn
from bioattn._core import cache
from bioattn.models.audio_cnn import build_audio_cnn, train_audio_cnn
from bioattn.models.training import checkpoints


class StochasticModule(nn.Module):
    """A module that uses dropout, and has a buffer that is replaced at each step."""

    def __init__(self, channels):
        super().__init__()
        self.weight, self.drop = nn.Parameter(torch.zeros(channels, 1, 1)), nn.Dropout()
        self.register_buffer("running_mean", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.running_mean = 0.9 * self.running_mean + 0.1 * x.detach().mean()
        return x + self.drop(self.weight * (x - self.running_mean))


@pytest.fixture
def trainings(sweep, hums, pictures, monkeypatch):
    monkeypatch.setattr("bioattn.models.audio_cnn.MAX_STEPS", 8)
    monkeypatch.setattr("bioattn.models.audio_cnn.BATCH_SIZE", 4)
    common_options = {"task": "detection", "layers": 2, "trials": 4, "betas": [1], "fit_items": 10}
    audio_options = {"modality": "audio", "data": hums, "model": "zoo:listener", "categories": "low"}
    return {
        "audio-cnn": lambda: train_audio_cnn(
            build_audio_cnn("audio-cnn", hums, None, 0), hums, 0, torch.device("cpu")
        ),
        "module": lambda: sweep(
            **common_options, categories="a", attention="x", modules={"x": StochasticModule}, fit_trials=16
        ),
        "together": lambda: sweep(
            **common_options, **audio_options, attention="cue", train_together=True, train_steps=10
        ),
        "from scratch": lambda: bioattn.compare_training(
            data="wine", attention="gam", seeds=[0], epochs=2, rate=0.3, quiet=True
        ),
    }


def load_trained_entries(directory):
    """Load every trained entry in the cache `directory`, with its timings set to 0."""
    files = [
        file
        for kind in ("networks", "gains", "trainings")
        for file in directory.rglob(f"{kind}/*.safetensors")
    ]
    return {file.name: cache.load_arrays(file) | {"seconds": 0, "fit seconds": 0} for file in files}


@pytest.mark.parametrize("kind", ["audio-cnn", "module", "together", "from scratch"])
@pytest.mark.slow
def test_resumed_training_matches_uninterrupted_training(trainings, kind, tmp_path, monkeypatch):
    steps, interrupt_step, original_step = 0, None, torch.optim.AdamW.step

    def count_step(optimizer):
        nonlocal steps
        steps += 1
        if steps == interrupt_step:
            raise KeyboardInterrupt
        return original_step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", count_step)
    monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / "uninterrupted"))
    trainings[kind]()
    total_steps, steps, interrupt_step = steps, 0, steps - 2

    monkeypatch.setenv("BIOATTN_CACHE", str(tmp_path / "interrupted"))
    monkeypatch.setattr(checkpoints.Checkpoint, "is_due", lambda self: steps == interrupt_step - 2)
    with pytest.raises(KeyboardInterrupt):
        trainings[kind]()
    trainings[kind]()
    assert steps == total_steps + 2
    assert load_trained_entries(tmp_path / "uninterrupted")
    np.testing.assert_equal(
        load_trained_entries(tmp_path / "interrupted"), load_trained_entries(tmp_path / "uninterrupted")
    )
    assert not list(tmp_path.rglob("checkpoints/*"))


def test_checkpoint_is_due_after_interval_and_ignores_corrupt_file(tmp_path, monkeypatch):
    now = 0.0
    monkeypatch.setattr(checkpoints.time, "monotonic", lambda: now)
    checkpoint = checkpoints.Checkpoint(tmp_path / "state")
    assert not checkpoint.is_due()
    now += checkpoints.MIN_INTERVAL_SECONDS
    assert checkpoint.is_due()
    checkpoint.save({"step": 3})
    assert (checkpoint.is_due(), checkpoint.load()) == (False, {"step": 3})
    checkpoint.path.write_bytes(checkpoint.path.read_bytes()[:-1] + b"?")
    assert checkpoint.load() is None
