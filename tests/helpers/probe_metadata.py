"""Probe metadata for the tiny test model."""

from rlmech.probes import ProbeMetadata
from tests.helpers.tiny_models import build_model


def build_probe_metadata(network="attention", **fields):
    fields = {"unit": "claim", "classes": ["yes", "no"], "layers": [1, 2], "size": 16} | fields
    return ProbeMetadata.from_model(build_model(), "tiny", network=network, **fields)
