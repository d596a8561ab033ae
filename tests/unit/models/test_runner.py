import pytest
import torch

from rlmech.compat.transformers_attention import get_attention_implementation
from rlmech.generation.request import SamplingParams
from rlmech.models.frozen_copy import create_frozen_copy
from rlmech.models.logprobs import compute_response_logprobs
from rlmech.models.runner import ModelRunner
from rlmech.signals import Hidden, LogProb, compute_signals
from tests.helpers.engine_runs import PROMPTS, run_engine
from tests.helpers.signal_references import build_random_rollout
from tests.helpers.tiny_models import build_model


def describe_model_state(model):
    """Return the attention implementation, and the names of every module's attributes."""
    attribute_names = {name: set(vars(module)) for name, module in model.named_modules()}
    return get_attention_implementation(ModelRunner(model).config), attribute_names


def compute_loss(runner):
    log_probs, _ = compute_response_logprobs(runner, [[5, 6, 7, 8], [5, 6, 9]], [2, 2], 1.0)
    return -log_probs.sum()


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "gpt2"])
def test_forward_passes_leave_the_model_unchanged(architecture):
    model = build_model(architecture)
    expected = describe_model_state(model)
    runner = ModelRunner(model)

    runner.use_float32_head()
    compute_loss(runner).backward()
    run_engine(model, PROMPTS, SamplingParams(2, []))
    compute_signals(model, [build_random_rollout(3, 3)], [LogProb()])
    compute_signals(model, [build_random_rollout(3, 3)], [Hidden(1)])  # ends its pass with an exception

    assert describe_model_state(model) == expected


def test_use_packed_attention_is_reentrant():
    runner = ModelRunner(build_model())
    with runner.use_packed_attention():
        with runner.use_packed_attention():
            assert get_attention_implementation(runner.config) == "rlmech"
        assert get_attention_implementation(runner.config) == "rlmech"
    assert get_attention_implementation(runner.config) == "eager"


def test_checkpointed_backward_requires_packed_attention():
    reference_model = build_model().train()
    compute_loss(ModelRunner(reference_model)).backward()
    model = build_model().train()
    model.activation_checkpointing_enable()
    runner = ModelRunner(model)

    with pytest.raises(RuntimeError, match="use_packed_attention"):
        compute_loss(runner).backward()
    model.zero_grad()
    with runner.use_packed_attention():
        compute_loss(runner).backward()

    for parameter, reference in zip(model.parameters(), reference_model.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, reference.grad)


@pytest.mark.parametrize("head_dtype", [torch.float32, torch.bfloat16])
def test_frozen_copy_has_the_head_dtype_of_its_model(head_dtype):
    model = build_model().bfloat16()
    if head_dtype == torch.float32:
        ModelRunner(model).use_float32_head()

    frozen_model = create_frozen_copy(model, torch.device("cpu"), shard=False)

    assert ModelRunner(frozen_model).lm_head_weight.dtype == head_dtype
    assert frozen_model.lm_head.weight.dtype == torch.bfloat16
