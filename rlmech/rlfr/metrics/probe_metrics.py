"""Computes the test metrics of the probes, and of the log-probability and entropy baselines."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlmech.probes import ActivationStore, Probe, ProbeExample, predict_log_probs
from rlmech.rlfr.records import ActivationRecord, Metrics, TokenClaim
from rlmech.statistics.bootstrap import compute_bootstrap_auc, compute_conformal_threshold, estimate_from_bootstrap

CALIBRATION_BIN_COUNT = 10
BASELINE_RISKS: dict[str, Callable[[TokenClaim], float]] = {
    "log_probability": lambda claim: -claim.log_probability,
    "entropy": lambda claim: claim.entropy,
}


def compute_score_metrics(labels: ArrayLike, scores: ArrayLike, groups: Sequence[str], threshold: float) -> Metrics:
    """Return the AUC of `scores`, bootstrapped over `groups`, and the classification metrics at `threshold`."""
    is_positive = np.asarray(labels, dtype=bool)
    is_flagged = np.asarray(scores) > threshold
    return estimate_from_bootstrap(compute_bootstrap_auc(labels, scores, groups)).to_dict("auc") | {
        "examples": len(is_positive),
        "threshold": threshold,
        "precision": _compute_rate(is_positive[is_flagged]),
        "recall": _compute_rate(is_flagged[is_positive]),
        "false_flag_rate": _compute_rate(is_flagged[~is_positive]),
    }


def compute_probe_metrics(labels: ArrayLike, scores: ArrayLike, groups: Sequence[str], threshold: float) -> Metrics:
    """Return `compute_score_metrics` and a calibration curve. The `scores` must be probabilities."""
    is_positive = np.asarray(labels, dtype=bool)
    probabilities = np.asarray(scores, dtype=float)
    bins = np.minimum(probabilities * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    calibration = [
        {
            "predicted": probabilities[bins == index].mean(),
            "observed": _compute_rate(is_positive[bins == index]),
            "count": int(count),
        }
        for index, count in zip(*np.unique(bins, return_counts=True), strict=True)
    ]
    return compute_score_metrics(labels, scores, groups, threshold) | {"calibration": calibration}


def compute_claim_metrics(
    probes: Mapping[str, Probe],
    store: ActivationStore,
    test_examples: Sequence[ProbeExample],
    records: Sequence[ActivationRecord],
    false_flag_rate: float,
) -> Metrics:
    """Return each probe's and baseline's metrics, overall and within domains.

    A probe also gets its paired gain over log-probability. The baselines' thresholds are set at `false_flag_rate`.
    """
    test_claims = [claim for record in records if record.split == "test" for claim in record.claims]
    calibration_claims = [claim for record in records if record.split == "calibration" for claim in record.claims]
    is_false = [claim.label == "Not Supported" for claim in test_claims]
    groups = [records[example.response_index].group for example in test_examples]
    scores: dict[str, ArrayLike] = {}
    metrics = {}
    for name, probe in probes.items():
        scores[name] = predict_log_probs(probe, store, test_examples)[:, 0].exp()
        metrics[name] = compute_probe_metrics(is_false, scores[name], groups, probe.metadata.threshold)
    for name, get_risk in BASELINE_RISKS.items():
        scores[name] = [get_risk(claim) for claim in test_claims]
        negative_scores = [get_risk(claim) for claim in calibration_claims if claim.label == "Supported"]
        threshold = compute_conformal_threshold(negative_scores, false_flag_rate)
        metrics[name] = compute_score_metrics(is_false, scores[name], groups, threshold)
    domains = [claim.domain for claim in test_claims]
    domain_aucs = {name: compute_bootstrap_auc(is_false, values, groups, domains) for name, values in scores.items()}
    for name, aucs in domain_aucs.items():
        metrics[name]["within_domain"] = estimate_from_bootstrap(aucs).to_dict("auc")
        if name in probes:
            gain = estimate_from_bootstrap(aucs - domain_aucs["log_probability"])
            metrics[name]["within_domain_gain"] = gain.to_dict("auc")
    return metrics


def _compute_rate(mask: NDArray[Any]) -> float | None:
    return float(mask.mean()) if len(mask) else None
