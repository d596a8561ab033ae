"""The parity check: runs each comparison on small random models, and decides whether its error is only rounding.

The first stage is in float32, where any error in the logic is far larger than rounding. The second is in the run's
precision and with its kernels, where the `packed` backend may differ from float32 about as much as transformers does.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rlmech.backends.checks import Check, ExampleFactory, list_checks
from rlmech.backends.small_models import ModelSpec, SmallModels, build_small_models
from rlmech.errors import UserError
from rlmech.generation.cuda_graphs import can_capture_graphs
from rlmech.models.backends import set_backend
from rlmech.models.hardware import use_ieee_float32
from rlmech.models.runner import ModelRunner
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

# The limit of the largest relative error. Rounding gives about 1e-6, and more where attention is sharply peaked.
FLOAT32_TOLERANCE = 1e-3
# Rounding may route a token to another expert, or move it across a discontinuity of an activation's gradient. So the
# second stage compares a quantile of the errors, and a failed check is repeated on other tokens: a bug fails on all.
ERROR_QUANTILE = 0.75
MAX_ERROR_RATIO = 3.0
ATTEMPT_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """The relative `error` of a check in one `precision`, or the `exception` that ended it."""

    name: str
    precision: str
    error: float | None = None  # None after an exception, or if the result was not finite
    tolerance: float | None = None
    exception: str | None = None
    is_deterministic: bool = True  # False after any exception but a `UserError`, such as running out of memory

    @property
    def passed(self) -> bool:
        return self.error is not None and self.tolerance is not None and self.error <= self.tolerance

    def describe_failure(self) -> str:
        """Return the cause of the failure, as a clause on one line."""
        subject = f"the {self.name} in {self.precision}"
        if self.exception:
            return self.exception if self.is_deterministic else f"{subject} failed: {self.exception}"
        if self.error is None:
            return f"{subject} is not finite"
        return f"{subject} differs from transformers' by {self.error:.1e} (tolerance {self.tolerance:.1e})"


def run_parity_check(spec: ModelSpec, *, stop_at_failure: bool = True) -> list[CheckResult]:
    """Compare the `packed` backend with transformers for `spec`. No random generator's state changes.

    An exception in a check is one of the results, and is not raised.
    """
    results = []
    with _isolate_torch_state(spec.device):
        for result in _iterate_results(spec):
            results.append(result)
            if stop_at_failure and not result.passed:
                break
    return results


def _iterate_results(spec: ModelSpec) -> Iterator[CheckResult]:
    try:
        models = build_small_models(spec)
    except Exception as error:
        yield _create_exception_result("construction of a small copy", spec.precision, error)
        return
    try:
        set_backend(models.float32_model, "packed")
        set_backend(models.run_model, "packed")
        use_graphs = can_capture_graphs(ModelRunner(models.run_model))
    except Exception as error:
        yield _create_exception_result("setup", spec.precision, error)
        return
    # Graphs are captured only in the run's precision: a float32 kernel that the run never calls may not allow it.
    for check in list_checks(use_graphs and spec.is_float32):
        yield _run_check(check, "float32", models, partial(_compare_in_float32, models))
    if not spec.is_float32:
        for check in list_checks(use_graphs):
            yield _run_check(check, spec.precision, models, partial(_compare_in_run_precision, models, spec))


def _run_check(
    check: Check, precision: str, models: SmallModels, compare: Callable[[Check, int], tuple[float, float]]
) -> CheckResult:
    """Return the first attempt that passes, or else the last. `compare` returns an error and its tolerance."""
    try:
        for seed in range(ATTEMPT_COUNT):
            if check.updates_weights:
                models.update_weights()
            error, tolerance = compare(check, seed)
            if not math.isfinite(error + tolerance):
                return CheckResult(name=check.name, precision=precision)
            if error <= tolerance:
                break
    except Exception as exception:
        return _create_exception_result(check.name, precision, exception)
    return CheckResult(name=check.name, precision=precision, error=error, tolerance=tolerance)


def _compare_in_float32(models: SmallModels, check: Check, seed: int) -> tuple[float, float]:
    model = models.float32_model
    examples = check.create_examples(ExampleFactory(model, seed))
    with use_ieee_float32():
        actual = check.compute_packed(model, examples)
        expected = check.compute_reference(model, examples)
    return _compute_relative_error(actual, expected, quantile=1), FLOAT32_TOLERANCE


def _compare_in_run_precision(models: SmallModels, spec: ModelSpec, check: Check, seed: int) -> tuple[float, float]:
    examples = check.create_examples(ExampleFactory(models.run_model, seed))
    with use_ieee_float32():
        expected = check.compute_reference(models.float32_model, examples)
    errors = []
    for compute in (check.compute_packed, check.compute_reference):
        torch.clear_autocast_cache()  # it holds casts of the old weights until the outermost autocast context exits
        with torch.autocast(spec.device.type, spec.autocast_dtype, enabled=spec.autocast_dtype is not None):
            actual = compute(models.run_model, examples)
        errors.append(_compute_relative_error(actual, expected, ERROR_QUANTILE))
    packed_error, transformers_error = errors
    return packed_error, MAX_ERROR_RATIO * transformers_error + FLOAT32_TOLERANCE


def _compute_relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor], quantile: float) -> float:
    """Return a `quantile` of the tensors' relative errors in the L2 norm, or infinity if any is not finite."""
    pairs = zip(actual, expected, strict=True)
    differences = torch.stack([(left.float() - right).norm() for left, right in pairs])
    norms = torch.stack([tensor.norm() for tensor in expected])
    if not differences.isfinite().all():
        return math.inf
    # Some gradients, such as that of a key's bias, are zero but for rounding. Unused weights have none at all.
    is_used = (norms > 0) | (differences > 0)
    return (differences / norms.clamp(min=0.01 * norms[is_used].mean()))[is_used].quantile(quantile).item()


def describe_exception(error: Exception) -> str:
    """Return the first line of the message of `error`, after its type unless it is a `UserError`."""
    message = str(error).strip().partition("\n")[0].rstrip(".")
    return message if isinstance(error, UserError) else f"{type(error).__name__}: {message}"


def _create_exception_result(name: str, precision: str, error: Exception) -> CheckResult:
    logger.debug("The parity check's %s raised an exception.", name, exc_info=error)
    return CheckResult(
        name=name,
        precision=precision,
        exception=describe_exception(error),
        is_deterministic=isinstance(error, UserError),
    )


@contextmanager
def _isolate_torch_state(device: torch.device) -> Iterator[None]:
    """Make the check independent of the caller's modes and seeds, compile nothing, and restore the generators."""
    with (
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.compiler.set_stance("force_eager"),
    ):
        torch.default_generator.manual_seed(0)
        yield
