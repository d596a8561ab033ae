"""RL fine-tuning with rewards computed from a model's internals."""

from importlib import import_module
from typing import Any

# Imported on first use, so that `rlmech --help` does not import torch.
_EXPORTS = {
    "MechGRPOConfig": "rlmech.training.arguments",
    "MechGRPOTrainer": "rlmech.training.trainer",
    "load_config": "rlmech.config.run",
    "train": "rlmech.runs.run",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'rlmech' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)
