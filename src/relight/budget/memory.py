"""Readings of the memory that is really free."""

import os
from pathlib import Path

import psutil

from relight.budget import policy
from relight.compat.devices import Card, Device

CPU_SHARE = 0.5  # running out of host memory kills the process, with no error to catch
_HOLES = 1.2  # what a step needs of CUDA's default allocator, per byte of its peak

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def usable(device: Device) -> int:
    """The bytes that this process may safely add to what it has allocated on `device`."""
    if not isinstance(device, Card):
        return int(CPU_SHARE * free_on_host())
    free: float = device.free_bytes()
    if device.leaves_holes():  # those between weights are too small for a step's large tensors
        free = (free - device.counters().holes) / _HOLES
    return int(policy.CUDA_SHARE * free)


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
