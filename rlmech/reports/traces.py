"""Converts scored rows and training rollouts to `Trace`, the record that the viewer displays."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlmech.data.columns import Columns, Record, RowError
from rlmech.data.files import normalize_column_name
from rlmech.data.responses import TextSpan, get_response_prompt, parse_spans
from rlmech.reports.page import get_question_text

# The names of series. The viewer's scripts use the same strings.
REASONING_SCORE = "Reasoning Score"
ADVANTAGE = "Advantage"
PROBE_SCORE = "Probe score"

_STEP_SERIES_COLUMNS = {"step_scores": REASONING_SCORE, "step_perplexity": "Perplexity", "step_entropy": "Entropy"}
_NOTE_COLUMNS = ("reason", "score_note", "detect_note", "prune_note")
_SIGNAL_COLUMNS = [
    *_STEP_SERIES_COLUMNS,
    *("step_texts", "step_marks", "attended_steps", "attended_weights", "attention_entropy", "overthinking_threshold"),
    *("token_texts", "token_scores", "risk_spans", *_NOTE_COLUMNS),
]
_MAX_FIELD_LENGTH = 200  # characters; a longer string is not offered for sorting or filtering
_MAX_EXACT_JAVASCRIPT_INTEGER = 2**53

Series = list[float | None]


@dataclass(kw_only=True)
class Trace:
    """One response with its scores. The viewer's scripts read these attributes as JSON keys."""

    prompt: str = ""
    fields: dict[str, Any] = field(default_factory=dict)  # scalars to sort and filter by
    notes: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    step_series: dict[str, Series] = field(default_factory=dict)
    marks: list[str | None] = field(default_factory=list)  # "shallow", "overthinking" or None, per step
    threshold: float | None = None  # the overthinking threshold τ
    attended_steps: list[list[int]] = field(default_factory=list)
    attended_weights: list[Series] = field(default_factory=list)
    attention_entropy: list[Series] = field(default_factory=list)  # (num_layers, num_steps)
    tokens: list[str] = field(default_factory=list)
    token_series: dict[str, Series] = field(default_factory=dict)
    spans: list[TextSpan] = field(default_factory=list)


def build_scored_trace(record: Record, prefix: str = "") -> Trace:
    """Build the trace of a row that `score`, `detect run` or `prune` wrote with the column prefix `prefix`.

    A row with invalid scores keeps its text, and the reason is added to `notes`.
    """
    prefix = normalize_column_name(prefix)
    prefixed_columns = Columns([prefix + name for name in _SIGNAL_COLUMNS])
    matched_columns = prefixed_columns.match_header(record.location, record.values)
    signal_columns = {name.removeprefix(prefix): column for name, column in matched_columns.items()}
    signals = Record(record.location, record.values, signal_columns)
    text_columns = [record.columns.get(name) for name in ("prompt", "response", "steps", "messages")]
    displayed_columns = {*signal_columns.values(), *text_columns}
    other_values = {name: value for name, value in record.values.items() if name not in displayed_columns}

    trace = Trace(fields=_extract_scalar_fields(other_values))
    trace.notes = [str(note) for name in _NOTE_COLUMNS if (note := signals.get_value(name))]
    try:
        trace.steps = [record.get_response()]
        trace.prompt = get_question_text(get_response_prompt(record))
        _add_signals(trace, signals)
        if "risk_spans" in signal_columns:
            parsed = parse_spans(Record(record.location, record.values, record.columns | signal_columns), "risk_spans")
        else:
            parsed = parse_spans(record)
        trace.spans = parsed.spans if parsed else []
    except RowError as error:
        trace.notes = list(dict.fromkeys([*trace.notes, error.reason]))
    return trace


