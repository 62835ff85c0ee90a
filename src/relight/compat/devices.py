"""All that differs between a CPU and a CUDA card: generator, streams, counters and rates."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from relight.compat import private

_SIDE, _CALLS, _REPEATS, _TRIES = 2048, 32, 4, 4
_WITH_PYTHON = 2.5  # times as long as a bare call, for one in a model
LEAST_BYTES_TO_MEASURE = 2**21  # of a block's input. Its own work then takes more than measuring


class Rates(NamedTuple):
    """They choose plans, and never decide a number."""

    half_flops: float
    single_flops: float
    bandwidth: float  # bytes per second
    per_call: float  # seconds of host time
    runs_ahead: bool  # the host does not wait for each kernel


class Counters(NamedTuple):
    """Of CUDA's caching allocator."""

    allocated: int = 0
    peak: int = 0
    holes: int = 0  # free parts of segments that are in use, which cannot be given back
    retries: int = 0  # allocations that had to empty the cache first
    segments: int = 0  # that it has ever taken from the driver
    reserved: int = 0


# Blocks that are too small to measure on, and forecasts, go by these.
_rates = {"cpu": Rates(1e11, 1e11, 2e10, 1e-5, False), "cuda": Rates(4e14, 5e13, 2e12, 8e-6, True)}


def rates_of(device_type: str) -> Rates:
    return _rates["cpu" if device_type == "cpu" else "cuda"]


class Stopwatch:
    """Notes when the device, and when the host, came to some marks. Only reading it waits."""

    def __init__(self, device: "Device") -> None:
        self.device, self._marks = device, dict[str, tuple[Any, Any]]()

    def mark(self, name: str) -> None:
        self._marks[name] = self.device.now()

    def has_passed(self, name: str) -> bool:
        """Whether a card has come to that mark, so that reading it would not wait."""
        return name in self._marks and bool(self._marks[name][0].query())

    def seconds(self, start: str, end: str, on_the_host: bool = False) -> float:
        """Gives the time between two marks, or 0 if either is missing."""
        if start not in self._marks or end not in self._marks:
            return 0.0
        return _between(self._marks[start][on_the_host], self._marks[end][on_the_host])

    def lead(self, name: str) -> float:
        """Gives the seconds by which the host was ahead of the device at that mark."""
        return _between(*self._marks[name][::-1]) if name in self._marks else 0.0


def _between(first: Any, last: Any) -> float:
    if isinstance(last, float):
        return max(0.0, float(last - first))
    first.synchronize()
    last.synchronize()
    return max(0.0, float(first.elapsed_time(last)) / 1e3)


class Device:
    """One whose work is done when its call returns, and whose memory is the host's."""

    is_card = has_own_memory = False

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def total_bytes(self) -> int:
        return int(psutil.virtual_memory().total)

    def counters(self) -> Counters | None:
        return None

    def has_room(self, nbytes: float) -> bool:
        """Whether so much could be allocated. A host gives no error that could be acted on."""
        return True

    def current_stream(self) -> Any:
        return None

    def is_on_default_stream(self) -> bool:
        """Whether the copy that torch makes of shared memory would be in order with our work."""
        return True

    def event(self) -> Any:
        """One that passes when the work so far is done. None if it is already."""
        return None

    def now(self) -> tuple[Any, Any]:
        """Gives the moment at which the work so far is done, and the host's present one."""
        return (moment := time.perf_counter()), moment

    def switch_to(self, stream: Any, stack: ExitStack) -> None:
        """Until `stack` closes, work goes to `stream`, in order with the caller's."""

    def set_up(self) -> None:
        """Once, before its first step: allocates what libraries keep for good."""

    def release_cache(self) -> None:
        """Gives the allocator's unused memory back to the driver."""

    def measure_rates(self) -> None:
        """Measures the device's speeds once, where they differ much between machines."""


