"""Copies of values in pinned host memory, and the stream that they travel on."""

import math
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from relight.plan.transfers import BufferBook, parts_of
from relight.values.views import as_bytes, geometry_of, view

_SATURATING_BYTES = 2**25


class HostLink:
    """One device's side stream and host buffers. All copies are in order on that one stream."""

    def __init__(self, device: torch.device, cap: int) -> None:
        self.device = device
        self.api: Any = torch.get_device_module(device)
        self.stream = self.api.Stream(device) if device.type == "cuda" else self.api.Stream()
        self.book = BufferBook(cap)
        self.buffers: dict[int, Tensor] = {}
        self._timed_bytes, self._speed = 0, math.inf

    def speed(self, sample: Tensor) -> float:
        """Bytes per second. To time a copy waits for the device, so few of them are timed."""
        source = as_bytes(sample)
        is_due = 4 * self._timed_bytes <= len(source) and self._timed_bytes < _SATURATING_BYTES
        if is_due and (numbers := self.take(len(source))) is not None:
            self.api.synchronize(self.device)
            start = time.perf_counter()
            for on_host, part in self.pairs(numbers, source):
                on_host.copy_(part)
            self._timed_bytes = len(source)
            self._speed = len(source) / (time.perf_counter() - start)
            self.give_back(numbers)
        return self._speed

    def take(self, nbytes: int) -> list[int] | None:
        """The numbers of the buffers for so many bytes. None if the cap forbids them."""
        numbers = list[int]()
        for part in parts_of(nbytes):
            if (taken := self.book.take(part)) is None:
                self.give_back(numbers)
                return None
            number, destroyed = taken
            for each in destroyed:
                del self.buffers[each]
            if number not in self.buffers:
                size, pinned = self.book.sizes[number], self.device.type == "cuda"
                self.buffers[number] = torch.empty(
                    size, dtype=torch.uint8, device="cpu", pin_memory=pinned
                )
            numbers.append(number)
        return numbers

    def give_back(self, numbers: list[int]) -> None:
        for number in numbers:
            self.book.give_back(number)

    def pairs(self, numbers: list[int], whole: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each part of these bytes on the host, and on the device."""
        parts = zip(numbers, whole.split(parts_of(len(whole))), strict=True)
        return [(self.buffers[number][: len(part)], part) for number, part in parts]

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Any:
        """Takes targets and sources, and starts after the work so far. Gives its end's event."""
        self.stream.wait_stream(self.api.current_stream(self.device))
        with self.api.stream(self.stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        done = self.api.Event()
        done.record(self.stream)
        return done


class HostCopy:
    """One storage on the host. Its device side is held for as long as a copy may touch it."""

    def __init__(self, link: HostLink, numbers: list[int], tensor: Tensor) -> None:
        self.link, self.numbers, self.geometry = link, numbers, geometry_of(tensor)
        self.owner = link.api.current_stream(link.device)  # the stream that will reuse its memory
        self.nbytes = tensor.untyped_storage().nbytes()
        self.moving: Tensor | None = as_bytes(tensor)
        self.event = link.copy(link.pairs(numbers, self.moving))

    def settle(self) -> Tensor | None:
        moving, self.moving = self.moving, None
        if moving is not None:
            self.event.wait(self.owner)
        return moving

    def start_back(self) -> Tensor:
        if self.moving is None:
            self.moving = torch.empty(self.nbytes, dtype=torch.uint8, device=self.link.device)
            pairs = self.link.pairs(self.numbers, self.moving)
            self.event = self.link.copy((part, on_host) for on_host, part in pairs)
        return self.moving

    def fetch(self) -> Tensor:
        whole = self.start_back()
        self.settle()
        return view(whole, self.geometry)

    def __del__(self) -> None:
        self.settle()
        self.link.give_back(self.numbers)
