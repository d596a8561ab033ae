"""`rlmech view`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rlmech.cli.schema_options import SchemaOptions
from rlmech.config.commands import ViewConfig
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)


def write_viewer_page(
    path: Annotated[
        Path, Argument(help="A run or evaluation directory, or the output of `score`, `detect run` or `prune`.")
    ],
    output_path: Annotated[Path, Option("--out", help="The .html file to write.")],
    options: SchemaOptions[ViewConfig],
) -> None:
    """Write an offline page for browsing traces, with each step's scores beside its text."""
    from rlmech.reports.viewer import create_viewer_page

    config = options.validate_values()
    contents = create_viewer_page(
        path, output_path, limit=config.limit, top=config.top, columns=config.columns, prefix=config.prefix
    )
    logger.info("%s shows %s.", output_path, contents)
