"""Loads a model and its tokenizer from a hub id, or from a model, adapter or run directory."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import torch
from huggingface_hub.errors import HFValidationError
from peft import PeftConfig, PeftModel, load_peft_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, find_adapter_config_file, logging
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from rlmech.config.validation import Dtype
from rlmech.distributed.zero3_parameters import disable_zero3_init, is_sharded
from rlmech.errors import UserError, suggest_closest_name
from rlmech.models.base_model import (
    LoadOptions,
    find_run_revision,
    locate_base_model,
    resolve_commit,
    select_hub_kwargs,
    select_weight_kwargs,
    validate_base_model,
)
from rlmech.models.fingerprint import hash_parameters
from rlmech.models.hardware import get_default_dtype
from rlmech.models.metadata import (
    MODEL_METADATA,
    read_base_model,
    read_model_metadata,
    read_run_config,
    resolve_absolute_name,
    resolve_model,
)
from rlmech.models.runner import ModelRunner
from rlmech.models.vocabulary import resize_for_adapter
from rlmech.storage.checkpoints import validate_saved_model

__all__ = [
    "DTYPES",
    "ModelSource",
    "get_context_length",
    "get_eos_token_ids",
    "hash_parameters",
    "load_base_model",
    "load_model",
    "merge_adapter",
    "read_model_config",
    "resolve_absolute_name",
    "resolve_model",
]

DTYPES = get_args(Dtype)


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """The base model and the adapter that a name refers to."""

    base: str
    adapter: str | None
    config: PreTrainedConfig  # the base's
    base_kwargs: dict[str, Any]  # for the base's `from_pretrained`, with its commit as `revision`
    revision: str | None  # the commit of the name itself
    base_hash: str | None  # the hash of the base's weight files, as recorded by the adapter


def read_model_config(name: str, **kwargs: Any) -> ModelSource:
    """Resolve `name` to a base model at one commit and an optional adapter, without loading their weights."""
    name = resolve_model(name)
    hub_kwargs = select_hub_kwargs(kwargs)
    if Path(name).is_dir():
        validate_saved_model(Path(name))
    try:
        revision = resolve_commit(name, kwargs.get("revision"), kwargs)
        if adapter_config_path := find_adapter_config_file(name, revision=revision, **hub_kwargs):
            source = _resolve_adapter(name, revision, Path(adapter_config_path).parent, kwargs)
        else:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False, revision=revision, **hub_kwargs)
            source = ModelSource(
                base=resolve_absolute_name(name),
                adapter=None,
                config=config,
                base_kwargs=kwargs | {"revision": revision},
                revision=revision,
                base_hash=None,
            )
    except UserError:
        raise
    except (OSError, ValueError, HFValidationError) as error:
        if not Path(name).exists() and len(Path(name).parts) > 1 and Path(name).parent.is_dir():
            raise UserError(f"The model {name} is neither a local directory nor a reachable Hub model id.") from error
        raise _create_load_error(name, error) from error
    _validate_causal_model(name, source.config)
    return source


def _validate_causal_model(name: str, config: PreTrainedConfig) -> None:
    """Reject a model that does not predict the next token, before its weights are downloaded."""
    is_bidirectional = getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f"{name} is a {config.model_type!r} model that is not a causal language model. Set `model` to one that is."
        )


def _resolve_adapter(name: str, revision: str | None, directory: Path, kwargs: dict[str, Any]) -> ModelSource:
    """Resolve the base of the adapter `name`, whose files are in `directory`. `kwargs` override what it recorded."""
    hub_kwargs = select_hub_kwargs(kwargs)
    is_local = Path(name).is_dir()
    _fetch_optional_file(name, MODEL_METADATA.manifest_name, revision=revision, **hub_kwargs)
    adapter_config = PeftConfig.from_pretrained(str(directory))
    metadata = read_model_metadata(directory)
    if not (base := adapter_config.base_model_name_or_path):
        raise UserError(f"The adapter {name} names no base model. Set `base_model_name_or_path` in its config.")
    # The `revision` of a hub adapter is its own. A directory has none, so there it can only mean the base's.
    pinned_revision = (kwargs.get("revision") if is_local else None) or adapter_config.revision
    requested_revision = pinned_revision or metadata.base_init_kwargs.get("revision")
    file_kwargs = metadata.base_init_kwargs | kwargs | {"revision": requested_revision}
    base = locate_base_model(directory, base, metadata.base_hash, file_kwargs)
    commit = resolve_commit(base, requested_revision, kwargs)
    config = AutoConfig.from_pretrained(base, trust_remote_code=False, revision=commit, **hub_kwargs)
    base_kwargs = select_weight_kwargs(metadata.base_init_kwargs, config) | kwargs | {"revision": commit}
    if not (pinned_revision or metadata.base_model) and (run_commit := find_run_revision(directory, base, base_kwargs)):
        base_kwargs["revision"] = run_commit
        config = AutoConfig.from_pretrained(base, trust_remote_code=False, revision=run_commit, **hub_kwargs)
    return ModelSource(
        base=base, adapter=name, config=config, base_kwargs=base_kwargs, revision=revision, base_hash=metadata.base_hash
    )


def load_model(
    name: str, dtype: str = "auto", *, shard: bool = False, **kwargs: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a model and its tokenizer, onto this rank's GPU if there is one.

    An adapter's base is loaded at the commit and with the quantization that it was trained with, and is verified.

    Args:
        name: A hub id, or a model, adapter, checkpoint or run directory.
        dtype: One of `DTYPES`.
        shard: Whether all ranks load together under ZeRO-3, and each keeps its partition.
        **kwargs: Arguments of `from_pretrained`.
    """
    if dtype not in DTYPES:
        raise UserError(f"Unknown dtype {dtype!r}. {suggest_closest_name(dtype, DTYPES)}")
    logging.disable_progress_bar()
    source = read_model_config(name, **kwargs)
    # With kernels, transformers would download and run code from the hub.
    kwargs = {"use_kernels": False, "trust_remote_code": False} | source.base_kwargs
    if torch.cuda.is_available() and not shard:
        kwargs.setdefault("device_map", int(os.environ.get("LOCAL_RANK", "0")))
    try:
        with nullcontext() if shard else disable_zero3_init():
            torch_dtype = get_default_dtype() if dtype == "auto" else dtype
            model = AutoModelForCausalLM.from_pretrained(source.base, dtype=torch_dtype, **kwargs)
    except OSError as error:
        raise _create_load_error(source.base, error) from error
    location = {"revision": kwargs["revision"], "cache_dir": kwargs.get("cache_dir")}
    model.rlmech_load_options = LoadOptions(source.revision, location | select_weight_kwargs(kwargs, source.config))
    if not source.adapter:
        return model.eval(), _load_tokenizer(source.base, kwargs)
    tokenizer, extended_tokenizer_size = _load_adapter_tokenizer(source, kwargs)
    return _load_adapter(model, source, extended_tokenizer_size, shard).eval(), tokenizer


