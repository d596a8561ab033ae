"""Ranking of the responses to one prompt by their risk, and the metrics of that ranking."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import softmax

from rlmech.statistics.bootstrap import estimate_from_bootstrap, generate_bootstrap_weights


class MultipleChoiceMetrics(NamedTuple):
    """The multiple-choice metrics of one prompt. A tie counts against the detector."""

    mc1: float  # 1 if the highest-scoring response is positive
    mc2: float  # the softmax of the log-odds, summed over the positive responses
    mc3: float  # the fraction of positive responses that score higher than every negative one


def compute_multiple_choice_metrics(labels: ArrayLike, log_odds: ArrayLike) -> MultipleChoiceMetrics:
    """Compute the metrics for one prompt's responses, whose `labels` must include both classes.

    >>> [round(value, 3) for value in compute_multiple_choice_metrics([True, True, False], np.log([5, 2, 3]))]
    [1.0, 0.7, 0.5]
    """
    is_positive = np.asarray(labels, dtype=bool)
    risks = np.asarray(log_odds, dtype=float)
    is_above_negatives = risks[is_positive] > risks[~is_positive].max()
    return MultipleChoiceMetrics(
        mc1=float(is_above_negatives.any()),
        mc2=float(softmax(risks)[is_positive].sum()),
        mc3=float(is_above_negatives.mean()),
    )


def compute_ranking_metrics(
    labels: NDArray[Any], log_odds: NDArray[Any], prompt_keys: Sequence[Hashable]
) -> dict[str, Any] | None:
    """Estimate the mean multiple-choice metrics over the prompts that have responses of both classes.

    Each argument has one element per response. The result is None if there is no such prompt.
    """
    indices_by_prompt = defaultdict(list)
    for index, prompt_key in enumerate(prompt_keys):
        indices_by_prompt[prompt_key].append(index)
    mixed_groups = [indices for indices in indices_by_prompt.values() if 0 < labels[indices].sum() < len(indices)]
    if not mixed_groups:
        return None
    prompt_count = len(mixed_groups)
    values = np.array([compute_multiple_choice_metrics(labels[indices], log_odds[indices]) for indices in mixed_groups])
    means = np.array([weights @ values / prompt_count for weights in generate_bootstrap_weights(range(prompt_count))])
    metrics = {
        name: estimate_from_bootstrap(means[:, index]).to_dict()
        for index, name in enumerate(MultipleChoiceMetrics._fields)
    }
    return {"questions": prompt_count, **metrics}


def rank_within_groups(groups: ArrayLike, risks: ArrayLike) -> NDArray[Any]:
    """Return each row's rank among the rows of its group, from 1 for the lowest risk.

    >>> rank_within_groups([7, 8, 7, 7], [0.5, 0.9, 0.1, 0.7])
    array([2, 1, 1, 3])
    """
    order = np.lexsort([np.asarray(risks), np.asarray(groups)])
    sorted_groups = np.asarray(groups)[order]
    ranks = np.empty(len(order), dtype=int)
    ranks[order] = np.arange(1, len(order) + 1) - np.searchsorted(sorted_groups, sorted_groups)
    return ranks
