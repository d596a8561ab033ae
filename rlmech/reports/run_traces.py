"""Reads a training run's rollouts as the viewer's traces."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlmech.errors import UserError
from rlmech.reports.traces import REASONING_SCORE, Trace, build_rollout_trace
from rlmech.storage.checkpoints import list_checkpoints, read_checkpoint_manifest
from rlmech.storage.files import DamagedFileError, convert_read_errors, read_json_lines, read_yaml
from rlmech.storage.manifest import RUN

_ROLLOUTS_PATTERN = "rollouts/step-*.jsonl"


class RunTraceReader:
    """The rollouts of the run in `directory`, or in its one subdirectory with rollouts, as an RLFR run has."""

    def __init__(self, directory: Path) -> None:
        run_directory = _find_run_directory(directory)
        reward = _read_reasoning_score_config(run_directory)
        self.rollout_paths = sorted(run_directory.glob(_ROLLOUTS_PATTERN))
        self._reward_name = reward.get("name")
        self._threshold = _read_overthinking_threshold(run_directory, reward)

    def select_evenly_spaced_paths(self, max_trace_count: int) -> list[Path]:
        """Select as many complete training steps as `max_trace_count` allows, from the first to the last."""
        traces_per_step = max(1, sum(1 for _ in self.read_traces(self.rollout_paths[-1:])))
        step_count = min(len(self.rollout_paths), max(1, max_trace_count // traces_per_step))
        indices = np.linspace(len(self.rollout_paths) - 1, 0, step_count).round().astype(int)
        return [self.rollout_paths[index] for index in np.unique(indices)]

    def read_traces(self, paths: Iterable[Path]) -> Iterator[Trace]:
        """Yield a trace for each rollout in `paths`, which are some of `rollout_paths`."""
        for path in paths:
            with convert_read_errors(path):
                step = int(path.stem.removeprefix("step-"))
                yield from (build_rollout_trace(row, step, self._reward_name) for row in read_json_lines(path))

    def add_step_marks(self, traces: Sequence[Trace]) -> None:
        """Mark the shallow and overthinking steps of `traces`, with the run's threshold τ.

        Before the run's first checkpoint, τ is computed again from the rollouts of the first training step.
        """
        scored_traces = [trace for trace in traces if REASONING_SCORE in trace.step_series]
        if not scored_traces:
            return
        from rlmech.statistics.step_scores import classify_steps, compute_overthinking_threshold  # imports torch

        first_step_scores = map(_get_reasoning_scores, self.read_traces(self.rollout_paths[:1]))
        threshold = self._threshold or compute_overthinking_threshold(first_step_scores)
        if threshold is None:
            return
        for trace in scored_traces:
            trace.threshold = threshold
            trace.marks = classify_steps(_get_reasoning_scores(trace), threshold)


def _get_reasoning_scores(trace: Trace) -> np.ndarray:
    return np.array(trace.step_series.get(REASONING_SCORE, []), dtype=float)


def _find_run_directory(directory: Path) -> Path:
    candidates = [path for path in [directory, *sorted(directory.glob("*/"))] if any(path.glob(_ROLLOUTS_PATTERN))]
    if not candidates:
        raise UserError(f"{directory} has no rollouts/. Pass a run with a completed step, an evaluation or a file.")
    if len(candidates) > 1 and candidates[0] != directory:
        raise UserError(f"{directory} contains several runs. Pass one of them, such as {candidates[0]}.")
    return candidates[0]


def _read_reasoning_score_config(run_directory: Path) -> dict[str, Any]:
    """Return the run's `reasoning_score` entry of `rewards:`, or an empty mapping if it has none."""
    config_path = run_directory / RUN.manifest_name
    if not config_path.exists():
        return {"name": "reasoning_score"}
    with convert_read_errors(config_path):
        config = read_yaml(config_path)
        RUN.validate_header(config["provenance"], config_path)
        return next((entry for entry in config["rewards"] if entry["type"] == "reasoning_score"), {})


def _read_overthinking_threshold(run_directory: Path, reward: Mapping[str, Any]) -> float | None:
    """Return τ from the run's checkpoints, or else from the config entry `reward`."""
    states = []
    for _, checkpoint in list_checkpoints(run_directory):
        with suppress(DamagedFileError):  # every checkpoint holds the same τ, and `add_step_marks` can compute it
            states.append(read_checkpoint_manifest(checkpoint).get("rewards", {}).get(reward.get("name"), {}))
    return next((state["threshold"] for state in [*states, reward] if state.get("threshold")), None)
