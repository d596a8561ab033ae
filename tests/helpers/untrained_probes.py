"""Saved probes with random weights, for tests of the probe reward."""

from rlmech.probes import Probe, ProbeMetadata
from rlmech.probes.claims import TAGS
from tests.helpers.tiny_models import build_model


def save_probe(directory, unit, network="linear", classes=("bad", "good"), seed=0):
    """Save an untrained probe for the tiny model with `seed`, and return `directory`."""
    model = build_model(seed=seed)
    metadata = ProbeMetadata.from_model(
        model, "tiny", network=network, unit=unit, classes=list(classes), layers=[2], size=8
    )
    Probe(metadata).save(directory)
    return directory


def save_claim_probes(directory):
    """Save untrained localization and classification probes, and return `directory`."""
    save_probe(directory / "localization", "token", "tagger", TAGS)
    save_probe(directory / "classification", "claim", "attention")
    return directory
