"""Held-out metrics of a detector and its baselines, by nested cross-validation.

For each outer fold, feature selection, fitting and calibration all run on the other folds.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmech.detection.calibration import CalibrationSet, ConformalEnsemble
from rlmech.detection.dataset import FeatureDataset
from rlmech.detection.features.families import CONFIDENCE_BASELINES
from rlmech.detection.linear import RidgeFit, assign_folds, fit_ridge, fit_stacked_classifier
from rlmech.detection.ranking import compute_ranking_metrics
from rlmech.signals.entropy_spikes import SPIKE_RULES, Floats
from rlmech.statistics.bootstrap import (
    compute_bootstrap_auc,
    estimate_from_bootstrap,
    generate_bootstrap_weights,
)


def fit_families(dataset: FeatureDataset, families: Sequence[str], seed: int) -> dict[str, RidgeFit]:
    """Cross-validate a ridge regression for each of `families`, on the same folds."""
    folds = assign_folds(dataset.groups, dataset.labels, seed)
    return {family: fit_ridge(dataset.features[family], dataset.labels, folds) for family in families}


def compute_holdout_report(
    dataset: FeatureDataset, families_by_method: Mapping[str, Sequence[str]], fpr: float, seed: int
) -> dict[str, Any]:
    """Return the detector's held-out metrics, with those of each baseline under "baselines".

    Args:
        dataset: The labeled features.
        families_by_method: The candidate feature families of each fitted method. The first method is the detector.
        fpr: The false-positive rate at which responses are flagged.
        seed: Seeds the assignment of folds.
    """
    baseline_scores = _get_unfitted_baseline_scores(dataset)
    risks = {name: np.empty(len(dataset.labels)) for name in families_by_method} | baseline_scores
    flags = {name: np.zeros(len(dataset.response_offsets), dtype=bool) for name in risks}
    folds = assign_folds(dataset.groups, dataset.labels, seed)
    families = sorted(set().union(*families_by_method.values()))
    for fold in np.unique(folds):
        is_held_out = folds == fold
        train_dataset = dataset[~is_held_out]
        test_dataset = dataset[is_held_out]
        ridge_fits = fit_families(train_dataset, families, seed)
        for name in risks:
            if name in families_by_method:
                stacked_fit = fit_stacked_classifier(ridge_fits, families_by_method[name], train_dataset.labels)
                risks[name][is_held_out] = stacked_fit.classifier.predict_log_odds(test_dataset.features)
                train_risks = stacked_fit.out_of_fold_log_odds
            else:
                train_risks = risks[name][~is_held_out]
            calibration = train_dataset.aggregate_by_response(train_risks)
            test_responses = test_dataset.aggregate_by_response(risks[name][is_held_out])
            flags[name][is_held_out[dataset.response_offsets]] = _flag_responses(calibration, test_responses, fpr)

    aucs = {name: compute_bootstrap_auc(dataset.labels, risks[name], dataset.groups.tolist()) for name in risks}
    metrics = {
        name: estimate_from_bootstrap(aucs[name]).to_dict("auc")
        | _compute_response_metrics(dataset, risks[name], flags[name])
        for name in risks
    }
    detector_name, *fitted_baselines = families_by_method
    baselines = {
        name: metrics[name]
        | {"detector_gain": estimate_from_bootstrap(aucs[detector_name] - aucs[name]).to_dict("auc")}
        for name in [*baseline_scores, *fitted_baselines]
    }
    return metrics[detector_name] | {"baselines": baselines}


def _get_unfitted_baseline_scores(dataset: FeatureDataset) -> dict[str, Floats]:
    """Return the single features that serve as baselines: length, NLL, entropy and the score of each spike rule."""
    baseline_names = {"confidence": CONFIDENCE_BASELINES, "halluprune": tuple(SPIKE_RULES)}
    return {
        name: np.nan_to_num(dataset.features[family][:, column_index].astype(float), nan=-100.0)
        for family, names in baseline_names.items()
        if family in dataset.features
        for column_index, name in enumerate(names)
    }


def _flag_responses(calibration: CalibrationSet, responses: CalibrationSet, fpr: float) -> list[bool]:
    ensemble = ConformalEnsemble([calibration], fpr)
    rows = zip(responses.risks, responses.kinds, strict=True)
    return [ensemble.compute_votes([risk], [kind])[0] for risk, kind in rows]


def _compute_response_metrics(dataset: FeatureDataset, risks: Floats, flags: NDArray[Any]) -> dict[str, Any]:
    """Compute the error rates and ranking metrics per response, even if the examples are steps, and the AUC by kind."""
    responses = dataset.aggregate_by_response(risks)
    groups = dataset.groups[dataset.response_offsets].tolist()
    prompt_hashes = dataset.prompt_hashes[dataset.response_offsets].tolist()
    class_masks = np.stack([responses.labels == 0, responses.labels == 1], axis=1)
    with np.errstate(invalid="ignore"):
        flag_rates = np.array(
            [
                (weights * flags) @ class_masks / (weights @ class_masks)
                for weights in generate_bootstrap_weights(groups)
            ]
        )
    metrics = {
        "false_positive_rate": estimate_from_bootstrap(flag_rates[:, 0]).to_dict(),
        "recall": estimate_from_bootstrap(flag_rates[:, 1]).to_dict(),
        "ranking": compute_ranking_metrics(responses.labels, responses.risks, prompt_hashes),
    }
    if len(set(dataset.kinds)) > 1:
        stratified_aucs = compute_bootstrap_auc(dataset.labels, risks, dataset.groups.tolist(), dataset.kinds.tolist())
        metrics["within_kind"] = estimate_from_bootstrap(stratified_aucs).to_dict("auc")
    return metrics
