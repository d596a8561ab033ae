"""Benchmarks of the attention signals and of `score` on one long trace, which is generated or read from a file."""

from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from rlmech.data.columns import Record
from rlmech.data.responses import build_rollout_from_record, read_responses
from rlmech.detection.commands.score import get_score_signals, reduce_score_signals
from rlmech.detection.features.extractor import FeatureExtractor
from rlmech.models.attention import Attention
from rlmech.models.packing import PackedBatch
from rlmech.models.runner import ModelRunner
from rlmech.rollout import Rollout
from rlmech.signals import HeadEntropy, LensDivergence, StepAttention
from rlmech.signals.attention import AttentionStatistics

from . import workload
from .lens import compute_eager_divergence, compute_eager_log_probs, get_eager_chunk_size
from .models import get_tolerance, load_benchmark_model
from .options import Options
from .report import Result
from .timing import configure_allocator, measure_repeatedly

CHECKED_TOKEN_COUNT = 128  # tokens of response
Work = Callable[[], list[Tensor]]
Job = Callable[[bool, Any, Any, Record], Work]


def _build_record(prompt: Any, response: str) -> Record:
    return Record("the trace", {"prompt": prompt, "response": response}, {"prompt": "prompt", "response": "response"})


def _build_trace(tokenizer: Any, traces: str, tokens: int, with_prompt: bool) -> Record:
    """Return a record whose response is truncated or repeated to `tokens` tokens."""
    if traces:
        source = max(read_responses(traces), key=lambda record: len(record.get_response()))
    else:
        source = _build_record(workload.get_problems()[0]["prompt"], workload.generate_text(tokenizer, tokens))
    full_rollout = build_rollout_from_record(tokenizer, source)
    if (size := tokens - with_prompt * len(full_rollout.prompt_ids)) < 1:
        raise SystemExit(f"--tokens must be more than the prompt's {len(full_rollout.prompt_ids)}.")
    return _build_record(source.get_prompt(), "".join(islice(cycle(full_rollout.token_texts), size)))


def _build_step_weights(rollout: Rollout, like: Tensor) -> Tensor:
    """Return a matrix of shape (steps, tokens) whose product with per-token values gives each step's mean."""
    weights = like.new_zeros(len(rollout.steps), len(rollout.ids))
    for row, step in zip(weights, rollout.steps, strict=True):
        row[step.start : step.end] = 1 / (step.end - step.start)
    return torch.nn.functional.pad(weights, (len(rollout.prompt_ids), 0))


def _compute_attention_entropy(maps: Tensor) -> Tensor:
    return -maps.clamp(min=1e-30).log_().mul_(maps).sum(-1)  # faster than `special.entr`


def _prepare_attention(baseline: bool, model: Any, tokenizer: Any, record: Record) -> Work:
    """Return a function that computes the attention signals from one layer's queries and keys."""
    rollout, captured = build_rollout_from_record(tokenizer, record), []

    class Capture(PackedBatch):
        def compute_attention(self, layer: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            captured.append((layer, query.transpose(0, 1), key.transpose(0, 1)))
            return super().compute_attention(layer, query, key, value)

    ModelRunner(model).compute_hidden_states(Capture([rollout.prompt_ids + rollout.ids], model.device), [2])
    (layer, query, key), signals = captured[1], [HeadEntropy(), StepAttention((2,))]

    def run_rlmech() -> list[Tensor]:
        statistics = AttentionStatistics(rollout, signals, 2, model.device)
        statistics.add_layer(layer, query, key)
        entropy, steps = statistics.get_signal_values().values()
        return [entropy[:, 0], steps]

    def run_eager() -> list[Tensor]:
        scores = (query * layer.scale) @ key.repeat_interleave(len(query) // len(key), 0).mT
        maps = scores.add_(torch.full_like(scores[0], -torch.inf).triu_(1)).softmax(-1)
        weights = _build_step_weights(rollout, maps)
        return [_compute_attention_entropy(maps).T[len(rollout.prompt_ids) :], weights @ maps.mean(0) @ weights.T]

    return run_eager if baseline else run_rlmech


def _prepare_score(baseline: bool, model: Any, tokenizer: Any, record: Record) -> Work:
    """Return a function that computes every signal of `score`, with the default lens layers."""
    layers = list(LensDivergence().resolve_layers(len(ModelRunner(model).layers)))

    def run_rlmech() -> list[Tensor]:
        signals, extractor = get_score_signals(layers), FeatureExtractor(model, tokenizer)
        (arrays,) = extractor.extract_features(
            [record], signals, "paragraph", lambda *read: reduce_score_signals(*read, layers)
        )
        names = ["reverse_kl", "perplexity", "entropy", "attention_entropy", "attended_weights"]
        return [torch.tensor(arrays[name]) for name in names]

    def run_eager() -> list[Tensor]:
        rollout, runner = build_rollout_from_record(tokenizer, record), ModelRunner(model)
        ids = torch.tensor(rollout.prompt_ids + rollout.ids, device=model.device)
        model.set_attn_implementation("eager")
        output = runner.body(ids[None], output_hidden_states=True, output_attentions=True, use_cache=False)
        states = torch.cat([output.last_hidden_state, *(runner.norm(output.hidden_states[j]) for j in layers)])
        first, size, values = len(rollout.prompt_ids), get_eager_chunk_size(runner.lm_head_weight), []
        for chunk, targets in zip(states[:, first - 1 : -1].split(size, dim=1), ids[first:].split(size), strict=True):
            log_q = compute_eager_log_probs(chunk, runner.lm_head_weight)
            loss, entropy = -log_q[0].gather(1, targets[:, None])[:, 0], -(log_q[0].exp() * log_q[0]).sum(-1)
            values.append(torch.stack([compute_eager_divergence(log_q), loss, entropy]))
        weights = _build_step_weights(rollout, states)
        divergence, loss, entropy = torch.cat(values, dim=1).to(weights) @ weights[:, first:].T
        by_layer = torch.cat([_compute_attention_entropy(maps).mean(1) for maps in output.attentions]) @ weights.T
        steps = weights @ sum(output.attentions[j - 1][0].mean(0) for j in layers) @ weights.T / len(layers)
        return [divergence, loss.exp(), entropy, by_layer, steps.tril(-1).topk(min(5, len(steps))).values]

    return run_eager if baseline else run_rlmech


@torch.no_grad()
def _measure_signals(job: Job, implementation: str, options: Options) -> Result:
    baseline, (model, tokenizer) = configure_allocator(implementation) == "eager", load_benchmark_model(options)
    trace = _build_trace(tokenizer, options.traces, options.tokens, with_prompt=True)
    return measure_repeatedly(job(baseline, model, tokenizer, trace), model, options)


@torch.no_grad()
def _check_signals(job: Job, options: Options) -> str:
    model, tokenizer = load_benchmark_model(options)
    trace, tolerance = (
        _build_trace(tokenizer, options.traces, CHECKED_TOKEN_COUNT, with_prompt=False),
        get_tolerance(model),
    )
    results = job(False, model, tokenizer, trace)()
    for actual, exact in zip(results, job(True, model.double(), tokenizer, trace)(), strict=True):
        torch.testing.assert_close(actual.double().cpu(), exact.cpu(), rtol=tolerance, atol=tolerance)
    return f"every signal is within {tolerance} of float64's"


measure_attention, check_attention = (
    partial(_measure_signals, _prepare_attention),
    partial(_check_signals, _prepare_attention),
)
measure_score, check_score = partial(_measure_signals, _prepare_score), partial(_check_signals, _prepare_score)
