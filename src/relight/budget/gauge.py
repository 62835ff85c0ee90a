"""What a step really takes on one device, beyond the ledger's own count.

On a few steps it follows the storages that kernels make, which shows the high-water mark between
two readings. On all others it only reads counters: CUDA's allocator has some, which need no sync.
The user's peak is only read.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol
from weakref import ReferenceType, WeakSet, ref

import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import register_optimizer_step_pre_hook

from relight.compat import allocations, patches, patching
from relight.compat.allocations import Observer
from relight.compat.devices import Counters, device_of
from relight.compat.private import backward_id, dispatch_modes, storage_identity, top_saved_hooks
from relight.replay.executor import never_unpacked
from relight.values.arming import StorageRef
from relight.values.kinds import storages_in, tensors_in
from relight.values.views import extent_of, geometry_of

# No reading may ever come, as after a forward whose loss is only stored.
_MOST_KERNELS_UNREAD = 20_000
_MOST_TRIFLES = 1_000  # in a row; small kernels are the ones that following slows


class Counted(Protocol):
    counted: int

    def is_idle(self) -> bool: ...

    def counts(self, owner: Any) -> bool: ...


class _Allocation:
    """One storage. It is gone with the last of its owners."""

    __slots__ = ("nbytes", "owners")

    def __init__(self) -> None:
        self.nbytes = 0
        self.owners: dict[int, ReferenceType[Any]] = {}  # by id

    def is_of(self, key: int) -> bool:
        """Whether any owner still has that storage. `set_` frees its number for another."""
        owners = [each() for each in list(self.owners.values())]
        return any(each is not None and storage_identity(each) == key for each in owners)


class Gauge:
    def __init__(self, device: torch.device, ledger: Counted) -> None:
        self.device, self._ledger = device, ref(ledger)
        self.follows = False
        self.goes_on = False  # after the backward that is running
        self.trifle = 0  # bytes, below which a result tells nothing about this step
        self.gradient_bytes = 0  # that this step has allocated
        self.gradients: list[StorageRef] = []  # their storages
        self.before_backward: Callable[[Sequence[Any]], None] | None = None  # given its roots
        self._allocations: dict[int, _Allocation] = {}  # by the identity of the storage
        # Autograd stores a gradient as another tensor, so the one that was followed seems to go.
        self._gone: list[tuple[int, int]] = []  # in backward: each storage, and the most until then
        self._followed = self._high = self._kernels = self._trifles = 0
        self._unknown = 0  # in use since before it began to follow, until the next reading
        self._thread = threading.get_ident()
        self._counters: Counters | None = None  # at the start of the step
        self._last_peak = 0
        self._known_gradients: set[StorageRef] = set()

    def begin_step(self, counted: int, parameters: Iterable[Tensor], goes_on: bool = False) -> None:
        """Starts measuring a step. If it `goes_on`, the last step's leftovers count too."""
        self.pause()
        if not goes_on:
            self._allocations.clear()
            self._followed = 0
        self._gone.clear()
        self._high = self.gradient_bytes = 0
        self.follows = self.goes_on = False
        self.gradients, self.before_backward, self._known_gradients = [], None, set()
        self._thread = threading.get_ident()
        if (found := device_of(self.device).counters()) is not None:
            if not (goes_on and self._counters):
                self._counters = found._replace(allocated=found.allocated - counted)
            self._last_peak = found.peak
            self._known_gradients = set(map(ref, _gradient_storages(parameters)))
        if _observer() is not None:
            _own.gauges.add(self)

    def resume(self) -> None:
        if self.device.type != "meta" and (observer := _observer()) is not None:
            self._thread, self._kernels, self._trifles = threading.get_ident(), 0, 0
            _listening.add(self)
            observer.listen(True)

    def pause(self) -> None:
        if self in _listening:
            _listening.discard(self)
            _switch_off_unless_needed()

    def note(self, tensor: Tensor, is_new: bool, may_be_gradient: bool = False) -> None:
        """Follows a result's storage. One that may be a gradient is held by its tensor instead."""
        key = storage_identity(tensor)
        if (line := self._allocations.get(key)) is None and not is_new:
            return
        if line and is_new and not line.is_of(key):
            self._release(key)
            line = None
        if may_be_gradient:
            spanned = extent_of(geometry_of(tensor)).stop
            self._note(key, tensor, max(line.nbytes if line else 0, spanned))
        else:
            self._note(key, storage := tensor.untyped_storage(), storage.nbytes())

    def resized(self, storage: UntypedStorage) -> None:
        ledger = self._ledger()
        if ledger and storage.device == self.device and not ledger.counts(storage):
            self._note(storage_identity(storage), storage, storage.nbytes())

    def _note(self, key: int, owner: Any, nbytes: int) -> None:
        line = self._allocations.get(key) or self._allocations.setdefault(key, _Allocation())
        if (place := id(owner)) not in line.owners:
            line.owners[place] = ref(owner, lambda _: self._disown(key, line, place))
        self._followed += nbytes - line.nbytes
        line.nbytes = nbytes
        self._trifles *= nbytes < self.trifle
        if (ledger := self._ledger()) is not None:
            self._high = max(
                self._high, ledger.counted + self._followed + self._unknown + self.gradient_bytes
            )

    def _disown(self, key: int, line: _Allocation, place: int) -> None:
        line.owners.pop(place, None)
        if not line.owners and self._allocations.get(key) is line:
            self._release(key)
            if backward_id() >= 0:
                self._gone.append((key, self._high))
                self._high = 0

    def forget(self, owner: Any) -> None:
        """Stops following a storage that the ledger counts from now on."""
        if self._allocations and isinstance(owner, UntypedStorage):
            self._release(storage_identity(owner))

    def _release(self, key: int) -> None:
        if (line := self._allocations.pop(key, None)) is not None:
            self._followed -= line.nbytes
            line.owners.clear()

    def leave_out_gradients(self, parameters: Iterable[Tensor], ledger: Any) -> None:
        """Takes this step's new gradients out of the reading: the budget omits them."""
        last_seen, back = {key: at for at, (key, _) in enumerate(self._gone)}, dict[int, int]()
        for storage in _gradient_storages(parameters):
            if (key := ref(storage)) in self._known_gradients or storage.device != self.device:
                continue
            self._known_gradients.add(key)
            at = last_seen.get(identity := storage_identity(storage))
            is_followed = identity in self._allocations or ledger.counts(storage)
            if is_followed or at is not None or self._counters:
                self.gradient_bytes += storage.nbytes()
                self.gradients.append(key)
            if at is not None and not is_followed:
                back[at] = storage.nbytes()
            ledger.forget(storage)
        missing = most = 0
        for at, (_, high) in enumerate(self._gone):
            most, missing = max(most, high + missing * bool(high)), missing + back.get(at, 0)
        self._high = max(most, self._high + missing * bool(self._high))
        self._gone.clear()

    def read(self, counted: int) -> tuple[int, int]:
        """Gives the bytes in use beyond `counted` and the gradients, and the interval's peak.

        That peak is of all that the step holds, its new gradients included.
        """
        unseen, high = self._followed, max([self._high, *[high for _, high in self._gone]])
        self._gone.clear()
        self._high = self._kernels = self._trifles = self._unknown = 0
        if self._counters and (found := device_of(self.device).counters()):
            start = self._counters.allocated
            unseen = max(unseen, found.allocated - start - self.gradient_bytes - counted)
            if found.peak > self._last_peak:  # only then is it known to be of this interval
                high = max(high, found.peak - start)
            self._last_peak = found.peak
        return unseen, high

    def most_by_counters(self) -> float:
        """Gives a bound on the step's peak: a card's own, which may be from an earlier step."""
        found, start = device_of(self.device).counters(), self._counters
        return found.peak - start.allocated if found and start else math.inf

    def in_use_beside(self, counted: int) -> int:
        """Gives what a forward holds beyond the ledger's count, by a card's counters."""
        found, start = device_of(self.device).counters(), self._counters
        return found.allocated - start.allocated - counted if found and start else 0

    def follow_from_here(self, held: list[Tensor], nbytes: int) -> None:
        """Starts following allocations mid-step, when the step holds `nbytes` in all."""
        for tensor in held:
            self.note(tensor, is_new=True)
        self._unknown = 0 if held else nbytes

    def is_abandoned(self) -> bool:
        """Counts a kernel outside backward, and tells whether no reading is likely to come."""
        self._kernels += 1
        self._trifles += 1
        is_long = self._kernels > _MOST_KERNELS_UNREAD or self._trifles > _MOST_TRIFLES
        return (is_long and self.trifle > 0) or self.is_idle()

    def is_idle(self) -> bool:
        return (ledger := self._ledger()) is None or ledger.is_idle()


