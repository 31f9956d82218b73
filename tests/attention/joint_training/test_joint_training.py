"""Networks that are trained with their gains, and the split into training and held-out speakers."""

import dataclasses

import numpy as np
import pytest
import soundfile

import bioattn
from bioattn import InputError
from bioattn.attention.joint_training.mixtures import MIXTURES_PER_STEP, TRIAL_MIXTURE_INDICES, MixtureSampler
from bioattn.attention.joint_training.speaker_split import adapt_frontend_for_new_speakers
from bioattn.corpora.speaker_pooling import SPEED_FACTORS, pool_speakers
from bioattn.paradigms.renderer import StimulusRenderer

MODEL = "zoo:spectrogram_reader"
SMALL_OPTIONS = {"model": MODEL, "precision": "float32", "fit_items": 20, "quiet": True}
SOUND_FORMAT = bioattn.LogMel().form


@pytest.mark.slow
def test_joint_gains_follow_cue_unlike_baseline(hums):
    names = ["learned-freq", "learned-freq:swapped"]
    options = {
        "data": hums,
        "layers": "together",
        "train_together": True,
        "train_steps": 130,
        **SMALL_OPTIONS,
    }
    result = bioattn.run_sweep(
        "audio", attention=names, betas=[1e-6, 1], trials=40, task="readout", **options
    )
    curves = bioattn.measure_by_beta(result).isel(layer=0)
    assert curves["accuracy"].sel(attention=names[0], beta=1) > 0.8
    assert curves["distractor_errors"].sel(attention=names[1], beta=1) > 0.8
    assert curves["accuracy"].sel(attention=names[0], beta=0) < 0.6
    swapped = bioattn.summarize(result.sel(beta=[0, 1])).iloc[1]
    assert swapped["gain_high"] < -0.1  # a control is judged against chance by its mechanism's gains
    assert not result["readout"]["at_chance"].any()
    assert swapped["distractor_errors_strongest"] > 0.8
    # The baseline is another network, not this one with its gains taken out.
    scores = result["readout"]["score"].sel(attention=names[0])
    assert abs(scores.sel(beta=0) - scores.sel(beta=1e-6)).mean() > 0.1


def test_mixture_sampler_cues_both_voices_and_absent_speakers(hums):
    sampler = MixtureSampler(StimulusRenderer(hums, bioattn.LogMel()), needs_cue_clips=True)
    trials = sampler.sample_trials(0, 5)
    is_cued = trials.labels("category") == trials.cues[:, None]
    assert is_cued.tolist() == [[True, False]] * 12 + [[False, True]] * 12 + [[False, False]] * 4
    assert (trials.labels("split") == "fit").all()
    assert (np.diff(trials.labels("report").astype(int)) != 0).all()
    np.testing.assert_array_equal(trials[:MIXTURES_PER_STEP].render()[TRIAL_MIXTURE_INDICES], trials.render())
    assert not np.array_equal(trials.items, sampler.sample_trials(0, 6).items)


@pytest.mark.slow
def test_joint_training_ignores_held_out_speakers(hums, make_hums, tmp_path):
    same_names = make_hums(tmp_path / "others", seed=1)
    subset = same_names.items.groupby("category").head(10)
    train_data = dataclasses.replace(same_names, items=subset.assign(category=subset["category"] + "2"))
    options = {"attention": "cue-freq", "layers": 1, "train_together": True, "train_steps": 10, "trials": 8}
    options |= {"categories": ["low", "mid"], **SMALL_OPTIONS}
    items = hums.items
    # Alter every clip that is neither a test stimulus nor a cue. The scores must not change.
    is_used = (items["split"] == "test") | items["category"].isin(["low", "mid"])
    altered = dataclasses.replace(
        hums,
        items=items.assign(digest=items["digest"].where(is_used, items["digest"] + "x")),
        decode=lambda row, form: hums.decode(row, form)[:: 1 if is_used[row] else -2],
    )
    first, second = (
        bioattn.run_sweep("audio", data=data, train_data=train_data, **options) for data in (hums, altered)
    )
    for task in ("detection", "readout"):
        np.testing.assert_array_equal(first[task]["score"], second[task]["score"])
    for training, message in ((hums, "shares clips"), (same_names, "is in both")):
        with pytest.raises(InputError, match=message):
            bioattn.run_sweep("audio", data=hums, train_data=training, **options)


