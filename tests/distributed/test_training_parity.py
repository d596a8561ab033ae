"""Two CPU ranks under DDP, ZeRO-2 and ZeRO-3 compute the same results as a single process."""

import os
from functools import cache
from ipaddress import ip_address
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import psutil
import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rlmech.distributed.zero3_parameters import is_sharded
from rlmech.generation.request import GenerationRequest
from rlmech.models import zero3_inference
from rlmech.models.fingerprint import sample_parameters
from rlmech.models.loading import hash_parameters
from rlmech.models.runner import ModelRunner
from rlmech.rewards import ReasoningScore
from rlmech.rewards.attention_entropy import AttentionEntropy
from rlmech.signals import Entropy, Hidden, LensDivergence, LogProb
from tests.helpers.fixed_rollouts import (
    OUTCOME_REWARD,
    RESPONSES,
    assert_tensors_close,
    build_lora_config,
    build_outcome_reward,
    compute_weight_update,
    make_trainer,
)
from tests.helpers.launcher import ZERO_STAGES, Job, assert_layout, launch_ranks
from tests.helpers.run_factory import NO_GRADER, SHORT_RUN_OVERRIDES, read_jsonl, run_training
from tests.helpers.tiny_models import save_model

ONE_GROUP = {"num_generations": 8, "prompts": ["One group, split between the ranks"], "learning_rate": 0.1}
SYNC_SETTINGS = {"beta": 1.0, "sync_ref_model": True, "ref_model_sync_steps": 2, "max_steps": 3}
# With a large epsilon, Adam does not amplify the rounding errors of gradients near zero.
ADAM = {"optim": "adamw_torch", "adam_epsilon": 1e-2, "adam_beta2": 0.9, "weight_decay": 0.1, "learning_rate": 0.01}
TRANSFORMERS_SETTINGS = {"backend": "transformers", "beta": 0.5, "max_steps": 2, "activation_checkpointing": True}
CASES = {  # the architecture, the adapter and the trainer's settings
    "all weights": ("qwen2", None, {"beta": 0.5, "max_steps": 2, "num_iterations": 2}),
    "lora": ("llama", "new", {"beta": 0.5, "max_steps": 2, "activation_checkpointing": True}),
    "all weights, tied, synchronized": ("gemma2", None, SYNC_SETTINGS | {"entropy_coef": 1e-9}),  # uses TRL's logprobs
    "rlfr's recipe": ("gemma3", "trained", SYNC_SETTINGS | {"loss_type": "cispo", "cast_lm_head_to_fp32": True}),
    "an unused vision tower": ("gemma3", None, {"max_steps": 2, "activation_checkpointing": True}),
    "offload": ("qwen2", None, ADAM | {"beta": 0.5, "max_steps": 2, "num_iterations": 2}),
    # The auxiliary loss depends on how the rows are divided into micro-batches.
    "mixture of experts": ("qwen3_moe", None, TRANSFORMERS_SETTINGS | {"router_aux_loss_coef": 1e-9}),
    "hybrid": ("qwen3_5_text", "new", TRANSFORMERS_SETTINGS | {"backend": "auto"}),
}


@pytest.fixture(scope="module")
def model_factory(tmp_path_factory):
    """A function from an architecture to the directory of its saved model."""
    return cache(lambda architecture: save_model(tmp_path_factory.mktemp(architecture), architecture))


def train_fixed_steps(model, case, ranks, stage=None):
    """Train on the fixed rollouts, and return the weight update, the step scores and the step advantages."""
    _, adapter, settings = CASES[case]
    if adapter == "trained":  # loaded before there are arguments, so that DeepSpeed's engine is the first to shard it
        torch.manual_seed(0)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(model), build_lora_config(init_lora_weights=False))
    rewards = [OUTCOME_REWARD, ReasoningScore(), ReasoningScore(name="live", reads="policy")]
    rewards += [] if case == "hybrid" else [AttentionEntropy()]  # a recurrent layer has no attention weights
    batch = {"per_device_train_batch_size": 8 // ranks**2, "gradient_accumulation_steps": ranks}
    trainer = make_trainer(
        model, rewards, lora=build_lora_config() if adapter == "new" else None, **ONE_GROUP | batch | settings
    )
    offloads = ranks == 2 and case == "offload"
    if offloads:
        from tests.helpers.cpu_adam import replace_adam_kernel  # imports DeepSpeed

        replace_adam_kernel()
    weight_update = compute_weight_update(trainer)
    if ranks == 2:
        assert_layout(trainer, stage)
        assert not offloads or type(trainer.deepspeed.optimizer.optimizer).__name__ == "DeepSpeedCPUAdam"
        frozen_weights = trainer.reference.frozen_model.model.parameters()
        assert (
            stage != 3 or adapter or all(w.numel() == 0 and len(w.ds_tensor) <= w.ds_numel / 2 for w in frozen_weights)
        )
    records = trainer.scored_batch.gather_records()
    signals = [value for record in records for scores in record["step_scores"].values() for value in scores]
    advantages = [value for record in records for value in record["step_advantages"]]
    return weight_update, torch.tensor(signals), torch.tensor(advantages)


@cache
def train_in_one_process(model, case):
    return train_fixed_steps(model, case, 1)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        *product(list(CASES)[:4], ZERO_STAGES),
        ("an unused vision tower", "ddp"),
        ("offload", "zero3-offload"),
        *product(["mixture of experts", "hybrid"], ["ddp", "zero3"]),
    ],
)
def test_signals_advantages_and_updates_match_a_single_process(model_factory, case, layout):
    model = model_factory(CASES[case][0])
    for results in launch_ranks(
        layout, train_fixed_steps, model, case, 2, ZERO_STAGES[layout.removesuffix("-offload")]
    ):
        for actual, expected in zip(results, train_in_one_process(model, case), strict=True):
            assert_tensors_close(actual, expected)


