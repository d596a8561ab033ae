"""Renders conversations with a tokenizer's chat template, and inspects the template by rendering placeholders."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from rlmech.errors import UserError
from rlmech.text.reasoning import DELIMITER_REGEX, find_answer_start, has_reasoning

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = list[dict[str, Any]]

PLACEHOLDER = "RLMECH0USER0TEXT"
_USER_TURN = {"role": "user", "content": PLACEHOLDER}
_SYSTEM_TURN = {"role": "system", "content": "RLMECH0SYSTEM0TEXT"}
_ASSISTANT_TURN = {"role": "assistant", "content": "RLMECH0ASSISTANT0TEXT"}
_FINAL_DELIMITERS = re.compile(rf"(?:{DELIMITER_REGEX}\s*){{1,2}}\Z")
_FIRST_MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|\S+")


def has_prefill(messages: Messages) -> bool:
    """Return whether the conversation ends with an assistant turn, which the model continues."""
    return messages[-1]["role"] == "assistant"


class ChatTemplate:
    """The chat template of `tokenizer`, with the arguments `template_kwargs`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._template_kwargs = dict(template_kwargs or {})

    def render_messages(self, messages: Messages) -> str:
        """Render `messages` up to the position at which generation starts."""
        messages = self.merge_system_turns(messages)
        if not has_prefill(messages):
            return self._apply_template(messages)
        # The prefill bypasses the template, which may trim it, or rewrite or drop its reasoning.
        text = self._apply_template(messages[:-1])
        prefill = messages[-1]["content"]
        if not prefill:
            return text
        header, delimiters = _split_final_delimiters(text)
        if has_reasoning(prefill):
            only_closes_block = find_answer_start(delimiters) is None and _starts_inside_block(prefill)
            return (text if only_closes_block else header) + prefill
        if delimiters:  # an empty block turns reasoning off and stays; an open one would make the prefill reasoning
            return (header if find_answer_start(delimiters) is None else text) + prefill
        return text + ("" if prefill.startswith(("<|", " ")) else self._content_prefix) + prefill

    def merge_system_turns(self, messages: Messages) -> Messages:
        """Move the system text into the first user turn, if the template rejects or drops system turns."""
        system_texts = [message["content"] for message in messages if message["role"] == "system"]
        if not system_texts or self._supports_system_role:
            return messages
        turns = [message for message in messages if message["role"] != "system"]
        index = next((index for index, turn in enumerate(turns) if turn["role"] == "user"), None)
        if index is None:
            return [{"role": "user", "content": "\n\n".join(system_texts)}, *turns]
        turns[index] = turns[index] | {"content": "\n\n".join([*system_texts, turns[index]["content"]])}
        return turns

    def is_rendered(self, text: str) -> bool:
        """Return whether the template was already applied to `text`. A question that quotes its markers is not."""
        header = self.assistant_header
        text = text.strip()
        if not header or text == header:
            return False
        if text.startswith(self._start_markers):
            return header in text or self._lacks_generation_prompt(text)
        return _split_final_delimiters(text)[0].rstrip().endswith(header) and self._has_added_token(header)

    def add_missing_template_tokens(self, text: str) -> str:
        """Add the BOS token and the generation prompt to rendered `text`, if the template has them and it does not."""
        if self._lacks_generation_prompt(text):
            text = text.rstrip().removesuffix(self._user_suffix.rstrip()) + self._user_suffix + self._generation_prompt
        bos_token = self._tokenizer.bos_token
        if bos_token and self.user_prefix.startswith(bos_token) and not text.lstrip().startswith(bos_token):
            return bos_token + text
        return text

    def find_user_text_end(self, text: str) -> int:
        """Return the index in rendered `text` at which the content of the last user turn ends."""
        before_header = text[: text.rfind(self.assistant_header)].rstrip()
        return len(before_header.removesuffix(self._user_suffix.strip()).rstrip())

    @cached_property
    def user_prefix(self) -> str:
        """The text that precedes the content of a conversation's only user turn."""
        return self._render_placeholders([_USER_TURN]).partition(PLACEHOLDER)[0]

    @cached_property
    def assistant_header(self) -> str:
        """The marker that starts an assistant turn, without reasoning delimiters. It is empty if unknown."""
        return _split_final_delimiters(self._generation_prompt)[0].strip() or self._user_suffix.strip()

    @cached_property
    def _user_suffix(self) -> str:
        open_suffix = self._render_placeholders([_USER_TURN]).partition(PLACEHOLDER)[2]
        closed_suffix = self._render_placeholders([_USER_TURN], add_generation_prompt=False).partition(PLACEHOLDER)[2]
        if not open_suffix.startswith(closed_suffix):  # some templates end a finished conversation with EOS
            closed_suffix = closed_suffix.removesuffix(self._tokenizer.eos_token or "")
        return closed_suffix if open_suffix.startswith(closed_suffix) else ""

    @cached_property
    def _generation_prompt(self) -> str:
        return self._render_placeholders([_USER_TURN]).partition(PLACEHOLDER)[2].removeprefix(self._user_suffix)

    @cached_property
    def _content_prefix(self) -> str:
        """The text between the generation prompt and an answer, such as the name of gpt-oss's final channel."""
        text, found, _ = self._render_placeholders(
            [_USER_TURN, _ASSISTANT_TURN], add_generation_prompt=False
        ).partition(_ASSISTANT_TURN["content"])
        prompt = self._render_placeholders([_USER_TURN])
        prefix = text.removeprefix(prompt) if found and text.startswith(prompt) else ""
        return "" if has_reasoning(prefix) and not _starts_inside_block(prefix) else prefix

    @cached_property
    def _supports_system_role(self) -> bool:
        text = self._render_placeholders([_SYSTEM_TURN, _USER_TURN])
        return _SYSTEM_TURN["content"] in text or PLACEHOLDER not in self._render_placeholders([_USER_TURN])

    @cached_property
    def _start_markers(self) -> tuple[str, ...]:
        bos_token = self._tokenizer.bos_token or ""
        prefixes = [
            self.user_prefix,
            self._render_placeholders([_SYSTEM_TURN, _USER_TURN]).partition(_SYSTEM_TURN["content"])[0],
        ]
        matches = [_FIRST_MARKER.search(prefix.removeprefix(bos_token)) for prefix in prefixes]
        return tuple(filter(None, [bos_token, *(match[0] for match in matches if match)]))

    def _lacks_generation_prompt(self, text: str) -> bool:
        suffix = self._user_suffix.strip()
        return bool(suffix and self._generation_prompt) and text.rstrip().endswith(suffix)

    def _has_added_token(self, text: str) -> bool:
        return any(token in text for token in self._tokenizer.get_added_vocab() if token.strip())

    def _render_placeholders(self, messages: Messages, add_generation_prompt: bool = True) -> str:
        """Render placeholder `messages`, or return "" if the template rejects them."""
        try:
            return self._apply_template(messages, add_generation_prompt)
        except UserError:
            return ""

    def _apply_template(self, messages: Messages, add_generation_prompt: bool = True) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=add_generation_prompt, tokenize=False, **self._template_kwargs
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            roles = ", ".join(message["role"] for message in messages[:12]) or "none"
            raise UserError(
                f"The model's chat template rejects a prompt (roles: {roles}): {str(error).rstrip('.')}. "
                "Change the prompt's turns or `chat_template_kwargs`."
            ) from error


def _split_final_delimiters(text: str) -> tuple[str, str]:
    """Split off the open or empty reasoning block that ends a generation prompt."""
    match = _FINAL_DELIMITERS.search(text, max(0, len(text) - 200))
    return (text[: match.start()], match[0]) if match else (text, "")


def _starts_inside_block(text: str) -> bool:
    """Return whether the first reasoning delimiter in `text` is a closing one."""
    match = re.search(DELIMITER_REGEX, text)
    return match is not None and find_answer_start(match[0]) is not None
