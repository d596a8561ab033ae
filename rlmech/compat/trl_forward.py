"""Calls a function in place of a module's `forward`, through TRL's private `_ForwardRedirection`.

Reason: DDP and DeepSpeed act in hooks around `forward`, and neither has a public way to run other code there.
Remove when TRL exports the redirection under a public name.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from trl.models.utils import _ForwardRedirection


def call_as_forward[T](wrapper: nn.Module, module: nn.Module, function: Callable[..., T], *args: Any) -> T:
    """Call `wrapper(*args)`, with `function` in place of the `forward` of `module`, and return its result.

    Args:
        wrapper: The DDP or DeepSpeed wrapper around `module`, or `module` itself.
        module: The module whose `forward` is replaced for this call.
        function: The replacement.
        *args: The arguments of `function`.
    """
    has_instance_forward = "forward" in vars(module)
    result = _ForwardRedirection()(wrapper, module, function, *args)
    if not has_instance_forward:  # TRL restores the class's method by setting it on the instance
        del vars(module)["forward"]
    return result
