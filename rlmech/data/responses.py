"""Reads response files and their labeled spans, and converts a response's text to a `Rollout`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rlmech.data.columns import Columns, Record, RowError
from rlmech.data.sources import read_records
from rlmech.data.values import replace_lone_surrogates
from rlmech.rollout import Rollout
from rlmech.text.prompts import Prompt, PromptBuilder, get_response_prefix
from rlmech.text.steps import StepRule

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# ReTruthQA's columns that hold lists of traces, each with the `hallucinated` label of its traces.
TRACE_LIST_LABELS = {"pos_reasoning_paths_split": False, "neg_reasoning_paths_split": True}
PROMPT_COLUMNS = ["prompt", "messages"]
RESPONSE_COLUMNS = ["response", "steps", "messages", *TRACE_LIST_LABELS]
COLUMN_NAMES = [*PROMPT_COLUMNS, *RESPONSE_COLUMNS, "answer", "truncated", "hallucinated", "spans", "annotations"]


class TextSpan(NamedTuple):
    """The labeled character range `start:end` of a response."""

    start: int
    end: int
    label: str


class ParsedSpans(NamedTuple):
    """The spans of one response."""

    spans: list[TextSpan]
    dropped_count: int  # annotations whose text is not in the response


def read_responses(
    source: str | Path,
    columns: Mapping[str, str] | None = None,
    extra_columns: Sequence[str] = (),
    *,
    config: str | None = None,
    split: str | None = None,
    limit: int | None = None,
) -> Iterator[Record]:
    """Stream rows that hold a prompt and a response. `extra_columns` names more columns that it must have.

    A row in ReTruthQA's layout becomes a row for each of its traces, with `steps` and `hallucinated`.
    """
    column_mapping = Columns([*COLUMN_NAMES, *extra_columns], columns)
    required = [PROMPT_COLUMNS, RESPONSE_COLUMNS, *([name] for name in extra_columns)]
    for record in read_records(str(source), column_mapping, required, config=config, split=split, limit=limit):
        if record.columns.keys().isdisjoint(TRACE_LIST_LABELS):
            yield record
        else:
            yield from _split_traces(record, column_mapping)


def _split_traces(record: Record, column_mapping: Columns) -> Iterator[Record]:
    trace_columns = {record.columns.get(name) for name in TRACE_LIST_LABELS}
    shared_values = {column: value for column, value in record.values.items() if column not in trace_columns}
    for name, hallucinated in TRACE_LIST_LABELS.items():
        for trace_number, steps in enumerate(record.get_list(name) or [], 1):
            location = f"{record.location}, trace {trace_number} of {name}"
            row = shared_values | {"steps": steps, "hallucinated": hallucinated}
            yield Record(location, row, column_mapping.match_header(location, row))


def parse_spans(record: Record, name: str = "spans") -> ParsedSpans | None:
    """Parse the spans in the column `name` of `record`, or return None if it is absent. An empty list is valid.

    If the default column is absent, `annotations` is used.

    A span has `start` and `end`, or, as in `obalcells/longfact-annotations`, its text (`span`) and an optional `index`.
    """
    items = record.get_list(name)
    if items is None and name == "spans":
        items = record.get_list("annotations")
    if items is None:
        return None
    response = record.get_response()
    spans = []
    previous_end = 0
    for item in items:
        if not isinstance(item, dict):
            raise RowError(record.location, "every span must be an object with `start`, `end` and `label`")
        label = "" if item.get("label") is None else str(item["label"])
        start, end = item.get("start"), item.get("end")
        if start is None and "span" in item:
            text = str(item["span"] or "")
            start = _find_span_offset(response, text, item.get("index"), previous_end)
            if start is None:
                continue
            end = previous_end = start + len(text)
        if type(start) is not int or type(end) is not int or not 0 <= start < end <= len(response):
            raise RowError(
                record.location,
                f"a span runs from {start!r} to {end!r}, but the response has {len(response)} characters. "
                "Use zero-based integer character offsets, with `start` before `end`",
            )
        spans.append(TextSpan(start, end, label))
    return ParsedSpans(sorted(spans), len(items) - len(spans))


def _find_span_offset(response: str, text: str, index: Any, previous_end: int) -> int | None:
    """Return the offset of the occurrence of `text` in `response` nearest to `index`, or None if there is none.

    Without an `index`, return the first occurrence from `previous_end` on, or else the first one.

    >>> _find_span_offset("a b a", "a", 3, 0), _find_span_offset("a b a", "a", None, 1)
    (4, 4)
    >>> _find_span_offset("a b a", "c", 0, 0) is None
    True
    """
    offsets = [match.start() for match in re.finditer(f"(?={re.escape(text)})", response)] if text else []
    if isinstance(index, int | float):
        return min(offsets, key=lambda offset: abs(offset - index), default=None)
    return min(offsets, key=lambda offset: (offset < previous_end, offset), default=None)


def build_rollout_from_text(
    tokenizer: PreTrainedTokenizerBase,
    prompt: Prompt,
    response: str,
    *,
    step_rule: StepRule = "paragraph",
    step_starts: Iterable[int] | None = None,
    row: Mapping[str, Any] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Rollout:
    """Tokenize `response`, without an EOS token, after `prompt` as training builds it.

    Its `token_texts` join to exactly `response`, so `get_token_span` accepts the user's character offsets.
    `step_starts` are the character offsets of the steps, and override `step_rule`.
    """
    builder = PromptBuilder(tokenizer, chat_template_kwargs=chat_template_kwargs)
    prompt_ids = builder.encode_prompt(replace_lone_surrogates(prompt))
    prefix = get_response_prefix(tokenizer, prompt_ids)
    repeated_prefix = re.match(rf"\s*{re.escape(prefix.strip())}\n?", response) if prefix else None
    prefix_length = repeated_prefix.end() if repeated_prefix else 0  # the prompt already ends with this prefix
    response_body = replace_lone_surrogates(response[prefix_length:])
    encoding = tokenizer(response_body, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    rollout = Rollout(prompt_ids, encoding["input_ids"], tokenizer, row=row or {}, step_rule=step_rule)
    token_boundaries = [
        prefix_length + min(end, next_start) for (_, end), (next_start, _) in pairwise(encoding["offset_mapping"])
    ]
    bounds = [0, *accumulate(token_boundaries, max), len(response)] if rollout.ids else []
    rollout.token_texts = [response[start:end] for start, end in pairwise(bounds)]
    if step_starts is not None and rollout.ids:
        rollout.steps = rollout.split_steps(start for start in step_starts if start < len(response))
    return rollout


def build_rollout_from_record(
    tokenizer: PreTrainedTokenizerBase,
    record: Record,
    step_rule: StepRule = "paragraph",
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Rollout:
    """Build the rollout of the response in `record`. A `steps` column overrides `step_rule`."""
    response = record.get_response()
    steps = None if "response" in record.columns else record.get_list("steps")
    starts = None if steps is None else accumulate(len(step) + len("\n\n") for step in steps[:-1])
    return build_rollout_from_text(
        tokenizer,
        get_response_prompt(record),
        response,
        step_rule=step_rule,
        step_starts=starts,
        row=record.values,
        chat_template_kwargs=chat_template_kwargs,
    )


def get_response_prompt(record: Record) -> Prompt:
    """Return the prompt of the response in `record`. Turns after a conversation's last assistant turn are excluded."""
    prompt = record.get_prompt()
    has_only_messages = record.columns.keys().isdisjoint(["prompt", "response"]) and record.get_value("steps") is None
    messages = record.get_messages() if has_only_messages else []
    assistant_indices = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    if assistant_indices:
        prompt = prompt[: assistant_indices[-1]]
        if not prompt:
            raise RowError(record.location, "the prompt is empty")
    return prompt
