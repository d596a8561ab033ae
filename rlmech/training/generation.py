"""Rollout generation for the trainer, with rlmech's engines or with TRL's backends, such as vLLM."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import gather_object
from trl import GRPOConfig

from rlmech.compat.trl_trainer import (
    GenerationOutput,
    TurnOutput,
    get_pending_metrics,
    get_tokenizer,
    get_tools,
    has_processor,
    override_sampling_params,
    pass_tokenizer_to_generate,
)
from rlmech.compat.trl_vllm import wrap_vllm_requests
from rlmech.errors import UserError
from rlmech.generation import BaseEngine, create_engine
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.models.loading import get_context_length, get_eos_token_ids
from rlmech.models.zero3_inference import gather_for_inference
from rlmech.rollout import Rollout
from rlmech.text.prompts import PromptBuilder, has_prefill, tokenize_prompts
from rlmech.text.stop_strings import StopStrings, get_stop_strings
from rlmech.training.interruption import GenerationAborted

if TYPE_CHECKING:
    from rlmech.training.trainer import MechGRPOTrainer

Row = dict[str, Any]


def uses_trl_generation(args: GRPOConfig) -> bool:
    """Return whether `args` request a feature that only TRL's generation backends have."""
    return bool(args.use_vllm or args.use_transformers_continuous_batching or _get_backend_kwargs(args))


def translate_generation_kwargs(args: GRPOConfig) -> dict[str, Any] | None:
    """Return `generation_kwargs` with the stop strings under the key that TRL's backend takes."""
    kwargs = _get_backend_kwargs(args)
    stop_strings = get_stop_strings(args.generation_kwargs)
    if not stop_strings:
        return kwargs or None
    if args.use_vllm:  # it matches the decoded text, which by default has no special tokens
        return kwargs | {"stop": stop_strings, "skip_special_tokens": False}
    if args.use_transformers_continuous_batching:  # it has no stop strings, so its responses are trimmed afterward
        return kwargs
    return kwargs | {"stop_strings": stop_strings}


def _get_backend_kwargs(args: GRPOConfig) -> dict[str, Any]:
    """Return `generation_kwargs` without the stop strings, which every backend supports."""
    return {key: value for key, value in (args.generation_kwargs or {}).items() if key not in ("stop_strings", "stop")}


