"""Moves kept tensors to pinned host memory and back, as `plan.transfers` schedules it."""

from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import ref

import torch
from torch import Tensor

from relight.plan.transfers import BufferBook, choose_shipment
from relight.runtime import memory
from relight.runtime.manager import Account
from relight.tape.storages import OUTSIDE
from relight.tape.tape import Tape
from relight.tape.views import as_bytes, geometry_of, view

if TYPE_CHECKING:
    from relight.runtime.holding import Holding

HOST_SHARE = 0.5  # of the host memory that is free to this rank when offloading starts
DEVICE_TYPES = {"cuda"}
_LEAST_BYTES = 2**16  # a smaller tensor is not worth a copy's latency


class Link:
    """One device's side stream and host buffers. All copies are in order on that one stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.api: Any = torch.get_device_module(device)
        self.stream = self.api.Stream(device) if device.type == "cuda" else self.api.Stream()
        self.book = BufferBook(int(HOST_SHARE * memory.free_on_host()))
        self.buffers: dict[int, Tensor] = {}

    def take(self, nbytes: int) -> int | None:
        if (taken := self.book.take(nbytes)) is None:
            return None
        number, destroyed = taken
        for each in destroyed:
            del self.buffers[each]
        if number not in self.buffers:
            size, pinned = self.book.sizes[number], self.device.type == "cuda"
            self.buffers[number] = torch.empty(
                size, dtype=torch.uint8, device="cpu", pin_memory=pinned
            )
        return number

    def copy(self, target: Tensor, source: Tensor) -> Any:
        """Starts after the work queued so far. Gives the event of its end."""
        self.stream.wait_stream(self.api.current_stream(self.device))
        with self.api.stream(self.stream):
            target.copy_(source, non_blocking=True)
        done = self.api.Event()
        done.record(self.stream)
        return done


link_of = cache(Link)


class Parcel:
    """One storage on the host. Its device side is held for as long as a copy may touch it."""

    def __init__(self, link: Link, number: int, tensor: Tensor) -> None:
        self.link, self.number, self.geometry = link, number, geometry_of(tensor)
        self.owner = link.api.current_stream(link.device)  # the stream that will reuse its memory
        self.nbytes = tensor.untyped_storage().nbytes()
        self.moving: Tensor | None = as_bytes(tensor)
        self.event = link.copy(link.buffers[number][: self.nbytes], self.moving)

    def settle(self) -> Tensor | None:
        moving, self.moving = self.moving, None
        if moving is not None:
            self.event.wait(self.owner)
        return moving

    def start_back(self) -> Tensor:
        if self.moving is None:
            self.moving = torch.empty(self.nbytes, dtype=torch.uint8, device=self.link.device)
            self.event = self.link.copy(self.moving, self.link.buffers[self.number][: self.nbytes])
        return self.moving

    def fetch(self) -> Tensor:
        whole = self.start_back()
        self.settle()
        return view(whole, self.geometry)

    def __del__(self) -> None:
        self.settle()
        self.link.book.give_back(self.number)


class Freight:
    """All that one tape has on the host."""

    def __init__(self, account: Account) -> None:
        self.ledger = account.ledger
        self.kept: dict[int, Parcel] = {}
        self.inputs: dict[int, Parcel] = {}
        self.earlier = account.last_shipped
        account.last_shipped = ref(self)
        if (earlier := self._earlier()) is not None:
            earlier.settle()

    def ship(self, holding: "Holding", tape: Tape) -> None:
        link = link_of(tape.device)
        # Only a hidden state: a mask or a rotary table is shared with the blocks to come.
        inputs = {
            value: guard
            for value, guard in tape.guards.items()
            if tape.pins.get(value) is OUTSIDE and guard.in_graph and not guard.fetch
        }
        profile, nbytes = holding.profile, sum(guard.nbytes for guard in inputs.values())
        rungs = profile.rungs[: holding.rung + 1] if holding.rung else ()
        shipment = choose_shipment(nbytes, rungs, profile.forward_seconds, link.book.room())
        for value, guard in inputs.items() if shipment.inputs else ():
            if guard.tensor is not None and (parcel := self._send(link, guard.tensor)):
                self.inputs[value], guard.fetch = parcel, parcel.fetch
                holding.release_input(tape, value)
        for value in rungs[shipment.rung].keeps & tape.kept.keys() if rungs else ():
            if parcel := self._send(link, tape.kept[value]):
                self.kept[value] = parcel
        tape.drop(self.kept)
        holding.lowest = shipment.rung
        holding.entry.offloaded_bytes = sum(parcel.nbytes for parcel in self._parcels())

    def _send(self, link: Link, tensor: Tensor) -> Parcel | None:
        nbytes = tensor.untyped_storage().nbytes()
        if nbytes < _LEAST_BYTES or (number := link.take(nbytes)) is None:
            return None
        self.ledger.count_storage(tensor)
        return Parcel(link, number, tensor)

    def _parcels(self) -> list[Parcel]:
        return [*self.inputs.values(), *self.kept.values()]

    def _earlier(self) -> "Freight | None":
        return self.earlier() if self.earlier else None

    def settle(self) -> None:
        for parcel in self._parcels():
            parcel.settle()

    def start_back(self) -> None:
        for parcel in self._parcels():
            self.ledger.count_storage(parcel.start_back())

    def arrive(self, tape: Tape) -> None:
        self.start_back()
        if (earlier := self._earlier()) is not None:
            earlier.start_back()
        tape.kept.update({value: parcel.fetch() for value, parcel in self.kept.items()})
        self.kept.clear()
