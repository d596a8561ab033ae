"""Validation that the samples in an output directory can be reused by the requested evaluation."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlmech.errors import UserError
from rlmech.evaluation.benchmarks import strip_repetition_suffix
from rlmech.evaluation.store import EvaluationStore, Settings
from rlmech.evaluation.task import Task
from rlmech.utils.dicts import diff_dicts

# Recorded, but allowed to change: `weights` and `problems` hash the content, and other graders' samples are regraded.
INFORMATIONAL_KEYS = ("model", "data", "versions", "grader_version")
GENERATION_KEYS = ("chat_template_kwargs", "stop_strings")  # absent from format 1, which means empty


def diff_settings(first: Settings, second: Settings, ignored_keys: Iterable[str]) -> dict[str, tuple[Any, Any]]:
    """Return the values of each setting that differs.

    >>> diff_settings({"seed": 0}, {"seed": 1, "stop_strings": []}, ignored_keys=())
    {'seed': (0, 1)}
    """
    changes = diff_dicts(first, second, ignore=tuple(ignored_keys))
    return {key: values for key, values in changes.items() if key not in GENERATION_KEYS or any(values)}


def has_known_weights(settings: Settings) -> bool:
    """Return whether `weights` identifies the sampled weights.

    A server's never does: its files may be replaced after it loads them, and a trainer may update it in memory.
    """
    return "server" not in settings


def prepare_directory(
    store: EvaluationStore,
    tasks: Sequence[Task],
    requested: Mapping[str, Settings],
    *,
    archive_conflicts: bool,
    reuse_samples: bool,
) -> None:
    """Record the `requested` settings of each task, after checking the samples that `store` already holds.

    Args:
        store: The output directory's store.
        tasks: The benchmarks to evaluate.
        requested: The settings of each, by name.
        archive_conflicts: Whether samples that cannot be reused are archived. Otherwise they raise `UserError`.
        reuse_samples: Whether to reuse samples from a server whose weights are not known.
    """
    stored = store.read_started_settings()
    for task in tasks:
        if task.name in stored and _has_superseded_problem_set(store, task, stored[task.name]):
            stored[task.name] = stored[task.name] | {"problems": requested[task.name]["problems"]}
    reason = _find_conflict(stored, requested)
    fix = "Choose another directory, or restore the settings to resume."
    unverified_names = [name for name in requested if name in stored and not has_known_weights(stored[name])]
    if reason is None and unverified_names and not reuse_samples:
        reason = f"samples of {unverified_names[0]} from a server whose weights may have changed since"
        fix = "Add --reuse-samples (`reuse_samples`) if it serves the same weights, or choose another directory."
    if reason is not None:
        if not archive_conflicts:
            raise UserError(f"{store.path} holds {reason}. {fix}")
        store.archive_results(reason)
    # A started benchmark keeps its stored settings until it is scored, so that they always describe samples.jsonl.
    store.write_settings({**requested, **store.read_started_settings()})


def _has_superseded_problem_set(store: EvaluationStore, task: Task, stored: Settings) -> bool:
    """Return whether another grader version selected the stored problems, and all sampled ones are in `task`'s source.

    That version may have kept repeated problems, or gold answers that are now unreadable, so its hash can differ.
    """
    if stored.get("grader_version") == task.settings["grader_version"]:
        return False
    sampled_ids = {strip_repetition_suffix(problem_id) for problem_id, _ in store.read_samples(task.name)}
    return sampled_ids <= task.source_ids


def _find_conflict(stored: Mapping[str, Settings], requested: Mapping[str, Settings]) -> str | None:
    """Describe the first conflict between `stored` and `requested`, or return None.

    A directory holds one model, and one set of settings for each benchmark.
    """
    weights = next(iter(requested.values()))["weights"]
    for name, old in stored.items():
        new = requested.get(name, old | {"weights": weights})
        if changes := diff_settings(old, new, INFORMATIONAL_KEYS):
            description = "; ".join(
                f"{key}: {old_value!r}, now {new_value!r}" for key, (old_value, new_value) in changes.items()
            )
            return f"a different evaluation of {name} ({description})"
    return None
