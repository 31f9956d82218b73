"""The signatures of recorded activity, in networks where their values can be computed by hand."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
import zoo
from scipy.stats import pearsonr
from torch import nn
from toy_models import (
    OBSERVER_OPTIONS,
    RAW_PIXELS,
    OwnChannel,
    Square,
    build_squaring_backbone,
    get_row,
    measure_values,
)

import bioattn
from bioattn.experiments.signatures.competition import SLOPE_MEASURE, Competition
from bioattn.experiments.signatures.feature_similarity import FeatureSimilarity, sort_by_preference
from bioattn.experiments.signatures.modulation import Modulation, match_modulation
from bioattn.experiments.signatures.scaling import Scaling, compute_tuning_width
from bioattn.experiments.signatures.selection import Selection
from bioattn.experiments.signatures.verdicts import combine_verdicts
from bioattn.signatures import Setup, Value

MODULATION, GROWTH = "attended ÷ ignored − 1", "growth of the index"


class FourthRoot(nn.Module):
    def forward(self, x):
        return x**0.25


class AddConstant(nn.Module):
    def forward(self, x):
        return x + 0.5


def build_chain(*steps):
    """Return a backbone with a site after each step, named a, b, c and so on."""
    layers = [layer for step in steps for layer in (step, nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    sites = {"abcd"[index]: str(2 * index + 1) for index in range(len(steps))}
    return bioattn.Backbone(model, RAW_PIXELS, sites=sites, channel_axis=1)


def test_modulation_equals_gain_ratio_and_grows_when_squared(patch_observer):
    card = bioattn.measure_signature("modulation", patch_observer, 1, 0.5)
    rows = [get_row(card, MODULATION, layer) for layer in ("one", "two", "three")]
    assert [row.value for row in rows] == pytest.approx([2, 2, 8], abs=1e-4)
    assert [row.verdict for row in rows] == ["does not apply", "agrees", "agrees"]
    assert get_row(card, GROWTH, "three").value == pytest.approx(0.8 - 0.5, abs=1e-5)
    assert card.verdicts[["modulation", "modulation_size"]].values.tolist() == [["agrees", "disagrees"]]


def test_modulation_judges_attended_last_layer_before_its_gain(patch_observer):
    card = bioattn.measure_signature("modulation", patch_observer, "1+3", 0.5)
    before, after = (get_row(card, MODULATION, layer) for layer in ("three_before", "three"))
    assert (before.value, after.value) == pytest.approx((3**2 - 1, 3**3 - 1), abs=1e-3)
    assert (before.decides, after.decides, after.verdict) == (True, False, "does not apply")


@pytest.mark.parametrize(
    ("steps", "growth"), [((FourthRoot, Square), 0.268 - 0.136), ((Square, FourthRoot), 0.268 - 0.8)]
)
def test_modulation_growth_starts_after_attended_layer(patch_observer, steps, growth):
    # The gain ratio is 3, so the index is 0.5 where attended, and (√3 − 1) / (√3 + 1) = 0.268 at the end.
    backbone = build_chain(nn.Identity(), *(step() for step in steps))
    observer = bioattn.Observer(backbone, patch_observer.corpus, OwnChannel(), **OBSERVER_OPTIONS)
    value = measure_values(Modulation(), observer, 1, 0.5)[GROWTH, "c"]
    assert value.found.value == pytest.approx(growth, abs=1e-3)
    assert value.verdict == ("agrees" if growth > 0 else "disagrees")


@pytest.mark.parametrize("layer", [2, "together"])
def test_modulation_growth_does_not_apply_without_two_later_layers(patch_observer, layer):
    card = bioattn.measure_signature("modulation", patch_observer, layer, 0.1)
    assert card.values.query("decides")["verdict"].tolist() == ["agrees", "does not apply"]
    assert card.verdicts["modulation"].item() == "does not apply"


def test_modulation_does_not_apply_when_ignored_stimulus_is_silenced(patch_observer):
    # The constants keep later layers active, although at β = 1 the ignored stimulus does not reach them.
    backbone = build_chain(nn.Identity(), AddConstant(), AddConstant())
    observer = bioattn.Observer(backbone, patch_observer.corpus, "spatial", **OBSERVER_OPTIONS)
    cards = [bioattn.measure_signature("modulation", observer, 1, beta) for beta in (1, 0.5)]
    assert [card.verdicts["modulation"].item() for card in cards] == ["does not apply", "disagrees"]


@pytest.mark.parametrize(
    ("modulation", "expected"), [(0.03, "disagrees"), (0.26, "agrees"), (20, "disagrees")]
)
def test_modulation_size_is_judged_separately_from_direction(patch_observer, modulation, expected):
    ratio = math.sqrt(1 + modulation)
    value = measure_values(Modulation(), patch_observer, 1, (ratio - 1) / (ratio + 1))[MODULATION, "three"]
    assert value.found.value == pytest.approx(modulation, rel=1e-3)
    assert (value.verdict, value.size_verdict) == ("agrees", expected)


@pytest.mark.parametrize("task_beta", [0.01, 1])
def test_match_modulation_finds_beta_on_unmeasured_half(patch_observer, task_beta, monkeypatch):
    halves, original_responses = set(), Setup.responses

    def record_halves(setup, trials, **options):
        halves.update(trials.half.tolist())
        return original_responses(setup, trials, **options)

    monkeypatch.setattr(Setup, "responses", record_halves)
    ratio = math.sqrt(1.26)
    beta = match_modulation(Setup(patch_observer, 1, task_beta), 0.26)
    assert beta == pytest.approx((ratio - 1) / (ratio + 1), rel=0.02)
    assert halves == {0}


@pytest.mark.parametrize("name", ["modulation", "competition", "feature-similarity"])
def test_signature_does_not_apply_when_only_last_layer_is_attended(patch_observer, name):
    card = bioattn.measure_signature(name, patch_observer, 3, 0.5)
    assert card.values["value"].notna().any()
    assert {*card.values["verdict"], card.verdicts[name].item()} == {"does not apply"}


@pytest.mark.parametrize("signature", [Competition(), FeatureSimilarity()])
def test_signature_ignores_order_of_categories(shared_channel_observer, signature):
    categories = shared_channel_observer.corpus.categories
    forward, backward = (
        measure_values(signature, shared_channel_observer, 1, 0.5, categories=order, targets=3)
        for order in (categories, categories[::-1])
    )
    assert forward == backward


def test_competition_weights_follow_gains(patch_observer):
    card = bioattn.measure_signature("competition", patch_observer, 1, 0.5)
    # The pair is (1.5 x + 0.5 y) / 2, and then (2.25 x + 0.25 y) / 4 of the squared responses.
    assert get_row(card, "Δw", "two").value == pytest.approx(0.75 - 0.25, abs=1e-5)
    assert get_row(card, "Δw", "three").value == pytest.approx(0.9 - 0.1, abs=1e-5)
    # The isolated stimuli are attended, so each has a gain of 2.25.
    assert get_row(card, "sum of the weights", "three").value == pytest.approx(2.5 / 4 / 2.25, abs=1e-5)
    slope = get_row(card, "slope of Δw against similarity", "three")
    assert (slope.verdict, card.verdicts["competition"].item()) == ("undecided", "undecided")
    assert "needs 8 cued categories" in slope.note


def test_competition_shift_reverses_with_swapped_cue(patch_observer):
    observer = patch_observer.using(bioattn.Mechanism(OwnChannel(), control="swapped"))
    card = bioattn.measure_signature("competition", observer, 1, 0.5)
    assert get_row(card, "Δw, isolated stimuli unattended", "two").value == pytest.approx(-0.5)
    assert card.verdicts["competition"].item() == "disagrees"


@pytest.mark.parametrize(("slope", "expected"), [(-0.3, "agrees"), (0, "disagrees"), (0.3, "disagrees")])
def test_competition_agrees_only_if_shift_falls_with_similarity(shared_channel_observer, slope, expected):
    class ExactWeightSetup(Setup):
        """The response to a pair is a weighted mean of its items, with Δw = 0.5 + slope · r."""

        def responses(self, trials, attended=True):
            if trials.items.shape[1] == 1 or not attended:
                return super().responses(trials, attended=False)
            cued, other = (
                self.responses(trials.only(item)) for item in (trials.cued_item, 1 - trials.cued_item)
            )
            weight = 0.75 + slope * pearsonr(cued["two"], other["two"], axis=1).statistic[:, None] / 2
            return {layer: weight * cued[layer] + (1 - weight) * other[layer] for layer in cued}

    results = Competition().measure(ExactWeightSetup(shared_channel_observer, 1, 0.5, targets=3))
    deciding = {value.measure: value for value in results if isinstance(value, Value) and value.decides}
    assert deciding[SLOPE_MEASURE].found.value == pytest.approx(slope, abs=1e-4)
    assert deciding["Δw"].verdict == "agrees"
    assert combine_verdicts(value.verdict for value in deciding.values()) == expected


def test_competition_notes_that_display_has_no_places(patch_observer):
    card = bioattn.measure_signature("competition", patch_observer.using("spatial"), 1, 0.5)
    assert card.values["note"].item() == "the display merged has no places to attend"


def test_feature_similarity_ratios_span_the_two_gains(patch_observer):
    card = bioattn.measure_signature("feature-similarity", patch_observer, 1, 0.5)
    measures = ("slope", "ratio at the preferred cue", "ratio at the least preferred")
    for layer, expected in {"two": [-1, 1.5, 0.5], "three": [-2, 2.25, 0.25]}.items():
        assert [get_row(card, measure, layer).value for measure in measures] == pytest.approx(
            expected, abs=1e-5
        )
    assert card.verdicts["feature-similarity"].item() == "agrees"


def test_feature_similarity_disagrees_with_negated_gains(patch_observer):
    observer = patch_observer.using(bioattn.Mechanism(OwnChannel(), control="negated"))
    card = bioattn.measure_signature("feature-similarity", observer, 1, 0.5)
    assert card.verdicts["feature-similarity"].item() == "disagrees"


def test_sort_by_preference_averages_tied_cues():
    responses, preference = np.array([[1.0], [5], [3]]), np.array([[0.0], [1], [0]])
    assert sort_by_preference(responses, preference).ravel().tolist() == [5, 2, 2]


@pytest.fixture(scope="module")
def edge_observer(pictures):
    """Its first layer has zero-mean random filters, which are tuned to orientation."""
    filters = zoo.seeded(lambda: nn.Conv2d(3, 16, 8, stride=4, padding=2, bias=False))
    filters.weight.data -= filters.weight.data.mean((2, 3), keepdim=True)
    backbone = build_squaring_backbone(filters, 16, bioattn.Pixels(160, crop=1.0, mean=0.0, std=(1, 1, 1)))
    return bioattn.Observer(
        backbone, bioattn.load_corpus(pictures), "spatial", precision="float32", fit_items=4
    )


def test_scaling_does_not_apply_to_silenced_tuning_curve(edge_observer):
    values = measure_values(Scaling(), edge_observer, 1, 1, targets=2)
    assert {value.verdict for value in values.values()} == {"does not apply"}
    assert "silenced" in values["width, attended ÷ ignored", "three"].note


def test_scaling_gain_changes_amplitude_but_not_width(edge_observer):
    values = measure_values(Scaling(), edge_observer, 1, 0.5, targets=2)
    ratios = [
        values[f"{quantity}, attended ÷ ignored", layer]
        for quantity in ("amplitude", "width")
        for layer in ("two", "three")
    ]
    assert [ratio.found.value for ratio in ratios] == pytest.approx([3, 9, 1, 1], rel=1e-3)
    assert {ratio.verdict for ratio in ratios} == {"agrees"}


def test_compute_tuning_width_divides_area_by_amplitude():
    curves = np.array([[1, 1, 1, 2, 3, 2, 1, 1, 1], [0, 0, 0, 0, 7, 0, 0, 0, 0], [2] * 9]).T
    widths = compute_tuning_width(curves, curves[:, [0, 0, 0]])
    assert widths.tolist() == pytest.approx([40, 20, math.nan], nan_ok=True)


def test_selection_is_complete_when_distractor_is_silenced(hums):
    filters, frontend = nn.Conv2d(1, 4, (64, 1), bias=False), bioattn.LogMel(floor=1e-2)
    clips = bioattn.make_stimuli(build_squaring_backbone(filters, 4, frontend), hums, hums.items["id"])
    power = pd.DataFrame(frontend.depict(clips).mean(2)).groupby(hums.items["category"]).mean().to_numpy()
    filters.weight.data = torch.tensor(power == power.max(0), dtype=torch.float32).view(4, 1, 64, 1)
    backbone = build_squaring_backbone(filters, 4, frontend)
    observer = bioattn.Observer(backbone, hums, OwnChannel(), **OBSERVER_OPTIONS)
    card = bioattn.measure_signature("selection", observer, 1, 1)
    # Two voices that each activate a fraction p of the units, with no overlap, correlate by −p / (1 − p).
    p = hums.items["seconds"].mean() / 4
    assert get_row(card, "r(target) − r(distractor)", "two").value == pytest.approx(1 + p / (1 - p), abs=0.04)
    assert "silenced" in get_row(card, "growth", "three").note
    assert card.verdicts["selection"].item() == "does not apply"
    uniform_values = measure_values(Selection(), observer.using("uniform"), 1, 1, targets=3)
    assert max(abs(value.found.value) for value in uniform_values.values()) < 1e-6
