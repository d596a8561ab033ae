import numpy as np
import pytest

from rlmech.detection.features.rhd import (
    compute_attention_score,
    compute_cv_score,
    compute_pcc,
    find_most_attended_steps,
)
from rlmech.statistics.step_scores import classify_steps, compute_overthinking_threshold


def test_cv_score_uses_first_half_of_steps():
    assert compute_cv_score(np.array([1.0, 3.0, 50.0, 0.0, 9.0])) == pytest.approx(1 / 2)
    assert compute_cv_score(np.array([2.0, 2.0, 7.0, 9.0])) == 0
    assert compute_cv_score(np.array([1.0, 3.0, 5.0])) is None


def test_pcc_matches_reference_and_requires_three_nonconstant_steps():
    # Deviations (−1, 0, 1) and (−1, 1, 0): 1 / √(2 × 2).
    assert compute_pcc(np.array([1.0, 2.0, 3.0]), np.array([4.0, 6.0, 5.0])) == pytest.approx(0.5)
    assert compute_pcc(np.array([1.0, 2.0]), np.array([4.0, 6.0])) is None
    assert compute_pcc(np.array([1.0, 1.0, 1.0]), np.array([4.0, 6.0, 5.0])) is None


def test_attention_score_is_fraction_of_marked_attended_steps():
    scores = np.array([1.0, 3.0, 5.0, 3.1, 1.5, 3.2, 3.3, 3.4])  # the lowest quartile ends at 2.625
    attention = np.tril(np.ones((8, 8))) + 9 * np.eye(8)
    attention[6, :6] = [6, 1, 5, 4, 3, 2]  # steps 0, 2 and 4 are marked: 3 of 5
    attention[7, :7] = [1, 7, 2, 6, 5, 4, 3]  # step 4 alone: 1 of 5
    attended, weights = find_most_attended_steps(attention)
    assert attended[6].tolist() == [0, 2, 3, 4, 5]
    assert weights[6].tolist() == [6, 5, 4, 3, 2]
    assert attended[0].tolist() == [-1] * 5
    assert attended[2].tolist() == [0, 1, -1, -1, -1]
    assert compute_attention_score(scores, attended, overthinking_threshold=4) == pytest.approx(0.4)
    assert compute_attention_score(scores, attended, overthinking_threshold=6) == pytest.approx(0.3)
    assert compute_attention_score(scores[:6], attended[:6], overthinking_threshold=4) is None


def test_classify_steps_marks_no_shallow_step_in_short_or_constant_series():
    assert classify_steps(np.array([1.0, 2.0, 5.0]), 4) == [None, None, "overthinking"]
    assert classify_steps(np.ones(8), 4) == [None] * 8


def test_overthinking_threshold_is_95th_percentile():
    assert compute_overthinking_threshold([np.arange(50.0), np.arange(50.0, 101.0)]) == 95
    assert compute_overthinking_threshold([]) is None
