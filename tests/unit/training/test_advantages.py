"""Token advantages from step scores, and the reward diagnostics."""

import numpy as np
import pytest
import torch

from rlmech.rewards import ReasoningScore
from rlmech.rewards.advantages import RolloutGroup, compute_shaped_rewards
from rlmech.training.advantages import RolloutScores, compute_token_advantages
from rlmech.training.diagnostics import compute_reward_diagnostics

NAME = "reasoning_score"


def create_row(scores, lengths, trained=True, outcome=0.0, advantage=0.0):
    mask = torch.full((sum(lengths),), trained)
    return RolloutScores(
        loss_mask=mask,
        outcome=outcome,
        grpo_advantage=advantage,
        scores={NAME: torch.tensor(scores)},
        unit_lengths={NAME: torch.tensor(lengths)},
    )


def compute_advantages(rows, **options):
    return [values.tolist() for values in compute_token_advantages(ReasoningScore(**options), rows, len(rows))]


ROWS = [create_row([1.0, 5.0], [2, 1]), create_row([3.0], [1])]


def test_token_advantages_match_a_worked_example():
    # Capped at 4 and divided by 2: 0.5, 0.5, 2 and 1.5 by token, whose mean is 1.125.
    assert compute_advantages(ROWS, weight=1, scale=2, threshold=4) == [[-0.625, -0.625, 0.875], [0.375]]
    # With 0 above the threshold: 0.5, 0.5, 0 and 1.5, whose mean is 0.625.
    assert compute_advantages(ROWS, weight=1, scale=2, threshold=4, overthinking="zero") == [
        [-0.125, -0.125, -0.625],
        [0.875],
    ]


def test_token_advantages_scale_with_the_weight():
    np.testing.assert_allclose(
        np.concatenate(compute_advantages(ROWS, weight=0.03)) * 10, np.concatenate(compute_advantages(ROWS)), rtol=1e-5
    )


def test_constant_scores_give_zero_advantages_for_any_lengths():
    assert set(
        np.concatenate(compute_advantages([create_row([3.3] * 2, [1, 2]), create_row([3.3] * 40, [7] * 40)]))
    ) == {0}


def test_centered_estimator_equals_the_sum_of_shaped_rewards():
    generator = torch.Generator().manual_seed(0)
    scores = [torch.rand(n, generator=generator) for n in (1, 4, 9)]
    outcomes = torch.tensor([1.0, 0.0, 1.0])
    returns = [
        compute_shaped_rewards(outcome, -0.3 * steps).flip(0).cumsum(0).flip(0) - outcome
        for outcome, steps in zip(outcomes, scores, strict=True)
    ]
    reward = ReasoningScore(scale=1, threshold=9)
    reward.observe(torch.cat(scores))
    advantages = reward.advantages(RolloutGroup(scores, [torch.ones(len(s)) for s in scores], outcomes, outcomes))
    torch.testing.assert_close(torch.cat(advantages), torch.cat(returns) - torch.cat(returns).mean())


def test_pooled_estimator_replaces_the_grpo_advantage():
    rows = [create_row([1.0, 3.0], [1, 2], outcome=1.0, advantage=0.5), create_row([2.0], [1], advantage=-0.5)]
    first, second = compute_advantages(rows, weight=0.1, scale=1, threshold=4, estimator="pooled")
    rewards = np.array([-0.3 + 0.1, 1 + 0.3, 0.2])
    z = (rewards - rewards.mean()) / rewards.std(ddof=1)
    assert np.array(first) + 0.5 == pytest.approx([z[0] + z[1], z[1], z[1]], abs=1e-3)
    assert second[0] - 0.5 == pytest.approx(z[2], abs=1e-3)


def test_calibration_runs_once_and_ignores_masked_rows():
    reward = ReasoningScore()
    masked = create_row([900.0], [5], trained=False)
    compute_token_advantages(reward, [masked], 1)
    assert reward.state == {}
    values = compute_token_advantages(reward, [*ROWS, masked], 3)
    assert reward.state == pytest.approx({"scale": 3, "threshold": 4.8})
    assert [v.tolist() for v in values] == [*compute_advantages(ROWS), [0.0] * 5]
    compute_token_advantages(reward, [create_row([70.0], [1])], 1)
    assert reward.state["scale"] == 3


def test_reward_diagnostics_match_a_worked_example():
    rows = [create_row([1.0], [2], advantage=0.5), create_row([3.0], [4], advantage=-0.5)]
    table = torch.tensor([[1.0, 1.0], [0.0, 3.0]])
    weights = torch.tensor([1.0, 0.0])
    shaping = {NAME: [torch.tensor([-0.25, -0.25]), torch.full((4,), 0.125)]}
    metrics = compute_reward_diagnostics(
        names=["accuracy", NAME],
        table=table,
        weights=weights,
        outcome_index=0,
        rows=rows,
        token_advantages=shaping,
        group_size=2,
    )
    assert metrics["rewards/accuracy/advantage_share"] == pytest.approx(3 / 4)
    assert metrics[f"rewards/{NAME}/advantage_share"] == pytest.approx(1 / 4)
    assert metrics[f"rewards/{NAME}/length_correlation"] == pytest.approx(1)
    assert metrics[f"rewards/{NAME}/outcome_correlation"] == pytest.approx(-1)
