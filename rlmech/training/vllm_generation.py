"""A subclass of TRL's vLLM backend whose engine has the same base weights and adapter as the policy.

By default TRL merges a LoRA adapter into the engine's bfloat16 weights, which rounds away most of a small update.
Here the engine holds the base weights, and loads the adapter separately.
"""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from trl.generation import vllm_generation as trl_vllm

from rlmech.compat.trl_vllm import ExtensibleVLLMGeneration, override_generation_class
from rlmech.errors import UserError
from rlmech.training.base_files import get_base_revision
from rlmech.training.vllm_memory import compute_memory_fraction
from rlmech.utils.extras import require_extra
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

# The other initializations, such as PiSSA, change the base weights, which vLLM reads from the base model's files.
_ADAPTER_ONLY_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica")
_MERGE_SUGGESTION = re.compile(r"(, or| ) ?sync merged weights instead\.", re.IGNORECASE)


def override_vllm_generation(init_kwargs: dict[str, Any] | None) -> AbstractContextManager[None]:
    """Make a `GRPOTrainer` that is created inside the block use `PolicyVLLMGeneration`."""
    return override_generation_class(partial(PolicyVLLMGeneration, init_kwargs))


class PolicyVLLMGeneration(ExtensibleVLLMGeneration):
    """Sends an adapter to vLLM unmerged, and raises `UserError` for a configuration in which vLLM cannot load it."""

    def __init__(self, init_kwargs: dict[str, Any] | None, model: Any, **options: Any) -> None:
        """`init_kwargs` are the trainer's `model_init_kwargs`, and the other arguments are TRL's."""
        self._base_revision = get_base_revision(model, init_kwargs)
        super().__init__(model, **options)

    def prepare_initialization(self) -> None:
        """Check that vLLM is installed and supports the adapter, and disable its usage statistics by default."""
        if not trl_vllm.is_vllm_available():
            require_extra("vllm")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        self._adapter_rank = _get_servable_rank(self.model) if isinstance(self.model, PeftModel) else None

    def sync_weights(self) -> None:
        """Send the policy to the engine. Call it on every rank."""
        if self.mode != "colocate" or self._adapter_rank is None:
            return super().sync_weights()
        self.wake_weights()
        adapter_id, directory = self.export_adapter()
        self.llm.select_adapter(adapter_id, directory)

    def create_engine(self, llm_class: Callable[..., Any], **options: Any) -> Any:
        """Create the colocated engine with the base revision, LoRA, and a `gpu_memory_utilization` that fits."""
        options["revision"] = options["tokenizer_revision"] = self._base_revision
        fraction = compute_memory_fraction(
            self.model, self.max_model_length, self.tensor_parallel_size, _get_device_memory(self.accelerator.device)
        )
        if fraction > self.gpu_memory_utilization:
            logger.info(
                f"Raising `vllm_gpu_memory_utilization` to {fraction}, to hold the model and one full-length sequence."
            )
            options["gpu_memory_utilization"] = fraction
        if self._adapter_rank is None:
            return llm_class(**options)
        return AdapterEngine(llm_class(**options, enable_lora=True, max_lora_rank=self._adapter_rank))

    def validate_server(self, server_info: dict[str, Any], model: PeftModel, max_staleness: int) -> bool:
        """Return True if the server can load the adapter, and raise `UserError` where TRL would merge it instead."""
        lora_config = server_info["lora_config"]
        model_config = server_info["model_config"]
        adapter_count = max_staleness + 2  # TRL loads the next adapter before it unloads the previous one
        if (
            lora_config is None
            or lora_config["max_lora_rank"] < self._adapter_rank
            or lora_config["max_loras"] < adapter_count
        ):
            raise UserError(
                f"The vLLM server cannot load the LoRA adapter. Restart it with `--enable-lora --max-lora-rank "
                f"{self._adapter_rank} --max-loras {adapter_count}`, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its "
                "environment."
            )
        if server_info["parallel_config"]["data_parallel_size"] > 1:
            raise UserError(
                "A LoRA adapter reaches only one replica of a data-parallel vLLM server. Restart it with "
                "`--tensor-parallel-size` in place of `--data-parallel-size`, or set `vllm_mode: colocate`."
            )
        if model_config["quantization"] is not None:
            raise UserError(
                f"The vLLM server's model is quantized ({model_config['quantization']}), and the policy's base model "
                f"is not. Serve {model.name_or_path} without quantization."
            )
        _validate_served_base(model.name_or_path, self._base_revision, model_config)
        return True


class AdapterEngine:
    """A `vllm.LLM` whose requests all use the latest adapter, also those that a `rollout_func` makes."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._lora_request = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def select_adapter(self, adapter_id: int, directory: Path) -> None:
        """Use the adapter in `directory` for later requests. vLLM loads it lazily, and evicts the previous one."""
        from vllm.lora.request import LoRARequest

        self._lora_request = LoRARequest(directory.name, adapter_id, str(directory))

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self._llm.generate(*args, **{"lora_request": self._lora_request} | kwargs)

    def chat(self, *args: Any, **kwargs: Any) -> Any:
        return self._llm.chat(*args, **{"lora_request": self._lora_request} | kwargs)

    def sleep(self, level: int) -> None:
        """Offload the base weights to main memory. TRL's level 2 would discard them, and they are never sent again."""
        self._llm.sleep(level=min(level, 1))


def _get_servable_rank(model: PeftModel) -> int:
    """Return the `max_lora_rank` that the adapter needs, or raise `UserError` if vLLM cannot reproduce the policy."""
    try:
        config: LoraConfig = trl_vllm.validate_lora_for_vllm_sync(model)
        if config.init_lora_weights not in _ADAPTER_ONLY_INITIALIZATIONS:
            raise ValueError(f"`init_lora_weights={config.init_lora_weights!r}` changes the base weights.")
        if config.trainable_token_indices:
            raise ValueError("`trainable_token_indices` trains embeddings, which are not part of a LoRA adapter.")
        if getattr(model.config, "quantization_config", None) is not None:
            raise ValueError("The base model is quantized, and vLLM's copy would not be quantized in the same way.")
        return trl_vllm.round_lora_rank(max([config.r, *config.rank_pattern.values()]))
    except ValueError as error:
        cause = _MERGE_SUGGESTION.sub("", str(error)).rstrip(".")
        raise UserError(
            f"vLLM cannot sample from this adapter. {cause}. Change that setting, or set `use_vllm: false`."
        ) from error


def _validate_served_base(name: str, revision: str | None, model_config: dict[str, Any]) -> None:
    """Reject a server that names another base model. A path cannot be compared, as it may be on another machine."""
    served_name = model_config["model"]
    served_revision = model_config["revision"] or ""
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", served_name) and not Path(served_name).exists()
    is_commit = re.fullmatch(r"[0-9a-f]{40}", served_revision)
    is_other_model = served_name.lower() != name.lower() or (is_commit and served_revision != revision)
    if revision and is_hub_id and is_other_model:
        raise UserError(
            f"The vLLM server's model is {served_name} at {served_revision or 'main'}, which is not the adapter's "
            f"base model. Restart it with `vllm serve {name} --revision {revision}`."
        )


def _get_device_memory(device: torch.device) -> float:
    """Return the total bytes of a GPU. The fraction does not limit other devices."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else float("inf")
