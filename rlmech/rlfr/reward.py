"""The intervention reward: gates validate the format, probes score factuality, and λ sets the retraction rate."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from accelerate.utils import gather_object
from transformers import PreTrainedModel

from rlmech.config.rlfr import Action, InterventionConfig, ResponseConfig, UnitInterval
from rlmech.rewards.base import Reward, Score
from rlmech.rlfr.interventions.formatting import parse_intervention
from rlmech.rlfr.interventions.gates import PASSING_RESULTS, GateResult, SignalFunction, apply_gates
from rlmech.rlfr.probes import ProbeSet
from rlmech.rollout import Rollout
from rlmech.signals import Signal, SignalValues


class InterventionScore(NamedTuple):
    gate_result: GateResult
    action: Action | None  # None if the intervention failed a gate
    probability: float  # P(Fixed) for a correction, P(Correct Retract) for a retraction
    declared_action: Action | None = None  # the action that its response prefix forced

    def compute_reward(self, lambda_: float, maintain_reward: float = 0.0) -> float:
        """Return the reward. `lambda_` is subtracted from a retraction's probability.

        >>> round(InterventionScore("sound", "retract", 0.9).compute_reward(lambda_=0.3), 2)
        0.39
        """
        if self.gate_result in ("malformed", "illegible", "too long"):
            return -0.2
        if self.gate_result not in PASSING_RESULTS:
            return 0.0
        if self.action == "correct":
            return min(max(self.probability, 0.1), 0.65 if self.gate_result == "vaguer" else 0.95)
        if self.action == "retract":
            return 0.65 * min(max(self.probability - lambda_, 0.1), 0.95)
        return maintain_reward


def compute_next_lambda(lambda_: float, retraction_rate: float, target_rate: float, gain: float) -> float:
    """Return `lambda_` + `gain` × (`retraction_rate` − `target_rate`), clipped to [0, 1]."""
    return min(max(lambda_ + gain * (retraction_rate - target_rate), 0.0), 1.0)


def compute_balanced_lambda(scores: Sequence[InterventionScore]) -> float:
    """Return the λ at which declared retractions and declared corrections have the same mean reward.

    At that λ, an action's advantage depends only on the claim.
    """
    correction_reward = fmean(score.compute_reward(0) for score in scores if score.declared_action == "correct")
    retractions = [score for score in scores if score.declared_action == "retract"]

    def compute_imbalance(lambda_: float) -> float:
        return abs(fmean(score.compute_reward(lambda_) for score in retractions) - correction_reward)

    return min((percent / 100 for percent in range(101)), key=compute_imbalance)


class InterventionReward(Reward):
    """Rewards an intervention on a row's `flagged` claim. It uses the frozen model and no ground-truth label."""

    is_outcome = True

    name: str = "intervention"
    reads: Literal["frozen"] = "frozen"
    probes: Path
    digest: str = ""  # the probes' hash, so that a run does not resume with different probes
    warmed_up: bool = False
    retraction_target: UnitInterval = 0.4
    initial_lambda: UnitInterval = 0.0
    lambda_gain: float = 0.2
    balanced: bool = False
    maintain: float = 0.0
    declared: list[Action] = []  # noqa: RUF012 (pydantic copies it)
    responses: ResponseConfig = ResponseConfig()
    interventions: InterventionConfig = InterventionConfig()

    _gate_signal_function: SignalFunction | None = None
    _chat_template_kwargs: Mapping[str, Any] | None = None
    _metrics: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)

    @cached_property
    def probe_set(self) -> ProbeSet:
        return ProbeSet(self.probes)

    @property
    def needs_frozen_model(self) -> bool:
        return True  # a dry run needs this before the probes exist

    def configure_gates(
        self, signal_function: SignalFunction, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Set the function that computes the frozen model's signals, for `interventions.gates: model`."""
        self._chat_template_kwargs = chat_template_kwargs
        self._gate_signal_function = signal_function if self.interventions.gates == "model" else None

    def validate_model(self, model: PreTrainedModel) -> None:
        self.probe_set.classifier.validate_model(model)

    def signals(self) -> Sequence[Signal]:
        return self.probe_set.get_signals()

    def metrics(self) -> dict[str, float]:
        return self._metrics

    def score(self, rollout: Rollout, reading: SignalValues) -> Score:
        return self.score_batch([rollout], [reading])[0]

    def score_batch(self, rollouts: Sequence[Rollout], readings: Sequence[SignalValues]) -> Sequence[Score]:
        """Return each rollout's reward, or None for a row that pads a generation batch with too few flagged claims."""
        indices = [index for index, rollout in enumerate(rollouts) if rollout.row["flagged"]]
        gate_results = apply_gates(
            [rollouts[index].row["flagged"] for index in indices],
            [rollouts[index] for index in indices],
            self._gate_signal_function,
            self._chat_template_kwargs,
        )
        scores = {
            index: self._score_rollout(rollouts[index], readings[index], gate_result)
            for index, gate_result in zip(indices, gate_results, strict=True)
        }
        lambda_ = self._update_lambda(gather_object(list(scores.values())))
        rewards = {index: score.compute_reward(lambda_, self.maintain) for index, score in scores.items()}
        return [rewards.get(index) for index in range(len(rollouts))]

    def _score_rollout(self, rollout: Rollout, values: SignalValues, gate_result: GateResult) -> InterventionScore:
        declared_action = rollout.row.get("declared")
        intervention = parse_intervention(rollout.text) if gate_result in PASSING_RESULTS else None
        if intervention is None:
            return InterventionScore(gate_result, None, 0.0, declared_action)
        probability = self.probe_set.score_intervention(intervention.action, rollout.row["flagged"], rollout, values)
        return InterventionScore(gate_result, intervention.action, probability, declared_action)

    def _update_lambda(self, scores: Sequence[InterventionScore]) -> float:
        """Return this generation batch's λ, from all ranks' `scores`. The retraction rate excludes declared actions."""
        lambda_ = self.state.get("lambda", self.initial_lambda)
        action_counts = Counter(score.action for score in scores if not score.declared_action)
        passing_count = action_counts.total() - action_counts[None]
        rate = action_counts["retract"] / passing_count if passing_count else self.retraction_target
        if self.balanced and scores:
            lambda_ = compute_balanced_lambda(scores)
            lambda_ = compute_next_lambda(lambda_, rate, self.retraction_target, self.lambda_gain)
        else:
            self.state["lambda"] = compute_next_lambda(lambda_, rate, self.retraction_target, self.lambda_gain)
        actions: list[Action | None] = ["correct", "retract", "maintain", None]
        total = max(1, action_counts.total())
        action_rates = {f"{action or 'gated'}_share": action_counts[action] / total for action in actions}
        self._metrics = {"lambda": lambda_} | action_rates
        return lambda_
