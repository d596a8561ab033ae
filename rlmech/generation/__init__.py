"""Sampling from a local model, and requests to an OpenAI-compatible server."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlmech.generation.base_engine import BaseEngine
    from rlmech.generation.factory import create_engine

# Imported on first use, so that the server's client does not import torch.
_EXPORTS = {"BaseEngine": "rlmech.generation.base_engine", "create_engine": "rlmech.generation.factory"}
__all__ = ["BaseEngine", "create_engine"]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)
