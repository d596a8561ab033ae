"""Reads the memory limits that Docker, Kubernetes and Slurm set through Linux control groups."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _MemoryFiles(NamedTuple):
    mount: str
    limits: tuple[str, ...]
    usage: str
    page_cache_keys: tuple[str, ...]  # in memory.stat. The usage counts these pages, but the kernel can reclaim them


_V1 = _MemoryFiles(
    "sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _MemoryFiles("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def read_cgroup_free_memory(root: Path = Path("/")) -> Iterator[int]:
    """Yield the free bytes under each memory limit of this process's cgroup and its ancestors.

    Slurm limits an ancestor. A container mounts its own cgroup as the root, where the listed path may not exist.
    """
    for line in _read_optional_file(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            files = _V1 if controllers else _V2
            path = Path(group.lstrip("/"))
            for ancestor in (path, *path.parents):
                yield from _read_free_memory(root / files.mount / ancestor, files)


def _read_free_memory(directory: Path, files: _MemoryFiles) -> Iterator[int]:
    for name in files.limits:
        if (limit := _read_optional_file(directory / name)).isdecimal():  # "max" means no limit
            statistics = dict(line.split() for line in _read_optional_file(directory / "memory.stat").splitlines())
            page_cache = sum(int(statistics.get(key, 0)) for key in files.page_cache_keys)
            usage = int(_read_optional_file(directory / files.usage) or 0)
            yield max(0, int(limit) - max(0, usage - page_cache))


def _read_optional_file(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError:
        return ""