def _gradient_storages(parameters: Iterable[Tensor]) -> Iterator[UntypedStorage]:
    return storages_in([grad for p in parameters if p.is_leaf and (grad := p.grad) is not None])


_listening: set[Gauge] = set()


class _Own(threading.local):
    def __init__(self) -> None:
        self.gauges: WeakSet[Gauge] = WeakSet()  # that have seen a step on this thread


_own = _Own()


def can_follow() -> bool:
    return _observer() is not None


def _on_this_thread(gauges: Iterable[Gauge]) -> list[Gauge]:
    thread = threading.get_ident()
    return [each for each in list(gauges) if each._thread == thread]


def _switch_off_unless_needed() -> None:
    if not _on_this_thread(_listening) and (observer := _observer()) is not None:
        observer.listen(False)


def _concerned() -> list[Gauge]:
    """Lists the gauges that follow this thread, or a card whose backward runs on it."""
    gauges = _on_this_thread(_listening)
    return gauges or [each for each in tuple(_listening) if each._counters and backward_id() >= 0]


def _resized(storage: UntypedStorage) -> None:
    for gauge in _concerned() if _listening else ():
        gauge.resized(storage)


def _listen(result: Any, aliases: bool) -> None:
    if torch.compiler.is_compiling() or dispatch_modes():
        return
    in_backward, gauges = backward_id() >= 0, _concerned()
    # Replay makes none, and may hold a Function's result through an alias that is not seen here.
    is_replay = (hooks := top_saved_hooks()) is not None and hooks[1] is never_unpacked
    may_be_gradient = in_backward and not (is_replay or torch.is_grad_enabled())
    for gauge in gauges:
        if not in_backward and gauge.is_abandoned():
            gauge.pause()
            continue
        for tensor in tensors_in(result):
            if tensor.device == gauge.device:
                gauge.note(tensor, not aliases, may_be_gradient)
    if not gauges:
        _switch_off_unless_needed()