def _add_signals(trace: Trace, signals: Record) -> None:
    response = "".join(trace.steps)
    steps = _get_text_segments(signals, "step_texts", response) or trace.steps
    tokens = _get_text_segments(signals, "token_texts", response)
    trace.steps = steps
    trace.tokens = tokens

    def get_step_values(column: str) -> list[Any]:
        return _get_aligned_values(signals, column, len(steps))

    try:
        step_values = {name: get_step_values(column) for column, name in _STEP_SERIES_COLUMNS.items()}
        trace.step_series = {name: _round_series(values) for name, values in step_values.items() if values}
        if token_scores := _get_aligned_values(signals, "token_scores", len(tokens)):
            trace.token_series = {PROBE_SCORE: _round_series(token_scores)}
        trace.marks = [mark if mark in ("shallow", "overthinking") else None for mark in get_step_values("step_marks")]
        trace.threshold = _round_series([signals.get_value("overthinking_threshold")])[0]
        trace.attended_steps = [[int(index) for index in indices] for indices in get_step_values("attended_steps")]
        trace.attended_weights = [_round_series(weights, 6) for weights in get_step_values("attended_weights")]
        trace.attention_entropy = [_round_series(layer, 2) for layer in signals.get_list("attention_entropy") or []]
    except RowError:
        raise
    except TypeError, ValueError, OverflowError:
        raise RowError(signals.location, "a column of scores has a non-numeric value") from None


def _get_text_segments(signals: Record, column: str, response: str) -> list[str]:
    """Return the strings in `column`, which must be empty or concatenate to `response`."""
    segments = signals.get_list(column) or []
    if segments and (not all(isinstance(segment, str) for segment in segments) or "".join(segments) != response):
        raise RowError(signals.location, f"the {column} do not concatenate to the response")
    return segments


def _get_aligned_values(signals: Record, column: str, segment_count: int) -> list[Any]:
    """Return the list in `column`, which must be empty or have `segment_count` values."""
    values = signals.get_list(column) or []
    if values and len(values) != segment_count:
        raise RowError(signals.location, f"there are {len(values)} {column} for {segment_count} text segments")
    return values


def build_rollout_trace(row: Mapping[str, Any], step: int, reasoning_reward_name: str | None) -> Trace:
    """Build the trace of a row of a run's `rollouts/`.

    Args:
        row: The rollout's record.
        step: Its training step.
        reasoning_reward_name: The name of the run's `reasoning_score` reward, if it has one.
    """
    step_series = {
        REASONING_SCORE if name == reasoning_reward_name else name: scores
        for name, scores in row["step_scores"].items()
    }
    step_series[ADVANTAGE] = row["step_advantages"]
    fields = {"training step": step, "group": row["group"], "advantage": float(np.mean(row["step_advantages"]))}
    fields |= {name: row[name] for name in ("answer", "tokens", "truncated", "trained")}
    fields |= {f"{name} reward" if name in fields else name: value for name, value in row["rewards"].items()}
    return Trace(
        prompt=get_question_text(row["prompt"]),
        fields=_extract_scalar_fields(fields),
        steps=row["steps"],
        step_series={name: _round_series(values) for name, values in step_series.items()},
        tokens=row.get("token_texts", []),
        token_series={ADVANTAGE: _round_series(row["token_advantages"])} if "token_advantages" in row else {},
    )


def _round_series(values: Any, digits: int = 4) -> Series:
    """Round `values` to `digits` decimals, with None for a missing or non-finite value.

    >>> _round_series([1.23456, None, float("inf")], 2)
    [1.23, None, None]
    """
    numbers = np.array(values, dtype=float).reshape(len(values)).round(digits)
    return np.where(np.isfinite(numbers), numbers, np.array(None)).tolist()


def _extract_scalar_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scalars in `values`. CSV cells are strings, so one that is exactly a number or a boolean is parsed.

    >>> _extract_scalar_fields({"risk": "0.5", "id": "007", "flagged": "true", "list": [1], "none": float("nan")})
    {'risk': 0.5, 'id': '007', 'flagged': True}
    """
    fields: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, str) and len(value) <= _MAX_FIELD_LENGTH:
            value = _parse_canonical_json(value)
        match value:
            case int() if abs(value) > _MAX_EXACT_JAVASCRIPT_INTEGER:
                fields[name] = str(value)
            case int():
                fields[name] = value
            case float() if math.isfinite(value):
                fields[name] = float(value)
            case str() if 0 < len(value) <= _MAX_FIELD_LENGTH:
                fields[name] = value
    return fields


def _parse_canonical_json(text: str) -> Any:
    """Return the JSON value whose serialization is exactly `text`, or `text` if there is none."""
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if json.dumps(value) == text else text
