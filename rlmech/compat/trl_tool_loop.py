"""Runs TRL's generation with tools, environments or a rollout function, without the scoring that follows it.

Reason: `GRPOTrainer` resets its environments and binds their tools in the same method that computes the rewards.
Remove this when TRL has a public method that only generates. tests/integration/runs/test_tools.py checks the contract.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from trl import GRPOTrainer

from rlmech.compat.patching import override_attribute
from rlmech.compat.trl_trainer import GenerationOutput


class _StopAfterGeneration(Exception):
    """Ends `_generate_and_score_completions` before it calls any reward."""


@contextmanager
def run_tool_loop(trainer: GRPOTrainer, rows: list[dict[str, Any]]) -> Iterator[GenerationOutput]:
    """Yield one completion for each of `rows`. Enter it on every rank, with as many rows.

    The model stays in evaluation mode inside the context, so that no metric of training changes.
    """
    outputs = []
    generate = trainer._generate

    def generate_and_stop(prompts: list[Any]) -> None:
        outputs.append(GenerationOutput(*generate(prompts)))
        raise _StopAfterGeneration

    with ExitStack() as stack:
        stack.callback(trainer.model.train, trainer.model.training)
        trainer.model.eval()
        stack.enter_context(override_attribute(trainer, "num_generations_eval", 1))
        if trainer.use_vllm:  # loading a checkpoint's weights does not change the step by which TRL detects new ones
            trainer._last_loaded_step = -1
            stack.callback(setattr, trainer, "_last_loaded_step", -1)
        with override_attribute(trainer, "_generate", generate_and_stop), suppress(_StopAfterGeneration):
            GRPOTrainer._generate_and_score_completions(trainer, rows)
        yield outputs[0]
