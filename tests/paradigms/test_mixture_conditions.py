"""The factors of a mixture: level, onset and sex, alone and as conditions of a sweep."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import bioattn
from bioattn import Canvas, InputError, Mixture
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.paradigms.trials import sample_cluttered_trials

SMALL_RUN = {
    "model": "zoo:spectrogram_reader",
    "precision": "float32",
    "fit_items": 20,
    "quiet": True,
    "layers": 2,
}


def render_voices_separately(display, lengths):
    """Render constant-amplitude clips of these `lengths`, each alone at its level and time in the mixture."""
    places, canvas = [0.3, 0.6, 0.1, 0.9][: len(lengths)], Canvas((16000,), 16000, (0,))
    alone = [[np.full(n, i == j, np.float32) for j, n in enumerate(lengths)] for i in range(len(lengths))]
    return np.stack([display.compose(voices, places, canvas) for voices in alone])


@pytest.mark.parametrize(("level", "distractors"), [(0, 1), (6, 1), (-9, 3), (0, 2)])
def test_mixture_sets_level_at_constant_total_power(level, distractors):
    peaks = render_voices_separately(Mixture(level, distractors), [100] * (1 + distractors)).max(1)
    np.testing.assert_allclose(20 * np.log10(peaks[0] / peaks[1:]), level, atol=1e-4)
    assert (peaks**2).sum() == pytest.approx(2)


@pytest.mark.parametrize("onset", [0, 0.1, -0.25, 0.5])
def test_mixture_delays_distractors_by_onset(onset):
    starts = (render_voices_separately(Mixture(onset=onset, distractors=2), [9000, 5000, 12000]) > 0).argmax(
        1
    )
    np.testing.assert_array_equal(starts[1:] - starts[0], onset * 16000)


@pytest.mark.parametrize("present", [True, False])
@pytest.mark.parametrize("sex", ["same", "different"])
def test_mixture_sexes_do_not_reveal_target_presence(hums, sex, present):
    display = Mixture(sex=sex, distractors=2)
    trials = sample_cluttered_trials(
        StimulusRenderer(hums, bioattn.LogMel()), display, "test", "low", 40, present, seed=0
    )
    assert (trials.labels("sex") == ["male", *["male" if sex == "same" else "female"] * 2]).all()
    assert (trials.labels("category") == "low").sum() == 40 * present
    assert all(len(set(words)) == 3 for words in trials.labels("report"))


def test_sweep_rejects_infeasible_conditions(hums):
    for sex, cause in (("", "not known"), ("male", "a different sex")):
        corpus = dataclasses.replace(hums, items=hums.items.assign(sex=sex))
        with pytest.raises(InputError, match=cause):
            bioattn.run_sweep("audio", data=corpus, sex="different", **SMALL_RUN)
    with pytest.raises(InputError, match="half of the model's window"):
        bioattn.run_sweep("audio", data=hums, onsets=0.6, **SMALL_RUN)


@pytest.mark.slow
def test_sweep_condition_and_seed_match_separate_run(hums, tmp_path):
    options = {"data": hums, "trials": 16, "betas": 0.5, **SMALL_RUN}
    bioattn.run_sweep("audio", levels=[0, 12], distractors=[1, 2], seeds=[0, 1], out=tmp_path, **options)
    result, table = bioattn.load_result(tmp_path), pd.read_csv(tmp_path / "summary.csv")
    readout = table[table["task"] == "readout"].set_index(["level", "distractors"])
    assert len(readout) == 4
    assert readout["baseline"][12, 1] > readout["baseline"][0, 1] > readout["baseline"][0, 2]
    np.testing.assert_allclose(readout[["accuracy", "distractor_errors", "other_errors"]].sum(axis=1), 1)

    with pytest.raises(InputError, match="different experiment"):
        bioattn.save_result(result.sel(seed=0), tmp_path)

    standard = bioattn.select_condition(result, level=0, distractors=1)
    alone = bioattn.run_sweep("audio", seeds=1, **options)
    for task in ("detection", "readout"):
        np.testing.assert_array_equal(standard[task]["score"].sel(seed=1), alone[task]["score"])
        assert (standard[task]["score"].sel(seed=0) != alone[task]["score"].values).any()
    reports = standard["readout"]["choice"][standard["readout"]["score"].sel(beta=0).argmax("choice")]
    distractor_error_rate = (reports == standard["readout"]["source_report"].isel(item=1)).mean()
    assert readout["distractor_errors_baseline"][0, 1] == pytest.approx(distractor_error_rate)

    assert len(bioattn.bound_gain(result)) == len(bioattn.compare(result, beta=(0.5, 0))) == 4
    assert {"level", "distractors"} <= set(bioattn.measure_by_beta(result).dims)
    ax = bioattn.plots.accuracy_by_condition(bioattn.select_condition(result, distractors=2))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), readout["accuracy"][:, 2])
