"""Scoring of a rank's rollouts, with one forward pass of each model that the rewards use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rlmech.errors import UserError
from rlmech.models.zero3_inference import gather_for_inference
from rlmech.rewards import Reward
from rlmech.rollout import Rollout
from rlmech.signals import Signal, SignalValues, compute_signals, validate_signals
from rlmech.training.reward_functions import compute_scores
from rlmech.training.scored_batch import ScoredGenerationBatch

if TYPE_CHECKING:
    from rlmech.training.trainer import MechGRPOTrainer


class RolloutScorer:
    """Runs a trainer's `Reward` instances. TRL runs its plain reward functions and reward models."""

    def __init__(self, trainer: MechGRPOTrainer, all_rewards: Sequence[Any]) -> None:
        """`all_rewards` holds the rewards of every type, in the order of `reward_funcs`."""
        self._trainer = trainer
        for index, reward in enumerate(all_rewards):
            if isinstance(reward, Reward):
                self._register_reward(reward, index)

    def validate_images(self, images: Any) -> None:
        """Raise `UserError` if a generation batch has `images` and a reward needs signals."""
        if images is not None and (names := [reward.name for reward in self._trainer.rewards if reward.signals()]):
            raise UserError(
                "Signals are computed on text only, but the batch has `images`. Remove the images, or the rewards "
                f"that use signals: {', '.join(names)}."
            )

    def score_rollouts(self, rollouts: list[Rollout], reference_signals: Sequence[Signal]) -> ScoredGenerationBatch:
        """Score `rollouts`, and compute `reference_signals` in the frozen model's pass. Call it on every rank."""
        trainer = self._trainer
        is_training = trainer.model.training
        # Evaluation uses copies, so that its rows never calibrate a reward.
        rewards = trainer.rewards if is_training else [reward.copy_with_state() for reward in trainer.rewards]
        signals: dict[str, list[Signal]] = {"frozen": list(reference_signals), "policy": []}
        for reward in rewards:
            signals[reward.reads] += reward.signals()
        with trainer.autocast_inference():
            values = {source: self._compute_signals(source, rollouts, signals[source]) for source in signals}
            scores = {reward.name: compute_scores(reward, rollouts, values[reward.reads]) for reward in rewards}
        return ScoredGenerationBatch(
            rollouts=rollouts,
            rewards=rewards,
            scores=scores,
            frozen_signal_values=values["frozen"],
            group_size=trainer.num_generations if is_training else trainer.num_generations_eval,
            rank=trainer.accelerator.process_index,
        )

    def _compute_signals(self, source: str, rollouts: list[Rollout], signals: list[Signal]) -> list[SignalValues]:
        """Compute `signals` on the model that `source` names: "frozen" or "policy"."""
        frozen_model = self._trainer.reference.frozen_model
        if signals and source == "policy":
            with gather_for_inference(self._trainer.model):
                return compute_signals(self._trainer.model, rollouts, signals)
        if signals and frozen_model:
            with frozen_model.activate() as model:
                return compute_signals(model, rollouts, signals)
        return [{} for _ in rollouts]

    def _register_reward(self, reward: Reward, index: int) -> None:
        """Validate `reward` against the policy, and set the entry of TRL's `reward_weights` at `index`."""
        trainer = self._trainer
        if trainer.reward_func_names.count(reward.name) > 1:
            raise UserError(f"Two rewards are named {reward.name!r}. Give one of them another `name`.")
        if signals := reward.signals():
            with gather_for_inference(trainer.model):
                validate_signals(trainer.model, signals)
        reward.validate_model(trainer.model)
        if trainer.args.reward_weights:
            reward.weight *= trainer.args.reward_weights[index]
        # TRL logs a token or step reward's mean, but must not add it to the response's reward.
        trainer.reward_weights[index] = reward.weight if reward.per == "response" else 0
