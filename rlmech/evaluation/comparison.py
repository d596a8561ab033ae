"""Comparison of two evaluations, paired by problem."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rlmech.errors import UserError
from rlmech.evaluation.results import read_results
from rlmech.evaluation.resumption import diff_settings, has_known_weights
from rlmech.evaluation.scoring import compute_problem_scores, summarize_accuracy
from rlmech.evaluation.store import EvaluationStore
from rlmech.grading import Grader
from rlmech.statistics.intervals import estimate_difference
from rlmech.storage.manifest import EVALUATION
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)


class StoredScores(NamedTuple):
    by_problem: dict[str, float]
    summary: dict[str, Any]


def compare(a: Path, b: Path, plot: Path | None = None) -> dict[str, Any]:
    """Compare two evaluations on each benchmark that both have finished.

    Args:
        a: The output directory of evaluation A, the baseline.
        b: The output directory of evaluation B.
        plot: The path of a chart to write, if any.

    Returns:
        For each benchmark: both accuracies, B minus A with its interval, and the settings that differ.
    """
    store_a = _open_finished_store(Path(a))
    store_b = _open_finished_store(Path(b))
    with Grader() as grader:
        scores_a = read_scores(store_a, grader)
        scores_b = read_scores(store_b, grader)
    shared_names = [name for name in scores_a if name in scores_b]
    if not shared_names:
        raise UserError(
            f"The evaluations have no benchmark in common: {a} has {', '.join(scores_a)} and {b} has "
            f"{', '.join(scores_b)}."
        )
    if unshared_names := sorted(scores_a.keys() ^ scores_b.keys()):
        logger.warning(f"Skipped the benchmarks that only one evaluation has finished: {', '.join(unshared_names)}.")
    results = {}
    for name in shared_names:
        ids_a, ids_b = scores_a[name].by_problem.keys(), scores_b[name].by_problem.keys()
        if ids_a != ids_b:
            raise UserError(
                f"The two evaluations of {name} are of different problems: {a} has {len(ids_a)}, {b} has "
                f"{len(ids_b)}, and {len(ids_a & ids_b)} are in both. Use the same `data` and `limit`."
            )
        results[name] = _compare_benchmark(scores_a[name], scores_b[name])
    if plot:
        from rlmech.reports.plots import plot_comparison

        plot_comparison(results, (str(a), str(b)), Path(plot))
    return results


def _compare_benchmark(a: StoredScores, b: StoredScores) -> dict[str, Any]:
    settings_a, settings_b = a.summary["settings"], b.summary["settings"]
    are_weights_known = has_known_weights(settings_a) and has_known_weights(settings_b)
    return {
        "a": summarize_accuracy(a.by_problem.values()) | _describe_evaluation(a.summary),
        "b": summarize_accuracy(b.by_problem.values()) | _describe_evaluation(b.summary),
        **compare_paired_scores(a.by_problem, b.by_problem),
        "same_weights": are_weights_known and settings_a["weights"] == settings_b["weights"],
        "settings_that_differ": diff_settings(settings_a, settings_b, ("model", "weights", "data", "limit")),
    }


def compare_paired_scores(a: Mapping[str, float], b: Mapping[str, float]) -> dict[str, Any]:
    """Estimate `b` minus `a`, which map the same problem ids to scores.

    Pairing removes the variance of problem difficulty, which is most of each score's variance.
    """
    differences = [b[problem_id] - a[problem_id] for problem_id in a]
    estimate = estimate_difference(differences)
    assert estimate.interval is not None
    low, high = estimate.interval
    return {
        **estimate.to_dict("difference"),
        "verdict": "B is better" if low > 0 else "B is worse" if high < 0 else "no clear difference",
        "problems": len(differences),
        "better_on": sum(difference > 0 for difference in differences),
        "worse_on": sum(difference < 0 for difference in differences),
    }


def read_scores(store: EvaluationStore, grader: Grader) -> dict[str, StoredScores]:
    """Read each finished benchmark's scores under the current grader. Nothing is written."""
    results = read_results(store, grader)
    return {result.name: StoredScores(compute_problem_scores(result.samples), result.summary) for result in results}


def _describe_evaluation(summary: Mapping[str, Any]) -> dict[str, Any]:
    caveats = {key: summary.get(key) for key in ("refused", "grade_errors", "training_overlap")}
    return {"model": summary["settings"]["model"], **caveats}


def _open_finished_store(path: Path) -> EvaluationStore:
    store = EvaluationStore(path)
    if (path / "step-0").is_dir():
        raise UserError(
            f"{path} contains evaluations of several checkpoints. Compare one of its steps, such as {path / 'step-0'}."
        )
    if not EVALUATION.exists_in(path):
        raise UserError(f"{path} contains no evaluation. Pass the directory that `rlmech eval --out` wrote.")
    if not (store.read_settings() and (store.samples_file.exists() or store.summary_file.exists())):
        raise UserError(f"The evaluation in {path} has not finished. Run its command again to resume it.")
    return store
