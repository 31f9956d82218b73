"""Noise, babble and recordings as maskers, at a signal-to-noise ratio."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
from scipy.signal import welch

import bioattn
from bioattn import InputError, Mixture


@pytest.fixture(scope="module")
def masker_directory(tmp_path_factory):
    """Twelve recordings of bursts of noise, with pauses, in a flat directory."""
    directory, rng = tmp_path_factory.mktemp("maskers") / "street", np.random.default_rng(0)
    directory.mkdir()
    for index in range(12):
        sound = rng.normal(0, 0.1, 8000 * (1 + index % 6)) * np.repeat(rng.random(10 * (1 + index % 6)), 800)
        soundfile.write(directory / f"{index}.wav", np.r_[sound, np.zeros(20000 * (index % 2))], 16000)
    return directory


@pytest.fixture(scope="module")
def observer(hums):
    return bioattn.Observer(bioattn.load_backbone("audio-cnn", hums, untrained=True), hums, fit_items=4)


@pytest.fixture(scope="module")
def run_sweep(observer):
    defaults = {"layers": 6, "trials": 4, "fit_items": 4, "fit_trials": 16, "categories": "low", "betas": 1}
    return lambda **options: bioattn.run_sweep(
        "audio", model=observer.backbone, data=observer.corpus, quiet=True, **defaults | options
    )


def split_target_and_masker(trials):
    """Recover each trial's target and masker from its mixtures at two levels."""
    level = trials.display.level
    gains = [
        np.sqrt(2 * np.array([10 ** (decibels / 10), 1]) / (10 ** (decibels / 10) + 1))
        for decibels in (level, 60)
    ]
    mixtures = np.stack(
        [
            replace(trials, display=replace(trials.display, level=decibels)).render()
            for decibels in (level, 60)
        ]
    )
    return np.linalg.solve(gains, mixtures.reshape(2, -1)).reshape(mixtures.shape) * gains[0][:, None, None]


@pytest.mark.parametrize("masker", ["noise", "babble", "directory"])
def test_masker_level_is_signal_to_noise_ratio(observer, masker_directory, masker):
    trials = observer.trials(
        8,
        "low",
        condition={"masker": str(masker_directory) if masker == "directory" else masker, "level": -6},
    )
    for target, noise in zip(*split_target_and_masker(trials), strict=True):
        speaking = np.flatnonzero(np.abs(target) > 1e-4)
        ratio = 20 * np.log10(target[speaking[0] : speaking[-1]].std() / noise.std())
        assert ratio == pytest.approx(-6, abs=0.2)


def test_speech_shaped_noise_has_spectrum_of_all_speakers(observer):
    _, noise = split_target_and_masker(observer.trials(8, "low", condition={"masker": "noise"}))
    frequencies, power = welch(noise.ravel(), 16000, nperseg=512)
    bands = [(250, 800), (900, 1600), (1900, 3200), (3900, 6300)]
    fractions = [power[(frequencies > low) & (frequencies < high)].sum() / power.sum() for low, high in bands]
    assert fractions == pytest.approx([0.25] * 4, abs=0.05)
    assert abs(np.corrcoef(noise[:2])[0, 1]) < 0.2


def test_recorded_masker_is_split_and_listed_as_source(run_sweep, observer, masker_directory):
    result = run_sweep(
        maskers=["voice", masker_directory, "noise", "babble"], distractors=[0, 1, 2], trials=16
    )["readout"]
    table = bioattn.summarize(result)
    assert sorted(table["distractors"][table["masker"] == "street"]) == [0, 1]
    assert sorted(table["distractors"][table["masker"] == "voice"]) == [0, 1, 2]
    assert not table["distractor_errors"][table["masker"].isin(["noise", "street"])].any()

    selected = bioattn.select_condition(result, masker="street", distractors=1)["readout"]
    names, half = selected["source"].values[0, :, 1], selected["half"].values[0]
    fit = observer.trials(32, split="fit", condition={"masker": str(masker_directory)})
    fitted = np.array(fit.materials.list_masker_names(fit.display, fit.items, fit.positions))
    partitions = [
        set(names[half == 0]),
        set(names[half == 1]),
        set(fitted[fit.half == 0]),
        set(fitted[fit.half == 1]),
    ]
    assert sum(map(len, partitions)) == len(set.union(*partitions)) == 12


def test_fit_in_fits_mechanism_per_masker(run_sweep):
    options = {"attention": "learned", "task": "readout"}
    fitted_once, fitted_per_masker = (
        run_sweep(maskers=["voice", "noise"], **options, **extra_options)
        for extra_options in ({}, {"fit_in": "masker"})
    )

    def get_scores(result, masker):
        return bioattn.select_condition(result, masker=masker)["readout"]["score"].values

    np.testing.assert_array_equal(get_scores(fitted_once, "voice"), get_scores(fitted_per_masker, "voice"))
    assert not np.array_equal(get_scores(fitted_once, "noise"), get_scores(fitted_per_masker, "noise"))
    np.testing.assert_array_equal(
        get_scores(fitted_per_masker, "noise"),
        run_sweep(display=Mixture(masker="noise"), **options)["readout"]["score"],
    )


def test_edited_recording_invalidates_cache(run_sweep, masker_directory, tmp_path):
    for file in masker_directory.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    before = run_sweep(maskers=tmp_path)["readout"]
    for file in masker_directory.iterdir():
        soundfile.write(tmp_path / file.name, soundfile.read(file)[0][::-1], 16000)
    after = run_sweep(maskers=tmp_path)["readout"]
    assert not np.array_equal(before["score"], after["score"])
    assert before.attrs["experiment"] != after.attrs["experiment"]


def test_sweep_rejects_invalid_maskers(run_sweep, hums, masker_directory, tmp_path):
    with pytest.raises(InputError, match="a directory of sounds; got 'nosie'"):
        run_sweep(maskers="nosie")
    with pytest.raises(InputError, match=r"unknown factor.*'level'; choose from masker"):
        run_sweep(maskers="noise", fit_in="level")
    for index in range(3):
        (tmp_path / f"{index}.wav").write_bytes((masker_directory / f"{index}.wav").read_bytes())
    with pytest.raises(InputError, match="at least 4 unrelated"):
        run_sweep(maskers=tmp_path)
    soundfile.write(tmp_path / "voice.wav", hums.decode(0, bioattn.LogMel().form), 16000)
    with pytest.raises(InputError, match="could contain the cued voice"):
        run_sweep(maskers=tmp_path)
