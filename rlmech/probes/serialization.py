"""The storage logic that probes and detectors share. Both are JSON metadata and a safetensors file, with no pickle."""

import hashlib
from pathlib import Path

from pydantic import BaseModel

from rlmech.errors import UserError
from rlmech.storage.files import convert_read_errors
from rlmech.storage.manifest import ArtifactKind


def read_metadata[T: BaseModel](directory: Path, kind: ArtifactKind, schema: type[T], fit_command: str) -> T:
    """Read the manifest of the `kind` of artifact in `directory`, and validate it against `schema`.

    Raises:
        UserError: If the manifest is damaged or missing. In the second case the message suggests `fit_command`.
    """
    if not kind.exists_in(directory):
        raise UserError(
            f"{directory} holds no {kind.name}: {kind.manifest_name} is missing. Fit one with `{fit_command}`."
        )
    with convert_read_errors(directory / kind.manifest_name):
        return schema.model_validate(kind.read_manifest(directory))


def hash_artifact(metadata: BaseModel, serialized_weights: bytes) -> str:
    """Return the hash that identifies a probe or detector in cache keys and checkpoints."""
    return hashlib.sha256(metadata.model_dump_json().encode() + serialized_weights).hexdigest()[:16]
