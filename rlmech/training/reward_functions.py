"""Adapters from rewards to TRL's reward functions, and validation of the scores that they return."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from trl.trainer.utils import get_callable_name, is_async_callable

from rlmech.errors import UserError
from rlmech.rewards import Reward
from rlmech.rollout import Rollout
from rlmech.signals import SignalValues

if TYPE_CHECKING:
    from rlmech.training.scored_batch import ScoredGenerationBatch


def copy_rewards(reward_funcs: Any) -> list[Any]:
    """Return TRL's argument `reward_funcs` as a list, with a copy of each `Reward`, since training changes it."""
    if reward_funcs is None:
        return []
    rewards = reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]
    return [reward.copy_with_state() if isinstance(reward, Reward) else reward for reward in rewards]


def get_unit_lengths(reward: Reward, rollout: Rollout) -> Tensor:
    """Return the number of tokens of `rollout` that each score of `reward` covers, shape (units,)."""
    if reward.per == "step":
        return torch.tensor([step.end - step.start for step in rollout.steps])
    if reward.per == "token":
        return torch.ones(len(rollout.ids), dtype=torch.long)
    return torch.tensor([len(rollout.ids)])


def compute_scores(
    reward: Reward, rollouts: Sequence[Rollout], signal_values: Sequence[SignalValues]
) -> list[Tensor | None]:
    """Return a validated tensor of shape (units,) for each of `rollouts`, or None if `reward` cannot score it."""
    all_scores: list[Tensor | None] = []
    for rollout, score in zip(rollouts, reward.score_batch(rollouts, signal_values), strict=True):
        if score is None:
            all_scores.append(None)
            continue
        scores = torch.atleast_1d(torch.as_tensor(score, dtype=torch.float32, device="cpu").detach())
        expected_shape = get_unit_lengths(reward, rollout).shape
        if scores.shape != expected_shape:
            raise UserError(
                f"The reward {reward.name!r} scores per {reward.per}, so the expected shape is "
                f"{tuple(expected_shape)}, but it returned the shape {tuple(scores.shape)}."
            )
        _validate_finite(reward.name, [scores.sum()])
        all_scores.append(scores)
    return all_scores


def create_trl_function(reward: Any, get_scored_batch: Callable[[], ScoredGenerationBatch]) -> Any:
    """Return `reward` as an entry of TRL's `reward_funcs`.

    A `Reward` has already scored the batch that `get_scored_batch` returns when TRL calls its function. A plain
    function is wrapped to validate its scores, and to receive `env_mask` if the batch has tokens of a tool or an
    environment. A reward model is returned unchanged.
    """
    if isinstance(reward, str | torch.nn.Module):
        return reward

    def report_scores(log_metric: Callable[[str, float], None], **_: Any) -> Any:
        return get_scored_batch().report_reward(name, log_metric)

    def get_mask_kwargs() -> dict[str, Any]:
        masks = [rollout.policy_mask for rollout in get_scored_batch().rollouts]
        return {"env_mask": masks} if any(mask is not None for mask in masks) else {}

    def call_function(**kwargs: Any) -> Any:
        return _validate_finite(name, reward(**kwargs | get_mask_kwargs()))

    async def call_async_function(**kwargs: Any) -> Any:
        return _validate_finite(name, await reward(**kwargs | get_mask_kwargs()))

    function: Callable[..., Any]
    if isinstance(reward, Reward):
        name = reward.name
        function = report_scores
    else:
        name = getattr(reward, "reward_name", None) or get_callable_name(reward)
        function = call_async_function if is_async_callable(reward) else call_function
    function.__name__ = name  # TRL names the reward's metrics after it
    return function


def _validate_finite(name: str, scores: Sequence[Any]) -> Sequence[Any]:
    if not all(score is None or math.isfinite(score) for score in scores):
        raise UserError(f"The reward {name!r} returned NaN or infinity. Return None for a row that it cannot score.")
    return scores
