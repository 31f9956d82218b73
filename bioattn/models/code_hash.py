"""Hash Python objects for cache keys, following all that user code refers to, but naming library code."""

import copyreg
import dis
import hashlib
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from bioattn._core.cache_keys import hash_values
from bioattn._core.logging import logger
from bioattn._core.plugins import describe_external_inputs, is_installed
from bioattn.models.leakage import RECORD_ATTRIBUTE
from bioattn.models.tracing.graph_hash import to_byte_array

TORCH_LIBRARIES = {"torch", "torchaudio", "torchvision"}
MODEL_LIBRARIES = TORCH_LIBRARIES | {"bioattn", "numpy", "timm", "transformers", "huggingface_hub", "kernels"}
"""Code in these packages, or in the standard library, is not user code."""
DYNAMIC_LOOKUPS = frozenset({"eval", "exec", "globals", "__import__"})
"""Code that calls one of these can read values that its bytecode does not name."""
_SCALARS = (types.NoneType, types.EllipsisType, bool, int, float, complex, bytes)
_STATELESS = (threading.Lock, type(threading.RLock()), RemovableHandle, types.GetSetDescriptorType)


@dataclass(frozen=True)
class CodeHash:
    """The hash of an object graph, split into a machine-independent part and a machine-specific part."""

    content_hash: str = ""
    environment_hash: str = ""
    """Covers the files, environment variables and library modules that the code refers to."""
    has_user_code: bool = False
    unhashable: str = ""
    """Describes a value that could not be hashed. `environment_hash` is then random, so the cache misses."""

    @property
    def cache_key(self) -> str:
        """The hash of both the content and this machine's environment."""
        return hash_values(self.content_hash, self.environment_hash)

    @property
    def portable_key(self) -> str:
        """The key of saved weights. It is empty without user code, so that library upgrades keep it."""
        return self.content_hash if self.has_user_code else ""

    def with_trace(self, trace_hash: str) -> Self:
        """Return this hash extended by the hash of the calls that the code made on a real batch."""
        return replace(self, content_hash=hash_values(self.content_hash, trace_hash))


def hash_code(
    value: object, tensor_names: Mapping[int, str] | None = None, run_once: Callable[[], object] | None = None
) -> CodeHash:
    """Hash `value` with the attributes, arrays, bytecode, defaults, closures and globals that it reaches.

    `tensor_names` maps the `id` of each tensor that the caller hashes separately to a name to use for it.
    `run_once` runs the code. A list that grows meanwhile, such as a hook's activations, is excluded.
    """
    hasher = _Hasher(tensor_names or {})
    content_hash = hasher.hash_value(value).hex()
    if run_once and hasher.has_user_code:
        lengths = [(items, len(items)) for items, _ in hasher.visited.values() if isinstance(items, list)]
        run_once()
        grown_lists = {id(items): "output" for items, length in lengths if len(items) > length}
        hasher = _Hasher(grown_lists | hasher.placeholders)
        content_hash = hasher.hash_value(value).hex()
    unhashable = min(hasher.unhashable, default="") if hasher.has_user_code else ""
    external_inputs = describe_external_inputs(hasher.strings) if hasher.has_user_code else []
    environment = os.urandom(16).hex() if unhashable else [sorted(hasher.environment), external_inputs]
    return CodeHash(content_hash, hash_values(environment), hasher.has_user_code, unhashable)


def log_unhashable(code: CodeHash, name: str) -> None:
    """Log that the component `name` is recomputed, if its hash `code` met a value that cannot be hashed."""
    if code.unhashable:
        logger.info(f"{name} depends on {code.unhashable}, which cannot be hashed, so it is recomputed.")


