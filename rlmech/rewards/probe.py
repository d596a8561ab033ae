"""The reward from a fitted probe, for the unit that it was fitted on: a claim, a step or the response."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from transformers import PreTrainedModel

from rlmech.errors import UserError
from rlmech.probes import Probe
from rlmech.probes.claims import ClaimProbes
from rlmech.rewards.advantages import RolloutGroup, center_advantages
from rlmech.rewards.base import Reward, Score
from rlmech.rollout import Rollout, Span
from rlmech.signals import Signal, SignalValues
from rlmech.text.steps import find_sentence_starts

MIN_SPAN_SCORE = 1e-9  # a score of 0 marks a token that no span covers


class ProbeReward(Reward):
    """Scores a span's tokens with the probability of the rewarded class, centered over the group's scored tokens.

    Other tokens and repeated claims get an advantage of 0. Without centering, a penalty would reward omitting claims,
    and a bonus would reward repeating them.
    """

    per = "token"

    name: str = Field("probe", description="The reward's name in metrics.")
    path: Path = Field(description="The directory of the fitted probe.")
    # There is no default, since the wrong sign would train the opposite behavior.
    direction: Literal["penalize", "reward"] = Field(
        description="Whether to penalize or reward what the probe detects."
    )
    digest: str = Field("", description="The probe's hash. It is recorded so that a run cannot resume with another.")

    _span_counts: list[int] = []  # noqa: RUF012 (pydantic copies it)

    def model_post_init(self, context: Any) -> None:
        probe_hash = self._probe.compute_hash()
        if self.digest not in ("", probe_hash):
            raise UserError(f"The probe in {self.path} has changed since this config was saved. Remove `digest`")
        self.digest = probe_hash

    @cached_property
    def _probe(self) -> Probe:
        path = self.path.expanduser()
        probe = Probe.load(path / "classification" if (path / "classification").is_dir() else path)
        if probe.metadata.unit not in ("claim", "step", "response"):
            raise UserError(f"The probe in {path} scores each {probe.metadata.unit}, not a claim, a step or a response")
        return probe

    @cached_property
    def _claim_probes(self) -> ClaimProbes:
        path = self.path.expanduser()
        directory = path if (path / "localization").is_dir() else path.parent
        return ClaimProbes(Probe.load(directory / "localization"), self._probe)

    def validate_model(self, model: PreTrainedModel) -> None:
        self._probe.validate_model(model)

    def signals(self) -> Sequence[Signal]:
        return self._probe.get_signals()

    def metrics(self) -> dict[str, float]:
        unit = self._probe.metadata.unit
        return {} if unit == "response" else {f"{unit}s_per_response": fmean(self._span_counts)}

    def score_batch(self, rollouts: Sequence[Rollout], readings: Sequence[SignalValues]) -> Sequence[Score]:
        self._span_counts = []
        return super().score_batch(rollouts, readings)

    def score(self, rollout: Rollout, reading: SignalValues) -> Score:
        hidden_states = self._probe.stack_hidden_states(reading)
        classify = self._classify_claims if self._probe.metadata.unit == "claim" else self._classify_spans
        spans = classify(rollout, hidden_states)
        self._span_counts = [*self._span_counts, len(spans)]
        scores = torch.zeros(len(rollout.ids))
        for (start, end), probability in spans:
            scores[start:end] = max(probability if self.direction == "reward" else 1 - probability, MIN_SPAN_SCORE)
        return scores

    def advantages(self, group: RolloutGroup) -> list[Tensor]:
        token_counts = [counts * (scores > 0) for scores, counts in zip(group.scores, group.tokens, strict=True)]
        if not any(counts.any() for counts in token_counts):
            return [torch.zeros_like(scores) for scores in group.scores]
        centered = center_advantages(group.scores, token_counts)
        return [self.weight * values * (counts > 0) for values, counts in zip(centered, token_counts, strict=True)]

    def _classify_claims(self, rollout: Rollout, hidden_states: Tensor) -> list[tuple[Span, float]]:
        """Return the span and probability of each distinct claim, which is identified by its sentence up to its end."""
        text = "".join(rollout.token_texts)
        sentence_starts = [0, *find_sentence_starts(text)]
        claims: dict[str, tuple[Span, float]] = {}
        for span, probability in self._claim_probes.find_claims(hidden_states):
            end = rollout.offsets[span.end]
            start = sentence_starts[bisect_right(sentence_starts, end - 1) - 1]
            claims.setdefault(text[start:end].strip().casefold(), (span, probability))
        return list(claims.values())

    def _classify_spans(self, rollout: Rollout, hidden_states: Tensor) -> list[tuple[Span, float]]:
        """Return the span and probability of each step, or of the response."""
        length = len(rollout.ids)
        if self._probe.metadata.unit == "step":
            spans = [Span(step.start, step.end) for step in rollout.steps]
        else:
            spans = [Span(0, length)]
        if length > 1 and rollout.ids[-1] in rollout.stop_ids:
            length -= 1  # the probe was fitted without the EOS token
        probabilities = self._probe.classify_spans(hidden_states[:length], spans)[:, 0].tolist()
        return list(zip(spans, probabilities, strict=True))
