"""Command-line options that are derived from a schema's fields: their flags, types, defaults and help."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from inspect import Parameter
from types import UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer import Option

from rlmech.config.validation import format_flag, validate_config
from rlmech.errors import UserError

_FIELDS_WITHOUT_OPTIONS = ("benchmarks", "examples")  # `rlmech eval` sets them from --benchmark and --ask-as


@dataclass(frozen=True)
class SchemaOptions[Schema: BaseModel]:
    """The options that differ from their defaults. A command's parameter of this type becomes an option per field."""

    schema: type[Schema]
    values: Mapping[str, Any]

    def validate_values(self, **fallback_values: Any) -> Schema:
        """Return the validated options. `fallback_values` fill the fields that the command line left unset."""
        return validate_config(self.schema, {**fallback_values, **self.values}, use_flags=True)


def create_parameters(schema: type[BaseModel]) -> list[Parameter]:
    """Create a Typer parameter for each field of `schema`."""
    return [_create_parameter(name, field) for name, field in _get_option_fields(schema).items()]


def parse_options[Schema: BaseModel](schema: type[Schema], arguments: dict[str, Any]) -> SchemaOptions[Schema]:
    """Remove the values of `schema`'s parameters from a command's keyword `arguments`, and parse them."""
    values = {}
    for name, field in _get_option_fields(schema).items():
        value = arguments.pop(name)
        if value != field.default:
            values[name] = _OPTION_SYNTAX[name].parse(value) if name in _OPTION_SYNTAX else value
    return SchemaOptions(schema, values)


def _get_option_fields(schema: type[BaseModel]) -> dict[str, FieldInfo]:
    return {name: field for name, field in schema.model_fields.items() if name not in _FIELDS_WITHOUT_OPTIONS}


def _create_parameter(name: str, field: FieldInfo) -> Parameter:
    value_type = _get_scalar_type(field.annotation)
    metavar = None
    help_text = field.description
    if name in _OPTION_SYNTAX:
        syntax = _OPTION_SYNTAX[name]
        value_type = syntax.value_type
        metavar = syntax.metavar
        help_text = f"{help_text} {syntax.help}".rstrip()
    elif get_origin(value_type) is Literal:  # the schema validates the choice, like every other constraint
        metavar = "|".join(get_args(value_type))
        value_type = str
    option = Option(format_flag(name), metavar=metavar, help=help_text, show_default=field.default != "")
    return Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=Annotated[value_type, option])


def _get_scalar_type(annotation: Any) -> Any:
    """Return the first member of a union, without its constraints.

    >>> _get_scalar_type(Annotated[int, "positive"] | None)
    <class 'int'>
    """
    while get_origin(annotation) in (UnionType, Annotated):
        annotation = get_args(annotation)[0]
    return annotation


def _parse_column_mapping(texts: list[str]) -> dict[str, str] | None:
    from rlmech.data.columns import parse_columns

    return parse_columns(texts) or None


def _parse_template_kwargs(text: str) -> dict[str, Any]:
    """Parse a JSON or YAML mapping."""
    import yaml

    with suppress(yaml.YAMLError, RecursionError):
        values = yaml.safe_load(text)
        # YAML reads `{a:false}` and `{a=false}` as a key without a value.
        if isinstance(values, dict) and all(str(key).isidentifier() for key in values):
            return values
    raise UserError(f"--chat-template-kwargs must be a mapping such as '{{enable_thinking: false}}', not {text!r}.")


@dataclass(frozen=True, kw_only=True)
class _OptionSyntax:
    """The command-line syntax and the parser of a non-scalar field."""

    value_type: Any
    metavar: str
    parse: Callable[[Any], Any]
    help: str = ""


_OPTION_SYNTAX = {
    "columns": _OptionSyntax(
        value_type=list[str],
        metavar="NAME=YOURS",
        parse=_parse_column_mapping,
        help="For example, `prompt=my_q,answer=gold`.",
    ),
    "chat_template_kwargs": _OptionSyntax(value_type=str, metavar="MAPPING", parse=_parse_template_kwargs),
    "layers": _OptionSyntax(value_type=str, metavar="20,24,28", parse=lambda text: text.split(",")),
    "stop_strings": _OptionSyntax(value_type=list[str], metavar="TEXT", parse=list, help="Repeat it for several."),
}
