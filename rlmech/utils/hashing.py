"""Deterministic hashes of JSON values, for cache keys and fingerprints."""

import hashlib
import json
from typing import Any


def hash_json(value: Any, *, length: int = 16, sort_keys: bool = True) -> str:
    """Return `length` hexadecimal digits of the SHA-256 hash of `value`, serialized as JSON.

    Seeds and file names are derived from the result, so it must never change.

    >>> hash_json({"b": 1, "a": [2]}), hash_json({"b": 1, "a": [2]}, length=24, sort_keys=False)
    ('41ff4104bc489a1b', 'a15dcdf967ec1adb026ac341')
    """
    return hashlib.sha256(json.dumps(value, sort_keys=sort_keys, default=str).encode()).hexdigest()[:length]
