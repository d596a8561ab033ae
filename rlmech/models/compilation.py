"""Compiles reductions over large tensors, which then make fewer passes over memory."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from rlmech.compat.torch_dynamo import get_compiler_error_type
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

# torch's cache key omits the CPU type, and a kernel built for one SIMD width gives wrong results at another.
COMPILE_OPTIONS: dict[str, Any] = {"cpp.simdlen": 512} if torch.backends.cpu.get_cpu_capability() == "AVX512" else {}


def compile_if[Function: Callable[..., Any]](when: Callable[[Tensor], bool]) -> Callable[[Function], Function]:
    """Return a decorator that compiles a function lazily, with dynamic shapes. If that fails, it runs in eager mode.

    Args:
        when: A predicate on the function's first argument. Calls for which it is false run in eager mode.
    """
    return partial(_wrap_with_compilation, when)


def _wrap_with_compilation(should_compile: Callable[[Tensor], bool], function: Callable[..., Any]) -> Any:
    compiled_function: Callable[..., Any] | None = None

    @wraps(function)
    def call_function(values: Tensor, *args: Any) -> Any:
        nonlocal compiled_function
        if not should_compile(values):
            return function(values, *args)
        if compiled_function is None:
            compiled_function = torch.compile(function, dynamic=True, options=COMPILE_OPTIONS)
        try:
            return compiled_function(values, *args)
        except get_compiler_error_type() as error:
            logger.warning("Running %s uncompiled, which is slower: %s", function.__name__, str(error).splitlines()[0])
            compiled_function = function
            return function(values, *args)

    return call_function
