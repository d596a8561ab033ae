"""Generates responses with continuous batching, on the model's own modules."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice, pairwise

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlmech.generation.base_engine import BaseEngine
from rlmech.generation.cuda_graphs import DecodeGraphs, can_capture_graphs
from rlmech.generation.kv_cache import DecodeBatch, ExtendBatch, KVCache, PrefillBatch, get_common_prefix_length
from rlmech.generation.request import GenerationRequest, SamplingParams, SequenceGroup
from rlmech.generation.scheduler import Scheduler
from rlmech.models.fused_linear import FusedLinearLayers
from rlmech.models.hardware import get_free_memory
from rlmech.models.packing import batch_by_token_count
from rlmech.models.runner import apply_softcap
from rlmech.text.prompts import validate_prompt_lengths


class GenerationEngine(BaseEngine):
    """The engine of the `packed` backend. Requests share their computation while their tokens are identical.

    It samples from a snapshot of the weights. With `layers`, a request finishes one step later, after a forward pass on
    its last token. `enforce_eager` disables CUDA graphs.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        sampling_params: SamplingParams,
        batch_size: int = 64,
        layers: Sequence[int] = (),
        *,
        enforce_eager: bool = False,
    ) -> None:
        super().__init__(model, sampling_params, batch_size, layers)
        self._fused_layers = FusedLinearLayers(self._runner.layers)
        self._lm_head = self._runner.build_lm_head()
        self._cache = KVCache()
        uses_graphs = not enforce_eager and can_capture_graphs(self._runner)
        self._graphs = DecodeGraphs(self._runner, self._cache, layers) if uses_graphs else None
        self._scheduler = Scheduler(
            self._cache,
            max_running=batch_size,
            max_cached_tokens=get_free_memory(self._runner.device) // 2 // self._runner.cache_bytes_per_token,
            max_new_tokens=sampling_params.max_tokens,
            max_length=self._max_length,
            on_resize=self._graphs.clear if self._graphs else None,
        )

    def generate(
        self, requests: Iterable[GenerationRequest], step_callback: Callable[[], object] = lambda: None
    ) -> Iterator[GenerationRequest]:
        requests = iter(requests)
        while True:
            self._add_requests(islice(requests, max(0, self.batch_size - len(self._scheduler.waiting))))
            if not self._scheduler.has_unfinished_requests():
                return
            finished_requests: list[GenerationRequest] = []
            with self._runner.disable_training(), self._fused_layers.install_forwards():
                while not finished_requests:
                    step_callback()
                    finished_requests = [request for request in self._run_step() if request.finished]
            yield from finished_requests

    def run_steps(self, requests: Iterable[GenerationRequest], step_count: int) -> None:
        known_requests = {*self._scheduler.waiting, *self._scheduler.list_running_requests()}
        self._add_requests(request for request in requests if request not in known_requests and not request.finished)
        with self._runner.disable_training(), self._fused_layers.install_forwards():
            for _ in range(step_count):
                if not self._scheduler.has_unfinished_requests():
                    break
                self._run_step()

    def preempt_request(self, request: GenerationRequest) -> None:
        """When `request` is added again, its keys and values are reused up to the first changed token."""
        self._scheduler.preempt_request(request)

    def _add_requests(self, requests: Iterable[GenerationRequest]) -> None:
        for request in requests:
            validate_prompt_lengths([request.all_ids], self._runner.context_length)
            self._scheduler.waiting.append(request)

    @torch.inference_mode()
    def _run_step(self) -> list[GenerationRequest]:
        """Sample one token for every running request, and return those requests."""
        scheduler = self._scheduler
        scheduled_groups = scheduler.schedule_requests()
        new_groups = [group for group in scheduled_groups if group[0] not in scheduler.preempted]
        resumed_groups = [group for group in scheduled_groups if group[0] in scheduler.preempted]

        final_states = [self._run_decode()] if scheduler.running else []
        final_states += [self._run_prefill(groups) for groups in _split_into_batches(new_groups)]
        final_states += [self._run_extend(groups) for groups in _split_into_batches(resumed_groups)]
        raw_logits = self._lm_head(torch.cat(final_states))
        logits = apply_softcap(raw_logits, self._runner.softcap)

        requests = scheduler.list_running_requests()
        tokens = self.sample_tokens(logits, scheduler.running)
        for request, token in zip(requests, tokens, strict=True):
            self._append_token(request, token)
        scheduler.update_running_groups()
        return requests

    def _append_token(self, request: GenerationRequest, token: int) -> None:
        """Append `token` and update the status, unless this step only computed the last token's hidden states."""
        if self._layers:
            self._update_status(request)
            if not request.finished:
                request.tokens.append(token)
        else:
            request.tokens.append(token)
            self._update_status(request)

    def _run_decode(self) -> Tensor:
        """Run the last token of each running group, and return the final states, (num_groups, hidden_size)."""
        groups = self._scheduler.running
        ids = [group[0].tokens[-1] for group in groups]
        positions = [group[0].length - 1 for group in groups]
        if self._graphs:
            output = self._graphs(ids, positions)
        else:
            batch = DecodeBatch(
                torch.tensor([ids, positions], device=self._runner.device),
                range(min(positions), max(positions) + 1),
                self._cache,
                get_common_prefix_length([group[0].prompt for group in groups]),
            )
            output = self._runner(batch, self._layers)
        self._store_hidden_states(output.hidden_states, groups, ([slot] for slot in range(len(groups))))
        return output.final_states

    def _run_prefill(self, groups: list[SequenceGroup]) -> Tensor:
        """Run all tokens of new `groups` into free slots, and return the final state of each last token."""
        sequences = [group[0].all_ids for group in groups]
        batch = PrefillBatch(sequences, self._runner.device, self._cache, first_slot=len(self._scheduler.running))
        output = self._runner(batch, self._layers)
        self._store_hidden_states(output.hidden_states, groups, (path.tolist() for path in batch.paths))
        self._scheduler.running += groups
        return output.final_states[torch.stack([path[-1] for path in batch.paths])]

    def _run_extend(self, groups: list[SequenceGroup]) -> Tensor:
        """Like `_run_prefill` for preempted `groups`, of which only the uncached tokens are run."""
        sequences = [group[0].all_ids for group in groups]
        caches = [self._scheduler.preempted.pop(group[0]).get_reusable_prefix(group[0].all_ids) for group in groups]
        batch = ExtendBatch(sequences, caches, self._runner.device)
        output = self._runner(batch, self._layers)
        ends = list(accumulate(batch.lengths))
        token_indices = (range(start, end) for start, end in pairwise([0, *ends]))
        self._store_hidden_states(output.hidden_states, groups, token_indices)
        for slot, cache in enumerate(batch.caches, len(self._scheduler.running)):
            self._cache.import_slot(slot, cache)
        self._scheduler.running += groups
        return output.final_states[[end - 1 for end in ends]]

    def _store_hidden_states(
        self, hidden_states: dict[int, Tensor], groups: list[SequenceGroup], token_indices: Iterable[Sequence[int]]
    ) -> None:
        """Store the response tokens' `hidden_states`. `token_indices` locates each group's latest tokens in them."""
        if not self._layers:
            return
        states = torch.stack([hidden_states[layer] for layer in self._layers], dim=1).float().cpu()
        for (request, *identical_requests), indices in zip(groups, token_indices, strict=True):
            new_count = min(len(request.tokens), len(indices))
            new_states = [states[index] for index in indices[len(indices) - new_count :]]
            if new_count > 1:  # a view would keep the prompts' states in memory too
                new_states = [state.clone() for state in new_states]
            request.hidden_states[len(request.tokens) - new_count :] = new_states
            for identical_request in identical_requests:
                identical_request.hidden_states = list(request.hidden_states)


def _split_into_batches(groups: list[SequenceGroup]) -> list[list[SequenceGroup]]:
    return [groups[batch] for batch in batch_by_token_count([group[0].length for group in groups])]
