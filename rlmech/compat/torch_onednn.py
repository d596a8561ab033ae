"""Calls oneDNN's linear operator, which torch registers under private names for its compiler.

Reason: on x86 it is about twice as fast as `F.linear` for few rows, and for float32 on AMD.
Remove when `F.linear` accepts a prepacked weight.
"""

from collections.abc import Callable

import torch
from torch import Tensor

EXPECTED_ROW_COUNT = 32  # the input size for which oneDNN chooses the packed layout


def pack_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Copy `weight` into oneDNN's layout, and return the function `x @ weight.T + bias`, which has no gradient."""
    operator = torch.ops.mkldnn._linear_pointwise.default
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), EXPECTED_ROW_COUNT)
    return lambda inputs: operator(inputs, packed_weight, bias, "none", [], "")


def compute_onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Compute `inputs @ weight.T` without gradients, for a `weight` that is used only once."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")
