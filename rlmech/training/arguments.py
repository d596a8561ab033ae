"""TRL's arguments with rlmech's defaults, and validation of their combinations.

Checkpoints pickle `MechGRPOConfig`, so this module's path must not change.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from trl import GRPOConfig

from rlmech.compat.transformers_trainer import use_single_gpu
from rlmech.distributed.network import select_network_interface
from rlmech.errors import UserError
from rlmech.models.hardware import get_default_dtype
from rlmech.rewards import Reward
from rlmech.utils.extras import require_extra
from rlmech.utils.logging import get_logger
from rlmech.utils.secrets import redact_secrets, wrap_secrets

logger = get_logger(__name__)

MIXED_PRECISION_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}  # by Accelerate's `mixed_precision`


@dataclass
class MechGRPOConfig(GRPOConfig):
    """`trl.GRPOConfig` with defaults that are valid on both CPUs and GPUs. It has no fields of its own."""

    scale_rewards: str = field(
        default="none",
        metadata={
            "help": "How to normalize advantages. Dividing by a group's standard deviation would scale a small reward "
            "to unit variance wherever all answers are wrong."
        },
    )
    logging_steps: float = field(default=1, metadata={"help": "The number of steps between logged metrics."})
    disable_dropout: bool = field(
        default=True,
        metadata={"help": "Whether to disable dropout, with which the trained policy differs from the sampled one."},
    )
    use_cpu: bool = field(
        default_factory=lambda: not torch.cuda.is_available(),
        metadata={"help": "Whether to train on the CPU. It is true by default where CUDA is unavailable."},
    )
    ref_model_mixup_alpha: float = field(
        default=1.0,
        metadata={"help": "The policy's weight when `sync_ref_model` updates the reference. 1 copies the policy."},
    )
    vllm_importance_sampling_mode: str = field(
        default="token_truncate",
        metadata={
            "help": "How to correct for the difference between vLLM and the policy. Masking sequences would shrink "
            "the gradients of long responses."
        },
    )
    vllm_server_host: str = field(default="127.0.0.1", metadata={"help": "The host of the vLLM server."})

    def __post_init__(self) -> None:
        if self.deepspeed or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
            require_extra("deepspeed")
        if not torch.accelerator.is_available():  # or importing DeepSpeed, which Accelerate does, warns on stdout
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        select_network_interface(include_gpu_libraries=not (self.use_vllm and self.vllm_mode == "server"))
        self.bf16: bool | None
        if self.bf16 is None:
            self.bf16 = not (self.use_cpu or self.fp16) and get_default_dtype() == torch.bfloat16
        super().__post_init__()
        if self.n_gpu > 1:
            logger.info(f"Using one of {self.n_gpu} GPUs. To use them all, start the run with `accelerate launch`.")
            use_single_gpu(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the arguments without secrets. Experiment trackers receive this dictionary."""
        return redact_secrets(super().to_dict())


def wrap_argument_secrets(args: GRPOConfig) -> None:
    """Keep the secrets in `args` from being pickled, since transformers pickles `args` into every saved model."""
    vars(args).update(wrap_secrets(vars(args)))


def get_zero_stage(args: GRPOConfig) -> int | None:
    """Return the ZeRO stage, or None without DeepSpeed."""
    return None if args.deepspeed_plugin is None else args.deepspeed_plugin.zero_stage


def validate_arguments(args: GRPOConfig, rewards: Sequence[Reward], adapted: bool, has_tools: bool = False) -> None:
    """Raise `UserError` if rlmech does not support `args` with these `rewards` and this type of fine-tuning."""
    dense_names = [reward.name for reward in rewards if reward.per != "response"]
    if dense_names and args.importance_sampling_level == "sequence":
        raise UserError(
            f"`importance_sampling_level: sequence` averages away the per-token advantages of {dense_names[0]!r}. "
            "Set it to `token`."
        )
    if args.sync_ref_model and not args.beta:
        raise UserError("`sync_ref_model` updates the KL reference, but `beta` is 0. Set `beta` above 0.")
    if args.sync_ref_model and adapted and args.ref_model_mixup_alpha != 1:
        raise UserError(
            f"`ref_model_mixup_alpha` is {args.ref_model_mixup_alpha}, but interpolating LoRA factors does not "
            "interpolate the weights. Set `ref_model_mixup_alpha: 1`."
        )
    if has_tools and get_zero_stage(args) == 3 and not args.use_vllm:
        raise UserError(
            "With tools or an environment, ranks generate different numbers of turns, which ZeRO-3 does not permit. "
            "Use DDP or ZeRO-2, or set `use_vllm`."
        )
    if args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP"):
        raise UserError(
            "FSDP is enabled by `fsdp` or by the Accelerate config, and rlmech does not support FSDP. Use "
            "configs/accelerate/zero3.yaml."
        )
    plugin = args.deepspeed_plugin
    if plugin is not None:
        if plugin.get_value("zero_optimization.offload_param.device") == "nvme":
            raise UserError(
                "DeepSpeed's `offload_param.device` is `nvme`, and rlmech does not support NVMe offload. Set it to "
                "`cpu`."
            )
        if plugin.get_value("tensor_parallel.autotp_size", 1) > 1:
            raise UserError(
                "DeepSpeed's `tensor_parallel.autotp_size` is above 1, and rlmech does not support tensor "
                "parallelism. Set it to 1, and use ZeRO-3."
            )
