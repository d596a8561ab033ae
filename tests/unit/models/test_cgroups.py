from functools import partial

import pytest
import torch

from rlmech.models import hardware
from rlmech.models.cgroups import read_cgroup_free_memory

DOCKER_V2 = {"memory.max": 1000, "memory.current": 700, "memory.stat": "anon 500\nactive_file 50\ninactive_file 150"}
SLURM_V2 = {"job/memory.max": 1000, "job/memory.current": 400, "job/step/memory.max": "max"}
DOCKER_V1 = {
    "memory/memory.limit_in_bytes": 1000,
    "memory/memory.usage_in_bytes": 900,
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", DOCKER_V2, 500),
        ("0::/job/step", SLURM_V2, 600),
        ("0::/job/step", SLURM_V2 | {"job/step/memory.high": 300, "job/step/memory.current": 350}, 0),
        ("5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/", DOCKER_V1, 400),
    ],
)
def test_free_memory_respects_the_cgroup_limit(tmp_path, monkeypatch, membership, files, expected):
    contents = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(hardware, "read_cgroup_free_memory", partial(read_cgroup_free_memory, tmp_path))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")

    assert hardware.get_free_memory(torch.device("cpu")) == expected // 2


def test_cgroup_free_memory_is_empty_without_cgroups(tmp_path):
    assert not list(read_cgroup_free_memory(tmp_path))
