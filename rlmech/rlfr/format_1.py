"""Detects a format-1 run in the output directory that its config inherited through `extends`."""

from pathlib import Path

from rlmech.models.metadata import read_run_config
from rlmech.rlfr.context import RlfrContext
from rlmech.rlfr.stage_inputs import diff_inputs, export_inputs
from rlmech.storage.files import read_json


def is_format_1_run(run: RlfrContext, directory: Path) -> bool:
    """Return whether `directory` is in format 1, and has the settings of `run` in every stage that it completed."""
    config = run.config
    records = [read_json(path) for path in directory.glob("stages/*.json")]
    if not records or config.trainer.get("model_init_kwargs") or any("kind" in record for record in records):
        return False
    saved_inputs = {key: value for record in records for key, value in record.get("inputs", {}).items()}
    settings = run.settings.model_dump(include={"interventions", "warmup", "probes"}) | {"lora": config.lora}
    current_inputs = run.response_inputs | run.label_inputs | settings
    changes = diff_inputs(export_inputs(saved_inputs, config), export_inputs(current_inputs, config))
    if any(old is not None and new is not None for old, new in changes.values()):
        return False
    saved_trainer = read_run_config(directory / "train").get("trainer")
    keys = config.trainer.keys() - {"output_dir", "max_steps"}
    return not saved_trainer or all(saved_trainer.get(key) == config.trainer[key] for key in keys)
