"""Builds prompts and their token ids, the same way for every command."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from rlmech.errors import UserError
from rlmech.text.chat_template import PLACEHOLDER, ChatTemplate, Messages
from rlmech.text.chat_template import has_prefill as has_prefill
from rlmech.text.reasoning import DELIMITER_REGEX, find_open_delimiter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompt = str | Messages

# In plain text, a delimiter inside a sentence is a mention. One that starts a line or follows "Assistant:" is not.
_DELIMITER_AT_LINE_START = re.compile(
    rf"^(?:\w+:)?[^\S\n]*{DELIMITER_REGEX}|\b(?:Assistant|A): ?{DELIMITER_REGEX}", re.M
)
_OPEN_BOX = "\\boxed{"
_ASSISTANT_HEADERS: WeakKeyDictionary[Any, tuple[Any, str]] = WeakKeyDictionary()


class PromptBuilder:
    """Converts a row's prompt, which is a text or a conversation, to the model's input.

    Args:
        tokenizer: The model's tokenizer, or None for a served model whose files are not on this machine.
        system_prompt: The system turn of each prompt that has none.
        instruction: Text to append to the last user turn.
        examples: Few-shot (prompt, response) pairs, which follow the system turn.
        chat_template_kwargs: Arguments of the chat template, such as `enable_thinking`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        system_prompt: str | None = None,
        instruction: str | None = None,
        examples: Iterable[tuple[str, str]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer: Any = tokenizer
        self.system_prompt = system_prompt
        self.instruction = instruction
        self.examples = list(examples)
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        has_template = tokenizer is not None and tokenizer.chat_template
        self._template = ChatTemplate(self.tokenizer, chat_template_kwargs) if has_template else None

    def build_prompt(self, prompt: Prompt) -> Prompt:
        """Return the prompt for TRL's dataset: a conversation, or a text if it is rendered or there is no template.

        Runs hash the result, so changing it prevents stored runs from resuming.
        """
        if self._template and self.is_rendered(prompt):
            return self._extend_rendered(self._template, get_prompt_text(prompt))
        messages = self._extend_messages(prompt)
        return messages if self._template or self.tokenizer is None else get_prompt_text(messages)

    def build_messages(self, prompt: Prompt) -> Messages:
        """Return the conversation for a server that applies the template. See `is_rendered` and `has_prefill`."""
        messages = self._extend_messages(prompt)
        return self._template.merge_system_turns(messages) if self._template else messages

    def render_prompt(self, prompt: Prompt) -> str:
        """Return the text that the model continues."""
        built_prompt = self.build_prompt(prompt)
        if self._template and isinstance(built_prompt, list):
            return self._template.render_messages(built_prompt)
        return get_prompt_text(built_prompt)

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """Return the token ids that the model continues."""
        return _encode_built_prompt(self.tokenizer, self._template, self.build_prompt(prompt))

    def is_rendered(self, prompt: Prompt) -> bool:
        """Return whether `prompt`, a text or a single user turn, already has this model's chat template applied."""
        roles = [message["role"] for message in convert_to_messages(prompt)]
        return self._template is not None and roles == ["user"] and self._template.is_rendered(get_prompt_text(prompt))

    def _extend_messages(self, prompt: Prompt) -> Messages:
        return convert_to_messages(insert_examples(prompt, self.examples), self.system_prompt, self.instruction)

    def _extend_rendered(self, template: ChatTemplate, text: str) -> str:
        """Insert the instruction, the system prompt and the examples where the template would have put them."""
        text = template.add_missing_template_tokens(text)
        if self.instruction:
            index = template.find_user_text_end(text)
            text = f"{text[:index]}\n\n{self.instruction}{text[index:]}"
        if not (self.system_prompt or self.examples):
            return text
        if not text.startswith(template.user_prefix):
            raise UserError(
                f"The prompt {text[:60]!r} already has the chat template applied, with its own earlier turns, so "
                "`system_prompt` and `examples` cannot be added. Remove them, or give the prompts without the template."
            )
        prefix = template.render_messages(self._extend_messages(PLACEHOLDER)).partition(PLACEHOLDER)[0]
        return prefix + text.removeprefix(template.user_prefix)


def convert_to_messages(prompt: Prompt, system_prompt: str | None = None, instruction: str | None = None) -> Messages:
    """Return a conversation with `instruction` after the last user turn. A prompt's own system turn is kept.

    >>> convert_to_messages("2 + 2?", instruction="Box it.")
    [{'role': 'user', 'content': '2 + 2?\\n\\nBox it.'}]
    """
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if instruction:
        index = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
        messages[index] = {**messages[index], "content": f"{messages[index]['content']}\n\n{instruction}"}
    if system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def insert_examples(prompt: Prompt, examples: Sequence[tuple[str, str]]) -> Messages:
    """Insert the few-shot `examples`, which are (prompt, response) pairs, after the system turn of `prompt`."""
    messages = convert_to_messages(prompt)
    roles = ("user", "assistant")
    turns = [{"role": role, "content": text} for pair in examples for role, text in zip(roles, pair, strict=True)]
    insertion_index = int(messages[0]["role"] == "system")
    return [*messages[:insertion_index], *turns, *messages[insertion_index:]]


def get_prompt_text(prompt: Prompt) -> str:
    """Return a text `prompt` unchanged, or the contents of a conversation joined by blank lines."""
    return prompt if isinstance(prompt, str) else "\n\n".join(str(message["content"]) for message in prompt)


def get_prompt_key(row: Mapping[str, Any]) -> str:
    """Return the key that identifies duplicates of the prompt of `row`, ignoring letter case and whitespace."""
    return " ".join(get_prompt_text(row["prompt"]).casefold().split())


def tokenize_prompts(
    tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt], **template_kwargs: Any
) -> list[list[int]]:
    """Tokenize the prompts of a TRL dataset, such as those of `PromptBuilder.build_prompt`. A text gets no template."""
    template = ChatTemplate(tokenizer, template_kwargs)
    return [_encode_built_prompt(tokenizer, template, prompt) for prompt in prompts]


