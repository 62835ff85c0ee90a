"""What is checked because nothing proves it, and when the host learns the answers.

On a card each answer is a flag on the device. To read it at once would leave the device idle until
the host has caught up, so flags are sent to the host and read later.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from relight.compat import private
from relight.compat.devices import device_of
from relight.errors import ReplayError
from relight.values.digests import Flag


class Doubt(NamedTuple):
    is_fault: Flag
    what: str  # went wrong if so, and what to do


class Answers:
    """Flags of one device, on their way to the host."""

    def __init__(self, flags: Sequence[Tensor]) -> None:
        self._flags = torch.stack(list(flags)).to("cpu", non_blocking=True)
        self._arrival = device_of(flags[0].device).event()

    def read(self) -> list[bool]:
        """Gives the flags, after waiting only for the work that came before them."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._flags.tolist()


_unread: deque[tuple[Answers, list[str], str]] = deque()  # with each doubt, and the block


def is_due(count: int) -> bool:
    """Whether to audit this run: 1, 2, 4, 8 and so on, as LoRA's zeros hide faults at first."""
    return count & (count - 1) == 0


def can_read(device: torch.device) -> bool:
    """Whether the host has a result without waiting for it."""
    return device.type == "cpu"


def settle(doubts: list[Doubt], block: str) -> None:
    """Raises for a fault among them: now if that takes no wait, and else when backward ends."""
    by_device: dict[torch.device, list[tuple[Tensor, str]]] = {}
    while doubts:
        flag, what = doubts.pop(0)
        if isinstance(flag, Tensor) and not can_read(flag.device):
            by_device.setdefault(flag.device, []).append((flag, what))
        elif flag:
            doubts.clear()
            raise _error(block, what)
    for found in by_device.values():
        _unread.append((Answers([flag for flag, _ in found]), [what for _, what in found], block))
    if by_device:
        private.after_backward(read) if private.backward_id() >= 0 else read()


def read() -> None:
    """Raises for any fault that was left unread. It waits only until the last check is done."""
    while _unread:
        answers, doubts, block = _unread.popleft()
        if True in (faults := answers.read()):
            _unread.clear()
            raise _error(block, doubts[faults.index(True)])


def _error(block: str, what: str) -> ReplayError:
    return ReplayError(f"relight: this step's gradients would be wrong. In {block}, {what}")
