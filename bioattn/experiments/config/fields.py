'''Declare each option once: as a field of a subclass of `Options`, with its help in the docstring below it.

    trials: int | None = option(None, "N", minimum=4)
    """Test trials per cued category. By default, the preset's."""

The type is `bool`, `int`, `float`, `str` or `Any`, or a `MultiValue` of one of those. `Any` passes Python
objects through unchanged. The flag, the validation, the Python signature and docstring, the key in a config
file and the row in the built manual are all derived from this declaration.
'''

import ast
import functools
import inspect
import math
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise
from numbers import Number
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, dataclass_transform, get_args, get_origin

from bioattn._core.errors import InputError, format_option, make_unknown_choice_error
from bioattn._core.validation import MAX_LIST_LENGTH, as_list, read_list, remove_rounding_error

MAX_NUMBER = 2**32 - 1
MAX_COUNT = 1_000
"""The maximum number of seeds, mechanisms, tasks, layers or devices in one run."""


class MultiValue[T](Protocol):
    """The type of an option that accepts one value or a list, and stores a tuple."""

    def __get__(self, options: object, owner: type) -> tuple[T, ...]: ...
    def __set__(self, options: object, value: T | int | Iterable[T | int] | None) -> None: ...


def option(default: Any, metavar: str | None = None, **metadata: Any) -> Any:
    """Declare an option's dataclass field. `metadata` sets `OptionSpec` fields such as `choices`."""
    return field(default=default, metadata={"metavar": metavar, **metadata})


@dataclass(frozen=True)
class OptionSpec:
    """The type, constraints and help of one option."""

    name: str
    value_type: Any
    is_list: bool
    default: Any
    description: str
    metavar: str | None = None
    choices: Collection[str] = ()
    minimum: float = 0
    maximum: float = MAX_NUMBER
    max_count: int = MAX_LIST_LENGTH  # of a list's distinct values
    help_names: Sequence[Collection[str]] = ()
    """The names that fill each {} of `description`."""
    resolver: Callable[[Any, Path], Any] | None = None
    """For a path, the function that makes a value absolute, given its base directory."""
    factor: str = ""
    """The display factor whose values the option lists."""
    keeps_duplicates: bool = False
    is_recorded: bool = True
    """Whether results and their config files record the option."""
    has_flag: bool = True
    """False if only a config file or Python can set the option."""

    @property
    def help(self) -> str:
        """The option's help text: its description, followed by its choices, limits and default."""
        sentences = [self.description.format(*map(", ".join, self.help_names))]
        if self.choices:
            sentences.append(f"Choices: {', '.join(self.choices)}.")
        if self.value_type in (int, float):
            sentences.append(f"{'Each' if self.is_list else 'It'} is {self._describe_range()}.")
        if self.max_count < MAX_LIST_LENGTH and self.value_type is not Any:
            sentences.append(f"At most {self.max_count:,} values.")
        if self.value_type is bool:
            sentences.append("Default: off.")
        elif as_list(self.default):
            sentences.append(f"Default: {' '.join(map(str, as_list(self.default)))}.")
        return " ".join(sentences)

    def validate(self, value: Any) -> Any:
        """Validate `value` and convert it to the option's type. None selects the default."""
        if value is None:
            return self.default
        if self.is_list:
            return self._convert_element(value) if isinstance(value, Mapping) else self._convert_list(value)
        label, is_array = format_option(self.name), self.value_type is not Any and hasattr(value, "ndim")
        values = read_list(label, value) if is_array or type(value) in (list, tuple, range) else [value]
        if len(values) != 1 or isinstance(value, dict):
            raise InputError(f"{label} takes one value; got {reprlib.repr(value)}")
        return self._convert_element(values[0])

    def resolve_paths(self, value: Any, base: Path) -> Any:
        """Return a validated `value` with every relative path made absolute against the directory `base`."""
        if self.resolver is None or value is None:
            return value
        return [self.resolver(path, base) for path in value] if self.is_list else self.resolver(value, base)

    def _convert_list(self, value: Any) -> tuple[Any, ...]:
        """Convert one value or an iterable to a tuple of validated elements, normally without duplicates."""
        label = format_option(self.name)
        values = [self._convert_element(element) for element in read_list(label, value)]
        if self.default and not values:
            raise InputError(f"{label} needs at least one value")
        if not self.keeps_duplicates and self.value_type is not Any:
            values = list(dict.fromkeys(values))
        if len(values) > self.max_count:
            raise InputError(f"{label} has {len(values):,} values, past the limit of {self.max_count:,}")
        if self.value_type is Any:  # objects may be unhashable, so this takes quadratic time
            values = [element for index, element in enumerate(values) if element not in values[:index]]
        return tuple(values)

    def _convert_element(self, value: Any) -> Any:
        """Convert one value to `value_type`, and check it against the choices or the limits."""
        if self.value_type in (int, float):
            return self._convert_number(value)
        if self.value_type is bool and value not in (True, False):
            raise InputError(f"{self.name} takes true or false; got {value!r}")
        is_name = isinstance(value, str | PathLike | Number) and not isinstance(value, bool)
        if self.value_type is str and not is_name:
            raise InputError(f"{format_option(self.name)} takes a name; got {reprlib.repr(value)}")
        value = value if self.value_type is Any else self.value_type(value)
        if self.choices and isinstance(value, str) and value not in self.choices:
            raise make_unknown_choice_error(self.name, value, self.choices)
        return value

    def _convert_number(self, value: Any) -> float:
        """Convert `value` to `value_type`, or raise an InputError if that is lossy or out of range."""
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except TypeError, ValueError, OverflowError:
            number = math.nan
        if not self.minimum <= number <= self.maximum or self.value_type(number) != number:
            is_too_large = number > self.maximum
            suffix = ", which is past the limit" if is_too_large and self.value_type is int else ""
            constraint = self._describe_range(is_too_large)
            raise InputError(f"{format_option(self.name)} must be {constraint}; got {value}{suffix}")
        is_coordinate = self.is_list and self.value_type is float  # users select these by exact value
        return remove_rounding_error(number) if is_coordinate else self.value_type(number)

    def _describe_range(self, with_maximum: bool = False) -> str:
        """Describe the valid numbers. `with_maximum` includes the maximum even if it is `MAX_NUMBER`."""
        upper = f" to {self.maximum:,.12g}" if with_maximum or self.maximum < MAX_NUMBER else ""
        return f"a {'whole' if self.value_type is int else 'finite'} number from {self.minimum:,.12g}{upper}"


