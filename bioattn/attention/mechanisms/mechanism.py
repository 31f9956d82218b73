"""Compose a mechanism from sources, a rule and a control, given as objects or by name."""

from collections.abc import Sequence
from typing import Any

from bioattn._core.components import copy_component, resolve_component, wrap_component_errors
from bioattn._core.errors import InputError
from bioattn._core.plugins import import_reference, is_reference, wrap_user_errors
from bioattn._core.registry import CONTROLS, RULES
from bioattn._core.validation import as_list
from bioattn.attention.mechanisms.bias import Bias
from bioattn.attention.mechanisms.controls import Control, Negated, apply_cue_control
from bioattn.attention.mechanisms.module_adapter import ModuleSource
from bioattn.attention.mechanisms.name_parser import DEFAULT_RULE, ComponentRegistry
from bioattn.attention.mechanisms.rules import Rule
from bioattn.attention.mechanisms.source import Source, format_source_label
from bioattn.attention.mechanisms.tuning_sources import Formula, Uniform
from bioattn.models.backbone import Backbone
from bioattn.models.sites import Site
from bioattn.paradigms.paradigm import Paradigm
from bioattn.paradigms.trials import Trials


class Mechanism:
    """An attention mechanism: sources of f, a rule and a control. Any `attention=` takes one, or its name.

    Args:
        source: A name (`tuning`, `se`), a `Source`, a function like `tuning_values`, or a list to sum over.
        rule: `multiplicative` (the default), `additive`, `positive`, `normalized`, or a `Rule`.
        control: `shuffled`, `negated`, `wrong-cue`, `swapped` or a `Control`; for a module, `uncued` or
            `wrong-cue`. By default there is none.
        name: The name in results and figures. By default it is built from the names of the components.

    Examples:
        >>> Mechanism(["tuning", "spatial"], "normalized", "shuffled")
        <Mechanism tuning+spatial-normalized:shuffled>
    """

    def __init__(
        self, source: Any, rule: Any = DEFAULT_RULE, control: Any = None, name: str | None = None
    ) -> None:
        self.sources = [resolved for value in as_list(source) for resolved in _resolve_sources(value)]
        self.rule = resolve_component(Rule, rule, RULES)
        self.control = None if control is None else resolve_component(Control, control, CONTROLS)
        self.name = self.source_name = "+".join(map(format_source_label, self.sources))
        if self.rule.name != DEFAULT_RULE:
            self.name += f"-{self.rule.name}"
        if self.control:
            self.name += f":{self.control.name}"
        self._validate_components()
        if self.control:
            self.sources = list(self.control.adapt(self.sources))
        self.name = str(name or self.name)
        self.is_module = isinstance(self.sources[0], ModuleSource)
        self.is_fitted = any(source.is_fitted for source in self.sources)
        self.full_at_one = any(source.full_at_one for source in self.sources)

    def __repr__(self) -> str:
        return f"<Mechanism {self.name}>"

    def _validate_components(self) -> None:
        """Raise an InputError if the sources, rule and control cannot be combined."""
        sources, classes = self.sources, [type(source) for source in self.sources]
        if not sources:
            raise InputError("a mechanism needs at least one source")
        message = f"invalid mechanism {self.name}"
        if len(set(map(format_source_label, sources))) < len(sources):
            raise InputError(f"{message}: it names a source twice")
        has_sum_or_rule = len(sources) > 1 or self.rule.name != DEFAULT_RULE
        if ModuleSource in classes and has_sum_or_rule:
            raise InputError(f"{message}: a module takes no rule, and cannot be summed")
        if Bias in classes and (has_sum_or_rule or sources[0].axes or self.control):
            raise InputError(f"{message}: bias takes no axes, rule, control or second source")
        uniform_has_axes = any(isinstance(source, Uniform) and source.axes for source in sources)
        if uniform_has_axes or (classes == [Uniform] and not isinstance(self.control, Negated | None)):
            raise InputError(f"{message}: uniform is the same for every channel and cue")
        if self.rule.before_rectifier and any(source.is_fitted for source in sources):
            raise InputError(f"{message}: f is fitted as a gain, so no rule can use it before the rectifier")


def _resolve_sources(value: Any) -> list[Source]:
    """Return the sources for one value of `Mechanism(source=...)`. A name such as `a+b` gives several."""
    if isinstance(value, str) and not is_reference(value):
        mechanism = resolve_mechanism(value)
        if mechanism.name != mechanism.source_name:
            raise InputError(f"source must have no rule or control; got {value!r}. Use rule= and control=")
        return mechanism.sources
    return [_load_source(value, getattr(value, "__name__", value))]


def _load_source(value: Any, name: str) -> Source:
    """Return a source from an instance, subclass, formula or `module:name`. `name` labels any error."""
    with wrap_user_errors(f"the source {name} fails"):
        value = import_reference(value) if is_reference(value) else value
    if isinstance(value, Source | type) or not callable(value):
        return resolve_component(Source, value, {})
    return Formula(value)


def resolve_mechanism(value: Any, registry: ComponentRegistry | None = None) -> Mechanism:
    """Convert `value`, a name, source or `Mechanism`, to a mechanism. `registry` resolves the names."""
    if not isinstance(value, str):
        return value if isinstance(value, Mechanism) else Mechanism(value)
    registry = registry or ComponentRegistry.build()
    parsed, sources = registry.parse_name(value), list[Source]()
    for name, axes in parsed.sources:
        if name in registry.sources:
            source = _load_source(registry.sources[name], name)
            sources.append(copy_component(source, name=name, axes=axes or source.axes))
        else:
            sources.append(ModuleSource(name, registry.modules[name]))
    rule = copy_component(resolve_component(Rule, registry.rules[parsed.rule], {}), name=parsed.rule)
    if parsed.control is None:
        return Mechanism(sources, rule, name=value)
    control = resolve_component(Control, registry.controls[parsed.control], {})
    return Mechanism(sources, rule, copy_component(control, name=parsed.control), value)


def compute_default_betas(mechanism: Mechanism, grid: Sequence[float], site_count: int) -> tuple[float, ...]:
    """Rescale `grid`, the default βs for tuning at one site, for `mechanism` at `site_count` sites."""
    if mechanism.full_at_one:
        grid = [(index + 1) / len(grid) for index in range(len(grid))]
    # Gains at several sites compound, which a fit already accounts for.
    divisor = 1 if mechanism.is_fitted else min(site_count, 10)
    return tuple(float(f"{beta * mechanism.rule.beta_factor / divisor:.4g}") for beta in grid)


def check_mechanism(
    mechanism: Mechanism, backbone: Backbone, sites: Sequence[Site], paradigm: Paradigm, trials: Trials
) -> None:
    """Raise an InputError, without running the network, if `mechanism` does not suit `sites` or `trials`."""
    trials = apply_cue_control(mechanism.control, trials, 0)
    for source in mechanism.sources:
        with wrap_component_errors(source):
            source.check(backbone, sites, paradigm, trials)