def test_hold_out_selects_speakers_by_count_or_name(voices):
    training, held_out = bioattn.hold_out(voices, 3)
    assert sorted(training.categories + held_out.categories) == sorted(voices.categories)
    assert len(training.items) + len(held_out.items) == len(voices.items)
    assert set(held_out.categories) < set(bioattn.hold_out(voices, 5)[1].categories)
    assert len({tuple(bioattn.hold_out(voices, 3, seed=seed)[1].categories) for seed in range(4)}) > 1
    assert bioattn.hold_out(voices, voices.categories[:4])[1].categories == voices.categories[:4]
    row = voices.items.index[voices.items["id"] == held_out.items["id"][5]][0]
    np.testing.assert_array_equal(held_out.decode(5, SOUND_FORMAT), voices.decode(row, SOUND_FORMAT))
    for speakers, message in ((2, "at least 3"), (6, "leave 3"), (9, "only 8"), (["nobody"], "unknown")):
        with pytest.raises(InputError, match=message):
            bioattn.hold_out(voices, speakers)


def test_hold_out_excludes_duplicates_of_held_out_clips(voices):
    items, speakers = voices.items, voices.categories[:3]
    duplicate_rows = [0, items.index[-1]]
    tied = dataclasses.replace(
        voices, items=items.assign(tie=np.where(items.index.isin(duplicate_rows), "copy", ""))
    )
    training, held_out = bioattn.hold_out(tied, speakers)
    assert set(items["id"]) - {*training.items["id"], *held_out.items["id"]} == {
        items["id"][duplicate_rows[1]]
    }


@pytest.mark.slow
def test_sweep_with_hold_out_matches_train_together(voices):
    voices = dataclasses.replace(voices, items=voices.items.groupby(["category", "half"]).head(6))
    options = {"attention": "cue", "layers": 2, "betas": 1, "trials": 4, "task": "readout", **SMALL_OPTIONS}
    actual = bioattn.run_sweep(
        "audio", data=voices, hold_out=5, train_together=True, train_steps=10, **options
    )["readout"]
    training, held_out = bioattn.hold_out(voices, 5)
    assert actual["category"].values.tolist() == held_out.categories
    options["model"] = bioattn.train_together(MODEL, training, "cue", 2, new_speakers=True, steps=10)
    expected = bioattn.run_sweep("audio", data=held_out, **options)["readout"]
    np.testing.assert_array_equal(expected["score"].sel(beta=1), actual["score"].sel(beta=1))
    with pytest.raises(InputError, match="was trained on"):
        bioattn.run_sweep("audio", data=training, **options)


def test_pool_speakers_adds_speakers_at_other_speeds(hums):
    pooled = pool_speakers([hums])
    assert len(pooled.categories) == len(SPEED_FACTORS) * len(hums.categories)
    for index, speed in enumerate(SPEED_FACTORS):
        clip = pooled.decode(index * len(hums.items), SOUND_FORMAT)
        assert len(clip) == pytest.approx(len(hums.decode(0, SOUND_FORMAT)) / speed, abs=1)


@pytest.mark.parametrize(
    ("recording_rate", "expected_rate"), [(8000, 8000), (16_000, 16_000), (44_100, 16_000)]
)
def test_new_speaker_frontend_uses_lowest_bandwidth(hums, tmp_path, recording_rate, expected_rate):
    for speaker, take in np.ndindex(2, 4):
        (tmp_path / str(speaker)).mkdir(exist_ok=True)
        noise = np.random.default_rng([speaker, take]).normal(0, 0.1, recording_rate // 2)
        soundfile.write(tmp_path / str(speaker) / f"{take}.wav", noise, recording_rate)
    backbone = bioattn.load_backbone("audio-cnn", hums, untrained=True)
    corpora = [hums, bioattn.load_corpus(tmp_path)]
    assert adapt_frontend_for_new_speakers("audio-cnn", backbone, corpora).frontend.rate == expected_rate
