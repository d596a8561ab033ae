"""A run's `report.html`: its metric curves and some scored rollouts, in one file with no scripts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rlmech.data.writers import format_yaml
from rlmech.reports.line_chart import LineChart, build_line_chart
from rlmech.reports.page import get_question_text, render_page
from rlmech.storage.files import DamagedFileError, read_json_lines
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

MAX_ROLLOUTS_PER_GROUP = 4
_TRAINING_METRICS = {
    "Response length, tokens": "completions/mean_length",
    "Fraction truncated": "completions/clipped_ratio",
    "Tool calls per response": "tools/call_frequency",
    "Fraction of tool calls that fail": "tools/failure_frequency",
    "Entropy": "entropy",
    "KL from the reference model": "kl",
}
_REWARD_DIAGNOSTICS = {
    "Fraction of the advantage": "advantage_share",
    "Correlation with length": "length_correlation",
    "Correlation with the outcome": "outcome_correlation",
}

Row = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class _RolloutGroup:
    """Some of one prompt's rollouts at one training step, in descending order of advantage."""

    step: int
    prompt: str
    answer: Any
    rollouts: list[Row]
    max_abs_advantage: float


def write_training_report(run_directory: Path, config: Row, metrics: Sequence[Row], summary: Row) -> None:
    """Write report.html into `run_directory`, with rollouts of the last and the first training step.

    Args:
        run_directory: The directory that holds `rollouts/`.
        config: The content of config.yaml, which has no secrets.
        metrics: The rows of metrics.jsonl.
        summary: The content of summary.json.
    """
    reward_names = [entry["name"] for entry in config["rewards"]]
    if config.get("environment") and metrics:  # its reward has no entry in the config
        matches = (re.fullmatch(r"rewards/([^/]+)/mean", key) for key in metrics[0])
        reward_names = list(dict.fromkeys([*reward_names, *(match[1] for match in matches if match)]))
    training_metrics = {f"{name}, mean": f"rewards/{name}/mean" for name in reward_names} | _TRAINING_METRICS
    training_lines = {title: {"": metric_name} for title, metric_name in training_metrics.items()}
    diagnostic_lines = {
        title: {name: f"rewards/{name}/{suffix}" for name in reward_names}
        for title, suffix in _REWARD_DIAGNOSTICS.items()
    }
    rollout_paths = sorted((run_directory / "rollouts").glob("step-*.jsonl"))
    groups = []
    for path in dict.fromkeys(rollout_paths[-1:] + rollout_paths[:1]):
        try:
            groups.append(_select_rollout_group(path))
        except DamagedFileError as error:
            logger.warning(f"{error.summary}, so the report does not show its rollouts.")
    render_page(
        "training.html",
        run_directory / "report.html",
        run_directory.resolve().name,
        summary=summary,
        rewards=config["rewards"],
        config=format_yaml(config),
        training_charts=_build_charts(training_lines, metrics),
        diagnostic_charts=_build_charts(diagnostic_lines, metrics),
        groups=groups,
    )


def _build_charts(lines_by_title: Mapping[str, Mapping[str, str]], metrics: Sequence[Row]) -> list[LineChart]:
    charts = [build_line_chart(title, metric_names, metrics) for title, metric_names in lines_by_title.items()]
    return [chart for chart in charts if chart is not None]


def _compute_mean_advantage(rollout: Row) -> float:
    return float(np.mean(rollout["step_advantages"]))


def _select_rollout_group(path: Path) -> _RolloutGroup:
    """Select the group in `path` whose advantages vary most, and its rollouts at evenly spaced ranks."""
    groups = [list(rows) for _, rows in groupby(read_json_lines(path), key=lambda row: row["group"])]
    if not groups:
        raise DamagedFileError(path, "it is empty")
    group = max(groups, key=lambda rows: np.std([_compute_mean_advantage(row) for row in rows]))
    group.sort(key=_compute_mean_advantage, reverse=True)
    indices = np.unique(np.linspace(0, len(group) - 1, MAX_ROLLOUTS_PER_GROUP).round().astype(int))
    rollouts: list[Row] = [group[index] for index in indices]
    return _RolloutGroup(
        step=int(path.stem.removeprefix("step-")),
        prompt=get_question_text(group[0]["prompt"]),
        answer=group[0]["answer"],
        rollouts=rollouts,
        max_abs_advantage=max(abs(value) for row in rollouts for value in row["step_advantages"]) or 1,
    )
