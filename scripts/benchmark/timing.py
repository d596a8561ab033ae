"""Measures the elapsed time and the peak memory of an implementation's process."""

import resource
import time
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from rlmech.utils.process_settings import configure_process

from .catalog import TUNED_SUFFIX
from .options import Options
from .processes import RSS_UNIT
from .report import Result


def read_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_calls(work: Callable[[], object], calls: int) -> list[float]:
    seconds = []
    for _ in range(calls):
        start = read_clock()
        work()
        seconds.append(read_clock() - start)
    return seconds


def build_result(seconds: list[float], model: PreTrainedModel) -> Result:
    """Return `seconds` with the peak memory so far: torch's allocation on a GPU, and otherwise the resident size."""
    if model.device.type == "cuda":
        peak, device = torch.cuda.max_memory_allocated(), torch.cuda.get_device_name()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
        device = f"{torch.backends.cpu.get_cpu_capability()} × {torch.get_num_threads()}"
    dtype = str(model.dtype).removeprefix("torch.")
    return {"seconds": seconds, "gigabytes": peak / 1e9, "hardware": f"{dtype}, {device}"}


def measure_repeatedly(work: Callable[[], object], model: PreTrainedModel, options: Options) -> Result:
    return build_result(time_calls(work, 1 + options.repeats), model)


def configure_allocator(implementation: str) -> str:
    """Apply rlmech's process settings unless `implementation` is a stock baseline, and return its base name."""
    if implementation in ("rlmech", "products") or implementation.endswith(TUNED_SUFFIX):
        configure_process()
    return implementation.removesuffix(TUNED_SUFFIX)
