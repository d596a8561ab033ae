"""Compares the CPU's bfloat16 code paths with transformers and PEFT in float64."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rlmech.generation.request import SamplingParams
from rlmech.models.logprobs import compute_response_logprobs
from rlmech.models.runner import ModelRunner
from tests.helpers.engine_runs import generate_tokens
from tests.helpers.tiny_models import ARCHITECTURES, build_model

PROMPT = list(range(10, 40))


def build_lora_models(architecture, target_modules="all-linear"):
    """Return a bfloat16 model with float32 adapters, as in training, and a float64 copy of it."""
    model = build_model(architecture).bfloat16()
    torch.manual_seed(0)
    options = {"target_modules": target_modules, "init_lora_weights": False, "fan_in_fan_out": architecture == "gpt2"}
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=2, **options))
    return model, copy.deepcopy(model).double()


def compute_reference_log_probs(model, response, temperature=1.0):
    logits = model(torch.tensor([PROMPT + response])).logits[0, len(PROMPT) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def compute_flat_gradient(log_probs, model):
    parameters = [value for name, value in model.named_parameters() if value.requires_grad and "vision" not in name]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(log_probs.sum(), parameters)])


@pytest.mark.parametrize(
    ("architecture", "target_modules"),
    [("llama", "all-linear"), ("qwen2", ["v_proj", "up_proj"]), ("mistral", "all-linear")],
)
@torch.no_grad()
def test_bfloat16_greedy_tokens_match_float64_within_rounding(architecture, target_modules, monkeypatch):
    monkeypatch.setattr("rlmech.generation.kv_cache.MIN_SHARED_PREFIX_SAVINGS", 0)
    model, reference_model = build_lora_models(architecture, target_modules)
    (tokens,) = generate_tokens(model, [PROMPT], SamplingParams(40, [], temperature=0))

    def compute_mean_regret():
        log_probs = compute_reference_log_probs(reference_model, tokens)
        return (log_probs.amax(-1) - log_probs[range(40), tokens]).mean()

    assert compute_mean_regret() < 0.01
    with reference_model.disable_adapter():
        assert compute_mean_regret() > 0.01


def test_checkpointed_backward_reaches_adapters_with_dropout():
    model = get_peft_model(build_model().bfloat16(), LoraConfig(target_modules="all-linear", lora_dropout=0.1)).train()
    model.activation_checkpointing_enable()
    runner = ModelRunner(model)

    with runner.use_packed_attention():
        compute_response_logprobs(runner, [PROMPT], [5], 1.0)[0].sum().backward()

    assert all(parameter.grad.any() for name, parameter in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("use_checkpointing", [False, True])
def test_bfloat16_gradients_match_float64(architecture, use_checkpointing):
    model, reference_model = build_lora_models(architecture)
    runner = ModelRunner(model)
    responses = [list(range(50, 80)), list(range(100, 125))]
    if use_checkpointing:
        model.activation_checkpointing_enable()
        for module in model.modules():
            module.training = getattr(module, "gradient_checkpointing", False)  # dropout stays disabled
        assert all(layer.training for layer in runner.layers)

    with runner.use_packed_attention():
        log_probs, _ = compute_response_logprobs(runner, [PROMPT + ids for ids in responses], [len(PROMPT)] * 2, 0.7)
        gradient = compute_flat_gradient(log_probs, model)

    expected_log_probs = torch.cat(
        [compute_reference_log_probs(reference_model, ids, 0.7)[range(len(ids)), ids] for ids in responses]
    )
    expected_gradient = compute_flat_gradient(expected_log_probs, reference_model)
    assert (log_probs - expected_log_probs).abs().mean() < 0.1
    assert (gradient - expected_gradient).norm() < 0.1 * expected_gradient.norm()
