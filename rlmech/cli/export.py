"""`rlmech export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rlmech.cli.schema_options import SchemaOptions
from rlmech.config.export import ExportConfig


def export_run(
    *,
    run: Annotated[Path, Argument(help="A run, an RLFR run, or one of its checkpoints.")],
    output_directory: Annotated[Path, Option("--out", help="A new or empty directory for the model.")],
    evaluations: Annotated[
        list[Path] | None,
        Option("--evaluation", help="A result of `rlmech eval` to add to the model card. Repeat it for several."),
    ] = None,
    options: SchemaOptions[ExportConfig],
) -> None:
    """Write a trained model with merged weights and a model card, for use without rlmech."""
    config = options.validate_values()
    from rlmech.runs.export import export_model

    export_model(run, output_directory, config, evaluations or ())
