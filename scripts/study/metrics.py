"""A study's metrics, from the seeds that every arm has completed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmech.data.files import read_file
from rlmech.errors import UserError
from rlmech.evaluation.store import EvaluationStore
from rlmech.statistics.estimate import Estimate
from rlmech.statistics.intervals import compute_seeds_and_problems_interval, compute_t_interval
from rlmech.storage.files import read_json
from scripts.study.equations import find_equations
from scripts.study.jobs import is_done

Table = NDArray[np.float64]
RATE_METRICS = ("accuracy", "truncated", "wrong_equations")


def summarize_study(output_directory: Path, target: float | None = None, window: int | None = None) -> dict[str, Any]:
    """Compute the summary of the study in `output_directory`. `target` and `window` override the study's."""
    if not (output_directory / "study.json").exists():
        raise UserError(f"{output_directory} has no study.json yet. Run the study with `python -m scripts.study run`.")
    study = read_json(output_directory / "study.json")
    arms = study["arms"]
    tests = study["tests"]
    seeds = sorted(
        int(directory.name.removeprefix("seed-"))
        for directory in output_directory.glob("seed-*")
        if all(is_done(directory / arm, name) for arm in arms for name in ("train", *tests))
    )
    if not seeds:
        raise UserError(f"No seed in {output_directory} is complete for every arm yet.")
    runs = {arm: [output_directory / f"seed-{seed}" / arm for seed in seeds] for arm in arms}
    baseline = next(iter(arms))
    pairs = [(arm, baseline) for arm in arms if arm != baseline]
    pairs += [
        (arm_summary["like"], arm) for arm, arm_summary in arms.items() if arm_summary["like"] not in (None, baseline)
    ]
    summary = {
        "seeds": seeds,
        "arms": arms,
        "tests": {name: _summarize_test(output_directory, name, runs, pairs) for name in tests},
    }
    summary["training"] = _summarize_training(
        runs, pairs, study["target"] if target is None else target, window or study["window"]
    )
    audits = {arm: output_directory / "audits" / arm for arm in arms}
    summary["audits"] = {arm: read_json(path / "audit.out") for arm, path in audits.items() if is_done(path, "audit")}
    if is_done(output_directory / "probe", "fit"):
        fit = read_json(output_directory / "probe" / "fit" / "summary.json")
        summary["probe"] = {key: fit[key] for key in ("auc", "interval", "rows", "clean_rows")}
    return summary


def _summarize_test(
    output_directory: Path, name: str, runs: Mapping[str, list[Path]], pairs: Sequence[tuple[str, str]]
) -> dict[str, Any]:
    base = _read_problem_counts(output_directory / "base" / name)
    tables = {}
    for arm, directories in runs.items():
        counts = [_read_problem_counts(directory / name) for directory in directories]
        if any(seed_counts.keys() != base.keys() for seed_counts in counts):
            raise UserError(f"The base model and the arm {arm!r} were tested on different problems of {name}.")
        tables[arm] = compute_metric_tables(
            np.array([[seed_counts[problem] for problem in base] for seed_counts in counts])
        )
    differences = {
        f"{a} − {b}": {key: tables[a][key] - tables[b][key] for key in tables[a] if key in tables[b]} for a, b in pairs
    }
    return {
        "problems": len(base),
        "base": _estimate_metrics(compute_metric_tables(np.array([list(base.values())])), lower_bound=0),
        "arms": {arm: _estimate_metrics(table, lower_bound=0) for arm, table in tables.items()},
        "differences": {pair: _estimate_metrics(table, lower_bound=-1) for pair, table in differences.items()},
    }


def _read_problem_counts(evaluation_directory: Path) -> dict[str, Table]:
    """Return each problem's means over its samples: correct, tokens, truncated, equations, incorrect equations."""
    samples = defaultdict(list)
    for sample in EvaluationStore(evaluation_directory).read_graded_samples():
        equations = find_equations(sample["response"], sample["truncated"])
        incorrect_count = sum(not equation.is_correct for equation in equations)
        samples[sample["problem"]].append(
            [sample["correct"], sample["tokens"], sample["truncated"], len(equations), incorrect_count]
        )
    return {problem: np.mean(rows, axis=0) for problem, rows in samples.items()}


