import numpy as np
import pytest

from rlmech.detection.calibration import CalibrationSet, ConformalEnsemble


def build_negative_calibration(risks, first_hash=0, kinds=None):
    kinds = np.full(len(risks), "") if kinds is None else np.array(kinds)
    return CalibrationSet(
        row_hashes=first_hash + np.arange(len(risks)),
        risks=np.array(risks),
        labels=np.zeros(len(risks), dtype=int),
        kinds=kinds,
    )


def test_single_detector_flags_above_conformal_quantile():
    ensemble = ConformalEnsemble([build_negative_calibration(range(1, 100))], fpr=0.05)
    assert [ensemble.compute_votes([risk], [""])[0] for risk in (95, 95.1, None)] == [False, True, False]
    assert not ConformalEnsemble([build_negative_calibration([1] * 99)], fpr=0.05).compute_votes([1], [""])[0]
    assert not ConformalEnsemble([build_negative_calibration(range(22))], 0.042).has_enough_negatives
    assert ConformalEnsemble([build_negative_calibration(range(23))], 0.042).has_enough_negatives


def test_ensemble_uses_per_kind_threshold_with_enough_negatives():
    kinds = ["fact"] * 20 + ["story"] * 20 + ["rare"]
    calibration = build_negative_calibration([*range(20), *range(100, 120), 0], kinds=kinds)
    ensemble = ConformalEnsemble([calibration], fpr=0.05)
    votes = [ensemble.compute_votes([50], [kind])[0] for kind in ("fact", "story", "rare", "new")]
    assert votes == [True, False, False, False]


@pytest.mark.parametrize("has_common_rows", [True, False])
@pytest.mark.parametrize(("min_votes", "correlation"), [(1, 0), (2, 0), (2, 3), (3, 1)])
def test_ensemble_bounds_false_positive_rate(min_votes, correlation, has_common_rows):
    rng = np.random.default_rng(0)
    calibration_risks, test_risks = rng.normal(size=(2, 3, 3000)) + correlation * rng.normal(size=(2, 1, 3000))
    ensemble = ConformalEnsemble(
        [
            build_negative_calibration(risks, 0 if has_common_rows else 3000 * index)
            for index, risks in enumerate(calibration_risks)
        ],
        0.1,
        min_votes,
    )
    rate = np.mean([sum(ensemble.compute_votes(risks, [""] * 3)) >= min_votes for risks in test_risks.T])
    assert (0.08 if has_common_rows else 0) <= rate < 0.12
