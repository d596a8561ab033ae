"""Public hooks into the private parts of TRL's `VLLMGeneration`.

Reason: TRL merges a LoRA adapter into a colocated engine's weights, and has no argument for the generation class, the
engine's options or a request's cancellation. Remove this module when TRL loads adapters into a colocated engine and
accepts those arguments. tests/unit/compat/test_trl_vllm.py checks the contract.
"""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from trl import GRPOTrainer
from trl.generation import vllm_generation
from trl.trainer import grpo_trainer

from rlmech.compat.patching import override_attribute

PRIVATE_ATTRIBUTES = ["_adapter_name", "_dist", "_init_vllm", "_llm_weights_sleeping", "_lora_dir", "_lora_version"]


def override_generation_class(factory: Callable[..., Any]) -> AbstractContextManager[None]:
    """Make a `GRPOTrainer` that is created inside the block call `factory` in place of `VLLMGeneration`."""
    return override_attribute(grpo_trainer, "VLLMGeneration", factory)


def wrap_vllm_requests(trainer: GRPOTrainer, wrap: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace this rank's vLLM request function by `wrap(function, empty_result)` inside the block.

    `empty_result` is a result without completions, which TRL distributes among the ranks like any other. A
    tensor-parallel engine's function is not wrapped, since it synchronizes with other ranks.
    """
    if trainer.vllm_mode == "server" and trainer.accelerator.is_main_process:
        client = trainer.vllm_generation.vllm_client
        empty_result: dict[str, list[Any]] = {"prompt_ids": [], "completion_ids": [], "logprobs": []}
        return override_attribute(client, "generate", wrap(client.generate, empty_result))
    if trainer.vllm_mode == "colocate" and trainer.vllm_tensor_parallel_size == 1:
        llm = trainer.vllm_generation.llm
        return override_attribute(llm, "generate", wrap(llm.generate, []))
    return nullcontext()


class ExtensibleVLLMGeneration(vllm_generation.VLLMGeneration):
    """A `VLLMGeneration` whose subclass creates the colocated engine and validates the server."""

    _llm_weights_sleeping: bool

    def prepare_initialization(self) -> None:
        """Run before the engine or the client is created."""
        raise NotImplementedError

    def create_engine(self, llm_class: Callable[..., Any], **options: Any) -> Any:
        """Create the colocated engine from `llm_class`, which is `vllm.LLM`, and TRL's `options` for it."""
        raise NotImplementedError

    def validate_server(self, server_info: dict[str, Any], model: Any, max_staleness: int) -> bool:
        """Return whether the server loads the adapter of `model`. TRL raises this method's error on every rank."""
        raise NotImplementedError

    def wake_weights(self) -> None:
        """Move a sleeping colocated engine's weights back to the GPU."""
        if self._llm_weights_sleeping:
            vllm_generation.empty_cache()
            self.llm.wake_up(tags=["weights"])
            self._llm_weights_sleeping = False

    def export_adapter(self) -> tuple[int, Path]:
        """Save the adapter in place of the previous one, and return its new id and directory. Call it on every rank."""
        self._lora_version += 1  # vLLM caches adapters by id, and prefixes by adapter name
        directory = Path(self._lora_dir, f"policy-{self._lora_version}")
        self.accelerator.wait_for_everyone()  # until no rank's engine reads the previous adapter
        if self.accelerator.is_main_process:
            shutil.rmtree(self._lora_dir, ignore_errors=True)
        trainable_parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        with self._dist.gather_params(trainable_parameters):
            vllm_generation.save_lora_adapter(self.model, self.accelerator, self._adapter_name, str(directory))
        self.accelerator.wait_for_everyone()
        return self._lora_version, directory

    def _init_vllm(self) -> None:
        self.prepare_initialization()
        if self.mode == "colocate":
            patch = override_attribute(vllm_generation, "LLM", partial(self.create_engine, vllm_generation.LLM))
        else:
            patch = override_attribute(vllm_generation, "select_adapter_sync", self.validate_server)
        with patch:
            super()._init_vllm()