class RolloutGenerator:
    """Tokenizes a trainer's prompts, samples responses from its policy, and wraps them as rollouts.

    Where a method takes `max_tokens` or `temperature`, None selects the trainer's value.
    """

    def __init__(
        self, trainer: MechGRPOTrainer, trl_tokenize: Callable[..., Any], trl_generate: Callable[..., Any]
    ) -> None:
        """`trl_tokenize` and `trl_generate` are the base class's `_tokenize_prompts` and `_generate_single_turn`."""
        self._trainer = trainer
        self._trl_tokenize = trl_tokenize
        self._trl_generate = trl_generate
        self.tokenizer = get_tokenizer(trainer)
        self.stop_strings = StopStrings(self.tokenizer, get_stop_strings(trainer.args.generation_kwargs))
        self._context_length = get_context_length(trainer.model)
        prompt = next(iter(trainer.train_dataset)).get("prompt")
        if isinstance(prompt, str) and PromptBuilder(self.tokenizer).is_rendered(prompt):
            # TRL adds the end-of-turn token only for conversations. Its backends' settings hold this same list.
            missing_ids = set(get_eos_token_ids(trainer.model, self.tokenizer)) - set(trainer.eos_token_ids)
            trainer.eos_token_ids.extend(sorted(missing_ids))

    def get_sampling_params(self, max_tokens: int | None = None, temperature: float | None = None) -> SamplingParams:
        """Return the trainer's sampling parameters, with `max_tokens` and `temperature` replaced."""
        trainer = self._trainer
        return SamplingParams(
            max_tokens or trainer.max_completion_length or self._context_length,
            trainer.eos_token_ids,
            temperature=trainer.temperature if temperature is None else temperature,
            top_p=trainer.top_p,
            top_k=trainer.top_k or 0,
            min_p=trainer.min_p or 0.0,
            repetition_penalty=trainer.repetition_penalty,
            stop_strings=self.stop_strings,
        )

    @contextmanager
    def create_engine(self, sampling_params: SamplingParams, **options: Any) -> Iterator[BaseEngine]:
        """Yield an engine on the policy. Enter it on every rank; each may then generate any number of responses."""
        trainer = self._trainer
        with trainer.autocast_inference(), gather_for_inference(trainer.model, trainer.args.ds3_gather_for_generation):
            yield create_engine(trainer.model, sampling_params, **options)

    def tokenize_prompts(self, prompts: list[Any], max_tokens: int | None = None) -> tuple[list[list[int]], Any]:
        """Return the token ids of each of `prompts`, and their images or None."""
        images = None
        if has_processor(self._trainer) and not isinstance(prompts[0], str):
            prompt_ids, images = self._tokenize_with_processor(prompts)
        else:
            prompt_ids = [self._encode_prompt(prompt, index) for index, prompt in enumerate(prompts)]
        self._validate_vllm_length(max(map(len, prompt_ids), default=0), max_tokens)
        return prompt_ids, images

    def generate_turn(
        self,
        prompt_ids: list[list[int]],
        images: Any,
        num_generations: int,
        *,
        prefixes: Sequence[Sequence[int]] = ((),),
        max_tokens: int | None = None,
        temperature: float | None = None,
        is_later_turn: bool = False,
    ) -> TurnOutput:
        """Sample one completion for each of `prompt_ids`. With rlmech's engines, they start with `prefixes`."""
        if uses_trl_generation(self._trainer.args) or images:
            with self._configure_trl_backend(max_tokens, temperature):
                output = TurnOutput(*self._trl_generate(prompt_ids, images, num_generations))
        else:
            sampling_params = self.get_sampling_params(max_tokens, temperature)
            output = TurnOutput(self._generate_with_engine(prompt_ids, prefixes, sampling_params))
        if not is_later_turn:  # the check is a collective, and ranks leave TRL's tool loop after different turns
            self._trainer.interrupt_handler.raise_if_interrupted()
        return self._trim_at_stop_strings(prompt_ids, output) if self.stop_strings else output

    def generate_rollouts(self, rows: list[Row], max_tokens: int, temperature: float | None) -> list[Rollout]:
        """Sample one rollout for each row's `prompt`, outside of a training step."""
        prompt_ids, images = self.tokenize_prompts([row["prompt"] for row in rows], max_tokens)
        output = self.generate_turn(prompt_ids, images, 1, max_tokens=max_tokens, temperature=temperature)
        if self._trainer.use_vllm:
            self._trainer.vllm_generation.sleep()
        return self.create_rollouts(prompt_ids, output.completion_ids, rows)

    def collect_rollouts(self, output: GenerationOutput, rows: list[Row]) -> list[Rollout]:
        """Return the rollouts in a generation batch's `output`, and correct its metrics. Call it on every rank."""
        policy_masks = output.tool_mask
        if self._trainer.rollout_func and self.stop_strings and policy_masks is None:
            # TRL trains on every token of a `rollout_func`. A mask keeps the rollout from trimming any.
            policy_masks = [[1] * len(ids) for ids in output.completion_ids]
        rollouts = self.create_rollouts(output.prompt_ids, output.completion_ids, rows, policy_masks)
        self._correct_truncation_metrics(rollouts)
        return rollouts

    def create_rollouts(
        self,
        prompt_ids: list[list[int]],
        completion_ids: list[list[int]],
        rows: list[Row],
        policy_masks: Sequence[list[int] | None] | None = None,
    ) -> list[Rollout]:
        """Wrap token ids as rollouts, with the trainer's EOS tokens, stop strings and step rule."""
        policy_masks = policy_masks or [None] * len(rows)
        return [
            Rollout.from_ids(
                prompt,
                completion,
                tokenizer=self.tokenizer,
                stop_ids=self._trainer.eos_token_ids,
                stop_strings=self.stop_strings,
                step_rule=self._trainer.step_rule,
                row=row,
                policy_mask=policy_mask,
            )
            for prompt, completion, row, policy_mask in zip(prompt_ids, completion_ids, rows, policy_masks, strict=True)
        ]

    def _encode_prompt(self, prompt: Any, row_index: int) -> list[int]:
        """Tokenize `prompt` with the tools of the row at `row_index`, and with TRL's template for tool calls."""
        trainer = self._trainer
        options = {"tools": get_tools(trainer, row_index), "chat_template": trainer.chat_template}
        options = {key: value for key, value in options.items() if value}
        return tokenize_prompts(self.tokenizer, [prompt], **options | trainer.chat_template_kwargs)[0]

    def _tokenize_with_processor(self, prompts: list[Any]) -> tuple[list[list[int]], Any]:
        """Let TRL's processor expand the images, and then append each prefill, which TRL would close as a turn."""
        prompt_ids, images = self._trl_tokenize([turns[:-1] if has_prefill(turns) else turns for turns in prompts])
        for ids, turns in zip(prompt_ids, prompts, strict=True):
            if has_prefill(turns):
                content = turns[-1]["content"]
                text = content if isinstance(content, str) else "".join(part["text"] for part in content)
                ids.extend(self.tokenizer.encode(text, add_special_tokens=False))
        return prompt_ids, images

    def _validate_vllm_length(self, prompt_length: int, max_tokens: int | None) -> None:
        """Reject a `vllm_max_model_length` at which a colocated engine would silently truncate responses."""
        args = self._trainer.args
        limit = args.vllm_max_model_length if args.use_vllm and args.vllm_mode == "colocate" else None
        required_length = min(prompt_length + self.get_sampling_params(max_tokens).max_tokens, self._context_length)
        if limit and limit < required_length:
            raise UserError(
                f"`vllm_max_model_length` is {limit}, but a prompt of {prompt_length} tokens and its response need "
                f"up to {required_length}. Raise it, and run the same command to resume."
            )

    @contextmanager
    def _configure_trl_backend(self, max_tokens: int | None, temperature: float | None) -> Iterator[None]:
        trainer = self._trainer
        with ExitStack() as stack:
            stack.enter_context(override_sampling_params(trainer, max_tokens, temperature))
            if trainer.use_vllm and trainer.interrupt_handler.can_interrupt:
                stack.enter_context(wrap_vllm_requests(trainer, trainer.interrupt_handler.make_abortable))
            if self.stop_strings and not trainer.use_vllm:
                stack.enter_context(pass_tokenizer_to_generate(trainer))
            yield

    def _generate_with_engine(
        self, prompt_ids: list[list[int]], prefixes: Sequence[Sequence[int]], sampling_params: SamplingParams
    ) -> list[list[int]]:
        seeds = torch.randint(2**62, (len(prompt_ids),)).tolist()  # from the generator that checkpoints restore
        requests = [
            GenerationRequest(prompt, seed, list(prefix))
            for prompt, seed, prefix in zip(prompt_ids, seeds, cycle(prefixes))
        ]
        with self.create_engine(sampling_params, batch_size=len(requests)) as engine, suppress(GenerationAborted):
            list(engine.generate(requests, self._trainer.interrupt_handler.abort_if_interrupted))
        return [request.tokens for request in requests]

    def _trim_at_stop_strings(self, prompt_ids: list[list[int]], output: TurnOutput) -> TurnOutput:
        """Remove what follows a stop string from the ids, and from their log-probabilities and sampling masks."""
        lengths = [
            len(self.stop_strings.trim_ids(prompt, completion))
            for prompt, completion in zip(prompt_ids, output.completion_ids, strict=True)
        ]

        def trim_rows(rows: Any) -> Any:
            return None if rows is None else [row[:length] for row, length in zip(rows, lengths, strict=True)]

        return TurnOutput(*map(trim_rows, output))

    def _correct_truncation_metrics(self, rollouts: list[Rollout]) -> None:
        """Replace TRL's latest values, in which only an EOS token terminates a response."""
        local_lengths = [
            sum(rollout.policy_mask) if rollout.policy_mask else len(rollout.ids)
            for rollout in rollouts
            if not rollout.truncated
        ]
        terminated_lengths = gather_object(local_lengths) or [0]
        metrics = get_pending_metrics(self._trainer)
        metrics["completions/clipped_ratio"][-1] = fmean(gather_object([rollout.truncated for rollout in rollouts]))
        for name, aggregate in (("mean", fmean), ("min", min), ("max", max)):
            metrics[f"completions/{name}_terminated_length"][-1] = float(aggregate(terminated_lengths))
