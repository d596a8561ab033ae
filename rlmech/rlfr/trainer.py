"""GRPO on interventions. A group is several interventions on one claim that the probes flagged in a new response."""

import logging
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

from accelerate.utils import gather_object
from torch import Tensor

from rlmech.compat.trl_trainer import get_pending_metrics
from rlmech.models.loading import get_context_length
from rlmech.rlfr.interventions.formatting import FlaggedClaim, build_intervention_prompt, format_response_prefix
from rlmech.rlfr.reward import InterventionReward
from rlmech.rollout import Rollout
from rlmech.signals import SignalValues
from rlmech.text.prompts import PromptBuilder
from rlmech.training.generation import Row
from rlmech.training.trainer import MechGRPOTrainer

PADDING_PROMPT = "Say nothing."  # for the groups that have no flagged claim


class ResponseClaims(NamedTuple):
    """The claims that the probes found in one response."""

    claim_count: int
    flagged_claims: list[FlaggedClaim]


def _filter_padding_warning(record: logging.LogRecord) -> bool:
    """Return False for TRL's warning that a padding row has no reward."""
    return PADDING_PROMPT not in record.getMessage()


class InterventionTrainer(MechGRPOTrainer):
    """Trains on interventions. A dataset row has the `prompt` for a response, and its untemplated text as `asked`."""

    max_tokens_setting = "rlfr.interventions.max_tokens"  # the config key that truncation warnings name

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        (self.reward,) = [reward for reward in self.rewards if isinstance(reward, InterventionReward)]
        self.reward.configure_gates(self.compute_frozen_signals, self.chat_template_kwargs)
        self._prompt_builder = PromptBuilder(self.generator.tokenizer, chat_template_kwargs=self.chat_template_kwargs)
        assert self.reference.frozen_model is not None
        if self.reward.warmed_up:  # the probes were fitted on the model before its warm-up
            self.reference.frozen_model.disable_adapter()
        logging.getLogger("trl.trainer.grpo_trainer").addFilter(_filter_padding_warning)

    def prepare_generation_inputs(self, rows: list[Row]) -> list[Row]:
        """Replace `rows` by intervention prompts, and set their response prefixes.

        Each rank samples one response per group. All ranks then select the same flagged claims, and take their shards.
        """
        group_size = self.num_generations
        group_count = len(rows) * self.accelerator.num_processes // group_size
        responses = gather_object(self._flag_claims(rows[::group_size]))
        claims = [claim for _, flagged_claims in responses for claim in flagged_claims]
        rng = Random(f"{self.args.seed} {self.state.global_step}")
        selected_claims = sorted(rng.sample(claims, min(group_count, len(claims))))
        group_rows = [self._create_row(claim) for claim in selected_claims]
        group_rows += [self._create_row(None)] * (group_count - len(selected_claims))

        metrics = get_pending_metrics(self)
        metrics["rlfr/claims_per_response"].append(fmean(claim_count for claim_count, _ in responses))
        metrics["rlfr/flags_per_response"].append(len(claims) / len(responses))
        metrics["rlfr/padding_share"].append(1 - len(selected_claims) / group_count)

        declared_actions = dict(enumerate(self.reward.declared))
        start = self.accelerator.process_index * len(rows)
        local_rows = [
            group_rows[index // group_size] | {"declared": declared_actions.get(index % group_size)}
            for index in range(start, start + len(rows))
        ]
        self.response_prefixes = [
            self.generator.tokenizer.encode(format_response_prefix(row["declared"]), add_special_tokens=False)
            for row in local_rows
        ]
        return local_rows

    def get_excluded_mask(self) -> Tensor:
        """Also exclude the groups whose rewards are all equal, which only the KL term would train."""
        batch = self.scored_batch
        rewards = (batch.reward_table * batch.reward_weights.cpu()).nansum(1).view(-1, self.num_generations)
        is_constant = rewards.amax(1) - rewards.amin(1) < 1e-6
        return super().get_excluded_mask() | is_constant.repeat_interleave(self.num_generations)

    def _flag_claims(self, rows: list[Row]) -> list[ResponseClaims]:
        """Sample a response to each of `rows`, and return its claims."""
        config = self.reward.responses
        rollouts = self.generate_rollouts(rows, config.max_tokens, config.temperature)
        signal_values = self.compute_frozen_signals(rollouts, self.reward.probe_set.get_signals())
        return [self._find_claims(rollout, values) for rollout, values in zip(rollouts, signal_values, strict=True)]

    def _find_claims(self, rollout: Rollout, signal_values: SignalValues) -> ResponseClaims:
        probes = self.reward.probe_set
        text = "".join(rollout.token_texts)
        claims = probes.claims.find_claims(probes.classifier.stack_hidden_states(signal_values))
        flagged_claims = []
        for span, probability in claims:
            start = rollout.offsets[span.start]
            end = rollout.offsets[span.end]
            if probability > probes.classifier.metadata.threshold and text[start:end].strip():
                flagged_claims.append(FlaggedClaim.from_response(rollout.row["asked"], text, start, end))
        return ResponseClaims(len(claims), [claim for claim in flagged_claims if self._fits_context(claim)])

    def _create_row(self, claim: FlaggedClaim | None) -> Row:
        """Return the row for an intervention on `claim`, or a padding row for None."""
        prompt = build_intervention_prompt(claim, self.reward.interventions.examples) if claim else PADDING_PROMPT
        return {"prompt": self._prompt_builder.build_prompt(prompt), "flagged": claim}

    def _fits_context(self, claim: FlaggedClaim) -> bool:
        """Return whether the prompt for `claim` and an intervention fit in the model's context length."""
        config = self.reward.interventions
        prompt_ids = self._prompt_builder.encode_prompt(build_intervention_prompt(claim, config.examples))
        return len(prompt_ids) + config.reserved_token_count < get_context_length(self.model)
