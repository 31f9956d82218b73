"""The base class of displays, tasks, sources, rules, controls and signatures, and their lookup by name."""

import copy
import re
from abc import ABC
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn._core.plugins import import_reference, is_reference, wrap_user_errors


class Component(ABC):
    """A component of an experiment. Results store its `name`, by default its class name in snake case."""

    name: str

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


def copy_component[C: Component](component: C, **attributes: Any) -> C:
    """Return a shallow copy with `attributes` set. Unlike `dataclasses.replace`, it skips `__init__`."""
    duplicate = copy.copy(component)
    vars(duplicate).update(attributes)
    return duplicate


def is_built_in(component: Component) -> bool:
    """Return whether bioattn defines the component's class, so that the source hash covers its code."""
    return type(component).__module__.startswith("bioattn.")


def wrap_component_errors(component: Component) -> AbstractContextManager[None]:
    """Convert any error that a user-defined component raises in the block to an InputError that names it."""
    return nullcontext() if is_built_in(component) else wrap_user_errors(f"{type(component).__name__} fails")


def resolve_component[C: Component](base_class: type[C], value: Any, registry: Mapping[str, Any]) -> C:
    """Return a `base_class` instance from a key of `registry`, `module:name`, a subclass or an instance."""
    class_name, kind = base_class.__name__, base_class.__name__.lower()
    if isinstance(value, str) and value not in registry and not is_reference(value):
        raise make_unknown_choice_error(kind, value, [*registry, "module:name"])
    with wrap_user_errors(f"cannot make the {kind} {getattr(value, '__name__', value)}"):
        component = import_reference(registry.get(value, value)) if isinstance(value, str) else value
        if isinstance(component, type) and issubclass(component, base_class):
            component = component()
    if not isinstance(component, base_class):
        raise InputError(f"{kind} must be a name or a subclass of bioattn.{class_name}; got {value!r}")
    if not re.fullmatch(r"[\w-]+", str(name := component.name)):
        raise InputError(f"the name of a {kind} must have only letters, digits, _ and -; got {name!r}")
    return component
