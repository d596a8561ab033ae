"""Reads and sets the undocumented `ds_*` attributes of ZeRO-3 parameters, and suspends DeepSpeed's hooks.

Reason: `GatheredParameters` changes DeepSpeed's record of fetched and prefetched parameters, and sharding a model
requires an engine. Remove when DeepSpeed exposes a parameter's partition, and inference on some of the ranks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlmech.compat.torch_hooks import list_hook_tables


def is_sharded(parameter: Tensor) -> bool:
    """Return whether ZeRO-3 has partitioned `parameter`."""
    return hasattr(parameter, "ds_tensor")


def get_full_numel(parameter: Tensor) -> int:
    """Return the unsharded number of elements of `parameter`, whether or not it is sharded."""
    return getattr(parameter, "ds_numel", parameter.numel())


def get_full_shape(parameter: Any) -> torch.Size:
    """Return the unsharded shape of a sharded `parameter`."""
    return parameter.ds_shape


def get_partition(parameter: Any) -> Tensor:
    """Return this rank's partition of a sharded `parameter`: flat, and padded to the same size on all ranks."""
    return parameter.ds_tensor


def attach_partition(parameter: nn.Parameter, partition: Tensor, full_shape: torch.Size) -> None:
    """Make the empty `parameter` a sharded one, of which this rank holds `partition`."""
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    vars(parameter).update(
        ds_tensor=partition,
        ds_shape=full_shape,
        ds_numel=full_shape.numel(),
        ds_status=ZeroParamStatus.AVAILABLE,  # otherwise TRL's LM head would ask DeepSpeed to gather it
    )


@contextmanager
def suspend_deepspeed_hooks(model: nn.Module) -> Iterator[None]:
    """Remove DeepSpeed's forward hooks from `model`, and restore all hooks in their original order on exit."""
    tables = list_hook_tables(model)
    original_tables = [dict(table) for table in tables]
    for table, hooks in zip(tables, original_tables, strict=True):
        for handle_id, hook in hooks.items():
            if getattr(hook, "__module__", "").startswith("deepspeed."):
                del table[handle_id]
    try:
        yield
    finally:
        for table, hooks in zip(tables, original_tables, strict=True):
            table.clear()
            table.update(hooks)
