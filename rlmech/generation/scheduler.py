"""Decides which requests run in each step, and assigns them to the slots of the KV cache."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from weakref import WeakKeyDictionary

from rlmech.generation.kv_cache import KVCache, SequenceKVCache
from rlmech.generation.request import GenerationRequest, SequenceGroup

MIN_CAPACITY_GROWTH = 256  # tokens


class Scheduler:
    """The request queues of a `GenerationEngine`.

    Args:
        cache: The KV cache, which the scheduler resizes.
        max_running: The maximum number of running requests.
        max_cached_tokens: The maximum of slots times capacity, unless one sequence alone is longer.
        max_new_tokens: The maximum number of sampled tokens per request.
        max_length: The maximum length of a prompt and its response.
        on_resize: Called after the cache's tensors are reallocated.

    Attributes:
        waiting: The requests that have no slot yet.
        running: The group in each slot. The cache has a slot per request, so that a group can always fork.
        preempted: The keys and values of the requests that `preempt_request` removed.
    """

    def __init__(
        self,
        cache: KVCache,
        *,
        max_running: int,
        max_cached_tokens: int,
        max_new_tokens: int,
        max_length: int,
        on_resize: Callable[[], None] | None = None,
    ) -> None:
        self._cache = cache
        self._max_running = max_running
        self._max_cached_tokens = max_cached_tokens
        self._max_new_tokens = max_new_tokens
        self._max_length = max_length
        self._on_resize = on_resize
        self.waiting: deque[GenerationRequest] = deque()
        self.running: list[SequenceGroup] = []
        self.preempted: WeakKeyDictionary[GenerationRequest, SequenceKVCache] = WeakKeyDictionary()

    def has_unfinished_requests(self) -> bool:
        return bool(self.running or self.waiting)

    def list_running_requests(self) -> list[GenerationRequest]:
        """Return the running requests in the order of their slots."""
        return [request for group in self.running for request in group]

    def schedule_requests(self) -> list[SequenceGroup]:
        """Resize the cache for the next step, and return the groups that leave `waiting` in it.

        The caller fills their slots and appends them to `running`. Running requests that no longer fit in the cache
        return to the front of `waiting`.
        """
        running_requests = self.list_running_requests()
        running_count = len(running_requests)
        candidates = [*running_requests, *islice(self.waiting, max(0, self._max_running - running_count))]
        required_capacity = max(request.length for request in candidates)
        grown_capacity = required_capacity + max(MIN_CAPACITY_GROWTH, required_capacity // 2)
        max_length = max(request.get_max_length(self._max_new_tokens, self._max_length) for request in candidates)
        capacity = max(required_capacity, min(grown_capacity, max_length))
        slot_count = max(1, min(len(candidates), self._max_cached_tokens // capacity))
        if required_capacity > self._cache.capacity or slot_count > self._cache.slot_count:
            while running_count > slot_count:
                evicted_group = self.running.pop()
                running_count -= len(evicted_group)
                self.waiting.extendleft(reversed(evicted_group))
            self._cache.resize(slot_count, capacity)
            if self._on_resize:
                self._on_resize()

        free_slot_count = min(self._cache.slot_count, len(candidates)) - running_count
        # A prefill costs a forward pass, so wait until it can serve several requests.
        if running_count and free_slot_count < min(len(self.waiting), self._cache.slot_count // 8):
            return []
        scheduled_count = min(free_slot_count, len(self.waiting))
        return _group_identical_requests([self.waiting.popleft() for _ in range(scheduled_count)])

    def update_running_groups(self) -> None:
        """Remove the finished requests after a step, and fork each group whose requests sampled different tokens."""
        for slot in reversed(range(len(self.running))):
            self._fork_group(slot)
            self._release_slot_if_empty(slot)

    def preempt_request(self, request: GenerationRequest) -> None:
        """Move `request` from `running` to `preempted`. A request that is not running is ignored."""
        for slot, group in enumerate(self.running):
            if request in group:
                self.preempted[request] = self._cache.export_slot(slot, request.all_ids[:-1])
                group.remove(request)
                self._release_slot_if_empty(slot)
                return

    def _fork_group(self, slot: int) -> None:
        groups_by_token: dict[int, SequenceGroup] = {}
        for request in self.running[slot]:
            if not request.finished:
                groups_by_token.setdefault(request.tokens[-1], []).append(request)
        groups = list(groups_by_token.values())
        self.running[slot] = groups[0] if groups else []
        for group in groups[1:]:
            self._cache.copy_slot(slot, len(self.running), group[0].length - 1)
            self.running.append(group)

    def _release_slot_if_empty(self, slot: int) -> None:
        """Move the last group into `slot` if it is empty, so that the occupied slots stay contiguous."""
        if self.running[slot]:
            return
        last_group = self.running.pop()
        if last_group:
            self._cache.copy_slot(len(self.running), slot, last_group[0].length - 1)
            self.running[slot] = last_group


def _group_identical_requests(requests: list[GenerationRequest]) -> list[SequenceGroup]:
    groups: dict[tuple[int, ...], SequenceGroup] = {}
    for request in requests:
        groups.setdefault(tuple(request.all_ids), []).append(request)
    return list(groups.values())
