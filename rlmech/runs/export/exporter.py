"""Validates the output directory, and writes the exported model's files into it in one transaction."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from rlmech.compat.transformers_trainer import find_optional_file
from rlmech.config.export import ExportConfig
from rlmech.errors import UserError
from rlmech.models.hardware import get_free_memory
from rlmech.models.loading import get_eos_token_ids, read_model_config
from rlmech.models.metadata import ModelMetadata, read_generation_settings
from rlmech.runs.export.model_card import render_model_card
from rlmech.runs.export.scores import collect_scores
from rlmech.runs.export.source import ExportSource, resolve_source
from rlmech.runs.export.weights import convert_policy
from rlmech.runs.memory_estimate import build_meta_model
from rlmech.storage.atomic import LOCK_NAME, replace_entries, write_json, write_text
from rlmech.storage.checkpoints import read_checkpoint_manifest, write_completion_marker
from rlmech.storage.files import read_json
from rlmech.storage.locks import lock_directory
from rlmech.storage.manifest import ADAPTER, CHECKPOINT, MODEL, RLFR_RUN, RUN, identify_directory
from rlmech.training.base_files import PROCESSOR_FILES
from rlmech.utils.logging import get_logger
from rlmech.utils.secrets import redact_secrets

logger = get_logger(__name__)

MAX_SHARD_SIZE = "5GB"  # a shard is copied in memory while it is written


def export_model(
    run: Path, output_directory: Path, config: ExportConfig | None = None, evaluations: Sequence[Path] = ()
) -> None:
    """Write a trained policy as a model that plain transformers loads, with a model card.

    Args:
        run: A run, an RLFR run, or one of its checkpoints. It is not changed.
        output_directory: A new or empty directory.
        config: The options of `rlmech export`.
        evaluations: Evaluations of the same weights, whose scores the model card adds to the run's own.
    """
    source = resolve_source(run)
    dtype = (config or ExportConfig()).dtype
    dtype_name = ("float32" if source.is_adapter else source.dtype) if dtype == "auto" else dtype
    _validate_output_directory(output_directory)
    _validate_resources(source, dtype_name, output_directory)
    with lock_directory(output_directory):
        try:
            _validate_output_directory(output_directory)  # another export may have finished before the lock was taken
            with replace_entries(output_directory) as staging_directory:
                _write_model(source, dtype_name, evaluations, staging_directory)
        except SafetensorError as error:  # it wraps the operating system's error, such as a full disk
            raise UserError(f"Cannot write the weights to {output_directory}: {error}") from error
        finally:
            (output_directory / LOCK_NAME).unlink(missing_ok=True)  # or it would be published with the model
    logger.info(f"Exported step {source.step} of {source.run_directory} to {output_directory}.")


def _validate_output_directory(directory: Path) -> None:
    """Reject a `directory` with visible entries, or in a run or a model. Hidden ones, such as `.git`, are kept."""
    if directory.is_file() or any(directory.glob("[!.]*")):
        raise UserError(f"{directory} exists and is not an empty directory. Choose another --out.")
    for parent in directory.resolve().parents:
        if (kind := identify_directory(parent)) in (RUN, RLFR_RUN, CHECKPOINT, MODEL, ADAPTER):
            raise UserError(f"{directory} is inside the {kind.name} in {parent}. Choose an --out outside it.")


def _validate_resources(source: ExportSource, dtype_name: str, output_directory: Path) -> None:
    """Reject an export whose weights exceed the free memory or disk space, before they are loaded."""
    model = build_meta_model(read_model_config(str(source.directory)).config)
    output_size, loaded_size = (
        model.num_parameters() * getattr(torch, name).itemsize for name in (dtype_name, source.dtype)
    )
    # Saving copies the stacked experts of a mixture, to restore the layout of its published checkpoints.
    expert_numel = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim == 3)
    saving_size = output_size + expert_numel * getattr(torch, dtype_name).itemsize
    resolved_directory = output_directory.resolve()
    existing_directory = next(path for path in (resolved_directory, *resolved_directory.parents) if path.exists())
    limits = {
        "memory": (max(saving_size, loaded_size), get_free_memory(torch.device("cpu"))),
        f"disk space in {existing_directory}": (output_size, shutil.disk_usage(existing_directory).free),
    }
    for resource, (required_size, free_size) in limits.items():
        if required_size > free_size:
            alternative = ", or halve the weights with --dtype bfloat16" if dtype_name == "float32" else ""
            raise UserError(
                f"Exporting {source.directory} in {dtype_name} needs {required_size / 1e9:.1f} GB of {resource}, "
                f"and {free_size / 1e9:.1f} GB is free. Provide more{alternative}."
            )


def _write_model(source: ExportSource, dtype_name: str, evaluations: Sequence[Path], directory: Path) -> None:
    policy, tokenizer = source.load_policy(source.dtype)
    scores = collect_scores(source, policy, evaluations)
    lineage = read_checkpoint_manifest(source.directory).get("lineage", [])
    settings = read_generation_settings(source.directory)
    template_kwargs = redact_secrets(settings.chat_template_kwargs)

    model, weights_description = convert_policy(source, policy, dtype_name)
    eos_token_ids = sorted({*get_eos_token_ids(model, tokenizer), *source.get_stop_token_ids()})
    _save_pretrained(model, tokenizer, eos_token_ids, settings.stop_strings, directory)
    if model.config.get_text_config() is not model.config:
        _copy_processor_files(source, directory)
    for path in directory.glob("*config.json"):
        write_json(path, _remove_local_paths(read_json(path)))

    card = render_model_card(source, weights_description, scores, template_kwargs if tokenizer.chat_template else None)
    write_text(directory / "README.md", card)
    ModelMetadata(chat_template_kwargs=template_kwargs, stop_strings=settings.stop_strings).save(directory)
    write_completion_marker(directory, source.step, lineage=lineage)  # probes recognize the model by its lineage


def _save_pretrained(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    eos_token_ids: list[int],
    stop_strings: list[str],
    directory: Path,
) -> None:
    generation_config = model.generation_config.to_diff_dict() | {
        "eos_token_id": eos_token_ids,
        "pad_token_id": tokenizer.pad_token_id,
        "use_cache": True,
    }
    if stop_strings:
        generation_config["stop_strings"] = stop_strings
    generation_config.pop("_from_model_config", None)  # with it, transformers may derive the values from config.json
    if hasattr(text_config := model.config.get_text_config(), "use_cache"):
        text_config.use_cache = True  # training disables it
    # `save_pretrained` rejects generation configs that many published models have, such as `top_p` without sampling.
    model.generation_config = GenerationConfig()
    model.save_pretrained(directory, max_shard_size=MAX_SHARD_SIZE)
    write_json(directory / "generation_config.json", generation_config)
    tokenizer.save_pretrained(directory)


def _copy_processor_files(source: ExportSource, directory: Path) -> None:
    """Copy the checkpoint's processor files. A format-1 checkpoint has none, so they come from the base model."""
    paths = [source.directory / name for name in PROCESSOR_FILES if (source.directory / name).exists()]
    base_model, revision = source.find_base_model()
    if not paths and (Path(base_model).is_dir() or not Path(base_model).is_absolute()):
        base_paths = (find_optional_file(base_model, name, revision=revision) for name in PROCESSOR_FILES)
        paths = list(map(Path, filter(None, base_paths)))
    for path in paths:
        shutil.copyfile(path, directory / path.name)


def _remove_local_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Return a config without the entries that record where a model's or a tokenizer's files were.

    >>> _remove_local_paths({"vocab_file": "/home/a/vocab", "sep_token": "/", "vision": {"_name_or_path": "a/b"}})
    {'sep_token': '/', 'vision': {}}
    """
    return {
        key: _remove_local_paths(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not key.endswith("name_or_path")
        and not (key.endswith(("_file", "_path", "_dir")) and isinstance(value, str) and Path(value).is_absolute())
    }
