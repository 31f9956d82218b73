"""Read and write config files, which hold options as TOML."""

import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from bioattn._core.errors import InputError, format_option, make_unknown_option_error
from bioattn._core.validation import as_list
from bioattn.experiments.config.fields import OptionSpec, get_option_specs

OBJECT_MARKER = "<Python object"
"""The start of the placeholder that is recorded for an option that was a Python object."""
EXECUTION_OPTIONS = ("device", "slurm", "slurm_options")
"""The options that choose where a run executes. Its config file omits them."""
BACKSLASH_REMEDY = "write a Windows path in 'single quotes', or with / for each backslash"


def merge_config_file(options_class: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the non-None `arguments` of `options_class`, merged over the TOML file in their `config` key."""
    arguments = {name: value for name, value in arguments.items() if value is not None}
    if "config" not in arguments:
        return arguments
    specs, file_values = get_option_specs(options_class), dict[str, Any]()
    path = Path(specs.pop("config").validate(arguments["config"])).expanduser()
    for key, value in read_toml(path).items():
        name = key.removeprefix("--").replace("-", "_")
        try:
            if name not in (*specs, *options_class.ignored_config_keys):
                raise make_unknown_option_error(key, specs)
            if name in file_values:
                raise InputError("this option is set twice")
            if name in specs and name not in arguments:
                file_values[name] = _convert_entry(specs[name], value, path.parent)
        except InputError as error:
            raise InputError(f"{path}, at {key}: {error}") from None
    return file_values | arguments


def _convert_entry(spec: OptionSpec, value: Any, base: Path) -> Any:
    """Return a config file's `value` for the option `spec`, validated, with paths resolved against `base`."""
    if match := re.search(f"{OBJECT_MARKER}[^>]*>?", str(value)):
        raise InputError(f"a file cannot hold {match[0]}; give it again as {format_option(spec.name)}")
    if any(re.search(r"[\b\t\n\f\r]", str(element)) for element in as_list(value)):
        raise InputError(f"{value!r} contains a control character; {BACKSLASH_REMEDY}")
    if spec.value_type is Any and not all(isinstance(element, str) for element in as_list(value)):
        raise InputError(f"the value must be text in quotes; got {value}")
    return spec.resolve_paths(spec.validate(value), base)


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a user's TOML file. Raise an InputError with a remedy if it is unreadable or malformed."""
    try:
        text = path.read_text("utf-8-sig")
        return tomllib.loads(text)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 'save it as UTF-8')}") from error
    except tomllib.TOMLDecodeError as error:
        remedy = BACKSLASH_REMEDY if "\\" in text else 'write a line as name = "text", or name = [1, 2]'
        raise InputError(f"{path} is not TOML: {error}; {remedy}") from error


def build_config_files(
    command: str, config: str, weights: bytes | None, reserved_names: Collection[str]
) -> dict[str, bytes]:
    """Return, by file name, the contents of the config file and any weights file that repeat `command`.

    `config` is its options as JSON, and `weights` is safetensors. A name in `reserved_names` gets a number.
    """
    import tomlkit

    options = json.loads(config)
    if command == "sweep" and "code" not in options:
        return {}  # such an old result records an object by its bare name, which may be a built-in's
    values = {key: value for key, value in options.items() if as_list(value) and key not in EXECUTION_OPTIONS}
    config_name, files = _find_unused_name("config", ".toml", reserved_names), {}
    if weights:
        values["weights"] = _find_unused_name("weights", ".safetensors", reserved_names)
        files[values["weights"]] = weights
    text = f"# To run this again: bioattn {command} --config {config_name}\n{tomlkit.dumps(values)}"
    return {config_name: text.encode(errors="backslashreplace")} | files


def _find_unused_name(stem: str, suffix: str, reserved_names: Collection[str]) -> str:
    """Return the first of `<stem><suffix>`, `<stem>-2<suffix>` and so on that is not in `reserved_names`."""
    names = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
    return next(name for name in names if name not in reserved_names)


def to_json_value(value: Any) -> Any:
    """Convert `value` to types that JSON and TOML can hold, with a placeholder for any other object."""
    if isinstance(value, Mapping):
        return {name: to_json_value(element) for name, element in value.items()}
    if type(value) in (list, tuple):
        return [to_json_value(element) for element in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return f"{OBJECT_MARKER}: {getattr(value, 'name', getattr(value, '__name__', type(value).__name__))}>"


def resolve_path(path: str | os.PathLike[str], base: Path) -> str:
    """Expand `~` in `path`, and make it absolute against the directory `base`."""
    return str(base.absolute() / os.path.expanduser(path))  # noqa: PTH111 (leaves an unknown ~name as it is)
