"""Weight updates, compared with those of `GRPOTrainer` and with gradients that are computed directly."""

import pytest
import torch
from trl import GRPOTrainer

from rlmech.errors import UserError
from rlmech.rewards import ReasoningScore, Reward
from tests.helpers.fixed_rollouts import (
    OUTCOME_REWARD,
    RESPONSES,
    TOKENIZER,
    assert_tensors_close,
    build_lora_config,
    build_outcome_reward,
    compute_weight_update,
    make_trainer,
)
from tests.helpers.tiny_models import EOS, build_model

ALL_WRONG = build_outcome_reward([0] * 8)


class StepIndex(Reward):
    per = "step"

    def score(self, rollout, reading):
        return [float(k) for k in range(len(rollout.steps))]


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "grpo"},
        {"loss_type": "dapo", "beta": 0.5, "max_steps": 2, "temperature": 0.7, "activation_checkpointing": True},
        {"loss_type": "dr_grpo", "scale_rewards": "group", "mask_truncated_completions": True},
        {"loss_type": "cispo", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
        {"num_iterations": 2, "max_steps": 2, "beta": 0.1, "pad_to_multiple_of": 8},
        {"entropy_coef": 0.1, "beta": 0.1, "max_steps": 2},
        {"top_entropy_quantile": 0.5},
    ],
)
@pytest.mark.parametrize("adapter", [False, True])
def test_update_matches_trl_with_zero_reward_weight(tiny_model, settings, adapter, monkeypatch):
    monkeypatch.setattr("rlmech.models.logprobs.get_logits_chunk_size", lambda _: 7)
    settings = settings | {"learning_rate": 0.1}
    trl_trainer = make_trainer(
        tiny_model, [OUTCOME_REWARD], GRPOTrainer, lora=build_lora_config() if adapter else None, **settings
    )
    trainer = make_trainer(
        tiny_model,
        [OUTCOME_REWARD, ReasoningScore(weight=0)],
        lora=build_lora_config() if adapter else None,
        **settings,
    )
    assert_tensors_close(compute_weight_update(trainer), compute_weight_update(trl_trainer))
    for key in ("entropy", "reward", "kl"):
        expected = trl_trainer.state.log_history[-2].get(key, 0)
        assert trainer.state.log_history[-2].get(key, 0) == pytest.approx(expected, rel=1e-2, abs=1e-6)


def test_step_rewards_reach_the_loss_as_token_advantages(tiny_model):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "prompts": ["Q"]}
    trainer = make_trainer(tiny_model, [OUTCOME_REWARD, StepIndex(weight=0.5)], **settings)
    trainer.train()
    steps = [[0] * 2, [0] * 3 + [1] * 9, [0] * 4 + [1] * 4 + [2] * 13, [0] * 3 + [1] * 2]  # by token
    mean = (9 + 4 + 26 + 2) / 40
    expected = [[grpo + 0.5 * (k - mean) for k in row] for grpo, row in zip([0.5, -0.5, 0.5, -0.5], steps, strict=True)]
    assert [batch["advantages"].shape for batch in trainer.batches] == [(2, 5), (2, 21)]
    for batch in trainer.batches:
        rows = zip(batch["completion_ids"], batch["completion_mask"], batch["advantages"], strict=True)
        for ids, mask, advantages in rows:
            row = RESPONSES.index(ids[mask.bool()].tolist())
            assert advantages[mask.bool()].tolist() == pytest.approx(expected[row], abs=1e-6)


def test_single_token_advantage_gives_the_gradient_of_its_logprob(tiny_model):
    class FifthToken(Reward):
        per = "token"

        def score(self, rollout, reading):
            return [float(rollout.ids == RESPONSES[2] and k == 5) for k in range(len(rollout.ids))]

        def advantages(self, group):
            return group.scores

    model = build_model()
    prompt = TOKENIZER.encode("Two and two?")
    model(torch.tensor([prompt + RESPONSES[2][:5]])).logits[0, -1].log_softmax(-1)[RESPONSES[2][5]].backward()
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert_tensors_close(
        compute_weight_update(make_trainer(tiny_model, [FifthToken()])), gradient / sum(map(len, RESPONSES))
    )


