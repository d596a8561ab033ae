import pytest
import torch
from sklearn.metrics import roc_auc_score

from rlmech.probes import ActivationStore, Probe, ProbeExample, fit_probe, predict_log_probs
from tests.helpers.probe_metadata import build_probe_metadata


@pytest.mark.parametrize("network", ["linear", "attention"])
def test_fit_probe_is_calibrated_and_near_bayes_optimal(network, tmp_path):
    torch.manual_seed(0)
    labels = torch.randint(2, (2400,))
    hidden_states = torch.randn(2400, 4, 2, 32)
    hidden_states[:, 1:3, 0, 0] += 1 - labels[:, None]
    true_log_odds = hidden_states[:, 1:3, 0, 0].sum(1) - 1  # of the first class
    hidden_states[..., 5] *= 1000
    store = ActivationStore.write(tmp_path / "cache", hidden_states)
    examples = [ProbeExample(index, 1, 3, [int(label)]) for index, label in enumerate(labels)]
    probe = fit_probe(build_probe_metadata(network), store, examples[:1400], examples[1400:1800])
    probabilities = predict_log_probs(probe, store, examples[1800:])[:, 0].exp()
    assert (
        roc_auc_score(1 - labels[1800:], probabilities) > roc_auc_score(1 - labels[1800:], true_log_odds[1800:]) - 0.06
    )
    for subset in (probabilities < 0.3, probabilities > 0.7):
        assert probabilities[subset].mean().item() == pytest.approx(
            1 - labels[1800:][subset].float().mean().item(), abs=0.08
        )
    probe.save(tmp_path / "probe")
    # The second span is longer, so the first is padded.
    reloaded_probabilities = Probe.load(tmp_path / "probe").classify_spans(store[1800], [(1, 3), (0, 4)])
    assert reloaded_probabilities[0, 0].item() == pytest.approx(probabilities[0].item(), abs=1e-5)


def test_contrast_network_learns_xor_from_warmup_examples_unlike_linear_probe():
    torch.manual_seed(0)
    hidden_states = torch.randn(3000, 3, 2, 32) / 10
    labels = torch.randint(2, (3000,))
    expected = torch.randint(2, (3000,)) * 2 - 1
    hidden_states[:, 0, 0, :8] += expected[:, None]
    hidden_states[:, 1, 1, :8] += (expected * (2 * labels - 1))[:, None]
    examples = [ProbeExample(index, 1, 2, [int(label)]) for index, label in enumerate(labels)]
    aucs = []
    for network in ("contrast", "linear"):
        probe = fit_probe(
            build_probe_metadata(network, margin=1),
            hidden_states,
            examples[:20],
            examples[20:200],
            1,
            warmup_examples=examples[500:],
        )
        aucs.append(roc_auc_score(labels[200:500], predict_log_probs(probe, hidden_states, examples[200:500])[:, 1]))
    assert aucs[0] > 0.97 > 0.65 > aucs[1]
