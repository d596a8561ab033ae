"""The location of the study configs."""

from pathlib import Path

STUDY_DIRECTORY = Path(__file__).parents[2] / "scripts" / "study"
