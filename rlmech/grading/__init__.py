"""Grades responses against gold answers, for training, evaluation and response files."""

from rlmech.grading.extraction.answer import extract_final_answer
from rlmech.grading.extraction.choices import extract_choice
from rlmech.grading.grader import GRADER_VERSION, Grade, Grader

__all__ = ["GRADER_VERSION", "Grade", "Grader", "extract_choice", "extract_final_answer"]
