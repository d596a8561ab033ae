import copy
from itertools import accumulate, pairwise

import pytest
import torch

from rlmech.errors import UserError
from rlmech.rollout import Step
from rlmech.signals import HeadEntropy, Hidden, LogProb, StepAttention, compute_signals
from tests.helpers.signal_references import TensorSizeTracker, build_random_rollout
from tests.helpers.tiny_models import ARCHITECTURES, build_model


def build_rollout_with_steps(prompt_length, step_lengths, seed=0):
    rollout = build_random_rollout(prompt_length, sum(step_lengths), seed)
    rollout.steps = [Step(start, end, "") for start, end in pairwise(accumulate(step_lengths, initial=0))]
    return rollout


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_attention_signals_match_eager_attention_beyond_the_sliding_window(architecture, monkeypatch):
    monkeypatch.setattr("rlmech.signals.attention.CPU_CHUNK_ROWS", 14)
    model = build_model(architecture)
    reference_model = copy.deepcopy(model).double()
    rollouts = [
        build_rollout_with_steps(7, [9, 1, 20, 10]),
        build_rollout_with_steps(7, [2, 3]),  # a prefix of the first
        build_rollout_with_steps(20, [4, 5], seed=1),
    ]
    relative_signal = HeadEntropy(10, relative=True)
    step_signals = [StepAttention((1, 4)), StepAttention((2,))]

    all_values = compute_signals(model, rollouts, [HeadEntropy(), relative_signal, *step_signals])

    for rollout, values in zip(rollouts, all_values, strict=True):
        with torch.no_grad():
            output = reference_model(torch.tensor([rollout.prompt_ids + rollout.ids]), output_attentions=True)
        weights = torch.cat(output.attentions)
        start = len(rollout.prompt_ids)
        entropy = torch.special.entr(weights).sum(-1).permute(2, 0, 1)
        relative = entropy / (weights > 0).sum(-1).clamp(min=2).log().permute(2, 0, 1)
        torch.testing.assert_close(values[HeadEntropy()], entropy[start:].float(), rtol=0, atol=1e-4)
        torch.testing.assert_close(values[relative_signal], relative[max(0, start - 10) :].float(), rtol=0, atol=1e-4)
        steps = [slice(step.start, step.end) for step in rollout.steps]
        for signal in step_signals:
            response_weights = weights[[layer - 1 for layer in signal.layers], :, start:, start:]
            expected = [[response_weights[..., queries, keys].mean() for keys in steps] for queries in steps]
            torch.testing.assert_close(values[signal], torch.tensor(expected).float(), rtol=1e-4, atol=1e-7)


def test_attention_signals_do_not_affect_other_signals():
    model = build_model()
    rollouts = [build_rollout_with_steps(5, [30, 30])]

    (expected,) = compute_signals(model, rollouts, [LogProb()])
    (actual,) = compute_signals(model, rollouts, [LogProb(), HeadEntropy(), StepAttention()])

    assert torch.equal(actual[LogProb()], expected[LogProb()])


def test_head_entropy_covers_all_layers_when_combined_with_an_early_hidden_state():
    (values,) = compute_signals(build_model(), [build_rollout_with_steps(5, [30, 30])], [Hidden(1), HeadEntropy()])
    assert values[HeadEntropy()].shape == (60, 4, 4)


def test_head_entropy_has_float32_precision_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        (values,) = compute_signals(build_model(), [build_rollout_with_steps(5, [9, 9])], [HeadEntropy()])
    assert not torch.equal(values[HeadEntropy()], values[HeadEntropy()].bfloat16().float())


def test_attention_signals_never_materialize_an_attention_matrix():
    model = build_model(max_position_embeddings=4096, num_hidden_layers=2)
    with TensorSizeTracker() as tracker:
        compute_signals(model, [build_rollout_with_steps(5, [100] * 20)], [HeadEntropy(), StepAttention()])
    assert 0 < tracker.max_numel < 2000 * 2000 / 10


def test_step_attention_rejects_the_embedding_layer():
    with pytest.raises(UserError, match="Choose from 1 to 4"):
        compute_signals(build_model(), [build_rollout_with_steps(3, [3])], [StepAttention((0,))])
