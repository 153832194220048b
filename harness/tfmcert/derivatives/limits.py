"""How much more memory this process may take. In a container or a batch job, the system's figures are the host's."""

import ctypes
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    own = int(psutil.Process().memory_info().rss)
    headrooms = [limit - max(own, used) for limit, used in (*_cgroup_limits(), *_slurm_limits())]
    return max(0, min([int(psutil.virtual_memory().available), *headrooms]))


def release_freed() -> None:
    """glibc keeps what torch has freed, where neither other threads nor large arrays can use it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The limit of this process's group and of each group above it, with what all their members cannot give back."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, limit_file, used_key = CGROUPS, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            root, limit_file, used_key = CGROUPS / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / level for level in (group, *group.parents)):
            if (limit := _read(folder / limit_file)).isdecimal():
                statistics = dict(entry.split() for entry in _read(folder / "memory.stat").splitlines())
                yield int(limit), int(statistics.get(used_key, 0))


def _slurm_limits() -> Iterator[tuple[int, int]]:
    """Where SLURM polls a job instead of confining it, the limit is only in the environment. Zero means none."""
    per_node, per_core, cores = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if mebibytes := per_node or per_core * cores:
        yield mebibytes * 2**20, 0


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:  # A container sees only part of the hierarchy, and other systems have none.
        return ""
