"""Probe architectures.

Each takes hidden states of shape (batch_size, num_tokens, num_layers, hidden_size), and a mask of shape
(batch_size, num_tokens) that is false for padding. The names of parameters, buffers and submodules are the keys of
stored safetensors files, and must not change.
"""

import torch
from torch import Tensor, nn

TAGGER_WINDOW_SIZE = 256
TAGGER_NUM_LAYERS = 4


class ProbeNetwork(nn.Module):
    """A linear output layer on the features that a subclass computes.

    Inputs are standardized first, because a few dimensions of a hidden state are hundreds of times larger than the
    others.
    """

    mean: Tensor
    deviation: Tensor
    output: nn.Linear

    def __init__(self, num_layers: int, hidden_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(num_layers, hidden_size))
        self.register_buffer("deviation", torch.ones(num_layers, hidden_size))
        self.dropout = nn.Dropout(0.2)

    def forward(self, hidden_states: Tensor, mask: Tensor) -> Tensor:
        return self.output(self.compute_features((hidden_states - self.mean) / self.deviation, mask))

    def compute_features(self, hidden_states: Tensor, mask: Tensor) -> Tensor:
        """Compute the output layer's input from standardized `hidden_states`."""
        raise NotImplementedError


class MeanPoolingNetwork(ProbeNetwork):
    """A linear probe on the mean over tokens. Its logits have shape (batch_size, num_classes)."""

    def __init__(self, num_layers: int, hidden_size: int, probe_size: int, num_classes: int) -> None:
        super().__init__(num_layers, hidden_size)
        self.output = nn.Linear(num_layers * hidden_size, num_classes)

    def compute_features(self, hidden_states: Tensor, mask: Tensor) -> Tensor:
        return self.dropout((hidden_states.flatten(2) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class AttentionPoolingNetwork(ProbeNetwork):
    """Attention pooling with one learned query per head. Its logits have shape (batch_size, num_classes).

    Each layer has its own RMSNorm, and the layers are concatenated along the token axis.
    """

    def __init__(
        self, num_layers: int, hidden_size: int, probe_size: int, num_classes: int, num_heads: int = 4
    ) -> None:
        super().__init__(num_layers, hidden_size)
        head_dim = probe_size // num_heads
        self.norms = nn.ModuleList(nn.RMSNorm(hidden_size) for _ in range(num_layers))
        self.queries = nn.Parameter(torch.zeros(hidden_size, num_heads))  # a key projection would be redundant
        self.values = nn.Parameter(torch.randn(num_heads, hidden_size, head_dim) / hidden_size**0.5)
        self.output = nn.Linear(head_dim * num_heads, num_classes)

    def compute_features(self, hidden_states: Tensor, mask: Tensor) -> Tensor:
        normalized = [norm(layer) for norm, layer in zip(self.norms, hidden_states.unbind(2), strict=True)]
        tokens = torch.cat(normalized, dim=1)
        scores = (tokens @ self.queries).masked_fill(~mask.repeat(1, len(self.norms))[..., None], -torch.inf)
        pooled = self.dropout(scores.softmax(1).mT @ tokens)  # (batch_size, num_heads, hidden_size)
        return torch.einsum("bhw,hws->bhs", pooled, self.values).flatten(1)


class ContrastNetwork(ProbeNetwork):
    """A bilinear probe on a span with one token of margin on each side. Its logits are (batch_size, num_classes).

    The hidden state before a claim encodes the model's prediction, and those of the claim encode the actual tokens.
    A linear function cannot compare the two, so this network multiplies their projections.
    """

    def __init__(self, num_layers: int, hidden_size: int, probe_size: int, num_classes: int) -> None:
        super().__init__(num_layers, hidden_size)
        input_size = num_layers * hidden_size
        projection_size = probe_size // 2
        self.dropout = nn.Dropout(0.4)
        self.expected = nn.Linear(input_size, projection_size)  # projects the token before the span
        self.said = nn.Linear(input_size, projection_size)  # projects the span's mean
        self.all = nn.Linear(3 * input_size, projection_size)
        self.output = nn.Linear(2 * projection_size, num_classes)

    def forward(self, hidden_states: Tensor, mask: Tensor) -> Tensor:
        last_index = mask.sum(1, keepdim=True) - 1
        positions = torch.arange(mask.size(1), device=mask.device)
        is_before = (positions == 0).expand_as(mask)
        is_inside = (positions > 0) & (positions < last_index)
        is_after = positions == last_index
        weights = torch.stack([is_before, is_inside, is_after], dim=1).float()
        weights = weights / weights.sum(2, keepdim=True).clamp(min=1)
        return super().forward(torch.einsum("bpt,btlw->bplw", weights, hidden_states), mask)

    def compute_features(self, hidden_states: Tensor, mask: Tensor) -> Tensor:
        """Compute features from three pooled states: the token before the span, the span, and the token after it."""
        segments = self.dropout(hidden_states.flatten(2))
        interaction = self.expected(segments[:, 0]) * self.said(segments[:, 1])
        return torch.cat([interaction, nn.functional.gelu(self.all(segments.flatten(1)))], dim=1)


class CausalTagger(ProbeNetwork):
    """A causal transformer with sliding-window attention. Its logits are (batch_size, num_tokens, num_classes)."""

    receptive_field = TAGGER_NUM_LAYERS * (TAGGER_WINDOW_SIZE - 1)  # earlier tokens that can affect a token's logits

    def __init__(
        self, num_layers: int, hidden_size: int, probe_size: int, num_classes: int, num_heads: int = 4
    ) -> None:
        super().__init__(num_layers, hidden_size)
        self.num_heads = num_heads
        self.input = nn.Linear(num_layers * hidden_size, probe_size)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                probe_size, num_heads, 2 * probe_size, 0.0, nn.SiLU(), batch_first=True, norm_first=True
            )
            for _ in range(TAGGER_NUM_LAYERS)
        )
        self.norm = nn.LayerNorm(probe_size)
        self.output = nn.Linear(probe_size, num_classes)

    def compute_features(self, hidden_states: Tensor, mask: Tensor) -> Tensor:
        """Encode the tokens with ALiBi position biases. Padding is on the right, so causality makes `mask` unneeded."""
        positions = torch.arange(hidden_states.size(1), device=hidden_states.device)
        distance = positions[:, None] - positions
        slopes = 4.0 ** -torch.arange(self.num_heads, device=hidden_states.device)
        is_masked = (distance < 0) | (distance >= TAGGER_WINDOW_SIZE)
        bias = (-slopes[:, None, None] * distance).masked_fill(is_masked, -torch.inf)
        tokens = self.input(nn.functional.rms_norm(hidden_states, hidden_states.shape[-1:]).flatten(2))
        for layer in self.blocks:
            tokens = layer(tokens, bias.repeat(len(tokens), 1, 1))
        return self.norm(tokens)


NETWORKS = {
    "linear": MeanPoolingNetwork,
    "attention": AttentionPoolingNetwork,
    "contrast": ContrastNetwork,
    "tagger": CausalTagger,
}