class Card(Device):
    is_card = True

    def __init__(self, place: torch.device) -> None:
        self.place, self._has_measured, self._is_set_up = place, False, False
        self._properties = torch.cuda.get_device_properties(place)
        self.has_own_memory = not self._properties.is_integrated
        self._default = torch.cuda.default_stream(place).cuda_stream
        self._idle = torch.cuda.Stream(place)

    def total_bytes(self) -> int:
        return int(self._properties.total_memory)

    def counters(self) -> Counters:
        # Read at every block, and `memory_allocated` would flatten and sort all statistics first.
        if not (stats := torch.cuda.memory_stats_as_nested_dict(self.place)):
            return Counters()
        allocated, holes = stats["allocated_bytes"]["all"], stats["inactive_split_bytes"]["all"]
        retries, segments = stats["num_alloc_retries"], stats["num_device_alloc"]
        reserved = stats["reserved_bytes"]["all"]["current"]
        return Counters(
            allocated["current"], allocated["peak"], holes["current"], retries, segments, reserved
        )

    def free_bytes(self) -> int:
        """What this process could still allocate, holes included."""
        (free, total), found = torch.cuda.mem_get_info(self.place), self.counters()
        # Not from the total: torch still counts a pool that a sleeping vLLM has unmapped.
        room = min(free + found.reserved - found.allocated, total)
        share = torch.cuda.get_per_process_memory_fraction(self.place)
        return room if share >= 1 else min(room, int(share * total) - found.allocated)

    def has_room(self, nbytes: float) -> bool:
        return nbytes <= 0 or nbytes <= self.free_bytes() - self.counters().holes

    def has_places(self, count: int, nbytes: int) -> bool:
        """Whether so many tensors of that size would find a place, in holes or beside them."""
        if self.has_room(count * nbytes):
            return True
        holes = self.counters().holes
        split = [
            each["blocks"]
            for each in (torch.cuda.memory_snapshot() if holes else ())
            if each["device"] == self.place.index and each["active_size"]
        ]
        sizes = [x["size"] for blocks in split for x in blocks if x["state"] == "inactive"]
        return sum(each // nbytes for each in (*sizes, self.free_bytes() - holes)) >= count

    def can_allocate(self, sizes: Iterable[int]) -> bool:
        try:
            _ = [torch.empty(each, dtype=torch.uint8, device=self.place) for each in sizes]
        except torch.OutOfMemoryError:
            return False
        return True

    def leaves_holes(self) -> bool:
        """False for expandable segments and for CUDA's own pools, which join their free memory."""
        names = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
        conf = ",".join(os.environ.get(name, "") for name in names).replace(" ", "")
        return "expandable_segments:True" not in conf and "backend:cudaMallocAsync" not in conf

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self.place)

    def is_on_default_stream(self) -> bool:
        index, stream = private.cuda_stream_id()
        return self.place.index in (None, index) and stream == self._default

    def event(self) -> Any:
        return self.current_stream().record_event()

    def now(self) -> tuple[Any, Any]:
        # On a stream with no work an event passes at once, so it puts the host on the card's clock.
        done, present = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        return self.current_stream().record_event(done), self._idle.record_event(present)

    def switch_to(self, stream: Any, stack: ExitStack) -> None:
        if private.cuda_stream_id() == (stream.device_index, stream.cuda_stream):
            return
        if (caller := self.current_stream()) != stream:
            stream.wait_stream(caller)
            stack.callback(caller.wait_stream, stream)
        stack.enter_context(torch.cuda.stream(stream))

    def set_up(self) -> None:
        """Makes cuBLAS allocate its workspaces, which would count as the first step's."""
        if self._is_set_up:
            return
        self._is_set_up = True
        with (
            private.without_torch_function(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            weight = torch.zeros(8, 8, dtype=torch.float32, device=self.place, requires_grad=True)
            with torch.enable_grad(), torch.autocast("cuda", enabled=False):
                torch.autograd.grad(
                    torch.nn.functional.linear(weight, weight, weight[0]).sum(), weight
                )

    def release_cache(self) -> None:
        with torch.cuda.device(self.place):
            torch.cuda.empty_cache()

    def measure_rates(self) -> None:
        if not self._has_measured:
            self._has_measured = True
            quiet = private.without_torch_function(), torch.autocast("cuda", enabled=False)
            with (
                suppress(torch.OutOfMemoryError),
                quiet[0],
                quiet[1],
                torch.cuda.device(self.place),
            ):
                _rates["cuda"] = self._measured()

    def _measured(self) -> Rates:
        wide = torch.ones(2, _SIDE, _SIDE // 2, dtype=torch.float32, device=self.place)
        half = wide.to(torch.bfloat16 if self._properties.major >= 8 else torch.float16)
        square, tiny = half.view(_SIDE, _SIDE), wide[0, 0, :8]
        slow = partial(torch.mm, wide[0], wide[1].T)
        return Rates(
            half_flops=2 * _SIDE**3 / self._seconds(lambda: square @ square, slow),
            single_flops=_SIDE**3 / self._seconds(slow, slow),
            bandwidth=2 * wide.nbytes / self._seconds(wide.neg_, slow),
            per_call=_WITH_PYTHON * self._seconds(lambda: tiny * tiny, count=_CALLS),
            runs_ahead=True,
        )

    def _seconds(
        self, call: Callable[[], object], lead: Any = None, count: int = _REPEATS
    ) -> float:
        """Times one call by the device's own clock, and gives the best result.

        On an idle device that shows the host's time. Calls of `lead` put the host ahead.
        """
        times = []
        for _ in range(_TRIES):  # the first may load a kernel
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for _ in range(2 * count if lead else 0):
                lead()
            start.record()
            for _ in range(count):
                call()
            end.record()
            end.synchronize()
            times.append(float(start.elapsed_time(end)))
        return max(min(times), 1e-3) / 1e3 / count


@cache
def device_of(place: torch.device) -> Device:
    return Card(place) if place.type == "cuda" else Device(place)
