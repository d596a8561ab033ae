"""Dotted paths to the values nested in a row's columns, such as `reward_model.ground_truth` or `generations.0`."""

import json
from collections.abc import Mapping
from typing import Any

from rlmech.data.values import RowError, decode_cell, normalize_column_name

MISSING: Any = object()


def resolve_path(row: Mapping[str, Any], path: str) -> Any:
    """Return the value at `path`, or `MISSING`. A key that itself contains dots takes precedence.

    >>> resolve_path({"Meta": '{"golds": [3, 4]}'}, "meta.golds.-1"), resolve_path({"a.b": 1, "a": {"b": 2}}, "a.b")
    (4, 1)
    """
    return row[path] if path in row else _resolve_in_value(row, normalize_column_name(path))


def _resolve_in_value(value: Any, path: str) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            value = decode_cell(value, path)
        except json.JSONDecodeError, RowError:
            return MISSING
    if isinstance(value, list):
        index, _, remainder = path.partition(".")
        if not index.removeprefix("-").isdecimal() or not -len(value) <= int(index) < len(value):
            return MISSING
        return _resolve_in_value(value[int(index)], remainder) if remainder else value[int(index)]
    if not isinstance(value, Mapping):
        return MISSING
    children = {normalize_column_name(str(key)): child for key, child in value.items()}
    if path in children:
        return children[path]
    for key, child in children.items():
        if (
            path.startswith(f"{key}.")
            and (nested_value := _resolve_in_value(child, path[len(key) + 1 :])) is not MISSING
        ):
            return nested_value
    return MISSING
