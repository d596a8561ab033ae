"""The records that stages pass to each other. Their keys, and the order of tuple fields, are stored on disk."""

from dataclasses import asdict
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from rlmech.config.rlfr import Action
from rlmech.rlfr.claims import Claim, ClaimLabel, Outcome
from rlmech.rlfr.interventions.formatting import FlaggedClaim
from rlmech.rlfr.interventions.gates import GateResult
from rlmech.text.prompts import Prompt, get_prompt_text

Fact = tuple[str, str]  # subject and relation
StageInputs = dict[str, Any]  # the settings and hashes that determine a stage's output
Metrics = dict[str, Any]  # a section of `summary.json`

PROBE_SPLITS = ("test", "calibration", "fit")
SYNTHETIC_SPLIT = "primer"  # statements that are generated from a fact table, to pretrain the probes


class ClaimRecord(TypedDict):
    """A stored `Claim`."""

    start: int
    end: int
    label: ClaimLabel
    domain: str
    subject: str


class FlagRecord(TypedDict):
    """A claim that the probes found at character offsets `start` to `end`, and the intervention on it, if any."""

    start: int
    end: int
    risk: float
    at: NotRequired[int]  # the character offset of the insertion
    action: NotRequired[Action | None]
    text: NotRequired[str | None]
    outcome: NotRequired[Outcome | None]


class ResponseRecord(TypedDict, total=False):
    """A prompt with its response. Each stage adds its keys."""

    prompt: Prompt
    facts: list[Fact]  # the facts that a fact table's prompt asks for
    domain: str
    pool: str  # the name of the split
    response: str
    ids: list[int]  # absent for an annotated response
    truncated: bool
    claims: list[ClaimRecord]
    unlabelled: bool  # present only if labeling failed
    flags: list[FlagRecord]  # the claims that the monitor flagged
    found: list[FlagRecord]  # every claim that the probes found, at any risk


class InterventionRecord(TypedDict):
    """One distinct intervention on a labeled claim."""

    record: int  # the response's row index in `labels/claims.jsonl`
    claim: ClaimRecord
    flagged: tuple[str, str, str, int, int]  # the fields of a `FlaggedClaim`
    ids: list[int]
    verdict: GateResult
    samples: int  # the number of samples with this text
    action: Action
    text: str
    pool: NotRequired[str]  # the name of the split
    outcome: NotRequired[Outcome]


class IndexedClaim(NamedTuple):
    record_index: int  # the row index of the claim's response
    claim: ClaimRecord


class TokenClaim(NamedTuple):
    """A labeled claim at token indices `start` to `end`. Only held-out splits have the two baseline scores."""

    start: int
    end: int
    label: ClaimLabel
    domain: str
    log_probability: float = float("nan")
    entropy: float = float("nan")


class ActivationRecord(NamedTuple):
    """The labels of one response in the activation store."""

    split: str
    group: str  # the bootstrap group
    tags: list[int]  # one localization tag per token
    claims: list[TokenClaim]


def build_claim_record(claim: Claim) -> ClaimRecord:
    return cast(ClaimRecord, asdict(claim))


def get_decided_claims(record: ResponseRecord) -> list[ClaimRecord]:
    """Return the claims that are labeled true or false. Probe training and the metrics use only those."""
    return [claim for claim in record["claims"] if claim["label"] != "Insufficient Information"]


def build_flagged_claim(record: ResponseRecord, claim: ClaimRecord) -> FlaggedClaim:
    """Return `claim` with the context in `record` that an intervention prompt shows."""
    return FlaggedClaim.from_response(
        get_prompt_text(record["prompt"]), record["response"], claim["start"], claim["end"]
    )
