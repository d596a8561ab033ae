"""Identifies the failures of `torch.compile`'s backend.

Reason: their common base class is in the private `torch._dynamo`. Remove when `torch.compiler` exports it.
"""

import torch


def get_compiler_error_type() -> type[Exception]:
    """Return the exception that a failed build, or a GPU without Triton, raises. The call imports the compiler."""
    return torch._dynamo.exc.ShortenTraceback
