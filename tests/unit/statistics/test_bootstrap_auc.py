import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from rlmech.statistics.bootstrap import compute_bootstrap_auc, compute_conformal_threshold, estimate_from_bootstrap


def test_bootstrap_auc_matches_scikit_learn_with_ties_and_strata():
    rng = np.random.default_rng(0)
    labels = rng.random(300) < 0.4
    strata = rng.integers(3, size=300)
    scores = (rng.normal(size=300) + labels + strata).round(1)
    value, (low, high) = estimate_from_bootstrap(compute_bootstrap_auc(labels, scores, range(300)))
    assert value == pytest.approx(roc_auc_score(labels, scores))
    assert low < value < high < low + 0.15
    subsets = [(labels[strata == s], scores[strata == s]) for s in range(3)]
    stratified_auc = np.average(
        [roc_auc_score(*subset) for subset in subsets], weights=[y.sum() * (~y).sum() for y, _ in subsets]
    )
    assert compute_bootstrap_auc(labels, scores, range(300), strata)[0] == pytest.approx(stratified_auc)
    assert estimate_from_bootstrap(compute_bootstrap_auc([1, 1], [0.2, 0.3], "ab")) == (None, None)


def test_bootstrap_interval_is_unchanged_by_duplicates_within_groups():
    rng = np.random.default_rng(0)
    labels = rng.random(60) < 0.5
    scores = rng.normal(size=60)
    expected_interval = estimate_from_bootstrap(compute_bootstrap_auc(labels, scores, range(60)))[1]
    assert estimate_from_bootstrap(compute_bootstrap_auc(labels.repeat(5), scores.repeat(5), np.arange(60).repeat(5)))[
        1
    ] == pytest.approx(expected_interval)


def test_conformal_threshold_has_expected_false_positive_rate():
    rng = np.random.default_rng(0)
    assert np.mean([1 - compute_conformal_threshold(rng.random(49), 0.1) for _ in range(2000)]) == pytest.approx(
        0.1, abs=0.005
    )