@pytest.mark.parametrize("kind", ["step", "response"])
def test_update_scales_with_reward_weight_when_all_answers_are_wrong(tiny_model, kind):
    def score_brevity(completion_ids, **_):
        return [-len(ids) / 10 for ids in completion_ids]

    reward = ReasoningScore() if kind == "step" else score_brevity
    full, tenth = (
        compute_weight_update(make_trainer(tiny_model, [ALL_WRONG, reward], reward_weights=[1, w])) for w in (10, 1)
    )
    assert_tensors_close(tenth * 10, full)


def test_update_is_independent_of_micro_batch_size(tiny_model):
    settings = {"num_generations": 8, "prompts": ["One group"], "beta": 0.1}
    expected = compute_weight_update(make_trainer(tiny_model, [OUTCOME_REWARD, ReasoningScore()], **settings))
    for size in (1, 4):
        layout = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        assert_tensors_close(
            compute_weight_update(make_trainer(tiny_model, [OUTCOME_REWARD, ReasoningScore()], **settings | layout)),
            expected,
        )


def test_unscorable_row_is_excluded_from_the_loss_and_the_baseline(tiny_model):
    def train_on_responses(responses):
        def score_outcome(**_):
            return [1, None, 0, 1]

        def score_all_rows(**_):
            return [1, 50, 1, 1]

        settings = {"per_device_train_batch_size": 4, "prompts": ["Q"], "beta": 0.1, "max_steps": 2}
        trainer = make_trainer(
            tiny_model, [score_outcome, score_all_rows, ReasoningScore()], responses=responses, **settings
        )
        return compute_weight_update(trainer), trainer

    expected, trainer = train_on_responses(RESPONSES[:4])
    assert_tensors_close(train_on_responses([RESPONSES[0], RESPONSES[6], *RESPONSES[2:4]])[0], expected)
    records = trainer.scored_batch.gather_records()
    assert [record["trained"] for record in records] == [True, False, True, True]
    assert records[0]["step_advantages"][0] - records[2]["step_advantages"][0] == pytest.approx(1, abs=0.5)
    assert trainer.batches[0]["num_items_in_batch"] == 2 + 21 + 5
    assert trainer.state.log_history[0]["reward"] == pytest.approx(5 / 3)


def test_non_finite_score_raises_with_the_reward_name(tiny_model):
    class NanReward(Reward):
        def score(self, rollout, reading):
            return float("nan")

    async def score_async(completions, **_):
        return [float("inf")] * len(completions)

    for reward, name in [
        (build_outcome_reward([float("nan")] * 8), "outcome"),
        (NanReward(), "nan_reward"),
        (score_async, "score_async"),
    ]:
        with pytest.raises(UserError, match=f"'{name}' returned NaN"):
            make_trainer(tiny_model, [reward]).train()


def test_scores_with_the_wrong_shape_are_rejected(tiny_model):
    class WrongShape(StepIndex):
        per = "token"

    with pytest.raises(UserError, match="'wrong_shape' scores per token"):
        make_trainer(tiny_model, [WrongShape()]).train()


@pytest.mark.parametrize("estimator", ["centred", "pooled"])
@pytest.mark.parametrize(
    ("responses", "masked"),
    [
        ([[9, 10, 11]] * 8, True),
        ([[9, 10, 11]] * 8, False),
        ([[EOS]] * 8, False),
        ([[i, EOS] for i in range(9, 17)], True),
    ],
)
def test_degenerate_batches_give_finite_updates(tiny_model, responses, masked, estimator):
    rewards = [lambda **_: [1, 0] * 4, ReasoningScore(estimator=estimator)]
    trainer = make_trainer(
        tiny_model, rewards, responses=responses, mask_truncated_completions=masked, beta=0.1, lora=build_lora_config()
    )
    assert compute_weight_update(trainer).isfinite().all()
    assert trainer.batches[0]["advantages"].isfinite().all()


def test_sequence_importance_sampling_is_rejected_with_token_advantages(tiny_model):
    with pytest.raises(UserError, match="averages away"):
        make_trainer(tiny_model, [ReasoningScore()], importance_sampling_level="sequence")
