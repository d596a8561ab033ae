"""OmegaConf's `${...}` interpolations: resolution within limits, and which values must be saved as references."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlmech.config.yaml_syntax import MAX_DEPTH, ExpandedSize, validate_depth
from rlmech.errors import UserError
from rlmech.utils.secrets import HIDDEN, classify_setting, redact_urls

MAX_INTERPOLATION_COUNT = 256
_PENDING_KEY = "_rlmech_pending_"  # no config has it, so reading a value that is not yet resolved raises
_MISSING_MARKER = r"\\*\?\?\?"
_INTERPOLATION_START = re.compile(r"(?<!\\)(?:\\\\)*\$\{")
_ENVIRONMENT_VARIABLE = re.compile(r"oc\.env\s*:\s*['\"]?(\w*)")

type KeyPath = tuple[Any, ...]


class _Stage(IntEnum):
    """The dependencies of an interpolated value, in resolution order."""

    PLAIN = 0
    ENVIRONMENT = 1
    CREDENTIAL = 2


@dataclass(frozen=True)
class Reference:
    """The `${...}` expression of a value that depends on the environment or on a secret."""

    expression: str
    is_credential: bool


def join_key(path: KeyPath) -> str:
    """Return the dotted key of `path`."""
    return ".".join(map(str, path))


def iterate_values(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield `value` and everything nested in it, each with its path."""
    yield path, value
    if isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from iterate_values(item, (*path, name))


