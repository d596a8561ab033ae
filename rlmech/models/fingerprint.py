"""Identifies a model, and the models that it was trained from, by their parameters.

For a sharded model, every rank must make the same calls.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedModel

from rlmech.distributed.zero3_parameters import gather_parameter, get_full_numel
from rlmech.errors import UserError
from rlmech.models.runner import ModelRunner
from rlmech.storage.checkpoints import read_checkpoint_manifest

RELATIVE_TOLERANCE = 0.01  # rounding to bfloat16 changes a value by up to 0.4%
SAMPLES_PER_LAYER = 4


def hash_parameters(model: PreTrainedModel) -> str:
    """Hash the name and the bytes of every parameter of `model`, including adapters."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        digest.update(name.encode())
        digest.update(gather_parameter(parameter).cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def sample_parameters(model: PreTrainedModel) -> list[float]:
    """Return a fingerprint that tolerates a change of dtype: values from each decoder layer's largest base matrix."""
    fingerprint = []
    for layer in ModelRunner(model).layers:
        base_parameters = (parameter for name, parameter in layer.named_parameters() if "lora_" not in name)
        values = gather_parameter(max(base_parameters, key=get_full_numel)).flatten()
        stride = len(values) // SAMPLES_PER_LAYER
        fingerprint += values[::stride][:SAMPLES_PER_LAYER].tolist()
    return fingerprint


def get_lineage(model: PreTrainedModel) -> list[list[float]]:
    """Return the fingerprints of the models that rlmech trained `model` from, followed by its own."""
    ancestors = read_checkpoint_manifest(Path(model.name_or_path)).get("lineage", [])
    return [*ancestors, sample_parameters(model)]


def validate_model_lineage(
    model: PreTrainedModel, fingerprint: Sequence[float], artifact_kind: str, fitted_model_name: str
) -> None:
    """Raise a `UserError` unless `model` is the model that an artifact was fitted on, or was trained from it.

    Args:
        model: The model that the artifact is about to be used with.
        fingerprint: `sample_parameters` of the model that the artifact was fitted on.
        artifact_kind: "probe" or "detector", for the message.
        fitted_model_name: The name of the model that the artifact was fitted on, for the message.
    """
    if not any(are_fingerprints_close(fingerprint, ancestor) for ancestor in get_lineage(model)):
        raise UserError(
            f"This {artifact_kind} was fitted on {fitted_model_name}, and {model.name_or_path or 'this model'} is "
            f"neither that model nor trained from it by rlmech. Use that model, or fit the {artifact_kind} again."
        )


def are_fingerprints_close(expected: Sequence[float], actual: Sequence[float]) -> bool:
    """Return whether two results of `sample_parameters` are equal within `RELATIVE_TOLERANCE`."""
    if len(expected) != len(actual):
        return False
    expected_values = torch.tensor(expected)
    return bool(torch.dist(expected_values, torch.tensor(actual)) <= RELATIVE_TOLERANCE * expected_values.norm())
