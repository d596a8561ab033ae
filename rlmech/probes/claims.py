"""Claim detection: the localization probe finds claims, and the classification probe scores them."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

from torch import Tensor

from rlmech.probes.probe import Probe
from rlmech.rollout import Span

TAGS = ["begin", "inside", "outside"]
BEGIN, INSIDE, OUTSIDE = range(3)


def decode_bio_tags(tags: list[int], offset: int = 0) -> list[Span]:
    """Convert per-token BIO `tags` to spans. `offset` is the index of the first token.

    >>> decode_bio_tags([OUTSIDE, BEGIN, INSIDE, BEGIN, OUTSIDE, INSIDE])
    [Span(start=1, end=3), Span(start=3, end=4), Span(start=5, end=6)]
    """
    spans: list[Span] = []
    for position, tag in enumerate(tags, offset):
        if tag == INSIDE and spans and spans[-1].end == position:
            spans[-1] = Span(spans[-1].start, position + 1)
        elif tag != OUTSIDE:
            spans.append(Span(position, position + 1))
    return spans


class ClaimProbes(NamedTuple):
    """A localization probe and a classification probe that take the hidden states of the same layers."""

    localization: Probe
    classification: Probe

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load both probes from the subdirectories of `directory`."""
        return cls(Probe.load(directory / "localization"), Probe.load(directory / "classification"))

    def find_claims(self, hidden_states: Tensor, boundaries: Sequence[int] = ()) -> list[tuple[Span, float]]:
        """Return each claim's token span and the probability that the claim is false.

        Args:
            hidden_states: Of one response, shape (num_tokens, num_layers, hidden_size).
            boundaries: Ascending token indices. If given, each claim lies between two consecutive ones.
        """
        offset = boundaries[0] if boundaries else 0
        tags = self.localization.tag_tokens(hidden_states, offset).argmax(-1).tolist()
        spans = []
        for start, end in pairwise(boundaries or [0, len(hidden_states)]):
            spans += decode_bio_tags(tags[start - offset : end - offset], start)
        risks = self.classification.classify_spans(hidden_states, spans)[:, 0].tolist()
        return list(zip(spans, risks, strict=True))
