"""The saved models of a run directory. A checkpoint is complete once its manifest, which is written last, exists."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

from rlmech.storage.atomic import finish_replacement, sync_path
from rlmech.storage.files import DamagedFileError, convert_read_errors, read_json, validate_file
from rlmech.storage.manifest import CHECKPOINT
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

_TRAINING_STATE_PATTERNS = ("*.pt", "*.pth", "trainer_state.json", "reference.safetensors", "latest")


def write_completion_marker(directory: Path, step: int, **state: Any) -> None:
    """Flush the files in `directory` and then write its manifest, so that it never marks an incomplete checkpoint."""
    for path in directory.rglob("*"):
        sync_path(path)
    CHECKPOINT.write_manifest(directory, {"step": step, **state})
    sync_path(directory)


def read_checkpoint_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest of a model that rlmech saved, or an empty mapping for any other directory or a hub id."""
    return CHECKPOINT.read_manifest(directory) if CHECKPOINT.exists_in(directory) else {}


def delete_checkpoint(directory: Path) -> None:
    """Delete the manifest first, so that a partly deleted checkpoint is not treated as complete."""
    (directory / CHECKPOINT.manifest_name).unlink(missing_ok=True)
    shutil.rmtree(directory, ignore_errors=True)


def validate_saved_model(directory: Path, *, for_resume: bool = False) -> None:
    """Raise `DamagedFileError` for a truncated file in `directory`. Training state counts only `for_resume`."""
    paths = sorted(directory.rglob("[!.]*") if for_resume else directory.glob("[!.]*"))
    for path in paths:
        is_training_state = any(path.match(pattern) for pattern in _TRAINING_STATE_PATTERNS)
        is_model_file = path.suffix in (".json", ".safetensors", ".jinja")
        if path.is_file() and (for_resume if is_training_state else is_model_file):
            validate_file(path)
    if (index_path := directory / "model.safetensors.index.json").exists():
        with convert_read_errors(index_path):
            for shard_name in set(read_json(index_path)["weight_map"].values()):
                validate_file(directory / shard_name)
    if for_resume:
        validate_file(directory / "trainer_state.json")
    if CHECKPOINT.exists_in(directory) and not any(directory.glob("*model*.safetensors")):
        raise DamagedFileError(directory, "its weight files are missing")


def list_checkpoints(run_directory: Path) -> list[tuple[int, Path]]:
    """Return the step and directory of each checkpoint that has a manifest, oldest first, without opening its files."""
    directories = (path.parent for path in run_directory.glob(f"checkpoint-*/{CHECKPOINT.manifest_name}"))
    return sorted((int(step), path) for path in directories if (step := path.name.partition("-")[2]).isdecimal())


def find_intact_checkpoint(run_directory: Path, *, for_resume: bool = False) -> tuple[int, Path] | None:
    """Return the step and directory of the newest undamaged checkpoint, or None if the run has no checkpoint.

    Each damaged one is logged as a warning. If all are damaged, the newest one's error is raised.
    """
    errors = []
    for step, directory in reversed(list_checkpoints(run_directory)):
        try:
            validate_saved_model(directory, for_resume=for_resume)
        except DamagedFileError as error:
            errors.append(error)
            continue
        for skipped_error in errors:
            logger.warning("%s, so %s is used.", skipped_error.summary, directory)
        return step, directory
    if errors:
        raise errors[0]
    return None


def read_final_step(run_directory: Path) -> int | None:
    """Return the step of `final/`, or None if the run has none, or has a checkpoint to replace a damaged one."""
    finish_replacement(run_directory)
    directory = run_directory / "final"
    if not CHECKPOINT.exists_in(directory):
        return None
    try:
        validate_saved_model(directory)
        with convert_read_errors(directory / CHECKPOINT.manifest_name):
            return CHECKPOINT.read_manifest(directory)["step"]
    except DamagedFileError as error:
        if not list_checkpoints(run_directory):
            raise
        logger.warning("%s, so the run's checkpoints are used.", error.summary)
        return None


def has_saved_model(run_directory: Path) -> bool:
    """Return whether the run has a checkpoint or a final model."""
    return bool(list_checkpoints(run_directory)) or (run_directory / "final").exists()


def hash_weight_files(directory: Path) -> str | None:
    """Return a hash of the safetensors files in a model directory, or None if it has none."""
    paths = sorted(directory.glob("*.safetensors"))
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16] if paths else None