@dataclass_transform(kw_only_default=True)
class Options:
    """The base of option classes. Each subclass is a dataclass that validates its fields on construction."""

    def __init_subclass__(cls, kw_only: bool = True) -> None:
        dataclass(cls, kw_only=kw_only)

    def __post_init__(self) -> None:
        """Validate and convert every field, then call `finalize`."""
        for name, spec in get_option_specs(type(self)).items():
            setattr(self, name, spec.validate(getattr(self, name)))
        self.finalize()

    def finalize(self) -> None:
        """Fill in the defaults that depend on other options, and reject invalid combinations."""


def get_option_specs(options_class: Any) -> dict[str, OptionSpec]:
    """Return the specification of each option of an `Options` subclass, by name, unrecorded ones last."""
    specs = []
    for item in fields(options_class):
        owner = next(base for base in options_class.__mro__ if item.name in inspect.get_annotations(base))
        description = _read_field_docstrings(inspect.getfile(owner))[f"{owner.__name__}.{item.name}"]
        value_type, is_list = (get_args(item.type) or [item.type])[0], get_origin(item.type) is MultiValue
        metadata: dict[str, Any] = {"max_count": MAX_COUNT} if is_list and value_type is Any else {}
        metadata |= item.metadata
        specs.append(OptionSpec(item.name, value_type, is_list, item.default, description, **metadata))
    return {spec.name: spec for spec in sorted(specs, key=lambda spec: not spec.is_recorded)}


@functools.cache
def _read_field_docstrings(path: str) -> dict[str, str]:
    """Return the field docstrings in the source file `path`, by `Class.field`. Python discards them."""
    classes = (node for node in ast.parse(Path(path).read_bytes()).body if isinstance(node, ast.ClassDef))
    return {
        f"{node.name}.{ast.unparse(statement.target)}": " ".join(ast.literal_eval(docstring.value).split())
        for node in classes
        for statement, docstring in pairwise(node.body)
        if isinstance(statement, ast.AnnAssign) and isinstance(docstring, ast.Expr)
    }
