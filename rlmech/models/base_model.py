"""Pins the base model of an adapter when it is saved, and finds the same weights when it is loaded."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import ResolvedRevision, constants, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from peft import PeftModel
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import resolve_revision

from rlmech.errors import UserError
from rlmech.models.fingerprint import are_fingerprints_close, hash_parameters, sample_parameters
from rlmech.models.metadata import ModelMetadata, read_run_config, resolve_absolute_name
from rlmech.storage.checkpoints import hash_weight_files, read_checkpoint_manifest
from rlmech.storage.files import read_json
from rlmech.storage.manifest import ADAPTER
from rlmech.storage.paths import find_moved_paths, resolve_stored_path
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

_WEIGHT_KWARGS = ("quantization_config", "subfolder", "variant", "use_safetensors", "key_mapping")
_UNRECORDED_CONFIG_KEYS = ("_name_or_path", "auto_map", "dtype", "use_cache")


class LoadOptions(NamedTuple):
    """The arguments that `load_model` used for a model, stored in its `rlmech_load_options` attribute."""

    revision: str | None  # the commit of the name that was loaded, which may be an adapter
    base_kwargs: dict[str, Any]  # the base model's commit, `cache_dir` and weight-affecting arguments


def select_hub_kwargs(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that configure access to the hub and its cache."""
    return {key: kwargs[key] for key in ("token", "cache_dir", "local_files_only") if key in kwargs}


def select_weight_kwargs(kwargs: Mapping[str, Any], config: PreTrainedConfig) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that select or change the weights, or that override `config`.

    An adapter is untrusted input, so the arguments that run code or write files are never among them.
    """
    keys = {*_WEIGHT_KWARGS, *config.to_dict()}.difference(_UNRECORDED_CONFIG_KEYS)
    return {
        key: value.to_dict() if hasattr(value, "to_dict") else value
        for key, value in kwargs.items()
        if key in keys and value != "<hidden>"  # format 1 redacted some keys that are not secrets
    }


def resolve_commit(name: str, revision: str | None, kwargs: Mapping[str, Any]) -> str | None:
    """Return the commit of a hub model's `revision`, or None for a directory. An unknown `revision` is unchanged."""
    if Path(name).is_dir():
        return None
    resolved = resolve_revision(name, revision, **select_hub_kwargs(kwargs))
    return resolved.resolved if isinstance(resolved, ResolvedRevision) else resolved


def get_revision(model: PreTrainedModel) -> str | None:
    """Return the hub commit that `load_model` loaded, or None for a local model."""
    options = getattr(model, "rlmech_load_options", None)
    return options.revision if options else None


def describe_model(
    model: PreTrainedModel,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    stop_strings: Iterable[str] = (),
    init_kwargs: Mapping[str, Any] | None = None,
) -> ModelMetadata:
    """Return the metadata to save with `model`. Call it once, before training, since it hashes the base's files.

    Args:
        model: The policy.
        chat_template_kwargs: The arguments that its prompts are rendered with.
        stop_strings: The strings that end its responses.
        init_kwargs: The arguments of `from_pretrained`, for a model that `load_model` did not load.
    """
    create_metadata = partial(
        ModelMetadata, chat_template_kwargs=dict(chat_template_kwargs or {}), stop_strings=list(stop_strings)
    )
    name = resolve_absolute_name(model.name_or_path) if isinstance(model, PeftModel) else None
    if not name:
        return create_metadata()
    if options := getattr(model, "rlmech_load_options", None):
        kwargs = options.base_kwargs
    else:
        quantization = {"quantization_config": model.config.quantization_config} if _is_quantized(model) else {}
        kwargs = quantization | dict(init_kwargs or {})
        revision = kwargs.get("revision") or model.active_peft_config.revision
        kwargs["revision"] = resolve_commit(name, revision, kwargs | {"local_files_only": True})
    return create_metadata(
        base_model=name,
        base_revision=kwargs["revision"],
        base_hash=hash_base_weights(name, kwargs),
        base_init_kwargs=select_weight_kwargs(kwargs, model.config),
    )


def hash_base_weights(name: str, kwargs: Mapping[str, Any]) -> str | None:
    """Hash the weight files that `from_pretrained(name, **kwargs)` reads, or return None if none are on this machine.

    Other files are left out, because a cached snapshot gains those that other programs download.
    """
    if (directory := _find_model_directory(name, kwargs)) is None:
        return None
    variant = f".{kwargs['variant']}" if kwargs.get("variant") else ""
    formats = [("model", "safetensors"), ("pytorch_model", "bin")]
    if kwargs.get("use_safetensors") is False:
        formats = formats[1:]
    for stem, extension in formats:
        if (path := directory / f"{stem}{variant}.{extension}").exists():
            return _hash_files([path])
        if (path := directory / f"{stem}.{extension}.index{variant}.json").exists():
            return _hash_files(directory / shard for shard in sorted(set(read_json(path)["weight_map"].values())))
    return None


