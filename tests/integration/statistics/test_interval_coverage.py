import numpy as np
import pytest

from rlmech.statistics.intervals import (
    compute_difference_interval,
    compute_mean_interval,
    compute_seeds_and_problems_interval,
)

TRIAL_COUNT = 2000


def sample_success_probabilities(rng, distribution, accuracy, problem_count):
    """Sample each problem's success probability, with mean `accuracy`, shape (TRIAL_COUNT, problem_count)."""
    if distribution == "few solved always":
        always = 0.8 * accuracy
        return np.where(rng.random((TRIAL_COUNT, problem_count)) < always, 1, (accuracy - always) / (1 - always))
    return rng.beta(accuracy, 1 - accuracy, (TRIAL_COUNT, problem_count))


def compute_coverage(compute_interval, trials, true_value):
    return np.mean([low <= true_value <= high for low, high in map(compute_interval, trials.tolist())])


@pytest.mark.parametrize("distribution", ["spread", "few solved always"])
@pytest.mark.parametrize("accuracy", [0.03, 0.3, 0.83])
@pytest.mark.parametrize("sample_count", [1, 4, 64])
@pytest.mark.parametrize(("problem_count", "min_coverage", "max_coverage"), [(500, 0.93, 0.97), (30, 0.90, 1.0)])
def test_mean_interval_has_nominal_coverage(
    problem_count, min_coverage, max_coverage, sample_count, accuracy, distribution
):
    rng = np.random.default_rng(0)
    scores = (
        rng.binomial(sample_count, sample_success_probabilities(rng, distribution, accuracy, problem_count))
        / sample_count
    )
    assert min_coverage <= compute_coverage(compute_mean_interval, scores, accuracy) <= max_coverage


@pytest.mark.parametrize("accuracy", [0.05, 0.5])
@pytest.mark.parametrize("sample_count", [1, 4])
@pytest.mark.parametrize("gain", [0, 0.05])
@pytest.mark.parametrize(("problem_count", "min_coverage", "max_coverage"), [(500, 0.93, 0.97), (30, 0.90, 1.0)])
def test_difference_interval_has_nominal_coverage(
    problem_count, min_coverage, max_coverage, gain, sample_count, accuracy
):
    rng = np.random.default_rng(0)
    a = sample_success_probabilities(rng, "spread", accuracy, problem_count)
    differences = (rng.binomial(sample_count, a + gain * (1 - a)) - rng.binomial(sample_count, a)) / sample_count
    assert (
        min_coverage
        <= compute_coverage(compute_difference_interval, differences, gain * (1 - accuracy))
        <= max_coverage
    )


@pytest.mark.parametrize("seed_count", [3, 5])
@pytest.mark.parametrize(("seed_std", "problem_std"), [(0, 0), (0.6, 0), (0, 2), (0.3, 1)])
def test_seeds_and_problems_interval_has_nominal_coverage(seed_count, seed_std, problem_std):
    """Two recipes have the same expected accuracy, and independent random effects for seeds and for problems."""
    rng = np.random.default_rng(0)
    problem_count = 128
    covered = []
    for _ in range(1000):
        logits = 1.5 * rng.normal(size=problem_count) + problem_std * rng.normal(size=(2, 1, problem_count))
        logits = logits + seed_std * rng.normal(size=(2, seed_count, 1))
        a, b = (rng.logistic(size=logits.shape) < logits).astype(float)
        low, high = compute_seeds_and_problems_interval(b - a)
        covered.append(low <= 0 <= high)
    assert 0.935 <= np.mean(covered) <= 0.995
