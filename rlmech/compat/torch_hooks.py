"""Lists and removes the forward hooks that other libraries registered on a module.

Reason: torch keeps hooks in private dictionaries, and only the code that registered one has its handle.
Remove when `nn.Module` can enumerate its hooks.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

HookTable = dict[int, Callable[..., Any]]


def get_forward_hooks(module: nn.Module) -> HookTable:
    """Return the mutable table of the forward hooks of `module`, by handle id and in calling order."""
    return module._forward_hooks


def list_hook_tables(model: nn.Module) -> list[HookTable]:
    """Return the mutable tables of forward pre-hooks and forward hooks of `model` and all its submodules."""
    return [table for module in model.modules() for table in (module._forward_pre_hooks, module._forward_hooks)]
