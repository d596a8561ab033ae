"""Selects a model's backend, by comparing the `packed` backend with transformers on the device in use."""

from rlmech.backends.selection import load_model_with_backend, select_backend

__all__ = ["load_model_with_backend", "select_backend"]
