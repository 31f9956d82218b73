"""Content hashes, cache keys for this machine's cache, and portable keys for results and weights files."""

import hashlib
import json

import numpy as np

from bioattn._core.source_hash import Stage, hash_stage_source


def hash_values(*values: object) -> str:
    """Return a 32-digit hex hash of numeric arrays and JSON values, which may be nested in containers."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=_to_json).encode()).hexdigest()[:32]


def build_cache_key(stage: Stage, /, **fields: object) -> str:
    """Return the key of a cache entry computed from `fields`. It changes with the code of `stage`."""
    return hash_values(hash_stage_source(stage), fields)


def build_portable_key(**fields: object) -> str:
    """Hash the values of `fields` in order, identically on any machine and in any release."""
    # Saved files hold these keys, so a caller may rename a field, but never move one.
    return hash_values(*fields.values())


def _to_json(value: object) -> object:
    """Convert a NumPy scalar to Python, and a numeric array to its dtype, shape and content hash."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return [value.dtype.str, value.shape, hashlib.sha256(value.ravel().view(np.uint8).data).hexdigest()]
    raise TypeError(f"cannot hash a value of type {type(value).__name__}")
