"""Registration of commands with Typer, and the options that every command takes."""

import inspect
import logging
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

from typer import Option, Typer
from typer.core import TyperCommand

from rlmech.cli.schema_options import SchemaOptions, create_parameters, parse_options
from rlmech.utils.logging import set_log_level

JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
VerboseOption = Annotated[bool, Option("--verbose", help="Also log debug messages, and the traceback of an error.")]
QuietOption = Annotated[bool, Option("--quiet", help="Log only warnings and errors, and hide progress bars.")]


def apply_logging_options(verbose: VerboseOption = False, quiet: QuietOption = False) -> None:
    """Set the log level if either flag is given, so that flags before a subcommand's name apply to it."""
    if verbose:
        set_log_level(logging.DEBUG)
    elif quiet:
        set_log_level(logging.WARNING)


def create_group(help_text: str) -> Typer:
    """Create a group of subcommands, which takes the logging options too."""
    return Typer(help=help_text, no_args_is_help=True, callback=apply_logging_options)


def register_command(
    group: Typer,
    name: str,
    function: Callable[..., None],
    *,
    help_text: str | None = None,
    command_class: type[TyperCommand] | None = None,
) -> None:
    """Add a command that calls `function`, and takes `--verbose` and `--quiet`.

    Args:
        group: The application, or a group of subcommands.
        name: The command's name.
        function: A Typer callback. A parameter of type `SchemaOptions[Schema]` becomes an option per field.
        help_text: The command's description. By default, the docstring of `function`.
        command_class: A subclass that changes how arguments are parsed.
    """
    schemas = {}
    parameters = []
    for parameter in _get_keyword_parameters(function):
        if get_origin(parameter.annotation) is SchemaOptions:
            (schemas[parameter.name],) = get_args(parameter.annotation)
            parameters += create_parameters(schemas[parameter.name])
        else:
            parameters.append(parameter)
    parameters += _get_keyword_parameters(apply_logging_options)

    def run_command(*, verbose: bool, quiet: bool, **arguments: Any) -> None:
        apply_logging_options(verbose, quiet)
        options = {parameter_name: parse_options(schema, arguments) for parameter_name, schema in schemas.items()}
        function(**arguments, **options)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    group.command(name, help=help_text or inspect.getdoc(function), cls=command_class)(run_command)


def _get_keyword_parameters(function: Callable[..., None]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
