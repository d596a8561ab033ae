"""Builds the small random models that the parity check runs, with a run's adapter type, dtype and quantization."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from peft.utils.integrations import dequantize_module_weight
from torch import nn
from transformers import Conv1D, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from rlmech.distributed.zero3_parameters import disable_zero3_init
from rlmech.errors import UserError
from rlmech.models.random_models import ROPE_THRESHOLD, build_random_model

UPDATE_SCALE = 0.3  # the standard deviation that an update adds to a layer's output, for inputs of unit variance
# These replace the fields of an adapter's config that refer to the full model's sizes, to data, or to randomness.
ADAPTER_OVERRIDES: dict[str, Any] = {
    "base_model_name_or_path": None,
    "revision": None,
    "inference_mode": False,
    "exclude_modules": None,
    "layers_to_transform": None,
    "layers_pattern": None,
    "layer_replication": None,
    "rank_pattern": {},
    "alpha_pattern": {},
    "init_lora_weights": True,
    "lora_dropout": 0.0,
    "module_dropout": 0.0,
    "rank_dropout": 0.0,
    "r": 4,
    "lora_alpha": 8,
}


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The model properties that determine the parity check's result. It contains no weights."""

    model_class: type[PreTrainedModel]
    config: PreTrainedConfig
    adapter_config: PeftConfig | None  # for the small model
    adapter_dtype: torch.dtype | None
    quantization_config: dict[str, Any] | None
    device: torch.device
    dtype: torch.dtype
    autocast_dtype: torch.dtype | None

    @classmethod
    def from_model(
        cls, model: PreTrainedModel, device: torch.device | None = None, autocast_dtype: torch.dtype | None = None
    ) -> Self:
        """Describe `model`, which may have a PEFT wrapper or be sharded. `device` defaults to the model's."""
        is_adapted = isinstance(model, PeftModel)
        base_model = model.get_base_model() if is_adapted else model
        quantization: Any = getattr(base_model.config, "quantization_config", None)
        return cls(
            model_class=type(base_model),
            config=base_model.config,
            adapter_config=_reduce_adapter_config(model) if is_adapted else None,
            adapter_dtype=next((weight.dtype for weight in _list_adapter_weights(model)), None) if is_adapted else None,
            quantization_config=quantization.to_dict() if hasattr(quantization, "to_dict") else quantization,
            device=device or base_model.device,
            dtype=base_model.dtype,
            autocast_dtype=autocast_dtype,
        )

    @property
    def is_float32(self) -> bool:
        """Whether the model computes in float32 throughout."""
        return self.dtype == torch.float32 and not self.autocast_dtype and not self.quantization_config

    @property
    def precision(self) -> str:
        """The dtype with any quantization and autocast, such as `4-bit bfloat16`."""
        text = str(self.dtype)
        if self.quantization_config:
            text = f"{'4-bit' if self.quantization_config.get('load_in_4bit') else 'quantized'} {text}"
        if self.autocast_dtype not in (None, self.dtype):
            text += f" with {self.autocast_dtype} autocast"
        return text.replace("torch.", "")


@dataclass(frozen=True)
class SmallModels:
    """A small model in float32 and in a run's precision, with equal weights up to rounding. They may be one object."""

    float32_model: PreTrainedModel
    run_model: PreTrainedModel

    @torch.no_grad()
    def update_weights(self) -> None:
        """Add the same noise to the trainable weights of both models, in place as an optimizer does."""
        float32_weights = dict(self.float32_model.named_parameters())
        for name, weight in self.run_model.named_parameters():
            if weight.requires_grad:
                noise = torch.randn(weight.shape) * UPDATE_SCALE * (weight.shape[-1] if weight.ndim else 1) ** -0.5
                weight.copy_(float32_weights[name].add_(noise.to(weight.device)))


