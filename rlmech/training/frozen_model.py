"""The frozen model, which is the policy at step 0."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from peft import PeftModel
from transformers import PreTrainedModel
from trl.trainer.utils import use_adapter

from rlmech.models.zero3_inference import gather_for_inference


class FrozenModel:
    """The policy's initial weights. Create it before the first step and before a checkpoint is loaded.

    With an adapter, `model` is the policy itself, and `adapter_name` names a copy of an adapter that was not
    initialized to zero. In full fine-tuning `model` is a copy, which is sharded if the policy is.
    """

    def __init__(self, model: PreTrainedModel, adapter_name: str | None = None) -> None:
        self.model = model
        self._adapter_name = adapter_name
        self.is_initial_policy = True  # if so, it can also be the KL reference

    def disable_adapter(self) -> None:
        """Use only the base weights in later passes, even if the policy was initialized from a trained adapter."""
        if self._adapter_name is not None:
            self.is_initial_policy = False
        self._adapter_name = None

    @contextmanager
    def activate(self) -> Iterator[PreTrainedModel]:
        """Yield the model, with its initial weights active and gathered for inference. Enter it on every rank."""
        has_adapter = isinstance(self.model, PeftModel)
        adapter_context = use_adapter(self.model, self._adapter_name) if has_adapter else nullcontext()
        with adapter_context, gather_for_inference(self.model):
            yield self.model
