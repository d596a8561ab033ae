"""Closed-form 95% confidence intervals, and pass@k.

The sampling unit is always the problem, because the samples of one problem are not independent.
"""

from collections.abc import Sequence
from math import comb, sqrt
from statistics import NormalDist, fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmech.statistics.estimate import Estimate

NORMAL_QUANTILE = NormalDist().inv_cdf(0.975)
PRIOR_PROBLEM_COUNT = 30


def estimate_mean(scores: Sequence[float]) -> Estimate:
    """Return the mean of per-problem `scores` in [0, 1], with the interval of `compute_mean_interval`."""
    return Estimate(fmean(scores), compute_mean_interval(scores))


def estimate_difference(differences: Sequence[float]) -> Estimate:
    """Return the mean of paired `differences` in [-1, 1], with the interval of `compute_difference_interval`."""
    return Estimate(fmean(differences), compute_difference_interval(differences))


def compute_mean_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Compute Wilson's interval for the mean of per-problem `scores` in [0, 1], at their effective sample size.

    Binary scores give exactly Wilson's interval. Means of several samples have less variance and give a narrower one.
    A small set can lack the rare problem that a weak model always solves, so the variance is shrunk toward its
    maximum, with a weight that decreases with the problem count.

    >>> [round(bound, 3) for bound in compute_mean_interval([0.0] * 30)]
    [0.0, 0.114]
    """
    count = len(scores)
    mean = fmean(scores)
    prior = PRIOR_PROBLEM_COUNT / count
    dispersion = (_sum_squared_deviations(scores, mean) + prior) / (count * mean * (1 - mean) + prior)
    correction = NORMAL_QUANTILE**2 * dispersion / count
    center = (mean + correction / 2) / (1 + correction)
    margin = sqrt(correction * mean * (1 - mean) + correction**2 / 4) / (1 + correction)
    low = center - margin if mean > 0 else 0.0
    high = center + margin if mean < 1 else 1.0
    return low, high


def compute_difference_interval(differences: Sequence[float]) -> tuple[float, float]:
    """Compute Student's t interval for the mean of paired `differences` in [-1, 1].

    Pseudo-observations of +1 and -1 with weight 1/2 each are added (Agresti and Min's adjustment), so that two models
    that agree on every problem do not get an interval of zero width.

    >>> [round(bound, 3) for bound in compute_difference_interval([0.0] * 30)]
    [-0.066, 0.066]
    """
    from scipy.stats import t

    count = len(differences) + 1
    mean = sum(differences) / count
    sum_of_squares = _sum_squared_deviations(differences, mean) + _sum_squared_deviations([1, -1], mean) / 2
    margin = float(t.ppf(0.975, count - 1)) * sqrt(sum_of_squares) / count
    return max(mean - margin, -1.0), min(mean + margin, 1.0)


def compute_seeds_and_problems_interval(scores: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Compute the interval of the mean of `scores`, with both training seeds and problems as random effects.

    The variance between seeds includes the residual variance, so the problems add only their variance beyond it.
    Each component has its own t quantile: a bootstrap of five seeds would give an interval about a third too narrow.
    The result is never narrower than `compute_difference_interval` is for models that agree on every problem.

    Args:
        scores: Shape (seed_count, problem_count), both at least 2.

    >>> scores = [[gain] * 100 for gain in (0.0, 0.1, 0.2, 0.3, 0.4)]
    >>> [round(bound, 2) for bound in compute_seeds_and_problems_interval(scores)]
    [0.0, 0.4]
    """
    from scipy.stats import t

    table = np.asarray(scores, dtype=float)
    seed_count, problem_count = table.shape
    if min(seed_count, problem_count) < 2:
        raise ValueError(f"An interval needs at least 2 seeds and 2 problems, not {seed_count} and {problem_count}.")
    mean = table.mean()
    seed_means = table.mean(1)
    problem_means = table.mean(0)
    residuals = table - seed_means[:, None] - problem_means + mean
    residual_variance = (residuals**2).sum() / ((seed_count - 1) * (problem_count - 1))
    variances = [
        seed_means.var(ddof=1) / seed_count,
        max(problem_means.var(ddof=1) - residual_variance / seed_count, 0) / problem_count,
    ]
    quantiles = t.ppf(0.975, [seed_count - 1, problem_count - 1])
    margin = max(sqrt(quantiles**2 @ variances), quantiles[1] / (problem_count + 1))
    return float(mean - margin), float(mean + margin)


def compute_t_interval(values: NDArray[np.float64]) -> tuple[Any, Any] | None:
    """Compute Student's t interval for the mean of `values` over the first axis, or None if it has one entry.

    Returns:
        The lower and the upper bound, each a float or a nested list of shape `values.shape[1:]`.

    >>> [round(bound, 2) for bound in compute_t_interval(np.array([1.0, 2.0, 3.0]))]
    [-0.48, 4.48]
    """
    from scipy.stats import t

    count = len(values)
    if count < 2:
        return None
    mean = values.mean(0)
    margin = t.ppf(0.975, count - 1) * values.std(0, ddof=1) / np.sqrt(count)
    return (mean - margin).tolist(), (mean + margin).tolist()


def compute_pass_at_k(samples: int, correct: int, k: int) -> float:
    """Compute the unbiased pass@k of a problem with `samples` samples, of which `correct` are correct.

    It is the probability that `k` of them, chosen without replacement, include a correct one.

    >>> compute_pass_at_k(samples=4, correct=1, k=2)
    0.5
    """
    return 1 - comb(samples - correct, k) / comb(samples, k)


def _sum_squared_deviations(values: Sequence[float], mean: float) -> float:
    return sum((value - mean) ** 2 for value in values)
