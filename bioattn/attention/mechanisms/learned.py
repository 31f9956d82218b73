"""Sources with fitted parameters, and the simplest one: a positive weight for each cue and unit."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from bioattn._core.cache_keys import build_portable_key
from bioattn._core.components import copy_component, is_built_in, wrap_component_errors
from bioattn._core.errors import InputError
from bioattn.attention.mechanisms.fitting import PEAK_LEARNING_RATE, fit_parameters
from bioattn.attention.mechanisms.probes import trace_calls
from bioattn.attention.mechanisms.rules import Multiplicative, RuleModulation
from bioattn.attention.mechanisms.source import FitSummary, Source, convert_to_pattern
from bioattn.attention.memo import FitKey
from bioattn.models.code_hash import CodeHash, hash_code
from bioattn.models.engine.eager_executor import EagerExecutor
from bioattn.models.sites import Site
from bioattn.models.training.loop import get_state_arrays, use_seed
from bioattn.nn import count_parameters
from bioattn.paradigms.trials import Trials

if TYPE_CHECKING:
    from bioattn.attention.observer import Observer


class Learner(Source):
    """A source whose gain 1 + f is fitted to the readout's loss in clutter. Subclass it and write `make`.

    Attributes:
        per_cue: Whether each cue gets its own fit (the default). Otherwise one fit serves all cues.
        rate: The peak learning rate; 0.1 by default. At n sites it is divided by √n.

    Examples:
        >>> class Rows(Learner):
        ...     def make(self, observer, sites, cues):
        ...         return RowGains(sites)
        >>> class RowGains(nn.Module):
        ...     def __init__(self, sites):
        ...         super().__init__()
        ...         self.f = nn.ParameterList(torch.zeros(1, 1, site.extent[0], 1) for site in sites)
        ...
        ...     def forward(self, trials, network):
        ...         return list(self.f)
    """

    needs_gradients = True
    is_fitted = True
    full_at_one = True
    per_cue = True
    rate = PEAK_LEARNING_RATE

    @abstractmethod
    def make(self, observer: "Observer", sites: Sequence[Site], cues: Sequence[str]) -> nn.Module:
        """Create the module that holds the parameters, at their initial values.

        Args:
            observer: Supplies the network's `responses` to fit items, before any training.
            sites: The sites that are attended at once.
            cues: The categories to serve. In a frozen network there is only one, unless `per_cue` is False.

        Returns:
            A module whose `forward(trials, network)` returns a list with f for each site, in any shape that
            `Source.values` allows.
        """

    def rates(self, gains: nn.Module, sites: Sequence[Site]) -> list[float]:
        """Choose the peak learning rates.

        Args:
            gains: The module from `make`.
            sites: The sites that are attended at once.

        Returns:
            A rate for each parameter of `gains`; by default, `rate` / √(number of sites).
        """
        return [self.rate / len(sites) ** 0.5 for _ in gains.parameters()]

    def patterns(
        self, observer: "Observer", sites: Sequence[Site], trials: Trials
    ) -> tuple[list[Tensor], FitSummary]:
        """Compute f at all the attended sites from the gains that `fitted` returns.

        Args:
            observer: Supplies the network and the task.
            sites: The sites that are attended at once.
            trials: The trials to attend, which all have the same `cue`.

        Returns:
            f at each site as (trial or 1, channel, ...), and the size and cost of the fit.
        """
        gains, fit = self.fitted(observer, sites, trials.cue)
        return [modulation.f for modulation in gains(trials, observer.network)], fit

    def fitted(self, observer: "Observer", sites: Sequence[Site], cue: str) -> tuple["Gains", FitSummary]:
        """Fit the gains, unless the network was trained with them.

        Args:
            observer: Supplies the network and the task.
            sites: The sites that are attended at once.
            cue: A category.

        Returns:
            The gains for that cue, and the size and cost of their fit.
        """
        trained, cues = observer.backbone.trained, [cue] if self.per_cue else observer.corpus.categories
        if trained and trained.gains and trained.gains.matches(self, sites):
            count = count_parameters(Gains(self, observer, sites, cues) if self.per_cue else trained.gains)
            return trained.gains.to(observer.network.device), FitSummary(count, trained.seconds)
        code = observer.inspector.hash_component(self, self.name)
        key = FitKey(code.cache_key, tuple(sites), observer.paradigm, cue if self.per_cue else None)

        def fit_gains() -> tuple[Gains, FitSummary]:
            gains = Gains(self, observer, sites, cues)
            portable_key = gains.compute_portable_key(observer.clutter(cues[0], 4), observer.network)
            modulate, trials = partial(gains, network=observer.network), observer.fitting(key.cue)
            return gains, fit_parameters(gains, modulate, trials, sites[0], gains.rates, portable_key, code)

        return observer.memo.fits.get_or_compute(key, fit_gains)


def hash_learner(learner: Learner) -> CodeHash:
    """Hash a learner's code and settings, without its name."""
    return hash_code(copy_component(learner, name="", axes=learner.axes))


