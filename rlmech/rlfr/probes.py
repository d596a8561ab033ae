"""Loads RLFR's four probes, and the generation settings of the run that fitted them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rlmech.config.rlfr import Action, InterventionConfig, MonitorConfig, ResponseConfig
from rlmech.config.run import FewShotExample
from rlmech.errors import UserError
from rlmech.probes import Probe
from rlmech.probes.claims import ClaimProbes
from rlmech.rlfr.interventions.formatting import FlaggedClaim
from rlmech.rollout import Rollout, Span
from rlmech.signals import Hidden, SignalValues
from rlmech.storage.files import convert_read_errors
from rlmech.storage.manifest import PROBE_SET

METADATA_NAME = PROBE_SET.manifest_name
CORRECTION_CLASSES = ["Fixed", "New Incorrect", "Failed Fix", "Retracted", "Incorrect Maintain"]
RETRACTION_CLASSES = ["Correct Retract", "Incorrect Retract", "Not Retract"]


class MonitorMetadata(BaseModel):
    """The prompt and generation settings with which the probes were fitted."""

    format: int = PROBE_SET.format
    system_prompt: str | None = None
    instruction: str | None = None
    examples: list[FewShotExample] = []
    chat_template_kwargs: dict[str, Any] = {}
    stop_strings: list[str] = []
    model_init_kwargs: dict[str, Any] = {}  # the frozen model's commit, and the arguments that affect its weights
    responses: ResponseConfig = ResponseConfig()
    interventions: InterventionConfig = InterventionConfig()
    monitor: MonitorConfig = MonitorConfig()

    def save(self, directory: Path) -> None:
        PROBE_SET.write_manifest(directory, self.model_dump())


class ProbeSet:
    """The probes in `directory`, which is an RLFR run directory or its `probes/` subdirectory."""

    def __init__(self, directory: Path) -> None:
        if (directory / "probes").is_dir():
            directory /= "probes"
        if not PROBE_SET.exists_in(directory):
            raise UserError(
                f"{directory} has no complete set of RLFR probes. `rlmech rlfr fit` writes one to RUN/probes."
            )
        with convert_read_errors(directory / METADATA_NAME):
            self.metadata = MonitorMetadata.model_validate(PROBE_SET.read_manifest(directory))
        self.claims = ClaimProbes.load(directory)
        self.classifier = self.claims.classification
        self.reward_probes = {
            "correct": Probe.load(directory / "correction"),
            "retract": Probe.load(directory / "retraction"),
        }

    def get_signals(self) -> Sequence[Hidden]:
        return self.classifier.get_signals()

    def compute_hash(self) -> str:
        return "".join(probe.compute_hash()[:4] for probe in (*self.claims, *self.reward_probes.values()))

    def score_intervention(
        self, action: Action, flagged: FlaggedClaim, rollout: Rollout, signal_values: SignalValues
    ) -> float:
        """Return P(Fixed) for a correction, P(Correct Retract) for a retraction, and otherwise 0.

        `signal_values` holds the frozen model's hidden states on `rollout`.
        """
        if (probe := self.reward_probes.get(action)) is None:
            return 0.0
        span = get_scored_span(probe.metadata.network, flagged, rollout)
        return probe.classify_spans(probe.stack_hidden_states(signal_values), [span])[0, 0].item()


def get_scored_span(network: str, flagged: FlaggedClaim, rollout: Rollout) -> Span:
    """Return the tokens that a reward probe scores: the claim's replacement for `contrast`, otherwise all of them.

    Attention pooling learns which tokens matter, but the contrast network needs the claim's position.
    """
    if network == "contrast":
        return rollout.get_token_span(*flagged.find_replacement_span("".join(rollout.token_texts)))
    return Span(0, len(rollout.ids))
