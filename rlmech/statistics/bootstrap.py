"""The cluster bootstrap, the AUC and the conformal threshold.

The bootstrap resamples groups of rows, such as the responses to one question, because their rows are correlated.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlmech.statistics.estimate import Estimate

RESAMPLE_COUNT = 1000


def generate_bootstrap_weights(groups: Sequence[Hashable], seed: int = 0) -> Iterator[NDArray[Any]]:
    """Yield the weight of each row: all ones first, then its count in each of `RESAMPLE_COUNT` resamples.

    Args:
        groups: The group of each row.
        seed: The seed of the resampling.

    Yields:
        Arrays of shape (row_count,).
    """
    index_by_group: dict[Hashable, int] = {}
    group_indices = np.array([index_by_group.setdefault(group, len(index_by_group)) for group in groups], dtype=int)
    group_count = len(index_by_group)
    rng = np.random.default_rng(seed)
    yield np.ones(len(group_indices))
    for _ in range(RESAMPLE_COUNT if group_count else 0):
        sampled_groups = rng.integers(group_count, size=group_count)
        yield np.bincount(sampled_groups, minlength=group_count)[group_indices]


def estimate_from_bootstrap(values: ArrayLike) -> Estimate:
    """Return a metric's point estimate and its 95% percentile interval.

    Args:
        values: The metric under each array of `generate_bootstrap_weights`. Non-finite resamples are ignored.

    Returns:
        `Estimate(None, None)` if the first value, or every other value, is not finite.
    """
    point_estimate, *resamples = np.asarray(values, dtype=float)
    finite_resamples = [value for value in resamples if np.isfinite(value)]
    if not np.isfinite(point_estimate) or not finite_resamples:
        return Estimate(None, None)
    low, high = np.quantile(finite_resamples, [0.025, 0.975]).tolist()
    return Estimate(float(point_estimate), (low, high))


def compute_bootstrap_auc(
    labels: ArrayLike, scores: ArrayLike, groups: Sequence[Hashable], within: Sequence[Hashable] | None = None
) -> NDArray[Any]:
    """Compute the ROC AUC under each array of `generate_bootstrap_weights`.

    The results for two scores with the same `groups` can be subtracted for a paired difference.

    Args:
        labels: Whether each row is positive, shape (row_count,).
        scores: The score of each row, shape (row_count,).
        groups: The bootstrap group of each row.
        within: The stratum of each row. If it is given, only pairs of rows in the same stratum count.

    Returns:
        Shape (1 + RESAMPLE_COUNT,), with NaN for a resample that has no pair of a positive and a negative row.

    >>> estimate_from_bootstrap(compute_bootstrap_auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8], groups="abcd")).value
    0.75
    """
    is_positive = np.asarray(labels, dtype=bool)
    values = np.asarray(scores, dtype=float)
    strata = np.zeros(len(values)) if within is None else np.array([repr(stratum) for stratum in within])
    rows_by_stratum = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    ranks_by_stratum = [np.unique(values[rows], return_inverse=True)[1] for rows in rows_by_stratum]
    aucs = []
    for weights in generate_bootstrap_weights(groups):
        concordant_count = pair_count = 0.0
        for rows, ranks in zip(rows_by_stratum, ranks_by_stratum, strict=True):
            positives_by_rank = np.bincount(ranks, weights[rows] * is_positive[rows])
            negatives_by_rank = np.bincount(ranks, weights[rows] * ~is_positive[rows])
            concordant_count += positives_by_rank @ (negatives_by_rank.cumsum() - negatives_by_rank / 2)
            pair_count += positives_by_rank.sum() * negatives_by_rank.sum()
        aucs.append(concordant_count / pair_count if pair_count else np.nan)
    return np.array(aucs)


def compute_conformal_threshold(negatives: ArrayLike, rate: float) -> float:
    """Compute the lowest threshold that a new negative exceeds with a probability of at most `rate`.

    Args:
        negatives: The scores of negative examples. If they are too few to guarantee `rate`, their maximum is returned.
        rate: The false positive rate.

    >>> compute_conformal_threshold(range(1, 100), 0.05)
    95.0
    """
    sorted_scores = np.sort(np.asarray(negatives, dtype=float))
    rank_from_top = max(1, int(rate * (len(sorted_scores) + 1) + 1e-9))
    return float(sorted_scores[-rank_from_top])
