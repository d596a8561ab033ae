"""Benchmarks of GRPO with a KL term in rlmech and in stock TRL. EOS is disabled, so both use the same lengths."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import rlmech
from rlmech.generation.engine import GenerationEngine
from rlmech.generation.request import GenerationRequest
from rlmech.models.logprobs import compute_response_logprobs
from rlmech.models.runner import ModelRunner
from rlmech.rewards import ReasoningScore
from rlmech.signals import LensDivergence
from rlmech.signals.lens import LogitLens
from rlmech.text.prompts import tokenize_prompts
from rlmech.training import scoring

from . import workload
from .lower_bound import count_forward_flop, count_step_flop, measure_lower_bound
from .models import build_lora_config, compute_exact_log_probs, get_tolerance, load_benchmark_model
from .options import Options
from .report import Result
from .timing import build_result, configure_allocator, read_clock


class PhaseTimer(TrainerCallback):
    """Records each step's duration, in total and within the functions that `time_function` wraps."""

    def __init__(self) -> None:
        self.steps: list[Counter[str]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append(Counter(all=-read_clock()))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps[-1]["all"] += read_clock()

    def time_function(self, phase: str, owner: Any, name: str, when: Callable[[], bool] = lambda: True) -> Any:
        @wraps(function := getattr(owner, name))
        def call_and_time(*args: Any, **kwargs: Any) -> Any:
            start, value = read_clock(), function(*args, **kwargs)
            self.steps[-1][phase] += (read_clock() - start) * when()
            return value

        return patch.object(owner, name, call_and_time)

    def compute_fractions(self) -> dict[str, float]:
        """Return each phase's fraction of the time. `rewards` and `update` are the remainders of a batch and a step."""
        spent = sum(self.steps[1:] or self.steps, Counter())
        phases = {"sampling": spent["sampling"], "frozen_pass": spent["frozen_pass"]}
        phases |= {"rewards": spent["batch"] - sum(phases.values()), "update": spent["all"] - spent["batch"]}
        phases |= {"the head and lens within frozen_pass": spent["lens"]} if spent["lens"] else {}
        return {phase: seconds / spent["all"] for phase, seconds in phases.items()}


def score_token_parity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 2) for ids in completion_ids]


def _build_trainer(implementation: str, options: Options, steps: int) -> GRPOTrainer:
    (model, tokenizer), rows = load_benchmark_model(options), options.prompts * options.samples
    micro_batch, on_gpu = options.micro_batch or rows, model.device.type == "cuda"
    if rows % micro_batch:
        raise SystemExit(f"--micro-batch must divide the {rows} rows of a step.")
    args = GRPOConfig(
        str(options.directory / "run"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=rows // micro_batch,
        num_generations=options.samples,
        max_completion_length=options.tokens,
        max_steps=steps,
        beta=0.04,
        bf16=model.dtype == torch.bfloat16 and (on_gpu or implementation == "trl"),
        use_cpu=not on_gpu,
        activation_checkpointing=False,
        shuffle_dataset=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    backend = "transformers" if implementation == "transformers" else "auto"
    trainer = (GRPOTrainer if implementation == "trl" else partial(rlmech.MechGRPOTrainer, backend=backend))(
        model,
        [score_token_parity, ReasoningScore()] if implementation == "rlmech" else [score_token_parity],
        args,
        Dataset.from_dict(
            {"prompt": workload.build_prompts(tokenizer, options.prompts * steps, options.prompt_tokens)}
        ),
        processing_class=tokenizer,
        peft_config=None if options.full else build_lora_config(),
    )
    unreachable_ids = [len(ModelRunner(model).lm_head_weight)]
    trainer.eos_token_ids = trainer.generation_config.eos_token_id = trainer.generation_kwargs["eos_token_id"] = (
        unreachable_ids
    )
    return trainer


def _run_training(implementation: str, options: Options, steps: int) -> tuple[GRPOTrainer, PhaseTimer]:
    implementation = configure_allocator(implementation)
    trainer, timer, lengths = (
        _build_trainer(implementation, options, steps),
        PhaseTimer(),
        workload.get_response_lengths(options),
    )
    trainer.add_callback(timer)
    run, generate = GenerationEngine.generate, trainer._generate_single_turn

    def run_limited(sampler: GenerationEngine, rows: Iterable[GenerationRequest], *more: Any, **named: Any) -> Any:
        return run(sampler, workload.limit_request_lengths(rows, lengths), *more, **named)

    def generate_limited(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        responses, *rest = generate(*args, **kwargs)
        # `generate` computes every row until the last one ends, so truncating afterward costs what EOS tokens do.
        if implementation in ("trl", "transformers"):
            responses = [ids[:length] for ids, length in zip(responses, lengths, strict=True)]
        assert list(map(len, responses)) == lengths
        return responses, *rest

    with ExitStack() as patches:
        add = patches.enter_context
        add(patch.object(GenerationEngine, "generate", run_limited))
        add(patch.object(trainer, "_generate_single_turn", generate_limited))
        add(timer.time_function("batch", trainer, "_generate_and_score_completions"))
        add(timer.time_function("sampling", trainer, "_generate_single_turn"))
        add(timer.time_function("frozen_pass", trainer, "_get_per_token_logps_and_entropies", _is_grad_disabled))
        add(timer.time_function("frozen_pass", scoring, "compute_signals"))
        add(timer.time_function("lens", LogitLens, "__call__"))
        trainer.train()
    return trainer, timer


def _is_grad_disabled() -> bool:
    return not torch.is_grad_enabled()


def measure_step(implementation: str, options: Options) -> Result:
    trainer, timer = _run_training(implementation, options, 1 + options.repeats)
    model = trainer.model
    measurement = build_result([spent["all"] for spent in timer.steps], model)
    measurement["phases"] = timer.compute_fractions()
    if implementation == "rlmech":
        prompts = tokenize_prompts(trainer.processing_class, trainer.train_dataset[-options.prompts :]["prompt"])
        forward = count_forward_flop(model, list(map(len, prompts)), workload.get_response_lengths(options))
        layers = LensDivergence().resolve_layers(len(ModelRunner(model).layers))
        measurement["lower_bound"] = measure_lower_bound(model, count_step_flop(forward, len(layers), options.full))
    return measurement


def measure_run(implementation: str, options: Options) -> Result:
    """Train for `options.steps` steps, inside the process that `commands.measure_run` times."""
    trainer, timer = _run_training(implementation, options, options.steps)
    return build_result([spent["all"] for spent in timer.steps], trainer.model)


@torch.no_grad()
def check_log_probs(options: Options) -> str:
    model, tokenizer = load_benchmark_model(options)
    (prompt,), tolerance = tokenize_prompts(tokenizer, workload.build_prompts(tokenizer, 1)), 4 * get_tolerance(model)
    response = tokenizer.encode(workload.generate_text(tokenizer, 64), add_special_tokens=False)
    actual = compute_response_logprobs(ModelRunner(model), [prompt + response], [len(prompt)], 1.0)[0]
    error = (
        (actual - compute_exact_log_probs(model, prompt, response)[range(len(response)), response]).abs().mean().item()
    )
    assert error < tolerance, f"log-probabilities are {error} from float64's"
    return f"log-probabilities are {error:.1e} from float64's on average"
