"""The audio CNN's training, cache key and data augmentation."""

import copy

import numpy as np
import pytest
import torch

import bioattn
from bioattn.models import audio_cnn
from bioattn.models.audio_augmentation import add_noise, sample_excerpts


@pytest.mark.slow
def test_audio_cnn_trains_on_fit_items_and_is_cached(voices, monkeypatch, empty_cache):
    monkeypatch.setattr(audio_cnn, "MAX_STEPS", 120)
    decoded_rows = set()

    def decode_and_record(row, item_format):
        decoded_rows.add(row)
        return voices.decode(row, item_format)

    corpus = copy.copy(voices)
    object.__setattr__(corpus, "decode", decode_and_record)
    trained = bioattn.load_backbone("audio-cnn", corpus, window=0.5)
    assert decoded_rows == set(voices.fit_items().index)
    monkeypatch.setattr(audio_cnn, "_train_weights", lambda *_: pytest.fail("trained again"))
    assert bioattn.load_backbone("audio-cnn", corpus, window=0.5).digest() == trained.digest()
    assert min(audio_cnn.compute_test_accuracy(trained, voices).values()) > 0.6


def test_audio_cnn_cache_key_depends_on_device_and_dtype(hums, monkeypatch):
    cache_keys = []
    monkeypatch.setattr(audio_cnn, "run_cached_training", lambda kind, key, train: cache_keys.append(key))
    monkeypatch.setattr(audio_cnn, "load_state_arrays", lambda *args: None)
    backbone = audio_cnn.build_audio_cnn("audio-cnn", hums, None, 0)
    for device, dtype in (("cpu", torch.float32),) * 2 + (("mps", torch.float32), ("cpu", torch.bfloat16)):
        monkeypatch.setattr(audio_cnn, "select_fastest_dtype", lambda device, dtype=dtype: dtype)
        audio_cnn.train_audio_cnn(backbone, hums, 0, torch.device(device))
    assert cache_keys[0] == cache_keys[1]
    assert len(set(cache_keys)) == 3


def test_add_noise_matches_probability_and_snr_range():
    levels = add_noise(np.zeros((400, 4000), np.float32), 8000, np.random.default_rng(0)).std(1)
    assert np.mean(levels > 0) == pytest.approx(0.8, abs=0.05)
    snr_db = 20 * np.log10(0.05 / levels[levels > 0])
    assert (snr_db.min(), snr_db.max()) == pytest.approx((-10, 20), abs=0.5)


def test_sample_excerpts_stays_within_long_sound_and_contains_short_sound():
    long_sound, short_sound = np.zeros((2, 1000))
    long_sound[300:900], short_sound[950:990] = np.arange(1, 601), 1
    excerpts = sample_excerpts(np.stack([long_sound, short_sound] * 200), 100, np.random.default_rng(0))
    assert excerpts[::2].all()
    assert np.ptp(excerpts[::2, 0]) > 450
    assert (excerpts[1::2].sum(1) == 40).all()
