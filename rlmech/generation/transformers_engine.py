"""Generates responses in static batches with transformers' `generate`, for any causal language model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlmech.generation.base_engine import BaseEngine
from rlmech.generation.batching import BatchingSupport, get_batching_support
from rlmech.generation.request import GenerationRequest, SamplingParams
from rlmech.generation.transformers_generate import run_generate
from rlmech.models.hardware import get_free_memory
from rlmech.models.packing import PackedBatch, batch_by_token_count
from rlmech.text.prompts import validate_prompt_lengths


class TransformersEngine(BaseEngine):
    """The engine of the `transformers` backend. It keeps no cache between batches, so a resumed request is rerun.

    Requests share a batch only where the other rows and the left padding do not change the model's logits.
    """

    def __init__(
        self, model: PreTrainedModel, sampling_params: SamplingParams, batch_size: int = 64, layers: Sequence[int] = ()
    ) -> None:
        super().__init__(model, sampling_params, batch_size, layers)
        self._model = model
        self._waiting: list[GenerationRequest] = []
        self._cache_bytes = get_free_memory(self._runner.device) // 2

    def generate(
        self, requests: Iterable[GenerationRequest], step_callback: Callable[[], object] = lambda: None
    ) -> Iterator[GenerationRequest]:
        requests = iter(requests)
        while True:
            self._add_requests(islice(requests, max(0, self.batch_size - len(self._waiting))))
            if not self._waiting:
                return
            batch = self._select_batch(self._waiting)
            self._run_batch(batch, self.sampling_params.max_tokens, step_callback)
            yield from [request for request in batch if request.finished]

    def run_steps(self, requests: Iterable[GenerationRequest], step_count: int) -> None:
        known_requests = set(self._waiting)
        self._add_requests(request for request in requests if request not in known_requests and not request.finished)
        end_lengths = {request: request.length + step_count for request in self._waiting}
        while pending := [request for request in self._waiting if request.length < end_lengths[request]]:
            batch = self._select_batch(pending)
            self._run_batch(batch, min(end_lengths[request] - request.length for request in batch), lambda: None)

    def preempt_request(self, request: GenerationRequest) -> None:
        if request in self._waiting:
            self._waiting.remove(request)

    def _add_requests(self, requests: Iterable[GenerationRequest]) -> None:
        for request in requests:
            validate_prompt_lengths([request.all_ids], self._runner.context_length)
            request.finished = False
            self._waiting.append(request)

    @cached_property
    def _batching(self) -> BatchingSupport:
        return get_batching_support(self._runner)

    def _select_batch(self, requests: list[GenerationRequest]) -> list[GenerationRequest]:
        """Return the first of `requests`, and the later ones that can share its batch and fit in memory."""
        if len(requests) == 1 or not self._batching.supports_equal_lengths:
            return requests[:1]
        first_length = requests[0].length
        batch = [
            request
            for request in requests
            if request.length == first_length or max(request.length, first_length) < self._batching.max_padded_width
        ][: self.batch_size]
        width = min(max(request.length for request in batch) + self.sampling_params.max_tokens, self._max_length)
        bytes_per_row = max(1, width * self._runner.cache_bytes_per_token)
        return batch[: max(1, self._cache_bytes // bytes_per_row)]

    def _run_batch(self, batch: list[GenerationRequest], max_steps: int, step_callback: Callable[[], object]) -> None:
        """Sample up to `max_steps` tokens for each request of `batch`, and remove the finished ones from the queue."""
        if self._layers:  # an edited request may need only its hidden states
            for request in batch:
                self._update_status(request)
        try:
            with self._runner.disable_training():
                if unfinished_requests := [request for request in batch if not request.finished]:
                    self._extend_requests(unfinished_requests, max_steps, step_callback)
                if self._layers:
                    self._store_hidden_states(batch)
        finally:
            self._waiting = [request for request in self._waiting if not request.finished]

    def _extend_requests(
        self, requests: list[GenerationRequest], max_steps: int, step_callback: Callable[[], object]
    ) -> None:
        def select_tokens(logits: Tensor) -> list[int] | None:
            rows = [row for row, request in enumerate(requests) if not request.finished]
            running_logits = logits if len(rows) == len(requests) else logits[rows]
            tokens = self.sample_tokens(running_logits, [[requests[row]] for row in rows])
            for row, token in zip(rows, tokens, strict=True):
                requests[row].tokens.append(token)
                self._update_status(requests[row])
            if all(request.finished for request in requests):
                return None
            step_callback()
            return [request.tokens[-1] for request in requests]

        # Finished rows keep growing, so the batch ends at the width limit. The other rows resume in a narrower one.
        lengths = {request.length for request in requests}
        max_width = self._max_length
        if len(lengths) > 1:
            max_width = min(max_width, self._batching.max_padded_width)
        max_steps = max(1, min(max_steps, max_width - max(lengths)))
        step_callback()
        with ExitStack() as hooks:
            if self._runner.has_float32_head:
                hooks.enter_context(self._runner.lm_head.register_forward_hook(self._compute_float32_logits))
            sequences = [request.all_ids for request in requests]
            run_generate(self._model, sequences, select_tokens, max_steps=max_steps, device=self._runner.device)

    def _compute_float32_logits(self, lm_head: nn.Module, args: tuple[Tensor, ...], _output: Tensor) -> Tensor:
        bias = getattr(lm_head, "bias", None)
        with torch.autocast(args[0].device.type, enabled=False):
            return F.linear(args[0].float(), self._runner.lm_head_weight, None if bias is None else bias.float())

    def _store_hidden_states(self, requests: list[GenerationRequest]) -> None:
        """Compute the hidden states of all response tokens of `requests` in a separate forward pass."""
        for indices in batch_by_token_count([request.length for request in requests]):
            batch = PackedBatch([request.all_ids for request in requests[indices]], self._runner.device)
            hidden_states = self._runner.compute_hidden_states(batch, self._layers)
            states = torch.stack([hidden_states[layer] for layer in self._layers], dim=1)
            for request, path in zip(requests[indices], batch.paths, strict=True):
                request.hidden_states = list(states[path[len(request.prompt) :]].float().cpu())
