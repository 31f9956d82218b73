"""The base class of sources, which supply the pattern f: how strongly each unit is attended for a cue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bioattn._core.components import Component, wrap_component_errors
from bioattn._core.errors import InputError, format_option
from bioattn.models.backbone import Backbone
from bioattn.models.sites import AXIS_LABELS, Site
from bioattn.paradigms.paradigm import Paradigm
from bioattn.paradigms.trials import Trials

if TYPE_CHECKING:
    from bioattn.attention.observer import Observer

NON_FINITE_MESSAGE = "gives NaN or infinity; f must be finite, and 0 for a map that never responds"


@dataclass(frozen=True)
class FitSummary:
    """The size of a mechanism, and the duration and learning curve of its fit."""

    parameters: int
    """The number of parameters that one cue uses."""
    seconds: float = 0.0
    validation: tuple[float, ...] = ()
    """The mean loss on held-out trials, at the start and at each validation."""


class Source(Component):
    """Supplies the pattern f. Subclass it and write `values`; a formula of responses can be a plain function.

    Attributes:
        axes: `freq` or `time` if the name has that suffix, so that f also varies over that axis; else None.
        by_trial: Whether f depends on the trial and not only on its cue. False by default.
        needs_gradients: Whether it backpropagates through the network. False by default.
        needs_cue_clips: Whether it uses `Trials.cue_clips`, which results then list. False by default.
        is_fitted: Whether f is fitted at β = 1, at all the attended sites at once. False by default.
        full_at_one: Whether β = 1 is its full strength, and so ends the default grid. False by default.
        has_parameters: Whether its values count as parameters in a result. True by default.

    Examples:
        >>> class Loudest(Source):
        ...     def values(self, observer, site, trials):
        ...         responses = observer.responses(site.name).loc[trials.cue].mean()
        ...         return responses > responses.median()
    """

    axes: str | None = None
    by_trial = False
    needs_gradients = False
    needs_cue_clips = False
    is_fitted = False
    full_at_one = False
    has_parameters = True

    @property
    def varies_over_grid(self) -> bool:
        """Whether f is known, before it is computed, to differ between positions or patches."""
        return bool(self.axes)

    def values(self, observer: "Observer", site: Site, trials: Trials) -> Any:
        """Compute f at one site. Derive it from fit items, and never from the answers of `trials`.

        Args:
            observer: Supplies the network's `responses` to fit items, and fit `trials`.
            site: Has the layer's `name`, its `channels`, and the size of its maps or patches, `grid`.
            trials: The trials to attend, which all have the same `cue`.

        Returns:
            An array of shape (unit,) or (trial, unit), where units are channels unless `axes` is set; or of
            shape (trial, channel, row, column), in which any axis may have length 1.
        """
        raise NotImplementedError("a Source needs a method values(self, observer, site, trials)")

    def check(self, backbone: Backbone, sites: Sequence[Site], paradigm: Paradigm, trials: Trials) -> None:
        """Raise an InputError, before any computation, if the source does not suit this experiment.

        By default, check that `sites` affect the network's features and have the source's `axes`.

        Args:
            backbone: The network.
            sites: The sites that are attended at once.
            paradigm: Has the `task` and the `display`.
            trials: A sample of the trials to attend.
        """
        backbone.check_reach(sites, gradients=self.needs_gradients)
        if self.axes:
            check_axis(format_source_label(self), self.axes, backbone, sites)
        if self.varies_over_grid:
            check_patch_reach(self, sites)

    def patterns(
        self, observer: "Observer", sites: Sequence[Site], trials: Trials
    ) -> tuple[list[Tensor], FitSummary]:
        """Compute f at all the attended sites. By default, call `values` for each.

        Args:
            observer: As for `values`.
            sites: The sites that are attended at once.
            trials: As for `values`.

        Returns:
            f at each site as (trial or 1, channel, ...), and the size and cost of the fit.
        """
        patterns = []
        with wrap_component_errors(self):
            for site in sites:
                patterns.append(convert_to_pattern(self, self.values(observer, site, trials), site, trials))
        # The position readout reads the last map, which the patches of any site reach.
        if "map" not in observer.paradigm.task.reads.values() and all(f[0, 0].numel() > 1 for f in patterns):
            check_patch_reach(self, sites)
        unit_count = sum(site.count_units(self.axes) for site in sites)
        return patterns, FitSummary(unit_count if self.has_parameters else 0)


def format_source_label(source: Source) -> str:
    """Return a source's name with its axes as a suffix, such as `tuning-freq`."""
    return f"{source.name}-{source.axes}" if source.axes else source.name


def convert_to_pattern(source: Source, values: Any, site: Site, trials: Trials) -> Tensor:
    """Validate the f `values` that `source` gave at `site`, and return them as (trial or 1, channel, ...)."""
    f = values.float() if isinstance(values, Tensor) else torch.tensor(np.asarray(values, np.float32))
    input_shape, unit_count = tuple(f.shape), site.count_units(source.axes)
    if f.ndim in (1, 2) and input_shape[-1] == unit_count:
        f = site.reshape_to_pattern(f.reshape(-1, unit_count), source.axes)
    shape = (len(trials), site.channels, *site.grid)
    if f.ndim != len(shape) or any(size not in (1, full) for size, full in zip(f.shape, shape, strict=True)):
        raise InputError(
            f"the source {source.name} must give values of shape ({unit_count},), "
            f"({len(trials)}, {unit_count}) or {shape} at {site.name}; got {input_shape}"
        )
    if not f.isfinite().all():
        raise InputError(f"the source {source.name} {NON_FINITE_MESSAGE}")
    return f


def can_reach_features(sources: Sequence[Source], sites: Sequence[Site]) -> bool:
    """Return whether the summed f of `sources` can change the features from at least one of `sites`.

    An f that varies over patches is 0 at the special tokens, and the features may read only those.
    """
    varies_over_grid = any(source.varies_over_grid for source in sources)
    return not varies_over_grid or any(site.patches_reach_features for site in sites)


def check_patch_reach(source: Source, sites: Sequence[Site]) -> None:
    """Raise an InputError for `source` if no patch token of `sites` affects the network's features."""
    if not any(site.patches_reach_features for site in sites):
        raise InputError(
            f"{format_source_label(source)} acts only on patches, and so cannot change the features from "
            f"{', '.join(site.name for site in sites)}, where they read only the class token; "
            f"choose earlier {format_option('layers')}"
        )


def check_axis(source_label: str, axis: str, backbone: Backbone, sites: Sequence[Site]) -> None:
    """Raise an InputError that names `source_label` unless every site has `axis`: `freq` or `time`."""
    if backbone.frontend.modality != "audio":
        raise InputError(f"{source_label} is for audio: pictures have no {AXIS_LABELS[axis]} axis")
    if invalid_sites := [site for site in sites if axis not in site.axes]:
        note = "only time" if invalid_sites[0].axes else "no axis that is known to be time or frequency"
        raise InputError(
            f"{source_label} needs a {AXIS_LABELS[axis]} axis, which {backbone.name} lacks at "
            f"{', '.join(site.name for site in invalid_sites)}; {invalid_sites[0].name} has {note}"
        )
