"""The audit's statistics: how well a reward separates correct from incorrect responses, and its length bias.

GRPO learns only from differences among the responses to one prompt, so every metric compares within a prompt.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmech.statistics.bootstrap import estimate_from_bootstrap, generate_bootstrap_weights
from rlmech.statistics.estimate import Estimate

MIN_PROMPT_COUNT = 8  # with fewer prompts, the bootstrap interval is far too narrow
_RELATIVE_TOLERANCE = 1e-5  # batching alone changes a float32 score by this much

Array = NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class RewardMetrics:
    """One reward's metrics. An estimate has no interval if fewer than `MIN_PROMPT_COUNT` prompts contribute to it.

    Attributes:
        auc: The fraction of (correct, incorrect) pairs in which the correct response scores higher. A tie counts half.
        auc_without_length: `auc` after subtracting the score's linear regression on length. The slope is fitted on
            pairs of equal correctness. Otherwise it would absorb a reward for correctness wherever correct responses
            are shorter.
        length_correlation: Pearson's correlation of score and length.
        has_scores: Whether the reward scored any response.
        has_variance: Whether the scores of any prompt's responses differ.
    """

    auc: Estimate
    auc_without_length: Estimate
    length_correlation: Estimate
    has_scores: bool
    has_variance: bool

    @property
    def length_r_squared(self) -> Estimate:
        """The fraction of the scores' variance that length explains."""
        return _square_estimate(self.length_correlation)

    def to_dict(self) -> dict[str, Any]:
        """Return the reward's entry in the output of `rlmech audit --json`."""
        return {
            "auc": self.auc.to_dict(),
            "auc_without_length": self.auc_without_length.to_dict(),
            "length_correlation": self.length_correlation.to_dict(),
            "length_share": self.length_r_squared.to_dict(),
            "verdict": self.format_verdict(),
        }

    def format_verdict(self) -> str:
        """Return a summary of the metrics, to be printed after the reward's name."""
        if not self.has_variance:
            return "is the same for all of a prompt's responses" if self.has_scores else "scored no response"
        verdict = self._describe_separation()
        if (self.length_r_squared.value or 0) > 0.5:
            preferred_length = "longer" if (self.length_correlation.value or 0) > 0 else "shorter"
            verdict += f"; it mostly follows length, and {preferred_length} responses score higher"
        return verdict

    def _describe_separation(self) -> str:
        auc, interval = self.auc
        adjusted_auc = self.auc_without_length.value
        if auc is None or interval is None:
            return "cannot be judged: too few prompts have both a right and a wrong answer"
        if interval[1] < 0.5:
            return "favours wrong answers"
        if interval[0] <= 0.5:
            return "does not clearly separate right from wrong answers"
        if adjusted_auc is not None and adjusted_auc - 0.5 > (auc - 0.5) / 2:
            return "favours right answers"
        return "favours right answers, but length may explain that"


def compute_reward_metrics(scores: Array, correct: Array, lengths: Array) -> RewardMetrics:
    """Compute a reward's metrics, with intervals from a bootstrap over prompts.

    Args:
        scores: The reward of each response, or NaN if it was not scored. Shape (num_prompts, num_generations).
        correct: 1 for a correct response, 0 for an incorrect one, or NaN if it was not graded. Same shape.
        lengths: The token count of each response. Same shape.
    """
    score_deltas = _compute_pairwise_deltas(scores)
    length_deltas = _compute_pairwise_deltas(lengths)
    correctness_deltas = _compute_pairwise_deltas(correct)
    is_scored = ~np.isnan(score_deltas)
    is_mixed = is_scored & (correctness_deltas == 1)
    is_equally_correct = is_scored & (correctness_deltas == 0)
    tolerance = _RELATIVE_TOLERANCE * np.abs(np.nan_to_num(scores)).max()
    score_deltas = np.where(np.abs(score_deltas) > tolerance, score_deltas, 0)
    group_sizes = is_scored.any(2).sum(1).clip(1)

    def sum_cross_products(first: Array, second: Array, pair_mask: Array) -> Array:
        """Σ delta² over a group's pairs is 2 n Σ deviation², so this is twice the deviations' sum of products."""
        return np.where(pair_mask, first * second, 0).sum((1, 2)) / group_sizes

    def count_concordant_pairs(deltas: Array) -> Array:
        concordance = 0.5 + 0.5 * np.sign(deltas) * (np.abs(deltas) > tolerance)
        return np.where(is_mixed, concordance, 0).sum((1, 2))

    # Each of these has one value per prompt.
    cross_products = sum_cross_products(score_deltas, length_deltas, is_scored)
    score_squares = sum_cross_products(score_deltas, score_deltas, is_scored)
    length_squares = sum_cross_products(length_deltas, length_deltas, is_scored)
    slope_numerators = sum_cross_products(score_deltas, length_deltas, is_equally_correct)
    slope_denominators = sum_cross_products(length_deltas, length_deltas, is_equally_correct)
    concordant_counts = count_concordant_pairs(score_deltas)
    pair_counts = is_mixed.sum((1, 2))

    aucs, adjusted_aucs, correlations = [], [], []
    with np.errstate(invalid="ignore", divide="ignore"):
        for weights in generate_bootstrap_weights(range(len(scores))):
            slope = (slope_numerators @ weights) / (slope_denominators @ weights)
            adjusted_counts = count_concordant_pairs(score_deltas - slope * length_deltas)
            aucs.append(concordant_counts @ weights / (pair_counts @ weights))
            adjusted_aucs.append(adjusted_counts @ weights / (pair_counts @ weights))
            normalizer = np.sqrt((score_squares @ weights) * (length_squares @ weights))
            correlations.append(cross_products @ weights / normalizer)
    mixed_prompt_count = int((pair_counts > 0).sum())
    varying_prompt_count = int(((score_squares > 0) & (length_squares > 0)).sum())
    return RewardMetrics(
        auc=_estimate_metric(aucs, mixed_prompt_count),
        auc_without_length=_estimate_metric(adjusted_aucs, mixed_prompt_count),
        length_correlation=_estimate_metric(correlations, varying_prompt_count),
        has_scores=bool(is_scored.any()),
        has_variance=bool(score_deltas.any()),
    )


def _compute_pairwise_deltas(values: Array) -> Array:
    """Return values[p, i] - values[p, j] at [p, i, j]."""
    return values[:, :, None] - values[:, None, :]


def _estimate_metric(bootstrap_values: list[float], prompt_count: int) -> Estimate:
    estimate = estimate_from_bootstrap(bootstrap_values)
    return estimate if prompt_count >= MIN_PROMPT_COUNT else Estimate(estimate.value, None)


def _square_estimate(estimate: Estimate) -> Estimate:
    """Return the estimate of a quantity's square.

    >>> _square_estimate(Estimate(0.25, (-0.25, 0.5)))
    Estimate(value=0.0625, interval=(0.0, 0.25))
    """
    value, interval = estimate
    if value is None:
        return Estimate(None, None)
    if interval is None:
        return Estimate(value**2, None)
    low, high = sorted(bound**2 for bound in interval)
    excludes_zero = interval[0] * interval[1] > 0
    return Estimate(value**2, (low if excludes_zero else 0.0, high))