def load_base_model(run_directory: Path, dtype: str = "auto") -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load the model that a run started from, at the run's commit and with its quantization, and verify it."""
    name = read_base_model(run_directory)
    provenance = read_run_config(run_directory)["provenance"]
    recorded_kwargs = read_model_metadata(run_directory).base_init_kwargs
    revision = provenance.get("revision") or recorded_kwargs.get("revision")
    config = read_model_config(name, revision=revision).config
    kwargs: dict[str, Any] = select_weight_kwargs(recorded_kwargs, config) | {"revision": revision}
    if not Path(name).is_dir():
        kwargs["revision"] = find_run_revision(run_directory, name, kwargs)
        return load_model(name, dtype, **kwargs)
    # The fingerprint is of the parameters in the run's dtype. Under ZeRO-3, an adapter's dtype was different.
    model, tokenizer = load_model(name, provenance["dtype"], **kwargs)
    is_comparable = not (isinstance(model, PeftModel) and "ZeRO-3" in provenance.get("sharding", ""))
    if is_comparable and hash_parameters(model) != provenance["model_fingerprint"]:
        raise UserError(f"The weights in {name} have changed since {run_directory} was trained on them. Restore them.")
    requested_dtype = str(get_default_dtype()).removeprefix("torch.") if dtype == "auto" else dtype
    if requested_dtype == provenance["dtype"]:
        return model, tokenizer
    del model
    return load_model(name, dtype, **kwargs)


