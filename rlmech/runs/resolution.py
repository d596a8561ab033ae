"""Resolves a config into the trainer's arguments, with all the validation that needs no model or data."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from peft import LoraConfig
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from rlmech.config.run import Config
from rlmech.config.validation import convert_validation_error, validate_keys
from rlmech.config.yaml_syntax import format_config
from rlmech.errors import UserError
from rlmech.models.hardware import get_default_dtype
from rlmech.rewards import AttentionEntropy, Reward
from rlmech.rewards.registry import BUILT_IN_REWARDS, build_reward
from rlmech.runs.memory_estimate import describe_sizes
from rlmech.runs.ranges import validate_ranges
from rlmech.runs.tools import ToolSet
from rlmech.training.arguments import MechGRPOConfig, get_zero_stage, validate_arguments
from rlmech.training.trainer import MechGRPOTrainer
from rlmech.utils.extras import require_extra

_TRAINER_CHOICES = {  # TRL validates these only after the first generation batch
    "loss_type": ("grpo", "dapo", "dr_grpo", "cispo", "bnpo", "sapo", "luspo", "vespo"),
    "eval_strategy": ("no",),  # `data.holdout` and `eval:` replace it
    "scale_rewards": ("none", "group", "batch"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
}
_UNSUPPORTED_TRAINER_KEYS = {
    "reward_weights": "Give each reward its own `weight`.",
    "resume_from_checkpoint": "Running the same command again resumes the run.",
    "save_only_model": "A run cannot resume from such a checkpoint. `save_total_limit` saves disk space.",
    "push_to_hub": "It would upload the entire run directory, with your data. Use `hf upload REPO RUN/final`.",
}
_ALWAYS_SAVED_TRAINER_KEYS = (
    "loss_type",
    "scale_rewards",
    "max_completion_length",
    "mask_truncated_completions",
    "beta",
    "seed",
)
_SCALAR_TYPES = (int, float, bool, int | None, float | None, bool | None, "int", "float", "bool")


class ResolvedConfig:
    """A validated config, with its rewards and the libraries' config objects built.

    Attributes:
        rewards: A `Reward` or a TRL reward function for each entry of `config.rewards`.
        reward_weights: The weight of each of `rewards`.
        args: The trainer's arguments.
        lora: peft's config, or None for full fine-tuning.
        tool_set: The imported tools, environments and rollout function.
        max_tokens_setting: The config key that limits the response length, for messages.
    """

    def __init__(self, config: Config, trainer_class: type[MechGRPOTrainer] = MechGRPOTrainer) -> None:
        self.config = config
        self.trainer_class = trainer_class
        self.max_tokens_setting = getattr(trainer_class, "max_tokens_setting", "trainer.max_completion_length")
        config.register_masks()
        weighted_rewards = [_build_weighted_reward(entry) for entry in config.rewards]
        self.rewards = [reward for reward, _ in weighted_rewards]
        self.reward_weights = [weight for _, weight in weighted_rewards]
        self.tool_set = ToolSet(config)
        if not config.environment:  # its `get_reward` may be the outcome reward
            _validate_outcome_reward([reward for reward, weight in weighted_rewards if weight])
        self.args = self._build_arguments()
        self._validate_arguments()
        self.lora = None
        if config.lora is not None:
            defaults = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
            self.lora = _build_dataclass(LoraConfig, defaults | config.lora, "lora")
        if config.quantization:
            self._add_quantization_config()

    @property
    def dtype(self) -> str:
        """The dtype to load the model in. Trainable weights are float32, since bfloat16 rounds off small updates."""
        if get_zero_stage(self.args) is not None:  # DeepSpeed's optimizer holds the float32 copy
            return _get_compute_dtype(self.args)
        if self.config.dtype != "auto":
            return self.config.dtype
        return str(get_default_dtype()).removeprefix("torch.") if self.lora else "float32"

    @property
    def needs_answers(self) -> bool:
        """Whether the data must have an `answer` column."""
        has_holdout = any(entry.holdout for entry in self.config.data.list_sources().values())
        return has_holdout or any(entry["type"] == "accuracy" for entry in self.config.rewards)

    @property
    def load_kwargs(self) -> dict[str, Any]:
        """The arguments of the model's `from_pretrained`."""
        return {"trust_remote_code": self.args.trust_remote_code} | (self.args.model_init_kwargs or {})

    def to_dict(self) -> dict[str, Any]:
        """Return `get_values()` as it may be saved or printed: with references, and without secrets."""
        return self.config.export_values(self.get_values())

    def get_values(self) -> dict[str, Any]:
        """Return the config with every reward's default options. It includes secrets."""
        values = self.config.model_dump(mode="json")
        for entry, reward, weight in zip(values["rewards"], self.rewards, self.reward_weights, strict=True):
            entry |= reward.model_dump(mode="json") if isinstance(reward, Reward) else {"weight": weight}
        values["trainer"] |= {key: getattr(self.args, key) for key in _ALWAYS_SAVED_TRAINER_KEYS}
        return values

    def format_dry_run(self, device_count: int | None = None) -> str:
        """Return the output of `--dry-run`: the config as YAML, followed by `describe_sizes(device_count)`."""
        return format_config(self.to_dict()) + self.describe_sizes(device_count)

    def describe_sizes(self, device_count: int | None = None) -> str:
        """Return the batch sizes and the memory estimate on `device_count` devices, as YAML comments."""
        lines = describe_sizes(self.config, self.args, self.lora, self.rewards, device_count)
        return "".join(f"# {line}".rstrip() + "\n" for line in lines)

    def _build_arguments(self) -> MechGRPOConfig:
        settings = dict(self.config.trainer)
        for key, value in settings.items():
            if key.endswith("_strategy") and value is False:  # YAML parses an unquoted `no` as false
                settings[key] = "no"
        for key, alternative in _UNSUPPORTED_TRAINER_KEYS.items():
            if settings.get(key):
                raise UserError(f"Remove `trainer.{key}`. {alternative}")
        if {"dtype", "torch_dtype"} & set(settings.get("model_init_kwargs") or ()):
            raise UserError("Set `dtype` at the top of the config, not in `trainer.model_init_kwargs`.")
        trl_weights = [  # a `Reward` applies its weight itself
            1.0 if isinstance(reward, Reward) else weight
            for reward, weight in zip(self.rewards, self.reward_weights, strict=True)
        ]
        defaults = {"disable_tqdm": True, "reward_weights": trl_weights}
        return _build_dataclass(MechGRPOConfig, defaults | settings, "trainer")

    def _add_quantization_config(self) -> None:
        """Translate `quantization` into `args.model_init_kwargs`, from which adapters record it."""
        init_kwargs = self.args.model_init_kwargs or {}
        if "quantization_config" in init_kwargs:
            raise UserError("Set either `quantization` or `trainer.model_init_kwargs.quantization_config`, not both.")
        if self.lora is None:
            raise UserError("Quantized weights cannot be trained. Set `lora`, or remove `quantization`.")
        if get_zero_stage(self.args) == 3:
            raise UserError("ZeRO-3 cannot partition quantized weights. Use DDP or ZeRO-2, or remove `quantization`.")
        require_extra("bitsandbytes")
        options: dict[str, Any] = {"load_in_8bit": True}
        if self.config.quantization == "4bit":
            options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": self.dtype}
        self.args.model_init_kwargs = init_kwargs | {"quantization_config": {"quant_method": "bitsandbytes", **options}}

    def _validate_arguments(self) -> None:
        args = self.args
        for key, choices in _TRAINER_CHOICES.items():
            if getattr(args, key) not in choices:
                raise UserError(f"`trainer.{key}` cannot be {getattr(args, key)!r}. Choose from: {', '.join(choices)}.")
        if "wandb" in args.report_to:
            require_extra("wandb")
        if args.use_vllm:
            require_extra("vllm")
        rlmech_rewards = [reward for reward in self.rewards if isinstance(reward, Reward)]
        validate_arguments(
            args, rlmech_rewards, adapted=self.config.lora is not None, has_tools=self.tool_set.has_tool_loop
        )
        if get_zero_stage(args) is not None and self.config.dtype not in ("auto", _get_compute_dtype(args)):
            raise UserError(
                f"`dtype` is {self.config.dtype}, but DeepSpeed would hold the weights in {_get_compute_dtype(args)}. "
                "Leave `dtype` at `auto`, and choose with `trainer.bf16` or `trainer.fp16`."
            )


