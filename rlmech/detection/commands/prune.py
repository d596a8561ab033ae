"""`rlmech prune`: split a file into kept and removed rows, at a given false-positive rate."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlmech.config.detection import PruneSettings
from rlmech.data.columns import Record
from rlmech.detection.calibration import ConformalEnsemble
from rlmech.detection.consistency import count_consistent_samples
from rlmech.detection.detector import Detector
from rlmech.detection.features.extractor import FeatureExtractor
from rlmech.detection.predictions import compute_predictions
from rlmech.detection.pruning import OUTPUT_FILES, PRUNE_COLUMNS, iter_prune_decisions, write_pruned_rows
from rlmech.detection.source import SUMMARY_FILE, ResponseSource, validate_summary_owner
from rlmech.distributed.context import DistributedContext
from rlmech.errors import UserError
from rlmech.storage.atomic import replace_entries, write_json
from rlmech.storage.locks import lock_directory
from rlmech.storage.manifest import PRUNING
from rlmech.storage.paths import validate_input_not_overwritten, validate_output_directory
from rlmech.utils.process_settings import configure_process


def prune_file(
    path: str | Path,
    folders: Sequence[Path],
    out: Path,
    settings: PruneSettings | None = None,
    *,
    context: DistributedContext | None = None,
) -> dict[str, Any]:
    """Split the rows of a file into `kept.jsonl`, `removed.jsonl` and `unscored.jsonl`.

    Args:
        path: The file of responses.
        folders: The directories of the detectors that vote.
        out: The output directory.
        settings: The options of `rlmech prune`.
        context: The ranks across which the rows are sharded. By default, those of the launcher.

    Returns:
        The contents of `summary.json`.
    """
    configure_process()
    settings = settings or PruneSettings()
    context = context or DistributedContext.from_launcher()
    output_directory = Path(out)
    cache_directory = settings.cache or output_directory / "cache"
    detectors = [Detector.load(Path(directory)) for directory in folders]
    detector_names = [str(directory) for directory in folders]
    ensemble = ConformalEnsemble([detector.calibration for detector in detectors], settings.fpr, settings.votes)
    if not ensemble.has_enough_negatives:
        raise UserError(f"{ensemble.describe_sample_size_requirement()} Increase --fpr, or fit on more negative rows.")
    _validate_output(output_directory, Path(path))
    source = ResponseSource(path, settings.columns, [detector.metadata.kind_column for detector in detectors])
    row_count = source.validate_and_count_rows(PRUNE_COLUMNS, settings.prefix)
    with context.enter_on_main_rank(lock_directory(output_directory)):
        predictions = [
            compute_predictions(
                detector,
                source,
                context,
                row_count=row_count,
                cache_directory=cache_directory,
                model=settings.model,
                dtype=settings.dtype,
                backend=settings.backend,
            )
            for detector in detectors
        ]

        def iter_flagged_records() -> Iterator[Record]:
            decisions = iter_prune_decisions(detector_names, predictions, ensemble)
            return (decision.record for decision in decisions if decision.is_flagged)

        consistent_counts = None
        if settings.verify:
            context.wait_for_all_ranks()  # each rank needs all predictions to determine the flagged rows
            model = settings.verify_model or settings.model or detectors[0].model_path
            extractor = FeatureExtractor.load(model, settings.dtype, backend=settings.backend, context=context)
            consistent_counts = count_consistent_samples(
                iter_flagged_records, extractor, settings.verify, cache_directory, context
            )

        def write_results() -> dict[str, Any]:
            summary = PRUNING.header | {"fpr": ensemble.fpr, "detectors": detector_names, "votes": ensemble.min_votes}
            decisions = iter_prune_decisions(detector_names, predictions, ensemble)
            with replace_entries(output_directory) as staging_directory:
                counts = write_pruned_rows(decisions, consistent_counts, staging_directory, settings)
                summary |= counts.to_summary(ensemble)
                write_json(staging_directory / SUMMARY_FILE, summary)
            return summary

        return context.run_on_main_rank(write_results)


def _validate_output(output_directory: Path, input_path: Path) -> None:
    validate_output_directory(output_directory, PRUNING)
    validate_summary_owner(output_directory, "removed")
    is_earlier_output = (output_directory / SUMMARY_FILE).exists() or (output_directory / "cache").exists()
    for name in OUTPUT_FILES.values():
        path = output_directory / name
        validate_input_not_overwritten(path, input_path)
        if path.exists() and not is_earlier_output:
            raise UserError(f"{path} was not written by `prune`. Move it, or choose another directory.")
