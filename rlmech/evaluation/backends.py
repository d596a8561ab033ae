"""The interface of a generation backend, and its implementation for a model in this process."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from rlmech.config.evaluation import PROTOCOL_MAX_TOKENS, EvalSettings
from rlmech.evaluation.store import Sample
from rlmech.evaluation.task import SampleRequest, Task
from rlmech.generation.openai_client import Completion
from rlmech.text.prompts import validate_prompt_lengths
from rlmech.text.stop_strings import StopStrings
from rlmech.utils.hashing import hash_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class GenerationBackend(Protocol):
    """A source of completions: a local model or a server."""

    settings: dict[str, Any]  # the backend's settings that affect the score

    def validate_prompts(self, task: Task) -> None:
        """Raise `UserError` for a prompt of `task` that the backend cannot complete, before any generation."""

    def generate(self, task: Task, requests: Sequence[SampleRequest]) -> Iterator[tuple[SampleRequest, Completion]]:
        """Yield each of `requests` with its completion, in the order in which they finish."""

    def restore_responses(self, task: Task, samples: Sequence[Sample]) -> list[Sample]:
        """Return all `samples` of `task`, with each response in the form that the grader expects."""


class LocalBackend:
    """Generates with a model in this process.

    `settings.chat_template_kwargs` and `settings.stop_strings` must be resolved: None means empty.
    """

    def __init__(
        self, name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, settings: EvalSettings
    ) -> None:
        from rlmech.generation import create_engine
        from rlmech.generation.request import SamplingParams
        from rlmech.models.loading import get_context_length, get_eos_token_ids, hash_parameters

        self.tokenizer = tokenizer
        self.chat_template_kwargs = settings.chat_template_kwargs
        self.context_length = get_context_length(model)
        self.stop_ids = get_eos_token_ids(model, tokenizer)
        self.stop_strings = StopStrings(tokenizer, settings.stop_strings or ())
        max_tokens = min(settings.max_tokens or PROTOCOL_MAX_TOKENS, self.context_length)
        sampling_params = SamplingParams(
            max_tokens,
            self.stop_ids,
            temperature=settings.temperature,
            top_p=settings.top_p,
            stop_strings=self.stop_strings,
        )
        self.engine = create_engine(model, sampling_params, batch_size=settings.batch_size)
        self.settings = {
            "model": name,
            "weights": hash_parameters(model),
            "dtype": str(model.dtype).removeprefix("torch."),
            "chat_template": hash_json([tokenizer.chat_template]),
            "stop_ids": sorted(self.stop_ids),
            "context": self.context_length,
            "max_tokens": max_tokens,
        }

    def validate_prompts(self, task: Task) -> None:
        builder = task.create_prompt_builder(self.tokenizer, self.chat_template_kwargs)
        prompt_ids = [builder.encode_prompt(problem.prompt) for problem in task.problems]
        validate_prompt_lengths(prompt_ids, self.context_length)

    def generate(self, task: Task, requests: Sequence[SampleRequest]) -> Iterator[tuple[SampleRequest, Completion]]:
        from rlmech.generation.request import GenerationRequest
        from rlmech.rollout import Rollout

        builder = task.create_prompt_builder(self.tokenizer, self.chat_template_kwargs)
        prompts = {request.problem_id: request.prompt for request in requests}
        prompt_ids = {problem_id: builder.encode_prompt(prompt) for problem_id, prompt in prompts.items()}
        pending = {GenerationRequest(prompt_ids[request.problem_id], request.seed): request for request in requests}
        # Attention runs to the longest sequence in a batch, so requests are sorted by prompt length.
        for sequence in self.engine.generate(sorted(pending, key=lambda sequence: -len(sequence.prompt))):
            rollout = Rollout.from_ids(
                sequence.prompt, sequence.tokens, self.tokenizer, self.stop_ids, self.stop_strings
            )
            yield pending.pop(sequence), Completion(rollout.text, sequence.truncated, len(sequence.tokens))

    def restore_responses(self, task: Task, samples: Sequence[Sample]) -> list[Sample]:
        return list(samples)
