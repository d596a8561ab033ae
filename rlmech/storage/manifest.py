"""The kinds of artifact that rlmech stores. Each has a manifest with its kind, its own format number and settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from rlmech.errors import UserError
from rlmech.storage.atomic import finish_replacement, write_json
from rlmech.storage.files import convert_read_errors, read_json


@dataclass(frozen=True)
class ArtifactKind:
    """A kind of stored directory.

    Attributes:
        name: The manifest's `kind`.
        format: The format that this version writes. It reads every earlier one.
        manifest_name: The entry whose presence identifies a directory of this kind.
        file_patterns: The other files that belong to it, which no command's output may replace.
    """

    name: str
    format: int
    manifest_name: str
    file_patterns: tuple[str, ...] = ()

    @property
    def header(self) -> dict[str, Any]:
        """The first fields of a manifest."""
        return {"kind": self.name, "format": self.format}

    def validate_header(self, manifest: Mapping[str, Any], path: Path) -> None:
        """Reject the `manifest` read from `path` if it has another kind or a later format. Format 1 has no `kind`."""
        with convert_read_errors(path):
            if manifest.get("kind", self.name) != self.name:
                raise UserError(f"{path} has the kind {manifest['kind']!r}, and {self.name!r} is expected.")
            if manifest["format"] > self.format:
                raise UserError(
                    f"{path} has format {manifest['format']}, and this rlmech reads up to {self.format}. "
                    "Upgrade rlmech."
                )

    def read_manifest(self, directory: Path) -> dict[str, Any]:
        """Read and validate the JSON manifest in `directory`."""
        finish_replacement(directory)
        manifest = read_json(directory / self.manifest_name)
        self.validate_header(manifest, directory / self.manifest_name)
        return manifest

    def write_manifest(self, directory: Path, fields: Mapping[str, Any]) -> None:
        """Write the JSON manifest in `directory`: the header, then `fields`."""
        write_json(directory / self.manifest_name, {**self.header, **fields})

    def exists_in(self, directory: Path) -> bool:
        """Return whether `directory` holds an artifact of this kind."""
        finish_replacement(directory)
        return (directory / self.manifest_name).exists()

    def owns_file(self, relative_path: Path) -> bool:
        """Return whether `relative_path`, inside a directory of this kind, is one of the artifact's files."""
        return any(fnmatch(relative_path.as_posix(), pattern) for pattern in (self.manifest_name, *self.file_patterns))


_MODEL_FILES: tuple[str, ...] = (
    "*config.json",
    "*.index.json",
    "*token*.json",
    "vocab.json",
    "chat_template.*",
    "trainer_state.json",
    "rlmech_model.json",
)
_RESULT_FILES = ("summary.json", "report.html")

RLFR_RUN = ArtifactKind("RLFR run", 1, "stages", (*_RESULT_FILES, "stages/*", "labels/*", "eval/*", "activations/*"))
EVALUATION = ArtifactKind("evaluation", 2, "evaluation.json", ("summary.json", "*samples.jsonl", "progress/*"))
DETECTOR = ArtifactKind("detector", 2, "detector.json", ("summary.json", "probe.json"))
PROBE = ArtifactKind("probe", 1, "probe.json")
PROBE_SET = ArtifactKind("set of RLFR probes", 2, "monitor.json")
CHECKPOINT = ArtifactKind("checkpoint", 2, "rlmech.json", _MODEL_FILES)
MODEL = ArtifactKind("model", 1, "config.json", _MODEL_FILES)
ADAPTER = ArtifactKind("adapter", 1, "adapter_config.json", _MODEL_FILES)
RUN = ArtifactKind("run", 2, "config.yaml", (*_RESULT_FILES, "metrics.jsonl", "training_prompts.json", "rollouts/*"))
PRUNING = ArtifactKind("pruned data set", 2, "removed.jsonl", ("summary.json", "kept.jsonl", "unscored.jsonl"))
KINDS = (RLFR_RUN, EVALUATION, DETECTOR, PROBE, PROBE_SET, CHECKPOINT, MODEL, ADAPTER, RUN, PRUNING)


def identify_directory(directory: Path) -> ArtifactKind | None:
    """Return the kind of artifact that `directory` holds, or None.

    A user's project may have a `config.yaml`, a `config.json` or a `stages` of its own, so those kinds also require
    a file that matches one of their `required_patterns`.
    """
    required_patterns = {
        RUN: ("training_prompts.json", "rollouts/step-*.jsonl", "checkpoint-*/rlmech.json", "final/rlmech.json"),
        MODEL: ("*.safetensors", "pytorch_model*.bin"),
        RLFR_RUN: ("stages/responses.json",),
    }
    for kind in KINDS:
        paths = (path for pattern in required_patterns.get(kind, ("*",)) for path in directory.glob(pattern))
        if (directory / kind.manifest_name).exists() and any(paths):
            return kind
    return None
