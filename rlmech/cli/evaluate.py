"""`rlmech eval`, `compare` and `grade`."""

import os
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rlmech.cli.evaluation_output import print_comparison, print_evaluation_summary
from rlmech.cli.output import print_counts, print_json
from rlmech.cli.registration import JsonOption
from rlmech.cli.schema_options import SchemaOptions
from rlmech.config.benchmarks import BENCHMARKS
from rlmech.config.commands import GradeConfig
from rlmech.config.evaluation import EvalSettings
from rlmech.errors import UserError, suggest_closest_name
from rlmech.utils.logging import IS_MAIN_RANK, get_logger

logger = get_logger(__name__)


def evaluate_model(
    *,
    model: Annotated[
        str, Argument(help="A Hub id, or a model, adapter or run directory; with `--server`, the model's name there.")
    ],
    benchmark: Annotated[
        list[str], Option(metavar="NAME...", help=EvalSettings.model_fields["benchmarks"].description)
    ],
    output_directory: Annotated[
        Path, Option("--out", help="The directory for the results. An interrupted evaluation resumes from it.")
    ],
    # An option takes one word, so the names after the first arrive as arguments.
    extra_benchmarks: Annotated[list[str] | None, Argument(hidden=True, metavar="NAME")] = None,
    ask_as: Annotated[
        str | None,
        Option(metavar="RUN", help="Use the system prompt, instruction and examples of this run directory or config."),
    ] = None,
    options: SchemaOptions[EvalSettings],
    as_json: JsonOption = False,
) -> None:
    """Evaluate a model on benchmarks, with 95% confidence intervals."""
    from rlmech.evaluation import evaluate, wording

    model, extra_benchmarks = _find_model([model, *(extra_benchmarks or [])])
    benchmarks = [name for names in benchmark + extra_benchmarks for name in names.split(",")]
    prompt_settings = wording(ask_as) if ask_as else {}
    summary = evaluate(model, options.validate_values(benchmarks=benchmarks, **prompt_settings), output_directory)
    if IS_MAIN_RANK:
        print_result = print_json if as_json else print_evaluation_summary
        print_result(summary)
    logger.info("Results are in %s.", output_directory)


def _find_model(arguments: list[str]) -> tuple[str, list[str]]:
    """Split the positional `arguments` into the model and benchmark names, in whichever order they were given.

    >>> _find_model(["aime2024", "my/model"])
    ('my/model', ['aime2024'])
    """
    candidates = [word for word in arguments if not set(word.lower().split(",")) <= BENCHMARKS.keys()]
    if len(candidates) > 1:
        closest_word = max(candidates, key=lambda word: bool(get_close_matches(word.lower(), BENCHMARKS)))
        raise UserError(
            f"Expected one model, but none of {', '.join(map(repr, candidates))} is a benchmark. "
            + suggest_closest_name(closest_word, BENCHMARKS)
        )
    # A model directory may have a benchmark's name.
    candidates = candidates or [word for word in arguments[:1] if Path(word).is_dir()]
    if not candidates:
        raise UserError(
            f"The MODEL argument is missing: {arguments[0]!r} is a benchmark. Write `rlmech eval MODEL --benchmark "
            "...`."
        )
    index = arguments.index(candidates[0])
    return arguments[index], arguments[:index] + arguments[index + 1 :]


def compare_evaluations(
    baseline_directory: Annotated[Path, Argument(metavar="DIR_A", help="The baseline's evaluation.")],
    candidate_directory: Annotated[Path, Argument(metavar="DIR_B", help="The candidate's evaluation.")],
    plot_path: Annotated[
        Path | None, Option("--plot", help="A .png, .svg or .pdf file. By default, `DIR_B/versus-<DIR_A>.png`.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate the paired difference in accuracy between the evaluations B and A, with its 95% interval."""
    from rlmech.evaluation import compare

    if plot_path is None and os.access(candidate_directory, os.W_OK):
        plot_path = candidate_directory / f"versus-{baseline_directory.resolve().name}.png"
    results = compare(baseline_directory, candidate_directory, plot_path)
    print_result = print_json if as_json else print_comparison
    print_result(results)
    if plot_path:
        logger.info("The plot is in %s.", plot_path)
    else:
        logger.warning("%s is read-only, so no plot is written. Name a file with --plot.", candidate_directory)


def grade_responses(
    file: Annotated[Path, Argument(help="Rows with a response and a gold answer.")],
    output_path: Annotated[Path, Option("--out", help="The file for the rows, with `correct` added.")],
    options: SchemaOptions[GradeConfig],
) -> None:
    """Grade each response in a file, with the grader that training uses."""
    from rlmech.evaluation import grade_file

    print_counts(grade_file(file, output_path, **dict(options.validate_values())))
