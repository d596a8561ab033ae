"""Loads responses whose claims are already labeled."""

from rlmech.config.rlfr import AnnotationsConfig
from rlmech.data.labels import parse_span_label
from rlmech.data.responses import get_response_prompt, parse_spans, read_responses
from rlmech.errors import UserError
from rlmech.rlfr.records import ClaimRecord, ResponseRecord
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)


def read_annotations(config: AnnotationsConfig) -> list[ResponseRecord]:
    """Read the labeled responses in `config.source`. A span that overlaps an earlier span is dropped."""
    records: list[ResponseRecord] = []
    dropped_count = 0
    for row in read_responses(**config.model_dump()):
        if (parsed := parse_spans(row)) is None:
            continue
        claims: list[ClaimRecord] = []
        for start, end, raw_label in parsed.spans:
            label = parse_span_label(raw_label, row.location)
            if not claims or claims[-1]["end"] <= start:
                claims.append(ClaimRecord(start=start, end=end, label=label, domain="", subject=""))
        dropped_count += parsed.dropped_count + len(parsed.spans) - len(claims)
        records.append(ResponseRecord(prompt=get_response_prompt(row), response=row.get_response(), claims=claims))
    if not records:
        raise UserError(f"{config.source} has no row with `spans` or `annotations`.")
    if dropped_count:
        logger.warning("Dropped %d spans that overlap another span or are not in their response.", dropped_count)
    return records
