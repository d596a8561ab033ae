"""The checks of one model type. Each returns a JSON object, and raises if the model fails it."""

from typing import Any

from rlmech import MechGRPOConfig, MechGRPOTrainer
from rlmech.backends import select_backend
from rlmech.models.backends import set_backend
from rlmech.rewards import ReasoningScore
from rlmech.signals import LensDivergence, get_unsupported_reason

from .models import build_model
from .signals import check_signals
from .training import train_one_step


def check_build(model_type: str) -> dict[str, Any]:
    return {"parameter_count": build_model(model_type).num_parameters()}


def check_trl_training(model_type: str) -> dict[str, Any]:
    train_one_step(build_model(model_type))
    return {}


def check_backend_signals(model_type: str) -> dict[str, Any]:
    """Check the signals on the transformers backend, and on the packed one if the parity check selects it."""
    model = build_model(model_type)
    results = {}
    for backend in dict.fromkeys([select_backend(model), "transformers"]):
        set_backend(model, backend)
        results[backend] = check_signals(model)
    return results


def check_rlmech_training(model_type: str) -> dict[str, Any]:
    """Train with GRPO-R, or with the outcome reward alone if rlmech rejects the lens."""
    model = build_model(model_type)
    rewards = [] if get_unsupported_reason(model, LensDivergence()) else [ReasoningScore()]
    trainer = train_one_step(model, MechGRPOTrainer, MechGRPOConfig, rewards)
    return {"backend": trainer.backend}


CHECKS = {
    "build": check_build,
    "trl": check_trl_training,
    "signals": check_backend_signals,
    "rlmech": check_rlmech_training,
}
