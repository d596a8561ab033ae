"""The per-row logic of `prune`: combining the detectors' votes, and routing each row to an output file."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rlmech.config.detection import PruneSettings
from rlmech.data.columns import Record, RowError
from rlmech.data.responses import get_response_prompt
from rlmech.data.writers import format_json_line
from rlmech.detection.calibration import ConformalEnsemble
from rlmech.detection.predictions import CachedPredictions, Prediction, RiskSpan
from rlmech.detection.results import UnscoredRow
from rlmech.detection.source import get_column_text
from rlmech.storage.atomic import UTF8
from rlmech.text.prompts import convert_to_messages
from rlmech.text.reasoning import has_reasoning
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

type Destination = Literal["kept", "removed", "unscored"]

OUTPUT_FILES: dict[Destination, str] = {"kept": "kept.jsonl", "removed": "removed.jsonl", "unscored": "unscored.jsonl"}
PRUNE_COLUMNS = ["risk", "reason", "risk_spans", "prune_note"]


@dataclass(frozen=True, kw_only=True)
class PruneDecision:
    """The ensemble's decision on one row. The row is unscored if fewer than `min_votes` detectors could score it."""

    record: Record
    reason: str  # why the row is flagged or unscored
    is_flagged: bool = False
    token_count: int | None = None  # None if the row is unscored
    risk: float | None = None  # the maximum over the detectors
    spans: list[RiskSpan] = field(default_factory=list)

    @property
    def is_scored(self) -> bool:
        return self.token_count is not None


@dataclass
class PruneCounts:
    """The row counts of `summary.json`."""

    rows: int = 0
    kept: int = 0
    removed: int = 0
    unscored: int = 0
    flagged: int = 0
    cleared: int = 0  # flagged rows that were kept after the self-consistency check
    # Both are keyed by the bit length of the token count.
    rows_by_length: Counter[int] = field(default_factory=Counter)
    removed_by_length: Counter[int] = field(default_factory=Counter)

    def add_row(self, decision: PruneDecision, destination: Destination) -> None:
        """Count a row that was written to `destination`."""
        self.rows += 1
        self.kept += destination == "kept"
        self.removed += destination == "removed"
        self.unscored += not decision.is_scored
        self.flagged += decision.is_flagged
        self.cleared += decision.is_flagged and destination == "kept"
        if decision.token_count is not None:
            bit_length = decision.token_count.bit_length()
            self.rows_by_length[bit_length] += 1
            self.removed_by_length[bit_length] += destination == "removed"

    def to_summary(self, ensemble: ConformalEnsemble) -> dict[str, Any]:
        """Return the counts, with the number of removed rows that are expected to be false positives of `ensemble`."""
        false_positive_count = estimate_false_positive_count(
            self.rows - self.unscored, self.flagged, ensemble.fpr, ensemble.estimate_recall()
        )
        return {
            "rows": self.rows,
            "kept": self.kept,
            "removed": self.removed,
            "unscored": self.unscored,
            "flagged": self.flagged,
            "cleared": self.cleared,
            "expected_good_lost": min(false_positive_count, self.flagged - self.cleared),
            "by_length": [
                {"tokens": [2 ** (bits - 1), 2**bits - 1], "rows": count, "removed": self.removed_by_length[bits]}
                for bits, count in sorted(self.rows_by_length.items())
            ],
        }


def iter_prune_decisions(
    detector_names: Sequence[str], predictions: Sequence[CachedPredictions], ensemble: ConformalEnsemble
) -> Iterator[PruneDecision]:
    """Yield the decision of `ensemble` on each row. `detector_names` and `predictions` have one item per detector."""
    kind_columns = [cached.detector.metadata.kind_column for cached in predictions]
    for records_and_results in zip(*predictions, strict=True):
        record = records_and_results[0][0]
        results = [result for _, result in records_and_results]
        scored = [result for result in results if isinstance(result, Prediction)]
        if len(scored) < ensemble.min_votes:
            reason = next(result.reason for result in results if isinstance(result, UnscoredRow))
            yield PruneDecision(record=record, reason=reason)
            continue
        log_odds = [result.log_odds if isinstance(result, Prediction) else None for result in results]
        votes = ensemble.compute_votes(log_odds, [get_column_text(record, column) for column in kind_columns])
        flagging = [(name, result) for name, result, vote in zip(detector_names, results, votes, strict=True) if vote]
        yield PruneDecision(
            record=record,
            reason="; ".join(f"{name}: {prediction.reason}" for name, prediction in flagging),
            is_flagged=len(flagging) >= ensemble.min_votes,
            token_count=scored[0].token_count,
            risk=max(prediction.risk for prediction in scored),
            spans=[span for _, prediction in flagging for span in prediction.spans],
        )


