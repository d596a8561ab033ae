"""Builds unsharded models while a ZeRO-3 config exists.

Reason: transformers keeps the active DeepSpeed config in a private global, which it can unset but not restore.
Remove when `from_pretrained` and `from_config` have an argument that disables ZeRO-3 initialization.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.integrations import deepspeed as integration

from rlmech.compat.patching import override_attribute


@contextmanager
def disable_zero3_init() -> Iterator[None]:
    """Disable ZeRO-3 sharding in `from_pretrained` and `from_config`, where it is a collective operation."""
    with override_attribute(integration, "_hf_deepspeed_config_weak_ref", None):
        yield
