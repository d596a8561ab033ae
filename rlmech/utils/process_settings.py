"""Process-wide settings of the memory allocator and of oneDNN. Only entry points apply them."""

import ctypes
import os
import platform
from pathlib import Path

# Parameters of glibc's `mallopt`, from <malloc.h>.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def configure_process() -> None:
    """Apply all process-wide settings. The call is idempotent, and keeps environment variables that the user set.

    torch and oneDNN read their variables once, so call this as early as possible. It does not import torch.
    """
    _enable_huge_pages()
    _limit_onednn_cache()
    _configure_malloc()


def _enable_huge_pages() -> None:
    """Allocate large tensors on huge pages. CPU decoding reads every weight for each token, and is faster on them."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _limit_onednn_cache() -> None:
    """Limit oneDNN's cache of one kernel per shape. At its default of 1,024, memory grows for hundreds of steps."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")


def _configure_malloc() -> None:
    """Make glibc reuse the pages of freed tensors. By default it unmaps them, and each new tensor page-faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
