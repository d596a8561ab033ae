"""Compares policies on a fixed set of claims: the base model's false claims that the probes flag."""

from collections.abc import Sequence
from itertools import batched
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from rlmech.rlfr.claims import WRONG_CORRECTIONS, Intervention
from rlmech.rlfr.context import RlfrContext, build_intervention_example
from rlmech.rlfr.interventions.best_of_n import Candidate, score_candidates, select_best_of_n
from rlmech.rlfr.metrics.reduction import export_estimates, match_flags, retract_above_threshold
from rlmech.rlfr.policy import InferencePolicy
from rlmech.rlfr.probes import ProbeSet
from rlmech.rlfr.records import ClaimRecord, IndexedClaim, Metrics, ResponseRecord, build_flagged_claim
from rlmech.rlfr.splits import get_bootstrap_group
from rlmech.statistics.bootstrap import generate_bootstrap_weights

OUTCOMES_BY_METRIC = {"fixed": ("Fixed",), "wrong_corrections": WRONG_CORRECTIONS, "retracted": ("Correct Retract",)}


class CandidateRecord(TypedDict):
    """The interventions that a policy sampled for one claim."""

    record: int  # the row index of the base model's response
    claim: ClaimRecord
    candidates: list[Candidate | None]  # nested lists when read from disk


def sample_flagged_set(
    run: RlfrContext,
    policy: InferencePolicy,
    probes: ProbeSet,
    base_records: Sequence[ResponseRecord],
    sample_count: int,
    compute_scores: bool,
) -> list[CandidateRecord]:
    """Sample `sample_count` interventions on each flagged false claim. Without `compute_scores`, every score is 0."""
    selected = [
        IndexedClaim(index, claim)
        for index, record in enumerate(retract_above_threshold(base_records, probes.classifier.metadata.threshold))
        for claim, _ in match_flags(record)
        if claim["label"] == "Not Supported"
    ][: run.settings.test.flagged_claims]
    flagged_claims = [build_flagged_claim(base_records[index], claim) for index, claim in selected]
    groups = policy.generate_interventions(flagged_claims, run.derive_seeds("flagged"), [None] * sample_count)
    candidate_groups = score_candidates(policy, probes if compute_scores else None, flagged_claims, groups)
    return [
        CandidateRecord(record=index, claim=claim, candidates=candidates)
        for (index, claim), candidates in zip(selected, candidate_groups, strict=True)
    ]


def compute_flagged_set_metrics(
    run: RlfrContext,
    base_records: Sequence[ResponseRecord],
    trained_rows: Sequence[CandidateRecord],
    initial_rows: Sequence[CandidateRecord] | None,
) -> Metrics:
    """Return the outcome rates of the trained policy for each N of best-of-N, and of the initial policy if given."""
    if not trained_rows:
        return {}
    groups = [get_bootstrap_group(base_records[row["record"]]) for row in trained_rows]
    weights = np.array(list(generate_bootstrap_weights(groups)))
    weights /= weights.sum(1, keepdims=True)
    rates = {}
    if initial_rows is not None:
        rates["Without RL"] = weights @ _compute_outcome_rates(run, base_records, initial_rows, 1)
    for best_of in sorted({1, *run.settings.test.best_of}):
        rates[f"RLFR, best of {best_of}"] = weights @ _compute_outcome_rates(run, base_records, trained_rows, best_of)
    if initial_rows is not None:
        rates["RL's gain"] = rates["RLFR, best of 1"] - rates["Without RL"]
    return {
        name: export_estimates(dict(zip(OUTCOMES_BY_METRIC, values.T, strict=True))) for name, values in rates.items()
    }


def _compute_outcome_rates(
    run: RlfrContext, base_records: Sequence[ResponseRecord], rows: Sequence[CandidateRecord], best_of: int
) -> NDArray[Any]:
    """Return each claim's mean outcomes over disjoint sets of `best_of` samples, shape (claim_count, metric_count)."""
    selections = []
    for row in rows:
        candidates = [_restore_candidate(*stored) if stored else None for stored in row["candidates"]]
        batches = [batch for batch in batched(candidates, best_of, strict=False) if len(batch) == best_of]
        selections.append([select_best_of_n(batch) for batch in batches] or [None])
    examples = [
        build_intervention_example(base_records[row["record"]], row["claim"], intervention)
        for row, interventions in zip(rows, selections, strict=True)
        for intervention in interventions
        if intervention
    ]
    labeled_outcomes = iter(run.labeler.label_outcomes(examples))
    rates = []
    for interventions in selections:
        outcomes = [next(labeled_outcomes) if intervention else None for intervention in interventions]
        rates.append([np.mean([outcome in counted for outcome in outcomes]) for counted in OUTCOMES_BY_METRIC.values()])
    return np.array(rates)


def _restore_candidate(intervention: Sequence[Any], score: float) -> Candidate:
    return Candidate(Intervention(*intervention), score)
