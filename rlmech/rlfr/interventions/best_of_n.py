"""Best-of-N selection among the interventions that the policy sampled for a flagged claim."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rlmech.rlfr.claims import Intervention
from rlmech.rlfr.interventions.formatting import FlaggedClaim, parse_intervention
from rlmech.rlfr.interventions.gates import PASSING_RESULTS, GatedRollout
from rlmech.rlfr.policy import InferencePolicy
from rlmech.rlfr.probes import ProbeSet


class Candidate(NamedTuple):
    intervention: Intervention
    score: float


def select_best_of_n(candidates: Sequence[Candidate | None]) -> Intervention | None:
    """Return the highest-scoring intervention of the most frequent action. A None candidate failed a gate."""
    passing = [candidate for candidate in candidates if candidate]
    if not passing:
        return None
    action_counts = Counter(candidate.intervention.action for candidate in passing)
    best = max(passing, key=lambda candidate: (action_counts[candidate.intervention.action], candidate.score))
    return best.intervention


def score_candidates(
    policy: InferencePolicy,
    probes: ProbeSet | None,
    flagged_claims: Sequence[FlaggedClaim],
    groups: Sequence[Sequence[GatedRollout]],
) -> list[list[Candidate | None]]:
    """Score each claim's group of rollouts with `probes`. A rollout that failed a gate gives None.

    Without `probes`, or if a group's passing rollouts are identical, every score is 0 and no signals are computed.
    """
    distinct_groups = [
        {rollout.text: rollout for rollout, result in group if result in PASSING_RESULTS} for group in groups
    ]
    rollouts_to_score = [rollout for distinct in distinct_groups if len(distinct) > 1 for rollout in distinct.values()]
    signal_values = policy.iterate_signals(rollouts_to_score, probes.get_signals() if probes else [])
    results = []
    for flagged, group, distinct in zip(flagged_claims, groups, distinct_groups, strict=True):
        candidates = {}
        for text, rollout in distinct.items():
            intervention = parse_intervention(text)
            assert intervention is not None
            score = 0.0
            if probes and len(distinct) > 1:
                score = probes.score_intervention(intervention.action, flagged, rollout, next(signal_values))
            candidates[text] = Candidate(intervention, score)
        results.append([candidates[rollout.text] if result in PASSING_RESULTS else None for rollout, result in group])
    return results
