"""Expose the fields of an options class as the parameters of a Python function."""

import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from bioattn._core.errors import InputError, make_unknown_option_error
from bioattn.experiments.config.fields import get_option_specs
from bioattn.experiments.config.toml import merge_config_file


def expand_options_signature[**P, OptionsT, ResultT](
    options_class: Callable[P, OptionsT],
) -> Callable[[Callable[[OptionsT], ResultT]], Callable[P, ResultT]]:
    """Return a decorator that replaces an `options_class` parameter with its fields, listed in `Args:`."""
    specs, signature = get_option_specs(options_class), inspect.signature(options_class)

    def decorator(function: Callable[[OptionsT], ResultT]) -> Callable[P, ResultT]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> ResultT:
            """Merge any config file, validate the options, and call `function` in their context."""
            if unknown_names := [name for name in kwargs if name not in specs]:
                raise make_unknown_option_error(unknown_names[0], specs)
            try:
                arguments = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise InputError(f"{function.__name__}: {error}; give each option once, by name") from None
            options: Any = options_class(**merge_config_file(options_class, arguments))  # type: ignore[call-arg]
            with options.activate_context():
                return function(options)

        entries = (f"{name}: {specs[name].help}" for name in signature.parameters)
        lines = "\n".join(textwrap.fill(entry, 100, subsequent_indent="    ") for entry in entries)
        section = f"Args:\n{textwrap.indent(lines, '    ')}\n\nReturns:"
        wrapper.__doc__ = inspect.cleandoc(function.__doc__ or "").replace("Returns:", section, 1)
        return_type = function.__annotations__["return"]
        vars(wrapper)["__signature__"] = signature.replace(return_annotation=return_type)
        return wrapper

    return decorator
