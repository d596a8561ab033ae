"""The KL term's reference, which is the policy at step 0 or at the latest synchronization, and the frozen model."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from peft import LoraConfig, PeftModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback, TrainerState
from trl import GRPOConfig
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer.utils import add_fused_lm_head, is_adapter_zero_initialized, use_adapter

from rlmech.compat.trl_trainer import GenerationOutput, compute_completion_logprobs
from rlmech.distributed.zero3_parameters import gather_parameter, is_sharded, set_parameter
from rlmech.models.frozen_copy import create_frozen_copy
from rlmech.signals import LogProb, Signal
from rlmech.training.arguments import get_zero_stage
from rlmech.training.frozen_model import FrozenModel
from rlmech.training.logprobs import needs_trl_logprobs
from rlmech.training.loss_inputs import Batch, pad_like

if TYPE_CHECKING:
    from rlmech.training.trainer import MechGRPOTrainer

REFERENCE_ADAPTER = "ref"  # TRL's name for the adapter that is the reference
INITIAL_ADAPTER = "start"  # the frozen model's adapter, if `sync_ref_model` changes the reference
REFERENCE_FILE = "reference.safetensors"


class ReferenceManager:
    """Creates a trainer's KL reference and frozen model, which share their weights unless `sync_ref_model` is set."""

    def __init__(self, trainer: MechGRPOTrainer) -> None:
        self._trainer = trainer
        self.model: PreTrainedModel | None = None  # None with an adapter, or if `beta` is 0
        self.frozen_model: FrozenModel | None = None
        self._sync_callback: ReferenceSyncCallback | None = None
        self._is_static = bool(trainer.beta) and not trainer.args.sync_ref_model

        needs_frozen_model = self._is_static or any(reward.needs_frozen_model for reward in trainer.rewards)
        if isinstance(trainer.model, PeftModel):
            self._create_adapter_copies(needs_frozen_model)
        else:
            self._create_model_copies(needs_frozen_model)
        if trainer.args.sync_ref_model:
            self._sync_callback = ReferenceSyncCallback(trainer.model, self.model)
            trainer.add_callback(self._sync_callback)

    def get_signals(self, output: GenerationOutput) -> list[Signal]:
        """Return the signals that make the frozen model's scoring pass on `output` the reference pass too."""
        if self._can_use_frozen_pass(output.images, output.sampling_mask):
            return [LogProb(self._trainer.temperature)]
        return []

    def compute_logprobs(self, batch: Batch) -> Tensor:
        """Return the reference's log-probabilities of the latest generation `batch`, shape (rows, tokens)."""
        trainer = self._trainer
        if self._can_use_frozen_pass(batch.get("images"), batch.get("sampling_mask")):
            signal = LogProb(trainer.temperature)
            logprobs = [values[signal] for values in trainer.scored_batch.frozen_signal_values]
            return pad_like(logprobs, batch["completion_mask"])
        with torch.no_grad(), disable_gradient_checkpointing(trainer.model, trainer.args.gradient_checkpointing_kwargs):
            if self.model is not None:
                return compute_completion_logprobs(trainer, self.model, batch)
            policy = trainer.accelerator.unwrap_model(trainer.model)
            with use_adapter(policy, REFERENCE_ADAPTER if REFERENCE_ADAPTER in policy.peft_config else None):
                return compute_completion_logprobs(trainer, trainer.model, batch)

    def save_state(self, checkpoint: Path) -> None:
        """Save a reference that `sync_ref_model` changes to `checkpoint`. Call it on every rank."""
        if self._sync_callback:
            self._sync_callback.save_weights(checkpoint / REFERENCE_FILE, self._trainer.args.should_save)

    def load_state(self, checkpoint: Path) -> None:
        """Load a reference that `sync_ref_model` changes from `checkpoint`."""
        if self._sync_callback:
            self._sync_callback.load_weights(checkpoint / REFERENCE_FILE)

    def _can_use_frozen_pass(self, images: Any, sampling_mask: Any) -> bool:
        return (
            self._is_static
            and self.frozen_model is not None
            and self.frozen_model.is_initial_policy
            and not needs_trl_logprobs(self._trainer, images, sampling_mask)
        )

    def _create_adapter_copies(self, needs_frozen_model: bool) -> None:
        policy = self._trainer.model
        is_synchronized = self._trainer.args.sync_ref_model
        frozen_adapter = None
        if not is_adapter_zero_initialized(policy):
            frozen_adapter = INITIAL_ADAPTER if is_synchronized else REFERENCE_ADAPTER
        if is_synchronized:
            copy_adapter(policy, REFERENCE_ADAPTER)
        if needs_frozen_model:
            if frozen_adapter:
                copy_adapter(policy, frozen_adapter)
            self.frozen_model = FrozenModel(policy, frozen_adapter)

    def _create_model_copies(self, needs_frozen_model: bool) -> None:
        if self._trainer.beta:
            self.model = self._copy_policy()
        if needs_frozen_model:
            self.frozen_model = FrozenModel(self.model if self._is_static else self._copy_policy())

    def _copy_policy(self) -> PreTrainedModel:
        trainer = self._trainer
        model = create_frozen_copy(trainer.model, trainer.accelerator.device, get_zero_stage(trainer.args) == 3)
        vars(model).pop("forward", None)  # the copy of TRL's fused `forward` is a closure over the policy's `forward`
        add_fused_lm_head(model, trainer.temperature, trainer.args.cast_lm_head_to_fp32)
        return model


