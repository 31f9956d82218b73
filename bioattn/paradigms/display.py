"""The base class of displays, which compose items into a stimulus, and the validation of their factors."""

import numbers
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from bioattn._core.components import Component
from bioattn._core.errors import InputError, format_option, make_unknown_choice_error
from bioattn._core.validation import read_list, remove_rounding_error

if TYPE_CHECKING:
    from bioattn.corpora import Corpus

Box = tuple[float, float, float, float]
"""Top, bottom, left and right, as fractions of the stimulus. In a sound, left and right are times."""
Place = Any  # The name of one of a display's places or, if it has none, a number from 0 to 1.


class NoPlacesError(InputError):
    """The box of an item was requested from a display that has no places."""


@dataclass(frozen=True)
class Canvas:
    """The shape, sample rate, random generator and masker with which a display composes one stimulus.

    Args:
        shape: (rows, columns, 3) for a picture, and (samples,) for a sound.
        rate: The sample rate of a sound, in Hz. It is 0 for a picture.
        seed: The seed of `rng`. A trial has the same seed in every condition and every rendering.
        background: The masker that the display's `background` names, if any, at an RMS of 0.05.
    """

    shape: tuple[int, ...]
    rate: int
    seed: tuple[int, ...]
    background: Any = None

    @cached_property
    def rng(self) -> np.random.Generator:
        """The generator for anything random in the stimulus, such as noise."""
        return np.random.default_rng(self.seed)


def factor(
    default: Any, label: str, *, limits: tuple[float, float] | None = None, choices: Sequence[str] = ()
) -> Any:
    """Declare a field of a `Display`, with an axis label and constraints on its values.

    Args:
        default: Its value in the standard condition.
        label: Its axis label in figures.
        limits: The minimum and the maximum. If both are ints, values must be integers. By default, none.
        choices: The strings that are allowed. By default, any value.

    Returns:
        A dataclass field.
    """
    return field(default=default, metadata={"label": label, "limits": limits, "choices": choices})


@dataclass(frozen=True)
class Display(Component):
    """Composes a trial's items into a stimulus. Subclass it as a frozen dataclass, and implement `compose`.

    Each field is a factor. One value is a setting, which holds throughout. A list makes a condition of each
    value, with a coordinate in the result and a column in the summary. Mechanisms are fitted in the standard
    condition, where such a factor has its default.

    Attributes:
        modality: `vision` or `audio`. By default, either.
        size: How many items a trial has; 2 by default. It may be a field or a property.
        places: A box for each named place, as (top, bottom, left, right) in fractions of the stimulus. The
            target visits them evenly, and spatial attention can be cued to them. By default there are none.
        shrink: The factor by which pictures are downscaled before `compose`; 1 by default.
        background: `noise` for speech-shaped noise, or a directory of sounds. `compose` receives it as
            `canvas.background`. Recordings are split into fit and test as items are. By default, none.

    Examples:
        >>> @dataclass(frozen=True)
        ... class Faded(Display):
        ...     share: float = 0.5
        ...
        ...     def compose(self, items, places, canvas):
        ...         return self.share * items[0] + (1 - self.share) * items[1]
        >>> Faded(share=[0.2, 0.5])
        Faded(share=[0.2, 0.5])
    """

    modality: ClassVar[str | None] = None
    size: ClassVar[Any] = 2
    places: ClassVar[Any] = {}
    shrink: ClassVar[Any] = 1
    background: ClassVar[Any] = None

    def __post_init__(self) -> None:
        """Validate each single-valued factor, and reject a default overridden without an annotation."""
        for spec in fields(self):
            name, value = spec.name, getattr(self, spec.name)
            if spec.default is not MISSING and getattr(type(self), name) is not spec.default:
                raise InputError(
                    f"to override the default of {type(self).__name__}.{name}, annotate it, as in "
                    f"`{name}: float = 1`, and decorate the class with @dataclass(frozen=True)"
                )
            if spec.metadata and value is not None and not _is_value_list(value, spec):
                vars(self)[name] = _validate_factor_value(value, spec)

    @abstractmethod
    def compose(self, items: list[np.ndarray], places: list[Place], canvas: Canvas) -> np.ndarray:
        """Compose one stimulus from the items of a trial.

        Args:
            items: float32 copies, with the target or its replacement first. Pictures are (rows, columns, 3)
                from 0 to 255. Sounds are (samples,), trimmed of silence, at an RMS of 0.05.
            places: Each item's place: a name from `places` or, without any, a random number from 0 to 1.
            canvas: The stimulus's `shape`, its `rate`, and the `rng` for anything random.

        Returns:
            An array of `canvas.shape`.
        """

    def box(self, place: Place) -> Box:
        """Return an item's bounding box, for spatial attention. Override this if there are no named `places`.

        Args:
            place: As passed to `compose`.

        Returns:
            Top, bottom, left and right, as fractions of the stimulus.
        """
        if not self.places:
            raise NoPlacesError(
                f"the display {self.name} has no places to attend; use {format_option('display', 'array')}"
            )
        return self.places[place]

    def settle(self, corpus: "Corpus", conditions: Sequence[Self]) -> Self:
        """Resolve any fields that depend on the corpus or on the other conditions.

        `Display` returns itself; `Array`, for example, returns a copy with `set_size` and `grid` filled in.

        Args:
            corpus: The corpus of the items.
            conditions: This display in every condition of the run.

        Returns:
            The display to use.
        """
        return self

    def condition(self, name: str) -> Any:
        """Return the value that results record for one factor of this condition.

        Args:
            name: The factor's name.

        Returns:
            By default, the field's value.
        """
        return getattr(self, name)

    def company(self, corpus: "Corpus", cue: str, present: bool) -> tuple[list[str], list[str]]:
        """List the categories that may accompany a cued category. By default, all the others.

        Args:
            corpus: The corpus of the items.
            cue: The cued category.
            present: Whether the trials contain the target.

        Returns:
            The categories of the distractors, and of the item that replaces an absent target. If the second
            list is empty, that item is sampled as a distractor.
        """
        return [category for category in corpus.categories if category != cue], []


