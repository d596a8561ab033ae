"""The evaluation curve of a run: its scores at the base model and at each checkpoint."""

from collections.abc import Collection, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from rlmech.errors import UserError
from rlmech.evaluation.comparison import StoredScores, compare_paired_scores, read_scores
from rlmech.evaluation.store import EvaluationStore
from rlmech.grading import Grader
from rlmech.models.metadata import read_base_model
from rlmech.storage.atomic import write_json
from rlmech.storage.checkpoints import list_checkpoints, read_final_step, validate_saved_model
from rlmech.storage.files import DamagedFileError, convert_read_errors
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)


def list_run_models(run_directory: Path, output_directory: Path) -> dict[int, str]:
    """Return the models of `run_directory` by step: the base model at 0, each valid checkpoint, and the final model.

    Raises:
        UserError: The run has no saved model, or `output_directory` holds results other than a curve.
    """
    models_by_step = {step: str(path) for step, path in list_checkpoints(run_directory) if _is_checkpoint_valid(path)}
    if (final_step := read_final_step(run_directory)) is not None:
        models_by_step[final_step] = str(run_directory / "final")
    if not models_by_step:
        raise UserError(
            f"`checkpoints: all` needs a run with an intact checkpoint or final model; {run_directory} has neither."
        )
    if (output_directory / "summary.json").exists() and not (output_directory / "curve.png").exists():
        raise UserError(f"{output_directory} contains results other than a checkpoint curve. Choose another --out.")
    return {0: read_base_model(run_directory), **dict(sorted(models_by_step.items()))}


def _is_checkpoint_valid(checkpoint: Path) -> bool:
    try:
        validate_saved_model(checkpoint)
    except DamagedFileError as error:
        logger.warning(f"{error.summary}, so the curve omits that checkpoint.")
        return False
    return True


def save_curve(
    output_directory: Path, steps: Collection[int], benchmarks: Collection[str], grader: Grader
) -> dict[str, Any]:
    """Write summary.json and curve.png from the evaluations of `steps`, and return the summaries of `benchmarks`.

    Each is the last step's summary with a `curve`: each step's score and its paired difference from the base model.
    The curves of other benchmarks in `output_directory` are recomputed too, so that all use the current `grader`.
    """
    from rlmech.reports.plots import plot_curves

    with convert_read_errors(output_directory / "summary.json"):
        stored = EvaluationStore(output_directory).read_summary()
        steps_by_name = {name: [point["step"] for point in entry["curve"]] for name, entry in stored.items()}
    steps_by_name |= dict.fromkeys(benchmarks, sorted(steps))
    all_steps = set(chain.from_iterable(steps_by_name.values()))
    scores = {step: read_scores(get_step_store(output_directory, step), grader) for step in all_steps}
    summary = {
        name: _summarize_curve({step: scores[step][name] for step in curve_steps if name in scores[step]})
        for name, curve_steps in steps_by_name.items()
        if name in scores[0]
    }
    plot_curves({name: entry["curve"] for name, entry in summary.items()}, output_directory / "curve.png")
    write_json(output_directory / "summary.json", summary)
    return {name: summary[name] for name in benchmarks}


def get_step_store(output_directory: Path, step: int) -> EvaluationStore:
    """Return the store of the evaluation of `step`, in the curve's `output_directory`."""
    return EvaluationStore(output_directory / f"step-{step}")


def _summarize_curve(scores: Mapping[int, StoredScores]) -> dict[str, Any]:
    curve = [
        {
            "step": step,
            "accuracy": summary["accuracy"],
            "interval": summary["interval"],
            "versus_base": compare_paired_scores(scores[0].by_problem, by_problem) if step else None,
        }
        for step, (by_problem, summary) in scores.items()
    ]
    return scores[max(scores)].summary | {"curve": curve}
