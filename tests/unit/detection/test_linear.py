import numpy as np
import pytest
from sklearn.linear_model import Ridge

from rlmech.detection.dataset import FeatureDataset
from rlmech.detection.linear import RIDGE_PENALTIES, assign_folds, compute_ridge_path, fit_ridge, fit_stacked_classifier
from rlmech.detection.report import compute_holdout_report


@pytest.mark.parametrize("features", [3, 40])
def test_ridge_path_matches_scikit_learn(features):
    rng = np.random.default_rng(0)
    x = rng.normal(2, size=(20, features))
    y = rng.integers(2, size=20)
    expected = [Ridge(20 * penalty).fit(x, y).coef_ for penalty in RIDGE_PENALTIES]
    np.testing.assert_allclose(compute_ridge_path(x, y).T, expected, atol=1e-9)


def test_assign_folds_keeps_groups_together_and_stratifies():
    groups = np.repeat(np.arange(20), 3)
    labels = np.repeat(np.arange(20) < 5, 3)
    folds = assign_folds(groups, labels, seed=0)
    assert (folds.reshape(20, 3) == folds[::3, None]).all()
    assert np.bincount(folds, labels).tolist() == [3] * 5


def test_holdout_auc_is_at_chance_for_group_level_noise_features(few_resamples):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(150), 2)
    rows = np.arange(300)
    features = {f"noise{n}": rng.normal(size=(150, 20))[groups] for n in range(12)}
    dataset = FeatureDataset(
        features=features,
        labels=rng.integers(2, size=150)[groups],
        response_indices=rows,
        row_hashes=rows,
        prompt_hashes=groups,
        groups=groups,
        kinds=np.full(300, ""),
    )
    assert compute_holdout_report(dataset, {"auto": list(features)}, 0.1, seed=0)["interval"][0] < 0.5


def test_stacking_out_of_fold_scores_have_no_selection_bias():
    """In-sample selection among many noise families would separate the classes, and give too low a threshold."""
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    folds = assign_folds(np.arange(200), labels, seed=0)
    ridge_fits = {str(n): fit_ridge(rng.normal(size=(200, 20)), labels, folds) for n in range(40)}
    assert (
        np.corrcoef(fit_stacked_classifier(ridge_fits, list(ridge_fits), labels).out_of_fold_log_odds, labels)[0, 1]
        < 0.2
    )
