"""What a step really takes on one device, beyond the ledger's own count.

It follows the storages that kernels make, which shows the high-water mark between two readings.
On CUDA the allocator's counters add what no kernel returns, such as workspaces. They need no sync,
and the user's peak is only read.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol
from weakref import WeakSet, ref

import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import register_optimizer_step_pre_hook

from relight.budget import memory
from relight.compat import allocations, patches
from relight.compat.allocations import Observer
from relight.compat.private import backward_id, dispatch_modes
from relight.values.arming import StorageRef
from relight.values.kinds import storages_in

_MOST_OPS_UNREAD = 50_000  # no reading will come, as after a forward whose loss is only stored


class Counted(Protocol):
    counted: int

    def is_idle(self) -> bool: ...


class Gauge:
    def __init__(self, device: torch.device, ledger: Counted) -> None:
        self.device, self._ledger = device, ref(ledger)
        self.follows_all = False  # inside the blocks and in backward too
        self.follows_outside = False  # the forward, between and around the blocks
        self.most_expected = math.inf  # until the next reading
        self._lines: dict[StorageRef, int] = {}
        self._followed = self._high = self._ops = 0
        self._thread = 0
        self._counters: memory.Counters | None = None  # at the start of the step
        self._last_peak = 0
        self._gradients: WeakSet[UntypedStorage] = WeakSet()
        self._gradient_bytes = 0  # that this step has allocated

    def begin_step(self, counted: int, parameters: Iterable[Tensor]) -> None:
        self.pause()
        self._lines.clear()
        self._followed = self._high = self._gradient_bytes = 0
        self.follows_all = self.follows_outside = False
        calibrating.discard(self)
        if (found := memory.counters(self.device)) is not None:
            self._counters = found._replace(allocated=found.allocated - counted)
            self._last_peak = found.peak
            self._gradients = WeakSet(_gradient_storages(parameters))

    def resume(self) -> None:
        if self.device.type != "meta" and (observer := _observer()) is not None:
            self._thread, self._ops = threading.get_ident(), 0
            _listening.add(self)
            observer.listen(True)

    def pause(self) -> None:
        if self in _listening:
            _listening.discard(self)
            _switch_off_unless_needed()

    def note(self, storage: UntypedStorage, is_new: bool) -> None:
        key = ref(storage)
        if (before := self._lines.get(key)) is None:
            if not is_new:
                return
            key, before = ref(storage, self._release), 0
        nbytes = self._lines[key] = storage.nbytes()
        self._followed += nbytes - before
        if (ledger := self._ledger()) is not None:
            self._high = max(self._high, ledger.counted + self._followed)

    def forget(self, owner: Any) -> None:
        """The ledger counts this from now on."""
        if self._lines:
            self._release(ref(owner))

    def _release(self, key: StorageRef) -> None:
        self._followed -= self._lines.pop(key, 0)

    def leave_out_gradients(
        self, parameters: Iterable[Tensor], forget: Callable[[Any], object]
    ) -> int:
        """The budget does not count them. Gives the bytes of those that are new."""
        before = self._gradient_bytes
        for storage in _gradient_storages(parameters):
            is_new = ref(storage) in self._lines or (
                self._counters and storage not in self._gradients
            )
            if is_new and storage.device == self.device:
                self._gradient_bytes += storage.nbytes()
            self._gradients.add(storage)
            forget(storage)
        return self._gradient_bytes - before

    def read(self, counted: int, with_counters: bool) -> tuple[int, int]:
        """The bytes in use beyond `counted`, and the most in all since the last reading."""
        unseen, high, self._high, self._ops = self._followed, self._high, 0, 0
        if with_counters and self._counters and (found := memory.counters(self.device)):
            start = self._counters.allocated + self._gradient_bytes
            unseen = max(unseen, found.allocated - start - counted)
            if found.peak > self._last_peak:  # only then is it known to be of this stretch
                high = max(high, found.peak - start)
            self._last_peak = found.peak
        return unseen, high

    def follow_a_surprise(self) -> None:
        """A loss that took more than expected will take more again in its backward."""
        if self._high > self.most_expected:
            self.follows_all = True
            calibrating.add(self)

    def is_abandoned(self) -> bool:
        self._ops += 1
        return self._ops > _MOST_OPS_UNREAD or self.is_idle()

    def is_idle(self) -> bool:
        return (ledger := self._ledger()) is None or ledger.is_idle()


def _gradient_storages(parameters: Iterable[Tensor]) -> list[UntypedStorage]:
    gradients = [each.grad for each in parameters if each.is_leaf]
    return list(storages_in(gradients))


_listening: set[Gauge] = set()
calibrating: WeakSet[Gauge] = WeakSet()  # those that follow all of their present step


def can_follow() -> bool:
    return _observer() is not None


def _on_this_thread(gauges: Iterable[Gauge]) -> list[Gauge]:
    thread = threading.get_ident()
    return [each for each in list(gauges) if each._thread == thread]


def _switch_off_unless_needed() -> None:
    if not _on_this_thread(_listening) and (observer := _observer()) is not None:
        observer.listen(False)


def _listen(result: Any, aliases: bool) -> None:
    if torch.compiler.is_compiling() or dispatch_modes():
        return
    in_backward = backward_id() >= 0
    # A GPU's backward runs on a thread of its own.
    gauges = _on_this_thread(_listening) or [g for g in list(_listening) if in_backward]
    for gauge in gauges:
        if not in_backward and gauge.is_abandoned():
            gauge.pause()
            continue
        for storage in storages_in(result):
            if storage.device == gauge.device:
                gauge.note(storage, is_new=not aliases)
    if not gauges:
        _switch_off_unless_needed()


@contextmanager
def _around_backward() -> Iterator[None]:
    """Only a step that calibrates pays for following its backward."""
    if not (_listening or calibrating) or backward_id() >= 0:
        yield
        return
    for gauge in (before := _on_this_thread(_listening)):
        gauge.follow_a_surprise()
        gauge.pause()
    # Once nothing of its step waits, a backward is somebody else's, and must not be slowed.
    followed = [gauge for gauge in _on_this_thread(calibrating) if not gauge.is_idle()]
    for gauge in followed:
        gauge.resume()
    try:
        yield
    finally:
        for gauge in followed:
            gauge.pause()
        for gauge in before:
            if gauge.follows_outside:  # the backward was a part of the forward, as a loss's may be
                gauge.resume()


def _before_optimizer_step(*_: Any) -> None:
    if backward_id() < 0:
        for gauge in _on_this_thread(_listening):
            gauge.pause()


@cache
def _observer() -> Observer | None:
    if (observer := allocations.observer()) is None:
        return None
    try:
        patches.intercept_backward(_around_backward)
    except AttributeError:
        return None
    observer.listener = _listen
    register_optimizer_step_pre_hook(_before_optimizer_step)
    return observer
