"""Flattens and compares nested dictionaries of settings."""

from collections.abc import Iterable, Mapping
from typing import Any


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested `values` to dotted keys. An empty section is kept, since `lora: {}` differs from `lora: null`.

    >>> flatten_dict({"data": {"limit": 5}, "lora": {}})
    {'data.limit': 5, 'lora': {}}
    """
    flat_values: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and value:
            flat_values |= flatten_dict(value, f"{name}.")
        else:
            flat_values[name] = value
    return flat_values


def diff_dicts(
    old: Mapping[str, Any], new: Mapping[str, Any], ignore: Iterable[str] = ()
) -> dict[str, tuple[Any, Any]]:
    """Map each key whose value differs to its values in `old` and `new`, skipping the keys in `ignore`.

    >>> diff_dicts({"seed": 0, "top_p": 1}, {"seed": 1, "top_p": 1})
    {'seed': (0, 1)}
    """
    return {
        key: (old.get(key), new.get(key))
        for key in {**old, **new}
        if key not in ignore and old.get(key) != new.get(key)
    }
