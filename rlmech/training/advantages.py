"""Per-token advantages of a generation batch. Every rank computes them for all rows, since groups span ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlmech.rewards import Reward
from rlmech.rewards.advantages import RolloutGroup


@dataclass(kw_only=True)
class RolloutScores:
    """The values of one rollout that ranks exchange. A unit is the token or step that a reward scores."""

    loss_mask: Tensor  # (tokens,): True for the tokens that enter the loss
    outcome: float
    grpo_advantage: float
    scores: dict[str, Tensor]  # by token or step reward: (units,); absent if the reward returned None
    unit_lengths: dict[str, Tensor]  # by token or step reward: the token count of each unit, (units,)

    def count_trained_tokens(self, reward_name: str) -> Tensor:
        """Return the number of tokens in `loss_mask` for each unit of the reward `reward_name`, shape (units,)."""
        unit_lengths = self.unit_lengths[reward_name]
        unit_indices = torch.repeat_interleave(unit_lengths)
        return unit_indices[self.loss_mask].bincount(minlength=len(unit_lengths))


def find_unscorable_rows(table: Tensor, is_required: Tensor, group_size: int) -> Tensor:
    """Return the mask of rows to exclude from the loss, shape (rows,).

    None for an entire group means that a reward does not apply to its prompt. None for part of a group means that
    grading failed, and counting that as 0 would train against a response that may be correct.

    Args:
        table: The response rewards, shape (rows, rewards), with NaN for None.
        is_required: True for the outcome rewards, which every trained row needs, shape (rewards,).
        group_size: The number of consecutive rows that share a prompt.

    >>> nan = torch.nan
    >>> find_unscorable_rows(torch.tensor([[1, 1], [nan, 1], [nan, 0], [nan, 1]]), torch.tensor([False, False]), 2)
    tensor([False,  True, False, False])
    """
    is_missing = table.isnan()
    applies_to_group = (~is_missing).unflatten(0, (-1, group_size)).any(1).repeat_interleave(group_size, dim=0)
    has_failed_reward = (is_missing & (applies_to_group | is_required)).any(1)
    has_no_reward = is_missing.all(1) & (table.size(1) > 0)
    return has_failed_reward | has_no_reward


def compute_token_advantages(reward: Reward, rows: Sequence[RolloutScores], group_size: int) -> list[Tensor]:
    """Compute the term that a token or step `reward` adds to the advantages, shape (tokens,) for each of `rows`."""
    name = reward.name
    token_counts = {
        index: row.count_trained_tokens(name)
        for index, row in enumerate(rows)
        if name in row.scores and row.loss_mask.any()
    }
    if token_counts:
        reward.observe(torch.cat([rows[index].scores[name][counts > 0] for index, counts in token_counts.items()]))
    advantages = [torch.zeros(len(row.loss_mask)) for row in rows]
    for start in range(0, len(rows), group_size):
        indices = [index for index in range(start, start + group_size) if index in token_counts]
        if not indices:
            continue
        group = RolloutGroup(
            scores=[rows[index].scores[name] for index in indices],
            tokens=[token_counts[index] for index in indices],
            outcomes=torch.tensor([rows[index].outcome for index in indices]),
            grpo_advantages=torch.tensor([rows[index].grpo_advantage for index in indices]),
        )
        for index, unit_advantages in zip(indices, reward.advantages(group), strict=True):
            row = rows[index]
            advantages[index] = unit_advantages.repeat_interleave(row.unit_lengths[name]) * row.loss_mask
    return advantages
