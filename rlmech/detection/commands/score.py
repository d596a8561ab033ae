"""`rlmech score`: add the per-step signals of each response to the rows of a file."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rlmech.config.detection import Divergence, ScoreSettings
from rlmech.data.columns import Record
from rlmech.data.writers import write_rows
from rlmech.detection.cache import ChunkCache
from rlmech.detection.features.extractor import FeatureExtractor, describe_unsupported_signals
from rlmech.detection.features.rhd import compute_rhd_features, compute_step_series, get_rhd_signals
from rlmech.detection.results import Arrays, UnscoredRow, round_to_float32_precision
from rlmech.detection.source import ResponseSource, get_cache_directory
from rlmech.distributed.context import DistributedContext
from rlmech.probes import Probe
from rlmech.rewards import step_means
from rlmech.rollout import Rollout
from rlmech.signals import Entropy, HeadEntropy, LogProb, Signal, SignalValues, validate_signals
from rlmech.statistics.step_scores import classify_steps, compute_overthinking_threshold
from rlmech.utils.logging import get_logger
from rlmech.utils.process_settings import configure_process

logger = get_logger(__name__)

SCORE_COLUMNS = [
    "tokens", "reasoning_score", "cv_score", "attention_score", "pcc", "perplexity", "entropy",
    "overthinking_threshold", "step_texts", "step_scores", "step_perplexity", "step_entropy", "step_marks",
    "attended_steps", "attended_weights", "attention_entropy",
]  # fmt: skip
PROBE_COLUMNS = ["token_texts", "token_scores"]
NOTE_COLUMN = "score_note"


def score_file(
    path: str | Path,
    model: str,
    out: Path,
    settings: ScoreSettings | None = None,
    *,
    context: DistributedContext | None = None,
) -> dict[str, Any]:
    """Copy the rows of a file, adding the signals of each response.

    Args:
        path: The file of responses.
        model: The scoring model: a Hub id, or a model, adapter or run directory.
        out: The output file.
        settings: The options of `rlmech score`.
        context: The ranks across which the rows are sharded. By default, those of the launcher.

    Returns:
        The numbers of `scored` and `unscored` rows, the `first_note` (the location and reason of the first unscored
        row, or None) and the `overthinking_threshold`.
    """
    configure_process()
    settings = settings or ScoreSettings()
    context = context or DistributedContext.from_launcher()
    output_path = Path(out)
    source = ResponseSource(path, settings.columns)
    with context.enter_on_main_rank(source.reserve_output(output_path)):
        probe = Probe.load(settings.probe) if settings.probe else None
        null_columns = dict.fromkeys([*SCORE_COLUMNS, *(PROBE_COLUMNS if probe else []), NOTE_COLUMN])
        row_count = source.validate_and_count_rows(null_columns, settings.prefix)
        extractor = FeatureExtractor.load(
            model, settings.dtype, settings.chat_template_kwargs, backend=settings.backend, context=context
        )
        if probe:
            probe.validate_model(extractor.model)
        layers = extractor.resolve_lens_layers(settings.layers)
        validate_signals(extractor.model, [LogProb(), Entropy(), *(probe.get_signals() if probe else [])])
        signals = get_score_signals(layers, probe)
        cache_key = {"model": extractor.identity, "score": [layers, settings.steps, probe and probe.compute_hash()]}
        if unsupported_signals := extractor.find_unsupported_signals(signals):
            logger.warning("Some columns are null on this model. %s", describe_unsupported_signals(unsupported_signals))
            cache_key["omitted"] = list(map(repr, unsupported_signals))
        cache = ChunkCache(settings.cache or get_cache_directory(output_path), cache_key)
        compute_results = partial(
            extractor.extract_features,
            signals=[signal for signal in signals if signal not in unsupported_signals],
            step_rule=settings.steps,
            reduce_signals=partial(reduce_score_signals, layers=layers, probe=probe),
        )
        cache.compute_missing_chunks(source, compute_results, context, "Scoring", row_count)
        return context.run_on_main_rank(lambda: _write_scores(source, cache, null_columns, output_path, settings))


def get_score_signals(layers: list[int], probe: Probe | None = None) -> list[Signal]:
    """Return the signals that `reduce_score_signals` needs, with the logit lens at `layers`."""
    return [*get_rhd_signals(layers), Entropy(), HeadEntropy(), *(probe.get_signals() if probe else [])]


def reduce_score_signals(
    rollout: Rollout, signal_values: SignalValues, layers: list[int], probe: Probe | None = None
) -> Arrays:
    """Reduce the values of `get_score_signals(layers, probe)` to the arrays that are cached for `rollout`."""
    arrays = compute_step_series(rollout, signal_values, layers) | {
        "token_count": np.array(len(rollout.ids)),
        "mean_nll": np.array(-signal_values[LogProb()].mean().item()),
        "mean_entropy": np.array(signal_values[Entropy()].mean().item()),
        "step_ends": np.array([rollout.offsets[step.end] for step in rollout.steps]),
        "entropy": step_means(rollout, signal_values[Entropy()]).numpy(),
    }
    if HeadEntropy() in signal_values:
        layer_entropy = signal_values[HeadEntropy()].mean(-1).numpy()  # (num_tokens, num_layers)
        step_layer_entropy = [layer_entropy[step.start : step.end].mean(0) for step in rollout.steps]
        arrays["attention_entropy"] = np.stack(step_layer_entropy, axis=1)
    if probe:
        hidden_states = probe.stack_hidden_states(signal_values)
        if probe.metadata.network == "tagger":
            probabilities = probe.tag_tokens(hidden_states)
        else:
            probabilities = probe.classify_spans(hidden_states, list(pairwise(range(len(rollout.ids) + 1))))
        arrays["token_ends"] = np.array(rollout.offsets[1:])
        arrays["token_scores"] = probabilities[:, 0].numpy()
    return arrays


def _write_scores(
    source: ResponseSource, cache: ChunkCache, null_columns: dict[str, Any], output_path: Path, settings: ScoreSettings
) -> dict[str, Any]:
    step_scores = (
        result[settings.divergence]
        for _, result in cache.read_results(source)
        if not isinstance(result, UnscoredRow) and settings.divergence in result
    )
    threshold = settings.overthinking or compute_overthinking_threshold(step_scores)
    summary: dict[str, Any] = {"scored": 0, "unscored": 0, "first_note": None, "overthinking_threshold": threshold}

    def iter_output_rows() -> Iterator[dict[str, Any]]:
        for record, result in cache.read_results(source):
            if isinstance(result, UnscoredRow):
                summary["unscored"] += 1
                summary["first_note"] = summary["first_note"] or f"{record.location}: {result.reason}"
                added_columns = {NOTE_COLUMN: result.reason}
            else:
                summary["scored"] += 1
                added_columns = _build_score_columns(record, result, settings.divergence, threshold or 0)
            yield record.append_columns(null_columns | added_columns, settings.prefix)

    write_rows(output_path, iter_output_rows())
    return summary


def _build_score_columns(
    record: Record, arrays: Arrays, divergence: Divergence, overthinking_threshold: float
) -> dict[str, Any]:
    response = record.get_response()
    columns = {
        "tokens": arrays["token_count"].item(),
        "step_texts": _split_text(response, arrays["step_ends"].tolist()),
    }
    float_columns = {
        "perplexity": float(np.exp(arrays["mean_nll"].item())),
        "entropy": arrays["mean_entropy"].item(),
        "step_perplexity": arrays["perplexity"].tolist(),
        "step_entropy": arrays["entropy"].tolist(),
    }
    if divergence in arrays:
        columns["step_marks"] = classify_steps(arrays[divergence].astype(float), overthinking_threshold)
        float_columns |= compute_rhd_features(arrays, divergence, overthinking_threshold)
        float_columns |= {"overthinking_threshold": overthinking_threshold, "step_scores": arrays[divergence].tolist()}
    if "attended" in arrays:
        steps = list(zip(arrays["attended"], arrays["attended_weights"], strict=True))
        columns["attended_steps"] = [indices[indices >= 0].tolist() for indices, _ in steps]
        float_columns["attended_weights"] = [weights[indices >= 0].tolist() for indices, weights in steps]
    if "attention_entropy" in arrays:
        float_columns["attention_entropy"] = arrays["attention_entropy"].tolist()
    columns |= {name: round_to_float32_precision(value) for name, value in float_columns.items()}
    if "token_scores" in arrays:
        columns["token_texts"] = _split_text(response, arrays["token_ends"].tolist())
        columns["token_scores"] = round_to_float32_precision(arrays["token_scores"].tolist())
    return columns


def _split_text(text: str, end_offsets: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *end_offsets])]
