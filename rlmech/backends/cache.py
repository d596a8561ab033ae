"""Stores the parity check's results on disk, keyed by a hash of all their inputs."""

import hashlib
import inspect
import json
import os
import platform
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from pydantic import TypeAdapter

from rlmech.backends.parity import CheckResult
from rlmech.backends.small_models import ModelSpec
from rlmech.storage.atomic import write_json
from rlmech.utils.hashing import hash_json
from rlmech.utils.logging import get_logger

logger = get_logger(__name__)

CACHE_DIRECTORY_VARIABLE = "RLMECH_CACHE_DIR"
PACKAGES = ("rlmech", "torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "triton")
# The small models do not depend on these, and loading or training changes them.
IGNORED_CONFIG_FIELDS = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")


def read_results(spec: ModelSpec) -> list[CheckResult] | None:
    """Return the cached results for `spec`, or None if there is no valid entry."""
    try:
        return TypeAdapter(list[CheckResult]).validate_json(_get_entry_path(spec).read_bytes()) or None
    except OSError, ValueError:
        return None


def write_results(spec: ModelSpec, results: list[CheckResult]) -> None:
    """Replace the entry for `spec` with `results`, or delete it if they include an exception that may not recur."""
    path = _get_entry_path(spec)
    try:
        if all(result.is_deterministic for result in results):
            write_json(path, [asdict(result) for result in results])
        else:
            path.unlink(missing_ok=True)
    except OSError as error:  # a read-only home directory only makes each run repeat the check
        logger.debug("The parity check's results were not cached: %s", error)


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of Python, of the installed `PACKAGES`, and of torch's CUDA or ROCm build."""
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    builds = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    return versions | {name: build for name, build in builds.items() if build}


def describe_device(device: torch.device) -> str:
    """Return the type of `device`, with the GPU's name or the CPU's instruction set."""
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return f"{device.type} ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"


def _get_entry_path(spec: ModelSpec) -> Path:
    key = {
        "model_class": [spec.model_class.__qualname__, _hash_class_source(spec.model_class)],
        "config": {name: value for name, value in spec.config.to_dict().items() if name not in IGNORED_CONFIG_FIELDS},
        "adapter": [spec.adapter_config and spec.adapter_config.to_dict(), spec.adapter_dtype],
        "quantization": spec.quantization_config,
        "device": [describe_device(spec.device), torch.cpu.get_capabilities()],
        "dtype": [spec.dtype, spec.autocast_dtype],
        "versions": get_versions(),
        "code": _hash_package_source(),
    }
    directory = os.environ.get(CACHE_DIRECTORY_VARIABLE) or user_cache_path("rlmech")
    # The first pass turns integer keys into strings, so that they can be sorted.
    return Path(
        directory, "parity", f"{hash_json(json.loads(json.dumps(key, default=_convert_to_json)), length=32)}.json"
    )


def _convert_to_json(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


@cache
def _hash_package_source() -> str:
    """Hash rlmech's code, which can change under one version number in an editable installation."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _hash_class_source(model_class: type) -> str:
    """Hash the file that defines `model_class`, because remote code has no version. Without a file, use its module."""
    try:
        return hashlib.sha256(Path(inspect.getfile(model_class)).read_bytes()).hexdigest()
    except OSError, TypeError:
        return model_class.__module__
