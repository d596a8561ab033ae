"""Detection of out-of-space errors, for which torch, safetensors and Python raise different exceptions."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlmech.errors import UserError

# The operating system's messages, then those of `torch.save`, which hides the cause.
_FULL_DISK_MESSAGE = re.compile(
    r"No space left|quota exceeded|File too large|file write failed|unexpected pos \d+|iostream error", re.IGNORECASE
)


@contextmanager
def convert_disk_full_errors(run_directory: Path) -> Iterator[None]:
    """Convert a write error inside the block to a `UserError` that says how to resume the run."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not _FULL_DISK_MESSAGE.search(f"{error} {error.__context__}"):
            raise
        raise UserError(
            f"The disk or quota that holds {run_directory} is full. Its complete checkpoints are kept: free some space "
            "and run the same command to resume. `trainer.save_total_limit` keeps fewer of them."
        ) from error
