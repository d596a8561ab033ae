"""python -m scripts.study run STUDY --out DIR [--jobs N] [KEY=VALUE ...]"""

import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from rlmech.errors import UserError
from rlmech.utils.secrets import redact_secrets
from scripts.study.config import load_study
from scripts.study.phases import run_study
from scripts.study.report import write_report

app = Typer(help="Compare recipes over several seeds.", add_completion=False, pretty_exceptions_enable=False)


@app.command("run")
def run_and_report(
    study: Annotated[Path, Argument(help="A study's YAML file.")],
    out: Annotated[Path, Option(help="The output directory. An interrupted study resumes in it.")],
    overrides: Annotated[list[str] | None, Argument(help="KEY=VALUE, such as train.trainer.max_steps=10.")] = None,
    jobs: Annotated[int, Option(min=1, help="The number of concurrent runs. Above 1, each gets one thread.")] = 1,
) -> None:
    """Choose each arm's settings on the validation problems, then train and test the arms, seed by seed."""
    config = load_study(study, overrides or ())
    run_study(config, out, jobs)
    if config.seeds:
        print(write_report(out))


@app.command("report")
def print_report(
    out: Annotated[Path, Argument(help="The study's output directory.")],
    target: Annotated[float | None, Option(min=0, max=1, help="The training accuracy to count steps to.")] = None,
    window: Annotated[int | None, Option(min=1, help="The moving average's window, in steps.")] = None,
) -> None:
    """Write summary.json, report.md and curves.png from the seeds that are complete, even while the study runs."""
    print(write_report(out, target, window))


if __name__ == "__main__":
    signal.signal(
        signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number)
    )  # also terminates the subprocesses
    try:
        app(prog_name="python -m scripts.study")
    except (UserError, OSError) as error:
        sys.exit(f"Error: {redact_secrets(str(error))}")
