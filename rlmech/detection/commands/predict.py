"""`rlmech detect run`: add a detector's risk, flag and rank to each row of a file."""

from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlmech.config.fields import BackendName
from rlmech.data.writers import write_rows
from rlmech.detection.calibration import ConformalEnsemble
from rlmech.detection.detector import Detector
from rlmech.detection.predictions import CachedPredictions, Prediction, compute_predictions
from rlmech.detection.ranking import rank_within_groups
from rlmech.detection.results import UnscoredRow
from rlmech.detection.source import ResponseSource, get_cache_directory, get_column_text, hash_prompt
from rlmech.distributed.context import DistributedContext
from rlmech.errors import UserError
from rlmech.utils.logging import get_logger
from rlmech.utils.process_settings import configure_process

logger = get_logger(__name__)

NULL_COLUMNS = dict.fromkeys(["risk", "flagged", "risk_rank", "reason", "risk_spans", "detect_note"])


def run_detector(
    path: str | Path,
    folder: Path,
    out: Path,
    *,
    fpr: float | None = None,
    model: str | None = None,
    dtype: str = "auto",
    backend: BackendName = "auto",
    columns: Mapping[str, str] | None = None,
    prefix: str = "",
    cache: Path | None = None,
    context: DistributedContext | None = None,
) -> dict[str, int]:
    """Copy the rows of a file, adding a detector's predictions.

    Args:
        path: The file of responses.
        folder: The detector's directory.
        out: The output file.
        fpr: The false-positive rate. By default, that of the fit.
        model: Overrides the detector's scoring model.
        dtype: The model's dtype. "auto" is that of the fit.
        backend: How the model runs. "auto" is `packed` if that passes the parity check.
        columns: Maps standard column names to those of the file.
        prefix: Prepended to the names of the added columns.
        cache: The cache directory. By default it is next to `out`.
        context: The ranks across which the rows are sharded. By default, those of the launcher.

    Returns:
        The numbers of `flagged`, `passed` and `unscored` rows.
    """
    configure_process()
    detector = Detector.load(Path(folder))
    context = context or DistributedContext.from_launcher()
    output_path = Path(out)
    source = ResponseSource(path, columns, [detector.metadata.kind_column])
    ensemble = ConformalEnsemble([detector.calibration], detector.metadata.rate if fpr is None else fpr)
    if not ensemble.has_enough_negatives:
        requirement = ensemble.describe_sample_size_requirement()
        if fpr is not None:
            raise UserError(f"{requirement} Increase --fpr, or fit the detector on more negative rows.")
        logger.warning("%s Rows are flagged by the threshold of the fit, with no guaranteed rate.", requirement)
    with context.enter_on_main_rank(source.reserve_output(output_path)):
        predictions = compute_predictions(
            detector,
            source,
            context,
            row_count=source.validate_and_count_rows(NULL_COLUMNS, prefix),
            cache_directory=cache or get_cache_directory(output_path),
            model=model,
            dtype=dtype,
            backend=backend,
        )
        return context.run_on_main_rank(lambda: _write_predictions(predictions, ensemble, output_path, prefix))


def _write_predictions(
    predictions: CachedPredictions, ensemble: ConformalEnsemble, output_path: Path, prefix: str
) -> dict[str, int]:
    metadata = predictions.detector.metadata
    counts = {"flagged": 0, "passed": 0, "unscored": 0}

    def iter_output_rows() -> Iterator[dict[str, Any]]:
        ranks = _compute_risk_ranks(predictions)
        for record, prediction in predictions:
            if isinstance(prediction, UnscoredRow):
                counts["unscored"] += 1
                yield record.append_columns(NULL_COLUMNS | {"detect_note": prediction.reason}, prefix)
                continue
            if ensemble.has_enough_negatives:
                kind = get_column_text(record, metadata.kind_column)
                (is_flagged,) = ensemble.compute_votes([prediction.log_odds], [kind])
            else:
                is_flagged = prediction.log_odds > metadata.threshold
            counts["flagged" if is_flagged else "passed"] += 1
            added_columns = {
                "risk": prediction.risk,
                "flagged": is_flagged,
                "risk_rank": next(ranks),
                "reason": prediction.reason if is_flagged else None,
                "risk_spans": prediction.spans if is_flagged else [],
            }
            yield record.append_columns(NULL_COLUMNS | added_columns, prefix)

    write_rows(output_path, iter_output_rows())
    return counts


def _compute_risk_ranks(predictions: CachedPredictions) -> Iterator[int]:
    """Rank each scored row among those with its prompt. They need not be adjacent, so this stores 16 bytes per row."""
    prompt_hashes = array("q")
    log_odds = array("d")
    for record, prediction in predictions:
        if isinstance(prediction, Prediction):
            prompt_hashes.append(hash_prompt(record))
            log_odds.append(prediction.log_odds)
    return map(int, rank_within_groups(np.asarray(prompt_hashes), np.asarray(log_odds)))
