"""Copies of storages in host memory. All of relight's own stream logic for them is in this file.

A card has one side stream for them, so every use of a host buffer is in order. A copy starts after
the work that is queued so far. Its memory on the device is let go, or read, only after the stream
that owns that memory has been told to wait for the copy. The host itself never waits.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from relight.compat import private
from relight.compat.devices import Card
from relight.errors import modified_in_place
from relight.ir.records import Geometry
from relight.values import checks
from relight.values.checks import Doubt
from relight.values.digests import Digest
from relight.values.views import as_bytes, geometry_of, view

SLAB = 2**26  # bytes. torch would round each pinned tensor up to a power of two
PINNING_RATE = 2e9  # bytes that the host pins in a second, roughly
_FIRST_GUESS, _PAGEABLE_RATE = 1e10, 5e9  # bytes per second, until a copy has been timed
_LEAST_TIMED = 2**20
_ROW, _SAME = 2**12, 1e-5  # of a digest: the elements of a row, and the tolerance
_OTHER_BYTES = "a tensor came back from host memory with other bytes than it left with."


class _Slab:
    """Host memory that copies share, one after another. It is free again when all are gone."""

    def __init__(self, memory: Tensor, free: list[Tensor]) -> None:
        self.memory, self.used, self._free = memory, 0, free

    def __del__(self) -> None:
        self._free.append(self.memory)


class Link:
    """The way between one card and the host."""

    def __init__(self, card: Card) -> None:
        self.card, self.stream = card, torch.cuda.Stream(card.place)
        self.taken = 0  # bytes of host memory, which stay with this process: pinning is slow
        self.can_pin = True
        self._rate = _FIRST_GUESS
        self._timing: Any = None  # the events around one copy, and its bytes
        self._free: list[Tensor] = []
        self._open: _Slab | None = None
        self._lock = threading.RLock()
        self._segments, self._starts, self._owners = -1, list[int](), list[int]()

    def rate(self) -> float:
        """Gives bytes a second, from real copies, so it shows what other ranks leave free."""
        if (timing := self._timing) is not None and timing[1].query():
            start, end, nbytes = timing
            self._timing, found = None, nbytes / max(start.elapsed_time(end), 1e-3) * 1e3
            self._rate = found if self._rate is _FIRST_GUESS else (self._rate + found) / 2
        return self._rate if self.can_pin else min(self._rate, _PAGEABLE_RATE)

    def free_bytes(self) -> int:
        """Gives the unused bytes of the host memory that it has taken."""
        return SLAB * len(self._free) + (SLAB - self._open.used if self._open else 0)

    def close_slab(self) -> None:
        """Lets the slab that is being filled be used again from its start, once its copies go."""
        with self._lock:
            self._open = None

    def take(self, nbytes: int) -> list[tuple[_Slab, Tensor]]:
        parts = []
        with self._lock:
            while nbytes:
                if self._open is None or self._open.used == SLAB:
                    self._open = _Slab(self._free.pop() if self._free else self._new(), self._free)
                start, size = self._open.used, min(nbytes, SLAB - self._open.used)
                parts.append((self._open, self._open.memory[start : start + size]))
                self._open.used, nbytes = min(SLAB, start + size + -size % 512), nbytes - size
        return parts

    def _new(self) -> Tensor:
        try:
            memory = torch.empty(SLAB, dtype=torch.uint8, device="cpu", pin_memory=self.can_pin)
        except RuntimeError:
            memory, self.can_pin = torch.empty(SLAB, dtype=torch.uint8, device="cpu"), False
        self.taken += SLAB
        return memory

    def look_at_streams(self) -> None:
        """Learns which stream owns each part of the card's memory, if that may have changed."""
        if self._segments != (segments := self.card.counters().segments):
            found = private.cuda_segments(self.card.place)
            self._starts, self._owners = [x for x, _ in found], [x for _, x in found]
            self._segments = segments

    def is_owned_by(self, tensor: Tensor, stream: Any) -> bool:
        """Whether the allocator gives this tensor's memory back to `stream` when it is freed."""
        at = bisect_right(self._starts, private.data_address(tensor))
        return not at or self._owners[at - 1] == stream.cuda_stream

    def copy(self, pairs: list[tuple[Tensor, Tensor]], after: Any) -> Any:
        """Copies each source to its target, after that stream's work. Gives the closing event."""
        self.stream.wait_stream(after)
        with ExitStack() as stack:
            private.use_cuda_stream(self.stream, stack)
            for target, source in pairs:
                self._copy(target, source)
        return self.stream.record_event()

    @contextmanager
    def handing_over(self, home: Any) -> Iterator[None]:
        """Makes `home` wait if Ctrl-C comes before a copy's owner has its event."""
        try:
            yield
        except BaseException:
            home.wait_stream(self.stream)
            raise

    def _copy(self, target: Tensor, source: Tensor) -> None:
        if is_timed := self._timing is None and source.nbytes >= _LEAST_TIMED:
            start = self.stream.record_event(torch.cuda.Event(enable_timing=True))
        target.copy_(source, non_blocking=True)
        if is_timed:
            end = self.stream.record_event(torch.cuda.Event(enable_timing=True))
            self._timing = start, end, source.nbytes


