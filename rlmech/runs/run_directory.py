"""A run directory: its files, and the step from which a config resumes it."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmech.config.run import Config
from rlmech.config.yaml_syntax import format_config
from rlmech.errors import UserError
from rlmech.runs.comparison import describe_changes
from rlmech.storage.atomic import replace_entries, write_json, write_text
from rlmech.storage.checkpoints import delete_checkpoint, find_intact_checkpoint, list_checkpoints, read_final_step
from rlmech.storage.files import DamagedFileError, convert_read_errors, read_json, read_json_lines, read_yaml
from rlmech.storage.locks import lock_directory
from rlmech.storage.manifest import CHECKPOINT, RUN
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

PROMPT_HASHES_NAME = "training_prompts.json"
LOG_NAME = "train.log"
_INITIAL_FILE_NAMES = {"config.yaml", "summary.json", LOG_NAME, PROMPT_HASHES_NAME}


@dataclass(frozen=True, kw_only=True)
class ResumePoint:
    """The state from which a run resumes."""

    step: int
    checkpoint: Path | None = None  # None at step 0 and for a finished run
    is_finished: bool = False


class RunDirectory:
    """The files of one training run under `path`. Only the main rank uses its methods."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / RUN.manifest_name
        self.metrics_path = path / "metrics.jsonl"
        self.summary_path = path / "summary.json"
        self.log_path = path / LOG_NAME
        self.rollouts_directory = path / "rollouts"
        self.final_directory = path / "final"

    def get_rollouts_path(self, step: int) -> Path:
        """Return the file for the rollouts of training step `step`."""
        return self.rollouts_directory / f"step-{step:06d}.jsonl"

    def read_saved_config(self) -> dict[str, Any]:
        """Return the content of config.yaml, or an empty mapping if the run has no completed training step."""
        if self.path.is_file():
            raise UserError(f"`trainer.output_dir` is {self.path}, which is a file. Set it to a directory.")
        names = {entry.name for entry in self.path.glob("[!.]*") if entry.is_file() or any(entry.iterdir())}
        if not names:
            return {}
        try:
            saved_config = read_yaml(self.config_path)
            with convert_read_errors(self.config_path):
                RUN.validate_header(saved_config["provenance"], self.config_path)
                if not saved_config["provenance"]["versions"]["accelerate"]:  # the file's last value
                    raise DamagedFileError(self.config_path, "its last line is incomplete")
        except DamagedFileError:
            has_checkpoint = list_checkpoints(self.path) or CHECKPOINT.exists_in(self.final_directory)
            if has_checkpoint or PROMPT_HASHES_NAME in names:
                raise
            raise UserError(
                f"{self.path} holds files that are not an rlmech run. Choose another `trainer.output_dir`."
            ) from None
        return {} if names <= _INITIAL_FILE_NAMES else saved_config

    def validate_config(self, config: Config, values: Mapping[str, Any]) -> dict[str, Any]:
        """Reject a directory with contents other than the run of `config`, and return its saved config.

        `values` are the config's resolved values. `provenance` is compared only if they have it.
        """
        if saved_config := self.read_saved_config():
            with convert_read_errors(self.config_path):
                changes = describe_changes(saved_config, config, values)
            if changes:
                raise UserError(
                    f"{self.path} holds a different run: {'; '.join(changes[:5])}. Revert that, or choose another "
                    "`trainer.output_dir`."
                )
        return saved_config

    def validate_unlocked(self) -> None:
        """Reject a locked directory before a model is loaded, which could make the lock's holder run out of memory."""
        if self.path.is_dir():
            with lock_directory(self.path):
                pass

    def prepare_for_resume(self, config: Config, values: Mapping[str, Any], last_step: int) -> ResumePoint:
        """Roll the directory back to its latest intact checkpoint, and write config.yaml. A finished run is unchanged.

        Args:
            config: The config to run.
            values: Its resolved values, with `provenance`.
            last_step: The step at which `config` ends.
        """
        self.validate_config(config, values)
        latest_checkpoint_step = max((step for step, _ in list_checkpoints(self.path)), default=0)
        final_step = read_final_step(self.path) or 0
        reached_step = max(latest_checkpoint_step, final_step)
        if last_step < reached_step:
            raise UserError(f"{self.path} has reached step {reached_step}; this config ends at {last_step}.")
        if final_step == last_step:
            return ResumePoint(step=final_step, is_finished=True)
        if final_step > latest_checkpoint_step:
            raise UserError(f"{self.path} has no checkpoint of its last step, so it cannot be trained further.")
        step, checkpoint = find_intact_checkpoint(self.path, for_resume=True) or (0, None)
        self._roll_back_to_step(step)
        write_text(self.config_path, format_config(export_run_config(config, values)))
        return ResumePoint(step=step, checkpoint=checkpoint)

    def _roll_back_to_step(self, step: int) -> None:
        """Delete the metrics, rollouts and checkpoints after `step`, and every incomplete checkpoint."""
        if self.metrics_path.exists():
            rows = [row for row in self.read_metrics() if row["step"] <= step]
            write_text(self.metrics_path, "".join(json.dumps(row) + "\n" for row in rows))
        for path in self.path.glob("checkpoint-*"):
            match = re.fullmatch(r"checkpoint-(\d+)", path.name)
            if match and (int(match[1]) > step or not CHECKPOINT.exists_in(path)):
                delete_checkpoint(path)
        for path in self.rollouts_directory.glob("step-*.jsonl"):
            match = re.fullmatch(r"step-(\d+)", path.stem)
            if match and int(match[1]) > step:
                path.unlink()
        saved_holdout = self.read_summary().get("holdout", {})
        holdout = {key: value for key, value in saved_holdout.items() if step > 0 and "after" not in key}
        self.write_summary({"holdout": holdout} if holdout else {})

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the rows of metrics.jsonl, without an incomplete last line."""
        rows = list(read_json_lines(self.metrics_path, appended=True)) if self.metrics_path.exists() else []
        if not all(isinstance(row.get("step"), int) for row in rows):
            raise DamagedFileError(self.metrics_path, "a line has no `step`")
        return rows

    def warn_of_missing_metrics(self, step: int, logging_interval: float) -> None:
        """Warn if metrics.jsonl lacks rows of steps up to `step`, which no checkpoint can restore."""
        logged_step = max((row["step"] for row in self.read_metrics()), default=0)
        if 1 <= logging_interval <= step - logged_step:
            logger.warning(
                f"{self.metrics_path} is incomplete: it ends at step {logged_step}, "
                f"and the run has reached step {step}."
            )

    def read_summary(self) -> dict[str, Any]:
        """Return summary.json without its format, or an empty mapping if it must be computed again."""
        try:
            summary = read_json(self.summary_path) if self.summary_path.exists() else {}
        except DamagedFileError as error:
            logger.warning(f"{error.summary}, so it is computed again.")
            return {}
        return {key: value for key, value in summary.items() if key != "format"}

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Write `summary` to summary.json, with the format version."""
        write_json(self.summary_path, {"format": RUN.format, **summary})

    def write_prompt_hashes(self, hashes: Iterable[str]) -> None:
        """Write the training prompts' `hashes`, with which an evaluation detects train-test overlap."""
        write_json(self.path / PROMPT_HASHES_NAME, {"hashes": sorted(set(hashes))})

    def append_to_log(self, content: bytes) -> None:
        """Append `content`, which is formatted log records, to train.log."""
        with self.log_path.open("ab") as file:
            file.write(content)

    def prepare_staging_directory(self) -> Path:
        """Delete the files of an interrupted save, and return the directory in which to save the final model."""
        for path in self.path.glob(".final*"):
            shutil.rmtree(path)
        return self.path / ".final"

    def publish_final_model(self, model_directory: Path) -> None:
        """Replace the run's `final/` atomically with the saved model in `model_directory`."""
        with replace_entries(self.path) as staging_directory:
            model_directory.rename(staging_directory / self.final_directory.name)


def export_run_config(config: Config, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of config.yaml for the resolved `values` of `config`. `provenance` is plain YAML."""
    settings = {key: value for key, value in values.items() if key != "provenance"}
    return config.export_values(settings) | {"provenance": values["provenance"]}
