"""A detector's classifier: one ridge regression per feature family, stacked with cross-validation."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls
from sklearn.linear_model import LogisticRegression

from rlmech.signals.entropy_spikes import Floats

NUM_FOLDS = 5
RIDGE_PENALTIES = np.logspace(-2, 2, 9)  # per example, on standardized features
STACKING_PENALTY = 0.1  # distributes the weight over correlated families
MIN_FAMILY_WEIGHT = 0.03  # a family with a smaller fraction of the weight is not worth computing


@dataclass(kw_only=True)
class LinearClassifier:
    """A linear model of the log-odds. A feature that is NaN, or whose family is absent, is imputed with its mean."""

    weights: dict[str, Floats]  # by family, each of shape (num_features,)
    means: dict[str, Floats]
    bias: float

    def predict_log_odds(self, features: Mapping[str, Floats]) -> Floats:
        """Return log-odds of shape (num_examples,), from each family's features, (num_examples, num_features)."""
        return np.sum(list(self.compute_contributions(features).values()), axis=0) + self.bias

    def compute_contributions(self, features: Mapping[str, Floats]) -> dict[str, Floats]:
        """Return each family's additive term of the log-odds, shape (num_examples,)."""
        return {
            family: np.nan_to_num(features[family] - self.means[family]) @ weights
            for family, weights in self.weights.items()
            if family in features
        }


@dataclass(kw_only=True)
class RidgeFit:
    """One family's cross-validated ridge regressions, with a column for each of `RIDGE_PENALTIES`."""

    weights: Floats  # the mean over folds, so that its scores have the scale of `out_of_fold_scores`
    mean: Floats
    out_of_fold_scores: Floats
    folds: NDArray[Any]


@dataclass(kw_only=True)
class StackedFit:
    """The result of `fit_stacked_classifier`."""

    classifier: LinearClassifier
    family_weights: dict[str, float]  # of the selected families; they sum to 1
    out_of_fold_log_odds: Floats


def assign_folds(groups: NDArray[Any], labels: NDArray[Any], seed: int) -> NDArray[Any]:
    """Return each example's fold. Groups are sorted by their positive rate and assigned round-robin, to stratify."""
    group_indices = np.unique(groups, return_inverse=True)[1]
    positive_rates = np.bincount(group_indices, labels) / np.bincount(group_indices)
    order = np.lexsort([np.random.default_rng(seed).random(len(positive_rates)), positive_rates])
    return (np.argsort(order) % NUM_FOLDS)[group_indices]


def fit_ridge(features: Floats, labels: NDArray[Any], folds: NDArray[Any]) -> RidgeFit:
    """Cross-validate ridge regressions of `labels` on `features`, shape (num_examples, num_features)."""
    is_defined = ~np.isnan(features)
    mean = np.nansum(features, axis=0, dtype=float) / is_defined.sum(0).clip(min=1)
    centered = np.where(is_defined, features - mean, 0.0)
    std = centered.std(0)
    scale = np.where(std > 1e-6 * np.abs(mean), std, np.inf)  # a constant feature gets the weight 0
    standardized = centered / scale
    out_of_fold_scores = np.empty((len(labels), len(RIDGE_PENALTIES)))
    fold_weights = []
    for fold in np.unique(folds):
        weights = compute_ridge_path(standardized[folds != fold], labels[folds != fold])
        out_of_fold_scores[folds == fold] = standardized[folds == fold] @ weights
        fold_weights.append(weights)
    mean_weights = np.mean(fold_weights, axis=0) / scale[:, None]
    return RidgeFit(weights=mean_weights, mean=mean, out_of_fold_scores=out_of_fold_scores, folds=folds)


def compute_ridge_path(x: Floats, y: NDArray[Any]) -> Floats:
    """Return the weights at every penalty, shape (num_features, num_penalties).

    One eigendecomposition of the smaller Gram matrix of `x`, shape (num_examples, num_features), gives them all.
    """
    x = x - x.mean(0)
    y = y - y.mean()
    use_dual = x.shape[1] > len(x)
    eigenvalues, eigenvectors = np.linalg.eigh(x @ x.T if use_dual else x.T @ x)
    projected_target = eigenvectors.T @ (y if use_dual else x.T @ y)
    solution = eigenvectors @ (projected_target[:, None] / (eigenvalues[:, None] + len(x) * RIDGE_PENALTIES))
    return x.T @ solution if use_dual else solution


def fit_stacked_classifier(
    ridge_fits: Mapping[str, RidgeFit], families: Collection[str], labels: NDArray[Any]
) -> StackedFit:
    """Combine the out-of-fold scores of `families` with non-negative weights, and calibrate the sum to log-odds."""
    names = list(families)
    scores = np.stack([ridge_fits[name].out_of_fold_scores for name in names], axis=1)
    folds = ridge_fits[names[0]].folds
    # The stacking is cross-validated too: in-sample scores are optimistic, and would give too low a threshold.
    stacked_scores = np.empty(len(labels))
    for fold in np.unique(folds):
        is_held_out = folds == fold
        coefficients, _ = _fit_stacking_coefficients(scores[~is_held_out], labels[~is_held_out])
        stacked_scores[is_held_out] = np.tensordot(scores[is_held_out], coefficients)
    platt_scaling = LogisticRegression().fit(stacked_scores[:, None], labels)
    slope = max(platt_scaling.coef_.item(), 1e-3)  # a fit that is worse than chance is not inverted
    coefficients, family_weights = _fit_stacking_coefficients(scores, labels)
    selected = {names[index]: index for index in np.flatnonzero(family_weights)}
    classifier = LinearClassifier(
        weights={name: ridge_fits[name].weights @ (slope * coefficients[index]) for name, index in selected.items()},
        means={name: ridge_fits[name].mean for name in selected},
        bias=platt_scaling.intercept_.item(),
    )
    return StackedFit(
        classifier=classifier,
        family_weights={name: float(family_weights[index]) for name, index in selected.items()},
        out_of_fold_log_odds=slope * stacked_scores + classifier.bias,
    )


def _fit_stacking_coefficients(scores: Floats, labels: NDArray[Any]) -> tuple[Floats, Floats]:
    """Select each family's penalty and weight, from `scores` of shape (num_examples, num_families, num_penalties).

    Returns:
        Coefficients of shape (num_families, num_penalties), which are 0 except at each family's best penalty, and
        the family weights, shape (num_families,).
    """
    target = labels - labels.mean()
    std = scores.std(0).clip(min=1e-12)
    standardized = (scores - scores.mean(0)) / std
    best_penalty_mask = np.eye(len(RIDGE_PENALTIES))[np.tensordot(target, standardized, 1).argmax(1)]
    family_weights = _fit_family_weights((standardized * best_penalty_mask).sum(2), target)
    return best_penalty_mask * family_weights[:, None] / std, family_weights


def _fit_family_weights(scores: Floats, target: Floats) -> Floats:
    """Regress `target` on `scores` by penalized non-negative least squares, and normalize the weights to sum to 1."""
    family_count = scores.shape[1]
    penalty = np.sqrt(STACKING_PENALTY * len(target)) * np.eye(family_count)
    weights = nnls(np.vstack([scores, penalty]), np.r_[target, np.zeros(family_count)])[0]
    if not weights.any():
        weights[np.argmax(target @ scores)] = 1
    weights[weights < MIN_FAMILY_WEIGHT * weights.sum()] = 0
    return weights / weights.sum()
