"""Import user code from a `module:name` reference, as its files are saved now."""

import ast
import importlib
import importlib.util
import os
import re
import sys
import sysconfig
import time
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from bioattn._core.errors import InputError, format_option, make_unknown_choice_error, summarize_error
from bioattn._core.logging import logger

_STDLIB_DIRECTORY = sysconfig.get_path("stdlib")
_IMPORT_TIME_NS = time.time_ns()
_code_directory: ContextVar[str | None] = ContextVar("code_directory", default=None)
_executed: WeakKeyDictionary[ModuleType, tuple[object, int]] = WeakKeyDictionary()
"""For each user module reached by a reference: its source and data files as it ran, and its reload time."""
_imported_names: set[str] = set()
"""The modules that were first imported through a reference."""
_added_paths: dict[Path, set[str]] = {}
"""For the last code directory, the entries that its modules added to `sys.path`."""


@contextmanager
def use_code_directory(directory: str | None) -> Iterator[None]:
    """Within the block, look for user code in `directory` instead of the working directory."""
    with _code_directory.set(directory):
        yield


def _get_code_directory() -> Path:
    return Path(_code_directory.get() or "").expanduser().absolute()


@contextmanager
def wrap_user_errors(message: str) -> Iterator[None]:
    """Put the code directory on `sys.path`, and re-raise the block's errors as InputErrors with `message`."""
    # `python -m` looks in the working directory and an installed command does not; both should.
    sys.path.insert(0, directory := str(_get_code_directory()))
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {summarize_error(error)}"
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if (file := Path(frame.filename)).parent == Path(directory):
                cause += f", at line {frame.lineno} of {file.name}"
                break
        raise InputError(f"{message} ({cause})") from error
    finally:
        sys.path.remove(directory)


def is_reference(name: object) -> bool:
    """Return whether `name` has the form `module:name`."""
    return isinstance(name, str) and re.fullmatch(r".+:\w+", name) is not None


def is_installed(namespace: Mapping[str, Any]) -> bool:
    """Return whether the module with globals `namespace` is in bioattn, the stdlib or site-packages."""
    package, file = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
    if package in ("bioattn", "__main__"):
        return package == "bioattn"
    if not isinstance(file, str):
        return package in sys.stdlib_module_names
    return file.startswith(_STDLIB_DIRECTORY) or bool(re.search(r"[/\\](site|dist)-packages[/\\]", file))


def describe_external_inputs(strings: Collection[str]) -> list[str]:
    """Return `path size mtime` per file and `name=value` per environment variable that `strings` name."""
    # A file is found from its path, or from its name joined to up to two directories that are also named.
    names = [text.lstrip("/") for text in strings]
    paths = {text for text in strings if os.path.exists(text)}  # noqa: PTH110 (accepts any text)
    for _ in range(2):
        for directory in {Path(path).parent if path.endswith(".py") else Path(path) for path in paths}:
            with suppress(OSError):  # not a directory, or not readable
                entries = {entry.name for entry in directory.iterdir()}
                candidates = (f"{directory}/{name}" for name in names if name.partition("/")[0] in entries)
                paths.update(filter(os.path.exists, candidates))
    statuses = {path: Path(path).stat() for path in paths if Path(path).is_file()}
    files = [f"{path} {status.st_size} {status.st_mtime_ns}" for path, status in statuses.items()]
    return sorted(files + [f"{name}={value}" for name, value in os.environ.items() if name in strings])


def import_reference(reference: str) -> Any:
    """Import the object that `module:name` refers to. Call this within `wrap_user_errors`."""
    module_name, _, name = reference.rpartition(":")
    namespace = vars(_import_current(module_name.removesuffix(".py")))
    if name not in namespace:
        functions = (key for key, value in namespace.items() if callable(value) and key[0] != "_")
        raise make_unknown_choice_error(f"function in {module_name}:", name, functions)
    return namespace[name]


def _import_current(module_name: str) -> ModuleType:
    """Import a module from the code directory, with the user modules that it imports up to date."""
    if module_name.partition(".")[0] in ("bioattn", "__main__"):
        return importlib.import_module(module_name)
    importlib.invalidate_caches()
    directory = _get_code_directory()
    for previous_directory in _added_paths.keys() - {directory}:
        for path in _added_paths.pop(previous_directory) & set(sys.path):
            sys.path.remove(path)
    _unload_other_directories(directory)
    _validate_code_directory(directory, module_name.partition(".")[0])
    previous_names, previous_paths = set(sys.modules), set(sys.path)
    _refresh_module(module_name, previous_names, {})
    module = importlib.import_module(module_name)
    _imported_names.update(sys.modules.keys() - previous_names)
    _refresh_module(module_name, previous_names, {})
    new_paths = {path for path in set(sys.path) - previous_paths if Path(path).is_relative_to(directory)}
    _added_paths.setdefault(directory, set()).update(new_paths)
    return module


