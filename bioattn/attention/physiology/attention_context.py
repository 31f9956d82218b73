"""Compute a mechanism's modulations for one cued category, and apply them to a backbone's own model."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any, SupportsFloat

import torch
import xarray as xr
from torch import Tensor

from bioattn._core.components import resolve_component
from bioattn._core.errors import InputError
from bioattn._core.registry import RULES
from bioattn.attention.mechanisms.bias import is_bias
from bioattn.attention.mechanisms.module_adapter import ModuleModulation
from bioattn.attention.mechanisms.name_parser import DEFAULT_RULE
from bioattn.attention.mechanisms.rules import Rule, RuleModulation
from bioattn.attention.observer import Layer, Observer
from bioattn.corpora.discovery.imagenet import read_english_names
from bioattn.corpora.labels import resolve_category
from bioattn.models.backbone import Backbone
from bioattn.models.engine.batch_scoring import build_edits
from bioattn.models.sites import AXIS_LABELS, Site

SiteModulation = RuleModulation | ModuleModulation


class _AttentionContext(ContextDecorator):
    """A reusable context that applies `edits` to `backbone`, and warns if it is never entered."""

    _USAGE_MESSAGE = "attend(...) has no effect outside a with block; write `with bioattn.attend(...):`"

    def __init__(self, backbone: Backbone, edits: Mapping[str, Any]) -> None:
        self._backbone, self._edits, self._was_entered = backbone, edits, False
        self._active_contexts: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._was_entered, context = True, self._backbone.editing(self._edits)
        context.__enter__()
        self._active_contexts.append(context)

    def __exit__(self, *exception: Any) -> None:
        self._active_contexts.pop().__exit__(*exception)

    def __repr__(self) -> str:
        # A notebook keeps a cell's last value alive, so __del__ does not run there.
        return f"<{self._USAGE_MESSAGE}>"

    def __del__(self) -> None:
        if not self._was_entered:
            warnings.warn(self._USAGE_MESSAGE, RuntimeWarning, stacklevel=2)


def attend(
    backbone: Backbone,
    tuning: xr.Dataset | Observer,
    cue: str,
    layer: Layer,
    beta: float,
    rule: Any = DEFAULT_RULE,
) -> AbstractContextManager[None]:
    """Make every forward pass within a `with` block attend to a category. No hook remains afterwards.

    Inside, call the backbone, `record` or `grad_cam`. For a per-trial (spatial) cue, use `record(observer)`.

    Args:
        backbone: The network to modulate, as an object and not as a name.
        tuning: The result of `compute_tuning`; or an `Observer`, whose mechanism and rule are then used.
        cue: The cued category.
        layer: A depth from 1 or a name; or `together`, `10+13` or a list, for several at once.
        beta: The strength of attention.
        rule: `multiplicative` (the default), `additive`, `positive`, `normalized`, or a `Rule`.

    Returns:
        A context manager. If it is discarded without being entered, it issues a `RuntimeWarning`.
    """
    if not isinstance(backbone, Backbone):
        raise InputError(f"backbone must be a Backbone, from load_backbone; got {type(backbone).__name__}")
    validate_beta(beta)
    modulations: Sequence[SiteModulation]
    if isinstance(tuning, xr.Dataset):
        rule = resolve_component(Rule, rule, RULES)
        modulations = _build_tuning_modulations(backbone, tuning, cue, layer, rule)
    elif not isinstance(tuning, Observer):
        raise InputError(f"tuning must be from compute_tuning, or an Observer; got {type(tuning).__name__}")
    elif tuning.backbone.fingerprint() != backbone.fingerprint():
        raise InputError(f"{tuning} was built for a network with other weights than {backbone.name}")
    elif rule != DEFAULT_RULE:
        raise InputError(f"rule={rule!r} cannot be set with an Observer; put it in the mechanism's name")
    else:
        modulations = _build_observer_modulations(tuning, cue, layer)
    return _AttentionContext(backbone, build_edits(modulations, beta))


def validate_beta(beta: Any) -> None:
    """Raise an `InputError` unless `beta` is a finite scalar."""
    if getattr(beta, "shape", ()) or not isinstance(beta, SupportsFloat) or not math.isfinite(beta):
        raise InputError(f"beta must be one finite number; got {beta!r}")


def _build_tuning_modulations(
    backbone: Backbone, tuning: xr.Dataset, cue: str, layer: Layer, rule: Rule
) -> list[RuleModulation]:
    """Build one modulation per site of `layer` from the row of `tuning` for the category `cue`."""
    if tuning.attrs.get("fingerprint") != backbone.fingerprint():
        raise InputError(f"tuning was measured in a network with other weights ({tuning.attrs.get('model')})")
    categories = [str(name) for name in tuning["category"].values]
    row = categories.index(resolve_category(str(cue), categories, read_english_names(categories), "cue"))
    modulations, device = [], next(backbone.model.parameters(), torch.empty(0)).device
    for site in backbone.site_set(layer):
        if site.name not in tuning or tuning[site.name].shape[1] != site.channels:
            raise InputError(f"tuning has no values for the {site.channels} channels of {site.name}")
        variable = tuning.variables[site.name]
        axis = next((name for name in AXIS_LABELS if f"{site.name}_{name}" in variable.dims), None)
        values = torch.tensor(variable.values[row].T.reshape(1, -1), dtype=torch.float32, device=device)
        pattern = site.reshape_to_pattern(values, axis)
        modulations.append(RuleModulation(site, rule, pattern, float(variable.attrs["mean_activity"])))
    return modulations


def _build_observer_modulations(observer: Observer, cue: str, layer: Layer) -> Sequence[SiteModulation]:
    """Build one modulation per site of `layer` for a category, or raise if they would differ by trial."""
    mechanism, category = observer.mechanism, observer.corpus.find_category(str(cue))
    if is_bias(observer):
        raise InputError("bias changes no activity inside the model; use a sweep, or record(observer, ...)")
    if not any(component and component.by_trial for component in (*mechanism.sources, mechanism.control)):
        modulations = observer.attention(observer.clean_fit[:2].with_cues(category), layer).modulations
        patterns = [modulation.f for modulation in modulations if isinstance(modulation, RuleModulation)]
        if all(len(pattern) == 1 for pattern in patterns):
            return modulations
    raise InputError(
        f"{mechanism.name} has a cue that changes with every trial, so it needs a sweep, "
        "or record(observer, trials, attend=layer)"
    )


@torch.no_grad()
def compute_patterns(observer: Observer, cue: str, layer: Layer) -> dict[Site, Tensor]:
    """Return the mechanism's f for the category `cue` at each site of `layer`, as (channel, ...) tensors."""
    modulations: Sequence[Any] = _build_observer_modulations(observer, cue, layer)
    if not observer.mechanism.is_module:
        return {modulation.site: modulation.f[0].cpu() for modulation in modulations}
    # A module's gains depend on the stimulus, so f is mean output / mean input − 1 on its validation trials.
    meters: list[Any] = [_GainMeter(modulation) for modulation in modulations]
    fit_trials = observer.fitting(observer.corpus.find_category(str(cue)))
    for batch in fit_trials.validation_batches:
        fit_trials.compute_losses(batch, modulations[0].site, lambda _: meters)
    return {meter.site: meter.compute_pattern() for meter in meters}


class _GainMeter:
    """Wraps a modulation, and sums the mean of each feature map of its input and of its output."""

    def __init__(self, modulation: SiteModulation) -> None:
        self._modulation, self.site, self.point = modulation, modulation.site, modulation.point
        self._input_sum, self._output_sum = torch.zeros(self.site.channels), torch.zeros(self.site.channels)

    def __call__(self, activity: Tensor, beta: float) -> Tensor:
        """Return the modulated `activity`, and add each channel's mean before and after to the sums."""
        attended = self._modulation(activity, beta)
        self._input_sum += self.site.mean(activity).sum(0).cpu()
        self._output_sum += self.site.mean(attended).sum(0).cpu()
        return attended

    def compute_pattern(self) -> Tensor:
        """Return each channel's mean gain minus 1, or 0 if its input was silent."""
        return torch.where(self._input_sum != 0, self._output_sum / self._input_sum - 1, 0)