@contextmanager
def _around_backward(roots: Sequence[Any]) -> Iterator[None]:
    """Turns following on or off for a backward, which keeps the keys that it starts with."""
    if backward_id() >= 0:
        yield
        return
    # Once nothing of its step waits, a backward is somebody else's, and must not be slowed.
    own = [gauge for gauge in _on_this_thread(_own.gauges) if not gauge.is_idle()]
    before = _on_this_thread(_listening)
    for gauge in before:
        gauge.pause()
    for gauge in own:
        gauge.goes_on = gauge in before  # the backward may be a part of the forward, as a loss's is
        if gauge.before_backward:
            gauge.before_backward(roots)
    followed = [gauge for gauge in own if gauge.follows]
    for gauge in followed:
        gauge.resume()
    try:
        yield
    finally:
        for gauge in followed:
            if not gauge.goes_on:
                gauge.pause()


def _before_optimizer_step(*_: Any) -> None:
    if backward_id() < 0:
        for gauge in _on_this_thread(_listening):
            gauge.pause()


def _observer() -> Observer | None:
    if (observer := allocations.observer()) is not None:
        _listen_to(observer)
    return observer


@patching.once
def _listen_to(observer: Observer) -> None:
    observer.listener = _listen
    patches.intercept_backward(_around_backward)
    patches.announce_resizing(_resized)
    patching.hook(register_optimizer_step_pre_hook, _before_optimizer_step)
