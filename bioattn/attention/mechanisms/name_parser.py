"""Parse mechanism names, `source[-axes][-rule][:control]`, without importing torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from bioattn._core.errors import InputError, format_option, make_unknown_choice_error
from bioattn._core.plugins import is_reference
from bioattn._core.registry import CONTROLS, RULES, SOURCES
from bioattn._core.validation import as_list
from bioattn.nn.registry import MODULES

AXES = ("freq", "time")
DEFAULT_RULE = "multiplicative"

UserComponents = Any
"""A mapping from names to objects or to `module:name`; or one or more strings `name=module:name`."""


class ParsedName(NamedTuple):
    """The components that a mechanism's name refers to."""

    sources: list[tuple[str, str | None]]
    """The name and axes of each summed source, such as `("tuning", "freq")`."""
    rule: str
    control: str | None


@dataclass(frozen=True)
class ComponentRegistry:
    """The built-in and user-defined components of mechanisms, by name."""

    sources: dict[str, Any]
    modules: dict[str, Any]
    rules: dict[str, Any]
    controls: dict[str, Any]

    @classmethod
    def build(
        cls,
        sources: UserComponents = None,
        modules: UserComponents = None,
        rules: UserComponents = None,
        controls: UserComponents = None,
    ) -> Self:
        """Return a registry of the built-in components plus the user's, whose names must all be new."""
        registry = cls(dict(SOURCES), dict(MODULES), dict(RULES), dict(CONTROLS))
        arguments = {"sources": sources, "modules": modules, "rules": rules, "controls": controls}
        for kind, argument in arguments.items():
            pairs = (str(text).partition("=")[::2] for text in as_list(argument))
            for name, component in argument.items() if isinstance(argument, Mapping) else pairs:
                registry._register(kind, name, component)
        return registry

    def _register(self, kind: str, name: str, component: Any) -> None:
        """Validate a user's component, and add it as `name` to the field `kind`, such as `rules`."""
        option = format_option(kind)
        if isinstance(component, str) and not is_reference(component):
            raise InputError(f"{option} takes name=module:function or, in Python, {{name: function}}")
        if not re.fullmatch(r"\w+", str(name)):
            raise InputError(f"{option} needs a new name of letters, digits and _; got {name!r}")
        if name in (*self.sources, *self.modules, *self.rules, *self.controls, *AXES):
            raise InputError(f"{option} needs a new name; {name} is already a mechanism or part of one")
        getattr(self, kind)[name] = component

    def parse_name(self, name: str) -> ParsedName:
        """Split a mechanism's name into its components, or raise an InputError if any is unknown."""
        stem, colon, control = name.partition(":")
        if colon and control not in self.controls:
            raise make_unknown_choice_error(f"control for {stem}:", control, self.controls)
        rule = next((rule for rule in self.rules if stem.endswith(f"-{rule}")), DEFAULT_RULE)
        sources = []
        for term in stem.removesuffix(f"-{rule}").split("+"):
            source, hyphen, axes = term.partition("-")
            if source not in (*self.sources, *self.modules):
                raise make_unknown_choice_error("attention", source, [*self.sources, *self.modules])
            if source in self.modules and source != stem:
                raise InputError(f"the module {source} takes no axes or rule, and cannot be summed")
            if hyphen and axes not in AXES:
                raise make_unknown_choice_error(f"ending for {source}:", axes, (*AXES, *self.rules))
            sources.append((source, axes or None))
        return ParsedName(sources, rule, control or None)

    def find_unused_names(self, attention: list[Any]) -> list[str]:
        """Return a mechanism name for each user-defined component that no name in `attention` mentions."""
        used = {*SOURCES, *MODULES, *RULES, *CONTROLS}
        for parsed in (self.parse_name(name) for name in attention if isinstance(name, str)):
            used |= {parsed.rule, parsed.control or "", *(source for source, _ in parsed.sources)}
        return [
            *(name for name in (*self.sources, *self.modules) if name not in used),
            *(f"tuning-{name}" for name in self.rules if name not in used),
            *(f"tuning:{name}" for name in self.controls if name not in used),
        ]
