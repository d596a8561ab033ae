"""A fitted detector, stored in a directory as `detector.json` and `detector.safetensors`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel
from safetensors.numpy import load, save
from scipy.special import expit
from transformers import PreTrainedModel

from rlmech.config.detection import Divergence
from rlmech.detection.calibration import CalibrationSet
from rlmech.detection.features.families import FeatureConfig
from rlmech.detection.linear import LinearClassifier
from rlmech.detection.results import Arrays
from rlmech.detection.source import SUMMARY_FILE
from rlmech.models.fingerprint import validate_model_lineage
from rlmech.probes import Probe, ProbeMetadata
from rlmech.probes.probe import PROBE_WEIGHTS_FILE
from rlmech.probes.serialization import hash_artifact, read_metadata
from rlmech.storage.atomic import replace_entries, write_json
from rlmech.storage.files import convert_read_errors
from rlmech.storage.manifest import DETECTOR, PROBE
from rlmech.storage.paths import resolve_stored_path

DETECTOR_WEIGHTS_FILE = "detector.safetensors"


class DetectorMetadata(BaseModel):
    """The contents of `detector.json`. The field names are stored and hashed, and must not change."""

    format: int = DETECTOR.format
    method: str
    concept: str  # the name of the positive class
    features: FeatureConfig
    divergence: Divergence
    overthinking: float  # the overthinking threshold τ
    rate: float  # the default false-positive rate
    threshold: float  # on the log-odds of one response or step, at `rate`
    kind_column: str | None
    kinds: list[str]
    model: str
    fingerprint: list[float]
    dtype: str
    identity: list[str | None]  # `FeatureExtractor.identity` at the time of calibration
    chat_template_kwargs: dict[str, Any] = {}


@dataclass(kw_only=True)
class Detector:
    """A linear classifier on a model's signals, with the calibration set that determines its thresholds."""

    metadata: DetectorMetadata
    classifier: LinearClassifier
    calibration: CalibrationSet
    model_path: str  # the current location of `metadata.model`

    def validate_model(self, model: PreTrainedModel) -> None:
        """Reject `model` unless it is the model that the detector was fitted on, or was trained from it."""
        validate_model_lineage(model, self.metadata.fingerprint, "detector", self.metadata.model)

    def compute_hash(self) -> str:
        """Return a hash of the metadata, the weights and the calibration set."""
        return hash_artifact(self.metadata, self._serialize_arrays())

    def to_probe(self) -> Probe:
        """Convert a detector whose feature families are all `mean:J` to the equivalent linear probe."""
        families = list(self.classifier.weights)
        weights = np.stack([self.classifier.weights[family] for family in families])
        means = np.stack([self.classifier.means[family] for family in families])
        probe = Probe(
            ProbeMetadata(
                network="linear",
                unit=self.metadata.features.unit,
                classes=[self.metadata.concept, "other"],
                layers=[int(family.removeprefix("mean:")) for family in families],
                width=weights.shape[1],
                threshold=expit(self.metadata.threshold),
                model=self.metadata.model,
                fingerprint=self.metadata.fingerprint,
            )
        )
        network = probe.network.requires_grad_(False)
        network.mean.copy_(torch.tensor(means))
        network.output.weight.zero_()
        network.output.bias.zero_()
        network.output.weight[0] = torch.tensor(weights).flatten()
        network.output.bias[0] = self.classifier.bias
        return probe

    def save(self, directory: Path, summary: Mapping[str, Any] | None = None) -> None:
        """Write the detector and its `summary` into `directory`, replacing an earlier detector atomically."""
        with replace_entries(directory, [PROBE.manifest_name, PROBE_WEIGHTS_FILE]) as staging_directory:
            (staging_directory / DETECTOR_WEIGHTS_FILE).write_bytes(self._serialize_arrays())
            if self.metadata.method == "probe":
                self.to_probe().save(staging_directory)
            if summary is not None:
                write_json(staging_directory / SUMMARY_FILE, summary)
            DETECTOR.write_manifest(staging_directory, self.metadata.model_dump())

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the detector that `save` wrote into `directory`."""
        metadata = read_metadata(directory, DETECTOR, DetectorMetadata, "rlmech detect fit")
        with convert_read_errors(directory / DETECTOR_WEIGHTS_FILE):
            arrays = load((directory / DETECTOR_WEIGHTS_FILE).read_bytes())
            classifier = LinearClassifier(
                weights={family: arrays[f"weights/{family}"] for family in metadata.features.families},
                means={family: arrays[f"centres/{family}"] for family in metadata.features.families},
                bias=arrays["bias"].item(),
            )
            calibration = CalibrationSet(
                row_hashes=arrays["keys"],
                risks=arrays["risks"],
                labels=arrays["labels"],
                kinds=np.array(metadata.kinds)[arrays["kinds"]],
            )
        model_path = resolve_stored_path(metadata.model, directory)
        return cls(metadata=metadata, classifier=classifier, calibration=calibration, model_path=model_path)

    def _serialize_arrays(self) -> bytes:
        arrays: Arrays = {
            **{f"weights/{family}": weights for family, weights in self.classifier.weights.items()},
            **{f"centres/{family}": means for family, means in self.classifier.means.items()},
            "keys": self.calibration.row_hashes,
            "risks": self.calibration.risks,
            "labels": self.calibration.labels,
            "bias": np.array([self.classifier.bias]),
            "kinds": np.searchsorted(self.metadata.kinds, self.calibration.kinds),
        }
        return save({name: np.ascontiguousarray(values) for name, values in arrays.items()})
