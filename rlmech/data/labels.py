"""Parses span labels, for detectors and RLFR."""

import re
from collections.abc import Mapping
from typing import Final, Literal

from rlmech.data.values import RowError

SpanLabel = Literal["Supported", "Not Supported", "Insufficient Information"]
SUPPORTED: Final = "Supported"
NOT_SUPPORTED: Final = "Not Supported"
INSUFFICIENT_INFORMATION: Final = "Insufficient Information"

_SPELLINGS: dict[SpanLabel, tuple[str, ...]] = {
    SUPPORTED: ("supported", "supports", "correct", "accurate", "factual", "not hallucinated"),
    NOT_SUPPORTED: (
        *("not supported", "unsupported", "refuted", "refutes", "contradicted", "incorrect", "inaccurate", "wrong"),
        *("hallucinated", "hallucination"),
        *("evident conflict", "subtle conflict", "evident baseless info", "subtle baseless info"),  # RAGTruth
    ),
    INSUFFICIENT_INFORMATION: (
        "insufficient information",
        "not enough info",
        "unknown",
        "n/a",
        "na",
        "nan",
        "null",
        "",
    ),
}
SPAN_LABELS = {spelling: label for label, spellings in _SPELLINGS.items() for spelling in spellings}


def normalize_label(text: str) -> str:
    """Remove the differences of letter case and word separators from `text`.

    >>> normalize_label(" Not_Supported")
    'not supported'
    """
    return re.sub(r"[\s_-]+", " ", text.casefold()).strip()


def parse_span_label(text: str, location: str, extra_labels: Mapping[str, SpanLabel] | None = None) -> SpanLabel:
    """Parse a span's label. Callers skip `INSUFFICIENT_INFORMATION`, which `N/A` and a null label also mean.

    Args:
        text: The label as written; empty for null.
        location: The row, for the message that rejects an unknown label.
        extra_labels: More spellings to accept, normalized by `normalize_label`.

    >>> parse_span_label("correct", "a.jsonl, line 1"), parse_span_label("N/A", "a.jsonl, line 1")
    ('Supported', 'Insufficient Information')
    """
    spelling = normalize_label(text)
    label = SPAN_LABELS.get(spelling) or (extra_labels or {}).get(spelling)
    if label is None:
        raise RowError(location, f"the span label {text[:40]!r} is unknown. Use one of: {', '.join(_SPELLINGS)}")
    return label