def _build_weighted_reward(entry: Mapping[str, Any]) -> tuple[Any, float]:
    """Build the reward of one entry of `rewards:`, and return it with its effective weight."""
    options = {key: value for key, value in entry.items() if key not in ("name", "type", "weight")}
    weight = _coerce_value(FiniteFloat | None, entry.get("weight"), f"rewards.{entry['name']}.weight")
    reward = build_reward(entry["name"], entry["type"], weight, options)
    if isinstance(reward, Reward):
        return reward, reward.weight
    return reward, 1.0 if weight is None else weight


def _validate_outcome_reward(rewards: Sequence[Any]) -> None:
    """Reject `attention_entropy` without an outcome reward. A user-defined reward is assumed to be one."""
    if any(type(reward) not in BUILT_IN_REWARDS.values() or reward.is_outcome for reward in rewards):
        return
    for reward in rewards:
        if isinstance(reward, AttentionEntropy):
            raise UserError(
                f"The reward {reward.name!r} does not measure correctness, so it needs an outcome reward "
                "in addition. Add `- type: accuracy`, or a custom reward, with a weight other than 0."
            )


def _get_compute_dtype(args: MechGRPOConfig) -> str:
    return {"bf16": "bfloat16", "fp16": "float16"}.get(args.mixed_precision, "float32")


def _build_dataclass(schema: Any, values: Mapping[str, Any], section: str) -> Any:
    """Instantiate a library's config dataclass, after validating the keys, scalar types and ranges of `values`.

    Errors name a key as one of the config's `section`.
    """
    field_types = {field.name: field.type for field in dataclasses.fields(schema) if field.init}
    validate_keys(values, field_types, section)
    coerced_values = dict(values)
    for key, value in values.items():
        if field_types[key] not in _SCALAR_TYPES:
            continue
        coerced_values[key] = _coerce_value(field_types[key], value, f"{section}.{key}")
        if isinstance(value, bool) and "bool" not in str(field_types[key]):
            raise UserError(f"`{section}.{key}` must be a number, not {str(value).lower()}.")
    validate_ranges(coerced_values, section)
    try:
        return schema(**coerced_values)
    except UserError:
        raise
    except (ValueError, TypeError) as error:
        message = f"In `{section}`: {error}"
        if "generation_batch_size` (" in message:
            message += " It is per_device_train_batch_size × gradient_accumulation_steps × processes unless you set it."
        raise UserError(message) from error


def _coerce_value(annotation: Any, value: Any, key: str) -> Any:
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise convert_validation_error(error, key) from None
