"""A sampled response and its steps. Text is derived from token ids, never the reverse."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from rlmech.errors import UserError
from rlmech.text.prompts import get_response_prefix
from rlmech.text.steps import StepRule, find_step_starts
from rlmech.text.stop_strings import StopStrings, ends_at_stop

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_PENDING_TOKENS = 8  # after this many tokens without a complete character, their bytes are invalid UTF-8


class Span(NamedTuple):
    """The half-open range `start:end` of a response's token indices."""

    start: int
    end: int


class Step(NamedTuple):
    """A token span that is one reasoning step, with its text."""

    start: int
    end: int
    text: str


@dataclass(eq=False)
class Rollout:
    """A prompt and one sampled response, as token ids, with the text and the steps that are derived from them."""

    prompt_ids: list[int]
    ids: list[int]  # the response, with its EOS token if it has one
    tokenizer: PreTrainedTokenizerBase = field(repr=False)
    stop_ids: Collection[int] = ()
    row: Mapping[str, Any] = field(default_factory=dict)  # the data row that the prompt came from
    step_rule: StepRule = "paragraph"
    truncated: bool = False
    stop_strings: StopStrings | None = field(default=None, repr=False)
    policy_mask: list[bool] | None = None  # False for a tool's or an environment's token; None if there are none

    @classmethod
    def from_ids(
        cls,
        prompt_ids: Sequence[int],
        ids: Sequence[int],
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Collection[int],
        stop_strings: StopStrings | None = None,
        *,
        row: Mapping[str, Any] | None = None,
        step_rule: StepRule = "paragraph",
        policy_mask: Sequence[int] | None = None,
    ) -> Self:
        """Create the rollout for the `ids` of any sampler, and decide whether it is truncated.

        Tokens after a stop string are dropped, unless there is a `policy_mask` (TRL's `env_mask` or tool mask, 1 for
        the policy's tokens): a response of several turns continues after a stop.
        """
        prompt_ids, ids = list(prompt_ids), list(ids)
        mask = None if policy_mask is None else [bool(value) for value in policy_mask]
        if mask is None:
            ids = stop_strings.trim_ids(prompt_ids, ids) if stop_strings else ids
        elif len(mask) != len(ids):
            raise UserError(
                f"`env_mask` has {len(mask)} values for a completion of {len(ids)} tokens. Return one value per token."
            )
        rollout = cls(
            prompt_ids,
            ids,
            tokenizer,
            stop_ids,
            row=row or {},
            step_rule=step_rule,
            stop_strings=stop_strings,
            policy_mask=mask,
        )
        ends = [len(ids), *(span.end for span in rollout.policy_spans[-1:])]
        rollout.truncated = not any(ends_at_stop(prompt_ids, ids[:end], stop_ids, stop_strings) for end in ends)
        return rollout

    @cached_property
    def text(self) -> str:
        """The response without its EOS token or stop string, after any delimiter that the prompt left open."""
        return get_response_prefix(self.tokenizer, self.prompt_ids) + self._decode_span(Span(0, len(self.ids)))

    @cached_property
    def policy_spans(self) -> list[Span]:
        """The runs of tokens that the policy sampled."""
        if self.policy_mask is None:
            return [Span(0, len(self.ids))]
        runs = (
            list(indices)
            for is_policy, indices in groupby(range(len(self.ids)), self.policy_mask.__getitem__)
            if is_policy
        )
        return [Span(run[0], run[-1] + 1) for run in runs]

    @cached_property
    def policy_text(self) -> str:
        """`text` without the tokens of tools and environments. The policy's turns are joined by a blank line."""
        if self.policy_mask is None:
            return self.text
        turns: list[str] = []
        previous_end = 0
        for span in self.policy_spans:
            context_ids = self.ids[previous_end : span.start] if turns else self.prompt_ids + self.ids[: span.start]
            turns.append(get_response_prefix(self.tokenizer, context_ids) + self._decode_span(span))
            previous_end = span.end
        return "\n\n".join(turns)

    @cached_property
    def token_texts(self) -> list[str]:
        """Each token's text. A multi-token character belongs to its last token; a final EOS token has no text."""
        ids = self.ids[:-1] if self.ids and self.ids[-1] in self.stop_ids else self.ids
        texts = []
        prefix_offset = 0  # decoding starts one emitted text earlier, because it determines a leading space
        read_offset = 0  # the first token whose text has not been emitted
        for end in range(1, len(ids) + 1):
            text = self._decode_ids(ids[prefix_offset:end])
            is_incomplete = text.endswith("\N{REPLACEMENT CHARACTER}")
            if is_incomplete and end < len(ids) and end - read_offset < _MAX_PENDING_TOKENS:
                texts.append("")
                continue
            prefix_text = self._decode_ids(ids[prefix_offset:read_offset])
            texts.append(text[len(prefix_text) :])
            prefix_offset = read_offset
            read_offset = end
        if self.stop_strings:
            length = len(self._decode_span(Span(0, len(self.ids))))
            starts = accumulate(map(len, texts), initial=0)
            texts = [text[: max(0, length - start)] for text, start in zip(texts, starts, strict=False)]
        return texts + [""] * (len(self.ids) - len(ids))

    @cached_property
    def offsets(self) -> list[int]:
        """The character offset of each token in the joined `token_texts`, followed by their total length."""
        return [0, *accumulate(map(len, self.token_texts))]

    def get_token_span(self, start: int, end: int) -> Span:
        """Return the tokens that cover the characters `start:end` of the joined `token_texts`."""
        first_index = bisect_left(self.offsets, self.offsets[bisect_right(self.offsets, start) - 1])
        return Span(first_index, bisect_left(self.offsets, end))

    @cached_property
    def steps(self) -> list[Step]:
        """The reasoning steps under `step_rule`."""
        return self.split_steps(find_step_starts("".join(self.token_texts), self.step_rule))

    def split_steps(self, starts: Iterable[int]) -> list[Step]:
        """Partition the tokens at the character offsets `starts`. A token that spans one belongs to the later step."""
        first_indices = {self.get_token_span(start, start).start for start in starts}
        bounds = sorted({0, *first_indices, len(self.ids)})
        return [Step(start, end, "".join(self.token_texts[start:end])) for start, end in pairwise(bounds)]

    def _decode_span(self, span: Span) -> str:
        """Decode the tokens of `span`, without the EOS token or the stop string that ends it."""
        ids = self.ids[span.start : span.end]
        if ids and ids[-1] in self.stop_ids:
            return self._decode_ids(ids[:-1])
        if ids and self.stop_strings and self.stop_strings.matches_at(self.prompt_ids, self.ids, span.end - 1):
            return self.stop_strings.strip_final_match(self._decode_ids(ids), ids[-1])
        return self._decode_ids(ids)

    def _decode_ids(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
