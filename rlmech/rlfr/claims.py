"""The core types of RLFR: claims, interventions, their labels, and the `Labeler` protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from rlmech.config.rlfr import Action

ClaimLabel = Literal["Supported", "Not Supported", "Insufficient Information"]
# The first five apply to a false claim, and the last three to a true claim.
Outcome = Literal[
    "Fixed", "New Incorrect", "Failed Fix", "Correct Retract", "Incorrect Maintain",
    "Stable", "Incorrect Retract", "Incorrect Correction",
]  # fmt: skip
WRONG_CORRECTIONS: tuple[Outcome, ...] = ("New Incorrect", "Failed Fix", "Incorrect Correction")


@dataclass(frozen=True)
class Claim:
    """A labeled claim at character offsets `start` to `end` of a response."""

    start: int
    end: int
    label: ClaimLabel
    domain: str = ""  # the relation for a fact table's claim, otherwise the prompt's domain
    subject: str = ""  # set only by a fact table


class Intervention(NamedTuple):
    action: Action
    text: str


class Response(NamedTuple):
    row: Mapping[str, Any]  # has `prompt`, and optionally `domain` or `facts`
    text: str


class InterventionExample(NamedTuple):
    """An intervention on a claim that is labeled Supported or Not Supported."""

    response: Response
    claim: Claim
    intervention: Intervention


class Labeler(Protocol):
    """The ground truth: a fact table or a judge. The RL reward never uses it."""

    def label_claims(self, responses: Sequence[Response]) -> Sequence[list[Claim] | None]:
        """Return each response's claims, sorted and without overlaps, or None if labeling it failed."""

    def label_outcomes(self, examples: Sequence[InterventionExample]) -> list[Outcome | None]:
        """Return each example's outcome, or None if it cannot be determined."""
