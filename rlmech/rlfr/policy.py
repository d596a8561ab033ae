"""Runs a policy outside training, together with the frozen model whose hidden states the probes score."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from itertools import islice
from typing import Any

from peft import PeftModel
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from rlmech.backends import load_model_with_backend
from rlmech.config.fields import BackendName
from rlmech.config.rlfr import Action, InterventionConfig, ResponseConfig
from rlmech.data.responses import build_rollout_from_text
from rlmech.generation import BaseEngine, create_engine
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.models.backends import get_backend, set_backend
from rlmech.models.loading import get_context_length, get_eos_token_ids
from rlmech.rlfr.interventions.formatting import FlaggedClaim, build_intervention_prompt, format_response_prefix
from rlmech.rlfr.interventions.gates import GatedRollout, apply_gates
from rlmech.rlfr.probes import MonitorMetadata
from rlmech.rlfr.records import ResponseRecord
from rlmech.rollout import Rollout
from rlmech.signals import Signal, SignalValues, compute_signals
from rlmech.text.prompts import Prompt, PromptBuilder
from rlmech.text.stop_strings import StopStrings, ends_at_stop
from rlmech.utils.logging import create_progress_bar

RESPONSE_BATCH_SIZE = 96
INTERVENTION_BATCH_SIZE = 192  # most of a claim's interventions are identical, and are computed once
SIGNAL_BATCH_SIZE = 128


def _copy_without_adapter(model: PeftModel) -> PeftModel:
    """Copy the modules but share the weights. Disabling the adapter per sentence costs as much as its forward pass."""
    with model.disable_adapter():
        copied_model = deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    set_backend(copied_model, get_backend(model))
    return copied_model


class InferencePolicy:
    """Generates responses and interventions. It is its own scoring model until a frozen model is loaded.

    Args:
        name: A Hub id, or a model, adapter or run directory.
        dtype: The dtype of the weights, or "auto".
        metadata: The prompt and generation settings.
        init_kwargs: Arguments of `from_pretrained`.
        backend: The requested backend of the policy and of its scoring model.
    """

    def __init__(
        self,
        name: str,
        dtype: str,
        metadata: MonitorMetadata,
        init_kwargs: Mapping[str, Any] | None = None,
        backend: BackendName = "auto",
    ) -> None:
        self.model, self.tokenizer = load_model_with_backend(name, dtype, backend, **init_kwargs or {})
        self.metadata = metadata
        self.stop_ids = get_eos_token_ids(self.model, self.tokenizer)
        self.scoring_model = self.model
        self.requested_backend = backend
        self._name = name
        self._dtype = dtype
        self._stop_strings = StopStrings(self.tokenizer, metadata.stop_strings)
        examples = [(example.prompt, example.response) for example in metadata.examples]
        self._response_builder = PromptBuilder(
            self.tokenizer, metadata.system_prompt, metadata.instruction, examples, metadata.chat_template_kwargs
        )
        self._intervention_builder = PromptBuilder(self.tokenizer, chat_template_kwargs=metadata.chat_template_kwargs)

    def load_scoring_model(self, name: str, init_kwargs: Mapping[str, Any] | None = None) -> None:
        """Make `name` the scoring model. If the policy is an adapter on it, they share their weights."""
        if name == self._name:
            return
        if isinstance(self.model, PeftModel) and self.model.name_or_path == name:
            self.scoring_model = _copy_without_adapter(self.model)
        else:
            self.scoring_model, _ = load_model_with_backend(
                name, self._dtype, self.requested_backend, **init_kwargs or {}
            )

    def compute_signals(self, rollouts: Sequence[Rollout], signals: Sequence[Signal]) -> list[SignalValues]:
        """Compute `signals` on each rollout with the scoring model."""
        return compute_signals(self.scoring_model, rollouts, signals)

    def iterate_signals(self, rollouts: Sequence[Rollout], signals: Sequence[Signal]) -> Iterator[SignalValues]:
        """Yield the scoring model's `signals` on each rollout, keeping only one batch in memory."""
        for start in range(0, len(rollouts), SIGNAL_BATCH_SIZE):
            yield from self.compute_signals(rollouts[start : start + SIGNAL_BATCH_SIZE], signals)

    @property
    def is_scoring_model(self) -> bool:
        return self.scoring_model is self.model

    def create_response_engine(self, layers: Sequence[int] = ()) -> BaseEngine:
        """Create an engine for responses that also stores the hidden states of `layers`."""
        sampling_params = self._build_sampling_params(self.metadata.responses)
        return create_engine(self.model, sampling_params, RESPONSE_BATCH_SIZE, layers)

    @cached_property
    def response_engine(self) -> BaseEngine:
        return self.create_response_engine()

    @cached_property
    def _intervention_engine(self) -> BaseEngine:
        sampling_params = self._build_sampling_params(self.metadata.interventions)
        return create_engine(self.model, sampling_params, INTERVENTION_BATCH_SIZE)

    def _build_sampling_params(self, config: ResponseConfig | InterventionConfig) -> SamplingParams:
        return SamplingParams(config.max_tokens, self.stop_ids, config.temperature, stop_strings=self._stop_strings)

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """Encode `prompt` with the run's system prompt, instruction and few-shot examples."""
        return self._response_builder.encode_prompt(prompt)

    def encode_intervention_prompt(self, flagged: FlaggedClaim) -> list[int]:
        """Encode the prompt that asks for an intervention on `flagged`."""
        prompt = build_intervention_prompt(flagged, self.metadata.interventions.examples)
        return self._intervention_builder.encode_prompt(prompt)

    @cached_property
    def end_of_turn_token_id(self) -> int:
        """The id of the token that ends the model's turn."""
        token_id = self.tokenizer.chat_template and get_chat_template_end_of_turn_token_id(self.tokenizer)
        return token_id or self.tokenizer.eos_token_id

    def encode_text(self, text: str) -> list[int]:
        """Encode `text` as plain text: no special token is added or recognized."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def build_rollout(self, prompt_ids: list[int], ids: list[int]) -> Rollout:
        """Build a rollout that keeps the tokens after a stop string, since an insertion may contain one."""
        truncated = not ends_at_stop(prompt_ids, ids, self.stop_ids, self._stop_strings)
        return Rollout(prompt_ids, ids, self.tokenizer, self.stop_ids, {}, "sentence", truncated, self._stop_strings)

    def restore_rollout(self, record: ResponseRecord) -> Rollout:
        """Build the rollout of `record` from its token ids, or from its text if it is an annotated response."""
        if "ids" in record:
            return self.build_rollout(self.encode_prompt(record["prompt"]), record["ids"])
        template_kwargs = self.metadata.chat_template_kwargs
        return build_rollout_from_text(
            self.tokenizer, record["prompt"], record["response"], chat_template_kwargs=template_kwargs
        )

    def generate_responses(self, prompts: Sequence[Prompt], seeds: Iterable[int]) -> list[Rollout]:
        """Sample one response to each prompt, with the corresponding seed."""
        requests = [
            GenerationRequest(self.encode_prompt(prompt), seed) for prompt, seed in zip(prompts, seeds, strict=False)
        ]
        with create_progress_bar() as bar:
            list(bar.track(self.response_engine.generate(requests), len(requests), description="Generating responses"))
        return [self.build_rollout(request.prompt, request.tokens) for request in requests]

    def generate_interventions(
        self, flagged_claims: Sequence[FlaggedClaim], seeds: Iterable[int], declared_actions: Sequence[Action | None]
    ) -> list[list[GatedRollout]]:
        """Sample and gate one intervention per claim and declared action. For None, the policy chooses the action.

        Returns:
            One group per claim. It is empty if the claim's prompt fills the model's context.
        """
        if not flagged_claims:
            return []
        config = self.metadata.interventions
        prefixes = [self.encode_text(format_response_prefix(action)) for action in declared_actions]
        reserved_token_count = max(map(len, prefixes)) + config.reserved_token_count
        groups: list[list[GenerationRequest]] = []
        for flagged, seed in zip(flagged_claims, seeds, strict=False):
            ids = self.encode_intervention_prompt(flagged)
            fits_context = len(ids) + reserved_token_count < get_context_length(self.model)
            group = [GenerationRequest(ids, seed * 1009 + index, list(prefix)) for index, prefix in enumerate(prefixes)]
            groups.append(group if fits_context else [])
        requests = [request for group in groups for request in group]
        list(self._intervention_engine.generate(requests))
        rollouts = [self.build_rollout(request.prompt, request.tokens) for request in requests]
        repeated_claims = [flagged for flagged, group in zip(flagged_claims, groups, strict=True) for _ in group]
        signal_function = self.compute_signals if config.gates == "model" else None
        results = apply_gates(repeated_claims, rollouts, signal_function, self.metadata.chat_template_kwargs)
        gated_rollouts = map(GatedRollout, rollouts, results, strict=True)
        return [list(islice(gated_rollouts, len(group))) for group in groups]
