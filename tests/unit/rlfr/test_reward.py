import pytest

from rlmech.rlfr.reward import InterventionReward, InterventionScore, compute_next_lambda


@pytest.mark.parametrize(
    ("gate_result", "action", "probability", "lambda_", "expected"),
    [
        *[(gate_result, "correct", 0.9, 0, -0.2) for gate_result in ("malformed", "illegible", "too long")],
        *[(gate_result, "correct", 0.9, 0, 0) for gate_result in ("set-up", "no substance", "not as declared")],
        ("sound", "correct", 0.7, 0.5, 0.7),
        ("sound", "correct", 0.01, 0, 0.1),
        ("sound", "correct", 0.99, 0, 0.95),
        ("vaguer", "correct", 0.99, 0, 0.65),
        ("vaguer", "correct", 0.3, 0, 0.3),
        ("sound", "retract", 0.8, 0.3, 0.325),
        ("sound", "retract", 0.8, 0.9, 0.065),
        ("sound", "retract", 1.0, 0, 0.6175),
        ("sound", "maintain", 0.9, 0, 0),
    ],
)
def test_intervention_reward_matches_reward_table(gate_result, action, probability, lambda_, expected):
    assert InterventionScore(gate_result, action, probability).compute_reward(lambda_) == pytest.approx(expected)


def test_maintain_reward_is_configurable():
    assert InterventionScore("sound", "maintain", 0).compute_reward(0, maintain_reward=0.2) == 0.2


def test_next_lambda_is_clipped_to_unit_interval():
    assert [compute_next_lambda(*case, 0.4, 0.2) for case in [(0.1, 0.9), (0.05, 0), (0.95, 1)]] == pytest.approx(
        [0.2, 0, 1]
    )


def test_balanced_lambda_equalizes_declared_actions_and_corrects_toward_target():
    declared = [
        InterventionScore("sound", "correct", 0.52, "correct"),
        InterventionScore("not as declared", None, 0, "correct"),
    ]
    declared += [InterventionScore("sound", "retract", p, "retract") for p in (0.8, 1.0)]  # 0.65 × (0.9 − 0.5) = 0.26
    chosen = [InterventionScore("sound", "retract", 0.1, None), InterventionScore("malformed", None, 0, None)]
    reward = InterventionReward(probes="none", balanced=True, retraction_target=0.6, lambda_gain=0.25)
    assert [reward._update_lambda(scores) for scores in (declared + chosen, declared)] == pytest.approx([0.6, 0.5])
