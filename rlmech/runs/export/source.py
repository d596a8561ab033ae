"""The saved model to export, and its run's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlmech.errors import UserError
from rlmech.models.loading import load_model, read_model_config
from rlmech.models.metadata import find_run_directory, read_base_model, read_run_config, resolve_model
from rlmech.storage.checkpoints import read_checkpoint_manifest
from rlmech.storage.files import convert_read_errors, read_json
from rlmech.storage.manifest import ADAPTER, CHECKPOINT, RUN


@dataclass(frozen=True, kw_only=True)
class ExportSource:
    """A checkpoint or a final model, and its run."""

    directory: Path
    run_directory: Path
    run_config: Mapping[str, Any]
    step: int
    dtype: str  # that it was trained in

    @property
    def is_adapter(self) -> bool:
        """Whether the run trained an adapter, and not every weight."""
        return ADAPTER.exists_in(self.directory)

    def get_stop_token_ids(self) -> list[int]:
        """Return the ids that end a response in the run's `generation_kwargs`, under transformers' key or vLLM's."""
        kwargs = self.run_config.get("trainer", {}).get("generation_kwargs") or {}
        values = [kwargs.get(key) for key in ("eos_token_id", "stop_token_ids")]
        token_ids = chain.from_iterable(value if isinstance(value, list) else [value] for value in values)
        return [token_id for token_id in token_ids if isinstance(token_id, int)]

    def load_policy(self, dtype: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        """Load the saved model and its tokenizer on the CPU, since a float32 copy may not fit the GPU."""
        return load_model(str(self.directory), dtype, device_map="cpu")

    def find_base_model(self) -> tuple[str, str | None]:
        """Return the base model's hub id or absolute path, and its commit if that is known."""
        if self.is_adapter:
            model_source = read_model_config(str(self.directory))
            return model_source.base, model_source.base_kwargs["revision"]
        name = read_base_model(self.run_directory)
        if (adapter_path := Path(name, ADAPTER.manifest_name)).is_file():  # it was merged before training
            adapter_config = read_json(adapter_path)
            return adapter_config["base_model_name_or_path"], adapter_config.get("revision")
        return name, self.run_config["provenance"].get("revision")


def resolve_source(path: Path) -> ExportSource:
    """Return the checkpoint `path`, or the newest saved model of the run or RLFR run `path`."""
    if not path.is_dir():
        raise UserError(f"{path} is not a directory. Pass a run directory or one of its checkpoints.")
    directory = Path(resolve_model(str(path)))
    run_directory = find_run_directory(directory)
    if run_directory is None or not CHECKPOINT.exists_in(directory):
        raise UserError(f"{path} is neither a trained run nor a complete checkpoint inside its run directory.")
    run_config = read_run_config(run_directory)
    with convert_read_errors(run_directory / RUN.manifest_name):
        dtype = run_config["provenance"]["dtype"]
    with convert_read_errors(directory / CHECKPOINT.manifest_name):
        step = read_checkpoint_manifest(directory)["step"]
    return ExportSource(directory=directory, run_directory=run_directory, run_config=run_config, step=step, dtype=dtype)
