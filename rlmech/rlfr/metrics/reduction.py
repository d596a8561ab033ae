"""Measures the false claims that a system removes, and the true claims that it keeps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlmech.rlfr.claims import WRONG_CORRECTIONS
from rlmech.rlfr.records import ClaimRecord, FlagRecord, Metrics, ResponseRecord
from rlmech.rlfr.splits import get_bootstrap_group
from rlmech.statistics.bootstrap import estimate_from_bootstrap, generate_bootstrap_weights

BootstrapMetrics = dict[str, NDArray[Any]]  # each metric's value under each array of `generate_bootstrap_weights`


class ClaimCounts(NamedTuple):
    """The claim counts of one response, or arrays of their weighted sums over responses."""

    false: Any = 0
    true: Any = 0
    fixed: Any = 0  # C·F
    retracted: Any = 0  # C·CR
    unstable: Any = 0  # FP·(1 − S)
    wrong_corrections: Any = 0


def compute_reduction(base: ClaimCounts, policy: ClaimCounts, monitored: ClaimCounts) -> dict[str, Any]:
    """Compute the reduction metrics from the counts of the base model, the policy, and the policy with the monitor.

    >>> monitored = ClaimCounts(8, 5, fixed=1, retracted=4, unstable=1, wrong_corrections=2)
    >>> metrics = compute_reduction(ClaimCounts(10, 5), ClaimCounts(9, 5), monitored)
    >>> {name: round(value, 2) for name, value in metrics.items()}
    {'policy': 0.1, 'in_context': 0.1, 'direct': 0.4, 'overall': 0.6, 'net': 0.4, 'true_claims_kept': 1.0}
    """
    components = {
        "policy": 1 - policy.false / base.false,
        "in_context": (policy.false - monitored.false) / base.false,
        "direct": (monitored.fixed + monitored.retracted - monitored.unstable) / base.false,
    }
    overall = sum(components.values())
    return components | {
        "overall": overall,
        "net": overall - monitored.wrong_corrections / base.false,
        "true_claims_kept": (monitored.true - monitored.unstable + monitored.fixed) / base.true,
    }


def match_flags(record: ResponseRecord) -> Iterator[tuple[ClaimRecord, FlagRecord]]:
    """Yield each true or false claim with an overlapping flag, one to one. Flags with an intervention match first."""
    unmatched = sorted(record.get("flags", ()), key=lambda flag: flag.get("action") is None)
    for claim in record["claims"]:
        flag = next((flag for flag in unmatched if flag["start"] < claim["end"] and claim["start"] < flag["end"]), None)
        if flag and claim["label"] != "Insufficient Information":
            unmatched.remove(flag)
            yield claim, flag


def count_claims(record: ResponseRecord, domain: str | None = None) -> ClaimCounts:
    """Count the labels and outcomes of the claims in `record`, or only of those in `domain`."""
    labels = [claim["label"] for claim in record["claims"] if domain in (None, claim["domain"])]
    outcomes = [flag.get("outcome") for claim, flag in match_flags(record) if domain in (None, claim["domain"])]
    return ClaimCounts(
        false=labels.count("Not Supported"),
        true=labels.count("Supported"),
        fixed=outcomes.count("Fixed"),
        retracted=outcomes.count("Correct Retract"),
        unstable=outcomes.count("Incorrect Retract") + outcomes.count("Incorrect Correction"),
        wrong_corrections=sum(outcome in WRONG_CORRECTIONS for outcome in outcomes),
    )


def get_unlabeled_mask(*systems: Sequence[ResponseRecord]) -> list[bool]:
    """Return, for each prompt, whether labeling failed for the response of any of the `systems`."""
    return [any("unlabelled" in record for record in records) for records in zip(*systems, strict=True)]


def bootstrap_reduction(
    base: Sequence[ResponseRecord],
    policy: Sequence[ResponseRecord],
    monitored: Sequence[ResponseRecord],
    domain: str | None = None,
) -> BootstrapMetrics:
    """Apply `compute_reduction` to each bootstrap resample of the prompts. The three arguments are paired by prompt."""
    weights = np.array(list(generate_bootstrap_weights([get_bootstrap_group(record) for record in base])))
    weights *= np.logical_not(get_unlabeled_mask(base, policy, monitored))

    def sum_counts(records: Sequence[ResponseRecord]) -> ClaimCounts:
        counts = np.array([count_claims(record, domain) for record in records])
        return ClaimCounts(*(weights @ counts).T)

    with np.errstate(divide="ignore", invalid="ignore"):
        return compute_reduction(sum_counts(base), sum_counts(policy), sum_counts(monitored))


def export_estimates(metrics: Mapping[str, NDArray[Any]], value_key: str = "value") -> Metrics:
    """Return the JSON form of the `Estimate` of each bootstrapped metric."""
    return {name: estimate_from_bootstrap(values).to_dict(value_key) for name, values in metrics.items()}


def retract_above_threshold(records: Sequence[ResponseRecord], threshold: float) -> list[ResponseRecord]:
    """Simulate the control without RL, which retracts every `found` claim whose risk exceeds `threshold`."""
    results = []
    for record in records:
        result = record.copy()
        result["flags"] = [flag | {"action": "retract"} for flag in record["found"] if flag["risk"] > threshold]
        for claim, flag in match_flags(result):
            flag["outcome"] = "Correct Retract" if claim["label"] == "Not Supported" else "Incorrect Retract"
        results.append(result)
    return results


def find_matching_threshold(records: Sequence[ResponseRecord], net_reduction: float) -> float:
    """Return the highest threshold at which `retract_above_threshold` reaches `net_reduction`, or comes closest."""
    matches = [match for record in retract_above_threshold(records, -1) for match in match_flags(record)]
    negated_risks, ranks = np.unique([-flag["risk"] for _, flag in matches], return_inverse=True)
    claim_gains = [1 if claim["label"] == "Not Supported" else -1 for claim, _ in matches]
    cumulative_gains = np.r_[0, np.bincount(ranks, claim_gains).cumsum()]
    thresholds = np.r_[-negated_risks, -1]
    required_gain = net_reduction * sum(count_claims(record).false for record in records)
    return float(thresholds[np.argmax(cumulative_gains >= min(required_gain, cumulative_gains.max()))])