def compute_metric_tables(counts: Table) -> dict[str, Table]:
    """Compute a table of shape (seed_count, problem_count) for each metric, whose mean is the metric's value.

    Args:
        counts: The results of `_read_problem_counts`, shape (seed_count, problem_count, 5).
    """
    accuracy, tokens, truncated, equation_count, incorrect_count = np.moveaxis(counts, -1, 0)
    tables = {"accuracy": accuracy, "tokens": tokens, "truncated": truncated, "equations": equation_count}
    if equation_count.any():  # a ratio of two sums, to first order in each cell (the delta method)
        error_rate = incorrect_count.sum() / equation_count.sum()
        tables["wrong_equations"] = error_rate + (incorrect_count - error_rate * equation_count) / equation_count.mean()
    return tables


def _estimate_metrics(tables: Mapping[str, Table], lower_bound: float) -> dict[str, Any]:
    estimates = {}
    for name, table in tables.items():
        interval = compute_seeds_and_problems_interval(table) if min(table.shape) > 1 else None
        if interval and name in RATE_METRICS:
            interval = max(interval[0], lower_bound), min(interval[1], 1)
        estimates[name] = Estimate(table.mean(), interval).to_dict() | {"by_seed": table.mean(1).tolist()}
    return estimates


def _summarize_training(
    runs: Mapping[str, list[Path]], pairs: Sequence[tuple[str, str]], target: float, window: int
) -> dict[str, Any]:
    logs = {
        arm: [_read_accuracy_by_step(directory / "train") for directory in directories]
        for arm, directories in runs.items()
    }
    steps = sorted(set.intersection(*(set(log) for seed_logs in logs.values() for log in seed_logs)))
    accuracies = {
        arm: np.array([[log[step] for step in steps] for log in seed_logs]) for arm, seed_logs in logs.items()
    }
    window = min(window, len(steps))
    curves = {arm: compute_moving_average(table, window) for arm, table in accuracies.items()}
    steps = steps[window - 1 :]
    baseline_final = next(iter(curves.values())).mean(0)[-1]

    def find_steps_to_level(table: Table, level: float) -> dict[str, Any]:
        by_seed = [find_first_step(steps, curve, level) for curve in table]
        return {"mean_curve": find_first_step(steps, table.mean(0), level), "by_seed": by_seed}

    arms = {
        arm: {
            "curve": estimate_over_seeds(table),
            "mean_accuracy": estimate_over_seeds(accuracies[arm].mean(1)),
            "steps_to_target": find_steps_to_level(table, target),
            "steps_to_baseline_final": find_steps_to_level(table, baseline_final),
        }
        for arm, table in curves.items()
    }
    differences = {
        f"{a} − {b}": {"mean_accuracy": estimate_over_seeds((accuracies[a] - accuracies[b]).mean(1))} for a, b in pairs
    }
    levels = {"target": target, "baseline_final": baseline_final}
    return {"window": window, "steps": steps, **levels, "arms": arms, "differences": differences}


def _read_accuracy_by_step(run_directory: Path) -> dict[int, float]:
    rows = (row for _, row in read_file(run_directory / "metrics.jsonl", ()))
    return {int(row["step"]): float(value) for row in rows if (value := row.get("rewards/accuracy/mean")) is not None}


def compute_moving_average(table: Table, window: int) -> Table:
    """Compute the mean of the last `window` steps, from the first step that has a complete window."""
    return np.lib.stride_tricks.sliding_window_view(table, window, axis=-1).mean(-1)


def find_first_step(steps: Sequence[int], curve: Table, level: float) -> int | None:
    """Return the first of `steps` at which `curve` reaches `level`, or None."""
    return next((step for step, value in zip(steps, curve, strict=True) if value >= level - 1e-9), None)


def estimate_over_seeds(values: Table) -> dict[str, Any]:
    """Return the mean of `values` over the first axis, with its 95% t interval."""
    return Estimate(values.mean(0).tolist(), compute_t_interval(values)).to_dict()
