"""`rlmech score`, `detect fit`, `detect run` and `prune`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rlmech.cli.output import format_estimate, print_counts, print_json, print_table
from rlmech.cli.registration import JsonOption
from rlmech.cli.schema_options import SchemaOptions
from rlmech.config.detection import FitSettings, PredictConfig, PruneSettings, ScoreSettings
from rlmech.errors import UserError
from rlmech.utils.logging import IS_MAIN_RANK, escape_control_characters, get_logger

logger = get_logger(__name__)

ResponsesArgument = Annotated[str, Argument(help="Rows with a prompt and a response.")]
ModelOption = Annotated[str, Option(help="The scoring model: a Hub id, or a model, adapter or run directory.")]


def score_responses(
    file: ResponsesArgument,
    model: ModelOption,
    output_path: Annotated[Path, Option("--out", help="The file for the rows. An interrupted command resumes.")],
    options: SchemaOptions[ScoreSettings],
) -> None:
    """Add each step's Reasoning Score, perplexity and entropy, and RHD's features, to a file of responses."""
    settings = options.validate_values()
    from rlmech.detection import score_file

    summary = score_file(file, model, output_path, settings)
    if IS_MAIN_RANK:
        print(f"{summary['scored']} scored, {summary['unscored']} unscored")
    if summary["unscored"]:
        logger.warning(
            "`%sscore_note` says why a row is unscored. The first, %s.", settings.prefix, summary["first_note"]
        )


def fit_and_report_detector(
    file: Annotated[str, Argument(help="Labeled responses: a file, a directory or a Hub id.")],
    model: ModelOption,
    output_directory: Annotated[Path, Option("--out", help="The directory for the detector and its summary.")],
    options: SchemaOptions[FitSettings],
    as_json: JsonOption = False,
) -> None:
    """Fit a detector, and report its held-out AUC beside simple baselines."""
    settings = options.validate_values()
    from rlmech.detection import fit_detector

    summary = fit_detector(file, model, output_directory, settings)
    if IS_MAIN_RANK:
        print_result = print_json if as_json else print_fit_summary
        print_result(summary)
    if not summary["saved"]:
        raise UserError(
            f"The detector was not saved: its held-out AUC, {format_estimate(summary, 'auc')}, is no better than "
            "chance. Label more rows, try another method or a larger model, or save it anyway with --force."
        )
    logger.info("The detector is in %s.", output_directory)


def predict_risks(
    file: ResponsesArgument,
    detector: Annotated[Path, Option(help="A directory from `detect fit`.")],
    output_path: Annotated[Path, Option("--out", help="The file for the rows, with `risk` and `flagged` added.")],
    options: SchemaOptions[PredictConfig],
) -> None:
    """Add to each response a risk, a flag and a rank among the responses to its prompt."""
    settings = options.validate_values()
    from rlmech.detection import run_detector

    counts = run_detector(file, detector, output_path, **settings.model_dump(exclude_unset=True))
    if IS_MAIN_RANK:
        print_counts(counts)


def prune_responses(
    *,
    file: ResponsesArgument,
    detector: Annotated[list[Path], Option(metavar="DIR...", help="Directories from `detect fit`. Several vote.")],
    output_directory: Annotated[Path, Option("--out", help="The directory for the kept, removed and unscored rows.")],
    # An option takes one word, so the directories after the first arrive as arguments.
    extra_detectors: Annotated[list[Path] | None, Argument(hidden=True, metavar="DIR")] = None,
    options: SchemaOptions[PruneSettings],
    as_json: JsonOption = False,
) -> None:
    """Split a dataset into kept and removed rows, at a given false-positive rate."""
    settings = options.validate_values()
    from rlmech.detection import prune_file

    summary = prune_file(file, detector + (extra_detectors or []), output_directory, settings)
    if IS_MAIN_RANK:
        print_result = print_json if as_json else print_prune_summary
        print_result(summary)
    logger.info("Results are in %s.", output_directory)


def print_fit_summary(summary: Mapping[str, Any]) -> None:
    """Print the result of `fit_detector`."""
    description = (
        f"Detecting {summary['concept']!r} by {summary['unit']}, from the column {summary['label_column']!r}: "
        f"{summary['rows']} rows, {summary['clean_rows']} of them negative. Excluded: {summary['unlabelled']} "
        f"unlabeled, {summary['unscored']} unscored, {summary['dropped_spans']} spans not in their text."
    )
    print(escape_control_characters(description))

    results = {f"detector ({summary['method']})": summary, **summary["baselines"]}
    rows = []
    for name, result in results.items():
        rates = [_format_rate(result[key]["value"]) for key in ("false_positive_rate", "recall")]
        rows.append([name, format_estimate(result, "auc"), *rates])
    print_table(["held out", "AUC (95% interval)", "false-positive rate", "recall"], rows)
    if summary["ranking"]:
        _print_ranking_table(results, summary["ranking"]["questions"])

    print(f"Gain in AUC on length alone: {format_estimate(summary['baselines']['length']['detector_gain'], 'auc')}.")
    print("Chosen: " + ", ".join(f"{family} {fraction:.0%}" for family, fraction in summary["chosen"].items()) + ".")
    small_kinds = summary["kinds_too_small"]
    if small_kinds:
        message = f"Too few negative examples to guarantee a false-positive rate of {summary['fpr']}"
        if any(small_kinds):
            message += f" in these kinds, which use the threshold of all rows: {', '.join(small_kinds)}"
        print(escape_control_characters(f"{message}."))


def _print_ranking_table(results: Mapping[str, Any], question_count: int) -> None:
    keys = ["mc1", "mc2", "mc3"]
    rows = [[name, *(format_estimate(result["ranking"][key]) for key in keys)] for name, result in results.items()]
    print_table([f"{question_count} questions", *map(str.upper, keys)], rows)


def print_prune_summary(summary: Mapping[str, Any]) -> None:
    """Print the result of `prune_file`."""
    print(
        f"Of {summary['rows']} rows, kept {summary['kept']} and removed {summary['removed']}; "
        f"{summary['unscored']} could not be scored. At a false-positive rate of {summary['fpr']}, "
        f"about {summary['expected_good_lost']:.0f} of the removed rows are false positives."
    )
    if summary["cleared"]:
        print(f"Verification cleared {summary['cleared']} of {summary['flagged']} flagged rows.")
    rows = []
    for length_bin in summary["by_length"]:
        min_length, max_length = length_bin["tokens"]
        removal_rate = length_bin["removed"] / length_bin["rows"]
        rows.append([f"{min_length} to {max_length}", str(length_bin["rows"]), _format_rate(removal_rate)])
    print_table(["tokens", "rows", "removed"], rows)


def _format_rate(rate: float | None) -> str:
    return "" if rate is None else f"{rate:.1%}"
