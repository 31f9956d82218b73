"""Scorecards from `measure_signature` and from files, and the bias control that they include."""

from pathlib import Path

import numpy as np
import pytest
import zoo
from torch import nn
from toy_models import OBSERVER_OPTIONS, CallbackSignature, build_patch_corpus, build_squaring_backbone

import bioattn
from bioattn import InputError
from bioattn.signatures import Curve, DoesNotApply, Value, groupings


@pytest.fixture(scope="module")
def bias_observer():
    backbone, corpus = build_squaring_backbone(nn.Identity()), build_patch_corpus(100, 36, 20, 200)
    return bioattn.Observer(backbone, corpus, "bias", **OBSERVER_OPTIONS)


def test_bias_adds_cued_category_mean_from_attended_layer_on(bias_observer):
    trials = bias_observer.trials(8, "0")
    biased, unattended = (
        bioattn.record(bias_observer, trials, attend=layer, beta=0.5) for layer in (2, None)
    )
    fit_responses = bias_observer.responses("three")
    expected = 0.5 * (fit_responses.loc["0"].mean() - fit_responses.mean())
    offsets = (biased["three"] - unattended["three"]).transpose(..., "channel")
    np.testing.assert_allclose(offsets, np.broadcast_to(expected, offsets.shape), atol=1e-6)
    np.testing.assert_array_equal(biased["one"], unattended["one"])


def test_bias_shifts_criterion_but_not_auc(bias_observer):
    options = {
        "data": bias_observer.corpus,
        "model": bias_observer.backbone,
        "quiet": True,
        **OBSERVER_OPTIONS,
    }
    result = bioattn.run_sweep(
        "vision", attention="bias", task="detection", layers=1, betas=0.5, trials=40, **options
    )
    (row,) = bioattn.summarize(result).itertuples()
    assert row.auc == row.auc_baseline < 1
    assert row.criterion < row.criterion_baseline - 0.2


def test_bias_rejects_rule():
    with pytest.raises(InputError, match="bias takes no"):
        bioattn.Mechanism("bias", "additive")


def test_scorecard_marks_signature_that_bias_passes(shared_channel_observer):
    card = bioattn.measure_signature("feature-similarity", shared_channel_observer, 1, 0.3, targets=3)
    assert card.verdicts["passed_by_bias"].item() == "feature-similarity"
    assert len(bioattn.plots.scorecard(card).axes[0].patches) == 2  # the mechanism's cell and the control's


def test_scorecard_does_not_mark_signature_of_sensitivity(bias_observer):
    card = bioattn.measure_signature("set-size", bias_observer.using("spatial"), 1, 0.5, targets=4)
    assert card.verdicts["passed_by_bias"].item() == ""
    assert set(card.bias.query("measure == 'flattening by the cue'")["value"]) == {0}


def test_load_scorecard_opens_and_plots_format_2():
    card = bioattn.load_scorecard(Path(__file__).with_name("format2"))
    assert (card.values.shape, len(card.curves)) == ((9, 15), 21)
    assert card.verdicts.iloc[0, -2:].to_dict() == {"modulation": "undecided", "competition": "undecided"}
    assert card.matched_verdicts.empty
    assert "earlier release" in repr(card)
    assert "earlier release" in bioattn.plots.scorecard(card).get_suptitle()
    assert bioattn.plots.signature(card, "competition").axes[0].get_ylabel() == "Δw"


@pytest.fixture(scope="module")
def audio_observer(hums):
    return bioattn.Observer(zoo.spectrogram_reader(), hums, fit_items=4)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda setup: [0.5], "must yield each Value"),
        (lambda setup: [Value("x", 0.5)], "must yield each Value"),
        (lambda setup: [Curve("x", [1, 2], [1])], "as many x as y"),
        (lambda setup: groupings(None), "CallbackSignature fails"),
    ],
)
def test_measure_signature_reports_fault_in_user_signature(audio_observer, callback, message):
    with pytest.raises(InputError, match=message):
        bioattn.measure_signature(CallbackSignature(callback), audio_observer, 1, 1)


def test_measure_signature_stores_does_not_apply_as_note(audio_observer):
    def raise_does_not_apply(setup):
        raise DoesNotApply("no words")

    card = bioattn.measure_signature(CallbackSignature(raise_does_not_apply), audio_observer, 1, 1)
    assert (card.verdicts["callback"].item(), card.values["note"].item()) == ("does not apply", "no words")


def test_measure_signature_keeps_whole_mechanism_error_as_note(audio_observer):
    class Unsupported(bioattn.Source):
        def check(self, backbone, sites, paradigm, trials):
            raise InputError("this source, unlike tuning, needs images")

        def values(self, observer, site, trials):
            return np.zeros(site.channels)

    card = bioattn.measure_signature("selection", audio_observer.using(Unsupported()), 1, 1, targets=2)
    assert card.values["note"].item() == "this source, unlike tuning, needs images"
