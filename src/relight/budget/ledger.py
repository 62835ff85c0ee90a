"""One ledger per device: the bytes that steps hold, and what can be given up.

It is shared by all forwards that wait for their backward, and by all models. It holds nothing
itself: every line is released by a weak reference.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol
from weakref import ReferenceType, WeakSet, ref

import torch
from torch import Tensor

from relight.budget import memory, policy
from relight.budget.policy import Offer, Option
from relight.compat import private


class Evictable(Protocol):
    def offer(self, age: int) -> Offer | None:
        """Its next step down, if there is one."""

    def step_down(self) -> None: ...


class _Queued(NamedTuple):
    key: tuple[float, ...]
    age: int  # so that two holders are never compared
    price: float
    holder: ReferenceType[Evictable]


class Ledger:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.step = 0
        self.counted = 0
        self.unseen = 0  # allocated during this forward, by what the ledger does not follow
        self.peak = 0  # the most that this step was estimated to need
        self.ceiling = math.inf  # lowered when an allocation fails
        self.waiting: WeakSet[Any] = WeakSet()  # whatever has a backward to come
        self.backward_seen = True
        self._lines: dict[ReferenceType[Any], int] = {}
        self._optional: list[_Queued] = []
        self._inputs: deque[Callable[[], None]] = deque()
        self._order = itertools.count()
        self._baseline: int | None = None
        self._failed_at = 0

    @property
    def used(self) -> int:
        return self.counted + self.unseen

    def enter_forward(self, first: bool) -> None:
        """Starts a new step after a backward, or at a model's `first` module if nothing waits."""
        if self.backward_seen or (first and not self.waiting):
            self.backward_seen = False
            self.step += 1
            self.unseen = self.peak = 0
            allocated = memory.allocated(self.device)
            self._baseline = None if allocated is None else allocated - self.counted
            self._optional = [entry for entry in self._optional if entry.holder() is not None]
            heapq.heapify(self._optional)
            if not self.waiting:
                self._inputs.clear()
            if self.step > self._failed_at + policy.STEPS_TO_FORGET_A_FAILURE:
                self.ceiling = math.inf
        else:
            self.ask_allocator()

    def ask_allocator(self) -> None:
        if self._baseline is not None and (allocated := memory.allocated(self.device)) is not None:
            self.unseen = max(0, allocated - self._baseline - self.counted)

    def count(self, owner: Any, nbytes: int) -> None:
        """Count `nbytes`, once, for as long as `owner` lives."""
        if ref(owner) not in self._lines:
            self._lines[ref(owner, self._release)] = nbytes
            self.counted += nbytes

    def count_storage(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.count(storage, storage.nbytes())

    def count_until_backward(self, tensor: Tensor, nbytes: int) -> ReferenceType[Any]:
        """Count what autograd holds out of our sight, until backward reaches `tensor`."""
        charge = _Charge(self)
        if (node := tensor.grad_fn) is not None:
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

    def _release(self, line: ReferenceType[Any]) -> None:
        self.counted -= self._lines.pop(line, 0)

    def offer(self, holder: Evictable) -> None:
        if (offer := holder.offer(next(self._order))) is not None:
            queued = _Queued(policy.eviction_key(offer), offer.age, offer.price, ref(holder))
            heapq.heappush(self._optional, queued)

    def offer_input(self, drop: Callable[[], None]) -> None:
        self._inputs.append(drop)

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
                self._inputs.popleft()()
        return self.used + need <= limit

    def make_room(self, need: float, limit: float) -> None:
        """For memory that will be taken whether it fits or not."""
        self.clear_out(need, limit)
        self.peak = max(self.peak, int(self.used + need))

    def relieve(self) -> bool:
        """After a failed allocation: drop all that can go, and aim lower. Whether anything went."""
        before, self._failed_at = self.counted, self.step
        self.ceiling = policy.ceiling_after_failure(self.ceiling, max(self.peak, self.used))
        self.clear_out(0, -1)
        return self.counted < before


class _Charge:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def __call__(self, _: Any) -> None:
        self.ledger.backward_seen = True
        if not private.backward_keeps_graph():
            self.ledger.forget(self)
            self.ledger.waiting.discard(self)


_ledgers: dict[torch.device, Ledger] = {}


def ledger_of(device: torch.device) -> Ledger:
    return _ledgers.get(device) or _ledgers.setdefault(device, Ledger(device))