def map_scalars(value: Any, function: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Return a copy of nested settings in which each scalar is `function(path, scalar)`."""
    if isinstance(value, Mapping):
        return {name: map_scalars(item, function, (*path, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_scalars(item, function, (*path, index)) for index, item in enumerate(value)]
    return function(path, value)


def escape_values(values: Any) -> Any:
    r"""Escape the strings in nested settings, so that OmegaConf reads them literally.

    >>> print(*escape_values(["${n}$", "???"]))
    \${n}$ \???
    """

    def escape_scalar(_: KeyPath, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if re.fullmatch(_MISSING_MARKER, value):
            return "\\" + value
        return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value)

    return map_scalars(values, escape_scalar)


def get_unresolved_values(config: Any) -> Any:
    r"""Convert an OmegaConf `config` to plain values as they were written. `to_container` alone unescapes `\???`."""

    def restore_escape(path: KeyPath, value: Any) -> Any:
        is_marker = isinstance(value, str) and re.fullmatch(_MISSING_MARKER, value)
        if is_marker and not OmegaConf.is_missing(reduce(getitem, path[:-1], config), path[-1]):
            return "\\" + value
        return value

    return map_scalars(OmegaConf.to_container(config), restore_escape)


def validate_interpolation_count(values: Any) -> None:
    """Reject settings with too many interpolations, before OmegaConf parses them."""
    count = 0
    for path, value in iterate_values(values):
        count += len(_INTERPOLATION_START.findall(value)) if isinstance(value, str) else 0
        if count > MAX_INTERPOLATION_COUNT:
            raise UserError(f"At `{join_key(path)}`, the config has over {MAX_INTERPOLATION_COUNT} interpolations.")


def resolve_values(
    values: dict[str, Any], keys: Sequence[str] | None = None
) -> tuple[dict[str, Any], dict[str, Reference]]:
    """Resolve the interpolations in `values`, and return the result with its references by dotted key.

    Plain interpolations are resolved first, then those that need the environment, then those that need a credential.
    What is still unresolved after a stage therefore depends on the next one, directly or through other keys.

    Args:
        values: Settings as they were written.
        keys: The dotted keys that the caller needs, or None for all. Any other value that fails becomes None.
    """
    validate_interpolation_count(values)
    resolver = _Resolver(values)
    references = {}
    for stage in _Stage:
        for path, expression in resolver.resolve_stage(stage).items():
            if stage is not _Stage.PLAIN and _has_interpolation(expression):
                references[join_key(path)] = Reference(_redact_expression(path, expression), stage is _Stage.CREDENTIAL)
    for path in resolver.pending:
        if keys is None or any(f"{join_key(path)}.".startswith(f"{key}.") for key in keys):
            raise resolver.create_error(path)
    for path in resolver.pending:
        resolver.set_value(path, None)
    resolved_values: Any = OmegaConf.to_container(resolver.config, resolve=True, throw_on_missing=keys is None)
    return resolved_values, references


class _Resolver:
    """Resolves one value at a time against values that are already literal, so that each result's size is checked."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.pending: dict[KeyPath, Any] = {}
        self._errors: dict[KeyPath, str] = {}
        self._size = ExpandedSize()
        self.config = OmegaConf.create(map_scalars(values, self._defer_scalar))

    def _defer_scalar(self, path: KeyPath, value: Any) -> Any:
        if not _has_interpolation(value) and not _is_credential(path, value):
            return value
        self.pending[path] = value
        return f"${{{_PENDING_KEY}}}"

    def set_value(self, path: KeyPath, value: Any) -> None:
        """Replace the value at `path`."""
        reduce(getitem, path[:-1], self.config)[path[-1]] = value

    def resolve_stage(self, stage: _Stage) -> dict[KeyPath, Any]:
        """Resolve every pending value that needs nothing from a later stage, and return their expressions."""
        resolved: dict[KeyPath, Any] = {}
        for _ in range(MAX_DEPTH):
            previous_count = len(resolved)
            for path, expression in list(self.pending.items()):
                if _get_stage(path, expression) <= stage and path not in self._errors and self._resolve_value(path):
                    resolved[path] = self.pending.pop(path)
            if len(resolved) == previous_count:
                break
        return resolved

    def _resolve_value(self, path: KeyPath) -> bool:
        self.set_value(path, self.pending[path])
        try:
            value = reduce(getitem, path, self.config)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            if _PENDING_KEY not in str(error):
                self._errors[path] = str(error).splitlines()[0]
            self.set_value(path, f"${{{_PENDING_KEY}}}")
            return False
        for item_path, item in iterate_values(value, path):
            self._size.add_values(1, len(item) if isinstance(item, str) else 0, join_key(path))
            validate_depth(len(item_path), join_key(path))
        self.set_value(path, escape_values(value))
        return True

    def create_error(self, path: KeyPath) -> UserError:
        """Return the error for an unresolved value, or for one of its dependencies."""
        if self._errors:
            path = path if path in self._errors else next(iter(self._errors))
        cause = self._errors.get(path, f"its interpolations form a cycle, or a chain longer than {MAX_DEPTH}")
        return UserError(f"Cannot resolve `{join_key(path)}`: {cause}. Write a literal `${{` as `\\${{`.")


def _has_interpolation(value: Any) -> bool:
    return isinstance(value, str) and bool(_INTERPOLATION_START.search(value))


def _is_credential(path: KeyPath, value: Any) -> bool:
    names = path[2:] if path[0] == "rewards" else path  # a reward's name does not make its options secret
    return any(classify_setting(name, value) for name in names)


def _get_stage(path: KeyPath, expression: Any) -> _Stage:
    variables = _ENVIRONMENT_VARIABLE.findall(str(expression))
    if _is_credential(path, expression) or any(map(classify_setting, variables)):
        return _Stage.CREDENTIAL
    return _Stage.ENVIRONMENT if variables else _Stage.PLAIN


def _redact_expression(path: KeyPath, expression: str) -> str:
    """Redact the credentials that are written literally in an expression: a default value, or a URL's password."""
    if _get_stage(path, expression) is _Stage.CREDENTIAL:
        expression = re.sub(r"(oc\.env\s*:[^,{}]*),(?!\s*null\s*\})[^{}]*", rf"\1,'{HIDDEN}'", expression)
    is_password_interpolated = re.search(r"\}@", expression) or "@" not in expression
    has_literal_parameter = any(map(classify_setting, re.findall(r"[?&]([\w-]+)=(?!\$\{)", expression)))
    if is_password_interpolated and not has_literal_parameter:
        return expression
    redacted_expression = redact_urls(expression)
    return redacted_expression if redacted_expression.count("{") == redacted_expression.count("}") else HIDDEN
