"""The files that a policy's weights were first loaded from."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from rlmech.compat.transformers_trainer import find_optional_file
from rlmech.models.base_model import resolve_commit, select_hub_kwargs

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def get_base_revision(model: PreTrainedModel, init_kwargs: Mapping[str, Any] | None = None) -> str | None:
    """Return the hub commit of `model.name_or_path`, which is the base model of an adapter, or None for a directory.

    `init_kwargs` are the arguments of `from_pretrained`, for a model that `load_model` did not load.
    """
    return _get_hub_kwargs(model, init_kwargs)["revision"] if model.name_or_path else None


def copy_processor_files(model: PreTrainedModel, directory: Path, init_kwargs: Mapping[str, Any] | None = None) -> None:
    """Copy a multimodal model's processor files to the saved model in `directory`, or vLLM could not load it.

    The files are copied because creating the processor needs image libraries that text training does not.
    """
    if model.config.get_text_config() is model.config or not model.name_or_path:
        return
    hub_kwargs = _get_hub_kwargs(model, init_kwargs)
    for name in PROCESSOR_FILES:
        if not (directory / name).exists() and (source := find_optional_file(model.name_or_path, name, **hub_kwargs)):
            shutil.copyfile(source, directory / name)


def needs_saved_embeddings(model: PeftModel, init_kwargs: Mapping[str, Any] | None = None) -> bool:
    """Return `save_embedding_layers` for an adapter: whether it adapts the embeddings, or the vocabulary was resized.

    With its default, "auto", peft requests the base model's config from the hub at each save, and ignores the commit.
    """
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    has_trainable_tokens = getattr(model.active_peft_config, "trainable_token_indices", None) is not None
    if not has_trainable_tokens and any(isinstance(layer, BaseTunerLayer) for layer in layers):
        return True
    if not model.name_or_path:
        return False
    options = _get_hub_kwargs(model, init_kwargs) | {"local_files_only": True}
    try:
        base_config = type(model.config).from_pretrained(model.name_or_path, **options)
    except OSError:
        return True  # the base's vocabulary size is unknown, and saving the embeddings loses nothing
    return base_config.get_text_config().vocab_size != model.config.get_text_config().vocab_size


def _get_hub_kwargs(model: PreTrainedModel, init_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    options = getattr(model, "rlmech_load_options", None)
    kwargs = {**(init_kwargs or {}), **(options.base_kwargs if options else {})}
    commit = resolve_commit(model.name_or_path, kwargs.get("revision"), kwargs | {"local_files_only": True})
    return select_hub_kwargs(kwargs) | {"revision": commit}
