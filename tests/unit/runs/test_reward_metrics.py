import json

import numpy as np
import pytest
import torch

from rlmech.runs.reward_metrics import compute_reward_metrics
from rlmech.training.diagnostics import compute_within_group_correlation


def test_reward_metrics_match_manual_computation():
    scores = np.array([[3, 1, 2], [10, 10, np.nan], [0, 5, 9]])
    correct = np.array([[1, 0, 1], [1, 0, 0], [1, 1, 1]], dtype=float)
    lengths = np.array([[4, 2, 9], [5, 7, 1], [3, 3, 8]], dtype=float)
    metrics = compute_reward_metrics(scores, correct, lengths).to_dict()
    assert metrics["auc"]["value"] == pytest.approx(2.5 / 3)
    correlation = compute_within_group_correlation(torch.tensor(scores.ravel()), torch.tensor(lengths.ravel()), 3)
    assert metrics["length_correlation"]["value"] == pytest.approx(correlation)
    assert metrics["length_share"]["value"] == pytest.approx(correlation**2)
    assert "too few prompts" in metrics["verdict"]
    assert all(metrics[name]["interval"] is None for name in metrics if name != "verdict")


@pytest.mark.parametrize(
    ("reward", "verdict"),
    [
        (lambda correct, lengths, pass_rates: correct, "favours right answers"),
        (lambda correct, lengths, pass_rates: -correct, "favours wrong answers"),
        (
            lambda correct, lengths, pass_rates: (-lengths / 7).astype(np.float32),
            "favours right answers, but length may explain that; it mostly follows length, and shorter responses "
            "score higher",
        ),
        (
            lambda correct, lengths, pass_rates: pass_rates + np.arange(6) / 100,
            "does not clearly separate right from wrong answers",
        ),
        (lambda correct, lengths, pass_rates: pass_rates + 0 * correct, "is the same for all of a prompt's responses"),
        (lambda correct, lengths, pass_rates: np.nan * correct, "scored no response"),
    ],
)
def test_verdict_controls_for_prompt_difficulty_and_response_length(reward, verdict):
    rng = np.random.default_rng(0)
    pass_rates = rng.random((40, 1))
    correct = (rng.random((40, 6)) < pass_rates).astype(float)
    lengths = rng.integers(30, 60, correct.shape) - 10 * correct
    metrics = compute_reward_metrics(reward(correct, lengths, pass_rates), correct, lengths).to_dict()
    assert metrics["verdict"] == verdict
    json.dumps(metrics, allow_nan=False)


def test_auc_interval_resamples_prompts_not_responses():
    correct = np.tile([1.0, 0.0], (20, 1))
    scores = correct * np.resize([1, 1, -1], (20, 1))
    auc = compute_reward_metrics(scores, correct, correct).auc
    auc_with_duplicates = compute_reward_metrics(np.tile(scores, 4), np.tile(correct, 4), np.tile(correct, 4)).auc
    assert auc == auc_with_duplicates
    assert auc.interval == pytest.approx([0.5, 0.9], abs=0.051)
