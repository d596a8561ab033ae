"""Serializes a stage's inputs without secrets or environment values, and compares serialized inputs."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rlmech.config.interpolation import map_scalars
from rlmech.config.run import Config, index_by_key
from rlmech.utils.dicts import diff_dicts, flatten_dict
from rlmech.utils.hashing import hash_json
from rlmech.utils.secrets import HIDDEN, redact_secrets

_STORED_HASH_PATTERN = re.compile(r".* \(hash ([0-9a-f]{16})\)", re.S)


def export_inputs(inputs: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Flatten `inputs` and redact their secrets. A string from the environment becomes its reference and its hash."""
    values = index_by_key(config.model_dump(mode="json"))
    replacements = {
        values[key]: HIDDEN if reference.is_credential else f"{reference.expression} (hash {hash_json(values[key])})"
        for key, reference in config.get_references().items()
        if isinstance(values.get(key), str)
    }
    flat_inputs = redact_secrets(flatten_dict(json.loads(json.dumps(inputs))))
    return map_scalars(flat_inputs, lambda _, value: replacements.get(value, value))


def diff_inputs(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and new value of each exported input that changed. A secret may change."""
    return {
        key: values
        for key, values in diff_dicts(saved, current).items()
        if HIDDEN not in values and _hash_strings(values[0]) != _hash_strings(values[1])
    }


def _hash_strings(value: Any) -> Any:
    """Replace each string by its hash, so that a literal equals the same value from the environment."""

    def hash_string(_: Any, item: Any) -> Any:
        if not isinstance(item, str):
            return item
        match = _STORED_HASH_PATTERN.fullmatch(item)
        return match[1] if match else hash_json(item)

    return map_scalars(value, hash_string)
