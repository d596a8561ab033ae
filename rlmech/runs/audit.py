"""`rlmech audit`: evaluates a config's rewards on responses that the untrained model generates."""

from collections.abc import Sequence
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from rlmech.config.commands import DEFAULT_AUDIT_PROMPT_COUNT
from rlmech.config.run import Config
from rlmech.distributed.context import DistributedContext
from rlmech.errors import UserError, suggest_closest_name
from rlmech.grading import Grader
from rlmech.runs.inputs import load_inputs
from rlmech.runs.resolution import ResolvedConfig
from rlmech.runs.reward_metrics import compute_reward_metrics
from rlmech.runs.run import build_trainer
from rlmech.training.dataset import Rows
from rlmech.training.trainer import MechGRPOTrainer
from rlmech.utils.logging import create_progress_bar
from rlmech.utils.process_settings import configure_process


class _AuditTrainer(MechGRPOTrainer):
    """A trainer whose `prediction_step` generates and scores a batch as training does, and skips the loss."""

    def compute_loss(self, *_: Any, **__: Any) -> torch.Tensor:
        return torch.zeros(())


def audit_rewards(
    config: Config,
    prompt_count: int = DEFAULT_AUDIT_PROMPT_COUNT,
    truth_reward: str | None = None,
    *,
    context: DistributedContext | None = None,
) -> dict[str, Any]:
    """Compute each reward's metrics on one group per prompt. Nothing is trained or written. Call it on every rank.

    Args:
        config: The result of `load_config`.
        prompt_count: The number of training prompts to sample.
        truth_reward: The name of a reward that is above 0 for a correct response. By default, a response is graded
            against the data's `answer`.
        context: The ranks that generate. By default, the launcher's.

    Returns:
        The output of `rlmech audit --json`.
    """
    configure_process()
    reward_names = [entry["name"] for entry in config.rewards]
    if not config.environment:  # the name of its reward is known only once the trainer exists
        _validate_truth_reward(truth_reward, reward_names)
    if prompt_count < 1:
        raise UserError(f"--prompts must be at least 1, not {prompt_count}.")
    with TemporaryDirectory() as temporary_directory:
        overrides = {"output_dir": temporary_directory, "report_to": "none", "num_generations_eval": None}
        resolved = ResolvedConfig(config.model_copy(update={"trainer": config.trainer | overrides}), _AuditTrainer)
        context = context or DistributedContext.from_launcher()
        records = _generate_records(resolved, prompt_count, truth_reward, context)
    weights = dict(zip(reward_names, resolved.reward_weights, strict=True))
    num_generations = resolved.args.num_generations

    def group_by_prompt(values: Sequence[Any]) -> np.ndarray:
        return np.array(values, dtype=float).reshape(-1, num_generations)  # None becomes NaN

    correct = group_by_prompt(_grade_records(records, truth_reward))
    lengths = group_by_prompt([record["tokens"] for record in records])
    rewards = {}
    for name in records[0]["rewards"]:
        weight = weights.get(name, 1.0)  # TRL's weight for an environment's reward
        scores = group_by_prompt([record["rewards"][name] for record in records])
        metrics = compute_reward_metrics(-scores if weight < 0 else scores, correct, lengths)
        rewards[name] = {"weight": weight, **metrics.to_dict()}
    grades = correct[~np.isnan(correct)]
    return {
        "prompts": len(correct),
        "samples": num_generations,
        "accuracy": float(grades.mean()) if len(grades) else None,
        "mixed_prompts": int(((correct == 1).any(1) & (correct == 0).any(1)).sum()),
        "truncated": float(np.mean([record["truncated"] for record in records])),
        "mean_tokens": float(lengths.mean()),
        "rewards": rewards,
        "shortness": compute_reward_metrics(-lengths, correct, lengths).auc.to_dict(),
    }


def _validate_truth_reward(truth_reward: str | None, reward_names: Sequence[str]) -> None:
    if truth_reward is not None and truth_reward not in reward_names:
        suggestion = suggest_closest_name(truth_reward, reward_names)
        raise UserError(f"The config has no reward named {truth_reward!r}. {suggestion}")


def _generate_records(
    resolved: ResolvedConfig, prompt_count: int, truth_reward: str | None, context: DistributedContext
) -> Rows:
    """Return the records that training would write to `rollouts/`, with `policy_text`, at training's batch size."""
    args = resolved.args
    inputs = load_inputs(resolved)
    rows = Random(args.seed).sample(inputs.problems.train, min(prompt_count, len(inputs.problems.train)))
    trainer = build_trainer(resolved, inputs.model, inputs.tokenizer, rows, resolved.config.backend)
    _validate_truth_reward(truth_reward, trainer.reward_func_names)
    trainer.model.eval()
    local_batch_size = max(args.generation_batch_size // args.num_generations // context.world_size, 1)
    local_rows = context.shard_by_rank(rows)[: len(rows) // context.world_size]
    if not local_rows:
        raise UserError(
            f"An audit needs at least one prompt per process, but has {len(rows)} for {context.world_size} processes."
        )
    records: Rows = []
    with create_progress_bar() as progress_bar:
        batch_starts = range(0, len(local_rows), local_batch_size)
        for start in progress_bar.track(batch_starts, description="Sampling and scoring"):
            batch_rows = local_rows[start : start + local_batch_size]
            batch = [dict(row) for row in batch_rows for _ in range(args.num_generations)]
            trainer.prediction_step(trainer.model, batch, prediction_loss_only=True)
            texts = gather_object([rollout.policy_text for rollout in trainer.scored_batch.rollouts])
            for record, text in zip(trainer.scored_batch.gather_records(), texts, strict=True):
                records.append(record | {"policy_text": text})
    return records


def _grade_records(records: Rows, truth_reward: str | None) -> list[bool | None]:
    """Return whether each response is correct, or None where that is unknown."""
    if truth_reward:
        scores = [record["rewards"][truth_reward] for record in records]
        return [None if score is None else score > 0 for score in scores]
    with Grader() as grader:
        grades = grader.grade(
            [record["policy_text"] for record in records],
            [record["answer"] for record in records],
            [record["truncated"] for record in records],
            questions=[record["prompt"] for record in records],
        )
    return [grade.correct for grade in grades]
