"""Stop strings, matched on token ids as transformers' `StopStringCriteria` matches them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from rlmech.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_INCOMPLETE_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def get_stop_strings(generation_kwargs: Mapping[str, Any] | None) -> list[str]:
    """Return the stop strings in TRL's `generation_kwargs`, under transformers' key or vLLM's.

    >>> get_stop_strings({"stop_strings": "Question:", "stop": ["Answer:"]})
    ['Question:', 'Answer:']
    """
    values = [(generation_kwargs or {}).get(key) for key in ("stop_strings", "stop")]
    return list(dict.fromkeys(string for value in values if value is not None for string in _validate_strings(value)))


def ends_at_stop(
    prompt_ids: Sequence[int], ids: Sequence[int], stop_ids: Collection[int], stop_strings: StopStrings | None
) -> bool:
    """Return whether a response is finished: its last token is in `stop_ids`, or completes a stop string."""
    if not ids:
        return False
    return ids[-1] in stop_ids or bool(stop_strings and stop_strings.matches_at(prompt_ids, ids, len(ids) - 1))


def _validate_strings(value: Any) -> list[str]:
    strings = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    if not all(isinstance(string, str) and string for string in strings):
        raise UserError(f'`stop_strings` must be a list of non-empty strings, such as ["Question:"], not {value!r}.')
    return strings


class StopStrings:
    """Ends a response at the token that completes one of `strings`. An instance without strings is falsy.

    A match may begin in the prompt, and may end inside the token.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, strings: str | Iterable[str] = ()) -> None:
        self.strings = _validate_strings(strings)
        self._tokenizer = tokenizer
        # A token holds at least one byte. One more token is needed because decoders may drop a leading space.
        self._window_size = max((len(string.encode()) for string in self.strings), default=0) + 1
        self._final_characters = {_INCOMPLETE_CHARACTER, *(string[-1] for string in self.strings)}
        self._can_complete_cache: dict[int, bool] = {}

    def __bool__(self) -> bool:
        return bool(self.strings)

    def matches_at(self, prompt_ids: Sequence[int], ids: Sequence[int], index: int) -> bool:
        """Return whether the response token `ids[index]` completes a stop string. For most tokens it is one lookup."""
        if not self._can_complete(ids[index]):
            return False
        for size in range(self._window_size, self._window_size + 4):  # until the window starts on a character boundary
            window = [*prompt_ids[-size:], *ids[max(0, index + 1 - size) : index + 1]][-size:]
            text = self._decode_ids(window)
            if not text.startswith(_INCOMPLETE_CHARACTER):
                break
        token_offset = len(commonprefix([text, self._decode_ids(window[:-1])]))  # noqa: RUF071
        return any(string in text[max(0, token_offset + 1 - len(string)) :] for string in self.strings)

    def trim_ids(self, prompt_ids: Sequence[int], ids: Sequence[int]) -> list[int]:
        """Drop the tokens after the first one that completes a stop string, such as the padding of `generate`."""
        if self.strings:
            for index in range(len(ids)):
                if self.matches_at(prompt_ids, ids, index):
                    return list(ids[: index + 1])
        return list(ids)

    def strip_final_match(self, text: str, last_token_id: int) -> str:
        """Return the `text` of a response without the stop string that its last token completed.

        If that string began in the prompt, no text precedes it.
        """
        token_offset = len(text) - len(self._decode_ids([last_token_id])) - 1  # the decoder may have dropped a space
        offsets = (text.find(string, max(0, token_offset + 1 - len(string))) for string in self.strings)
        return text[: min((offset for offset in offsets if offset >= 0), default=0)]

    def _can_complete(self, token_id: int) -> bool:
        if token_id not in self._can_complete_cache:
            text = self._decode_ids([token_id, token_id])  # the second copy keeps its leading space
            self._can_complete_cache[token_id] = not self._final_characters.isdisjoint(text)
        return self._can_complete_cache[token_id]

    def _decode_ids(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
