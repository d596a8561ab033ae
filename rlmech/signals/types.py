"""The signals that can be computed from a model's internals. Most have one value per response token."""

from dataclasses import dataclass
from typing import get_args

from torch import Tensor

from rlmech.config.detection import Divergence
from rlmech.errors import UserError


@dataclass(frozen=True)
class LogProb:
    """Each token's log-probability at `temperature`, shape (num_tokens,)."""

    temperature: float = 1.0


@dataclass(frozen=True)
class Entropy:
    """The entropy, in nats, of the distribution that predicted each token, shape (num_tokens,)."""


@dataclass(frozen=True)
class LensDivergence:
    """The `divergence` of the logit lens from the model's output, averaged over `layers`, shape (num_tokens,).

    It uses the hidden state that predicts each token. Its mean over a step is that step's Reasoning Score.
    """

    layers: tuple[int, ...] | None = None
    divergence: Divergence = "reverse_kl"

    def resolve_layers(self, num_layers: int) -> tuple[int, ...]:
        """Return `self.layers`, or if it is None, up to 7 layers from `num_layers // 2` to `num_layers - 1`.

        >>> LensDivergence().resolve_layers(30)
        (15, 17, 20, 22, 24, 27, 29)
        """
        if self.layers is not None:
            return self.layers
        first = num_layers // 2
        last = num_layers - 1
        return tuple(sorted({round(first + (last - first) * i / 6) for i in range(7)}))


@dataclass(frozen=True)
class Hidden:
    """The hidden state at each token's own position, after `layer` decoder layers, shape (num_tokens, hidden_size)."""

    layer: int


@dataclass(frozen=True)
class HeadEntropy:
    """The entropy, in nats, of each head's attention from each token, shape (num_tokens, num_layers, num_heads).

    It is −Σ p log p over the tokens. In a model with attention sinks, their weights p sum to less than 1.

    Attributes:
        context: The number of the prompt's last tokens that precede the response's, at most the prompt's length.
        relative: Whether to divide by the logarithm of the number of visible keys, so that uniform attention is 1.
    """

    context: int = 0
    relative: bool = False


@dataclass(frozen=True)
class StepAttention:
    """The attention between steps, averaged over token pairs, heads and `layers`, shape (num_steps, num_steps).

    Layer j is the j-th decoder layer, counted from 1.
    """

    layers: tuple[int, ...] | None = None

    def resolve_layers(self, num_layers: int) -> tuple[int, ...]:
        """Return `self.layers`, or if it is None, the default layers of `LensDivergence` for `num_layers`."""
        if self.layers is not None:
            return self.layers
        return tuple(max(1, layer) for layer in LensDivergence().resolve_layers(num_layers))


Signal = LogProb | Entropy | LensDivergence | Hidden | HeadEntropy | StepAttention
SignalValues = dict[Signal, Tensor]  # on the CPU, in float32


def resolve_signal_layers(signal: Signal, num_layers: int) -> tuple[int, ...]:
    """Validate `signal` for a model with `num_layers`, and return the layers whose hidden states it needs."""
    match signal:
        case LensDivergence():
            layers = signal.resolve_layers(num_layers)
            _validate_layers(layers, 0, num_layers - 1, num_layers)  # the lens at the last layer is the output itself
            return layers
        case Hidden():
            _validate_layers((signal.layer,), 0, num_layers, num_layers)
            return (signal.layer,)
        case StepAttention():
            _validate_layers(signal.resolve_layers(num_layers), 1, num_layers, num_layers)
            return ()
        case LogProb() | Entropy() | HeadEntropy():
            return ()
    type_names = ", ".join(signal_type.__name__ for signal_type in get_args(Signal))
    raise UserError(f"{signal!r} is not a signal. Use an instance of one of these: {type_names}.")


def _validate_layers(layers: tuple[int, ...], first: int, last: int, num_layers: int) -> None:
    if not layers or not all(first <= layer <= last for layer in layers):
        raise UserError(
            f"Layers {list(layers)} are invalid for a model with {num_layers} decoder layers. "
            f"Choose from {first} to {last}."
        )
