"""The `provenance` section of a run's config.yaml: model and data fingerprints, batch sizes and versions."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from rlmech.distributed.context import DistributedContext
from rlmech.models.base_model import get_revision
from rlmech.models.fingerprint import hash_parameters
from rlmech.models.metadata import resolve_absolute_name
from rlmech.runs.comparison import hash_reward_files, hash_unsaved_values
from rlmech.runs.inputs import RunInputs, hash_problems
from rlmech.runs.resolution import ResolvedConfig
from rlmech.runs.tools import hash_tool_schemas
from rlmech.storage.manifest import RUN
from rlmech.training.arguments import get_zero_stage
from rlmech.training.trainer import MechGRPOTrainer

_RECORDED_PACKAGES = ("rlmech", "torch", "transformers", "trl", "peft", "accelerate")


def build_provenance(
    resolved: ResolvedConfig, inputs: RunInputs, saved_provenance: Mapping[str, Any], context: DistributedContext
) -> dict[str, Any]:
    """Return the provenance of a run of `resolved` on `inputs`. Call it on every rank.

    `saved_provenance` is that of the run to resume, and is empty for a new run.
    """
    args = resolved.args
    values = resolved.get_values()
    file_hashes = context.run_on_main_rank(lambda: hash_reward_files(values))
    if "file_hashes" in saved_provenance:  # a file that did not exist at the start is an output of the reward
        file_hashes = {key: value for key, value in file_hashes.items() if key in saved_provenance["file_hashes"]}
    provenance: dict[str, Any] = {
        **RUN.header,
        "base_model": resolve_absolute_name(inputs.model_name),
        "revision": get_revision(inputs.model),
        "dtype": resolved.dtype,
        "model_fingerprint": hash_parameters(inputs.model),
        "data_fingerprint": hash_problems(inputs.problems),
    }
    if inputs.format_1_rules:
        provenance["format_1_rules"] = inputs.format_1_rules
    provenance |= {
        "value_hashes": hash_unsaved_values(resolved.config, values),
        "file_hashes": file_hashes,
        "global_batch": args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size,
        "generation_batch": args.generation_batch_size,
    }
    if (zero_stage := get_zero_stage(args)) is not None:  # DeepSpeed's checkpoints hold one shard per rank
        provenance["sharding"] = f"ZeRO-{zero_stage} on {args.world_size} ranks"
    return provenance


def build_trainer_provenance(trainer: MechGRPOTrainer) -> dict[str, Any]:
    """Return the entries that follow those of `build_provenance`, which runs before the trainer changes the model."""
    provenance: dict[str, Any] = {"backend": trainer.backend}
    if trainer.tools:  # the prompts contain their names, parameters and docstrings
        provenance["tool_fingerprint"] = hash_tool_schemas(trainer.tools)
    # This entry must be the last: `RunDirectory.read_saved_config` detects a truncated file by it.
    provenance["versions"] = {name: version(name) for name in _RECORDED_PACKAGES}
    return provenance