def write_pruned_rows(
    decisions: Iterable[PruneDecision],
    consistent_counts: Iterator[int] | None,
    output_directory: Path,
    settings: PruneSettings,
) -> PruneCounts:
    """Write each row to one of `OUTPUT_FILES` in `output_directory`, and return the counts.

    Args:
        decisions: One for each row.
        consistent_counts: With `settings.verify`, each flagged row's number of consistent samples.
        output_directory: An existing directory.
        settings: The output format, the column prefix and the handling of unscored rows.
    """
    counts = PruneCounts()
    has_think_blocks = False
    with ExitStack() as stack:
        files = {
            destination: stack.enter_context((output_directory / name).open("w", **UTF8))
            for destination, name in OUTPUT_FILES.items()
        }
        for decision in decisions:
            consistent_count = next(consistent_counts) if decision.is_flagged and consistent_counts else None
            destination, row = _route_row(decision, consistent_count, settings)
            print(format_json_line(row), file=files[destination])
            counts.add_row(decision, destination)
            if settings.format == "sft" and destination == "kept" and not has_think_blocks:
                has_think_blocks = has_reasoning(decision.record.get_response())
    if has_think_blocks:
        logger.warning(
            "Kept responses have think blocks, which some chat templates, such as R1-Distill's, drop. To train on "
            "them with such a student, set `assistant_only_loss=True`, which makes SFTTrainer keep them."
        )
    return counts


def estimate_false_positive_count(row_count: int, flagged_count: int, fpr: float, recall: float | None) -> float:
    """Return fpr × negatives, where flagged_count = fpr × negatives + recall × (row_count − negatives).

    If `recall` is None, every row that is not flagged counts as negative.

    >>> round(estimate_false_positive_count(row_count=1000, flagged_count=200, fpr=0.05, recall=0.8), 1)
    40.0
    """
    negative_count = (row_count - flagged_count) / (1 - fpr)
    if recall is not None and recall > fpr:
        negative_count = min(negative_count, max(0.0, (recall * row_count - flagged_count) / (recall - fpr)))
    return fpr * min(negative_count, row_count)


def _route_row(
    decision: PruneDecision, consistent_count: int | None, settings: PruneSettings
) -> tuple[Destination, dict[str, Any]]:
    """Return the destination of a row, and the row as it is written there."""
    record = decision.record
    reason = decision.reason
    should_remove = decision.is_flagged
    note = None
    if not decision.is_scored:
        if settings.unscored == "separate":
            return "unscored", record.append_columns({"risk": None, "prune_note": reason}, settings.prefix)
        should_remove = settings.unscored == "remove"
        note = reason
    elif consistent_count is not None:
        should_remove = 2 * consistent_count <= settings.verify
        note = f"{consistent_count} of {settings.verify} new samples agree with it"
    if not should_remove:
        if settings.format != "sft":
            return "kept", record.append_columns({"risk": decision.risk, "prune_note": note}, settings.prefix)
        try:
            return "kept", _format_sft_row(record)
        except RowError as error:
            reason = error.reason
    added_columns = {"risk": decision.risk, "reason": reason, "risk_spans": decision.spans, "prune_note": note}
    return "removed", record.append_columns(added_columns, settings.prefix)


def _format_sft_row(record: Record) -> dict[str, Any]:
    """Convert `record` to TRL's conversational prompt-completion format, whose loss is on the completion only."""
    response = record.get_response()
    if not response:
        raise RowError(record.location, "the response is empty")
    return {
        "prompt": convert_to_messages(get_response_prompt(record)),
        "completion": [{"role": "assistant", "content": response}],
    }
