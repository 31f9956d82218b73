"""Select a model's sites, features and last map from its graph, and resolve users' names for them."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from bioattn._core.errors import InputError, format_option, make_unknown_choice_error
from bioattn._core.validation import as_list
from bioattn.models.sites import Site
from bioattn.models.tracing.site_discovery import ModelGraph

SiteNames = Sequence[str] | Mapping[str, str] | str

WILDCARD = "#*"
_CALL_SUFFIX = re.compile(r"#(\d+|\*)")


def select_sites(
    graph: ModelGraph,
    model_name: str,
    sites: SiteNames | None,
    features: str | None,
    last_map: str | None,
    channel_axis: int | None,
) -> tuple[list[Site], Site, Site]:
    """Resolve `Backbone`'s arguments of these names in `graph`; return (sites, features, last map)."""
    named_sites = [] if sites is None else _resolve_sites(graph, sites)
    if not (graph.default_sites if sites is None else named_sites):
        raise InputError(f"{model_name} has no rectifiers or blocks; set {format_option('sites')}")
    feature_site = _get_site(graph, features) if features else _infer_features(graph, named_sites)
    no_features_error = InputError(
        f"{model_name} has no features after its last site; name a module with Backbone(features=...)"
    )
    if feature_site is None:
        raise no_features_error
    if features and (default_features := _infer_features(graph, [])):
        _check_stimulus_dependence(graph, feature_site, default_features)

    # Exclude default sites that ignore the stimulus or lie on a side branch.
    default_sites = [
        site
        for site in graph.default_sites
        if graph.is_attendable(site, feature_site) or graph.paths.has_path(feature_site, site)
    ]
    selected = default_sites if sites is None else _resolve_sites(graph, sites, feature_site)
    if not selected or feature_site.order < selected[-1].order:
        raise no_features_error
    deepest_site = max([*selected, *default_sites], key=lambda site: site.order)
    map_site = _get_site(graph, last_map) if last_map else deepest_site
    for site in (*selected, map_site):
        _check_stimulus_dependence(graph, site, feature_site)
    if channel_axis is not None:
        *selected, map_site = (site.with_channel_axis(channel_axis) for site in (*selected, map_site))
    return selected, feature_site, map_site


def assign_axes(graph: ModelGraph, site: Site, input_axes: tuple[str, ...], patches: Sequence[int]) -> Site:
    """Return `site` with its (rows, columns) of `patches`, and axis names from the model's `input_axes`."""
    if patches and len(site.extent) == 1:
        if site.extent[0] < math.prod(patches):
            raise InputError(f"{site.name} has {site.extent[0]} tokens, too few for patches={tuple(patches)}")
        site = replace(site, patches=tuple(patches))
    if len(site.grid) == 2 and len(input_axes) == 2:
        return replace(site, axes=input_axes)
    # A sequence that is longer than the preceding map is wide consists of patches, and not of time frames.
    if len(site.grid) == 1 and "time" in input_axes and site.grid[0] <= graph.conv_widths[site.point]:
        return replace(site, axes=("time",))
    return site


def resolve_layer(
    graph: ModelGraph, layer: str, sites: Sequence[Site], features: Site, has_named_sites: bool
) -> list[Site]:
    """Return the `sites` that `layer` selects: a depth, a name, `area#2` (second call) or `area#*` (all).

    With `has_named_sites`, the user chose `sites`, which must cover a wildcard's calls that reach `features`.
    """
    by_name = {site.name: site for site in sites}
    by_depth = {str(depth): site for depth, site in enumerate(sites, 1)}
    if site := by_depth.get(layer) or by_name.get(layer):
        return [site]
    candidates = graph.candidates.values()
    if WILDCARD in layer and (matches := _match_calls(layer, sites)):
        matched_points = {site.point for site in matches}
        for call in _match_calls(matches[0].point, candidates) if has_named_sites else []:
            if call.point not in matched_points and graph.is_attendable(call, features):
                raise InputError(
                    f"{layer} includes {call.name}, which is not a site; "
                    f"add '{_strip_call_suffix(call.name)}{WILDCARD}' to {format_option('sites')}"
                )
        return matches
    for candidate in candidates:
        if candidate.name == layer:
            _check_stimulus_dependence(graph, candidate, features)
    if WILDCARD in layer and _match_calls(layer, candidates):
        remedy = f"add '{layer}' to {format_option('sites')}"
        raise InputError(f"no call of {_strip_call_suffix(layer)} is a site; {remedy}")
    raise make_unknown_choice_error("layer", layer, [f"1 to {len(sites)}", *by_name])