class _ParameterPair(NamedTuple):
    name: str  # of `target`
    target: Tensor  # the copy
    source: Tensor  # the policy's parameter


def copy_adapter(model: PeftModel, adapter_name: str) -> None:
    """Add a frozen copy of the active adapter to `model`, as `adapter_name`."""
    config = copy.copy(model.active_peft_config)
    if isinstance(config, LoraConfig):
        config.init_lora_weights = True  # initializations such as PiSSA would change the base weights again
    model.add_adapter(adapter_name, config)
    for _, target, source in _pair_adapter_parameters(model, adapter_name):
        target.requires_grad_(False)
        if is_sharded(target):
            set_parameter(target, gather_parameter(source))
        else:
            target.data = gather_parameter(source).clone()


def _pair_adapter_parameters(model: PeftModel, adapter_name: str) -> Iterator[_ParameterPair]:
    """Yield each parameter of `adapter_name` with the corresponding parameter of the active adapter."""
    for source_name, source in model.named_parameters():
        parts = [adapter_name if part == model.active_adapter else part for part in source_name.split(".")]
        target_name = ".".join(parts)
        if target_name != source_name:
            yield _ParameterPair(target_name, model.get_parameter(target_name), source)


class ReferenceSyncCallback(TrainerCallback):
    """Implements `sync_ref_model`. Unlike TRL's callback, it supports adapters, and saves and loads the reference."""

    def __init__(self, policy: PreTrainedModel, reference: PreTrainedModel | None) -> None:
        """If `reference` is None, the reference is the adapter `REFERENCE_ADAPTER` of `policy`."""
        self._reference = policy if reference is None else reference
        if reference is None:
            self._pairs = list(_pair_adapter_parameters(policy, REFERENCE_ADAPTER))
        else:
            self._pairs = [
                _ParameterPair(name, target, policy.get_parameter(name))
                for name, target in reference.named_parameters()
            ]

    def on_step_end(self, args: GRPOConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            for pair in self._pairs:
                reference_values = gather_parameter(pair.target)
                policy_values = gather_parameter(pair.source).to(reference_values)
                mixed_values = torch.lerp(reference_values, policy_values, float(args.ref_model_mixup_alpha))
                set_parameter(pair.target, mixed_values)

    def save_weights(self, path: Path, should_write: bool) -> None:
        """Gather the reference's weights, and write them to `path` if `should_write`. Call it on every rank."""
        state_dict = {}
        for pair in self._pairs:
            values = gather_parameter(pair.target)
            if should_write:
                state_dict[pair.name] = values.to("cpu", copy=True)
        if should_write:
            save_file(state_dict, path)

    def load_weights(self, path: Path) -> None:
        """Load the reference's weights from the safetensors file at `path`."""
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                set_parameter(self._reference.get_parameter(name), file.get_tensor(name))
