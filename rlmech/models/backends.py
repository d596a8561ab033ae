"""Records which backend runs a model. `rlmech.backends.select_backend` chooses it."""

from typing import Literal
from weakref import WeakKeyDictionary

from torch import nn
from transformers import PreTrainedModel

Backend = Literal["packed", "transformers"]

_backends: WeakKeyDictionary[nn.Module, Backend] = WeakKeyDictionary()


def unwrap_peft_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return the transformers model inside a PEFT wrapper, with its adapter layers, or else `model` itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def get_backend(model: PreTrainedModel) -> Backend:
    """Return the backend of `model`, which is "transformers" unless `set_backend` was called for it."""
    return _backends.get(unwrap_peft_model(model), "transformers")


def set_backend(model: PreTrainedModel, backend: Backend) -> None:
    """Make `backend` run `model`, with or without a PEFT wrapper. This does not verify that it can.

    `create_frozen_copy` passes the setting on to the copy; `copy.deepcopy` does not.
    """
    _backends[unwrap_peft_model(model)] = backend
