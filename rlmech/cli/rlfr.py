"""`rlmech rlfr` and `rlmech generate`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, secho

from rlmech.cli.output import format_estimate
from rlmech.cli.run_arguments import (
    BackendOption,
    ConfigArgument,
    DevicesOption,
    DryRunOption,
    OverridesArgument,
    add_backend_override,
    prepare_training_command,
    print_dry_run,
)
from rlmech.cli.schema_options import SchemaOptions
from rlmech.config.commands import GenerateConfig
from rlmech.utils.logging import IS_MAIN_RANK, escape_control_characters

STAGE_DESCRIPTIONS = {
    "run": "Label, fit, train and evaluate, skipping the stages that are complete.",
    "label": "Sample responses and interventions, and label them.",
    "fit": "Fit, calibrate and test the probes.",
    "train": "Train the policy's interventions on the probes' rewards.",
    "eval": "Measure the reduction in false claims on the test split, for RLFR and its controls.",
}
_PRINTED_METRICS = {
    "systems": ("overall", "net", "true_claims_kept"),
    "interventions": ("fixed", "wrong_corrections"),
}


def run_stage(
    context: Context,
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    backend: BackendOption = None,
    dry_run: DryRunOption = False,
    devices: DevicesOption = None,
) -> None:
    """Run the RLFR stage that has the invoked command's name."""
    from rlmech.config.rlfr_loader import load_rlfr_config

    prepare_training_command(dry_run, devices)
    run_config = load_rlfr_config(config, add_backend_override(overrides, backend))
    from rlmech.rlfr.pipeline import describe_rlfr_config, run_rlfr

    if dry_run:
        from rlmech.rlfr.dry_run import check_rlfr_run

        has_data = not _is_placeholder_source(config, run_config.data.source)
        description = describe_rlfr_config(run_config, devices)
        print_dry_run(description + check_rlfr_run(run_config, str(context.info_name), has_data=has_data))
        return
    summary = run_rlfr(run_config, context.info_name)  # type: ignore[arg-type]
    if IS_MAIN_RANK:
        _print_rlfr_summary(summary, Path(run_config.trainer["output_dir"]))


def _is_placeholder_source(config: str, source: str) -> bool:
    """Return whether `source` is a file that does not exist, and that the packaged recipe `config` itself names."""
    from rlmech.config.run import read_config
    from rlmech.data.sources import is_file

    if Path(config).expanduser().is_file() or not is_file(source) or Path(source).expanduser().exists():
        return False
    return read_config(config, keys=["data"])["data"]["source"] == source


def _print_rlfr_summary(summary: Mapping[str, Any], run_directory: Path) -> None:
    claims = summary["labels"]["claims"]
    print(f"{claims['responses']} labeled responses, with {claims['claims_per_response']:.1f} claims each")
    for name, metrics in summary.get("probes", {}).items():
        if metrics["auc"] is not None:
            print(f"AUC of {name.replace('_', '-')}: {format_estimate(metrics, 'auc', '.3f')}")
    for section, keys in _PRINTED_METRICS.items():
        for name, metrics in summary.get(section, {}).items():
            print(f"{name}: " + ", ".join(_format_metric(key, metrics[key]) for key in keys))
    if "systems" in summary:
        print(f"Report: {run_directory / 'report.html'}")
    else:
        print(f"Results: {run_directory / 'summary.json'}")


def _format_metric(key: str, estimate: Mapping[str, Any]) -> str:
    percentage = format_estimate(estimate, format_spec=".1%", undefined_text="undefined")
    return f"{key.replace('_', ' ')} {percentage}"


def generate_response(
    model: Annotated[str, Argument(help="A Hub id, or a model, adapter or run directory.")],
    prompt: Annotated[str, Argument(help="The user message.")],
    probes: Annotated[Path, Option(help="The probes/ directory of an RLFR run.")],
    options: SchemaOptions[GenerateConfig],
    as_json: Annotated[bool, Option("--json", help="Print the response and its flags as JSON.")] = False,
) -> None:
    """Stream a response that the probes monitor, with corrections and retractions marked inline."""
    settings = options.validate_values()
    from rlmech.rlfr.generate import generate

    show = None if as_json else _print_streamed_text
    result = generate(model, prompt, probes, show=show, **settings.model_dump(exclude_unset=True))
    print(json.dumps(result) if as_json else "")


def _print_streamed_text(text: str, is_insertion: bool) -> None:
    secho(escape_control_characters(text), nl=False, fg="yellow" if is_insertion else None)