def _encode_built_prompt(
    tokenizer: PreTrainedTokenizerBase, template: ChatTemplate | None, prompt: Prompt
) -> list[int]:
    """Tokenize `prompt`. The `template` determines whether it has a BOS token; without one, the `tokenizer` does."""
    add_special_tokens = False
    if template and not isinstance(prompt, str):
        text = template.render_messages(prompt)
    else:
        text = get_prompt_text(prompt)
        if template and template.is_rendered(text):
            text = template.add_missing_template_tokens(text)
        else:
            add_special_tokens = not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    return tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]


def validate_prompt_lengths(prompts: Sequence[Sequence[int]], context_length: int) -> None:
    """Raise `UserError` if one of the tokenized `prompts` is empty or has `context_length` tokens or more."""
    for prompt_number, ids in enumerate(prompts, 1):
        if not ids:
            raise UserError(f"Prompt {prompt_number} is empty.")
        if len(ids) >= context_length:
            raise UserError(
                f"Prompt {prompt_number} is too long: its {len(ids)} tokens leave none for a response in "
                f"the model's context of {context_length}. Shorten or remove it."
            )


def get_response_prefix(tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int]) -> str:
    r"""Return the unclosed reasoning delimiter or `\boxed{` at the end of the token ids `prompt`.

    Graders read the response after this prefix. A delimiter that a system or user turn mentions opens nothing.
    """
    text = tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
    if (header := _get_assistant_header(tokenizer)) and header in text:
        prefill = text.rpartition(header)[2]
    else:
        prefill = text[max((match.start() for match in _DELIMITER_AT_LINE_START.finditer(text)), default=len(text)) :]
    delimiter = find_open_delimiter("", prefill) or find_open_delimiter(text)
    return (delimiter.opening if delimiter else "") + (_OPEN_BOX if text.rstrip().endswith(_OPEN_BOX) else "")


def _get_assistant_header(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the template's marker of an assistant turn, cached because every rollout needs it."""
    template, header = _ASSISTANT_HEADERS.get(tokenizer, (None, ""))
    if template != tokenizer.chat_template:
        header = ChatTemplate(tokenizer).assistant_header
        _ASSISTANT_HEADERS[tokenizer] = tokenizer.chat_template, header
    return header
