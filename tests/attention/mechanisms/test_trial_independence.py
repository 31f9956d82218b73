"""User code whose f for one trial depends on another trial is rejected."""

import numpy as np
import pytest

import bioattn

SMALL_OPTIONS = {"task": "detection", "layers": 3, "categories": "c", "fit_items": 8, "betas": 1}
LEAKS = {
    "previous": lambda present: np.r_[0, present[:-1]],
    "next": lambda present: np.r_[present[1:], 0],
    "rolled": lambda present: np.roll(present, 1),
    "two back": lambda present: np.r_[0, 0, present][: len(present)],
    "pooled": lambda present: np.full(len(present), present.mean()),
    "first": lambda present: np.full(len(present), present[0]),
    "faint": lambda present: 1 + 0.01 * np.roll(present, 1),
}


@pytest.mark.parametrize("leak", LEAKS.values(), ids=LEAKS)
def test_sweep_rejects_source_that_reads_other_trials(sweep, leak):
    class Leaking(bioattn.Source):
        def values(self, observer, site, trials):
            return np.outer(leak(trials.present.astype(float)), np.ones(site.channels))

    with pytest.raises(bioattn.InputError, match="other trials"):
        sweep(**SMALL_OPTIONS, attention=Leaking())


def test_attention_validates_pattern_that_it_returns(pictures):
    class LeaksOnFirstCall(bioattn.Source):
        call_count = 0

        def values(self, observer, site, trials):
            self.call_count += 1
            return np.full(site.channels, 1 + trials.present.mean() * (self.call_count == 1))

    observer = bioattn.Observer("zoo:chain", pictures, LeaksOnFirstCall(), fit_items=8, precision="float32")
    with pytest.raises(bioattn.InputError, match="other trials"):
        observer.attention(observer.trials(4, "c"), 3)


def test_sweep_rejects_control_that_cues_previous_target(sweep):
    class Primed(bioattn.Control):
        def cue(self, trials, rng):
            return trials.with_cues([trials.cue, *trials.labels("category")[:-1, 0]])

    with pytest.raises(bioattn.InputError, match="other trials"):
        sweep(**SMALL_OPTIONS, attention=bioattn.Mechanism("tuning", control=Primed()))


def test_sweep_pairs_random_cue_control_with_its_mechanism(sweep):
    class HalfValid(bioattn.Control):
        def cue(self, trials, rng):
            return trials.with_cues(np.where(rng.random(len(trials)) < 0.5, trials.cues, "a"))

    attention = [bioattn.Mechanism("tuning", control=HalfValid()), "tuning:negated"]
    result = sweep(**SMALL_OPTIONS | {"betas": [0.5, 1]}, attention=attention)["detection"]
    references = result["attention_reference"].to_series().to_dict()
    assert references == {"tuning:half_valid": "tuning", "tuning:negated": "", "tuning": ""}


def test_sweep_rejects_rule_that_reads_previous_pattern(sweep):
    class Delayed(bioattn.Rule):
        def apply(self, activity, f, beta, mean_activity):
            return activity * (1 + beta * f.roll(1, 0))

    with pytest.raises(bioattn.InputError, match="others of its batch"):
        sweep(**SMALL_OPTIONS, display="array", attention=bioattn.Mechanism("spatial", Delayed()))