def build_small_models(spec: ModelSpec) -> SmallModels:
    """Build the models for `spec` on its device. They use eager attention, which alone applies every option.

    The call draws from torch's global random generators.
    """
    context_length = getattr(spec.config.get_text_config(), "max_position_embeddings", None)
    overrides = {"max_position_embeddings": ROPE_THRESHOLD} if 0 < (context_length or 0) < ROPE_THRESHOLD else {}
    with _silence_transformers(), disable_zero3_init():
        float32_model = build_random_model(
            spec.config, model_class=spec.model_class, attn_implementation="eager", **overrides
        )
        run_model = float32_model if spec.is_float32 else _convert_precision(float32_model, spec)
    float32_model = _add_adapter(float32_model.to(spec.device), spec.adapter_config, torch.float32)
    run_model = float32_model if spec.is_float32 else _add_adapter(run_model, spec.adapter_config, spec.adapter_dtype)

    trainable_names = {name for name, weight in run_model.named_parameters() if weight.requires_grad}
    for name, weight in float32_model.named_parameters():
        weight.requires_grad_(name in trainable_names)
    models = SmallModels(float32_model, run_model)
    if spec.adapter_config:  # a new adapter has no effect, and half of its weights have no gradient
        models.update_weights()
    return models


def _convert_precision(float32_model: PreTrainedModel, spec: ModelSpec) -> PreTrainedModel:
    """Return a copy of `float32_model` in the precision of `spec`, and give the original its dequantized weights.

    Unlike `to`, `from_pretrained` keeps in float32 the modules and buffers that need it.
    """
    options: dict[str, Any] = {}
    if spec.quantization_config:
        from transformers import BitsAndBytesConfig

        if (method := spec.quantization_config.get("quant_method")) != "bitsandbytes":
            raise UserError(f"a small copy of the model cannot be quantized with {getattr(method, 'value', method)}")
        options["quantization_config"] = BitsAndBytesConfig.from_dict(dict(spec.quantization_config))
    model = spec.model_class.from_pretrained(
        None,
        config=copy.deepcopy(float32_model.config),
        state_dict={name: weight.clone() for name, weight in float32_model.state_dict().items()},
        dtype=spec.dtype,
        device_map={"": spec.device},
        attn_implementation="eager",
        use_kernels=False,
        **options,
    )
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not module.weight.is_floating_point():
            weight = dequantize_module_weight(module).to("cpu", torch.float32)
            original = float32_model.get_submodule(name)
            original.weight.data = weight.T.contiguous() if isinstance(original, Conv1D) else weight
    return model.eval()


def _add_adapter(model: PreTrainedModel, config: PeftConfig | None, dtype: torch.dtype | None) -> PreTrainedModel:
    if config is None:
        return model
    adapted_model = get_peft_model(model, copy.deepcopy(config))
    for weight in _list_adapter_weights(adapted_model):
        weight.data = weight.data.to(dtype)
    return adapted_model.eval()


def _list_adapter_weights(model: PeftModel) -> list[nn.Parameter]:
    prefix = getattr(model.base_model, "prefix", None)  # such as "lora_"; prompt learning has none
    return [weight for name, weight in model.named_parameters() if prefix and prefix in name]


def _reduce_adapter_config(model: PeftModel) -> PeftConfig:
    """Return the config of the active adapter of `model`, such that it targets the same modules in every layer."""
    config = copy.deepcopy(model.active_peft_config)
    vars(config).update({name: value for name, value in ADAPTER_OVERRIDES.items() if hasattr(config, name)})
    if names := getattr(model.base_model, "targeted_module_names", None):
        config.target_modules = "|".join(sorted({re.sub(r"\b\d+\b", r"\\d+", re.escape(name)) for name in names}))
        if getattr(config, "feedforward_modules", None) and not isinstance(config.feedforward_modules, str):
            config.feedforward_modules = f".*({'|'.join(sorted(map(re.escape, config.feedforward_modules)))})"
    if indices := getattr(config, "trainable_token_indices", None):
        small_indices = list(range(8, 40))
        config.trainable_token_indices = (
            dict.fromkeys(indices, small_indices) if isinstance(indices, dict) else small_indices
        )
    return config


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Suppress transformers' warnings and progress bars, which a user would attribute to the full model."""
    verbosity = logging.get_verbosity()
    previous_hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous_hook)
