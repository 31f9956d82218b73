"""Choose a display, and expand the lists in its fields into conditions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from itertools import product
from typing import TYPE_CHECKING, Any

from bioattn._core.components import resolve_component, wrap_component_errors
from bioattn._core.errors import InputError
from bioattn._core.registry import DISPLAYS
from bioattn.paradigms.display import Display, list_factor_values

if TYPE_CHECKING:
    from bioattn.corpora import Corpus

MAX_CONDITIONS = 48


@dataclass(frozen=True)
class RestoredDisplay:
    """A display's name or class, with the fields that a config file saved. It imports nothing until built."""

    display: str | type
    saved_fields: Mapping[str, Mapping[str, Any]]  # by display name, since the caller may request another

    def build(self) -> Display:
        """Construct the display with its saved fields."""
        display = resolve_component(Display, self.display, DISPLAYS)
        saved_values = self.saved_fields.get(display.name, {})
        values = {f.name: saved_values[f.name] for f in fields(display) if f.init and f.name in saved_values}
        with wrap_component_errors(display):
            return _replace_fields(display, values)


def choose_display(
    requested: Any, defaults: Sequence[Any], modality: str, factors: Mapping[str, Any]
) -> Display:
    """Return the `requested` display, checked to support `modality` and to have fields for all `factors`.

    `factors` maps field names to values. With no request, use the first suitable of `defaults` or built-ins.
    """
    requested = requested.build() if isinstance(requested, RestoredDisplay) else requested
    references = [requested] if requested else [*defaults, *DISPLAYS]
    candidates = [resolve_component(Display, reference, DISPLAYS) for reference in references]
    candidates.sort(key=lambda candidate: candidate.modality not in (None, modality))
    display = min(candidates, key=lambda candidate: not set(factors) <= set(_list_field_names(candidate)))
    if unknown_factors := [name for name in factors if name not in _list_field_names(display)]:
        raise InputError(
            f"the display {display.name} has no factor {unknown_factors[0]}; factors are the fields of a "
            f"@dataclass(frozen=True), and it has {', '.join(_list_field_names(display)) or 'none'}"
        )
    if display.modality not in (None, modality):
        prefix = f"the factor {' and '.join(factors)} of " if factors and not requested else ""
        raise InputError(f"{prefix}the display {display.name} is for {display.modality}, not {modality}")
    count = math.prod(map(len, list_factor_values(display, factors).values()))
    if not 1 <= count <= MAX_CONDITIONS:
        raise InputError(f"{count:,} conditions are past the limit of 1 to {MAX_CONDITIONS}; split the run")
    return display


@dataclass(frozen=True, eq=False)
class Conditions:
    """A display in each combination of its factors' values."""

    factor_labels: dict[str, str]  # the axis label of each varied factor
    displays: list[Display]  # one per condition
    standard: Display  # the condition in which mechanisms are fitted

    @classmethod
    def from_display(cls, display: Display, corpus: "Corpus", factors: Mapping[str, Any]) -> Conditions:
        """Return a condition per combination of the list values in `display` and `factors`, {field: values}.

        `factors` takes precedence. The standard condition has each factor's default, or else its first value.
        """
        levels = list_factor_values(display, factors)
        varied_fields = [field for field in fields(display) if field.name in levels]
        defaults = [levels[f.name][0] if f.default is MISSING else f.default for f in varied_fields]
        with wrap_component_errors(display):
            standard, *displays = (
                _replace_fields(display, dict(zip(levels, values, strict=True)))
                for values in (defaults, *product(*levels.values()))
            )
            standard, *displays = (condition.settle(corpus, displays) for condition in (standard, *displays))
        # `settle` may make two conditions equal.
        displays = list({tuple(getattr(d, name) for name in levels): d for d in displays}.values())
        if len({tuple(map(d.condition, levels)) for d in displays}) < len(displays):
            raise InputError(f"two conditions of {' and '.join(levels)} have the same name; rename one")
        return cls({f.name: f.metadata.get("label", f.name) for f in varied_fields}, displays, standard)

    def build_display(self, values: Mapping[str, Any]) -> Display:
        """Return the standard condition's display with `values`, {factor name: single value}, overridden."""
        display = choose_display(self.standard, [], self.standard.modality or "", values)
        if levels := list_factor_values(display, values):
            raise InputError(f"a condition has one value of each factor; got {levels}. A list is for a sweep")
        return _replace_fields(display, values)

    @property
    def settings(self) -> dict[str, Any]:
        """The values of the display's fields that are not varied."""
        names = (name for name in _list_field_names(self.standard) if name not in self.factor_labels)
        return {name: getattr(self.standard, name) for name in names}


def _list_field_names(display: Display) -> list[str]:
    return [field.name for field in fields(display)]


def _replace_fields(display: Display, values: Mapping[str, Any]) -> Display:
    """Return `display` with field `values` replaced. With none, skip `__init__`, which users may override."""
    return replace(display, **values) if values else display
