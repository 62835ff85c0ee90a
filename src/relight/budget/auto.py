"""The arithmetic of budget="auto"."""

import threading
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from relight.budget import memory
from relight.budget.books import Books
from relight.compat import groups, patching
from relight.compat.devices import device_of

_ADAM_BYTES_PER_WEIGHT = 8

_all: WeakSet["AutoBudget"] = WeakSet()
_lock = threading.RLock()


class AutoBudget:
    """One model's claims on memory that it does not hold yet."""

    def __init__(self, books: Books) -> None:
        self._trained, self._lessons = books.inventory.trained, books.lessons
        self._stepped, self._thread = False, threading.get_ident()
        self._trust: dict[torch.device, tuple[float, int]] = {}  # with the retries seen so far
        self._claims: dict[torch.device, int] = {}  # as its own thread last found them
        self._first_version: int | None = None
        with _lock:
            _all.add(self)

    def has_stepped(self) -> bool:
        """Whether its optimizer state exists. Weights that have moved show an update by hand."""
        if not self._stepped:
            trained = self._trained()
            version = sum(parameter._version for parameter in trained)
            if self._first_version is None:
                self._first_version = version
            self._stepped = not trained or version != self._first_version
        return self._stepped

    def still_to_come(self, device: torch.device) -> int:
        """Gives the bytes still to come on `device`, with a guess for the optimizer's state."""
        # To read a gradient while another thread's backward sets it would corrupt the heap.
        if self._thread != threading.get_ident():
            return self._claims.get(device, 0)
        trained = self._trained()
        own = [each for each in trained if each.device == device]
        claim = sum(_local_bytes(p) for p in own if p.grad is None)
        seen = self._lessons.gradients.get(device)
        if seen and not seen.nbytes and seen.weights == len(trained):
            claim //= groups.world_size()  # an engine took them as they came, to shard them
        if not self.has_stepped():
            claim += _ADAM_BYTES_PER_WEIGHT * sum(_local_bytes(p) // p.element_size() for p in own)
        self._claims[device] = claim
        return claim

    def budget(self, device: torch.device, held: int) -> int:
        """Gives the budget of a new step, with `held` bytes on the ledger. 0 is the floor."""
        _watch_optimizers()
        self._thread = threading.get_ident()
        claims = sum(each.still_to_come(device) for each in _every_model())
        retries = found.retries if (found := device_of(device).counters()) else 0
        trust, before = self._trust.get(device, (1.0, retries))
        # Trust falls when the allocator has had to retry, and comes back in about 100 steps.
        trust = max(0.5, 0.9 * trust) if retries > before else min(1.0, trust + 0.001)
        self._trust[device] = trust, retries
        return max(0, int(trust * (memory.usable(device_of(device)) + held - claims)))


def _every_model() -> list[AutoBudget]:
    with _lock:
        return list(_all)


def _local_bytes(parameter: Any) -> int:
    return int((parameter.to_local() if hasattr(parameter, "to_local") else parameter).nbytes)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    own = [each for each in _every_model() if each._thread == threading.get_ident()]
    if not (waiting := [each for each in own if not each._stepped]):
        return
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    owners = [each for each in own if stepped & set(map(id, each._trained()))]
    # ZeRO steps flat copies, which belong to no model that we know.
    for each in owners or waiting:
        each._stepped = True


@patching.once
def _watch_optimizers() -> None:
    patching.hook(register_optimizer_step_post_hook, _after_step)