def _unload_other_directories(directory: Path) -> None:
    """Unload the user modules that an import from `directory` would now find elsewhere, or not at all."""
    for name in [name for name in sys.modules if "." not in name and name != "__main__"]:
        if is_installed(getattr(sys.modules[name], "__dict__", {})):
            continue
        if name in _imported_names or PathFinder.find_spec(name, [str(directory)]):
            members = {key: module for key, module in sys.modules.items() if key.partition(".")[0] == name}
            files = filter(None, (vars(module).get("__file__") for module in members.values()))
            locations = _find_locations(name)
            if not all(any(map(Path(file).resolve().is_relative_to, locations)) for file in files):
                for key in members:
                    del sys.modules[key]
                _imported_names.difference_update(members)


def _validate_code_directory(directory: Path, package: str) -> None:
    """Raise an InputError if `package` would come from the working directory instead of `directory`."""
    # Python also searches the working directory. `code` replaces it, unless it is on the path explicitly.
    search_paths = [path for path in sys.path if path != str(directory)]
    if Path.cwd() not in [directory.resolve(), *map(Path, search_paths[1:])]:
        for location in _find_locations(package)[:1]:
            if location.parent == Path.cwd():
                raise InputError(
                    f"{format_option('code')} is {directory}, which has no module {package}; found {location}"
                )


def _find_locations(name: str) -> list[Path]:
    """Return the file or the directories in which a new import would find a top-level module."""
    spec = next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
    locations = [] if spec is None else spec.submodule_search_locations or [spec.origin or ""]
    return [Path(location).resolve() for location in locations if location]


def _refresh_module(name: str, previous_names: set[str], reload_times: dict[str, int]) -> int:
    """Reload user module `name` if it or an import has changed; return its last reload time in ns, or 0.

    `previous_names` are the modules loaded before this import. `reload_times` memoizes the result by name.
    """
    module = sys.modules.get(name)
    if name in reload_times or module is None or name == "__main__" or is_installed(vars(module)):
        return reload_times.get(name, 0)
    file = Path(vars(module).get("__file__") or "")
    if file.suffix != ".py" or not file.is_file():
        return 0
    reload_times[name], source = 0, file.read_bytes()
    tree = ast.parse(source, file)
    imports, was_loaded = _list_imports(tree, module), name in previous_names
    latest_import = max([0, *(_refresh_module(other, previous_names, reload_times) for other in imports)])
    constants = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    strings = {constant for constant in constants if isinstance(constant, str)}
    state = source, describe_external_inputs({*strings, str(file.parent)})
    if module not in _executed and not _is_possibly_outdated(module, file, was_loaded):
        _executed[module] = state, 0 if was_loaded else latest_import
    executed_state, reload_time = _executed.get(module, (None, 0))
    if executed_state != state or reload_time < latest_import:
        logger.info(f"Reloading {file}, since it or a file that it uses has changed.")
        _executed[module] = None, 0  # stays if the new source raises
        for key in [key for key in vars(module) if key[:2] != "__" and f"{name}.{key}" not in sys.modules]:
            del vars(module)[key]
        exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
        _executed[module] = state, time.time_ns()
    reload_times[name] = _executed[module][1]
    return reload_times[name]


def _is_possibly_outdated(module: ModuleType, file: Path, was_loaded: bool) -> bool:
    """Return whether `file` may be newer than `module`; `was_loaded` means before the current import."""
    edit_time = file.stat().st_mtime_ns
    is_recent = was_loaded and edit_time > _IMPORT_TIME_NS
    bytecode = Path(getattr(module.__spec__, "cached", None) or "")
    if not bytecode.is_file():
        return is_recent
    # Python's own check, by size and by the second, can miss an edit. Another process can renew the bytecode.
    return edit_time >= bytecode.stat().st_mtime_ns or (is_recent and _has_outdated_function(module, file))


def _has_outdated_function(module: ModuleType, file: Path) -> bool:
    """Return whether any function or method that the module loaded from `file` differs from it now."""
    current = [compile(file.read_bytes(), file, "exec", dont_inherit=True)]
    for code in current:
        current.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    namespaces = [vars(module), *(vars(value) for value in vars(module).values() if isinstance(value, type))]
    members = [value for namespace in namespaces for value in namespace.values()]
    loaded = [member.__code__ for member in members if isinstance(member, FunctionType)]
    return any(code.co_filename == str(file) and code not in current for code in loaded)


def _list_imports(tree: ast.Module, module: ModuleType) -> list[str]:
    """List the absolute names that may be modules among the imports in `tree` and the globals of `module`."""
    names = [value.__name__ for value in vars(module).values() if isinstance(value, ModuleType)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
            names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return names