@cache
def link_of(card: Card) -> Link:
    return Link(card)


class HostCopy:
    """One storage that nobody else holds, on its way to the host, there, or on its way back."""

    on_device: Tensor | None = None  # its bytes
    is_fetched = False
    _digest: Digest | None = None
    _version: int | None = None  # of those, when autograd first had them

    def __init__(self, link: Link, tensor: Tensor, home: Any, count: Callable[[Tensor], None]):
        """`home` is the stream that owns its memory. `count` is told of what it takes there."""
        self._link, self._home, self._count = link, home, count
        self._done: Any = None  # the event at the end of its last copy
        self._geometry = geometry_of(tensor)
        self._waiting: set[Any] = set()  # the streams that have been told to wait for it
        whole = self.on_device = as_bytes(tensor)
        self.nbytes, self._parts = whole.nbytes, link.take(whole.nbytes)
        count(whole)

    def _pairs(self, whole: Tensor) -> list[tuple[Tensor, Tensor]]:
        on_host = [part for _, part in self._parts]
        pieces = (
            whole.split_with_sizes([each.nbytes for each in on_host]) if on_host[1:] else [whole]
        )
        return list(zip(on_host, pieces, strict=True))

    def let_go(self) -> None:
        """Frees its memory on the device, which waits for the copy if that has not ended."""
        if self._done is not None and self.on_device is not None and not self.is_fetched:
            self._home.wait_event(self._done)
            self.on_device = None

    def fetch(self) -> Tensor:
        """Gives its bytes, for work on the present stream. From now on it stays on the device."""
        if self.on_device is None:
            start_back([self])
        whole, stream = self.on_device, private.cuda_stream_id()
        assert whole is not None
        if stream not in self._waiting:
            self._waiting.add(stream)
            self._home.wait_event(self._done)
            if stream != (self._home.device_index, self._home.cuda_stream):
                (reader := self._link.card.current_stream()).wait_event(self._done)
                whole.record_stream(reader)
        self.is_fetched, self._parts = True, []
        if self._digest is not None:
            before, self._digest = self._digest, None
            differs = before.differs_from(view(whole, self._geometry), _SAME)
            checks.settle([Doubt(differs, _OTHER_BYTES)], "offloading")
        return whole

    def idle(self) -> Tensor | None:
        """Gives its bytes if they were fetched, and nobody has written them or holds them now."""
        if (whole := self.on_device) is None or not self.is_fetched:
            return None
        is_alone = private.storage_users(whole.untyped_storage()) == 1
        return whole if is_alone and self._version in (None, whole._version) else None

    def as_saved(self, geometry: Geometry) -> Tensor:
        """Gives a view for autograd, and raises if a backward has overwritten an earlier one."""
        whole, (size, stride, offset, dtype) = self.fetch(), geometry
        self._version = whole._version if self._version is None else self._version
        if whole._version != self._version:
            raise modified_in_place(whole._version, self._version, "a block")
        if spare := self.nbytes % dtype.itemsize:
            whole = whole[:-spare]
        return whole.view(dtype).as_strided(size, stride, offset)

    def __del__(self) -> None:
        self.let_go()


def send(copies: Sequence[HostCopy], audits: bool) -> None:
    """Starts these copies to the host. With `audits`, they are compared on their return."""
    pairs = []
    for each in copies:
        assert each.on_device is not None
        if audits and each._geometry.dtype.is_floating_point and each._geometry.nbytes:
            each._digest = Digest(view(each.on_device, each._geometry), row=_ROW)
        pairs += each._pairs(each.on_device)
    link, home = copies[0]._link, copies[0]._home
    with link.handing_over(home):
        done = link.copy(pairs, home)
        for each in copies:
            each._done = done


def start_back(copies: Sequence[HostCopy]) -> None:
    """Starts bringing back those that have left. If memory runs out, they stay on the host."""
    for home, group in groupby([x for x in copies if x.on_device is None], lambda x: x._home):
        own, pairs = list(group), list[tuple[Tensor, Tensor]]()
        link, wholes = own[0]._link, list[Tensor]()
        with ExitStack() as stack, private.without_torch_function(), torch.inference_mode(False):
            link.card.switch_to(home, stack)
            for each in own:
                wholes.append(torch.empty(each.nbytes, dtype=torch.uint8, device=link.card.place))
                pairs += [(target, source) for source, target in each._pairs(wholes[-1])]
            with link.handing_over(home):
                done = link.copy(pairs, home)
                for each, whole in zip(own, wholes, strict=True):
                    each._done, each.on_device = done, whole
                    each._count(whole)
