"""Pins a Hub model to one commit for all stages of a run, also across separate commands."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlmech.models.base_model import find_run_revision, resolve_commit
from rlmech.models.metadata import read_run_config
from rlmech.storage.atomic import write_json
from rlmech.storage.files import read_json


def pin_revision(run_directory: Path, model: str, init_kwargs: Mapping[str, Any]) -> str | None:
    """Return the commit of `model` that the run first used, and record it. A local model has none."""
    if Path(model).is_dir():
        return None
    path = run_directory / "stages" / "revisions.json"
    key = f"{model}@{init_kwargs.get('revision') or 'main'}"
    commits = read_json(path) if path.exists() else {}
    if key not in commits:
        commit = find_run_revision(run_directory / "train", model, init_kwargs)  # format 1 has no such file
        commit = commit or resolve_commit(model, init_kwargs.get("revision"), init_kwargs)
        if not commit:
            return None
        commits[key] = commit
        write_json(path, commits)
    return commits[key]


def select_training_revision(run_directory: Path, commit: str | None) -> str | None:
    """Return `commit`, unless training began without it in its config, which must not change on resume."""
    saved_config = read_run_config(run_directory / "train")
    saved_revision = (saved_config.get("trainer", {}).get("model_init_kwargs") or {}).get("revision")
    return commit if not saved_config or saved_revision == commit else None
