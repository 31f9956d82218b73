"""Normalize and validate argument values from the command line or from Python."""

import math
import numbers
import struct
from collections.abc import Iterable
from itertools import islice
from typing import Any

from bioattn._core.errors import InputError

MAX_LIST_LENGTH = 100_000  # duplicates included


def as_list(value: Any) -> list[Any]:
    """Convert an iterable to a list, a scalar or string to a list of one, and None to an empty list."""
    if value is None:
        return []
    if getattr(value, "ndim", None) == 0:  # a 0-d array cannot be iterated
        return [value.item()]
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def read_list(name: str, value: Any) -> list[Any]:
    """Return `as_list(value)` with Python scalars; past `MAX_LIST_LENGTH`, raise an error naming `name`."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    if is_list and hasattr(value, "__array__"):  # iterating over a tensor would unbind all of it
        value = value[: MAX_LIST_LENGTH + 1]
    values = list(islice(value, MAX_LIST_LENGTH + 1)) if is_list else as_list(value)
    if len(values) > MAX_LIST_LENGTH:
        raise InputError(f"{name} has more than {MAX_LIST_LENGTH:,} values, which is past the limit")
    return [item.item() if getattr(item, "ndim", None) == 0 else item for item in values]


def remove_rounding_error(number: float) -> float:
    """Return the decimal of six digits that `number` equals but for rounding error, or else `number`."""
    # So `3 * 0.1` and `float32(0.3)` can both be selected as 0.3, and 0.3000001 stays distinct from it.
    decimal = float(f"{number:.6g}")
    is_float32 = abs(decimal) < 1e38 and struct.unpack("f", struct.pack("f", decimal)) == (number,)
    return (decimal if is_float32 or math.isclose(decimal, number, rel_tol=1e-12) else number) + 0.0


def validate_integer(name: str, value: Any, minimum: int) -> int:
    """Return `value` as an int, or raise an InputError naming `name` unless it is in [minimum, 2**32)."""
    is_integer = isinstance(value, numbers.Integral)
    if not is_integer or not minimum <= int(value) < 2**32:
        upper_bound = f" to {2**32 - 1:,}" if is_integer and int(value) >= 2**32 else ""
        raise InputError(f"{name} must be a whole number from {minimum}{upper_bound}, not {value!r}")
    return int(value)


def as_unique_tuple(value: Any) -> tuple[Any, ...]:
    """Return the elements of `as_list(value)` in order, without duplicates."""
    return tuple(dict.fromkeys(as_list(value)))
