"""`rlmech check-model`: the selected backend and the supported signals, with each check's error."""

from dataclasses import asdict
from typing import Any

from transformers import PreTrainedModel

from rlmech.backends.cache import describe_device, get_versions, write_results
from rlmech.backends.parity import describe_exception, run_parity_check
from rlmech.backends.small_models import ModelSpec
from rlmech.backends.throughput import measure_throughput
from rlmech.models.backends import Backend, set_backend
from rlmech.models.loading import load_model
from rlmech.signals import get_signal_support
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)


def diagnose_model(name: str, dtype: str = "auto", **kwargs: Any) -> dict[str, Any]:
    """Load a model as `load_model` does, run every check on it, and return the results as JSON values.

    The parity check runs even if it is cached, and replaces the cached results.
    """
    model, _ = load_model(name, dtype, **kwargs)
    spec = ModelSpec.from_model(model)
    results = run_parity_check(spec, stop_at_failure=False)
    write_results(spec, results)
    failure = next((result.describe_failure() for result in results if not result.passed), None)
    backend: Backend = "transformers" if failure else "packed"

    set_backend(model, backend)
    signals = {name: support._asdict() for name, support in get_signal_support(model).items()}
    backends: list[Backend] = ["transformers"] if failure else ["packed", "transformers"]
    return {
        "model": name,
        "model_type": spec.config.model_type,
        "adapter": spec.adapter_config.peft_type.value if spec.adapter_config else None,
        "precision": spec.precision,
        "device": describe_device(spec.device),
        "backend": backend,
        "fallback_reason": failure,
        "checks": [asdict(result) | {"passed": result.passed} for result in results],
        "signals": signals,
        "tokens_per_second": {backend: _measure_backend(model, backend) for backend in backends},
        "versions": get_versions(),
    }


def _measure_backend(model: PreTrainedModel, backend: Backend) -> dict[str, Any]:
    """Return the throughput on `backend`, or the exception that it raises."""
    set_backend(model, backend)
    try:
        return measure_throughput(model)
    except Exception as error:
        logger.debug("The %s backend raised an exception.", backend, exc_info=error)
        return {"exception": describe_exception(error)}
