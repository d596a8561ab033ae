"""Conformal calibration: from risks to flags at a given false-positive rate, for one detector or an ensemble.

A row's p-value is the fraction of negative calibration rows whose risk is at least as high.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmech.config.detection import DEFAULT_FALSE_POSITIVE_RATE
from rlmech.errors import UserError
from rlmech.signals.entropy_spikes import Floats
from rlmech.statistics.bootstrap import compute_conformal_threshold


def compute_min_negative_count(fpr: float) -> int:
    """Return the number of negative calibration rows that is needed to guarantee the false-positive rate `fpr`.

    >>> compute_min_negative_count(0.042)
    23
    """
    return ceil(1 / fpr - 1 - 1e-9)


@dataclass(kw_only=True)
class CalibrationSet:
    """Labeled responses with their out-of-fold risks. Each array has shape (num_responses,)."""

    row_hashes: NDArray[Any]  # identify the rows that several detectors were fitted on
    risks: Floats
    labels: NDArray[Any]
    kinds: NDArray[Any]  # the value of the `--kind` column

    @cached_property
    def negative_risks(self) -> Floats:
        """The risks of the negative rows, in ascending order."""
        return np.sort(self.risks[self.labels == 0])

    @cached_property
    def _negative_risks_by_kind(self) -> dict[str, Floats]:
        return {kind: np.sort(self.risks[(self.labels == 0) & (self.kinds == kind)]) for kind in set(self.kinds)}

    def compute_p_value(self, risk: float, kind: str, fpr: float, *, is_calibration_negative: bool = False) -> float:
        """Compute the conformal p-value of a row.

        Args:
            risk: The row's log-odds.
            kind: Selects the negative rows to compare with. All are used if it has too few to guarantee `fpr`.
            fpr: The false-positive rate.
            is_calibration_negative: Whether the row is itself one of those negative rows, and so already counted.
        """
        reference_risks = self._negative_risks_by_kind.get(kind, self.negative_risks)
        if len(reference_risks) < compute_min_negative_count(fpr):
            reference_risks = self.negative_risks
        row_count = len(reference_risks) + (0 if is_calibration_negative else 1)
        return float(row_count - np.searchsorted(reference_risks, risk)) / row_count

    def compute_calibration_p_values(self, label: int, fpr: float) -> dict[int, float]:
        """Compute the p-value of each calibration row that has `label`, by row hash."""
        mask = self.labels == label
        rows = zip(self.row_hashes[mask].tolist(), self.risks[mask], self.kinds[mask], strict=True)
        return {
            row_hash: self.compute_p_value(risk, kind, fpr, is_calibration_negative=label == 0)
            for row_hash, risk, kind in rows
        }


class ConformalEnsemble:
    """Flags a row if at least `min_votes` detectors do, with a false-positive rate of at most `fpr`.

    The guarantee is for negative rows from the distribution of the calibration sets. Each detector flags a row whose
    p-value is below `p_value_threshold`. At fpr × min_votes / num_detectors, it holds for any dependence between the
    detectors (Markov's inequality). If they were fitted on the same rows, a higher threshold is calibrated on those.
    """

    def __init__(self, calibration_sets: Sequence[CalibrationSet], fpr: float, min_votes: int | None = None) -> None:
        detector_count = len(calibration_sets)
        self.calibration_sets = calibration_sets
        self.fpr = fpr
        self.min_votes = detector_count // 2 + 1 if min_votes is None else min_votes
        if not 0 < fpr < 1:
            raise UserError(
                f"--fpr must be a fraction between 0 and 1, such as {DEFAULT_FALSE_POSITIVE_RATE}, not {fpr}."
            )
        if not 1 <= self.min_votes <= detector_count:
            raise UserError(f"--votes must be from 1 to {detector_count}, the number of detectors.")
        self._detector_fpr = fpr * self.min_votes / detector_count
        self.p_value_threshold = self._detector_fpr + 1e-12
        if detector_count > 1:
            p_values = self._compute_ensemble_p_values(label=0)
            if len(p_values) >= compute_min_negative_count(fpr):
                self.p_value_threshold = max(self.p_value_threshold, -compute_conformal_threshold(-p_values, fpr))

    @cached_property
    def has_enough_negatives(self) -> bool:
        """Whether `min_votes` detectors have enough negative rows for a p-value below `p_value_threshold`."""
        min_p_values = [1 / (count + 1) for count in self._negative_counts]
        return sum(p_value < self.p_value_threshold for p_value in min_p_values) >= self.min_votes

    def describe_sample_size_requirement(self) -> str:
        """Return a sentence with the required and the actual number of negative rows, for messages."""
        return (
            f"A false-positive rate of {self.fpr} requires {compute_min_negative_count(self._detector_fpr)} negative "
            f"rows in a detector's fit, not {min(self._negative_counts)}."
        )

    def estimate_recall(self) -> float | None:
        """Return the recall on the positive rows that all detectors were fitted on, or None if there are none."""
        p_values = self._compute_ensemble_p_values(label=1)
        return float((p_values < self.p_value_threshold).mean()) if len(p_values) else None

    def compute_votes(self, risks: Sequence[float | None], kinds: Sequence[str]) -> list[bool]:
        """Return whether each detector flags a row, given its risk (None if unscored) and kind for each detector."""
        return [
            risk is not None and calibration.compute_p_value(risk, kind, self._detector_fpr) < self.p_value_threshold
            for calibration, risk, kind in zip(self.calibration_sets, risks, kinds, strict=True)
        ]

    @property
    def _negative_counts(self) -> list[int]:
        return [len(calibration.negative_risks) for calibration in self.calibration_sets]

    def _compute_ensemble_p_values(self, label: int) -> Floats:
        """Return the `min_votes`-th smallest p-value of each row that has `label` in every calibration set."""
        p_values_by_detector = [
            calibration.compute_calibration_p_values(label, self._detector_fpr) for calibration in self.calibration_sets
        ]
        common_hashes = reduce(set.intersection, map(set, p_values_by_detector))
        return np.array(
            [
                sorted(p_values[row_hash] for p_values in p_values_by_detector)[self.min_votes - 1]
                for row_hash in common_hashes
            ]
        )
