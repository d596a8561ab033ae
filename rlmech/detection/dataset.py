"""The training data of a detector: labeled feature arrays, with one example for each response or step."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rlmech.data.columns import Record
from rlmech.detection.calibration import CalibrationSet
from rlmech.detection.labels import UNKNOWN_LABEL, Label, get_unit_labels
from rlmech.detection.results import Arrays
from rlmech.detection.source import get_column_text, hash_prompt, hash_row
from rlmech.signals.entropy_spikes import Floats


class FeatureRow(NamedTuple):
    """A labeled response with the result of `FeatureConfig.compute_values`."""

    record: Record
    label: Label
    arrays: Arrays


@dataclass(kw_only=True)
class FeatureDataset:
    """Arrays whose first axis is the example. The examples of one response are consecutive."""

    features: dict[str, Floats]  # by family, each of shape (num_examples, num_features)
    labels: NDArray[Any]
    response_indices: NDArray[Any]
    row_hashes: NDArray[Any]
    prompt_hashes: NDArray[Any]
    groups: NDArray[Any]  # a group is never split between folds
    kinds: NDArray[Any]

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[FeatureRow],
        families: Sequence[str],
        group_column: str | None = None,
        kind_column: str | None = None,
    ) -> Self:
        """Build the dataset from the examples of `rows` whose label is known.

        Args:
            rows: The labeled responses.
            families: The feature families to keep.
            group_column: The column with each row's group. A row without a value is grouped by its prompt.
            kind_column: The column with each row's kind.
        """
        labels_by_response = [get_unit_labels(row.label, row.arrays["ends"].tolist()) for row in rows]
        for labels in labels_by_response:
            # A response with an unknown step and no positive one may be positive, so it must not set the threshold.
            if labels.min() == UNKNOWN_LABEL and labels.max() < 1:
                labels[:] = UNKNOWN_LABEL
        response_indices = np.repeat(np.arange(len(rows)), [len(labels) for labels in labels_by_response])
        prompt_hashes = [hash_prompt(row.record) for row in rows]
        groups = [
            get_column_text(row.record, group_column) or str(prompt_hash)
            for row, prompt_hash in zip(rows, prompt_hashes, strict=True)
        ]
        dataset = cls(
            features={family: np.concatenate([row.arrays[family] for row in rows]) for family in families},
            labels=np.concatenate(labels_by_response),
            response_indices=response_indices,
            row_hashes=np.array([hash_row(row.record) for row in rows])[response_indices],
            prompt_hashes=np.array(prompt_hashes)[response_indices],
            groups=np.array(groups)[response_indices],
            kinds=np.array([get_column_text(row.record, kind_column) for row in rows])[response_indices],
        )
        return dataset[dataset.labels != UNKNOWN_LABEL]

    def __getitem__(self, mask: NDArray[Any]) -> Self:
        features = {family: values[mask] for family, values in self.features.items()}
        arrays = {field.name: getattr(self, field.name)[mask] for field in fields(self) if field.name != "features"}
        return type(self)(features=features, **arrays)

    @property
    def response_offsets(self) -> NDArray[Any]:
        """The index of each response's first example."""
        return np.unique(self.response_indices, return_index=True)[1]

    def aggregate_by_response(self, risks: Floats) -> CalibrationSet:
        """Reduce the per-example `risks` and labels to the maximum of each response."""
        offsets = self.response_offsets
        return CalibrationSet(
            row_hashes=self.row_hashes[offsets],
            risks=np.maximum.reduceat(risks, offsets),
            labels=np.maximum.reduceat(self.labels, offsets),
            kinds=self.kinds[offsets],
        )
