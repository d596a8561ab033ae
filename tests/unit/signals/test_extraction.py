import pytest
import torch
import transformers

from rlmech.errors import UserError
from rlmech.models.loading import load_model
from rlmech.models.runner import ModelRunner, apply_softcap
from rlmech.signals import Hidden, LensDivergence, LogProb, compute_signals
from tests.helpers.signal_references import (
    build_random_rollout,
    compute_reference_divergence,
    compute_reference_log_probs,
)
from tests.helpers.tiny_models import ARCHITECTURES, build_model, save_model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_lens_at_the_last_layer_matches_the_model_logits(architecture, tmp_path):
    model, _ = load_model(save_model(tmp_path, architecture), "float32")
    runner = ModelRunner(model)
    rollout = build_random_rollout(5, 20)
    expected = build_model(architecture)(torch.tensor([rollout.prompt_ids + rollout.ids])).logits[0, 5:]

    (values,) = compute_signals(model, [rollout], [Hidden(4)])
    raw_logits = runner.norm(values[Hidden(4)].to(runner.device)) @ runner.lm_head_weight.T

    assert raw_logits.abs().max() > 2  # above the soft cap
    torch.testing.assert_close(apply_softcap(raw_logits, runner.softcap).cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "llama"])
def test_signal_values_do_not_depend_on_the_batch(architecture):
    model = build_model(architecture)
    signal = LensDivergence()
    rollout = build_random_rollout(3, 5)

    (single_values,) = compute_signals(model, [rollout], [signal])
    _, batched_values = compute_signals(model, [build_random_rollout(30, 90, seed=1), rollout], [signal])

    torch.testing.assert_close(single_values[signal], batched_values[signal], rtol=1e-4, atol=0)


def test_compute_signals_disables_dropout_and_restores_training_mode():
    model = build_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5).train()

    first, second = (compute_signals(model, [build_random_rollout(3, 9)], [LogProb()])[0] for _ in range(2))

    assert torch.equal(first[LogProb()], second[LogProb()])
    assert all(module.training for module in model.modules())


def test_lens_divergence_is_accurate_when_probabilities_underflow():
    model = build_model()
    model.lm_head.weight.data *= 60
    signal = LensDivergence((1,))
    rollout = build_random_rollout(4, 12)
    assert compute_reference_log_probs(model, rollout).min() < -200

    (values,) = compute_signals(model, [rollout], [signal])

    expected = compute_reference_divergence(model, rollout, signal)
    torch.testing.assert_close(values[signal].double(), expected, rtol=1e-3, atol=1e-2)


def test_load_model_rejects_a_model_that_is_not_causal(tmp_path):
    transformers.T5Config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="'t5' model that is not a causal"):
        load_model(str(tmp_path))


def test_compute_signals_rejects_an_invalid_layer():
    with pytest.raises(UserError, match="Choose from 0 to 3"):
        compute_signals(build_model(), [build_random_rollout(3, 3)], [LensDivergence((4,))])


def test_compute_signals_rejects_a_rollout_longer_than_the_context():
    with pytest.raises(UserError, match="603 tokens"):
        compute_signals(build_model(), [build_random_rollout(3, 600)], [LogProb()])
