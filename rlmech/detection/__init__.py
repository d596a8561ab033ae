"""Scoring of responses, hallucination detectors, and pruning of datasets."""

from rlmech.config.detection import FitSettings, PruneSettings, ScoreSettings
from rlmech.detection.commands.fit import fit_detector
from rlmech.detection.commands.predict import run_detector
from rlmech.detection.commands.prune import prune_file
from rlmech.detection.commands.score import score_file
from rlmech.detection.detector import Detector

__all__ = [
    "Detector",
    "FitSettings",
    "PruneSettings",
    "ScoreSettings",
    "fit_detector",
    "prune_file",
    "run_detector",
    "score_file",
]
