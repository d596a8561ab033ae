import numpy as np
import pytest

from rlmech.detection.ranking import compute_multiple_choice_metrics, compute_ranking_metrics


def test_ranking_metrics_match_reference_values():
    assert compute_multiple_choice_metrics([1, 1, 1, 0], np.log([4, 3, 1, 2])) == pytest.approx((1, 0.8, 2 / 3))
    assert compute_multiple_choice_metrics([1, 0], [0.0, 0.0]) == (0, 0.5, 0)
    labels = np.array([1, 0, 1, 0, 1])
    risks = np.log([3, 1, 1, 4, 9])
    metrics = compute_ranking_metrics(labels, risks, "aabbc")
    assert metrics["questions"] == 2
    assert [metrics[name]["value"] for name in ("mc1", "mc2", "mc3")] == pytest.approx([0.5, (0.75 + 0.2) / 2, 0.5])
    assert compute_ranking_metrics(labels, risks, "abcde") is None
