"""Chooses dtypes, chunk sizes and matrix-multiplication kernels for the hardware, and measures free memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from rlmech.compat.patching import override_attribute
from rlmech.compat.torch_onednn import compute_onednn_linear, pack_linear
from rlmech.models.cgroups import read_cgroup_free_memory

LinearFunction = Callable[[Tensor], Tensor]


def get_default_dtype() -> torch.dtype:
    """Return bfloat16 if the hardware has instructions for it, and otherwise float32."""
    if torch.cuda.is_available():
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that this rank can still allocate on `device`, within the limits of a container or a job."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = min([psutil.virtual_memory().available, *read_cgroup_free_memory()])
    return available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # the ranks of a node divide it


def get_logits_chunk_size(lm_head_weight: Tensor) -> int:
    """Return the rows of logits to compute per chunk: about a CPU's last-level cache, or enough to saturate a GPU."""
    vocab_size = len(lm_head_weight)
    return 2**27 // vocab_size if lm_head_weight.is_cuda else max(128, 2**22 // vocab_size)


def can_pack_weight(weight: Tensor) -> bool:
    """Return whether oneDNN has a fast kernel for the device and dtype of `weight`."""
    return (
        weight.is_cpu
        and weight.dtype in (torch.float32, get_default_dtype())
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    )


def build_linear(weight: Tensor, bias: Tensor | None = None, pack: bool = True) -> LinearFunction:
    """Return the function `x @ weight.T + bias`, for use without gradients.

    With `pack`, on x86, `weight` is copied into oneDNN's layout, which is about twice as fast for few rows.
    """
    if pack and can_pack_weight(weight):
        return pack_linear(weight, bias)
    return partial(F.linear, weight=weight, bias=bias)


def compute_inner_products(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Compute `scale * left @ right.T` in float32, without gradients."""
    if left.is_cuda and left.dtype == right.dtype and left.itemsize == 2:  # their products are exact in float32
        return torch.mm(left, right.T, out_dtype=torch.float32).mul_(scale)
    left = left.float() * scale
    right = right.float()
    if can_pack_weight(right):  # on AMD, oneDNN takes half the time of the default kernel
        return compute_onednn_linear(left, right)
    return left @ right.T


@contextmanager
def use_ieee_float32() -> Iterator[None]:
    """Disable TF32 and other reduced precisions for float32 matrix multiplications, which a run may have enabled."""
    with ExitStack() as stack:
        for settings in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            if settings.fp32_precision not in ("none", "ieee"):
                stack.enter_context(override_attribute(settings, "fp32_precision", "ieee"))
        yield
