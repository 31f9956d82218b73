"""Exceptions for invalid input, and helpers that format their messages."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

is_command_line = ContextVar("is_command_line", default=False)
"""Whether messages name options as command-line flags instead of Python keywords."""


class InputError(ValueError):
    """Invalid options, data or model. The command line prints the message without a traceback."""


class ActivityOverflowError(InputError):
    """Attention is so strong that the network's activity is no longer finite."""


def format_flag(name: str) -> str:
    """Return the command-line flag of an option: `--fit-items` for `fit_items`."""
    return "--" + name.replace("_", "-")


def format_option(name: str, value: object = None) -> str:
    """Format option `name` and any `value` as the caller types them: `--task readout`, `task="readout"`."""
    if is_command_line.get():
        return format_flag(name) if value is None or value is True else f"{format_flag(name)} {value}"
    if value is None:
        return f"{name}="
    return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"


def format_names(names: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` names with commas, and append the number of omitted names."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def make_unknown_choice_error(
    parameter: str, value: object, choices: Iterable[object], max_count: int = 60
) -> InputError:
    """Return an error that names an invalid `value` of `parameter` and up to `max_count` valid choices."""
    return InputError(f"unknown {parameter} {str(value)!r}; choose from {format_names(choices, max_count)}")


def make_unknown_option_error(name: str, option_names: Iterable[str]) -> InputError:
    """Return an error that suggests the option closest to `name`, or lists all options if none is close."""
    option_names = list(option_names)
    if matches := difflib.get_close_matches(name.strip("-").replace("-", "_"), option_names, 1):
        return InputError(f"unknown option {name!r}; did you mean {format_option(matches[0])}?")
    return make_unknown_choice_error("option", name, map(format_option, option_names))


def summarize_error(error: BaseException) -> str:
    """Return the first line of an exception's message, truncated, or its type name if it has no message."""
    return str(error).strip().partition("\n")[0][:160] or type(error).__name__


def is_disk_full_error(error: BaseException) -> bool:
    """Return whether a write failed on a full disk, an exceeded quota or a file size limit."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def attach_path_to_errors(path: Path) -> Iterator[None]:
    """Re-raise any OSError of the block with `path` as its file name, instead of none or a temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
