"""The private parts of transformers that training uses, apart from the methods that compat/trl_trainer.py lists.

Each function gives its reason. Remove it when transformers has a public argument for the same purpose.
tests/unit/compat/test_transformers_trainer.py checks the contract.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from transformers import TrainingArguments
from transformers.utils import cached_file

from rlmech.compat.patching import override_attribute


def use_single_gpu(args: TrainingArguments) -> None:
    """Set the read-only `n_gpu` to 1. Above 1, transformers uses `nn.DataParallel`, which TRL rejects."""
    args._n_gpu = 1


def disable_checkpoint_rotation(args: TrainingArguments) -> AbstractContextManager[None]:
    """Keep `Trainer._save_checkpoint` from deleting old checkpoints before every rank has written the new one."""
    return override_attribute(args, "save_total_limit", None)


def override_save_options(model: Any, **options: Any) -> AbstractContextManager[None]:
    """Add `options` to the calls of `model.save_pretrained`, which `Trainer.save_model` has no arguments for."""
    return override_attribute(model, "save_pretrained", partial(model.save_pretrained, **options))


def find_optional_file(name_or_path: str, filename: str, **hub_kwargs: Any) -> str | None:
    """Return the local path of a model's file, or None where `cached_file` would raise since it is unavailable."""
    return cached_file(
        name_or_path,
        filename,
        _raise_exceptions_for_gated_repo=False,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub_kwargs,
    )
