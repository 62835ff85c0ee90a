"""Readings of the memory that is really free."""

import os
from pathlib import Path

import psutil
import torch

CUDA_SHARE = 0.9  # the rest is for fragmentation, workspaces and collectives
CPU_SHARE = 0.5  # running out of host memory kills the process, with no error to catch

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def usable(device: torch.device) -> int:
    """The bytes that this process may safely add to what it has allocated on `device`."""
    if device.type != "cuda":
        return int(CPU_SHARE * free_on_host())
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    ours = min(free + torch.cuda.memory_reserved(device), allowed)
    return int(CUDA_SHARE * (ours - torch.cuda.memory_allocated(device)))


def allocated(device: torch.device) -> int | None:
    """None where the allocator keeps no count."""
    if device.type != "cuda":
        return None
    # Read at every block, and `memory_allocated` would flatten and sort all the statistics first.
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    return int(stats["allocated_bytes"]["all"]["current"]) if stats else 0


def free_on_host() -> int:
    """This rank's share of what the machine and the cgroup leave."""
    free = int(psutil.virtual_memory().available)
    for limit_file, usage_file in _CGROUP_FILES:
        if (_CGROUP / limit_file).exists() and (_CGROUP / usage_file).exists():
            limit = (_CGROUP / limit_file).read_text().strip()
            if limit != "max":
                free = min(free, int(limit) - int((_CGROUP / usage_file).read_text()))
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1
    return max(free, 0) // int(ranks)
