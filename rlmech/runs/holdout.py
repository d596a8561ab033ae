"""Accuracy on the holdout split: one response per row, with training's sampling parameters and fixed seeds."""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any, Literal

import torch
from accelerate.utils import gather_object

from rlmech.compat.trl_tool_loop import run_tool_loop
from rlmech.generation.request import GenerationRequest
from rlmech.grading import Grader
from rlmech.rollout import Rollout
from rlmech.statistics.intervals import estimate_mean
from rlmech.text.prompts import tokenize_prompts
from rlmech.training.dataset import SOURCE_COLUMN, Rows
from rlmech.training.trainer import MechGRPOTrainer
from rlmech.utils.logging import create_progress_bar

HoldoutPhase = Literal["before", "after"]


def score_holdout(
    trainer: MechGRPOTrainer, rows: Rows, phase: HoldoutPhase, *, by_source: bool = False
) -> dict[str, Any]:
    """Generate and grade one response per row. Call it on every rank.

    Args:
        trainer: The trainer whose current policy generates.
        rows: The holdout split. Seeds follow from the row indices, so both phases use the same ones.
        phase: Whether training is still to come or has finished.
        by_source: Whether to add the accuracy for each value of the `source` column.

    Returns:
        The entries of `phase` for the `holdout` section of summary.json.
    """
    local_indices = range(trainer.accelerator.process_index, len(rows), trainer.accelerator.num_processes)
    local_rows = [rows[index] for index in local_indices]
    has_tools = trainer.tools or trainer.environment_factories or trainer.rollout_func
    generate = _generate_with_tools if has_tools else _generate_one_turn
    rollouts = generate(trainer, rows, local_indices, f"Holdout {phase} training")

    is_truncated = [rollout.truncated for rollout in rollouts]
    with Grader() as grader:
        grades = grader.grade(
            [rollout.policy_text for rollout in rollouts],
            [row["answer"] for row in local_rows],
            is_truncated,
            questions=[row["prompt"] for row in local_rows],
        )
    is_correct = gather_object([float(bool(grade.correct)) for grade in grades])
    result = {
        "problems": len(is_correct),
        **estimate_mean(is_correct).to_dict(phase, f"{phase}_interval"),
        f"{phase}_truncated": fmean(gather_object(is_truncated)),
    }
    if by_source:
        scores = defaultdict(list)
        for name, score in zip(gather_object([row[SOURCE_COLUMN] for row in local_rows]), is_correct, strict=True):
            scores[name].append(score)
        result[f"{phase}_by_source"] = {
            name: {"problems": len(values), **estimate_mean(values).to_dict()}
            for name, values in sorted(scores.items())
        }
    return result


def _generate_one_turn(trainer: MechGRPOTrainer, rows: Rows, indices: range, description: str) -> list[Rollout]:
    tokenizer = trainer.processing_class
    prompts = [rows[index]["prompt"] for index in indices]
    prompt_ids = tokenize_prompts(tokenizer, prompts, **trainer.chat_template_kwargs)
    requests = [GenerationRequest(ids, seed) for ids, seed in zip(prompt_ids, indices, strict=True)]
    with create_progress_bar() as progress_bar, trainer.create_engine() as engine:
        list(progress_bar.track(engine.generate(requests), len(requests), description=description))
    return [
        Rollout.from_ids(request.prompt, request.tokens, tokenizer, trainer.eos_token_ids, trainer.stop_strings)
        for request in requests
    ]


def _generate_with_tools(trainer: MechGRPOTrainer, rows: Rows, indices: range, description: str) -> list[Rollout]:
    """Generate as training does, in batches of its size. The random generators' states are restored afterward."""
    accelerator = trainer.accelerator
    padded_count = math.ceil(len(rows) / accelerator.num_processes)  # TRL gathers as many rows from each rank
    local_rows = [rows[index] for index in indices] + [rows[0]] * (padded_count - len(indices))
    batch_size = trainer.args.generation_batch_size // accelerator.num_processes
    devices = [accelerator.device] if accelerator.device.type == "cuda" else []
    rollouts: list[Rollout] = []
    with create_progress_bar() as progress_bar, torch.random.fork_rng(devices):
        for start in progress_bar.track(range(0, padded_count, batch_size), description=description):
            torch.manual_seed(indices.start + start * indices.step)
            batch = [dict(row) for row in local_rows[start : start + batch_size]]
            with run_tool_loop(trainer, batch) as output:
                rollouts += trainer.generator.collect_rollouts(output, batch)
    return rollouts[: len(indices)]
