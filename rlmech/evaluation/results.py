"""The finished results of an evaluation directory, validated and graded by the current grader."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from rlmech.errors import UserError
from rlmech.evaluation.benchmarks import get_repetition_key, hash_problem_ids, strip_repetition_suffix
from rlmech.evaluation.scoring import grade_samples, group_samples, summarize_samples
from rlmech.evaluation.store import EvaluationStore, Sample, Settings, get_sample_key
from rlmech.grading import GRADER_VERSION, Grader
from rlmech.storage.files import DamagedFileError
from rlmech.storage.manifest import EVALUATION
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class BenchmarkResult:
    name: str
    samples: list[Sample]
    summary: dict[str, Any]  # the benchmark's entry of summary.json
    is_regraded: bool  # whether it differs from the files, which another grader version wrote


def read_results(
    store: EvaluationStore, grader: Grader, skipped_names: Collection[str] = ()
) -> Iterator[BenchmarkResult]:
    """Yield each finished benchmark except `skipped_names`. Another grader version's samples are regraded in memory."""
    settings = store.read_started_settings()
    summaries = store.read_summary()
    selected_samples = (sample for sample in store.read_graded_samples() if sample["benchmark"] not in skipped_names)
    samples_by_name = group_samples(selected_samples, "benchmark")
    for name in dict.fromkeys([*summaries, *samples_by_name]):
        if name in skipped_names:
            continue
        samples = samples_by_name.get(name, [])
        if not samples or not _is_complete(samples, settings[name]):
            raise DamagedFileError(store.samples_file, f"its {len(samples)} samples of {name} are incomplete")
        if name in summaries and settings[name].get("grader_version") == GRADER_VERSION:
            yield BenchmarkResult(name, samples, summaries[name], is_regraded=False)
        else:
            logger.info(f"{name}: regrading the samples in {store.path} with grader version {GRADER_VERSION}.")
            yield _regrade_samples(name, samples, summaries.get(name, {}) | {"settings": settings[name]}, grader)


def _is_complete(samples: list[Sample], settings: Settings) -> bool:
    """Return whether `samples` has exactly the problems and the sample indices that `settings` records."""
    problem_ids = {sample["problem"] for sample in samples}
    expected_keys = [(problem_id, index) for problem_id in sorted(problem_ids) for index in range(settings["samples"])]
    return (
        hash_problem_ids(problem_ids) == settings["problems"] and sorted(map(get_sample_key, samples)) == expected_keys
    )


def _regrade_samples(name: str, samples: list[Sample], summary: dict[str, Any], grader: Grader) -> BenchmarkResult:
    """Select the problems as `load_task` does, without repeated ones and unreadable gold answers, and grade them."""
    problems = group_samples(samples, "problem")
    distinct_problems: dict[tuple[str, str | None], list[Sample]] = {}
    for problem_id, group in problems.items():
        prompt = group[0]["prompt"] or strip_repetition_suffix(problem_id)  # GPQA's questions are not stored
        distinct_problems.setdefault(get_repetition_key(prompt, group[0]["answer"]), group)
    readable = grader.validate_golds([answer for _, answer in distinct_problems])
    groups = [group for group, is_readable in zip(distinct_problems.values(), readable, strict=True) if is_readable]
    if not groups:
        raise UserError(f"{name} cannot be regraded, because none of its gold answers can be read.")
    samples = [sample for group in groups for sample in group]
    samples = grade_samples(samples, [sample["prompt"] for sample in samples], grader)
    problems_hash = hash_problem_ids(group[0]["problem"] for group in groups)
    changes = {
        "unreadable": summary.get("unreadable", 0) + len(distinct_problems) - len(groups),
        "repeated": summary.get("repeated", 0) + len(problems) - len(distinct_problems),
        "training_overlap": summary.get("training_overlap"),
        "settings": summary["settings"] | {"problems": problems_hash, "grader_version": GRADER_VERSION},
        "format": EVALUATION.format,
    }
    return BenchmarkResult(name, samples, summarize_samples(samples, grader.are_equivalent) | changes, is_regraded=True)
