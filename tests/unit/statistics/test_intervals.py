from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from rlmech.statistics.intervals import (
    compute_difference_interval,
    compute_mean_interval,
    compute_pass_at_k,
    compute_t_interval,
)


@pytest.mark.parametrize(("correct_count", "problem_count"), [(0, 30), (1, 30), (415, 500), (7, 7), (1, 1)])
def test_mean_interval_matches_wilson_for_binary_scores(correct_count, problem_count):
    expected = stats.binomtest(correct_count, problem_count).proportion_ci(method="wilson")
    assert compute_mean_interval([1.0] * correct_count + [0.0] * (problem_count - correct_count)) == pytest.approx(
        tuple(expected)
    )


def test_difference_interval_matches_t_interval_for_large_sample():
    differences = np.random.default_rng(0).uniform(-0.8, 1, 5000)
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert compute_difference_interval(differences.tolist()) == pytest.approx(tuple(expected), abs=1e-4)


def test_pass_at_k_matches_subset_enumeration():
    for correct_count in range(7):
        outcomes = [True] * correct_count + [False] * (6 - correct_count)
        for k in range(1, 7):
            assert compute_pass_at_k(6, correct_count, k) == pytest.approx(
                np.mean([any(subset) for subset in combinations(outcomes, k)])
            )


def test_t_interval_matches_scipy_for_each_column():
    values = np.random.default_rng(0).normal(size=(5, 3))
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    np.testing.assert_allclose(compute_t_interval(values), expected)
    assert compute_t_interval(values[:1]) is None
