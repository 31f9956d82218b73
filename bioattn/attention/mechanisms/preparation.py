"""Prepare a mechanism's modulations for some trials: sum its sources under its control, and bind its rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from bioattn._core.cache_keys import build_portable_key
from bioattn._core.components import is_built_in, wrap_component_errors
from bioattn._core.errors import InputError
from bioattn._core.precision import enforce_strict_arithmetic
from bioattn.attention.mechanisms.controls import apply_cue_control
from bioattn.attention.mechanisms.module_adapter import ModuleModulation, ModuleSource
from bioattn.attention.mechanisms.rules import RuleModulation, get_rule_point
from bioattn.attention.mechanisms.source import FitSummary, Source, convert_to_pattern
from bioattn.models.sites import Site
from bioattn.paradigms.trials import Trials

if TYPE_CHECKING:
    from bioattn.attention.observer import Observer

Patterns = list[Tensor]
"""f at each attended site, as (trial or 1, channel, ...)."""


@dataclass(frozen=True)
class Attention:
    """A mechanism's modulation at each attended site for some trials, and the cost of fitting it."""

    modulations: Sequence[RuleModulation | ModuleModulation]
    fit: FitSummary


@torch.no_grad()
@enforce_strict_arithmetic()
def prepare_attention(observer: "Observer", sites: Sequence[Site], trials: Trials) -> Attention:
    """Return the modulations of the observer's mechanism for trials of one cue, fitting it if necessary."""
    mechanism, control = observer.mechanism, observer.mechanism.control
    if isinstance(source := mechanism.sources[0], ModuleSource):
        trials = apply_cue_control(control, trials, observer.seed)
        if len(set(trials.cues)) > 1:
            raise InputError(f"{mechanism.name} mixes cues, but a module is fitted for one cue")
        return Attention(*source.build_modulations(observer, sites, trials.cue))
    builder = _PatternBuilder(observer, sites)
    patterns, fit = builder.sum_sources(trials, validate=True)
    if control and not is_built_in(control):
        builder.validate_control(trials, patterns)
    return Attention([_bind_rule(observer, site, f) for site, f in zip(sites, patterns, strict=True)], fit)


def _bind_rule(observer: "Observer", site: Site, f: Tensor) -> RuleModulation:
    """Return the modulation that applies the observer's rule with the pattern `f` at `site`."""
    rule, inspector, mean_activity = observer.mechanism.rule, observer.inspector, observer.mean_activity(site)
    if is_built_in(rule):
        return RuleModulation(site, rule, f, mean_activity)
    code_key = inspector.hash_component(rule, rule.name).cache_key
    activity = inspector.get_activity(site, get_rule_point(rule, site))
    return RuleModulation(site, rule, f, mean_activity, code_key, activity)


# Trials that are scored together often share an answer, which an f that depends on other trials would leak.
class _PatternBuilder:
    """Computes the f of the observer's mechanism at `sites`, and checks that trials are independent."""

    def __init__(self, observer: "Observer", sites: Sequence[Site]) -> None:
        self.observer, self.mechanism, self.sites = observer, observer.mechanism, sites

    def sum_sources(self, trials: Trials, *, validate: bool = False) -> tuple[Patterns, FitSummary]:
        """Return the summed f by site, under the control, and the total fit. `validate` checks user code."""
        recued_trials = apply_cue_control(self.mechanism.control, trials, self.observer.seed)
        by_source, fits = [], []
        for source in self.mechanism.sources:
            patterns, fit = self._call_source(source, recued_trials)
            if validate and not is_built_in(source):
                self._validate_source(source, recued_trials, patterns)
            pairs = zip(self.sites, patterns, strict=True)
            by_source.append([self._apply_pattern_control(source, site, f, trials) for site, f in pairs])
            fits.append(fit)
        curve = max((fit.validation for fit in fits), key=len)
        total = FitSummary(sum(fit.parameters for fit in fits), sum(fit.seconds for fit in fits), curve)
        return [sum(others, first) for first, *others in zip(*by_source, strict=True)], total

    def _call_source(self, source: Source, trials: Trials) -> tuple[Patterns, FitSummary]:
        """Return the f of `source` by site, and its first fit. It runs per cue, as a control can mix cues."""
        groups = [np.flatnonzero(trials.cues == cue) for cue in np.unique(trials.cues)]
        results = [source.patterns(self.observer, self.sites, trials[rows]) for rows in groups]
        if len(groups) == 1:
            return results[0]
        order, joined = np.argsort(np.concatenate(groups)), []
        for by_cue in zip(*(patterns for patterns, _ in results), strict=True):
            by_trial = [f.expand(len(rows), *f.shape[1:]) for f, rows in zip(by_cue, groups, strict=True)]
            joined.append(torch.cat(by_trial)[order])
        return joined, results[0][1]

    def _apply_pattern_control(self, source: Source, site: Site, f: Tensor, trials: Trials) -> Tensor:
        """Return a source's `f` at `site` on the network's device, after any `Control.pattern`."""
        f, control = f.to(self.observer.network.device), self.mechanism.control
        if control is None:
            return f
        site_seed = int(build_portable_key(point=site.point, cue=trials.cue), 16)
        with wrap_component_errors(control):
            values = control.pattern(f.clone(), np.random.default_rng([self.observer.seed, site_seed]))
            return convert_to_pattern(source, values, site, trials).to(f.device)

    def _validate_source(self, source: Source, trials: Trials, expected: Patterns) -> None:
        """Raise an InputError unless subsets of `trials` get the same f as in `expected`, the f of all."""
        rows = np.arange(len(trials))
        subsets = [rows[:1], rows[-1:]]
        if any(len(f) > 1 for f in expected):
            subsets += [rows[::-2], rows[-2::-2]]
        for subset in subsets:
            self._validate_equal(self._call_source(source, trials[subset])[0], _select_rows(expected, subset))

    def validate_control(self, trials: Trials, expected: Patterns) -> None:
        """Raise an InputError if a trial's f differs from `expected` when its neighbors are replaced."""
        # Each trial keeps its index, since a control may take one draw from `rng` for each trial in turn.
        self._validate_equal(self.sum_sources(trials[:1])[0], [f[:1] for f in expected])
        rows = np.arange(len(trials))
        for parity in range(min(2, len(rows) - 1)):
            is_fixed = rows % 2 == parity
            actual, _ = self.sum_sources(trials[np.where(is_fixed, rows, rows[::-1])])
            self._validate_equal(_select_rows(actual, rows[is_fixed]), _select_rows(expected, rows[is_fixed]))

    def _validate_equal(self, actual: Patterns, expected: Patterns) -> None:
        """Raise an InputError unless the patterns agree within the rounding error of the network's dtype."""
        name, tolerance = self.mechanism.name, 1e-3 if self.observer.network.dtype == torch.float32 else 0.02
        for actual_f, expected_f in zip(actual, expected, strict=True):
            if (actual_f - expected_f).norm() > tolerance * expected_f.norm():
                raise InputError(f"the f that {name} gives a trial depends on the other trials, or is random")


def _select_rows(patterns: Patterns, rows: np.ndarray) -> Patterns:
    """Return each site's f for the trial indices `rows`, repeating an f that all trials share."""
    return [f.expand(len(rows), *f.shape[1:]) if len(f) == 1 else f[rows.tolist()] for f in patterns]
