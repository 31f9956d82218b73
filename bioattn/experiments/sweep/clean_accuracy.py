"""Measure the readouts' accuracy on clean test items, and test it against chance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bioattn._core.cache import Arrays
from bioattn.attention.mechanisms.mechanism import Mechanism
from bioattn.attention.observer import Observer
from bioattn.experiments.sweep.observer_pool import SeedObservers
from bioattn.experiments.sweep.sweep_plan import SweepPlan
from bioattn.paradigms.chance_test import is_above_chance
from bioattn.paradigms.paradigm import Paradigm
from bioattn.paradigms.trials import Trials, build_clean_trials


class CleanScore(NamedTuple):
    """The performance of one seed's networks on one task's clean test items."""

    accuracy: float
    """The balanced accuracy of the baseline network."""
    at_chance: np.ndarray
    """(attention, layer): whether the cell's network or its baseline is no better than chance."""


def measure_clean_score(plan: SweepPlan, observers: SeedObservers, paradigm: Paradigm) -> CleanScore:
    """Measure the baseline's clean accuracy on a task, and test every cell's network against chance."""
    baseline = observers.baseline.using(task=paradigm)
    needs_clutter = paradigm.task.fitted_on == "clutter"  # a task about several items has no clean trials
    if needs_clutter:
        cluttered = baseline.trials(max(8, len(baseline.clean_test()) // len(plan.cues)), plan.cues)
        cue_trials = [cluttered[cluttered.cues == cue] for cue in plan.cues]
        outputs = [baseline.measure(trials) for trials in cue_trials]
    else:
        display = paradigm.display if paradigm.task.fitted_on == "places" else None
        clean = build_clean_trials(paradigm.renderer, baseline.clean_test(), baseline.seed, display)
        # Cues with identical answers share a readout, which counts once.
        cues = {paradigm.encode_answers(clean.with_cues(cue)).tobytes(): cue for cue in plan.cues}.values()
        cue_trials, outputs = [clean.with_cues(cue) for cue in cues], [baseline.measure(clean)] * len(cues)
    accuracy, baseline_passes = _test_readouts(baseline, cue_trials, outputs)
    trained = baseline.backbone.trained
    if trained and not trained.speakers and not paradigm.choices:
        baseline_passes = True  # a network with no cue cannot know whom to detect, so chance is expected

    at_chance = np.full((len(plan.mechanisms), len(plan.layers)), not baseline_passes)
    for cell, observer in observers.attended.items():
        if observer.backbone is baseline.backbone:
            continue
        # Evaluate a jointly trained network with its gains applied (β = 1).
        has_own_baseline = cell in plan.backbone_provider.cells_with_own_baseline
        layer = None if has_own_baseline else cell.layer
        observer = observer.using(Mechanism(observer.mechanism.sources), task=paradigm)
        if not needs_clutter:
            cue_trials = [_select_cue_trials(paradigm, cue, clean) for cue in plan.cues]
        outputs = [observer.measure(trials, layer=layer) for trials in cue_trials]
        _, cell_passes = _test_readouts(observer, cue_trials, outputs)
        at_chance[plan.cells[cell]] = not (cell_passes and (baseline_passes or has_own_baseline))
    return CleanScore(accuracy, at_chance)


def _test_readouts(
    observer: Observer, cue_trials: Sequence[Trials], cue_outputs: Sequence[Arrays]
) -> tuple[float, bool]:
    """Return (mean balanced accuracy, whether above chance), from each cue's trials and network outputs."""
    accuracies, chances, effective_count = [], [], 0.0
    for trials, outputs in zip(cue_trials, cue_outputs, strict=True):
        answers = observer.paradigm.encode_answers(trials)
        counts = np.unique(answers, return_counts=True)[1]
        accuracies.append(observer.readouts(trials.cue)["score"].compute_balanced_accuracy(outputs, answers))
        chances.append(1 / len(counts))
        # Every answer has equal weight, so a rare answer reduces the effective sample size.
        effective_count += len(counts) ** 2 / np.sum(1 / counts)
    item_count = len(np.unique(np.concatenate([trials.items for trials in cue_trials])))
    accuracy = float(np.mean(accuracies))
    return accuracy, is_above_chance(accuracy, float(np.mean(chances)), min(effective_count, item_count))


def _select_cue_trials(paradigm: Paradigm, cue: str, clean: Trials) -> Trials:
    """Return the `clean` trials of the category `cue` and, for a yes/no task, about as many others."""
    cued, others = np.flatnonzero(clean.cues == cue), np.flatnonzero(clean.cues != cue)
    if paradigm.choices:
        return clean[cued]
    return clean[np.concatenate([cued, others[:: max(len(others) // len(cued), 1)]])].with_cues(cue)
