"""Runs decoding steps as CUDA graphs, which avoids launching each of a step's kernels from Python."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import finalize

import torch
from torch import Tensor

from rlmech.generation.kv_cache import DecodeBatch, KVCache
from rlmech.models.hooks import has_active_hooks
from rlmech.models.runner import ModelOutput, ModelRunner

# Smaller graphs are no faster.
MIN_GRAPH_BATCH_SIZE = 16
MIN_POSITION_BUCKET_SIZE = 256

_free_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def can_capture_graphs(runner: ModelRunner) -> bool:
    """Return whether the model of `runner` is on a single GPU, and its decoding step can be replayed."""
    is_on_one_gpu = all(weight.is_cuda and weight.device == runner.device for weight in runner.body.parameters())
    return is_on_one_gpu and can_replay_graph(runner)


def can_replay_graph(runner: ModelRunner) -> bool:
    """Return whether a CUDA graph can replay a decoding step: it has no active hooks or data-dependent branches."""
    rope_parameters = str(getattr(runner.config, "rope_parameters", ""))
    return (
        not has_active_hooks(runner.body)
        and not _has_experts(runner)
        and not getattr(runner.model, "is_quantized", False)
        and not any(rope_type in rope_parameters for rope_type in ("dynamic", "longrope"))
    )


def _has_experts(runner: ModelRunner) -> bool:
    """Return whether the decoder layers route tokens to experts, which may read the routing on the host."""
    return any(weight.dim() > 2 or "expert" in name for name, weight in runner.layers.named_parameters())


class DecodeGraphs:
    """The graphs of a decoding step. A graph has fixed shapes, so each step is padded to one of a few buckets."""

    def __init__(self, runner: ModelRunner, cache: KVCache, layers: Sequence[int]) -> None:
        self._runner = runner
        self._cache = cache
        self._layers = layers
        self._graphs: dict[tuple[int, range], CapturedGraph] = {}

    def __call__(self, ids: list[int], positions: list[int]) -> ModelOutput:
        """Decode one token in each of the first slots. The output is valid until the next call."""
        batch_size = len(ids)
        next_power_of_two = 1 << (batch_size - 1).bit_length()
        padded_size = min(max(MIN_GRAPH_BATCH_SIZE, next_power_of_two), self._cache.slot_count)
        # The padding repeats the first token, and writes only to free slots.
        inputs = torch.tensor([values + values[:1] * (padded_size - batch_size) for values in (ids, positions)])
        position_range = self._round_position_range(positions)
        bucket = (padded_size, position_range)
        if bucket not in self._graphs:
            run_step = partial(_run_decode_step, self._runner, self._cache, self._layers, position_range)
            pool_owner = next(iter(self._graphs.values()), None)
            self._graphs[bucket] = CapturedGraph(run_step, inputs.to(self._runner.device), pool_owner)
        final_states, hidden_states = self._graphs[bucket](inputs)
        unpadded_states = {layer: states[:batch_size] for layer, states in hidden_states.items()}
        return ModelOutput(final_states[:batch_size], unpadded_states)

    def clear(self) -> None:
        """Discard all graphs. Resizing the cache invalidates them, because they hold its addresses."""
        self._graphs.clear()

    def _round_position_range(self, positions: list[int]) -> range:
        """Return the range of `positions`, widened by up to a quarter. Only a sliding window uses its start."""
        next_power_of_two = 1 << max(positions).bit_length()
        bucket_size = max(MIN_POSITION_BUCKET_SIZE, next_power_of_two // 8)
        has_sliding_window = getattr(self._runner.config, "sliding_window", None)
        start = min(positions) // bucket_size * bucket_size if has_sliding_window else 0
        end = (max(positions) // bucket_size + 1) * bucket_size
        return range(start, min(end, self._cache.capacity))


def _run_decode_step(
    runner: ModelRunner, cache: KVCache, layers: Sequence[int], position_range: range, inputs: Tensor
) -> ModelOutput:
    return runner(DecodeBatch(inputs, position_range, cache), layers)


class CapturedGraph:
    """A function of one tensor, captured as a CUDA graph.

    Args:
        function: The function to capture.
        static_input: An example input, which becomes the graph's input buffer.
        pool_owner: A graph whose memory pool and stream this one shares. A call of any graph in the pool invalidates
            the outputs of all of them.
    """

    def __init__(
        self, function: Callable[[Tensor], Any], static_input: Tensor, pool_owner: CapturedGraph | None
    ) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._input = static_input
        self._stream: torch.cuda.Stream
        if pool_owner is None:
            self._stream = _acquire_stream(self, static_input.device)
            torch.cuda.empty_cache()  # this graph starts a pool, and the allocator cannot free old ones during capture
        else:
            self._stream = pool_owner._stream
        main_stream = torch.cuda.current_stream(static_input.device)
        self._stream.wait_stream(main_stream)
        with torch.cuda.stream(self._stream):  # `torch.cuda.graph` would empty the allocator's cache for every graph
            if pool_owner is None:
                function(static_input)  # a warm-up, because libraries' lazy initialization cannot be captured
            pool = pool_owner._graph.pool() if pool_owner else None
            # Other threads, such as NCCL's watchdog, keep using the GPU during capture.
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._output = function(static_input)
            finally:
                self._graph.capture_end()
        main_stream.wait_stream(self._stream)

    def __call__(self, inputs: Tensor) -> Any:
        self._input.copy_(inputs)
        self._graph.replay()
        return self._output


def _acquire_stream(graph: CapturedGraph, device: torch.device) -> torch.cuda.Stream:
    """Reserve a stream until `graph` is garbage-collected.

    Pools must not share one: graphs use their stream's cuBLAS workspace, and destroying any of them frees it.
    """
    free_streams = _free_streams[device]
    stream = free_streams.pop() if free_streams else torch.cuda.Stream(device)
    finalize(graph, free_streams.append, stream)
    return stream
