"""Batched computation of signals for rows of responses, each of which is reduced to a few small arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Self

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlmech.backends import load_model_with_backend
from rlmech.config.fields import BackendName
from rlmech.data.columns import Record, RowError
from rlmech.data.responses import build_rollout_from_record
from rlmech.detection.results import Arrays, RowResult, UnscoredRow
from rlmech.distributed.context import DistributedContext
from rlmech.models.fused_linear import FusedLinearLayers
from rlmech.models.loading import hash_parameters
from rlmech.models.metadata import read_generation_settings
from rlmech.models.packing import BATCH_TOKENS, batch_by_token_count
from rlmech.models.runner import ModelRunner
from rlmech.rollout import Rollout
from rlmech.signals import LensDivergence, Signal, SignalValues, compute_signals, get_unsupported_reason
from rlmech.signals.types import resolve_signal_layers
from rlmech.text.steps import StepRule
from rlmech.utils.hashing import hash_json

CPU_BATCH_TOKENS = 2048  # small enough for a layer's activations to fit in the CPU cache


class FeatureExtractor:
    """A scoring model with its tokenizer and chat template arguments."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        self._runner = ModelRunner(model)
        self.num_layers = len(self._runner.layers)

    @classmethod
    def load(
        cls,
        name: str,
        dtype: str,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        backend: BackendName = "auto",
        context: DistributedContext | None = None,
    ) -> Self:
        """Load the model `name`. `chat_template_kwargs` default to those that it was trained with."""
        if chat_template_kwargs is None:
            chat_template_kwargs = read_generation_settings(name).chat_template_kwargs
        return cls(*load_model_with_backend(name, dtype, backend, context=context), chat_template_kwargs)

    @cached_property
    def identity(self) -> list[str | None]:
        """The model's part of a cache key: its weights, its chat template and the template's arguments."""
        template_arguments = [hash_json(self.chat_template_kwargs)] if self.chat_template_kwargs else []
        return [hash_parameters(self.model), self.tokenizer.chat_template, *template_arguments]

    @cached_property
    def _fused_layers(self) -> FusedLinearLayers:
        return FusedLinearLayers(self._runner.layers)

    def _use_fused_layers(self) -> AbstractContextManager[None]:
        """The parity check covers the fused layers only as a part of the `packed` backend."""
        return self._fused_layers.install_forwards() if self._runner.backend == "packed" else nullcontext()

    def find_unsupported_signals(self, signals: Iterable[Signal]) -> dict[Signal, str]:
        """Return each of `signals` that cannot be computed on this model, with the reason."""
        return {signal: reason for signal in signals if (reason := get_unsupported_reason(self.model, signal))}

    def build_rollout(self, record: Record, step_rule: StepRule = "paragraph") -> Rollout:
        """Tokenize the prompt and response of `record`, and split the response into steps by `step_rule`."""
        return build_rollout_from_record(
            self.tokenizer, record, step_rule, chat_template_kwargs=self.chat_template_kwargs
        )

    def resolve_lens_layers(self, layers: Sequence[int] | None) -> list[int]:
        """Validate the logit lens's `layers` for this model, or return the default ones if `layers` is None."""
        signal = LensDivergence(None if layers is None else tuple(layers))
        return list(resolve_signal_layers(signal, self.num_layers))

    def extract_features(
        self,
        records: Sequence[Record],
        signals: Sequence[Signal],
        step_rule: StepRule,
        reduce_signals: Callable[[Rollout, SignalValues], Arrays],
    ) -> Iterator[RowResult]:
        """Yield, for each of `records` in order, its features or an `UnscoredRow`.

        Args:
            records: The rows.
            signals: The signals to compute.
            step_rule: How responses are split into steps.
            reduce_signals: Computes the features of one rollout from its signal values.
        """
        rows: list[Rollout | UnscoredRow] = []
        for record in records:
            try:
                rows.append(self._build_scorable_rollout(record, step_rule))
            except RowError as error:
                rows.append(UnscoredRow(error.reason))
        lengths = [len(row.prompt_ids) + len(row.ids) if isinstance(row, Rollout) else 0 for row in rows]
        max_batch_tokens = CPU_BATCH_TOKENS if self._runner.device.type == "cpu" else BATCH_TOKENS
        for batch in batch_by_token_count(lengths, max_batch_tokens):
            rollouts = [row for row in rows[batch] if isinstance(row, Rollout)]
            with self._use_fused_layers():
                batch_values = iter(compute_signals(self.model, rollouts, signals))
            for row in rows[batch]:
                if isinstance(row, UnscoredRow):
                    yield row
                    continue
                signal_values = next(batch_values)
                if all(values.isfinite().all() for values in signal_values.values()):
                    yield reduce_signals(row, signal_values)
                else:
                    yield UnscoredRow("the model's activations overflowed; try --dtype float32")

    def _build_scorable_rollout(self, record: Record, step_rule: StepRule) -> Rollout:
        """Tokenize `record`, and raise `RowError` if it is invalid, empty or longer than the model's context."""
        rollout = self.build_rollout(record, step_rule)
        token_count = len(rollout.prompt_ids) + len(rollout.ids)
        context_length = self._runner.context_length
        if token_count > context_length:
            reason = f"the prompt and response have {token_count} tokens, and the context length is {context_length}"
            raise RowError(record.location, reason)
        if not rollout.ids:
            raise RowError(record.location, "the response is empty")
        return rollout


def describe_unsupported_signals(reasons: Mapping[Signal, str]) -> str:
    """Format the result of `find_unsupported_signals` as one sentence for each signal type."""
    reasons_by_name = {type(signal).__name__: reason.rstrip(".") for signal, reason in reasons.items()}
    return " ".join(f"{name} cannot be computed: {reason}." for name, reason in reasons_by_name.items())
