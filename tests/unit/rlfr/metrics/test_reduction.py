from rlmech.rlfr.metrics.reduction import (
    ClaimCounts,
    bootstrap_reduction,
    compute_reduction,
    find_matching_threshold,
    retract_above_threshold,
)


def test_reduction_matches_published_values():
    monitored = ClaimCounts(9.570, 1, fixed=5.363 * 0.2189, retracted=5.363 * 0.36, unstable=0.903)
    metrics = compute_reduction(ClaimCounts(17.533, 1), ClaimCounts(15.777, 1), monitored)
    percentages = [round(100 * metrics[name], 1) for name in ("policy", "in_context", "direct", "overall")]
    assert percentages == [10, 35.4, 12.6, 58]


def build_record(*claims):
    """Each claim is a tuple of whether it is true and its risk."""
    spans = [{"start": 2 * i, "end": 2 * i + 1} for i in range(len(claims))]
    labels = ["Supported" if true else "Not Supported" for true, _ in claims]
    return {
        "prompt": repr(claims),
        "claims": [span | {"label": label, "domain": ""} for span, label in zip(spans, labels, strict=True)],
        "found": [span | {"risk": risk} for span, (_, risk) in zip(spans, claims, strict=True)],
    }


def test_matching_threshold_reaches_requested_net_reduction():
    base = [
        build_record((False, 0.9), (True, 0.8), (False, 0.3)),
        build_record((False, 0.7), (False, 0.6), (True, 0.1)),
    ]

    def compute_net_and_kept(threshold):
        metrics = bootstrap_reduction(base, base, retract_above_threshold(base, threshold))
        return metrics["net"][0], metrics["true_claims_kept"][0]

    assert compute_net_and_kept(0.5) == (0.5, 0.5)
    reached = [compute_net_and_kept(find_matching_threshold(base, net)) for net in (-0.1, 0.25, 0.4, 0.99)]
    assert reached == [(0, 1), (0.25, 1), (0.5, 0.5), (0.75, 0.5)]


def test_reduction_excludes_unlabeled_responses():
    base = [build_record((False, 0)), build_record((False, 0.1), (True, 0))]
    other = [build_record() | {"unlabelled": True}, base[1]]
    assert bootstrap_reduction(base, other, other)["overall"][0] == 0


def test_reduction_of_empty_responses_removes_all_claims():
    base = [build_record((False, 0), (True, 0))]
    empty_responses = [build_record()]
    metrics = bootstrap_reduction(base, empty_responses, empty_responses)
    assert (metrics["overall"][0], metrics["true_claims_kept"][0]) == (1, 0)
