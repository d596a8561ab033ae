"""Exports a run's policy as a plain transformers model, with a model card."""

from rlmech.runs.export.exporter import export_model

__all__ = ["export_model"]
