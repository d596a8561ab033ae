"""The compute lower bound: a workload's matrix-multiplication FLOPs at the peak measured FLOP rate.

Each prompt counts once for its group. Adapters, norms, softmaxes and memory traffic count for nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from rlmech.models.hardware import build_linear
from rlmech.models.runner import ModelRunner

from .timing import time_calls


class FlopCount(NamedTuple):
    """The floating-point operations of one forward pass."""

    layers: float
    attention: float
    head: float


def _list_weight_matrices(model: PreTrainedModel) -> list[torch.Tensor]:
    return [w for name, w in ModelRunner(model).layers.named_parameters() if w.dim() == 2 and "lora_" not in name]


def count_head_flop(model: PreTrainedModel, tokens: int) -> float:
    return 2 * ModelRunner(model).lm_head_weight.numel() * tokens


def count_forward_flop(model: PreTrainedModel, prompts: Sequence[int], responses: Sequence[int]) -> FlopCount:
    """Count a forward pass from the lengths of the `prompts` and of the `responses`, which are ordered by group."""
    runner, samples = ModelRunner(model), len(responses) // len(prompts)
    heads = runner.config.num_attention_heads
    width = heads * (getattr(runner.config, "head_dim", None) or runner.config.hidden_size // heads)
    pairs = sum(n * n / 2 for n in prompts) + sum(n * (prompts[i // samples] + n / 2) for i, n in enumerate(responses))
    return FlopCount(
        2 * sum(weight.numel() for weight in _list_weight_matrices(model)) * (sum(prompts) + sum(responses)),
        4 * len(runner.layers) * width * pairs,
        count_head_flop(model, sum(responses)),
    )


def count_step_flop(forward: FlopCount, lens_layers: int, full: bool) -> float:
    """Count sampling, the frozen pass and the update. A backward pass is one product if frozen, and otherwise two."""
    update = (3 if full else 2) * (forward.layers + forward.head) + 3 * forward.attention
    return 2 * sum(forward) + lens_layers * forward.head + update


@torch.no_grad()
def measure_lower_bound(model: PreTrainedModel, flop: float) -> dict[str, float]:
    """Return `flop` and the best rate of any layout and row count on a decoder layer's largest matrix."""
    weight, rates = max(_list_weight_matrices(model), key=torch.numel).detach(), []
    for rows in (4096, 32768) if weight.is_cuda else (256, 1024, 4096):
        inputs = torch.randn(rows, weight.size(1)).to(weight)
        for pack in (True, False):
            rates.append(
                2 * rows * weight.numel() / min(time_calls(partial(build_linear(weight, pack=pack), inputs), 6))
            )
    return {"flop": flop, "rate": max(rates)}
