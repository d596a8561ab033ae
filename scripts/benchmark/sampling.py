"""Sampling benchmarks of rlmech, `generate` and transformers' continuous batching, with EOS disabled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import ceil

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from rlmech.generation.engine import GenerationEngine
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.models.runner import ModelRunner
from rlmech.text.prompts import tokenize_prompts

from . import workload
from .lower_bound import count_forward_flop, measure_lower_bound
from .models import add_random_adapter, compute_exact_log_probs, get_tolerance, load_benchmark_model
from .options import Options
from .report import Result
from .timing import configure_allocator, measure_repeatedly

BATCH_SIZE = 64  # `eval`'s default
Work = Callable[[], list[int]]  # returns the length of each response


def _build_generation_config(model: PreTrainedModel, options: Options) -> GenerationConfig:
    return GenerationConfig(
        do_sample=True,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=0,
        repetition_penalty=1.0,
        eos_token_id=len(ModelRunner(model).lm_head_weight),
        pad_token_id=0,
    )


@contextmanager
def _start_rlmech(model: PreTrainedModel, prompts: list[list[int]], options: Options) -> Iterator[Work]:
    sampling, lengths = (
        SamplingParams(options.tokens, [], options.temperature, options.top_p),
        workload.get_response_lengths(options),
    )

    def generate_responses() -> list[int]:
        rows = [GenerationRequest(prompt, seed) for seed, prompt in enumerate(prompts)]
        list(GenerationEngine(model, sampling, BATCH_SIZE).generate(workload.limit_request_lengths(rows, lengths)))
        return [len(row.tokens) for row in rows]

    yield generate_responses


@contextmanager
def _start_generate(model: PreTrainedModel, prompts: list[list[int]], options: Options) -> Iterator[Work]:
    """Yield a function that samples with `generate`, which computes every row until the last one ends."""
    config, lengths = _build_generation_config(model, options), workload.get_response_lengths(options)

    def generate_batch(rows: slice) -> list[int]:
        width, config.max_new_tokens = max(map(len, prompts[rows])), max(lengths[rows])
        padded = [[-1] * (width - len(prompt)) + prompt for prompt in prompts[rows]]
        inputs = torch.tensor(padded, device=model.device)
        output = model.generate(inputs.clamp(min=0), attention_mask=(inputs >= 0).long(), generation_config=config)
        return [min(length, output.size(1) - width) for length in lengths[rows]]

    yield lambda: [
        n for first in range(0, len(prompts), BATCH_SIZE) for n in generate_batch(slice(first, first + BATCH_SIZE))
    ]


@contextmanager
def _start_continuous_batching(model: PreTrainedModel, prompts: list[list[int]], options: Options) -> Iterator[Work]:
    """Yield a function that samples with one continuous batching manager, which takes a length for each request."""
    lengths, rows, longest = (
        workload.get_response_lengths(options),
        min(BATCH_SIZE, len(prompts)),
        max(map(len, prompts)),
    )
    page = 256 if model.device.type == "cuda" else 32  # flash attention needs 256; small pages let prompts be shared
    pages = ceil((longest + options.tokens) / page) + 1
    settings = ContinuousBatchingConfig(
        page_size=page,
        num_blocks=2 * rows * pages,  # by default it takes most of the machine's memory
        max_blocks_per_request=pages + pages % 2,
        max_requests_per_batch=rows,
        max_batch_tokens=min(8192, rows * longest),
    )
    config = _build_generation_config(model, options)
    with model.continuous_batching_context_manager(config, continuous_batching_config=settings) as manager:

        def generate_responses() -> list[int]:
            requests = [manager.add_request(ids, max_new_tokens=n) for ids, n in zip(prompts, lengths, strict=True)]
            done: dict[str, int] = {}
            while len(done) < len(requests):
                if output := manager.get_result(timeout=1):
                    assert not output.error, output.error
                    done[output.request_id] = len(output.generated_tokens)
                else:
                    assert manager.is_running(), "continuous batching stopped"
            return [done[request] for request in requests]

        yield generate_responses


def measure_sampling(implementation: str, options: Options) -> Result:
    start = {"rlmech": _start_rlmech, "generate": _start_generate, "batching": _start_continuous_batching}[
        configure_allocator(implementation)
    ]
    (model, tokenizer), lengths = load_benchmark_model(options), workload.get_response_lengths(options)
    model = add_random_adapter(model).get_base_model() if options.adapter else model
    prompts = tokenize_prompts(tokenizer, workload.build_prompts(tokenizer, options.prompts, options.prompt_tokens))
    with start(model, [ids for ids in prompts for _ in range(options.samples)], options) as work:
        sampled = []
        measurement = measure_repeatedly(lambda: sampled.append(work()), model, options)
    assert all(each == lengths for each in sampled), f"the lengths were {sampled}, not {lengths}"
    if implementation == "rlmech":
        measurement["lower_bound"] = measure_lower_bound(
            model, sum(count_forward_flop(model, list(map(len, prompts)), lengths))
        )
    return measurement


def check_sampling(options: Options) -> str:
    """Check that each greedy token is the argmax in float64, within rounding."""
    model, tokenizer = load_benchmark_model(options)
    rows = [
        GenerationRequest(prompt, 0) for prompt in tokenize_prompts(tokenizer, workload.build_prompts(tokenizer, 3))
    ]
    list(GenerationEngine(model, SamplingParams(16, [], temperature=0)).generate(rows))
    tolerance, differences = 10 * get_tolerance(model), []
    for row in rows:
        exact = compute_exact_log_probs(model, row.prompt, row.tokens)
        differences += (exact.amax(-1) - exact[range(len(exact)), row.tokens]).tolist()
    assert max(differences) < tolerance, f"a greedy token is {max(differences)} nats less likely than float64's"
    return f"{differences.count(0)} of {len(differences)} greedy tokens are float64's"
