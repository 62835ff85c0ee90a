"""Readings of the memory that is really free, and budgets beside the size of their device."""

import os
from pathlib import Path

import psutil

from relight.budget import policy
from relight.compat.devices import Card, Device
from relight.sizes import format_size

CPU_SHARE = 0.5  # running out of host memory kills the process, with no error to catch

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def usable(device: Device) -> int:
    """The bytes that this process may safely add to what it has allocated on `device`."""
    if not isinstance(device, Card):
        return int(CPU_SHARE * free_on_host())
    return policy.usable_on_gpu(device.free_bytes(), device.counters().holes, device.leaves_holes())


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


def share_of(device: Device, share: float, claimed: int) -> int:
    """Gives that share of the device in bytes. On a card it stops at what is free.

    `claimed` is for gradients and optimizer state that do not exist yet.
    """
    wanted = int(share * device.total_bytes())
    return max(0, min(wanted, usable(device) - claimed)) if device.is_card else wanted


def too_large(budget: int, device: Device) -> str:
    """What to say of a budget that the device could never give. Empty for any other."""
    if not (device.is_card or device.place.type == "cpu"):
        return ""
    total, found = device.total_bytes(), device.counters()
    if budget <= total - (found.allocated if found else 0):
        return ""
    free = device.free_bytes() if isinstance(device, Card) else free_on_host()
    return (
        f"a budget of {format_size(budget)} is more than {device.place} can give: it has "
        f"{format_size(total)}, of which {format_size(free)} is free. A budget is not the card's "
        "size, but what a step may take beyond weights, gradients and optimizer state. Leave it "
        "out to use what is free."
    )
