"""Readings of the memory that is really free."""

import os
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from relight.budget import policy

CPU_SHARE = 0.5  # running out of host memory kills the process, with no error to catch

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


class Counters(NamedTuple):
    """Of CUDA's caching allocator."""

    allocated: int
    peak: int
    holes: int  # free parts of segments that are in use, which cannot be given back
    retries: int  # allocations that had to empty the cache first


def counters(device: torch.device) -> Counters | None:
    if device.type != "cuda":
        return None
    # Read at every block, and `memory_allocated` would flatten and sort all the statistics first.
    if not (stats := torch.cuda.memory_stats_as_nested_dict(device)):
        return Counters(0, 0, 0, 0)
    allocated, holes = stats["allocated_bytes"]["all"], stats["inactive_split_bytes"]["all"]
    return Counters(
        allocated["current"], allocated["peak"], holes["current"], stats["num_alloc_retries"]
    )


def leaves_holes() -> bool:
    """False for expandable segments and for CUDA's own pools, which join their free memory."""
    names = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
    conf = ",".join(os.environ.get(name, "") for name in names).replace(" ", "")
    return "expandable_segments:True" not in conf and "backend:cudaMallocAsync" not in conf


def usable(device: torch.device) -> int:
    """The bytes that this process may safely add to what it has allocated on `device`."""
    if (found := counters(device)) is None:
        return int(CPU_SHARE * free_on_host())
    free, total = torch.cuda.mem_get_info(device)
    # Not from the total: torch still counts a pool that a sleeping vLLM has unmapped.
    room = min(free + torch.cuda.memory_reserved(device) - found.allocated, total)
    if (share := torch.cuda.get_per_process_memory_fraction(device)) < 1:
        room = min(room, int(share * total) - found.allocated)
    return policy.usable_on_gpu(room, found.holes, leaves_holes())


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
