"""A detector's predictions for the rows of a file: each row's risk, and the spans of the response that cause it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TypedDict

import numpy as np
from scipy.special import expit

from rlmech.config.fields import BackendName
from rlmech.data.columns import Record
from rlmech.detection.cache import ChunkCache
from rlmech.detection.detector import Detector
from rlmech.detection.features.extractor import FeatureExtractor
from rlmech.detection.features.families import add_rhd_features
from rlmech.detection.features.halluprune import PATTERN_NAMES, find_pattern_spans
from rlmech.detection.results import Arrays, UnscoredRow, round_to_float32_precision
from rlmech.detection.source import ResponseSource
from rlmech.distributed.context import DistributedContext
from rlmech.errors import UserError
from rlmech.rollout import Rollout
from rlmech.signals import SignalValues, validate_signals
from rlmech.signals.entropy_spikes import compute_entropy_statistics
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

RISK_SPAN_LABELS = [*PATTERN_NAMES, "step", "response"]  # the cache stores indices into this list


class RiskSpan(TypedDict):
    """An element of the `risk_spans` column. The offsets count characters."""

    start: int
    end: int
    label: str


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A detector's output for one response, before any threshold is applied."""

    log_odds: float
    token_count: int
    reason: str
    spans: list[RiskSpan]

    @property
    def risk(self) -> float:
        """The probability of the positive class."""
        return round_to_float32_precision(expit(self.log_odds))


@dataclass(frozen=True)
class CachedPredictions:
    """The result of `compute_predictions`. Each iteration streams the source and the cache again."""

    detector: Detector
    source: ResponseSource
    cache: ChunkCache

    def __iter__(self) -> Iterator[tuple[Record, Prediction | UnscoredRow]]:
        for record, result in self.cache.read_results(self.source):
            yield record, result if isinstance(result, UnscoredRow) else self._decode_prediction(result)

    def _decode_prediction(self, arrays: Arrays) -> Prediction:
        metadata = self.detector.metadata
        log_odds = arrays["log_odds"].item()
        top_family = metadata.features.families[arrays["top_family_index"].item()]
        return Prediction(
            log_odds=log_odds,
            token_count=arrays["token_count"].item(),
            reason=f"{metadata.concept} with risk {expit(log_odds):.2f}, mainly from {top_family}",
            spans=[
                RiskSpan(start=start, end=end, label=RISK_SPAN_LABELS[label_index])
                for start, end, label_index in arrays["spans"].tolist()
            ],
        )


def compute_predictions(
    detector: Detector,
    source: ResponseSource,
    context: DistributedContext,
    *,
    row_count: int,
    cache_directory: Path,
    model: str | None,
    dtype: str,
    backend: BackendName,
) -> CachedPredictions:
    """Score this rank's shard of the rows of `source` that are not cached.

    Args:
        detector: The detector to apply.
        source: The rows.
        context: Selects the shard.
        row_count: The number of rows, for the progress bar.
        cache_directory: Where the predictions are stored. They depend on no false-positive rate.
        model: Overrides the detector's model.
        dtype: The model's dtype. "auto" is the one that the detector was fitted with.
        backend: The requested backend.
    """
    extractor = _load_extractor(detector, model, dtype, backend, context)
    cache = ChunkCache(cache_directory, {"model": extractor.identity, "detector": detector.compute_hash()})
    feature_config = detector.metadata.features
    compute_results = partial(
        extractor.extract_features,
        signals=feature_config.get_signals(),
        step_rule=feature_config.step_rule,
        reduce_signals=partial(_predict_rollout, detector),
    )
    cache.compute_missing_chunks(source, compute_results, context, "Scoring", row_count)
    return CachedPredictions(detector, source, cache)


def _load_extractor(
    detector: Detector, model: str | None, dtype: str, backend: BackendName, context: DistributedContext
) -> FeatureExtractor:
    metadata = detector.metadata
    model_dtype = metadata.dtype if dtype == "auto" else dtype
    extractor = FeatureExtractor.load(
        model or detector.model_path, model_dtype, metadata.chat_template_kwargs, backend=backend, context=context
    )
    detector.validate_model(extractor.model)
    validate_signals(extractor.model, metadata.features.get_signals())
    if extractor.identity != metadata.identity:
        if model is None and model_dtype == metadata.dtype:
            raise UserError(
                f"{detector.model_path} has changed since the detector was fitted on it. Fit the detector again, "
                "or select the scoring model with --model."
            )
        logger.warning(
            "The detector was calibrated on %s in %s, but scores with %s in %s. Its false-positive rate is not "
            "guaranteed.",
            detector.model_path,
            metadata.dtype,
            model or detector.model_path,
            model_dtype,
        )
    return extractor


def _predict_rollout(detector: Detector, rollout: Rollout, signal_values: SignalValues) -> Arrays:
    """Compute the cached form of a `Prediction`."""
    metadata = detector.metadata
    features = metadata.features.compute_values(rollout, signal_values)
    if "rhd" in metadata.features.families:
        features = add_rhd_features(features, metadata.divergence, metadata.overthinking)
    log_odds = detector.classifier.predict_log_odds(features)
    contributions = detector.classifier.compute_contributions(features).values()
    spans = _find_risk_spans(detector, rollout, signal_values)
    return {
        "log_odds": np.array(log_odds.max(), dtype=float),
        "token_count": np.array(len(rollout.ids)),
        "top_family_index": np.array(np.argmax([contribution[log_odds.argmax()] for contribution in contributions])),
        "spans": np.array([(span["start"], span["end"], RISK_SPAN_LABELS.index(span["label"])) for span in spans]),
    }


def _find_risk_spans(detector: Detector, rollout: Rollout, signal_values: SignalValues) -> list[RiskSpan]:
    """Return the tokens with a pattern for HalluPrune, the response for RHD, and otherwise the highest-scoring step.

    A detector that was fitted on span labels also returns every step above its threshold.
    """
    feature_config = detector.metadata.features
    offsets = rollout.offsets
    if feature_config.families == ["halluprune"]:
        pattern_spans = find_pattern_spans(compute_entropy_statistics(signal_values, len(rollout.ids)))
        return [RiskSpan(start=offsets[span.start], end=offsets[span.end], label=name) for span, name in pattern_spans]
    if feature_config.families == ["rhd"]:
        return [RiskSpan(start=0, end=offsets[-1], label="response")]
    step_features = feature_config.compute_values(rollout, signal_values, "step")
    log_odds = detector.classifier.predict_log_odds(step_features)
    selected_mask = log_odds == log_odds.max()
    if feature_config.unit == "step":
        selected_mask |= log_odds > detector.metadata.threshold
    step_bounds = pairwise([0, *step_features["ends"].tolist()])
    return [
        RiskSpan(start=start, end=end, label="step")
        for (start, end), is_selected in zip(step_bounds, selected_mask, strict=True)
        if is_selected
    ]
