"""The batch sizes and the estimated GPU memory of a config, as a dry run prints them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Conv1D, PreTrainedConfig, PreTrainedModel
from trl import GRPOConfig

from rlmech.config.run import Config
from rlmech.distributed.zero3_parameters import disable_zero3_init
from rlmech.errors import UserError
from rlmech.models.loading import read_model_config
from rlmech.models.runner import ModelRunner
from rlmech.rewards import Reward

ASSUMED_PROMPT_LENGTH = 512  # so that the estimate needs neither the data nor the tokenizer
LOGIT_CHUNK_BYTES = 16 * 2**27  # four float32 copies of one chunk of logits on a GPU
GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The dimensions that determine a model's memory use."""

    parameter_count: int
    trainable_count: int
    quantized_count: int
    bytes_per_quantized_weight: float
    lm_head_count: int
    num_layers: int
    hidden_size: int
    intermediate_size: int
    kv_elements_per_token: int
    context_length: int


class StateBytes(NamedTuple):
    """The bytes per GPU that persist between steps."""

    weights: float
    optimizer: float  # gradients, Adam's two moments, and any float32 copy of the trainable parameters


def describe_sizes(
    config: Config, args: GRPOConfig, lora: LoraConfig | None, rewards: Sequence[Any], device_count: int | None
) -> list[str]:
    """Return lines of text that give the batch sizes and the memory per GPU on `device_count` devices.

    `device_count` defaults to the launcher's world size, or without a launcher to the number of local GPUs.
    """
    if not device_count:
        device_count = args.world_size if args.world_size > 1 else max(1, torch.cuda.device_count())
    default_batch_size = args.per_device_train_batch_size * args.steps_per_generation * device_count
    generation_batch_size = config.trainer.get("generation_batch_size") or default_batch_size
    lines = ["", *_describe_batches(args, device_count, generation_batch_size), ""]
    try:
        shape = _load_model_shape(config.model, lora, args.model_init_kwargs or {})
    except ValueError as error:  # the model may not be downloaded yet
        return [*lines, f"Memory is not estimated. {' '.join(str(error).split())}"]
    model_count = 1 if lora else 1 + _count_frozen_copies(args, rewards)
    state_bytes = _estimate_state_bytes(shape, config.dtype, model_count, device_count)
    return [*lines, *_describe_memory(shape, args, state_bytes, generation_batch_size // device_count)]


def _describe_batches(args: GRPOConfig, device_count: int, generation_batch_size: int) -> Iterator[str]:
    micro_batch_size = args.per_device_train_batch_size
    group_size = args.num_generations
    if generation_batch_size % group_size or generation_batch_size % (micro_batch_size * device_count):
        raise UserError(
            f"On {device_count} devices a generation batch has {generation_batch_size} responses, which is not a "
            f"multiple of both `num_generations` ({group_size}) and `per_device_train_batch_size` × devices "
            f"({micro_batch_size * device_count}). Change one of them."
        )
    global_batch_size = micro_batch_size * args.gradient_accumulation_steps * device_count
    yield (
        f"Optimizer step:   {micro_batch_size} per device × {args.gradient_accumulation_steps} accumulated × "
        f"{device_count} devices = {global_batch_size} responses"
    )
    yield (
        f"Generation batch: {generation_batch_size // group_size} prompts × {group_size} samples = "
        f"{generation_batch_size} responses, {generation_batch_size // device_count} per device; "
        f"steps per batch: {generation_batch_size * args.num_iterations / global_batch_size:g}"
    )
    if args.max_steps > 0:
        prompt_count = args.max_steps * global_batch_size // args.num_iterations // group_size
        yield f"Run:              {args.max_steps} steps, {prompt_count:,} prompts"


def build_meta_model(config: PreTrainedConfig, dtype: str = "float32") -> PreTrainedModel:
    """Build the model of `config` on the meta device, which allocates no weights."""
    with disable_zero3_init(), torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=getattr(torch, dtype), trust_remote_code=False
        )


def _load_model_shape(model_name: str, lora: LoraConfig | None, model_init_kwargs: dict[str, Any]) -> ModelShape:
    """Read the dimensions from the model's modules, which needs only its config."""
    source = read_model_config(model_name, **model_init_kwargs)
    model = build_meta_model(source.config)
    runner = ModelRunner(model)
    lm_head = runner.lm_head or model.get_input_embeddings()  # some models multiply by the embeddings directly
    hidden_size = lm_head.weight.shape[1]
    parameter_count = model.num_parameters()
    linear_layers = [module for module in runner.layers.modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    quantization = source.base_kwargs.get("quantization_config") or {}
    is_quantized = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    shape = ModelShape(
        parameter_count=parameter_count,
        trainable_count=parameter_count,
        quantized_count=sum(layer.weight.numel() for layer in linear_layers) if is_quantized else 0,
        bytes_per_quantized_weight=0.5 + 4 / 64 if quantization.get("load_in_4bit") else 1,  # a scale per 64 weights
        lm_head_count=lm_head.weight.numel(),
        num_layers=max(1, len(runner.layers)),
        hidden_size=hidden_size,
        intermediate_size=_get_intermediate_size(runner.config, hidden_size),
        kv_elements_per_token=runner.cache_bytes_per_token // torch.float32.itemsize,
        context_length=runner.context_length,
    )
    if not lora:
        return shape
    with disable_zero3_init(), torch.device("meta"):
        trainable_count, _ = get_peft_model(model, copy.deepcopy(lora)).get_nb_trainable_parameters()
    return replace(shape, trainable_count=trainable_count)


def _get_intermediate_size(config: PreTrainedConfig, hidden_size: int) -> int:
    """Return the MLP activations per token, which in a mixture of experts are those of the active experts."""
    values = config.to_dict()
    expert_count = values.get("num_experts_per_tok")
    size = (expert_count and values.get("moe_intermediate_size")) or values.get("intermediate_size") or 4 * hidden_size
    return (max(size) if isinstance(size, list) else size) * (expert_count if isinstance(expert_count, int) else 1)


def _count_frozen_copies(args: GRPOConfig, rewards: Sequence[Any]) -> int:
    """Count the model copies that full fine-tuning holds in addition to the policy."""
    has_reference_model = bool(args.beta)
    has_scoring_model = any(isinstance(reward, Reward) and reward.needs_frozen_model for reward in rewards)
    if args.sync_ref_model:  # the reference model changes, so it cannot also be the scoring model
        return has_reference_model + has_scoring_model
    return int(has_reference_model or has_scoring_model)


def _estimate_state_bytes(shape: ModelShape, dtype: str, model_count: int, device_count: int) -> dict[str, StateBytes]:
    """Estimate the memory of the weights and of AdamW under each parallelism strategy."""
    has_adapter = shape.trainable_count < shape.parameter_count
    bytes_per_parameter = {"auto": 2 if has_adapter else 4, "float32": 4}.get(dtype, 2)
    adapter_bytes = 4 * shape.trainable_count if has_adapter else 0
    unquantized_count = shape.parameter_count - shape.quantized_count
    quantized_bytes = shape.bytes_per_quantized_weight * shape.quantized_count
    ddp_weight_bytes = (bytes_per_parameter * unquantized_count + quantized_bytes) * model_count + adapter_bytes
    bfloat16_weight_bytes = (2 * unquantized_count + quantized_bytes) * model_count
    gathered_bytes = 2 * (shape.lm_head_count + 2 * shape.parameter_count / shape.num_layers)
    sharded_optimizer_bytes = 16 * shape.trainable_count / device_count
    unpartitioned = {
        "DDP": StateBytes(ddp_weight_bytes, 12 * shape.trainable_count),
        "ZeRO-2": StateBytes(bfloat16_weight_bytes, sharded_optimizer_bytes),
    }
    if shape.quantized_count:
        return unpartitioned
    return unpartitioned | {
        "ZeRO-3": StateBytes(bfloat16_weight_bytes / device_count + gathered_bytes, sharded_optimizer_bytes),
        "ZeRO-3, offload": StateBytes(gathered_bytes, 0),
    }


def _estimate_update_bytes(shape: ModelShape, args: GRPOConfig, sequence_length: int) -> int:
    """Estimate the activations and logits of one micro-batch's forward and backward pass in bfloat16."""
    layer_bytes = 2 * (10 * shape.hidden_size + 3 * shape.intermediate_size)  # saved per token by one decoder layer
    if args.activation_checkpointing:
        token_bytes = 2 * shape.hidden_size * shape.num_layers + 2 * layer_bytes
    else:
        token_bytes = layer_bytes * shape.num_layers
    lm_head_bytes = LOGIT_CHUNK_BYTES + 4 * shape.lm_head_count * args.cast_lm_head_to_fp32
    return token_bytes * sequence_length * args.per_device_train_batch_size + lm_head_bytes


def _describe_memory(
    shape: ModelShape, args: GRPOConfig, state_bytes: dict[str, StateBytes], responses_per_device: int
) -> Iterator[str]:
    """Format the memory table. The KV cache and the update's activations are never allocated together."""
    max_response_length = args.max_completion_length or shape.context_length
    sequence_length = min(shape.context_length, ASSUMED_PROMPT_LENGTH + max_response_length)
    update_bytes = _estimate_update_bytes(shape, args, sequence_length)
    yield (
        f"Estimated GiB per GPU, for {shape.parameter_count:,} weights of which {shape.trainable_count:,} train, "
        f"at {sequence_length:,} tokens:"
    )
    yield f"  {'':16}{'weights':>10}{'optimizer':>10}{'update':>10}{'total':>10}"
    for strategy, state in state_bytes.items():
        columns = (state.weights, state.optimizer, update_bytes, sum(state) + update_bytes)
        yield f"  {strategy:16}" + "".join(f"{byte_count / GIB:10.1f}" for byte_count in columns)
    if not args.use_vllm:
        kv_cache_bytes = 2 * shape.kv_elements_per_token * sequence_length * responses_per_device
        yield (
            f"The KV cache takes up to {kv_cache_bytes / GIB:.1f} in place of the update's; "
            "with less, fewer sequences generate concurrently."
        )
    elif args.vllm_mode == "colocate":
        yield f"vLLM takes a further {args.vllm_gpu_memory_utilization:.0%} of each GPU."
