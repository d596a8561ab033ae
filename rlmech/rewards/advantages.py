"""Pure functions from scores to advantages within one group of rollouts.

A unit is the token or step that a reward scores. Each list holds one tensor of shape (units,) for each rollout.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class RolloutGroup:
    """The rollouts of one prompt that enter the loss."""

    scores: list[Tensor]
    tokens: list[Tensor]  # the number of trained tokens in each unit
    outcomes: Tensor  # (rollouts,): the weighted sum of the response rewards
    grpo_advantages: Tensor  # (rollouts,): TRL's advantages, computed from `outcomes`


def center_advantages(advantages: list[Tensor], token_counts: list[Tensor]) -> list[Tensor]:
    """Subtract the mean weighted by `token_counts` from `advantages`, so that they sum to 0 over the group's tokens.

    >>> center_advantages([torch.tensor([1.0, 2.0]), torch.tensor([4.0])], [torch.tensor([2, 1]), torch.tensor([1])])
    [tensor([-1.,  0.]), tensor([2.])]
    """
    values = torch.cat(advantages).double()
    counts = torch.cat(token_counts)
    mean = ((values * counts).sum() / counts.sum()).float()
    return [unit_advantages - mean for unit_advantages in advantages]


def compute_shaped_rewards(outcome: Tensor, potentials: Tensor) -> Tensor:
    """Compute each step's reward r'_k = r_k + Φ_{k+1} − Φ_k, with Φ = 0 after the last step.

    Args:
        outcome: Scalar reward, received at the last step.
        potentials: Φ of each step, shape (num_steps,).

    >>> compute_shaped_rewards(torch.tensor(1.0), torch.tensor([-0.1, -0.3, -0.2]))
    tensor([-0.2000,  0.1000,  1.2000])
    """
    next_potentials = F.pad(potentials[1:], (0, 1))
    rewards = next_potentials - potentials
    rewards[-1] += outcome
    return rewards


def compute_pooled_returns(rewards: list[Tensor]) -> list[Tensor]:
    """Standardize a group's step `rewards` together, and return the sum from each step to the end of its rollout.

    >>> compute_pooled_returns([torch.tensor([0.0, 2.0]), torch.tensor([1.0])])
    [tensor([0.0000, 0.9999]), tensor([0.])]
    """
    all_rewards = torch.cat(rewards)
    std = all_rewards.std() if len(all_rewards) > 1 else 0.0
    standardized = [(step_rewards - all_rewards.mean()) / (std + 1e-4) for step_rewards in rewards]
    return [step_rewards.flip(0).cumsum(0).flip(0) for step_rewards in standardized]
