"""The generation backend for an OpenAI-compatible server. Its responses have the local backend's format."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlmech.config.evaluation import PROTOCOL_MAX_TOKENS, EvalSettings
from rlmech.errors import UserError
from rlmech.evaluation.store import Sample
from rlmech.evaluation.task import SampleRequest, Task
from rlmech.generation.openai_client import Completion, OpenAIClient, RefusalError, ServerError, map_concurrently
from rlmech.storage.checkpoints import hash_weight_files
from rlmech.text.prompts import (
    Prompt,
    PromptBuilder,
    convert_to_messages,
    get_prompt_text,
    get_response_prefix,
    has_prefill,
    validate_prompt_lengths,
)
from rlmech.text.reasoning import DELIMITERS, THINK, find_open_delimiter, has_reasoning
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

# Servers take omitted parameters from the checkpoint's sampling defaults, and the OpenAI protocol has no fields that
# disable those. `SAMPLING_DIALECTS` has the extra fields of vLLM and SGLang, then those of `transformers serve`.
NEUTRAL_SAMPLING_PARAMS = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
SAMPLING_DIALECTS = (
    NEUTRAL_SAMPLING_PARAMS | {"top_k": -1},
    {"generation_config": json.dumps(NEUTRAL_SAMPLING_PARAMS | {"do_sample": True})},
)
TEST_PROMPT = "Hello"
REASONING_TEST_MAX_TOKENS = 2048
LEADING_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^\s>]{1,40}>|<s>|<bos>|<start_of_turn>|\[INST\]")
OPENING_DELIMITERS = tuple(delimiter.opening.lstrip() for delimiter in DELIMITERS)


class ServerBackend:
    """Generates with the model `name` on the server at `url`.

    `settings.chat_template_kwargs` and `settings.stop_strings` must be resolved: None means empty.
    """

    def __init__(self, name: str, url: str, settings: EvalSettings) -> None:
        self.client = OpenAIClient(url, settings.timeout, settings.retries)
        self.concurrency = settings.batch_size
        self.chat_template_kwargs = settings.chat_template_kwargs
        self.stop_strings = settings.stop_strings or []
        model_info = self.client.get_model_info(name)
        root = str(model_info.get("root") or name)
        self.tokenizer, local_context_length = _load_local_files(root)
        self.context_length: Any = model_info.get("max_model_len") or local_context_length or math.inf
        self.reports_context_length = bool(model_info.get("max_model_len"))
        self.max_tokens = int(min(settings.max_tokens or PROTOCOL_MAX_TOKENS, self.context_length))
        self.options: dict[str, Any] = {"model": name, "temperature": settings.temperature, "top_p": settings.top_p}
        if self.stop_strings:
            self.options["stop"] = self.stop_strings
        if self.tokenizer and not self.tokenizer.chat_template and self._accepts_chat():
            self.tokenizer = None  # the server has a template that the local files lack
        self._test_builder = PromptBuilder(self.tokenizer, chat_template_kwargs=self.chat_template_kwargs)
        dialect = self._find_dialect()
        self.options |= dialect
        self.settings = {
            "model": name,
            "weights": hash_weight_files(Path(root)) or root,  # without local files, only the name is known
            "server": self.client.url,
            "server_options": dialect,
            "context": None if self.context_length == math.inf else self.context_length,
            "max_tokens": self.max_tokens,
        }
        if omitted_names := [name for name in ("temperature", "top_p", "seed") if name in self.client.adaptations]:
            logger.warning(f"The server rejects {', '.join(omitted_names)}, so its own defaults apply.")
            self.settings |= dict.fromkeys(omitted_names)
        if self.client.adaptations:
            self.settings["server_adaptations"] = dict(self.client.adaptations)

    def validate_prompts(self, task: Task) -> None:
        builder = task.create_prompt_builder(self.tokenizer, self.chat_template_kwargs)
        prompts = [problem.prompt for problem in task.problems]
        if self.tokenizer:
            validate_prompt_lengths([builder.encode_prompt(prompt) for prompt in prompts], self.context_length)
            return
        rendered_prompts = (prompt for prompt in prompts if self._is_rendered(builder, prompt))
        if any(builder.render_prompt(prompt) != get_prompt_text(prompt) for prompt in rendered_prompts):
            raise UserError(
                "The prompts already have a chat template applied, so adding `instruction`, `system_prompt` or "
                "`examples` needs the model's tokenizer on this machine. Download it, or pass --instruction ''."
            )

    def generate(self, task: Task, requests: Sequence[SampleRequest]) -> Iterator[tuple[SampleRequest, Completion]]:
        builder = task.create_prompt_builder(self.tokenizer, self.chat_template_kwargs)
        prompts = {request.problem_id: request.prompt for request in requests}
        fields = {key: self._build_fields(builder, prompt, self.max_tokens) for key, prompt in prompts.items()}

        def request_completion(request: SampleRequest) -> Completion:
            try:
                return self._trim_at_stop_string(
                    self._send_request(fields[request.problem_id] | {"seed": request.seed})
                )
            except RefusalError:
                return Completion("", truncated=False, tokens=None, refused=True)

        return map_concurrently(request_completion, requests, self.concurrency)

    def restore_responses(self, task: Task, samples: Sequence[Sample]) -> list[Sample]:
        """Prepend the delimiter that a sample's prompt left open, such as `<think>`, unless the response has it."""
        builder = task.create_prompt_builder(self.tokenizer, self.chat_template_kwargs)
        prompts = {problem.id: problem.prompt for problem in task.problems}
        prefixes = {key: self._get_prompt_prefix(builder, prompt) for key, prompt in prompts.items()}
        unprefixed_samples = [sample for sample in samples if not (prefixes[sample["problem"]] or sample["refused"])]
        inferred_prefix = self._infer_template_prefix(unprefixed_samples)
        # A reasoning parser returns no opening delimiter for an empty block. Its other responses have one, and none
        # has an unmatched closing delimiter.
        responses = [sample["response"] for sample in samples]
        has_parser = any(map(_starts_with_opening, responses)) and not any(map(_find_missing_opening, responses))

        def restore_response(sample: Sample) -> Sample:
            prefix = prefixes[sample["problem"]] or inferred_prefix
            response = sample["response"]
            is_parsed = _starts_with_opening(response) or (has_parser and not sample["truncated"])
            if sample["refused"] or response.startswith(prefix) or (is_parsed and _starts_with_opening(prefix)):
                return sample
            return sample | {"response": prefix + response}

        return list(map(restore_response, samples))

    def _get_prompt_prefix(self, builder: PromptBuilder, prompt: Prompt) -> str:
        """Return the open delimiter at the end of `prompt`. Without the tokenizer, the template's is not visible."""
        if self.tokenizer:
            return get_response_prefix(self.tokenizer, builder.encode_prompt(prompt))
        messages = convert_to_messages(prompt)
        text = messages[-1]["content"]
        delimiter = None
        if has_prefill(messages) or self._is_rendered(builder, prompt):
            delimiter = find_open_delimiter(text, prefill=text if has_prefill(messages) else "")
        return delimiter.opening if delimiter else ""

    def _infer_template_prefix(self, samples: Sequence[Sample]) -> str:
        """Infer the delimiter that the server's template opens from responses that close a block they did not open."""
        for sample in samples:
            if prefix := _find_missing_opening(sample["response"]):
                return prefix
        is_ambiguous = all(sample["truncated"] and not has_reasoning(sample["response"]) for sample in samples)
        if self.tokenizer or not samples or not is_ambiguous:
            return ""
        completion = self._send_request(self._build_fields(self._test_builder, TEST_PROMPT, REASONING_TEST_MAX_TOKENS))
        if completion.truncated and not has_reasoning(completion.text):
            logger.warning(
                "Every response is truncated, so they do not show whether the chat template opens a reasoning block. "
                "They are graded as unfinished reasoning. Raise `max_tokens`, or download the model's tokenizer."
            )
            return THINK.opening
        return _find_missing_opening(completion.text)

    def _build_fields(self, builder: PromptBuilder, prompt: Prompt, max_tokens: int) -> dict[str, Any]:
        """Build the request fields for `prompt`: `prompt` for the completions endpoint, or `messages` for chat."""
        available_token_count = self.context_length - (len(builder.encode_prompt(prompt)) if self.tokenizer else 0)
        fields: dict[str, Any] = {"max_tokens": min(max_tokens, available_token_count)}
        is_prefilled = has_prefill(convert_to_messages(prompt))
        if self._is_rendered(builder, prompt) or (
            self.tokenizer and (is_prefilled or not self.tokenizer.chat_template)
        ):
            return fields | {"prompt": self._strip_added_bos(builder.render_prompt(prompt))}
        if max_tokens >= available_token_count and self.reports_context_length:
            fields = {}  # vLLM rejects a limit past the context and stops there without one; other servers overrun it
        if is_prefilled:
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        if self.chat_template_kwargs:
            fields["chat_template_kwargs"] = self.chat_template_kwargs
        return fields | {"messages": builder.build_messages(prompt)}

    def _is_rendered(self, builder: PromptBuilder, prompt: Prompt) -> bool:
        """Return whether `prompt` has a chat template applied. Without the tokenizer, check for a special token."""
        if self.tokenizer:
            return builder.is_rendered(prompt)
        return (
            len(convert_to_messages(prompt)) == 1 and LEADING_SPECIAL_TOKEN.match(get_prompt_text(prompt)) is not None
        )

    def _strip_added_bos(self, text: str) -> str:
        """Remove a leading BOS token that the completions endpoint adds itself."""
        adds_bos = self.tokenizer and self.tokenizer.bos_token_id in self.tokenizer("")["input_ids"]
        return text.removeprefix(self.tokenizer.bos_token) if adds_bos else text

    def _send_request(self, fields: dict[str, Any]) -> Completion:
        send = self.client.create_completion if "prompt" in fields else self.client.create_chat_completion
        return send(**self.options | fields)

    def _trim_at_stop_string(self, completion: Completion) -> Completion:
        """End `completion` before its first stop string: some servers return the string, and some reject `stop`."""
        indices = [index for string in self.stop_strings if (index := completion.text.find(string)) >= 0]
        return replace(completion, text=completion.text[: min(indices)], truncated=False) if indices else completion

    def _accepts_chat(self) -> bool:
        """Return whether the chat endpoint accepts a request. It does not if the model has no chat template."""
        try:
            self._send_request({"messages": convert_to_messages(TEST_PROMPT), "max_tokens": 1})
        except ServerError as error:
            if error.status not in (400, 422, 500):
                raise
            return False
        return True

    def _find_dialect(self) -> dict[str, Any]:
        """Return the first dialect in which the server accepts a request for one token.

        The request has every parameter of later ones, so it also finds those that the client must adapt.
        """
        fields = self._build_fields(self._test_builder, TEST_PROMPT, max_tokens=1) | {"seed": 0}
        for dialect in SAMPLING_DIALECTS:
            try:
                self._send_request(fields | dialect)
                return dict(dialect)
            except ServerError as error:
                if error.status not in (400, 422):
                    raise
        self._send_request(fields)
        return {}