class _Hasher:
    """One traversal of an object graph."""

    def __init__(self, placeholders: Mapping[int, str]) -> None:
        """`placeholders` maps the `id` of each excluded object to the text that is hashed instead."""
        self.placeholders = dict(placeholders)
        self.has_user_code = False
        self.environment: set[str] = set()
        """Absolute paths and the qualified names of library code."""
        self.strings: set[str] = set()
        """Every string, since it may name a file or an environment variable."""
        self.unhashable: set[str] = set()
        self.visited: dict[int, tuple[object, bytes]] = {}  # retains each object, so that no id is reused

    def hash_value(self, value: Any) -> bytes:
        """Return the SHA-256 digest of `value`, from its content and not from which objects are shared."""
        if id(value) in self.placeholders:
            value = self.placeholders[id(value)]
        elif type(value) is str:
            self.strings.add(value)
            if os.path.isabs(value) and os.path.exists(value):  # noqa: PTH110, PTH117 (these accept any text)
                self.environment.add(value)
                # The content hash omits the location, which changes when the project is moved.
                value = Path(value).name if Path(value).is_file() else "directory"
        if type(value) is str or type(value) in _SCALARS:
            return hashlib.sha256(ascii(value).encode()).digest()
        if id(value) not in self.visited:
            self.visited[id(value)] = value, b"cycle"
            try:
                parts = b"".join([self.hash_value(part) for part in self._iter_parts(value)])
            except Exception:  # the pickle protocol can raise anything, including RecursionError
                self.unhashable.add(f"an object of type {type(value).__name__}")
                parts = b""
            self.visited[id(value)] = value, hashlib.sha256(parts).digest()
        return self.visited[id(value)][1]

    def _iter_parts(self, value: Any) -> Iterator[object]:
        """Yield the type of `value` and its constituents, such as items or attributes, to hash in turn."""
        if isinstance(value, type):
            yield from self._iter_class_parts(value)
            return
        yield type(value)
        if type(value) in (list, tuple):
            yield from value
        elif type(value) in (dict, types.MappingProxyType):
            yield from value.items()
        elif type(value) in (set, frozenset):
            yield from sorted(map(self.hash_value, value))
        elif isinstance(value, Tensor):
            yield hash_values(str(value.dtype), value.shape, to_byte_array(value))
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and not hasattr(value, "mask"):
            yield hash_values(np.ascontiguousarray(value))
        elif isinstance(value, nn.Module):
            yield from _iter_module_state(value)
        elif isinstance(value, types.FunctionType):
            yield from self._iter_function_parts(value)
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
            yield value.co_exceptiontable
        elif isinstance(value, types.ModuleType):
            yield value.__name__
            if not self._is_library(vars(value)):
                yield from _iter_attributes(value)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, weakref.ref):
            yield value()
        elif isinstance(value, torch.fx.Graph):  # a linked list that is too long to recurse into
            yield str(value)
        elif not isinstance(value, _STATELESS):
            yield from self._iter_pickled_parts(value)

    def _iter_pickled_parts(self, value: Any) -> Iterator[object]:
        """Yield what pickle would save, and the attributes that a user's class may hide from it."""
        if isinstance(value, os.PathLike):
            yield os.fspath(value)
            return
        reducer = copyreg.dispatch_table.get(type(value))
        if isinstance(reduced := reducer(value) if reducer else value.__reduce_ex__(4), str):
            yield from (reduced, getattr(value, "__module__", None), getattr(value, "__wrapped__", None))
        else:
            yield from (list(part) if isinstance(part, Iterator) else part for part in reduced)
            if not self._is_library(_get_module_globals(type(value))):
                yield from _iter_attributes(value)

    def _iter_class_parts(self, cls: type) -> Iterator[object]:
        """Yield the attributes of a user's class, or the user functions patched into a library's."""
        yield from (cls.__name__, *cls.__bases__)  # cloudpickle does not keep the qualified name
        if not self._is_library(_get_module_globals(cls)):
            yield from _iter_attributes(cls)
            return
        self.environment.add(f"{cls.__module__}.{cls.__qualname__}")
        for name, member in sorted(vars(cls).items()):
            if isinstance(member, types.FunctionType) and not is_installed(member.__globals__):
                yield name, member

    def _iter_function_parts(self, function: types.FunctionType) -> Iterator[object]:
        """Yield a function's bound values and, for user code, its bytecode, globals and imports."""
        yield from (function.__defaults__, function.__kwdefaults__)
        yield from (cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType())
        namespace = function.__globals__
        if self._is_library(namespace):
            self.environment.add(f"{namespace.get('__name__')}.{function.__code__.co_qualname}")
            yield function.__code__.co_qualname
            return
        yield from (function.__code__, *_iter_attributes(function))
        instructions = list(_iter_instructions(function.__code__))
        for index, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname == "IMPORT_NAME":
                for path in (name, f"{namespace.get('__package__')}.{name}".rstrip(".")):  # may be relative
                    if path in sys.modules and not is_installed(vars(sys.modules[path])):
                        yield sys.modules[path]
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                if name in namespace:  # for `module.attribute`, the rest of the module is excluded
                    yield _resolve_module_attributes(namespace[name], islice(instructions, index + 1, None))
                elif name in DYNAMIC_LOOKUPS:
                    self.unhashable.add(f"a call of {name}()")

    def _is_library(self, namespace: Mapping[str, Any]) -> bool:
        """Return whether the module with globals `namespace` is hashed by name only; flag any user code."""
        package = str(namespace.get("__name__")).partition(".")[0]
        if package in MODEL_LIBRARIES and (is_installed(namespace) or not namespace.get("__file__")):
            return True
        if not is_installed(namespace):
            self.has_user_code = True
            return False
        if package not in sys.stdlib_module_names:
            # A user's own package is often reinstalled under the same version, which changes these files.
            self.has_user_code = True
            files = (namespace.get("__file__"), getattr(sys.modules.get(package), "__file__", None))
            self.strings.update(filter(None, files))
        return True


def _get_module_globals(cls: type) -> Mapping[str, Any]:
    return vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}


def _iter_attributes(value: object) -> Iterator[tuple[str, object]]:
    """Yield the (name, attribute) pairs of `value`, sorted, without the interpreter's bookkeeping."""
    for name, attribute in sorted(getattr(value, "__dict__", {}).items()):
        is_method = isinstance(attribute, types.FunctionType | staticmethod | classmethod | property)
        if not name.startswith(("__", "_abc_")) or (is_method and not name.startswith("__annotate")):
            yield name, attribute


def _iter_module_state(module: nn.Module) -> Iterator[tuple[str, object]]:
    """Yield each (name, attribute) that can affect `module`'s pass, without the hooks' counter-based ids."""
    for name, attribute in sorted(vars(module).items()):
        if name.startswith(("_forward_", "_backward_")) and isinstance(attribute, dict):
            yield name, list(attribute.values())
        elif name != "training" and not name.startswith((RECORD_ATTRIBUTE, "_state_dict", "_load_state")):
            yield name, attribute


def _iter_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a code object and of those nested in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iter_instructions(constant)


def _resolve_module_attributes(value: object, instructions: Iterator[dis.Instruction]) -> object:
    """Return the attribute of user module `value` that the next `instructions` load, or else `value`."""
    for instruction in instructions:
        is_user_module = isinstance(value, types.ModuleType) and not is_installed(vars(value))
        if not (is_user_module and instruction.opname == "LOAD_ATTR" and instruction.argval in vars(value)):
            break
        value = vars(value)[instruction.argval]
    return value
