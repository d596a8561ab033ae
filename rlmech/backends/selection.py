"""Selects the backend of a model from the parity check, in agreement with the other ranks."""

from typing import Any, get_args

import torch
from accelerate.utils import gather_object
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlmech.backends.cache import read_results, write_results
from rlmech.backends.parity import describe_exception, run_parity_check
from rlmech.backends.small_models import ModelSpec
from rlmech.distributed.context import DistributedContext
from rlmech.errors import UserError, suggest_closest_name
from rlmech.models.backends import Backend, set_backend
from rlmech.models.loading import load_model
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

BACKEND_CHOICES = ("auto", *get_args(Backend))

_logged_model_names: set[str] = set()


def select_backend(
    model: PreTrainedModel,
    requested: str = "auto",
    context: DistributedContext | None = None,
    *,
    device: torch.device | None = None,
    autocast_dtype: torch.dtype | None = None,
) -> Backend:
    """Set the backend of `model` and return it: `packed` if that passes the parity check, or else `transformers`.

    The check reads none of the model's weights, and changes no random generator's state.

    Args:
        model: The model, with its PEFT wrapper if it has one. It may be sharded.
        requested: One of `BACKEND_CHOICES`. For `transformers`, nothing is checked.
        context: The ranks that must agree, each of which must call this function. By default, this process alone.
        device: The device that the model will run on. By default, its current one.
        autocast_dtype: The dtype of the autocast context that the model will run in, if any.

    Raises:
        UserError: If `requested` is `packed`, and the check fails on any rank.
    """
    _validate_backend_name(requested)
    backend: Backend = "transformers"
    if requested != "transformers":
        failure = _gather_first_failure(_find_failure(model, device, autocast_dtype), context or DistributedContext())
        if failure is None:
            backend = "packed"
        elif requested == "packed":
            raise UserError(
                f"The packed backend failed its parity check: {failure}. Set `backend` to `auto` or `transformers`."
            )
        else:
            _log_fallback(model, failure)
    set_backend(model, backend)
    return backend


def load_model_with_backend(
    name: str, dtype: str = "auto", backend: str = "auto", *, context: DistributedContext | None = None, **kwargs: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Call `load_model` with `name`, `dtype` and `kwargs`, and then `select_backend` with `backend` and `context`."""
    _validate_backend_name(backend)
    model, tokenizer = load_model(name, dtype, **kwargs)
    select_backend(model, backend, context)
    return model, tokenizer


def _validate_backend_name(name: str) -> None:
    if name not in BACKEND_CHOICES:
        raise UserError(f"Unknown backend {name!r}. {suggest_closest_name(str(name), BACKEND_CHOICES)}")


def _find_failure(
    model: PreTrainedModel, device: torch.device | None, autocast_dtype: torch.dtype | None
) -> str | None:
    """Return why the check fails on this rank, or None. It never raises, because the other ranks wait for it."""
    try:
        spec = ModelSpec.from_model(model, device, autocast_dtype)
        if (results := read_results(spec)) is None:
            results = run_parity_check(spec)
            write_results(spec, results)
    except Exception as error:
        logger.debug("The parity check raised an exception.", exc_info=error)
        return f"it raised {describe_exception(error)}"
    return next((result.describe_failure() for result in results if not result.passed), None)


def _gather_first_failure(local_failure: str | None, context: DistributedContext) -> str | None:
    if context.world_size == 1:
        return local_failure
    context.wait_for_all_ranks()  # this barrier has a long timeout, and the gather does not
    failures = gather_object([local_failure])
    if all(failures):
        return failures[0]
    return next((f"on rank {rank}, {failure}" for rank, failure in enumerate(failures) if failure), None)


def _log_fallback(model: PreTrainedModel, failure: str) -> None:
    """Log once for each model name, although a command may load a model several times or add an adapter to it."""
    name = model.name_or_path or model.config.model_type
    if name not in _logged_model_names:
        _logged_model_names.add(name)
        logger.warning("Using the transformers backend, because the packed one failed its parity check: %s.", failure)