@pytest.mark.parametrize(("layout", "adapter"), [("zero2", "lora=null"), ("zero3", "lora.r=2")])
def test_deepspeed_trains_in_bfloat16(model_factory, tmp_path, layout, adapter):
    settings = ("trainer.bf16=true", "trainer.beta=0.1", "trainer.cast_lm_head_to_fp32=true", adapter)
    launch_ranks(layout, run_training, model_factory("gemma3"), tmp_path, *SHORT_RUN_OVERRIDES, NO_GRADER, *settings)
    first, second = read_jsonl(tmp_path / "metrics.jsonl")
    assert first["kl"] < 1e-4 and 0 < second["grad_norm"] < 100
    assert {w.dtype for w in load_file(next(tmp_path.glob("final/*.safetensors"))).values()} == {torch.bfloat16}


class UnbalancedResult(NamedTuple):
    fingerprint: tuple
    weight_update: torch.Tensor
    signal_values: torch.Tensor | None
    samples: list


def run_unbalanced_workload(model, ranks):
    """Give rank 0 the only trained rows, all signal passes and all generation requests."""
    outcome = build_outcome_reward([1, 0, 1, 0, None, None, None, None])
    trainer = make_trainer(model, [outcome, ReasoningScore()], per_device_train_batch_size=8 // ranks, beta=0.1)
    fingerprint = hash_parameters(trainer.model), sample_parameters(trainer.model)
    weight_update = compute_weight_update(trainer)
    is_main_rank = trainer.accelerator.is_main_process

    responses = RESPONSES[:4] * 5 if is_main_rank else []
    rollouts = trainer.generator.create_rollouts([[5] * 480] * len(responses), responses, [{}] * len(responses))
    values = []
    for signal in (LogProb(), Entropy(), LensDivergence(), Hidden(1)):
        for signal_values in trainer.compute_frozen_signals(rollouts, [signal]):
            values.extend(value.flatten() for value in signal_values.values())

    runner = ModelRunner(trainer.model)
    samples = []
    for free_bytes in (0, 2**40):  # gather one layer at a time, then the full model
        requests = [GenerationRequest([5, 6], seed) for seed in range(3 if is_main_rank else 0)]
        with (
            patch.object(zero3_inference, "get_free_memory", return_value=free_bytes),
            trainer.create_engine() as engine,
        ):
            gathered_count = sum(all(weight.numel() for weight in layer.parameters()) for layer in runner.layers)
            samples.append([request.tokens for request in engine.generate(requests)])
        assert gathered_count == (0 if is_sharded(runner.lm_head_weight) and not free_bytes else 4)
    return UnbalancedResult(fingerprint, weight_update, torch.cat(values) if is_main_rank else None, samples)


def run_workload_and_list_sockets(model):
    result = run_unbalanced_workload(model, 2)
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    # The other port is torch's rendezvous, which the launcher opens for real runs.
    return result, [address.ip for address in listening if address.port != int(os.environ["MASTER_PORT"])]


@pytest.fixture(scope="module")
def single_process_result(tiny_model):
    (result,) = launch_ranks(None, run_unbalanced_workload, tiny_model, 1)
    return result


@pytest.mark.parametrize("layout", ["ddp", "zero3"])
def test_unbalanced_ranks_match_a_single_process_and_listen_on_loopback_only(tiny_model, single_process_result, layout):
    expected = single_process_result
    (first, first_addresses), (second, second_addresses) = launch_ranks(
        layout, run_workload_and_list_sockets, tiny_model
    )
    assert first.fingerprint == second.fingerprint == expected.fingerprint
    assert_tensors_close(first.weight_update, expected.weight_update)
    assert_tensors_close(first.signal_values, expected.signal_values)
    assert first.samples == expected.samples
    assert expected.samples[0] == expected.samples[1]
    assert first_addresses
    assert all(ip_address(address).is_loopback for address in first_addresses + second_addresses)


def train_with_failing_reward(model):
    def raise_on_rank_1(completions, **_):
        return [1 / (1 - int(os.environ["RANK"]))] * len(completions)

    make_trainer(model, [raise_on_rank_1, ReasoningScore()], per_device_train_batch_size=4).train()


@pytest.mark.parametrize("layout", ["ddp", "zero3"])
def test_reward_error_on_one_rank_terminates_all_ranks(tiny_model, layout):
    assert Job(layout, train_with_failing_reward, tiny_model).wait_for_exit_codes(grace_seconds=60) == [1, 1]
