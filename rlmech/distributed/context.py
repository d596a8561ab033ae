"""The process group that `accelerate launch` started: ranks, sharding and main-rank-only sections."""

import atexit
import gc
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from accelerate import PartialState

from rlmech.compat.python_atexit import run_exit_handlers
from rlmech.distributed.network import select_network_interface
from rlmech.errors import UserError

_is_main_rank_only = ContextVar("is_main_rank_only", default=False)


@dataclass(frozen=True)
class DistributedContext:
    """This process's `rank` among `world_size` ranks. `DistributedContext()` is a single process.

    An entry point creates one with `from_launcher` and passes it down. Code that runs inside `run_on_main_rank` must
    be given `DistributedContext()`: there, a collective of several ranks raises instead of deadlocking.
    """

    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_launcher(cls) -> Self:
        """Join the launcher's process group. Inside `run_on_main_rank`, return a single-process context."""
        if _is_main_rank_only.get():
            return cls()
        select_network_interface()
        # Without `cpu`, each CPU process would report a world size of 1.
        state = PartialState(cpu=not torch.cuda.is_available())
        return cls(state.process_index, state.num_processes)

    def shard_by_rank[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's items: every `world_size`-th one."""
        return items[self.rank :: self.world_size]

    def wait_for_all_ranks(self) -> None:
        """Block until every rank has called this method."""
        if self.world_size == 1:
            return
        if _is_main_rank_only.get():
            raise RuntimeError("A main-rank-only section started a collective. Pass it `DistributedContext()`.")
        dist.barrier(_get_process_group())

    def run_on_main_rank[T](self, action: Callable[[], T]) -> T:
        """Wait for all ranks, run `action` on rank 0, and return its result on all. If it raises, all ranks raise."""
        if self.world_size == 1:
            return action()
        self.wait_for_all_ranks()
        if self.rank != 0:
            result, error = _broadcast_outcome(None, None)
            if error is not None:
                raise error
            return result
        token = _is_main_rank_only.set(True)
        try:
            result = action()
            _broadcast_outcome(result, None)  # a result that cannot be serialized raises before anything is sent
        except BaseException as error:
            is_user_error = isinstance(error, UserError | OSError)
            _broadcast_outcome(
                None, UserError(str(error)) if is_user_error else RuntimeError(f"Rank 0 failed: {error!r}")
            )
            raise
        finally:
            _is_main_rank_only.reset(token)
        return result

    @contextmanager
    def enter_on_main_rank(self, manager: Any) -> Iterator[None]:
        """Hold a context `manager`, such as a lock, on rank 0 while all ranks run the block."""
        with ExitStack() as stack:

            def enter_manager() -> None:
                stack.enter_context(manager)

            self.run_on_main_rank(enter_manager)
            yield


def _broadcast_outcome(result: Any, error: Exception | None) -> list[Any]:
    values = [result, error]
    dist.broadcast_object_list(values, src=0, group=_get_process_group())
    return values


@cache
def _get_process_group() -> Any:
    """Create a group with a long timeout, because a rank with long responses can finish hours after the others."""
    atexit.register(_destroy_process_group)
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))


def _destroy_process_group() -> None:
    """Stop gloo's threads. One that is still running when the interpreter shuts down aborts the process."""
    _get_process_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
        gc.collect()
        time.sleep(0.1)  # a group that a model still references survives: let its threads take the GIL and finish


def run_and_exit(program: Callable[[], object]) -> NoReturn:
    """Run a launched process's `program`, and exit without the interpreter's shutdown.

    The shutdown aborts if one of gloo's threads is still running. After a failure it may also wait for the other
    ranks, while the launcher waits for this one to exit before it stops them.
    """
    exit_code: Any = 0
    try:
        program()
    except SystemExit as system_exit:
        exit_code = system_exit.code or 0
        if not isinstance(exit_code, int):
            print(exit_code, file=sys.stderr)
            exit_code = 1
    except KeyboardInterrupt:
        exit_code = 130
    except Exception:
        traceback.print_exc()
        exit_code = 1
    atexit.unregister(_destroy_process_group)
    run_exit_handlers()  # experiment trackers finish in theirs
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)
