"""Sampling and rendering trials, and fitting readouts."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st

import bioattn
from bioattn import Array, Corpus, Mixture
from bioattn.paradigms.audio_displays import VOICE_RMS
from bioattn.paradigms.readouts import Readout, fit_logistic_readout
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.paradigms.trials import sample_cluttered_trials

DETERMINISTIC = settings(derandomize=True, max_examples=25, deadline=None, database=None)


@DETERMINISTIC
@given(seed=st.integers(0, 1000), count=st.integers(2, 30), present=st.booleans(), cue=st.integers(0, 7))
def test_sampled_mixtures_respect_split_and_differ_in_speaker_and_digit(voices, seed, count, present, cue):
    renderer, cue = StimulusRenderer(voices, bioattn.LogMel()), voices.categories[cue]
    for split in ("fit", "test"):
        trials = sample_cluttered_trials(renderer, Mixture(), split, cue, count, present, seed)
        speakers, digits = trials.labels("category"), trials.labels("report")
        assert (trials.labels("split") == split).all()
        assert not set(trials.items[trials.half == 0].flat) & set(trials.items[trials.half == 1].flat)
        assert ((speakers[:, 0] == cue) == present).all()
        assert (speakers[:, 1] != cue).all()
        assert (speakers[:, 0] != speakers[:, 1]).all()
        assert (digits[:, 0] != digits[:, 1]).all()


def test_few_trials_per_speaker_cover_most_digits(voices):
    renderer = StimulusRenderer(voices, bioattn.LogMel())
    blocks = [
        sample_cluttered_trials(renderer, Mixture(), "test", cue, 4, True, 0) for cue in voices.categories
    ]
    digits = [trials.labels("report")[:, 0] for trials in blocks]
    assert len(np.unique(digits)) >= 8


def test_extra_trials_do_not_change_earlier_trials(gratings):
    sample_trials = partial(
        sample_cluttered_trials, StimulusRenderer(gratings, zoo.SMALL), Array(2), "test", "40", present=True
    )
    few, many = sample_trials(6, seed=0), sample_trials(40, seed=0)
    assert many[:6].key == few.key
    assert sample_trials(6, seed=1).key != few.key


def test_array_has_four_categories_and_balances_target_place(pictures):
    corpus = bioattn.load_corpus(pictures)
    trials = sample_cluttered_trials(
        StimulusRenderer(corpus, zoo.SMALL), Array(), "test", "b", 48, present=True, seed=0
    )
    assert all(len(set(row)) == 4 for row in [*trials.labels("category"), *trials.places])
    assert np.unique(trials.places[:, 0], return_counts=True)[1].tolist() == [12] * 4
    halved = replace(zoo.SMALL.form, shrink=2)
    for picture, row, place in zip(trials.render(), trials.items[:, 0], trials.places[:, 0], strict=True):
        tiles = {
            "top left": picture[:16, :16],
            "top right": picture[:16, 16:],
            "bottom left": picture[16:, :16],
            "bottom right": picture[16:, 16:],
        }
        np.testing.assert_array_equal(tiles[place], corpus.decode(row, halved))


@DETERMINISTIC
@given(
    lengths=st.tuples(st.integers(400, 12000), st.integers(400, 12000)),
    levels=st.tuples(st.floats(1e-3, 1), st.floats(1e-3, 1)),
    positions=st.tuples(st.floats(0, 0.999), st.floats(0, 0.999)),
    silence=st.integers(0, 8000),
)
def test_mixture_is_sum_of_normalized_voices(lengths, levels, positions, silence):
    def decode_tone(row, item_format):
        tone = levels[row] * np.sin(np.arange(lengths[row]) * (0.3 + row))
        return np.pad(tone, silence).astype(np.float32)

    tones = Corpus("tones", "audio", pd.DataFrame(), decode_tone)
    render = partial(StimulusRenderer(tones, bioattn.Waveform(rate=8000, seconds=1)).render, Mixture())
    alone = render(np.array([[0], [1]]), np.array(positions)[:, None])
    np.testing.assert_allclose(render(np.array([[0, 1]]), np.array([positions]))[0], alone.sum(0), atol=1e-7)
    for row, voice in enumerate(alone):
        start, stop = np.flatnonzero(voice)[[0, -1]]
        assert np.sqrt(np.sum(voice**2) / (stop + 1 - start)) == pytest.approx(VOICE_RMS, rel=0.01)
        assert stop - start < lengths[row] + 960  # at most 60 ms of silence remains at each end


@pytest.mark.parametrize(
    ("classes", "choice_count"), [([0, 1], 0), ([0, 1], 2), ([0, 1, 2], 3), ([1, 3], 4), ([0, 2, 3], 4)]
)
def test_readout_is_invariant_to_feature_scale(classes, choice_count):
    answers = np.repeat(classes, 20)
    units = np.eye(4)[answers] + np.random.default_rng(0).normal(5, 0.1, (len(answers), 4))
    small, large = (
        Readout("features", **fit_logistic_readout(units * s, answers, choice_count)) for s in (1e-3, 1e3)
    )
    assert small.compute_balanced_accuracy({"features": units * 1e-3}, answers) == 1
    np.testing.assert_allclose(small.weight * 1e-3, large.weight * 1e3, rtol=1e-3, atol=1e-4)