def locate_base_model(adapter_directory: Path, name: str, expected_hash: str | None, kwargs: Mapping[str, Any]) -> str:
    """Return the hub id or current directory of the base model `name`. A directory's weights are verified.

    The project that holds both may have moved, and another tool's adapter may name its base relative to the project.
    """
    path = Path(name)
    if path.is_absolute():
        moved_paths: Iterable[Path] = find_moved_paths(name, adapter_directory)
    else:
        moved_paths = () if kwargs.get("revision") else (root / path for root in adapter_directory.resolve().parents)
    candidates = dict.fromkeys(chain([path], moved_paths))
    directories = [candidate for candidate in candidates if (candidate / "config.json").is_file()]
    format_1_hash = read_checkpoint_manifest(adapter_directory).get("base")
    for directory in directories:
        if expected_hash:
            is_match = hash_base_weights(str(directory), kwargs) == expected_hash
        else:
            is_match = not format_1_hash or hash_weight_files(directory) == format_1_hash
        if is_match:
            return resolve_absolute_name(str(directory))
    if directories:
        raise _create_changed_weights_error(directories[0], adapter_directory)
    if path.is_absolute():
        raise UserError(
            f"The base model of {adapter_directory} is no longer in {name}. Set `base_model_name_or_path` in its "
            "adapter_config.json to the model's directory."
        )
    return name


def validate_base_model(model: PeftModel, adapter: str, expected_hash: str | None, kwargs: Mapping[str, Any]) -> None:
    """Raise if the base's weights changed since `adapter` was trained, in cases that `locate_base_model` skips."""
    name = model.name_or_path
    manifest = read_checkpoint_manifest(Path(adapter))
    if expected_hash and not Path(name).is_dir() and hash_base_weights(name, kwargs) != expected_hash:
        raise _create_changed_weights_error(name, adapter)
    if not Path(name).is_dir() or not manifest.get("base"):
        sample = manifest["lineage"][-1] if manifest.get("lineage") else []
        has_quantized_values = _is_quantized(model) or all(float(value).is_integer() for value in sample)
        if not has_quantized_values and not are_fingerprints_close(sample, sample_parameters(model)):
            raise _create_changed_weights_error(name, adapter)


def find_run_revision(directory: Path, name: str, kwargs: Mapping[str, Any]) -> str | None:
    """Return the commit of the hub model `name` that a run was trained from, or None if that is unknown.

    Args:
        directory: The run directory, which need not exist, or one of its checkpoints.
        name: The model that the run started from, or the base of the local adapter that it started from.
        kwargs: The arguments of `from_pretrained`.
    """
    provenance = read_run_config(directory).get("provenance")
    if not provenance or Path(name).is_dir() or Path(name).is_absolute():
        return None
    initial_model = resolve_stored_path(provenance["base_model"], directory)
    if initial_model == name and provenance.get("revision"):
        return provenance["revision"]
    if initial_model != name and not Path(initial_model, ADAPTER.manifest_name).exists():
        return None
    # Format 1 recorded no commit, but a hash of the loaded parameters, which identifies it among the cached ones.
    current_commit = resolve_commit(name, kwargs.get("revision"), kwargs)
    for commit in dict.fromkeys([*_list_cached_commits(name, kwargs, current_commit), current_commit]):
        is_current = commit == current_commit
        options = {**kwargs, "revision": commit} | ({} if is_current else {"local_files_only": True})
        try:
            actual_fingerprint = _compute_fingerprint(initial_model, provenance["dtype"], options)
        except UserError:
            if is_current and initial_model == name:
                raise
            continue  # a cached snapshot may be incomplete
        if actual_fingerprint == provenance["model_fingerprint"]:
            if not is_current:
                logger.warning("%s has changed on the hub, so the run's commit %s is used.", name, commit)
            return commit
    if initial_model != name:  # the adapter may be what changed
        return None
    raise UserError(
        f"The weights of {name} have changed since {directory} was trained on them, and the old ones are not in the "
        f"cache. Download the commit that was current then with `hf download {name} --revision COMMIT`."
    )


def _list_cached_commits(name: str, kwargs: Mapping[str, Any], first_commit: str | None) -> list[str]:
    cache_directory = Path(kwargs.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
    snapshots = (cache_directory / repo_folder_name(repo_id=name, repo_type="model")).glob("snapshots/*")
    return sorted((path.name for path in snapshots), key=lambda commit: (commit != first_commit, commit))


def _compute_fingerprint(name: str, dtype: str, kwargs: Mapping[str, Any]) -> str:
    from rlmech.models.loading import load_model  # avoids a circular import

    with torch.random.fork_rng(devices=[]):
        return hash_parameters(load_model(name, dtype, **kwargs)[0])


def _find_model_directory(name: str, kwargs: Mapping[str, Any]) -> Path | None:
    subfolder = kwargs.get("subfolder") or ""
    if Path(name).is_dir():
        return Path(name, subfolder)
    try:
        config_name = Path(subfolder, "config.json").as_posix()
        path = try_to_load_from_cache(name, config_name, kwargs.get("cache_dir"), kwargs.get("revision"))
    except HFValidationError:
        return None
    return Path(path).parent if isinstance(path, str) else None


def _hash_files(paths: Iterable[Path]) -> str | None:
    digest = hashlib.sha256()
    for path in paths:
        if not path.exists():
            return None
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _is_quantized(model: PreTrainedModel) -> bool:
    return getattr(model.config, "quantization_config", None) is not None


def _create_changed_weights_error(base: Path | str, adapter: Path | str) -> UserError:
    return UserError(
        f"The weights in {base} have changed since {adapter} was trained on them. Restore them, or point "
        "`base_model_name_or_path` and `revision` in its adapter_config.json at the old ones."
    )
