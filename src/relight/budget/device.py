"""Budgets beside the size of their device: a share of it, and one that it cannot hold."""

import psutil
import torch

from relight.budget import memory
from relight.sizes import format_size


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)


def share_of(device: torch.device, share: float, claimed: int) -> int:
    """A share of a card is easily more than its weights leave, so there it stops at what is free.

    `claimed` is for gradients and optimizer state that do not exist yet.
    """
    wanted = int(share * total_bytes(device))
    return max(0, min(wanted, memory.usable(device) - claimed)) if device.type == "cuda" else wanted


def too_large(budget: int, device: torch.device) -> str:
    """What to say of a budget that the device could never give. Empty for any other."""
    if device.type not in ("cpu", "cuda"):
        return ""
    total, found = total_bytes(device), memory.counters(device)
    if budget <= total - (found.allocated if found else 0):
        return ""
    free = torch.cuda.mem_get_info(device)[0] if found else memory.free_on_host()
    return (
        f"a budget of {format_size(budget)} is more than {device} can give: it has "
        f"{format_size(total)}, of which {format_size(free)} is free. A budget is not the card's "
        "size, but what a step may take beyond weights, gradients and optimizer state. Leave it "
        "out to use what is free."
    )
