"""Find and replace tensors in nested module outputs: tuples, lists, mappings, dataclasses and objects."""

import copy
from collections.abc import Hashable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor

KeyPath = tuple[Hashable, ...]
"""The indices, keys and attribute names that lead to a nested tensor. Empty for a bare tensor."""


def find_tensors(container: Any) -> dict[KeyPath, Tensor]:
    """Return the tensors in `container` by key path, in depth-first order."""
    if isinstance(container, Tensor):
        return {(): container}
    if isinstance(container, Mapping):
        items = dict(container)
    elif isinstance(container, tuple | list):
        items = dict(enumerate(container))
    elif is_dataclass(type(container)):
        items = {field.name: getattr(container, field.name, None) for field in fields(container)}
    elif isinstance(container, SimpleNamespace):
        items = vars(container)
    else:  # an arbitrary object may contain cycles, so only its direct attributes are searched
        attributes = getattr(container, "__dict__", {})
        items = {name: value for name, value in attributes.items() if isinstance(value, Tensor)}
    return {(key, *path): leaf for key, item in items.items() for path, leaf in find_tensors(item).items()}


def replace_tensor(container: Any, path: KeyPath, tensor: Tensor) -> Any:
    """Return a shallow copy of `container`, of the same type, with `tensor` at `path`."""
    if not path:
        return tensor
    key, subpath = path[0], path[1:]
    container_type: Any = type(container)
    if isinstance(container, tuple):
        items: Any = list(container)
        items[key] = replace_tensor(items[key], subpath, tensor)
        return getattr(container_type, "_make", container_type)(items)  # `_make` builds a named tuple
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return container_type({**container, key: replace_tensor(container[key], subpath, tensor)})
    result: Any = copy.copy(container)
    if isinstance(container, Mapping | list):
        result[key] = replace_tensor(result[key], subpath, tensor)
    else:  # a frozen dataclass rejects setattr
        object.__setattr__(result, str(key), replace_tensor(getattr(container, str(key)), subpath, tensor))
    return result


def format_key_path(path: KeyPath) -> str:
    """Format a key path as subscripts, such as `[hidden_states][0]`."""
    return "".join(f"[{key}]" for key in path)
