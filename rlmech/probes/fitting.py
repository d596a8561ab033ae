"""Minibatch training of a probe, with early stopping and calibration on held-out examples."""

import copy
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmech.errors import UserError
from rlmech.probes.probe import Probe, ProbeMetadata

WARMUP_EPOCHS = 5
MAX_EPOCHS_WITHOUT_IMPROVEMENT = 3  # of the calibration loss
SPAN_BATCH_SIZE = 32
TAGGER_BATCH_SIZE = 8


class ProbeExample(NamedTuple):
    """The labeled tokens `start` to `end` of one response in an activation store."""

    response_index: int  # an index into the store
    start: int
    end: int
    labels: Sequence[int]  # class indices: one per token for a tagger, otherwise exactly one


def fit_probe(
    metadata: ProbeMetadata,
    activations: Sequence[Tensor],
    train_examples: Sequence[ProbeExample],
    calibration_examples: Sequence[ProbeExample],
    num_epochs: int = 20,
    learning_rate: float = 1e-3,
    seed: int = 0,
    warmup_examples: Sequence[ProbeExample] = (),
) -> Probe:
    """Train a probe, and return the calibrated weights of its best epoch, on the CPU.

    Args:
        metadata: The probe's network, layers and classes.
        activations: Each response's hidden states, shape (num_tokens, num_layers, hidden_size).
        train_examples: The examples to train on.
        calibration_examples: Held-out examples, for early stopping and calibration.
        num_epochs: The maximum number of epochs after the warmup.
        learning_rate: AdamW's learning rate.
        seed: Seeds the initialization, dropout and shuffling.
        warmup_examples: Inexpensive examples from another distribution. They are added to `train_examples` for
            `WARMUP_EPOCHS` extra epochs at the start, none of which can be selected as the best.
    """
    _validate_class_counts(train_examples, metadata.classes[0], "fit")
    _validate_class_counts(calibration_examples, metadata.classes[0], "calibrate")
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        probe = Probe(metadata)
        _fit_standardization(probe, activations, train_examples)
        probe.network.to("cuda" if torch.cuda.is_available() else "cpu")
        optimizer = torch.optim.AdamW(probe.network.parameters(), learning_rate, weight_decay=0.1, fused=True)
        if warmup_examples:
            for epoch in range(-WARMUP_EPOCHS, 0):
                _train_epoch(probe, optimizer, activations, [*train_examples, *warmup_examples], seed + epoch)
        best_network = probe.network
        best_loss = torch.inf
        best_epoch = 0
        for epoch in range(num_epochs):
            _train_epoch(probe, optimizer, activations, train_examples, seed + epoch)
            calibrated_probe = copy.deepcopy(probe)
            loss = _calibrate_probe(calibrated_probe, activations, calibration_examples)
            if loss < best_loss:
                best_network = calibrated_probe.network
                best_loss = loss
                best_epoch = epoch
            elif epoch - best_epoch >= MAX_EPOCHS_WITHOUT_IMPROVEMENT:
                break
    probe.network = best_network.cpu().requires_grad_(False)
    return probe


@torch.no_grad()
def predict_log_probs(probe: Probe, activations: Sequence[Tensor], examples: Sequence[ProbeExample]) -> Tensor:
    """Return the class log-probabilities for each label of each example, shape (num_labels, num_classes)."""
    logits = [probe.compute_logits(windows).cpu() for windows, _ in _iter_batches(probe, activations, examples)]
    return torch.cat([torch.zeros(0, len(probe.metadata.classes)), *logits]).log_softmax(-1)


def _validate_class_counts(examples: Sequence[ProbeExample], positive_class: str, purpose: str) -> None:
    is_positive = {label == 0 for example in examples for label in example.labels}
    if len(is_positive) < 2:
        quantifier = "all" if is_positive == {True} else "none"
        raise UserError(
            f"Of the {len(examples)} examples to {purpose} a probe on, {quantifier} are {positive_class!r}. "
            "Both classes are required. Add rows of the missing class."
        )


def _iter_batches(
    probe: Probe, activations: Sequence[Tensor], examples: Sequence[ProbeExample]
) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Yield each batch's windows of hidden states and its labels."""
    batch_size = TAGGER_BATCH_SIZE if probe.metadata.network == "tagger" else SPAN_BATCH_SIZE
    for offset in range(0, len(examples), batch_size):
        batch = examples[offset : offset + batch_size]
        windows = [
            probe.get_window(activations[example.response_index], example.start, example.end) for example in batch
        ]
        yield windows, _concatenate_labels(batch)


def _concatenate_labels(examples: Sequence[ProbeExample]) -> Tensor:
    return torch.tensor([label for example in examples for label in example.labels])


def _train_epoch(
    probe: Probe,
    optimizer: torch.optim.Optimizer,
    activations: Sequence[Tensor],
    examples: Sequence[ProbeExample],
    seed: int,
) -> None:
    shuffled_examples = list(examples)
    Random(seed).shuffle(shuffled_examples)
    probe.network.train()
    for windows, labels in _iter_batches(probe, activations, shuffled_examples):
        logits = probe.compute_logits(windows)
        F.cross_entropy(logits, labels.to(logits.device)).backward()
        optimizer.step()
        optimizer.zero_grad()


def _fit_standardization(probe: Probe, activations: Sequence[Tensor], examples: Sequence[ProbeExample]) -> None:
    """Set the network's per-feature mean and standard deviation to those of `examples`."""
    token_count = 0
    total = torch.zeros(())
    sum_of_squares = torch.zeros(())
    for windows, _ in _iter_batches(probe, activations, examples):
        hidden_states = torch.cat(windows).double()
        token_count += len(hidden_states)
        total = total + hidden_states.sum(0)
        sum_of_squares = sum_of_squares + hidden_states.square().sum(0)
    mean = total / token_count
    probe.network.mean.copy_(mean)
    probe.network.deviation.copy_((sum_of_squares / token_count - mean**2).clamp(min=1e-8).sqrt())


def _calibrate_probe(probe: Probe, activations: Sequence[Tensor], examples: Sequence[ProbeExample]) -> float:
    """Fit a temperature and a class bias, merge them into the output layer, and return the calibrated loss."""
    output_layer = probe.network.eval().output
    logits = predict_log_probs(probe, activations, examples)
    labels = _concatenate_labels(examples)
    log_scale = torch.zeros((), requires_grad=True)
    bias = torch.zeros(logits.size(1), requires_grad=True)
    optimizer = torch.optim.LBFGS([log_scale, bias], line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        # The L2 penalty keeps both parameters finite when the classes are separable.
        penalty = (log_scale**2 + bias.square().sum()) / len(labels)
        loss = F.cross_entropy(logits * log_scale.exp() + bias, labels) + penalty
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    with torch.no_grad():
        scale = log_scale.exp().item()
        output_layer.weight *= scale
        output_layer.bias.mul_(scale).add_(bias.to(output_layer.bias.device))
    return compute_loss().item()
