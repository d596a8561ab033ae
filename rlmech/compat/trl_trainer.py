"""The private parts of `trl.GRPOTrainer` that rlmech overrides, reads or patches.

Reason: TRL has no public hooks for per-token advantages, a custom generation engine or a shared reference pass.
Remove each entry when TRL offers a public equivalent. tests/unit/compat/test_trl_trainer.py checks the contract.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from trl import GRPOConfig, GRPOTrainer

from rlmech.compat.patching import override_attribute

# The private methods that `MechGRPOTrainer` overrides, with their parameters after `self`.
OVERRIDDEN_METHODS = {
    "_calculate_rewards": ["inputs", "prompts", "completions", "completion_ids_list"],
    "_generate": ["prompts"],
    "_generate_and_score_completions": ["inputs"],
    "_generate_single_turn": ["prompt_ids", "images", "num_generations"],
    "_get_per_token_logps_and_entropies": [
        "model",
        "input_ids",
        "attention_mask",
        "logits_to_keep",
        "batch_size",
        "compute_entropy",
        "compute_aux_loss",
        "images",
        "sampling_mask",
    ],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_prepare_inputs": ["generation_batch"],
    "_save": ["output_dir", "state_dict"],
    "_save_checkpoint": ["model", "trial"],
    "_send_telemetry": [],
    "_tokenize_prompts": ["prompts"],
}
# The private attributes that this module reads. The second list exists only with an `environment_factory`.
PRIVATE_ATTRIBUTES = ["_entropy_bonus_enabled", "_get_output_dir", "_is_vlm", "_metrics", "_tokenizer"]
ENVIRONMENT_ATTRIBUTES = ["_batch_environments", "_env_tools"]


class GenerationOutput(NamedTuple):
    """The result of `GRPOTrainer._generate`. Each list has one entry per row of this rank."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    tool_mask: list[list[int]] | None  # 1 for the policy's tokens, 0 for a tool's or an environment's
    completions: list[Any]
    logprobs: list[list[float]] | None
    sampling_mask: list[list[list[int]]] | None
    extra_fields: dict[str, Any]
    images: list[Any] | None


class TurnOutput(NamedTuple):
    """The result of `GRPOTrainer._generate_single_turn`. Only vLLM returns the optional fields."""

    completion_ids: list[list[int]]
    logprobs: list[list[float]] | None = None
    sampling_mask: list[list[list[int]]] | None = None


def get_tokenizer(trainer: GRPOTrainer) -> Any:
    """Return the tokenizer, also where `processing_class` is a multimodal processor."""
    return trainer._tokenizer


def has_processor(trainer: GRPOTrainer) -> bool:
    """Return whether `processing_class` is a multimodal processor."""
    return trainer._is_vlm


def has_entropy_bonus(trainer: GRPOTrainer) -> bool:
    """Return whether the loss differentiates through the entropy."""
    return trainer._entropy_bonus_enabled


def get_tools(trainer: GRPOTrainer, row_index: int) -> list[Any] | None:
    """Return the tools of the generation batch's row at `row_index`, including those of its environment."""
    if trainer.environment_factories:
        return trainer._env_tools[trainer._batch_environments[row_index]]
    return trainer.tools


def get_pending_metrics(trainer: GRPOTrainer) -> dict[str, list[float]]:
    """Return the mutable lists of metric values that the next `log` call averages, for the current mode."""
    return trainer._metrics["train" if trainer.model.training else "eval"]


def get_output_directory(trainer: GRPOTrainer, trial: Any) -> str:
    """Return the directory that holds the checkpoints, which depends on `trial` in a hyperparameter search."""
    return trainer._get_output_dir(trial)


@contextmanager
def override_init_arguments(args: GRPOConfig, **values: Any) -> Iterator[None]:
    """Set `values` on `args` for `GRPOTrainer.__init__`, and disable the setup that rlmech replaces.

    TRL would load the reference model from disk, reject `sync_ref_model` with an adapter, and cast an `lm_head` that
    DeepSpeed casts back.
    """
    disabled = {"beta": 0.0, "sync_ref_model": False, "cast_lm_head_to_fp32": False}
    with ExitStack() as stack:
        for name, value in (disabled | values).items():
            stack.enter_context(override_attribute(args, name, value))
        yield


def disable_reference_pass(trainer: GRPOTrainer) -> AbstractContextManager[None]:
    """Make `_generate_and_score_completions` omit `ref_per_token_logps`, which it computes unless `beta` is 0."""
    return override_attribute(trainer, "beta", 0.0)


def compute_completion_logprobs(trainer: GRPOTrainer, model: nn.Module, batch: dict[str, Any]) -> Tensor:
    """Compute the log-probabilities of the completions in `batch` under `model`, shape (rows, completion tokens)."""
    args = trainer.args
    logprobs, _, _ = trainer._get_per_token_logps_and_entropies(
        model,
        torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1),
        torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1),
        batch["completion_ids"].size(1),
        batch_size=args.per_device_train_batch_size if trainer.model.training else args.per_device_eval_batch_size,
        images=batch.get("images"),
        sampling_mask=batch.get("sampling_mask"),
    )
    return logprobs


@contextmanager
def override_sampling_params(trainer: GRPOTrainer, max_tokens: int | None, temperature: float | None) -> Iterator[None]:
    """Set the parameters that are not None on TRL's generation backend, which takes no per-call arguments."""
    settings = trainer.vllm_generation if trainer.use_vllm else trainer.generation_config
    length_name = "max_completion_length" if trainer.use_vllm else "max_new_tokens"
    with ExitStack() as stack:
        for name, value in {length_name: max_tokens, "temperature": temperature}.items():
            if value is not None:
                stack.enter_context(override_attribute(settings, name, value))
        yield


def pass_tokenizer_to_generate(trainer: GRPOTrainer) -> AbstractContextManager[None]:
    """Give `model.generate` the tokenizer that it needs for `stop_strings`, which TRL does not pass."""
    generate = partial(trainer.model.generate, tokenizer=trainer._tokenizer)
    return override_attribute(trainer.model, "generate", generate)
