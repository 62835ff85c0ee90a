"""What goes to host memory, and when. `values/host.py` makes the copies.

The link is free for as many bytes as travel while a block runs. So when a step will not fit, each
block sends that much of what the oldest blocks hold. What has been sent stays on the device until
the ledger needs its room, and costs nothing to give up then. To send more makes the device wait,
which is worth it only for what cannot be replayed in less time.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import product
from typing import Any, Protocol
from weakref import ReferenceType, ref

import torch
from torch import Tensor

from relight.budget import memory
from relight.compat import private
from relight.compat.devices import Card, Device, Stopwatch
from relight.errors import is_out_of_memory
from relight.values.host import PINNING_RATE, SLAB, HostCopy, Link, link_of, send, start_back

# Of the host memory that is free to this rank when it first offloads.
HOST_SHARES = {None: 0.25, True: 0.5}
_TO_SURVIVE = 0.8  # after an allocation has failed
_PATIENCE = 4  # steps. If their spare time pins what is wanted, no step stalls for that
_SPARE_PINNING = PINNING_RATE / 2  # bytes for each second of a block: half of it may go to that
_LINK_SHARE = 0.92  # of a block's estimated time, at most
_HOLDERS_NEAR = 4
_TRIFLE = 32  # times less than travels during a block: not worth the host's time
LEAST_BYTES = 2**16  # a smaller tensor is not worth a copy's latency

Cargo = tuple[Tensor, Callable[[HostCopy], None]]  # and how to put a copy in its place


class Holder(Protocol):
    def cargo(self, least: float) -> Iterator[Cargo]:
        """The storages of that size and more that only it holds, the most valuable first."""

    def copies(self) -> list[HostCopy]: ...


@cache
def _host_bytes() -> int:
    return memory.free_on_host()


class Shipping:
    """Decides which of one ledger's storages go to the host, and when. It holds none itself."""

    def __init__(self, device: Device, count: Callable[[Tensor], None]) -> None:
        self._device, self._count = device, count
        self.link: Link | None = None  # until a model may offload
        self.sent = 0  # bytes, in this step
        self.audits = False
        self._home: Any = None  # the stream that the present shipment leaves from
        self._holders: list[ReferenceType[Holder]] = []  # in the order of forward
        self._unsent = 0  # the first of them that may still have cargo
        self._to_come = 0  # how many of them lie before the one that backward has come to
        self._unfetched = 0  # how many of those, from the first, may have copies to bring back
        self._on_the_way: deque[ReferenceType[HostCopy]] = deque()  # since this block began
        self._arrived: deque[ReferenceType[HostCopy]] = deque()  # and still on the device too
        self._cap = self._credit = self._may_pin = 0.0
        self._wanted, self._most_wanted = 0.0, [0.0, 0.0]  # by this step, and by two earlier ones
        self._spare_in_a_step = self._at_once = 0.0  # bytes to pin unnoticed, and at any cost
        self._estimated = self._estimated_before = 0.0  # seconds, for the blocks of a step
        self._share = _LINK_SHARE

    def allow(self, option: bool | None) -> bool:
        """Sets the host's share from `offload`, and tells whether there is a host to use."""
        if option is False or not (isinstance(self._device, Card) and self._device.has_own_memory):
            return False
        self.link, self._cap = link_of(self._device), HOST_SHARES[option] * _host_bytes()
        return True

    def step_begins(self) -> None:
        self._holders = [each for each in self._holders if each() is not None]
        self._most_wanted = sorted([*self._most_wanted, self._wanted])[1:]
        self._unsent = self._to_come = self.sent = 0
        self._estimated_before = self._estimated
        self._credit = self._wanted = self._estimated = 0.0
        if self.link is not None:
            self.link.close_slab()
            wanted, taken = self._most_wanted[0], self.link.taken
            is_soon = wanted - taken < _PATIENCE * self._spare_in_a_step
            self._at_once = min(wanted, taken) if is_soon else wanted
        self._spare_in_a_step = 0.0

    def keep_pace_with(self, before: Stopwatch) -> None:
        """Sends less from now on if the last step's forward took less time than was estimated."""
        if self._estimated_before and before.device is self._device and before.has_passed("head"):
            measured = before.seconds("begins", "head") / self._estimated_before
            self._share = (self._share + min(measured, _LINK_SHARE)) / 2

    def _travels_in(self, seconds: float) -> float:
        """Gives the bytes that the link carries during blocks of that estimated time."""
        assert self.link is not None
        return self._share * seconds * self.link.rate()

    def add(self, holder: Holder) -> None:
        self._holders.append(ref(holder))

    def leaving(self) -> int:
        """Gives the bytes on the device that have a copy on the host, or will after this block."""
        return sum(x.nbytes for x in _on_device(self._arrived) + _on_device(self._on_the_way))

    def could_take(self, nbytes: float) -> bool:
        """Whether so much could leave if an allocation failed."""
        return self.link is not None and nbytes <= self._room(_TO_SURVIVE * _host_bytes())

    def room(self) -> float:
        """What is left of its share of the host."""
        return self._room(self._cap) if self.link else 0

    def _room(self, cap: float) -> float:
        assert self.link is not None
        return self.link.free_bytes() + max(0, cap - self.link.taken) // SLAB * SLAB

    def _cap_for_speed(self, seconds: float) -> float:
        """Limits new pinned memory to what two steps wanted, or spare time pays for."""
        assert self.link is not None
        spare = self.link.taken + self._may_pin + seconds * _SPARE_PINNING
        return min(self._cap, max(self._at_once + SLAB, spare)) * self.link.can_pin

    def free_within(self, seconds: float) -> float:
        """The bytes that can leave in that time, unnoticed."""
        if self.link is None:
            return 0
        return min(self._travels_in(seconds), self._room(self._cap_for_speed(seconds)))

    def wishes(self, shortage: float, seconds: float) -> None:
        """Notes what the step would send in that time, had the host memory been pinned."""
        if self.link is not None:
            within = self._travels_in(seconds)
            self._wanted = max(self._wanted, self.sent + min(shortage, within))
            self._spare_in_a_step = max(self._spare_in_a_step, seconds * _SPARE_PINNING)

    def price(self) -> float:
        """The seconds that the device waits for each byte that is sent beyond that."""
        return 1 / self.link.rate() if self.link else math.inf

    def block_ends(self) -> None:
        self._arrived += self._on_the_way
        self._on_the_way.clear()

    def send_ahead(self, shortage: float, seconds: float, trifle: float) -> None:
        """Starts the copies that a block of `seconds` hides. Trifles may stay behind."""
        self._estimated += seconds
        if self.link is None or shortage <= 0:
            return
        cap, before = self._cap_for_speed(seconds), self.link.taken
        allowance = self._travels_in(seconds)
        self._credit = min(self._credit, allowance / 2) + allowance
        least = max(LEAST_BYTES, min(allowance / _TRIFLE, shortage / _TRIFLE, trifle))
        with self._shipment() as add:
            for holder in self._holders[self._unsent :]:
                for cargo, nbytes in self._cargo_of(holder, least):
                    if shortage <= 0 or nbytes > 2 * self._credit or nbytes > self._room(cap):
                        self._may_pin += seconds * _SPARE_PINNING - (self.link.taken - before)
                        self._may_pin = min(max(self._may_pin, 0), nbytes + SLAB)
                        return
                    add(cargo)
                    shortage, self._credit = shortage - nbytes, self._credit - nbytes
                self._unsent += 1

    def _cargo_of(self, holder: ReferenceType[Holder], least: float) -> Iterator[tuple[Cargo, int]]:
        assert self.link is not None
        for cargo in found.cargo(least) if (found := holder()) else ():
            nbytes = cargo[0].untyped_storage().nbytes()
            is_here = cargo[0].device == self._device.place
            if nbytes >= least and is_here and self.link.is_owned_by(cargo[0], self._home):
                yield cargo, nbytes

    @contextmanager
    def _shipment(self) -> Iterator[Callable[[Cargo], bool]]:
        """Collects cargo and sends it at once. A holder gets a copy once that is on its way."""
        link, copies, replacers = self.link, list[HostCopy](), list[Callable[[HostCopy], None]]()
        assert link is not None
        self._home = self._device.current_stream()
        link.look_at_streams()

        def add(cargo: Cargo) -> bool:
            if is_new := (key := private.storage_address(cargo[0])) not in added:  # as a shared pin
                added.add(key)
                copies.append(HostCopy(link, cargo[0], self._home, self._count))
                replacers.append(cargo[1])
            return is_new

        added: set[int] = set()
        # What is made here lasts, and so must not be an inference tensor.
        with private.without_torch_function(), torch.inference_mode(False):
            yield add
            if copies:
                send(copies, self.audits)
            for copy, replace in zip(copies, replacers, strict=True):
                replace(copy)
                self._on_the_way.append(ref(copy))
                self.sent += copy.nbytes

    def let_one_go(self) -> bool:
        """Frees the oldest copy that has arrived. Whether there was one."""
        while self._arrived:
            if copies := _on_device([self._arrived.popleft()]):
                copies[0].let_go()
                self._unfetched = self._to_come
                return True
        return False

    def wait_for(self, nbytes: float, to_survive: bool = False) -> bool:
        """Makes so many bytes ready to be let go, sending them if need be. Whether any are."""
        if self.link is None:
            return False
        nbytes -= self.leaving()
        cap = max(self._cap, to_survive * _TO_SURVIVE * _host_bytes())
        with self._shipment() as add:
            large = max(LEAST_BYTES, min(nbytes, SLAB) / _TRIFLE)  # each copy takes the host's time
            for least, holder in product((large, LEAST_BYTES), self._holders):
                for cargo, own in self._cargo_of(holder, least) if nbytes > 0 else ():
                    if nbytes > 0 and own <= self._room(cap):
                        nbytes -= own * add(cargo)
        self.block_ends()
        return bool(_on_device(self._arrived))

    def backward_reaches(self, holder: Holder) -> None:
        """Notes that backward has come to `holder`, which has nothing more to send."""
        at, holders = self._to_come - 1, self._holders
        if (reference := ref(holder)) not in holders[at : at + 1] and reference in holders:
            at = self._unfetched = holders.index(reference)  # a pipeline takes the oldest forward
        if reference in holders[at : at + 1]:
            del holders[at]
            self._to_come = at
        if not (self._arrived or self._on_the_way):
            return
        own = {ref(each) for each in holder.copies()}
        self._arrived, self._on_the_way = (
            deque(each for each in copies if each() and each not in own)
            for copies in (self._arrived, self._on_the_way)
        )

    def fetch_ahead(self, room: float, margin: float) -> None:
        """Starts bringing back what backward needs next, as far as there is room.

        What it needs only much later must leave a `margin` of that room.
        """
        self._unfetched = min(self._unfetched, self._to_come)
        while self._unfetched:
            if self._unfetched <= self._to_come - _HOLDERS_NEAR:
                room, margin = room - margin, 0
            copies = holder.copies() if (holder := self._holders[self._unfetched - 1]()) else []
            away = [each for each in copies[::-1] if each.on_device is None]
            coming = [each for each in away if (room := room - each.nbytes) >= 0]
            try:
                start_back(coming)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    return
                raise
            # To give these up again would make the device wait, and take the link a second time.
            self._on_the_way.extendleft(map(ref, coming))
            if len(coming) < len(away):
                return
            self._unfetched -= 1


def _on_device(copies: Iterable[ReferenceType[HostCopy]]) -> list[HostCopy]:
    return [x for each in copies if (x := each()) and x.on_device is not None and not x.is_fetched]
