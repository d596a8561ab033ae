"""`rlmech detect fit`: fit a detector on labeled responses, and report its held-out metrics."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rlmech.config.detection import FitSettings
from rlmech.detection.cache import ChunkCache
from rlmech.detection.calibration import CalibrationSet, compute_min_negative_count
from rlmech.detection.dataset import FeatureDataset, FeatureRow
from rlmech.detection.detector import Detector, DetectorMetadata
from rlmech.detection.features.extractor import FeatureExtractor, describe_unsupported_signals
from rlmech.detection.features.families import FeatureConfig, add_rhd_features, get_candidate_families
from rlmech.detection.labels import LabeledDataset, read_labels
from rlmech.detection.linear import NUM_FOLDS, fit_stacked_classifier
from rlmech.detection.report import compute_holdout_report, fit_families
from rlmech.detection.results import UnscoredRow
from rlmech.detection.source import SUMMARY_FILE, ResponseSource, validate_summary_owner
from rlmech.distributed.context import DistributedContext
from rlmech.errors import UserError
from rlmech.models.fingerprint import sample_parameters
from rlmech.models.loading import resolve_absolute_name, resolve_model
from rlmech.signals import validate_signals
from rlmech.statistics.bootstrap import compute_conformal_threshold
from rlmech.statistics.step_scores import compute_overthinking_threshold
from rlmech.storage.atomic import write_json
from rlmech.storage.locks import lock_directory
from rlmech.storage.manifest import DETECTOR
from rlmech.storage.paths import validate_output_directory
from rlmech.utils.logging import get_logger
from rlmech.utils.process_settings import configure_process

logger = get_logger(__name__)


class _TrainingData(NamedTuple):
    dataset: FeatureDataset
    overthinking_threshold: float
    unscored_count: int


def fit_detector(
    path: str | Path,
    model: str,
    out: Path,
    settings: FitSettings | None = None,
    *,
    context: DistributedContext | None = None,
) -> dict[str, Any]:
    """Fit a detector, and save it if it is better than chance or `settings.force` is set.

    Args:
        path: The labeled responses: a file, a directory or a Hub id.
        model: The scoring model: a Hub id, or a model, adapter or run directory.
        out: The output directory.
        settings: The options of `rlmech detect fit`.
        context: The ranks across which the rows are sharded. By default, those of the launcher.

    Returns:
        The contents of `summary.json`. Its `saved` says whether the detector was saved.
    """
    configure_process()
    settings = settings or FitSettings()
    context = context or DistributedContext.from_launcher()
    output_directory = Path(out)
    validate_output_directory(output_directory, DETECTOR)
    validate_summary_owner(output_directory, "baselines")
    extra_columns = [settings.label, settings.group, settings.kind]
    source = ResponseSource(path, settings.columns, extra_columns, settings.config, settings.split, settings.limit)
    labeled = context.run_on_main_rank(partial(read_labels, source, settings.label, settings.invert))
    if labeled.unit == "step" and settings.method == "rhd":
        raise UserError("RHD classifies entire responses, and these labels are spans. Use another --method or --label.")
    if labeled.unit == "response":
        positive_count = sum(row.label is True for row in labeled.rows)
        _validate_class_counts(labeled.concept, positive_count, len(labeled.rows) - positive_count)
    with context.enter_on_main_rank(lock_directory(output_directory)):
        return _extract_features_and_fit(labeled, resolve_model(model), output_directory, settings, context)


def _extract_features_and_fit(
    labeled: LabeledDataset, model: str, output_directory: Path, settings: FitSettings, context: DistributedContext
) -> dict[str, Any]:
    extractor = FeatureExtractor.load(
        model, settings.dtype, settings.chat_template_kwargs, backend=settings.backend, context=context
    )
    families = get_candidate_families(settings.method, extractor.num_layers, labeled.unit)
    feature_config = FeatureConfig(
        families=list(dict.fromkeys(["confidence", *families])),  # the baselines need `confidence`
        unit=labeled.unit,
        step_rule=settings.steps or ("sentence" if labeled.unit == "step" else "paragraph"),
        layers=extractor.resolve_lens_layers(settings.layers),
    )
    feature_config = _select_supported_families(extractor, feature_config, settings.method)
    cache_key = {"model": extractor.identity, "features": feature_config.model_dump()}
    cache = ChunkCache(settings.cache or output_directory / "cache", cache_key)
    compute_results = partial(
        extractor.extract_features,
        signals=feature_config.get_signals(),
        step_rule=feature_config.step_rule,
        reduce_signals=feature_config.compute_values,
    )
    records = [row.record for row in labeled.rows]
    cache.compute_missing_chunks(records, compute_results, context, "Extracting features", len(records))

    def fit_and_save() -> dict[str, Any]:
        data = _load_training_data(cache, labeled, feature_config, settings)
        detector, summary = _fit_and_evaluate(data, labeled, feature_config, settings, extractor, model)
        summary["saved"] = settings.force or summary["better_than_chance"]
        if summary["saved"]:
            detector.save(output_directory, summary)
        elif not DETECTOR.exists_in(output_directory):  # an earlier detector keeps its summary
            write_json(output_directory / SUMMARY_FILE, summary)
        return summary

    return context.run_on_main_rank(fit_and_save)


def _select_supported_families(extractor: FeatureExtractor, config: FeatureConfig, method: str) -> FeatureConfig:
    """Return `config` without the families whose signals the model lacks. Only the method `auto` may omit any."""
    validate_signals(extractor.model, config.get_family_signals("confidence"))
    unsupported_signals = extractor.find_unsupported_signals(config.get_signals())
    if not unsupported_signals:
        return config
    reasons = describe_unsupported_signals(unsupported_signals)
    if method != "auto":
        raise UserError(f"--method {method} is not available for this model. {reasons} Use --method auto.")
    omitted = [family for family in config.families if unsupported_signals.keys() & config.get_family_signals(family)]
    logger.warning("The feature families %s are omitted. %s", ", ".join(omitted), reasons)
    return config.model_copy(update={"families": [family for family in config.families if family not in omitted]})


def _load_training_data(
    cache: ChunkCache, labeled: LabeledDataset, feature_config: FeatureConfig, settings: FitSettings
) -> _TrainingData:
    results = cache.read_results(row.record for row in labeled.rows)
    rows = []
    errors = []
    for (record, result), labeled_row in zip(results, labeled.rows, strict=True):
        if isinstance(result, UnscoredRow):
            errors.append(f"{record.location}: {result.reason}")
        else:
            rows.append(FeatureRow(record, labeled_row.label, result))
    if not rows:
        raise UserError(f"No labeled row could be scored. The first error is at {errors[0]}.")
    if errors:
        logger.warning("Skipped %d rows that could not be scored. The first error is at %s.", len(errors), errors[0])
    threshold = 0.0
    if "rhd" in feature_config.families:
        step_scores = (row.arrays[settings.divergence] for row in rows)
        threshold = settings.overthinking or compute_overthinking_threshold(step_scores) or 0
        rows = [row._replace(arrays=add_rhd_features(row.arrays, settings.divergence, threshold)) for row in rows]
    dataset = FeatureDataset.from_rows(rows, feature_config.families, settings.group, settings.kind)
    positive_groups = set(dataset.groups[dataset.labels == 1])
    negative_groups = set(dataset.groups[dataset.labels == 0])
    _validate_class_counts(labeled.concept, len(positive_groups), len(negative_groups))
    return _TrainingData(dataset, threshold, len(errors))


def _fit_and_evaluate(
    data: _TrainingData,
    labeled: LabeledDataset,
    feature_config: FeatureConfig,
    settings: FitSettings,
    extractor: FeatureExtractor,
    model: str,
) -> tuple[Detector, dict[str, Any]]:
    """Return the detector that is fitted on all of `data`, and the summary with its cross-validated metrics."""
    dataset = data.dataset
    methods: list[str] = [settings.method]
    if settings.method == "auto":  # the other methods are its baselines
        methods += ["rhd", "halluprune", "probe"]
    families_by_method = {}
    for method in methods:
        candidates = get_candidate_families(method, extractor.num_layers, feature_config.unit)
        if computed_families := [family for family in candidates if family in feature_config.families]:
            families_by_method[method] = computed_families
    report = compute_holdout_report(dataset, families_by_method, settings.fpr, settings.seed)

    families = families_by_method[settings.method]
    stacked_fit = fit_stacked_classifier(fit_families(dataset, families, settings.seed), families, dataset.labels)
    calibration = dataset.aggregate_by_response(stacked_fit.out_of_fold_log_odds)
    metadata = DetectorMetadata(
        method=settings.method,
        concept=labeled.concept,
        features=feature_config.model_copy(update={"families": list(stacked_fit.family_weights)}),
        divergence=settings.divergence,
        overthinking=data.overthinking_threshold,
        rate=settings.fpr,
        threshold=compute_conformal_threshold(stacked_fit.out_of_fold_log_odds[dataset.labels == 0], settings.fpr),
        kind_column=settings.kind,
        kinds=sorted(set(dataset.kinds.tolist())),
        model=resolve_absolute_name(model),
        fingerprint=sample_parameters(extractor.model),
        dtype=str(extractor.model.dtype).removeprefix("torch."),
        identity=extractor.identity,
        chat_template_kwargs=extractor.chat_template_kwargs,
    )
    detector = Detector(
        metadata=metadata, classifier=stacked_fit.classifier, calibration=calibration, model_path=metadata.model
    )
    summary = {
        **metadata.model_dump(include={"format", "method", "concept", "model"}),
        "label_column": labeled.column,
        "unit": feature_config.unit,
        "rows": len(calibration.labels),
        "clean_rows": len(calibration.negative_risks),
        "groups": len(set(dataset.groups)),
        "unlabelled": labeled.unlabeled_count,
        "unscored": data.unscored_count,
        "dropped_spans": labeled.dropped_span_count,
        "chosen": stacked_fit.family_weights,
        "fpr": settings.fpr,
        "kinds_too_small": [kind for kind in metadata.kinds if _has_too_few_negatives(calibration, kind, settings.fpr)],
        "better_than_chance": report["interval"][0] > 0.5,
    }
    return detector, summary | report


def _has_too_few_negatives(calibration: CalibrationSet, kind: str, fpr: float) -> bool:
    negative_count = int((calibration.labels[calibration.kinds == kind] == 0).sum())
    return negative_count < compute_min_negative_count(fpr)


def _validate_class_counts(concept: str, positive_count: int, negative_count: int) -> None:
    if min(positive_count, negative_count) < NUM_FOLDS:
        raise UserError(
            f"A detector needs at least {NUM_FOLDS} distinct prompts with a response that is {concept!r}, and "
            f"{NUM_FOLDS} with one that is not. The input has at most {positive_count} and {negative_count}. "
            "Label more rows."
        )
