"""The scores, advantages and log records of one generation batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from rlmech.rewards import Reward, step_means
from rlmech.rollout import Rollout
from rlmech.signals import SignalValues
from rlmech.training.advantages import RolloutScores, compute_token_advantages, find_unscorable_rows
from rlmech.training.diagnostics import compute_reward_diagnostics
from rlmech.training.reward_functions import get_unit_lengths


@dataclass(kw_only=True, eq=False, repr=False)
class ScoredGenerationBatch:
    """This rank's scored rollouts. Call `set_reward_table`, `compute_advantages` and `gather_records` in that order."""

    rollouts: list[Rollout]
    rewards: Sequence[Reward]
    scores: dict[str, list[Tensor | None]]  # by reward name: shape (units,) for each rollout, or None if unscorable
    frozen_signal_values: list[SignalValues]
    group_size: int
    rank: int

    # Set by `set_reward_table`, for the rows of all ranks and the rewards of every type.
    reward_table: Tensor = field(init=False)  # (rows, rewards), NaN where there is no score
    reward_names: list[str] = field(init=False)
    reward_weights: Tensor = field(init=False)  # (rewards,), 0 for token and step rewards
    unscorable_mask: Tensor = field(init=False)  # (rows,)
    _outcome_index: int | None = field(init=False)

    # Set by `compute_advantages`.
    metrics: dict[str, float] = field(init=False)
    _rollout_scores: list[RolloutScores] = field(init=False)
    _advantages: list[Tensor] = field(init=False)

    @property
    def local_slice(self) -> slice:
        """This rank's rows among those of all ranks."""
        return slice(self.rank * len(self.rollouts), (self.rank + 1) * len(self.rollouts))

    @property
    def dense_rewards(self) -> list[Reward]:
        """The rewards that score each token or step."""
        return [reward for reward in self.rewards if reward.per != "response"]

    def report_reward(self, name: str, log_metric: Callable[[str, float], None]) -> list[float | None]:
        """Pass the metrics of the reward `name` to `log_metric`, and return its mean score for each rollout."""
        reward = next(reward for reward in self.rewards if reward.name == name)
        for key, value in reward.metrics().items():
            log_metric(f"rewards/{name}/{key}", value)
        return [None if scores is None else scores.mean().item() for scores in self.scores[name]]

    def set_reward_table(self, table: Tensor, names: list[str], weights: Tensor) -> Tensor:
        """Store TRL's `table` of shape (rows of all ranks, rewards), and return it with NaN in the unscorable rows."""
        outcome_names = {reward.name for reward in self.rewards if reward.is_outcome}
        is_outcome = torch.tensor([name in outcome_names for name in names])
        is_weighted = weights != 0
        cpu_table = table.cpu()
        self.unscorable_mask = find_unscorable_rows(cpu_table[:, is_weighted], is_outcome[is_weighted], self.group_size)
        self.reward_table = cpu_table.masked_fill(self.unscorable_mask[:, None], torch.nan)
        self.reward_names = names
        self.reward_weights = weights
        candidates = is_outcome if is_outcome.any() else is_weighted
        self._outcome_index = candidates.tolist().index(True) if candidates.any() else None
        return self.reward_table.to(table.device)

    def compute_advantages(self, grpo_advantages: Tensor, loss_mask: Tensor) -> list[Tensor]:
        """Compute the per-token advantages and set `metrics`. Call it on every rank.

        Args:
            grpo_advantages: TRL's advantage for each of this rank's rollouts, shape (rows,).
            loss_mask: 1 for the tokens that enter the loss, shape (rows, padded tokens).

        Returns:
            A tensor of shape (tokens,) for each of this rank's rollouts.
        """
        self._rollout_scores = self._collect_rollout_scores(grpo_advantages, loss_mask)
        rows = gather_object(self._rollout_scores)
        dense_advantages = {
            reward.name: compute_token_advantages(reward, rows, self.group_size) for reward in self.dense_rewards
        }
        self.metrics = compute_reward_diagnostics(
            names=self.reward_names,
            table=self.reward_table,
            weights=self.reward_weights,
            outcome_index=self._outcome_index,
            rows=rows,
            token_advantages=dense_advantages,
            group_size=self.group_size,
        )
        self.metrics["completions/unscorable_ratio"] = self.unscorable_mask.float().mean().item()
        self._advantages = []
        for index, row in enumerate(self._rollout_scores, start=self.local_slice.start):
            terms = (advantages[index] for advantages in dense_advantages.values())
            self._advantages.append(sum(terms, start=row.loss_mask * row.grpo_advantage))
        return self._advantages

    def gather_records(self) -> list[dict[str, Any]]:
        """Return a JSON record for each rollout of all ranks. Call it on every rank."""
        return gather_object([self._create_record(index) for index in range(len(self.rollouts))])

    def _collect_rollout_scores(self, grpo_advantages: Tensor, loss_mask: Tensor) -> list[RolloutScores]:
        outcomes = (self.reward_table[self.local_slice] * self.reward_weights).nansum(1).tolist()
        rows = []
        for index, (rollout, mask) in enumerate(zip(self.rollouts, loss_mask.bool().cpu(), strict=True)):
            scores = {reward.name: self.scores[reward.name][index] for reward in self.dense_rewards}
            rows.append(
                RolloutScores(
                    loss_mask=mask[: len(rollout.ids)].clone(),
                    outcome=outcomes[index],
                    grpo_advantage=float(grpo_advantages[index]),
                    scores={name: values for name, values in scores.items() if values is not None},
                    unit_lengths={reward.name: get_unit_lengths(reward, rollout) for reward in self.dense_rewards},
                )
            )
        return rows

    def _create_record(self, index: int) -> dict[str, Any]:
        rollout = self.rollouts[index]
        row = self._rollout_scores[index]
        global_index = self.local_slice.start + index
        reward_values = zip(self.reward_names, self.reward_table[global_index].tolist(), strict=True)
        token_scores = {name: scores.repeat_interleave(row.unit_lengths[name]) for name, scores in row.scores.items()}
        record = {
            "group": global_index // self.group_size,
            "prompt": rollout.row.get("prompt"),
            "answer": rollout.row.get("answer"),
            "response": rollout.text,
            "tokens": len(rollout.ids),
            "truncated": rollout.truncated,
            "trained": bool(row.loss_mask.any()),
            "rewards": {name: None if math.isnan(value) else value for name, value in reward_values},
            "steps": [step.text for step in rollout.steps],
            "step_scores": {name: step_means(rollout, scores).tolist() for name, scores in token_scores.items()},
            "step_advantages": step_means(rollout, self._advantages[index]).tolist(),
        }
        if any(reward.per == "token" for reward in self.rewards):  # otherwise a step's tokens have equal advantages
            record["token_texts"] = rollout.token_texts
            record["token_advantages"] = self._advantages[index].tolist()
        return record
