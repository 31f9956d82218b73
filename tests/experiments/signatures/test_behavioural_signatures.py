"""The signatures of task performance, in observers whose values can be computed by hand."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import zoo
from torch import nn
from toy_models import OBSERVER_OPTIONS, RAW_PIXELS, build_patch_corpus, get_row

import bioattn
from bioattn.experiments.signatures.masking import Masking
from bioattn.experiments.signatures.sensitivity import Sensitivity
from bioattn.experiments.signatures.set_size import SetSize
from bioattn.experiments.signatures.verdicts import combine_verdicts
from bioattn.signatures import Setup, Value, published_values


@pytest.fixture(scope="module")
def summing_observer():
    """It sums over the array, so the noise of n items makes d′ fall as 1 / √n."""
    model = nn.Sequential(nn.Identity(), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    backbone = bioattn.Backbone(model, RAW_PIXELS, channel_axis=1)
    return bioattn.Observer(backbone, build_patch_corpus(100, 36, 20, 1200), "spatial", **OBSERVER_OPTIONS)


def test_cueing_dprime_follows_reweighted_noise(summing_observer):
    card = bioattn.measure_signature("cueing", summing_observer, 1, 0.5, targets=150)
    for measure, expected, tolerance in (
        # The cued item has weight 1.5 and the other three 0.5, so the noise is √3 where it was √4.
        ("d′, valid ÷ neutral", 1.5 * 2 / 3**0.5, 0.12),
        ("d′, invalid ÷ neutral", 0.5 * 2 / 3**0.5, 0.12),
        # The human 1.67 is reached at β = 0.45, where the gain is 1.45 at the cued place and 0.55 elsewhere.
        ("gain ratio that matches people", 1.45 / 0.55, 0.25),
    ):
        row = get_row(card, measure)
        assert row.low < expected < row.high
        assert row.value == pytest.approx(expected, rel=tolerance)
    assert get_row(card, "d′, valid ÷ neutral").size_verdict == "agrees"
    assert card.verdicts[["cueing", "cueing_size"]].values.tolist() == [["agrees", "disagrees"]]


def test_cueing_does_not_apply_to_nonspatial_mechanism(summing_observer):
    card = bioattn.measure_signature("cueing", summing_observer.using("uniform"), 1, 0.5)
    assert card.values["note"].item() == "the mechanism takes no spatial cue"


def test_set_size_slope_vanishes_when_cue_removes_distractors(summing_observer):
    results = list(SetSize().measure(Setup(summing_observer, 1, 1, targets=150)))
    values = {value.measure: value for value in results if isinstance(value, Value)}
    expected = {"slope with no cue": -0.5, "slope with the cue": 0, "flattening by the cue": 0.5}
    assert {name: values[name].found.value for name in expected} == pytest.approx(expected, abs=0.08)
    # The readout is one channel minus half of the other two.
    assert results[-1].y[0] == pytest.approx(1.5 * 36 / (20 * 1.5**0.5), rel=0.1)
    assert {value.verdict for value in values.values() if value.decides} == {"agrees"}
    assert not values["slope with no cue"].decides  # it does not depend on the mechanism


def test_set_size_disagrees_when_cue_lowers_dprime(summing_observer):
    card = bioattn.measure_signature("set-size", summing_observer.using("spatial:negated"), 1, 1, targets=30)
    assert card.verdicts["set-size"].item() == "disagrees"


def test_sensitivity_ceiling_does_not_depend_on_trial_count(patch_observer):
    setups = [Setup(patch_observer, 1, 0.5, targets=count) for count in (2, 8)]
    dprimes = [Sensitivity(setup, setup.trials(bioattn.Array(1), absent=True)).dprime for setup in setups]
    assert dprimes == pytest.approx([3.29, 3.29], abs=0.001)


def measure_simulated_listener(corpus, needs_attention):
    """Return the values of `masking`, by measure, for reports that have the published human rates."""
    published = published_values().query("signature == 'masking'")
    rates = published.set_index(["measure", "where", "x"])["value"].sort_index()

    class HumanSetup(Setup):
        def trials(self, display=None):
            trials = self.observer.remember("pairs", super().trials)
            return replace(trials, display=display or trials.display)

        def scores(self, trials, task, beta=None):
            mixture, words = trials.display, trials.labels("report")
            talkers = {1: "1 talker", 2: "2 talkers", 4: "4 talkers"}[mixture.distractors]
            masker = talkers if mixture.masker == "voice" else mixture.masker
            level = round(mixture.level - 10 * math.log10(mixture.distractors))
            quantiles = np.arange(len(trials)) * 0.618034 % 1  # a low-discrepancy sequence
            reports = np.where(quantiles < rates["share right", masker, level], words[:, 0], "none")
            if masker == "1 talker":
                is_error = 1 - quantiles < rates["share with a distractor's word", masker, level]
                reports = np.where(is_error, words[:, 1], reports)
            return pd.get_dummies(np.full(len(trials), "none") if needs_attention and beta == 0 else reports)

    observer = bioattn.Observer(zoo.spectrogram_reader(), corpus, fit_items=4, precision="float32")
    results = Masking().measure(HumanSetup(observer, 1, 1, targets=100))
    return {value.measure: value for value in results if isinstance(value, Value)}


def test_masking_agrees_for_human_report_rates(hums):
    values = measure_simulated_listener(hums, needs_attention=True)
    expected = {
        "ρ with people": 1,
        "ρ within levels": 1,
        "ρ within levels, no attention": 0,
        "ρ within levels, gain over no attention": 1,
        "target − distractor's word, at −3 dB": 0.532 - 0.211,
        "distractor's word, at +3 less −9 dB": 0.079 - 0.315,
    }
    assert {name: values[name].found.value for name in expected} == pytest.approx(expected, abs=0.012)
    assert values["different − same sex"].found.low < 0 < values["different − same sex"].found.high
    assert {value.verdict for value in values.values() if value.decides} == {"agrees"}


def test_masking_disagrees_when_unattended_network_performs_equally(hums):
    values = measure_simulated_listener(hums, needs_attention=False)
    gains = [value for name, value in values.items() if name.endswith("gain over no attention")]
    assert {gain.found.value for gain in gains} == {0}
    assert values["ρ within levels"].verdict == "agrees"
    assert values["ρ within levels, gain over no attention"].verdict == "does not apply"  # ρ is already 1
    assert combine_verdicts(value.verdict for value in values.values() if value.decides) == "disagrees"
