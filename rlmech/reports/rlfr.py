"""RLFR's report page: its metrics, and responses annotated with their claims, flags and interventions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from rlmech.reports.page import get_question_text, render_page

MAX_PROMPT_COUNT = 500
_SECTIONS = ("systems", "by_domain", "interventions", "probes")
_REDUCTION_TITLES = {
    "policy": "Policy",
    "in_context": "In context",
    "direct": "Direct",
    "overall": "Overall",
    "net": "Net",
    "true_claims_kept": "True claims kept",
}
_INTERVENTION_TITLES = {"fixed": "Fixed", "wrong_corrections": "Wrong corrections", "retracted": "Retracted"}
_CLAIM_CSS_CLASSES = {"Supported": "true", "Not Supported": "false"}
_SUCCESSFUL_OUTCOMES = ("Fixed", "Correct Retract", "Stable")

Row = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class _Segment:
    """A span of a response with one set of annotations, or the text of an intervention."""

    text: str
    css_classes: str
    tooltip: str
    is_intervention: bool = False
    outcome: str | None = None


@dataclass(frozen=True, kw_only=True)
class _AnnotatedResponse:
    segments: list[_Segment]
    true_claim_count: int
    false_claim_count: int


def write_rlfr_report(output_path: Path, title: str, summary: Row, responses: Mapping[str, Sequence[Row]]) -> None:
    """Write the report page.

    Args:
        output_path: The .html file to write.
        title: The page's title.
        summary: The evaluation's metrics. The page omits a section that it lacks.
        responses: The rows of each system, aligned by prompt. The page shows the first `MAX_PROMPT_COUNT`.
    """
    sections: dict[str, Any] = {key: summary.get(key) or {} for key in _SECTIONS}
    prompt_count = max(map(len, responses.values()), default=0)
    prompts = []
    for index in range(min(prompt_count, MAX_PROMPT_COUNT)):
        row_by_system = {system: rows[index] for system, rows in responses.items() if index < len(rows)}
        first_row = next(iter(row_by_system.values()))
        annotated_responses = {system: _annotate_response(row) for system, row in row_by_system.items()}
        prompts.append((get_question_text(first_row["prompt"]), annotated_responses))
    probes = sections["probes"].values()
    probe_metrics = [key for key in ("precision", "recall") if any(isinstance(row.get(key), float) for row in probes)]
    render_page(
        "rlfr.html",
        output_path,
        title,
        **sections,
        reduction_titles=_REDUCTION_TITLES,
        intervention_titles=_INTERVENTION_TITLES,
        probe_metrics=probe_metrics,
        prompts=prompts,
        prompt_count=prompt_count,
    )


def _annotate_response(row: Row) -> _AnnotatedResponse:
    claims = row.get("claims") or []
    label_counts = Counter(claim["label"] for claim in claims)
    return _AnnotatedResponse(
        segments=list(_split_into_segments(row["response"], claims, row.get("flags") or [])),
        true_claim_count=label_counts["Supported"],
        false_claim_count=label_counts["Not Supported"],
    )


def _split_into_segments(text: str, claims: Sequence[Row], flags: Sequence[Row]) -> Iterator[_Segment]:
    """Split `text` at every span boundary. A flag is a predicted claim span, so the two can overlap in any way."""
    interventions = [(min(flag["at"], len(text)), flag) for flag in flags if flag.get("text") is not None]
    offsets = {span[key] for span in (*claims, *flags) for key in ("start", "end")}
    offsets |= {offset for offset, _ in interventions}
    boundaries = [0, *sorted(offset for offset in offsets if offset < len(text)), len(text)]
    for start, end in pairwise(boundaries):
        labels = [claim["label"] for claim in claims if claim["start"] <= start < claim["end"]]
        risks = [f"risk {flag['risk']:.2f}" for flag in flags if flag["start"] <= start < flag["end"]]
        css_classes = [_CLAIM_CSS_CLASSES.get(label, "unknown") for label in labels]
        if risks:
            css_classes.append("flagged")
        if start < end:
            yield _Segment(text=text[start:end], css_classes=" ".join(css_classes), tooltip=", ".join(labels + risks))
        yield from (_build_intervention_segment(text, flag) for offset, flag in interventions if offset == end)


def _build_intervention_segment(response: str, flag: Row) -> _Segment:
    outcome = flag.get("outcome")
    return _Segment(
        text=flag["text"].strip(),
        css_classes="success" if outcome in _SUCCESSFUL_OUTCOMES else "failure",
        tooltip=f"{flag.get('action')}: {response[flag['start'] : flag['end']]}",
        is_intervention=True,
        outcome=outcome,
    )
