"""`rlmech check-model`."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Annotated, Any

from pydantic import BaseModel, Field
from typer import Argument

from rlmech.cli.output import print_json, print_table
from rlmech.cli.registration import JsonOption
from rlmech.cli.schema_options import SchemaOptions
from rlmech.config.fields import DtypeName
from rlmech.utils.logging import escape_control_characters
from rlmech.utils.secrets import mask_secrets


class CheckModelConfig(BaseModel):
    """The options of `rlmech check-model`."""

    dtype: DtypeName = "auto"
    trust_remote_code: bool = Field(default=False, description="Run the Python code in the model's repository.")


def check_model(
    model: Annotated[str, Argument(help="A Hub id, or a model, adapter or run directory.")],
    options: SchemaOptions[CheckModelConfig],
    as_json: JsonOption = False,
) -> None:
    """Print a model's backend and supported signals on this device, with each check's error, speeds and versions."""
    settings = options.validate_values()
    with redirect_stdout(sys.stderr):  # libraries print, which would corrupt the output of --json
        from rlmech.backends.diagnostics import diagnose_model

        result = diagnose_model(model, settings.dtype, trust_remote_code=settings.trust_remote_code)
    print_result = print_json if as_json else _print_diagnosis
    print_result(result)


def _print_diagnosis(result: Mapping[str, Any]) -> None:
    properties = filter(None, [result["model_type"], result["adapter"], result["precision"]])
    _print_line(f"Model: {result['model']} ({', '.join(properties)})")
    _print_line(f"Device: {result['device']}")
    _print_line("Versions: " + ", ".join(f"{name} {version}" for name, version in result["versions"].items()))
    _print_line(f"Backend: {result['backend']}")
    if result["fallback_reason"]:
        _print_line(f"The packed backend failed its parity check: {result['fallback_reason']}.")

    check_rows = [_format_check(check) for check in result["checks"]]
    exceptions = [check["exception"] for check in result["checks"] if check["exception"]]
    exceptions = [text for text in exceptions if text not in result["fallback_reason"]]
    _print_section(["parity check", "precision", "error", "tolerance", "result"], check_rows, exceptions)

    signals = result["signals"].items()
    signal_rows = [[name, _format_error(value["error"]), "no" if value["reason"] else "yes"] for name, value in signals]
    reasons = [f"{name}: {value['reason']}" for name, value in signals if value["reason"]]
    _print_section(["signal", "error", "available"], signal_rows, reasons)

    speeds = result["tokens_per_second"].items()
    speed_rows = [
        [backend, *(f"{value[task]:,.0f}" if task in value else "–" for task in ("generation", "scoring"))]
        for backend, value in speeds
    ]
    exceptions = [f"{backend}: {value['exception']}" for backend, value in speeds if "exception" in value]
    _print_section(["tokens per second", "generation", "scoring"], speed_rows, exceptions)


def _print_section(header: list[str], rows: list[list[str]], notes: list[str]) -> None:
    print()
    print_table(header, rows)
    for note in dict.fromkeys(notes):
        _print_line(note)


def _print_line(text: str) -> None:
    print(escape_control_characters(mask_secrets(text)))


def _format_check(check: Mapping[str, Any]) -> list[str]:
    outcome = "passed" if check["passed"] else "FAILED"
    return [
        check["name"],
        check["precision"],
        _format_error(check["error"]),
        _format_error(check["tolerance"]),
        outcome,
    ]


def _format_error(error: float | None) -> str:
    return "–" if error is None else f"{error:.1e}"
