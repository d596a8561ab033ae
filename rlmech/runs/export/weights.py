"""Converts a policy to plain weights in the exported dtype, and reports the rounding error."""

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from rlmech.errors import UserError
from rlmech.models.fingerprint import hash_parameters
from rlmech.models.loading import load_model
from rlmech.models.merging import UpdateRounding, merge_in_float32
from rlmech.models.metadata import read_base_model
from rlmech.runs.export.source import ExportSource
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

_WARNING_THRESHOLD = 0.1  # of the update's relative error


def convert_policy(source: ExportSource, policy: PreTrainedModel, dtype_name: str) -> tuple[PreTrainedModel, str]:
    """Return `policy`, which `source` loaded, as a plain model in `dtype_name`, with notes on its precision."""
    dtype, run_dtype = getattr(torch, dtype_name), getattr(torch, source.dtype)
    is_lossless = dtype == torch.float32 or (dtype == run_dtype and not source.is_adapter)
    rounding: UpdateRounding | None
    sentences = [f"The weights are in {dtype_name}."]
    if source.is_adapter:
        if getattr(policy.config, "quantization_config", None):
            sentences.append("The adapter was trained on a quantized base, and is merged into its dequantized weights.")
        rounding = UpdateRounding(torch.bfloat16 if is_lossless else dtype)  # many servers load float32 in bfloat16
        policy = merge_in_float32(policy, str(source.directory), dtype, rounding)
    else:
        rounding = None if is_lossless else _measure_full_update(source, policy, dtype)
    if rounding:
        sentences.append(
            f"Rounding them to {str(rounding.dtype).removeprefix('torch.')} {'would keep' if is_lossless else 'keeps'} "
            f"{rounding.retained_fraction:.1%} of the training update, with an error of "
            f"{rounding.relative_error:.1%} of the update's norm."
        )
    elif not is_lossless:
        sentences.append(f"They are rounded from {source.dtype}, which loses an unknown part of the training update.")
    _cast_parameters(policy, run_dtype, dtype)
    description = " ".join(sentences)
    if is_lossless or (rounding and rounding.relative_error < _WARNING_THRESHOLD):
        logger.info(description)
    else:
        logger.warning(f"{description} Omit --dtype to keep all of it.")
    return policy, description


def _measure_full_update(source: ExportSource, policy: PreTrainedModel, dtype: torch.dtype) -> UpdateRounding | None:
    """Compare a fully fine-tuned `policy` with its initial weights, or return None if those are unavailable."""
    provenance = source.run_config["provenance"]
    name = read_base_model(source.run_directory)
    options = {"revision": provenance.get("revision"), "device_map": "cpu", "local_files_only": True}
    try:
        initial_model, _ = load_model(name, source.dtype, **options)
    except UserError:
        return None
    if hash_parameters(initial_model) != provenance["model_fingerprint"]:
        return None
    if isinstance(initial_model, PeftModel):
        initial_model = initial_model.merge_and_unload()
    rounding = UpdateRounding(dtype)
    for parameter_name, parameter in policy.named_parameters():
        rounding.add_weight(initial_model.get_parameter(parameter_name), parameter)
    return rounding


def _cast_parameters(model: PreTrainedModel, run_dtype: torch.dtype, dtype: torch.dtype) -> None:
    """Cast the parameters in `run_dtype`. Buffers, and parameters that the architecture keeps in float32, remain."""
    for name, parameter in model.named_parameters():
        if parameter.dtype == run_dtype:
            parameter.data = parameter.data.to(dtype)
        if not parameter.isfinite().all():
            raise UserError(
                f"The exported {name} has NaN or infinite values in {parameter.dtype}. If --dtype is float16, omit "
                "it. Otherwise training has diverged, so export an earlier checkpoint."
            )
    for config in (model.config, *(getattr(model.config, key, None) for key in model.config.sub_configs)):
        if config is not None:
            config.dtype = dtype
