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
from weakref import ReferenceType, WeakSet, ref

import torch
from torch import Tensor

from relight.budget import policy
from relight.budget.gauge import Gauge
from relight.budget.policy import Offer, Option
from relight.compat import private
from relight.values.snapshots import Snapshot


class Evictable(Protocol):
    def offer(self, age: int) -> Offer | None:
        """Its next step down, if there is one."""

    def step_down(self) -> None: ...

    def bytes_up_to(self, price: float) -> int:
        """What it would give up at that price."""


class _Queued(NamedTuple):
    key: tuple[float, ...]
    age: int  # so that two holders are never compared
    price: float
    holder: ReferenceType[Evictable]


class _Droppable(NamedTuple):
    holder: ReferenceType[Any]
    value: int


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
        self.gauge = Gauge(device, self)
        self.end_interval: Callable[[bool], int] | None = (
            None  # of the step that last read the gauge
        )
        self._lines: dict[ReferenceType[Any], int] = {}
        self._optional: list[_Queued] = []
        self._inputs: deque[_Droppable] = deque()
        self._order = itertools.count()
        self._steps_since_failure = 0

    @property
    def used(self) -> int:
        return self.counted + self.unseen

    def is_idle(self) -> bool:
        """Whether a forward has run, and been let go with no backward."""
        return self.after_block and not self.waiting

    def enter_forward(self, first: bool) -> bool:
        """Starts a new step after a backward, or at a model's `first` module if nothing waits."""
        if not (self.backward_seen or (first and not self.waiting)):
            return False
        self.backward_seen = self.after_block = False
        self.step, self.end_interval = next(_step_numbers), None
        self.unseen = self.peak = 0
        self.counted = sum(self._lines.values())  # the last step may have been interrupted
        self._optional = [entry for entry in self._optional if entry.holder() is not None]
        heapq.heapify(self._optional)
        self._inputs = deque(entry for entry in self._inputs if entry.holder() is not None)
        self._steps_since_failure += 1
        if self._steps_since_failure > policy.STEPS_TO_FORGET_A_FAILURE:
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

    def count_until_backward(
        self, node: Any, nbytes: int, begins: Callable[[], None]
    ) -> ReferenceType[Any]:
        """Count what autograd holds out of our sight, until backward reaches `node`."""
        charge = _Charge(self, begins)
        self.count(charge, nbytes)
        self.waiting.add(charge)
        node.register_prehook(charge)
        return ref(charge)

    def refund(self, line: ReferenceType[Any], nbytes: int) -> None:
        if line() is not None and line in self._lines:
            self._lines[line] -= nbytes
            self.counted -= nbytes

    def forget(self, owner: Any) -> None:
        self._release(ref(owner))
        self.gauge.forget(owner)

    def _release(self, line: ReferenceType[Any]) -> None:
        self.counted -= self._lines.pop(line, 0)

    def offer(self, holder: Evictable) -> None:
        if (offer := holder.offer(next(self._order))) is not None:
            queued = _Queued(policy.eviction_key(offer), offer.age, offer.price, ref(holder))
            heapq.heappush(self._optional, queued)

    def offer_input(self, holder: Any, value: int) -> None:
        """`holder.drop_input(value)` lets go of it."""
        self._inputs.append(_Droppable(ref(holder), value))

    def evict(self, need: float, limit: float, dearest: float = math.inf) -> bool:
        """Drop optional tensors, cheapest first, until `need` more bytes fit. Whether they do."""
        while self.used + need > limit:
            if not self._optional or self._optional[0].price > dearest:
                return False
            holder = heapq.heappop(self._optional).holder()
            if holder is not None and holder.offer(0) is not None:
                holder.step_down()
                self.offer(holder)
        return True

    def evictable(self, dearest: float) -> int:
        holders = {each.holder() for each in self._optional if each.price <= dearest}
        return sum(holder.bytes_up_to(dearest) for holder in holders if holder is not None)

    def plain_bytes(self) -> int:
        """What blocks with no tape hold."""
        charges = [each for each in self.waiting if type(each) is _Charge]
        return sum(self._lines.get(ref(each), 0) for each in charges)

    def first_that_fits(self, options: Iterable[Option], limit: float) -> Option:
        """Or else the last."""
        for option in options:
            if self.evict(option.need, limit, option.dearest):
                break
        return option

    def clear_out(self, need: float, limit: float) -> bool:
        """Like `evict`, but drops block inputs too if it has to."""
        if not self.evict(need, limit):
            while self._inputs and self.used + need > limit:
                entry = self._inputs.popleft()
                if (holder := entry.holder()) is not None:
                    holder.drop_input(entry.value)
        return self.used + need <= limit

    def make_room(self, need: float, limit: float, drops_inputs: bool = True) -> None:
        """For memory that will be taken whether it fits or not."""
        (self.clear_out if drops_inputs else self.evict)(need, limit)
        self.peak = max(self.peak, int(self.used + need))

    def relieve(self) -> bool:
        """After a failed allocation: drop all that can go, and aim lower. Whether anything went."""
        before, self._steps_since_failure = self.counted, 0
        self.ceiling = policy.ceiling_after_failure(self.ceiling, max(self.peak, self.used))
        self.clear_out(0, -1)
        return self.counted < before


class _Charge:
    def __init__(self, ledger: Ledger, begins: Callable[[], None]) -> None:
        self.ledger, self.begins = ledger, begins

    def __call__(self, _: Any) -> None:
        self.begins()
        if not private.backward_keeps_graph():
            self.ledger.forget(self)
            self.ledger.waiting.discard(self)


class _Ledgers(threading.local):
    def __init__(self) -> None:
        self.ledgers: dict[torch.device, Ledger] = {}


_thread = _Ledgers()


def ledger_of(device: torch.device) -> Ledger:
    return _thread.ledgers.get(device) or _thread.ledgers.setdefault(device, Ledger(device))
