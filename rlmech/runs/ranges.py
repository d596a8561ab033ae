"""The valid ranges of TRL's and peft's numeric settings, most of which those libraries do not validate."""

import math
from collections.abc import Mapping
from typing import Any

from rlmech.errors import UserError

_POSITIVE = {
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "num_train_epochs"),
    *("steps_per_generation", "generation_batch_size", "num_generations", "num_generations_eval", "num_iterations"),
    *("max_completion_length", "temperature", "top_p", "repetition_penalty", "adam_epsilon", "logging_steps"),
    *("ref_model_sync_steps", "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size", "vllm_max_model_length"),
    *("sapo_temperature_neg", "sapo_temperature_pos", "delta", "pad_to_multiple_of", "ddp_timeout", "r", "lora_alpha"),
}
_AT_MOST_ONE = {"top_p", "min_p", "top_entropy_quantile", "ref_model_mixup_alpha", "vllm_gpu_memory_utilization"}
_BELOW_ONE = {"adam_beta1", "adam_beta2", "lora_dropout", "label_smoothing_factor"}
_MAY_BE_INFINITE = {"max_grad_norm", "epsilon_high", "delta", "vllm_importance_sampling_clip_max"}
_MINUS_ONE_DISABLES = {"max_steps", "top_k", "local_rank", "save_total_limit"}
_MAY_BE_NEGATIVE = {"entropy_coef", "entropy_coef_min"}
_MAX_SEED = 2**32 - 1


def validate_ranges(settings: Mapping[str, Any], section: str) -> None:
    """Reject the first number in `settings` that is out of range, naming it as a key of `section`."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            _validate_finite(value, f"{section}.{key}")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            constraint = _find_violated_constraint(key, value)
            if constraint:
                raise UserError(f"`{section}.{key}` must be {constraint}, not {value}.")


def _validate_finite(settings: Mapping[str, Any], section: str) -> None:
    for key, value in settings.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"`{section}.{key}` must be a finite number, not {value}.")


def _find_violated_constraint(key: str, value: float) -> str | None:
    if value == -1 and key in _MINUS_ONE_DISABLES:
        return None
    is_finite = isinstance(value, int) or math.isfinite(value) or (value == math.inf and key in _MAY_BE_INFINITE)
    constraints = {
        "a finite number": is_finite,
        "above 0, or -1 to train for `num_train_epochs`": key != "max_steps" or value > 0,
        "above 0": key not in _POSITIVE or value > 0,
        "at least 0": key in _MAY_BE_NEGATIVE or value >= 0,
        "at most 1": key not in _AT_MOST_ONE or value <= 1,
        "below 1": key not in _BELOW_ONE or value < 1,
        f"at most {_MAX_SEED}": not key.endswith("seed") or value <= _MAX_SEED,
    }
    return next((constraint for constraint, is_satisfied in constraints.items() if not is_satisfied), None)