def list_factor_values(display: Display, overrides: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return {field name: validated distinct values} for each list in `overrides`, or else in `display`."""
    values_by_factor = {}
    for spec in fields(display):
        if _is_value_list(values := overrides.get(spec.name, getattr(display, spec.name)), spec):
            values = read_list(f"the factor {spec.name}", values)
            values_by_factor[spec.name] = list(dict.fromkeys(_validate_factor_value(v, spec) for v in values))
    return values_by_factor


def position_to_place(display: Display, position: float) -> Place:
    """Convert a `position` in [0, 1) to a place. Named places divide that range equally, in order."""
    names = list(display.places)
    return names[int(position * len(names) + 1e-6)] if names else position


def place_to_position(display: Display, place: Place) -> float:
    """Validate `place`, and convert it to a position. This is the inverse of `position_to_place`."""
    if names := list(display.places):
        if place not in names:
            raise make_unknown_choice_error(f"place in the display {display.name}:", place, names)
        return names.index(place) / len(names)
    if not isinstance(place, float | int) or not 0 <= place <= 1:
        raise InputError(f"{display.name} has no named places, so place must be from 0 to 1; got {place!r}")
    return place


def sample_positions(display: Display, rng: np.random.Generator, count: int, cycle_index: int) -> np.ndarray:
    """Sample `count` item positions in [0, 1). With n named places, the first is at `cycle_index % n`."""
    place_count = len(display.places)
    if not place_count:
        return rng.random(count)
    if count > place_count:
        raise InputError(f"the display {display.name} has {place_count} places, too few for {count} items")
    place_indices = (cycle_index + np.r_[0, 1 + rng.permutation(place_count - 1)][:count]) % place_count
    # The canvas seed derives from the position, so a small offset distinguishes trials at the same place.
    return (place_indices + cycle_index % 2**16 / 2**18) / place_count


def _is_value_list(value: Any, spec: Field[Any]) -> bool:
    """Return whether `value` lists conditions of field `spec`. A tuple is one value if its default is one."""
    if isinstance(spec.default, tuple) and isinstance(value, tuple):
        return False
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _validate_factor_value(value: Any, spec: Field[Any]) -> Any:
    """Check `value` against the choices and limits of field `spec`; return it as a number, str or bool."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        value = _parse_factor_text(value, spec)
    if (choices := spec.metadata.get("choices")) and value not in choices:
        raise make_unknown_choice_error(spec.name, value, choices)
    if limits := spec.metadata.get("limits"):
        value = _validate_range(spec.name, value, *limits)
    if not isinstance(value, str | int | float) or value != value:
        raise InputError(f"each condition of {spec.name} must be a number, a string or a bool; got {value!r}")
    return remove_rounding_error(value) if isinstance(value, float) else value


def _parse_factor_text(text: str, spec: Field[Any]) -> Any:
    """Parse command-line `text` as a bool or a number, unless the dataclass field `spec` is of type str."""
    if isinstance(spec.default, str) or spec.type in (str, "str"):
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    if isinstance(spec.default, int | float) or spec.type in (bool, int, float):
        raise InputError(f"{spec.name} takes numbers, or true and false, not {text!r}")
    return text


def _validate_range(name: str, value: Any, minimum: Any, maximum: Any) -> float:
    """Check that the `value` of factor `name` is in range. Return an int if both limits are, else a float."""
    is_integer = isinstance(minimum, int) and isinstance(maximum, int)
    if not isinstance(value, numbers.Real) or not minimum <= value <= maximum or (is_integer and value % 1):
        kind = "whole" if is_integer else "finite"
        raise InputError(f"{name} must be a {kind} number from {minimum:g} to {maximum:g}; got {value}")
    return int(float(value)) if is_integer else float(value)
