"""One ledger per device and thread: the bytes that steps hold, and what can be given up.

It is shared by all forwards that wait for their backward, and by all models that train in one
thread. It holds nothing itself: every line is released by a weak reference.
"""

import heapq
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol
from weakref import ReferenceType, WeakMethod, WeakSet, ref

import torch
from torch import Tensor

from relight.budget.gauge import Gauge
from relight.budget.offload import Shipping
from relight.budget.policy import Option
from relight.compat import allocations, private
from relight.compat.devices import Card, device_of
from relight.values.snapshots import Snapshot


class Evictable(Protocol):
    def price(self) -> float | None:
        """Gives the seconds per byte that its next step down costs, or None if it has none."""

    def step_down(self) -> None: ...


class _Queued(NamedTuple):
    """In the order of eviction. Among equal prices, the earliest replays when memory is free."""

    price: float
    age: int  # counts up as tapes are recorded and step down
    holder: ReferenceType[Evictable]


_AFTER_A_FAILURE = 0.8  # of what the step had reached is aimed at
_STEPS_TO_FORGET_A_FAILURE = 100
_SURELY_FITS = 0.75  # of the card's free memory
_step_numbers = itertools.count(1)


class Ledger:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.step = 0
        self.counted = 0
        self.unseen = 0  # beyond that count: in use now, or due before the gauge's next reading
        self.peak = 0  # the most that this step was estimated to need
        self.ceiling = math.inf  # lowered when an allocation fails
        self.waiting: WeakSet[Any] = WeakSet()  # whatever has a backward to come
        self.backward_seen = True
        self.after_block = False
        self.has_made_graph = False  # its last backward, and what that has made may still be held
        self.gauge = Gauge(device, self)
        self.shipping = Shipping(device_of(device), _weakly(self.count_storage))
        self.plain_bytes = 0  # that this step's blocks with no tape have come to hold
        self.end_interval: Callable[[bool], int] | None = None  # of the gauge's last reader
        self._lines: dict[ReferenceType[Any], int] = {}
        self._optional: list[_Queued] = []
        self._inputs: deque[tuple[ReferenceType[Any], int]] = deque()  # holders and values
        self._order = itertools.count()
        self._steps_since_failure = self._retries = 0

    @property
    def used(self) -> int:
        return self.counted + self.unseen

    def is_idle(self) -> bool:
        """Whether a forward has run, and its graph has been freed with no backward."""
        return self.after_block and not self.waiting

    def enter_forward(self, first: bool) -> bool:
        """Starts a new step after a backward, or at a model's `first` module if nothing waits."""
        if not (self.backward_seen or (first and not self.waiting)):
            return False
        self.backward_seen = self.after_block = False
        self.step, self.end_interval = next(_step_numbers), None
        self.has_made_graph &= bool(self.waiting)
        self.unseen = self.peak = self.plain_bytes = 0
        self.shipping.step_begins()
        self.counted = sum(self._lines.values())  # the last step may have been interrupted
        self._optional = [entry for entry in self._optional if entry.holder() is not None]
        heapq.heapify(self._optional)
        self._inputs = deque((holder, value) for holder, value in self._inputs if holder())
        self.tidy_after_retry()
        self._steps_since_failure += 1
        if self._steps_since_failure > _STEPS_TO_FORGET_A_FAILURE:
            self.ceiling = math.inf
        return True

    def count(self, owner: Any, nbytes: int) -> None:
        """Count `nbytes`, once, for as long as `owner` lives."""
        if ref(owner) not in self._lines:
            self._lines[ref(owner, self._release)] = nbytes
            self.counted += nbytes
            self.gauge.forget(owner)

    def counts(self, owner: Any) -> bool:
        return ref(owner) in self._lines

    def count_snapshot(self, snapshot: Snapshot) -> None:
        if snapshot.shares and (storage := snapshot.storage()) is not None:
            self.forget(storage)
        elif snapshot.tensor is not None:
            self.forget(snapshot.tensor.untyped_storage())
        self.count(snapshot, snapshot.nbytes)

    def count_storage(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.count(storage, storage.nbytes())

    def refund(self, owner: Any, nbytes: int) -> None:
        """Takes `nbytes` off an owner's estimate, since they are now counted elsewhere."""
        if nbytes := min(nbytes, self._lines.get(line := ref(owner), 0)):
            self._lines[line] -= nbytes
            self.counted -= nbytes

    def forget(self, owner: Any) -> None:
        self._release(ref(owner))
        self.gauge.forget(owner)

    def _release(self, line: ReferenceType[Any]) -> None:
        self.counted -= self._lines.pop(line, 0)

    def offer(self, holder: Evictable) -> None:
        if (price := holder.price()) is not None:
            heapq.heappush(self._optional, _Queued(price, next(self._order), ref(holder)))

    def offer_input(self, holder: Any, value: int) -> None:
        """Offers a block's input as a last resort. `holder.drop_input(value)` lets go of it."""
        self._inputs.append((ref(holder), value))

    def evict(self, need: float, limit: float, dearest: float = math.inf) -> bool:
        """Frees what costs least time, until `need` more bytes fit. Whether they do.

        That is what has a copy on the host, and then what can be replayed or sent there, as long
        as a byte costs no more than `dearest` seconds.
        """
        shipping = self.shipping
        sending = shipping.price() if self.used + need > limit else math.inf
        while (shortage := self.used + need - limit) > 0:
            if shipping.let_one_go():
                continue
            if sending < (price := self.cheapest()) and sending <= dearest:
                sending = sending if shipping.wait_for(shortage) else math.inf
            elif not self._optional or price > dearest:
                return False
            elif (holder := heapq.heappop(self._optional).holder()) and holder.price() is not None:
                holder.step_down()
                self.offer(holder)
        return True

    def cheapest(self) -> float:
        """The price of the next step down."""
        return self._optional[0].price if self._optional else math.inf

    def first_that_fits(self, options: Iterable[Option], limit: float) -> Option:
        """Chooses the first of `options` that fits under `limit`, or else the last."""
        for option in options:
            if self.evict(option.need, limit, option.dearest):
                break
        return option

    def clear_out(self, need: float, limit: float) -> bool:
        """Like `evict`, but drops block inputs too if it has to."""
        self.evict(need, limit)
        while self._inputs and self.used + need > limit:
            reference, value = self._inputs.popleft()
            if (holder := reference()) is not None:
                holder.drop_input(value)
        return self.used + need <= limit

    def relieve(self) -> bool:
        """After a failed allocation: drop all that can go, and aim lower. Whether anything went."""
        before, self._steps_since_failure = self.counted, 0
        self.ceiling = _AFTER_A_FAILURE * min(self.ceiling, max(self.peak, self.used))
        self.give_up_all()
        return self.counted < before

    def tidy_after_retry(self) -> None:
        """Empties the cache if the allocator has just emptied it for one large segment.

        Ordinary tensors would be cut from that, and the same surprise would not fit again.
        """
        found = device_of(self.device).counters()
        if found is not None and found.retries != self._retries:
            self._retries = found.retries
            device_of(self.device).release_cache()

    def cannot_hold(self, *sizes: int) -> bool:
        """Whether the card could not give all these at once, whatever the steps gave up.

        Near its limit, holes decide that, so they are really allocated.
        """
        card = device_of(self.device)
        assert isinstance(card, Card)
        share = sum(sizes) / max(card.free_bytes() + self.counted, 1)
        if not _SURELY_FITS < share <= 1:
            return share > 1
        with private.without_torch_function(), allocations.hidden(True):
            self.give_up_all()
            return not card.can_allocate(sizes)

    def give_up_all(self) -> None:
        self.clear_out(0, -1)
        if self.shipping.wait_for(math.inf, to_survive=True):
            self.evict(0, -1)


def _weakly(method: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """Wraps a method weakly, so that a ledger is freed without the garbage collector."""
    reference = WeakMethod(method)
    return lambda tensor: found(tensor) if (found := reference()) else None


class _Ledgers(threading.local):
    def __init__(self) -> None:
        self.ledgers: dict[torch.device, Ledger] = {}


_thread = _Ledgers()


def ledger_of(device: torch.device) -> Ledger:
    return _thread.ledgers.get(device) or _thread.ledgers.setdefault(device, Ledger(device))