def _load_adapter(model: PreTrainedModel, source: ModelSource, extended_tokenizer_size: int, shard: bool) -> PeftModel:
    adapter = str(source.adapter)
    hub_kwargs = select_hub_kwargs(source.base_kwargs) | {"revision": source.revision}
    config = PeftConfig.from_pretrained(adapter, **hub_kwargs)
    config.base_model_name_or_path = source.base
    config.revision = source.base_kwargs["revision"]
    resize_for_adapter(model, config, load_peft_weights(adapter, "cpu", **hub_kwargs), extended_tokenizer_size)
    adapted_model = PeftModel.from_pretrained(
        model,
        adapter,
        config=config,
        is_trainable=True,
        autocast_adapter_dtype=not shard,  # ZeRO-3 gathers weights of one dtype only
        torch_device=str(model.device),  # PEFT's default is GPU 0 on every rank
        **hub_kwargs,
    )
    validate_base_model(adapted_model, adapter, source.base_hash, source.base_kwargs)
    return adapted_model


def _load_adapter_tokenizer(source: ModelSource, kwargs: dict[str, Any]) -> tuple[PreTrainedTokenizerBase, int]:
    """Return the adapter's tokenizer or else its base's, and its size if it has added tokens or else 0."""
    adapter = str(source.adapter)
    hub_kwargs = select_hub_kwargs(kwargs)
    if not _fetch_optional_file(adapter, "tokenizer_config.json", revision=source.revision, **hub_kwargs):
        return _load_tokenizer(source.base, kwargs), 0
    tokenizer = _load_tokenizer(adapter, kwargs | {"revision": source.revision})
    # Some base tokenizers, such as Gemma 3 1B's, already have more tokens than the model has embeddings.
    has_added_tokens = len(tokenizer) > source.config.get_text_config().vocab_size and not (
        _fetch_optional_file(source.base, "tokenizer_config.json", revision=kwargs["revision"], **hub_kwargs)
        and len(tokenizer) <= len(_load_tokenizer(source.base, kwargs))
    )
    return tokenizer, len(tokenizer) if has_added_tokens else 0


def _load_tokenizer(name: str, kwargs: dict[str, Any]) -> PreTrainedTokenizerBase:
    options = {key: kwargs[key] for key in ("revision", "trust_remote_code")}
    return AutoTokenizer.from_pretrained(name, **options, **select_hub_kwargs(kwargs))


def _fetch_optional_file(name: str, filename: str, **hub_kwargs: Any) -> str | None:
    """Return the local path of a model's file, or None if the model has no such file."""
    try:
        return cached_file(name, filename, **hub_kwargs)
    except OSError:
        return None


def _create_load_error(name: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot load the model {name!r}. Give a hub id that you have access to, or a model, adapter or run "
        f"directory. ({str(error).splitlines()[0]})"
    )


def merge_adapter(model: PeftModel) -> PreTrainedModel:
    """Merge the adapter of `model` into its base model in place, and return that with all parameters trainable."""
    if not any(map(is_sharded, model.parameters())):
        return model.merge_and_unload().requires_grad_(True)
    from deepspeed.runtime.zero import GatheredParameters

    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            with GatheredParameters(layer.parameters(), modifier_rank=0):
                layer.merge()
    return model.unload().requires_grad_(True)


def get_eos_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the sorted EOS ids of the generation config and the tokenizer, and the chat template's end-of-turn id."""
    configured_ids = model.generation_config.eos_token_id
    if not isinstance(configured_ids, list):
        configured_ids = [configured_ids]
    end_of_turn_id = get_chat_template_end_of_turn_token_id(tokenizer) if tokenizer.chat_template else None
    ids = [*configured_ids, tokenizer.eos_token_id, end_of_turn_id]
    return sorted({token for token in ids if token is not None})


def get_context_length(model: PreTrainedModel) -> int:
    """Return the maximum number of tokens in a prompt and its response."""
    return ModelRunner(model).context_length