def _infer_features(graph: ModelGraph, named_sites: Sequence[Site]) -> Site | None:
    """Return the classifier input, or else the model output, that the most `named_sites` reach, or None."""

    def count_sources(target: Site) -> list[int]:
        """Return how many [named sites, default sites] `target` is computed from."""
        groups = (named_sites, graph.default_sites)  # the default sites break ties
        return [sum(graph.paths.has_path(site, target) for site in group) for group in groups]

    max_counts = max(map(count_sources, [*graph.classifier_inputs, *graph.outputs]), default=None)
    if classifier_inputs := [site for site in graph.classifier_inputs if count_sources(site) == max_counts]:
        return classifier_inputs[-1]
    outputs = [site for site in graph.outputs if count_sources(site) == max_counts]
    pooled = [site for site in outputs if site.name == "output[pooler_output]"]
    return max(pooled or outputs, key=lambda site: (site.channels, -math.prod(site.extent)), default=None)


def _get_site(graph: ModelGraph, path: str) -> Site:
    """Return the candidate site of `graph` whose name or point is `path`, or raise an InputError."""
    by_name = {site.name: site for site in graph.candidates.values() if site.name}
    if site := by_name.get(str(path)) or graph.candidates.get(str(path)):
        return site
    raise make_unknown_choice_error("site", path, (name for name in by_name if not name.endswith(".input")))


def _resolve_sites(graph: ModelGraph, sites: SiteNames, features: Site | None = None) -> list[Site]:
    """Return the sites at the paths `sites`, by depth. Given `features`, `#*` skips unattendable calls."""
    pairs = sites.items() if isinstance(sites, Mapping) else [(None, path) for path in as_list(sites)]
    resolved: dict[str, Site] = {}
    for alias, path in pairs:
        is_wildcard = WILDCARD in str(path)
        calls = (is_wildcard and _match_calls(path, graph.candidates.values())) or [_get_site(graph, path)]
        # If no call is attendable, all are retained, so that a later check reports the cause.
        for site in [call for call in calls if features and graph.is_attendable(call, features)] or calls:
            name = site.name if alias is None else str(alias)
            if is_wildcard and alias is not None:
                suffix = _CALL_SUFFIX.search(site.point)
                name = name.replace(WILDCARD, "") + (suffix[0] if suffix else "")
            if name.isdigit() or "+" in name or WILDCARD in name:
                raise InputError(f"a site name must not be a number or contain + or {WILDCARD}; got {name!r}")
            resolved[name] = replace(site, name=name)
    return sorted(resolved.values(), key=lambda site: site.order)


def _check_stimulus_dependence(graph: ModelGraph, site: Site, features: Site) -> None:
    """Raise an InputError if `site` is the same for every stimulus while the readouts' `features` vary."""
    if not graph.is_constant(site, features):
        return
    calls = _match_calls(site.point, graph.candidates.values())
    remedy = "name a module that receives input"
    if name := next((call.name for call in calls if graph.is_attendable(call, features)), None):
        remedy = f"name {name}, or {_strip_call_suffix(name)}{WILDCARD} for every call that does"
    raise InputError(f"the activity at {site.name} does not depend on the stimulus; {remedy}")


def _strip_call_suffix(name: str) -> str:
    """Return the name of the first call: `cell#2[1]` and `cell#*[1]` give `cell[1]`."""
    return _CALL_SUFFIX.sub("", name)


def _match_calls(name: str, sites: Iterable[Site]) -> list[Site]:
    """Select the sites that are any call of the module `name`, which is a site's name or its point."""
    module = _strip_call_suffix(name)
    return [site for site in sites if module in map(_strip_call_suffix, (site.name, site.point))]
