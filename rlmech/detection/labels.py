"""A detector's labels, from a boolean column, a column of spans, or grading against the gold answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlmech.data.columns import BOOLEAN_SPELLINGS, Record, RowError
from rlmech.data.files import normalize_column_name
from rlmech.data.labels import (
    INSUFFICIENT_INFORMATION,
    NOT_SUPPORTED,
    SPAN_LABELS,
    SUPPORTED,
    SpanLabel,
    normalize_label,
    parse_span_label,
)
from rlmech.data.responses import TextSpan, get_response_prompt, parse_spans
from rlmech.detection.features.families import Unit
from rlmech.errors import UserError
from rlmech.grading import Grader
from rlmech.text.prompts import Prompt

UNKNOWN_LABEL = -1
SPAN_TARGETS: dict[str, int] = {SUPPORTED: 0, NOT_SUPPORTED: 1, INSUFFICIENT_INFORMATION: UNKNOWN_LABEL}
# As in the `hallucinated` column, true is the positive class.
BOOLEAN_LABELS: dict[str, SpanLabel] = {
    text: NOT_SUPPORTED if flag else SUPPORTED for text, flag in BOOLEAN_SPELLINGS.items()
}
DEFAULT_LABEL_COLUMNS = ("hallucinated", "spans", "annotations", "answer")  # in order of precedence
CONCEPT_BY_COLUMN = {"answer": "wrong", "spans": "hallucinated", "annotations": "hallucinated"}

type Label = bool | list[TextSpan]


class LabeledRow(NamedTuple):
    """A row with the label of its response."""

    record: Record
    label: Label


@dataclass(kw_only=True)
class LabeledDataset:
    """The labeled rows of an input, with the counts of excluded rows and spans."""

    concept: str  # the name of the positive class
    column: str
    unit: Unit
    rows: list[LabeledRow]
    unlabeled_count: int
    dropped_span_count: int  # spans whose text is not in their response


def read_labels(records: Iterable[Record], column: str | None = None, invert: bool = False) -> LabeledDataset:
    """Read the label of each of `records`.

    Args:
        records: The rows.
        column: The label column. By default, the first of `DEFAULT_LABEL_COLUMNS` in which any row has a value.
        invert: Whether false is the positive class.
    """
    label_column, labeled_records, row_count = _select_label_column(records, column)
    is_graded = label_column == "answer"
    has_spans = not is_graded and str(labeled_records[0].get_value(label_column)).lstrip().startswith("[")
    if has_spans and invert:
        raise UserError(f"--invert needs labels that are true or false, and {label_column!r} holds spans.")
    if has_spans or is_graded:
        labeled_records = [record for record in labeled_records if _has_response(record)]
    labels: Sequence[Label | None]
    dropped_span_count = 0
    if has_spans:
        labels, dropped_span_count = _read_span_labels(labeled_records, label_column)
    else:
        flags = (
            _find_wrong_answers(labeled_records)
            if is_graded
            else [record.get_bool(label_column) for record in labeled_records]
        )
        labels = [None if flag is None else flag != invert for flag in flags]
    rows = [
        LabeledRow(record, label) for record, label in zip(labeled_records, labels, strict=True) if label is not None
    ]
    concept = CONCEPT_BY_COLUMN.get(label_column, label_column)
    return LabeledDataset(
        concept=f"not {concept}" if invert else concept,
        column=label_column,
        unit="step" if has_spans else "response",
        rows=rows,
        unlabeled_count=row_count - len(rows),
        dropped_span_count=dropped_span_count,
    )


def get_unit_labels(label: Label, ends: Sequence[int]) -> NDArray[Any]:
    """Return 1, 0 or `UNKNOWN_LABEL` for each unit (a step or the response). Text outside every span is 0.

    Args:
        label: The label of the response.
        ends: The character offset at which each unit ends.

    >>> get_unit_labels([TextSpan(0, 2, "Supported"), TextSpan(5, 6, "Not Supported")], ends=[4, 8, 12])
    array([0, 1, 0])
    """
    if isinstance(label, bool):
        return np.array([int(label)])
    labels = []
    for start, end in pairwise([0, *ends]):
        targets = {SPAN_TARGETS[span.label] for span in label if span.start < end and start < span.end}
        labels.append(1 if 1 in targets else min(targets, default=0))
    return np.array(labels)


def _select_label_column(records: Iterable[Record], column: str | None) -> tuple[str, list[Record], int]:
    """Return the label column, the records with a value in it, and the total number of `records`, in one pass."""
    candidates = [normalize_column_name(column)] if column else DEFAULT_LABEL_COLUMNS
    label_column = candidates[-1]
    labeled_records: list[Record] = []
    row_count = 0
    for record in records:
        row_count += 1
        row_column = next((name for name in candidates if record.get_value(name) is not None), None)
        if row_column is None:
            continue
        if candidates.index(row_column) < candidates.index(label_column):
            label_column = row_column
            labeled_records = []
        if row_column == label_column:
            labeled_records.append(record)
    if not labeled_records:
        expected = repr(column) if column else "`hallucinated`, `spans` or `answer`"
        raise UserError(f"No row has a label in {expected}. Add values to that column, or select another with --label.")
    return label_column, labeled_records, row_count


def _read_span_labels(records: Sequence[Record], column: str) -> tuple[list[list[TextSpan]], int]:
    """Return each record's spans with parsed labels, and the number of spans that are not in their response.

    A custom `column` may name its concept with one custom label, if no known label marks a span as positive.
    """
    rows = [(record, parsed) for record in records if (parsed := parse_spans(record, column)) is not None]
    spellings = dict.fromkeys(normalize_label(span.label) for _, parsed in rows for span in parsed.spans)
    known_labels = SPAN_LABELS | BOOLEAN_LABELS
    extra_labels = dict(BOOLEAN_LABELS)
    if column not in DEFAULT_LABEL_COLUMNS and NOT_SUPPORTED not in map(known_labels.get, spellings):
        unknown_spellings = [spelling for spelling in spellings if spelling not in known_labels]
        extra_labels |= dict.fromkeys(unknown_spellings[:1], NOT_SUPPORTED)
    spans = [
        [span._replace(label=parse_span_label(span.label, record.location, extra_labels)) for span in parsed.spans]
        for record, parsed in rows
    ]
    return spans, sum(parsed.dropped_count for _, parsed in rows)


def _has_response(record: Record) -> bool:
    try:
        record.get_response()
    except RowError:
        return False
    return True


def _get_question(record: Record) -> Prompt | None:
    try:
        return get_response_prompt(record)
    except RowError:
        return None


def _find_wrong_answers(records: Sequence[Record]) -> list[bool | None]:
    """Return whether each response differs from its gold answer, or None where the grader cannot decide."""
    responses = [record.get_response() for record in records]
    gold_answers = [record.get_answer() for record in records]
    truncated = [bool(record.get_bool("truncated")) for record in records]
    questions = [_get_question(record) for record in records]
    with Grader() as grader:
        grades = grader.grade(responses, gold_answers, truncated, questions=questions)
    return [None if grade.correct is None or grade.timed_out else not grade.correct for grade in grades]
