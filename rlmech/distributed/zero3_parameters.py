"""Gathers, sets and copies parameters that ZeRO-3 has partitioned across the ranks.

Every rank must make the same calls, unless no parameter is sharded.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlmech.compat.deepspeed_parameters import (
    attach_partition,
    get_full_numel,
    get_full_shape,
    get_partition,
    is_sharded,
)
from rlmech.compat.transformers_deepspeed import disable_zero3_init

__all__ = [
    "all_gather_parameters",
    "create_frozen_copy",
    "disable_zero3_init",
    "gather_parameter",
    "gather_state_dict",
    "get_full_numel",
    "is_sharded",
    "set_parameter",
]


def all_gather_parameters(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return the full values of sharded `parameters`, without changing DeepSpeed's record of what it has fetched."""
    with torch.inference_mode(False):
        buffers = []
        requests = []
        for parameter in parameters:
            partition = get_partition(parameter).detach().to(parameter.device)
            buffer = partition.new_empty(dist.get_world_size() * len(partition))
            requests.append(dist.all_gather(list(buffer.chunk(dist.get_world_size())), partition, async_op=True))
            buffers.append(buffer)
        for request in requests:
            request.wait()
        return [
            buffer[: get_full_numel(parameter)].view(get_full_shape(parameter))
            for buffer, parameter in zip(buffers, parameters, strict=True)
        ]


def gather_parameter(parameter: Tensor) -> Tensor:
    """Return the full, detached value of `parameter`, whether or not it is sharded."""
    return all_gather_parameters([parameter])[0] if is_sharded(parameter) else parameter.detach()


@torch.no_grad()
def set_parameter(parameter: Tensor, values: Tensor) -> None:
    """Set `parameter` from its full `values`, which every rank must have."""
    if is_sharded(parameter):
        partition = get_partition(parameter)
        start = dist.get_rank() * len(partition)
        local_values = values.flatten()[start : start + len(partition)]
        partition[: len(local_values)].copy_(local_values)
    if parameter.numel():  # DeepSpeed also keeps a full copy of small parameters
        parameter.copy_(values)


def gather_state_dict(model: nn.Module, trained_only: bool, keep: bool) -> dict[str, Tensor]:
    """Gather the state dict of `model` on the CPU, one parameter at a time.

    Args:
        model: The sharded model.
        trained_only: Whether to skip the tensors that require no gradient.
        keep: Whether this rank needs the result. If not, it joins the collectives and returns an empty dictionary.
    """
    state_dict = {}
    copies_by_id: dict[int, Tensor | None] = {}  # so that tied parameters remain one tensor
    for name, parameter in model.state_dict(keep_vars=True).items():
        if trained_only and not parameter.requires_grad:
            continue
        if id(parameter) not in copies_by_id:
            values = gather_parameter(parameter)
            copies_by_id[id(parameter)] = values.to("cpu", copy=True) if keep else None
        if (cpu_copy := copies_by_id[id(parameter)]) is not None:
            state_dict[name] = cpu_copy
    return state_dict


def create_frozen_copy(model: nn.Module, device: torch.device, shard: bool) -> Any:
    """Copy `model` to `device` without gradients. With `shard`, a rank never holds more than one full parameter."""
    copy_parameter = _create_sharded_copy if shard else _create_full_copy
    copies_by_id = {id(parameter): copy_parameter(parameter, device) for parameter in model.parameters()}
    return copy.deepcopy(model, copies_by_id).to(device).eval()


def _create_full_copy(parameter: Tensor, device: torch.device) -> nn.Parameter:
    return nn.Parameter(gather_parameter(parameter).to(device, copy=True), requires_grad=False)


def _create_sharded_copy(parameter: Tensor, device: torch.device) -> nn.Parameter:
    values = gather_parameter(parameter)
    # The copy is offloaded if the original is.
    partition_device = get_partition(parameter).device if is_sharded(parameter) else device
    partition = values.new_zeros(math.ceil(values.numel() / dist.get_world_size()), device=partition_device)
    sharded_copy = nn.Parameter(values.new_empty(0, device=device), requires_grad=False)
    attach_partition(sharded_copy, partition, values.shape)
    set_parameter(sharded_copy, values)
    return sharded_copy
