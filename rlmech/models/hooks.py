"""Inspects and removes the forward hooks that transformers and PEFT leave on a model."""

from torch import nn

from rlmech.compat.torch_hooks import get_forward_hooks, list_hook_tables

CHECKPOINTING_HOOK_NAMES = {"make_inputs_require_grads", "make_inputs_require_grad"}
# These have no effect in a pass without gradients and without `output_hidden_states`.
INACTIVE_HOOK_NAMES = {*CHECKPOINTING_HOOK_NAMES, "output_capturing_hook"}


def has_active_hooks(model: nn.Module) -> bool:
    """Return whether `model` has a forward hook or pre-hook that may have an effect during inference."""
    hooks = (hook for table in list_hook_tables(model) for hook in table.values())
    return any(getattr(hook, "__name__", "") not in INACTIVE_HOOK_NAMES for hook in hooks)


def remove_duplicate_hooks(model: nn.Module) -> None:
    """Keep only the last activation-checkpointing hook of each module of `model`.

    Each call that enables activation checkpointing adds one, and TRL makes that call for every generation batch.
    """
    for module in model.modules():
        hooks = get_forward_hooks(module)
        handle_ids = [key for key, hook in hooks.items() if getattr(hook, "__name__", "") in CHECKPOINTING_HOOK_NAMES]
        for handle_id in handle_ids[:-1]:
            del hooks[handle_id]
