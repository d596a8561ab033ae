"""Reads and writes a saved model's metadata: how its base model was loaded, and its generation settings."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from rlmech.errors import UserError
from rlmech.storage.atomic import write_json
from rlmech.storage.checkpoints import find_intact_checkpoint, has_saved_model, list_checkpoints, read_final_step
from rlmech.storage.files import DamagedFileError, convert_read_errors, read_json, read_yaml
from rlmech.storage.manifest import ADAPTER, CHECKPOINT, RLFR_RUN, RUN, ArtifactKind
from rlmech.storage.paths import resolve_stored_path
from rlmech.text.stop_strings import get_stop_strings
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

MODEL_METADATA = ArtifactKind("model metadata", 1, "rlmech_model.json")


class GenerationSettings(NamedTuple):
    """The settings of a run that also apply when its model is evaluated."""

    chat_template_kwargs: dict[str, Any]
    stop_strings: list[str]


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """The content of `rlmech_model.json`. The `base_*` fields are empty for a fully fine-tuned model.

    Attributes:
        base_model: A hub id or an absolute path.
        base_revision: The commit of a hub model.
        base_hash: The hash of the base model's weight files.
        base_init_kwargs: The arguments of `from_pretrained` that affect the weights, such as `quantization_config`.
    """

    base_model: str | None = None
    base_revision: str | None = None
    base_hash: str | None = None
    base_init_kwargs: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    stop_strings: list[str] = field(default_factory=list)

    def save(self, directory: Path) -> None:
        """Write the metadata beside a saved model, and pin the base in `adapter_config.json`, where PEFT reads it."""
        MODEL_METADATA.write_manifest(directory, asdict(self))
        if self.base_model and (path := directory / ADAPTER.manifest_name).exists():
            pinned_base = {"base_model_name_or_path": self.base_model, "revision": self.base_revision}
            write_json(path, read_json(path) | pinned_base)


def resolve_absolute_name(name: str) -> str:
    """Return a model's name in a form that is valid in any working directory."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def resolve_model(name: str) -> str:
    """Return a run directory's `final/`, or else its newest intact checkpoint. Any other `name` is unchanged."""
    run_directory = _get_training_directory(Path(name))
    if not (run_directory / RUN.manifest_name).exists() or any(run_directory.glob("*config.json")):
        return name
    final_step = read_final_step(run_directory)
    if final_step is not None and all(step <= final_step for step, _ in list_checkpoints(run_directory)):
        return str(run_directory / "final")
    if (checkpoint := find_intact_checkpoint(run_directory)) is None:
        raise UserError(
            f"The run in {run_directory} has no complete checkpoint yet. Train it until the first checkpoint is saved."
        )
    _, checkpoint_directory = checkpoint
    logger.warning("The run is unfinished: using %s.", checkpoint_directory)
    return str(checkpoint_directory)


def read_generation_settings(name: str | Path) -> GenerationSettings:
    """Return the settings that a local run, checkpoint or saved model was trained with. Other names have none."""
    directory = _get_training_directory(Path(name))
    # A run's saved models hold the resolved values, where its config may hold references to the environment.
    for candidate in [directory / "final", *(path for _, path in reversed(list_checkpoints(directory)))]:
        if (candidate / MODEL_METADATA.manifest_name).exists():
            with suppress(DamagedFileError):  # `resolve_model` reports it, and every saved model has the same settings
                metadata = read_model_metadata(candidate)
                break
    else:
        metadata = read_model_metadata(directory)
    return GenerationSettings(metadata.chat_template_kwargs, metadata.stop_strings)


def read_model_metadata(directory: Path) -> ModelMetadata:
    """Read a saved model's metadata. For a run, or a format-1 checkpoint, it is derived from the run's config."""
    if (path := directory / MODEL_METADATA.manifest_name).exists():
        manifest = MODEL_METADATA.read_manifest(directory)
        with convert_read_errors(path):
            return ModelMetadata(**{entry.name: manifest[entry.name] for entry in fields(ModelMetadata)})
    trainer = read_run_config(directory).get("trainer") or {}
    return ModelMetadata(
        base_init_kwargs=trainer.get("model_init_kwargs") or {},
        chat_template_kwargs=trainer.get("chat_template_kwargs") or {},
        stop_strings=get_stop_strings(trainer.get("generation_kwargs")),
    )


def read_run_config(directory: Path) -> Mapping[str, Any]:
    """Return the saved config of the run that `directory` is, or is a checkpoint of, or else an empty mapping."""
    run_directory = find_run_directory(directory)
    return read_yaml(run_directory / RUN.manifest_name) if run_directory else {}


def find_run_directory(name: str | Path) -> Path | None:
    """Return the training run that `name` is, contains (an RLFR run) or is a checkpoint of, or None."""
    directory = _get_training_directory(Path(name))
    if (directory / CHECKPOINT.manifest_name).exists():
        directory = directory.resolve().parent
    path = directory / RUN.manifest_name
    if not path.is_file():
        return None
    if b"\nprovenance:" in b"\n" + path.read_bytes():
        return directory
    if (directory / "rollouts").is_dir() and has_saved_model(directory):
        raise DamagedFileError(path, "it lacks 'provenance'")
    return None  # a model or a project may have a config.yaml of another kind


def read_base_model(run_directory: Path) -> str:
    """Return the hub id or current path of the model that the run started from."""
    if not (path := run_directory / RUN.manifest_name).exists():
        raise UserError(f"{run_directory} is not a run directory: it has no {RUN.manifest_name}.")
    with convert_read_errors(path):
        return resolve_stored_path(read_yaml(path)["provenance"]["base_model"], run_directory)


def _get_training_directory(directory: Path) -> Path:
    """Return the `train/` subdirectory of an RLFR run, or else `directory`."""
    return directory / "train" if (directory / RLFR_RUN.manifest_name).is_dir() else directory
