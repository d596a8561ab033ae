"""The trainer callback that updates the progress bar and writes `metrics.jsonl` and `rollouts/`."""

import json
import math
from typing import Any

from rich.progress import Progress
from transformers import TrainerCallback, TrainerState

from rlmech.data.writers import write_rows
from rlmech.runs.run_directory import RunDirectory
from rlmech.training.arguments import MechGRPOConfig
from rlmech.training.scored_batch import ScoredGenerationBatch
from rlmech.training.trainer import MechGRPOTrainer
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

TRUNCATION_WARNING_RATE = 0.25


class RunProgressCallback(TrainerCallback):
    """Record each training step in `run_directory` and show it in `progress_bar`.

    `max_tokens_setting` is the config key that limits the response length, which the truncation warning names.
    """

    def __init__(
        self, trainer: MechGRPOTrainer, run_directory: RunDirectory, progress_bar: Progress, max_tokens_setting: str
    ) -> None:
        self._trainer = trainer
        self._run_directory = run_directory
        self._progress_bar = progress_bar
        self._max_tokens_setting = max_tokens_setting
        self._last_gathered_batch: ScoredGenerationBatch | None = None
        self._pending_records: list[dict[str, Any]] = []
        self._has_warned_of_truncation = False
        self._has_warned_of_single_steps = False

    def on_train_begin(self, args: MechGRPOConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        self._task_id = self._progress_bar.add_task("Training", total=state.max_steps, completed=state.global_step)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._gather_new_records()

    def on_step_end(self, args: MechGRPOConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        self._gather_new_records()
        if self._pending_records and state.is_world_process_zero:
            write_rows(self._run_directory.get_rollouts_path(state.global_step), self._pending_records)
            self._warn_of_single_steps(state.global_step)
        self._pending_records = []
        self._progress_bar.update(self._task_id, completed=state.global_step)

    def on_log(self, args: MechGRPOConfig, state: TrainerState, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" not in logs or not state.is_world_process_zero:  # the end-of-training totals have no `loss`
            return
        metrics = {key: value if value is None or math.isfinite(value) else None for key, value in logs.items()}
        with self._run_directory.metrics_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": state.global_step, **metrics}) + "\n")
        if metrics.get("reward") is not None:
            self._show_status(state, metrics)
        self._warn_of_truncation(args, state.global_step, metrics.get("completions/clipped_ratio") or 0)

    def _gather_new_records(self) -> None:
        """Gather the rollout records of all ranks, once per generation batch."""
        batch = self._trainer.scored_batch
        if batch is not self._last_gathered_batch:
            self._last_gathered_batch = batch
            self._pending_records += batch.gather_records()

    def _show_status(self, state: TrainerState, metrics: dict[str, Any]) -> None:
        status = f"reward {metrics['reward']:.2f}, {metrics['completions/mean_length']:.0f} tokens"
        self._progress_bar.update(self._task_id, description=f"Training: {status}")
        if remaining_seconds := self._progress_bar.tasks[self._task_id].time_remaining:
            status += f", {remaining_seconds:.0f} s left"
        if not self._progress_bar.console.is_terminal:
            logger.info(f"Step {state.global_step}/{state.max_steps}: {status}")

    def _warn_of_truncation(self, args: MechGRPOConfig, step: int, truncation_rate: float) -> None:
        if self._has_warned_of_truncation or truncation_rate <= TRUNCATION_WARNING_RATE:
            return
        self._has_warned_of_truncation = True
        treatment = "excluded from the loss" if args.mask_truncated_completions else "graded and trained on unchanged"
        logger.warning(
            f"{truncation_rate:.0%} of step {step}'s responses were truncated at {args.max_completion_length} "
            f"tokens. They are {treatment}. If this persists, raise `{self._max_tokens_setting}`."
        )

    def _warn_of_single_steps(self, step: int) -> None:
        """Warn once if most responses have one reasoning step, which makes a step reward a response reward."""
        names = [reward.name for reward in self._trainer.rewards if reward.per == "step" and reward.weight]
        response_count = len(self._pending_records)
        single_step_count = sum(len(record["steps"]) <= 1 for record in self._pending_records)
        if self._has_warned_of_single_steps or not names or single_step_count <= response_count / 2:
            return
        self._has_warned_of_single_steps = True
        rule = self._trainer.step_rule
        fix = "Prompt for longer reasoning" if rule == "sentence" else "Set `steps: sentence`"
        logger.warning(
            f"{single_step_count} of the {response_count} responses of training step {step} have one step under "
            f"`steps: {rule}`, so {names[0]!r} acts on them as a response reward. {fix} to score steps separately."
        )
