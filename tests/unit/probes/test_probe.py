import json

import pytest
import torch

from rlmech.errors import UserError
from rlmech.models.fingerprint import get_lineage
from rlmech.models.loading import load_model
from rlmech.probes import Probe, ProbeExample, fit_probe
from rlmech.storage.checkpoints import write_completion_marker
from tests.helpers.probe_metadata import build_probe_metadata
from tests.helpers.tiny_models import build_model, save_model


def test_contrast_network_is_batch_invariant():
    probe = Probe(build_probe_metadata("contrast", margin=1))
    hidden_states = torch.randn(9, 2, 32)
    spans = [(0, 1), (2, 7), (8, 9), (3, 4)]
    expected = torch.cat([probe.classify_spans(hidden_states, [span]) for span in spans])
    torch.testing.assert_close(probe.classify_spans(hidden_states, spans), expected)


def test_chunked_tagging_matches_single_causal_pass():
    torch.manual_seed(0)
    probe = Probe(build_probe_metadata("tagger", unit="token"))
    hidden_states = torch.randn(2100, 2, 32)
    expected = probe.compute_logits([hidden_states]).softmax(-1)
    torch.testing.assert_close(probe.tag_tokens(hidden_states), expected)
    torch.testing.assert_close(probe.tag_tokens(hidden_states[:1500], 1490), expected[1490:1500])


def test_fit_probe_rejects_single_class_labels():
    examples = [ProbeExample(0, 0, 1, [1])] * 4
    with pytest.raises(UserError, match="none are 'yes'"):
        fit_probe(build_probe_metadata(), [torch.zeros(1, 2, 32)], examples, examples)


def test_probe_accepts_only_original_model_and_descendants(tmp_path):
    probe = Probe(build_probe_metadata())
    probe.validate_model(build_model().bfloat16())
    other_model = save_model(tmp_path, seed=1)
    with pytest.raises(UserError, match="fitted on tiny"):
        probe.validate_model(load_model(other_model)[0])
    write_completion_marker(tmp_path, 1, lineage=get_lineage(build_model()))
    probe.validate_model(load_model(other_model)[0])


def test_probe_load_rejects_damaged_newer_or_missing_files(tmp_path):
    Probe(build_probe_metadata()).save(tmp_path)
    (tmp_path / "weights.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        Probe.load(tmp_path)
    (tmp_path / "probe.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        Probe.load(tmp_path)
    (tmp_path / "probe.json").unlink()
    with pytest.raises(UserError, match="holds no probe"):
        Probe.load(tmp_path)
