"""Validation of values against a schema, and the translation of pydantic's errors into `UserError`s."""

from collections.abc import Collection, Iterable, Mapping
from types import UnionType
from typing import Any, Literal, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from rlmech.errors import UserError, suggest_closest_name

Dtype = Literal["auto", "float32", "bfloat16", "float16"]


def validate_keys(keys: Iterable[str], valid_keys: Collection[str], section: str = "") -> None:
    """Reject the first of `keys` that is not in `valid_keys`. `section` is the dotted key of their parent."""
    for key in keys:
        if key not in valid_keys:
            raise UserError(f"Unknown key {_join_keys(section, key)!r}. {suggest_closest_name(str(key), valid_keys)}")


def validate_config[Schema: BaseModel](
    schema: type[Schema], values: Mapping[str, Any], section: str = "", *, use_flags: bool = False
) -> Schema:
    """Return `values` as an instance of `schema`, or raise a `UserError` for the first invalid value.

    Args:
        schema: The pydantic model.
        values: Its fields' values, with mappings for nested models.
        section: The dotted key of `values` in a config.
        use_flags: Whether an error names a field by its command-line flag, instead of its key.
    """
    _validate_nested_keys(schema, values, section)
    try:
        return schema.model_validate(values)
    except ValidationError as error:  # its own message quotes the input, which may hold a secret
        raise convert_validation_error(error, section, use_flags=use_flags) from None


def convert_validation_error(error: ValidationError, section: str, *, use_flags: bool = False) -> UserError:
    """Return a `UserError` for the first failure in `error`. The other arguments are those of `validate_config`."""
    failure = error.errors(include_url=False)[0]
    message = failure["msg"].removeprefix("Value error, ")
    if use_flags and failure["type"] == "value_error":  # a validator's message names its fields
        return UserError(message)
    if use_flags:
        return UserError(f"{format_flag(str(failure['loc'][0]))}: {message}.")
    key = _join_keys(section, *failure["loc"])
    if failure["type"] == "missing":
        return UserError(f"The key {key!r} is missing.")
    return UserError(f"Invalid value for {key!r}: {message.rstrip('.')}.")


def format_flag(field_name: str) -> str:
    """Return the command-line flag of a schema's field.

    >>> format_flag("max_tokens")
    '--max-tokens'
    """
    return "--" + field_name.replace("_", "-")


def get_nested_schema(field: FieldInfo) -> type[BaseModel] | None:
    """Return the schema of `field` if it is a section, which may be optional."""
    members = get_args(field.annotation) if isinstance(field.annotation, UnionType) else [field.annotation]
    for member in members:
        if isinstance(member, type) and issubclass(member, BaseModel):
            return member
    return None


def _validate_nested_keys(schema: type[BaseModel], values: Mapping[str, Any], section: str) -> None:
    validate_keys(values, schema.model_fields, section)
    for key, value in values.items():
        nested_schema = get_nested_schema(schema.model_fields[key])
        if nested_schema is not None and isinstance(value, Mapping):
            _validate_nested_keys(nested_schema, value, _join_keys(section, key))


def _join_keys(*keys: object) -> str:
    return ".".join(str(key) for key in keys if key != "")
