"""Benchmark of the lens divergence of five layers, computed from their hidden states."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlmech.models.hardware import build_linear, get_logits_chunk_size
from rlmech.models.packing import PackedBatch
from rlmech.models.runner import ModelRunner
from rlmech.signals import LensDivergence
from rlmech.signals.lens import LogitLens

from . import workload
from .lower_bound import count_head_flop, measure_lower_bound
from .models import get_tolerance, load_benchmark_model
from .options import Options
from .report import Result
from .timing import configure_allocator, measure_repeatedly


def compute_eager_log_probs(states: Tensor, head: Tensor) -> Tensor:
    return (states @ head.T).log_softmax(-1, dtype=torch.promote_types(head.dtype, torch.float32))


def compute_eager_divergence(log_q: Tensor) -> Tensor:
    """Return the `reverse_kl` divergence. `log_q` is (1 + layers, tokens, vocabulary), with the output first."""
    q = log_q.exp()
    m = (q[1:] + q[:1]) / 2
    return (m * (m.log() - (log_q[1:] + log_q[:1]) / 2)).sum(-1).mean(0) * 1e5 / q.size(-1)


def get_eager_chunk_size(head: Tensor) -> int:
    """Return how many tokens the eager baseline processes at a time."""
    return 256 if head.is_cuda else 64


def _prepare_lens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, tokens: int
) -> tuple[Callable[[], Tensor], Tensor]:
    """Return a function that runs rlmech's lens, and the head's inputs: (1 + layers, tokens, hidden_size)."""
    runner = ModelRunner(model)
    ids = tokenizer.encode(workload.generate_text(tokenizer, tokens + 8), add_special_tokens=False)[:tokens]
    layers = LensDivergence().resolve_layers(len(runner.layers))[-5:]
    packed, signal = PackedBatch([ids], runner.device), LensDivergence(layers)
    final, hidden_states = runner(packed, layers)
    states = torch.stack([final, *(runner.norm(hidden_states[j]) for j in layers)])
    return lambda: LogitLens(runner)([signal], final, hidden_states, packed.ids)[signal], states


@torch.no_grad()
def measure_lens(implementation: str, options: Options) -> Result:
    implementation, (model, tokenizer) = configure_allocator(implementation), load_benchmark_model(options)
    head, (run_lens, states) = ModelRunner(model).lm_head_weight, _prepare_lens(model, tokenizer, options.tokens)
    if implementation == "products":
        product, chunks = build_linear(head), states.flatten(0, 1).split(get_logits_chunk_size(head))
        return measure_repeatedly(lambda: [product(chunk).shape for chunk in chunks], model, options)
    if implementation == "eager":
        chunks = states.split(get_eager_chunk_size(head), dim=1)
        return measure_repeatedly(
            lambda: [compute_eager_divergence(compute_eager_log_probs(chunk, head)) for chunk in chunks], model, options
        )
    return measure_repeatedly(run_lens, model, options) | {
        "lower_bound": measure_lower_bound(model, count_head_flop(model, states[..., 0].numel()))
    }


@torch.no_grad()
def check_lens(options: Options) -> str:
    model, tokenizer = load_benchmark_model(options)
    run_lens, states = _prepare_lens(model, tokenizer, 64)
    exact = compute_eager_divergence(
        compute_eager_log_probs(states.double(), ModelRunner(model).lm_head_weight.double())
    )
    error = (run_lens() / exact - 1).abs().max().item()
    assert error < get_tolerance(model), f"the divergence is {error} from float64's"
    return f"the divergence is within a relative {error:.1e} of float64's"