def find_served_path(name: str, url: str, timeout: float) -> str:
    """Return the path or hub id that the server lists for the model `name`, or else `name`."""
    return str(OpenAIClient(url, timeout, retries=0).get_model_info(name).get("root") or name)


def _starts_with_opening(response: str) -> bool:
    return response.lstrip().startswith(OPENING_DELIMITERS)


def _find_missing_opening(response: str) -> str:
    """Return the opening delimiter of a block that `response` closes without having opened it, or "".

    >>> _find_missing_opening("3?</think>7"), _find_missing_opening("<think>3?</think>7")
    ('<think>', '')
    """
    for delimiter in DELIMITERS:
        reasoning, closing, _ = response.partition(delimiter.closing)
        if closing and not has_reasoning(reasoning):
            return delimiter.opening
    return ""


def _load_local_files(root: str) -> tuple[Any, int | None]:
    """Load a served model's tokenizer and context length. Each is None unless its files are on this machine."""
    from transformers import AutoConfig, AutoTokenizer

    options = {"local_files_only": True, "trust_remote_code": False}
    tokenizer = context_length = None
    with suppress(OSError, ValueError, AttributeError):
        tokenizer = AutoTokenizer.from_pretrained(root, **options)
        context_length = AutoConfig.from_pretrained(root, **options).get_text_config().max_position_embeddings
    return tokenizer, context_length
