"""Construction of a reward from its entry in a config."""

import annotationlib
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rlmech.config.validation import validate_config, validate_keys
from rlmech.errors import UserError, suggest_closest_name
from rlmech.rewards import Accuracy, AttentionEntropy, Format, ProbeReward, ReasoningScore, Reward
from rlmech.utils.imports import import_callable

BUILT_IN_REWARDS: dict[str, type[Reward]] = {
    "accuracy": Accuracy,
    "format": Format,
    "reasoning_score": ReasoningScore,
    "probe": ProbeReward,
    "attention_entropy": AttentionEntropy,
}


def build_reward(name: str, kind: str, weight: float | None, options: Mapping[str, Any]) -> Reward | Callable[..., Any]:
    """Build a `Reward` or a TRL reward function.

    Args:
        name: The reward's name in metrics.
        kind: A built-in type, or the import path of a class, a reward function or a factory of one.
        weight: The weight of a `Reward`, or None for its default. The caller applies a reward function's weight.
        options: The other keys of the config entry.
    """
    target: Any = _resolve_reward_type(kind)
    location = f"rewards.{name}"
    if isinstance(target, type) and issubclass(target, Reward):
        if inspect.isabstract(target):
            raise UserError(f"The reward {kind!r} needs a `score` method.")
        fields = {**options, "name": name}
        if weight is not None:
            fields["weight"] = weight
        return validate_config(target, fields, location)
    function = _build_reward_function(target, kind, options, location)
    vars(function)["reward_name"] = name
    return function


def _build_reward_function(target: Any, kind: str, options: Mapping[str, Any], location: str) -> Callable[..., Any]:
    """Bind `options` to a reward function, or pass them to a factory such as `get_soft_overlong_punishment`."""
    parameters = inspect.signature(target, annotation_format=annotationlib.Format.STRING).parameters.values()
    variadic_kinds = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    parameter_names = [parameter.name for parameter in parameters if parameter.kind not in variadic_kinds]
    validate_keys(options, ["name", "type", "weight", *parameter_names], location)
    accepts_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if accepts_kwargs and not isinstance(target, type):
        return partial(target, **options)
    if {"prompts", "completions", "completion_ids"} & set(parameter_names):
        raise UserError(f"The reward function {kind!r} must accept **kwargs: TRL passes it every data column.")
    try:
        function = target(**options)
    except TypeError as error:
        raise UserError(f"{location}: {error}") from error
    return partial(function)  # a new object, on which the caller can set an attribute


def _resolve_reward_type(kind: str) -> Callable[..., Any]:
    if kind in BUILT_IN_REWARDS:
        return BUILT_IN_REWARDS[kind]
    if not {".", ":"} & set(kind):
        raise UserError(
            f"Unknown reward {kind!r}. {suggest_closest_name(kind, BUILT_IN_REWARDS)} "
            "Specify a custom reward as `module:name`."
        )
    return import_callable(kind, f"the reward {kind!r}")
