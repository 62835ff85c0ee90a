"""What goes to host memory, when, and into which buffer. The streams only follow this.

    forward    block i ends: its shipment starts to leave, and that of block i - 1 is let go
    backward   block i begins: its shipment is waited for, and that of block i - 1 starts back

So a shipment has one block's compute time to travel unnoticed, each way. Where the budget has no
room for it meanwhile, the device waits for it instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from relight.plan.profile import Rung

_LARGEST_BUFFER = 2**26


class Shipment(NamedTuple):
    inputs: bool
    rung: int  # all that this rung keeps goes too


def choose_shipment(
    input_bytes: int,
    rungs: Sequence[Rung],
    forward_seconds: float,
    host_room: int,
    link: float,  # bytes per second
) -> Shipment:
    """Inputs go first, then rungs while they travel for free or faster than they replay."""
    if input_bytes > host_room:
        return Shipment(inputs=False, rung=0)

    def cost(rung: Rung) -> float:
        stall = max(0.0, (input_bytes + rung.nbytes) / link - forward_seconds)
        return rung.seconds + stall  # backward takes twice as long, so it hides the way back

    fitting = [k for k, rung in enumerate(rungs) if input_bytes + rung.nbytes <= host_room]
    return Shipment(inputs=True, rung=min(fitting, key=lambda k: cost(rungs[k]), default=0))


def buffer_bytes(nbytes: int) -> int:
    """As torch's pinned allocator rounds."""
    return 1 << max(nbytes - 1, 0).bit_length()


def parts_of(nbytes: int) -> list[int]:
    """Each has a buffer of its own, or that rounding would nearly double a long sequence's."""
    return [min(_LARGEST_BUFFER, nbytes - start) for start in range(0, nbytes, _LARGEST_BUFFER)]


def page_locked_bytes(nbytes: int) -> int:
    return sum(map(buffer_bytes, parts_of(nbytes)))


@dataclass
class BufferBook:
    """Which host buffers exist and which are free. Pinning memory is slow, so they are reused."""

    cap: int
    sizes: dict[int, int] = field(default_factory=dict)
    free: list[int] = field(default_factory=list)
    _next: int = 0

    def room(self) -> int:
        return self.cap - sum(self.sizes.values()) + sum(self.sizes[each] for each in self.free)

    def take(self, nbytes: int) -> tuple[int, list[int]] | None:
        """A buffer for `nbytes`, and the free ones to destroy first. None if the cap forbids it."""
        size = buffer_bytes(nbytes)
        for number in self.free:
            if self.sizes[number] == size:
                self.free.remove(number)
                return number, []
        if size > self.room():
            return None
        destroyed = []
        while sum(self.sizes.values()) + size > self.cap:
            destroyed.append(self.free.pop())
            del self.sizes[destroyed[-1]]
        self._next += 1
        self.sizes[self._next] = size
        return self._next, destroyed

    def give_back(self, number: int) -> None:
        self.free.append(number)
