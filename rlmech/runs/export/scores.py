"""The stored scores that were measured on the weights to export."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from transformers import PreTrainedModel

from rlmech.errors import UserError
from rlmech.evaluation.results import read_results
from rlmech.evaluation.resumption import has_known_weights
from rlmech.evaluation.store import EvaluationStore
from rlmech.grading import Grader
from rlmech.models.fingerprint import hash_parameters
from rlmech.runs.export.source import ExportSource
from rlmech.runs.run_directory import RunDirectory
from rlmech.statistics.estimate import Estimate
from rlmech.storage.checkpoints import hash_weight_files
from rlmech.storage.files import convert_read_errors, read_json
from rlmech.storage.manifest import EVALUATION
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

_RLFR_METRICS = {
    "policy": "Reduction in false claims, by the policy alone",
    "overall": "Reduction in false claims, with rlmech's monitor",
    "net": "Net reduction in false claims, with rlmech's monitor",
    "true_claims_kept": "True claims kept, with rlmech's monitor",
}


@dataclass(frozen=True, kw_only=True)
class Score:
    """A row of the model card's table."""

    dataset: str
    metric: str
    estimate: Estimate
    problem_count: int | None = None


def collect_scores(source: ExportSource, policy: PreTrainedModel, evaluations: Sequence[Path]) -> list[Score]:
    """Return the scores of `source` in its run directory and in `evaluations`.

    Args:
        source: The saved model.
        policy: That model, loaded in the run's dtype and not yet merged.
        evaluations: Evaluation directories or curves. One that is of other weights is an error.
    """

    @cache
    def hash_policy(dtype: str) -> str:
        return hash_parameters(policy if dtype == source.dtype else source.load_policy(dtype)[0])

    scores = [*_read_holdout_scores(source), *_read_rlfr_scores(source)]
    run_evaluation = source.run_directory / "eval"
    benchmark_scores = list(_read_benchmark_scores(run_evaluation, source.step, hash_policy))
    if run_evaluation.is_dir() and not benchmark_scores:
        logger.warning(f"{run_evaluation} is not known to be of {source.directory}, so the model card omits it.")
    for directory in evaluations:
        if not (added_scores := list(_read_benchmark_scores(directory, source.step, hash_policy))):
            raise UserError(
                f"--evaluation {directory} has no finished benchmark of the weights in {source.directory}. "
                "Evaluate that model with `rlmech eval`, without --server."
            )
        benchmark_scores += [score for score in added_scores if score not in benchmark_scores]
    return scores + benchmark_scores


def _read_holdout_scores(source: ExportSource) -> Iterator[Score]:
    directory = RunDirectory(source.run_directory)
    summary = directory.read_summary()
    holdout = summary.get("holdout", {})
    if "after" not in holdout or summary.get("steps") != source.step:
        return
    with convert_read_errors(directory.summary_path):
        for phase in ("before", "after"):
            yield Score(
                dataset="holdout",
                metric=f"Accuracy {phase} training",
                estimate=Estimate(holdout[phase], holdout[f"{phase}_interval"]),
                problem_count=holdout["problems"],
            )


def _read_rlfr_scores(source: ExportSource) -> Iterator[Score]:
    rlfr_directory = source.run_directory.resolve().parent
    stage_path, summary_path = rlfr_directory / "stages/eval-trained.json", rlfr_directory / "summary.json"
    if not (stage_path.exists() and summary_path.exists()):
        return
    with convert_read_errors(stage_path):
        evaluated_hash = read_json(stage_path)["inputs"]["policy"]
    summary = read_json(summary_path)
    if "systems" not in summary or evaluated_hash != hash_weight_files(source.directory):
        return
    with convert_read_errors(summary_path):
        for key, title in _RLFR_METRICS.items():
            metric = summary["systems"]["RLFR"][key]
            yield Score(dataset="RLFR test split", metric=title, estimate=Estimate(metric["value"], metric["interval"]))


def _read_benchmark_scores(directory: Path, step: int, hash_policy: Callable[[str], str]) -> Iterator[Score]:
    """Yield the benchmarks of the evaluation or curve `directory` whose `weights` are the policy's, in their dtype."""
    store = EvaluationStore(directory if EVALUATION.exists_in(directory) else directory / f"step-{step}")
    settings_by_name = store.read_settings()
    skipped_names = [
        name
        for name, settings in settings_by_name.items()
        if not has_known_weights(settings) or settings["weights"] != hash_policy(settings["dtype"])
    ]
    if len(skipped_names) == len(settings_by_name):
        return
    with Grader() as grader:
        for result in read_results(store, grader, skipped_names):
            settings = settings_by_name[result.name]
            yield Score(
                dataset=result.name,
                metric=f"Accuracy (samples per problem: {settings['samples']:d}, temperature: "
                f"{settings['temperature']:g}, maximum tokens: {settings['max_tokens']:d})",
                estimate=Estimate(result.summary["accuracy"], result.summary["interval"]),
                problem_count=result.summary["problems"],
            )
