"""Evaluation on benchmarks, and comparison of evaluations. Importing this package does not import torch."""

from rlmech.config.evaluation import EvalSettings
from rlmech.evaluation.comparison import compare
from rlmech.evaluation.grade import grade_file
from rlmech.evaluation.runner import evaluate
from rlmech.evaluation.task import wording

__all__ = ["EvalSettings", "compare", "evaluate", "grade_file", "wording"]
