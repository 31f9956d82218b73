"""Format and compare the state of options that are Python objects, which a config file cannot hold.

A config file records each object's attributes as text. A rerun restores those of a display, and is rejected
if any other object has lost its state, as happens when it is given by the name of its class.
"""

import ast
import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any

import numpy as np

from bioattn._core.cache_keys import hash_values
from bioattn._core.errors import InputError

MAX_DEPTH = 8
MAX_TEXT_LENGTH = 2000

State = dict[str, str]
"""By attribute: a Python literal or, in angle brackets, a type and a hash."""


def format_state(instance: object) -> State:
    """Return the attributes of `instance`, or the arguments of a `functools.partial`, as text by name."""
    return {name: format_value(value) for name, value in _get_attributes(instance).items()}


def parse_literals(state: State) -> dict[str, Any]:
    """Return, by name, the parsed values of the attributes in `state` that are Python literals."""
    values = {}
    for name, text in state.items():
        with suppress(SyntaxError, ValueError):
            values[name] = ast.literal_eval(text)
    return values


def check_state(label: str, saved: State, current: State, instance: object = None) -> None:
    """Raise an InputError if the `current` state of `instance` differs from the config file's `saved` one.

    `label` is the object's key in `object_state`. The object overrides the file, with no error, if a
    differing attribute is a constructor parameter that the caller set to a value other than its default.
    """
    changed = [name for name in saved if current.get(name) != saved[name]]
    defaults = _format_defaults(instance) if changed else {}
    # An attribute that was recorded empty and is not a constructor parameter is filled by the run.
    changed = [name for name in changed if name.lstrip("_") in defaults or saved[name] not in EMPTY_VALUES]
    if not changed or any(
        name in current and current[name] != defaults.get(name.lstrip("_"), current[name]) for name in changed
    ):
        return
    name = changed[0]
    raise InputError(
        f"the config file records {name} = {saved[name]} for the {label}, but it is now "
        f"{current.get(name, 'missing')}; pass the original object from Python or, to run a different "
        f'experiment, delete [object_state."{label}"] from a copy of the file'
    )


def format_value(value: Any, depth: int = 0) -> str:
    """Format `value`, nested `depth` levels deep, as a Python literal or else as its type and a hash."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and math.isinf(value):
        return "1e999" if value > 0 else "-1e999"  # `inf` is not a literal
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return repr(value)
    if type(value) in (list, tuple) and depth < MAX_DEPTH:
        items = ", ".join(format_value(item, depth + 1) for item in value)
        text = f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        return text if len(text) <= MAX_TEXT_LENGTH else f"<{type(value).__name__} {hash_values(text)[:12]}>"
    content = _format_content(value, depth + 1) if depth < MAX_DEPTH else None
    return f"<{type(value).__name__} {hash_values(content)[:12]}>"


def _format_content(value: Any, depth: int) -> object:
    """Return the input of `hash_values` for a value that has no literal and is nested `depth` deep."""
    if inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value):
        return value.__name__  # code is not state
    if isinstance(value, PurePath | range):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(format_value(item, depth) for item in value)
    if hasattr(value, "__array__"):
        array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
        return array if array.dtype.kind in "biufc" else format_value(array.tolist(), depth)
    if isinstance(value, list | tuple):
        return [format_value(item, depth) for item in value]
    items = value if isinstance(value, Mapping) else _get_attributes(value)
    return [[format_value(key, depth), format_value(item, depth)] for key, item in items.items()]


def _get_attributes(instance: Any) -> dict[str, Any]:
    """Return an object's attributes without its cached properties, or the arguments of a partial."""
    if isinstance(instance, partial):
        return {f"argument {index}": value for index, value in enumerate(instance.args)} | instance.keywords
    if inspect.ismethod(instance):
        instance = instance.__self__
    if inspect.isclass(instance) or inspect.isroutine(instance):
        return {}
    names = [field.name for field in fields(instance)] if is_dataclass(instance) else []
    return {
        name: getattr(instance, name, None)
        for name in [*names, *getattr(instance, "__dict__", ())]
        if not isinstance(getattr(type(instance), name, None), cached_property)
    }


def _format_defaults(instance: Any) -> State:
    """Return, as text by name, the default of each constructor parameter of `instance`; "" if required."""
    if isinstance(instance, partial):
        return dict.fromkeys(_get_attributes(instance), "")
    defaults, required = {}, []
    for name, parameter in list(inspect.signature(type(instance).__init__).parameters.items())[1:]:
        defaults[name] = "" if parameter.default is parameter.empty else format_value(parameter.default)
        if not defaults[name] and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            required.append(name)
    # The constructor may convert a default, or get it from a factory.
    with suppress(Exception):  # the user's constructor may reject the object's own attributes
        fresh = format_state(type(instance)(**{name: getattr(instance, name) for name in required}))
        optional = defaults.keys() - {*required}
        defaults |= {name.lstrip("_"): text for name, text in fresh.items() if name.lstrip("_") in optional}
    return defaults


EMPTY_VALUES = frozenset(map(format_value, (None, [], {}, set())))