def _format_settings(learner: Learner, sites: Sequence[Site]) -> str:
    """Return the learner's class, axes, attributes and sites as text, for the keys of saved weights."""
    attributes = {name: value for name, value in vars(learner).items() if name not in ("name", "axes")}
    return repr([type(learner).__qualname__, learner.axes, attributes, [site.point for site in sites]])


class Gains(nn.Module):
    """Holds the module that a learner makes for some sites, as `made`, and turns its f into modulations."""

    def __init__(
        self, learner: Learner, observer: "Observer", sites: Sequence[Site], cues: Sequence[str]
    ) -> None:
        super().__init__()
        self.learner, self.sites = learner, sites
        self._settings = _format_settings(learner, sites)
        initial_hash = hash_learner(learner).content_hash
        with wrap_component_errors(learner), use_seed(observer.seed):
            self.made = learner.make(observer, sites, cues)  # saved weights have the prefix `made`
            if not isinstance(self.made, nn.Module) or not count_parameters(self.made):
                raise InputError(f"{type(learner).__name__}.make must give an nn.Module that has parameters")
            self.rates = learner.rates(self.made, sites)
        self._learner_hashes = initial_hash, hash_learner(learner).content_hash
        """The learner's hash before and after `make`, which may set attributes on it."""

    def forward(self, trials: Trials, network: EagerExecutor) -> list[RuleModulation]:
        """Return the multiplicative modulation at each site for `trials`."""
        with wrap_component_errors(self.learner):
            return [
                RuleModulation(site, Multiplicative(), convert_to_pattern(self.learner, f, site, trials))
                for site, f in zip(self.sites, self.made(trials, network), strict=True)
            ]

    def matches(self, learner: Learner, sites: Sequence[Site]) -> bool:
        """Return whether these gains come from an equal learner, under any name, at the same sites."""
        if [site.point for site in sites] != [site.point for site in self.sites]:
            return False
        if (learner_hash := hash_learner(learner).content_hash) in self._learner_hashes:
            return True
        # A learner that changes its own state as it runs equals only the current state of `self.learner`.
        has_same_settings = _format_settings(learner, sites) == self._settings
        return has_same_settings and learner_hash == hash_learner(self.learner).content_hash

    def compute_portable_key(self, trials: Trials, network: EagerExecutor) -> str:
        """Hash the settings and, for a user's learner, its initial weights and torch calls on `trials`."""
        if is_built_in(self.learner):
            embedding = getattr(self.made, "embedding_hash", None)
            return build_portable_key(settings=self._settings, rates=self.rates, embedding=embedding)
        with wrap_component_errors(self.learner):
            calls = trace_calls(self.made.to(network.device), trials, network).hash_with_modules()
        weights = get_state_arrays(self.made)
        return build_portable_key(settings=self._settings, rates=self.rates, weights=weights, calls=calls)


class Learned(Learner):
    """A positive weight for each cue and unit (Luo, Roads and Love, 2021)."""

    def make(self, observer: "Observer", sites: Sequence[Site], cues: Sequence[str]) -> nn.Module:
        """Return a module with a weight, initially 1, for each of `cues` and each unit of `sites`."""
        return _CueWeights(sites, self.axes, cues)


class _CueWeights(nn.Module):
    """Holds the logarithms of the weights, as (cue, unit) for each site. The weights start at 1."""

    def __init__(self, sites: Sequence[Site], axes: str | None, cues: Sequence[str]) -> None:
        super().__init__()
        self.row_by_cue = {cue: row for row, cue in enumerate(cues)}
        self.logs = nn.ParameterList(torch.zeros(len(cues), site.count_units(axes)) for site in sites)

    def forward(self, trials: Trials, network: EagerExecutor) -> list[Tensor]:
        """Return f = weight − 1 as (trial or 1, unit) for each site, so that β = 1 applies the weights."""
        rows = [self.row_by_cue[cue] for cue in trials.cues]
        if len(set(rows)) == 1:
            rows = rows[:1]
        return [logs[rows].expm1() for logs in self.logs]
