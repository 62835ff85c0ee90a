"""The arithmetic of budget="auto"."""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from relight.budget import memory, policy
from relight.budget.lessons import Lessons
from relight.compat import groups

_ADAM_BYTES_PER_WEIGHT = 8

_all: WeakSet["AutoBudget"] = WeakSet()


class AutoBudget:
    """One model's claims on memory that it does not hold yet."""

    def __init__(self, trained: Callable[[], list[Tensor]], lessons: Lessons) -> None:
        _watch_optimizers()
        self._trained, self._lessons = trained, lessons
        self._stepped = False
        self._trust: dict[torch.device, tuple[float, int]] = {}  # with the retries seen so far
        self._first_version: int | None = None
        _all.add(self)

    def trainable(self, device: torch.device | None = None) -> list[Tensor]:
        return [p for p in self._trained() if device is None or p.device == device]

    def has_stepped(self) -> bool:
        """Whether its optimizer state exists. Weights that have moved show an update by hand."""
        if not self._stepped:
            trainable = self.trainable()
            version = sum(parameter._version for parameter in trainable)
            if self._first_version is None:
                self._first_version = version
            self._stepped = not trainable or version != self._first_version
        return self._stepped

    def still_to_come(self, device: torch.device) -> int:
        trainable = self.trainable(device)
        gradients = sum(_local_bytes(p) for p in trainable if p.grad is None)
        seen = self._lessons.gradients.get(device)
        if seen and not seen.nbytes and seen.weights == len(self.trainable()):
            gradients //= groups.world_size()  # an engine took them as they came, to shard them
        if self.has_stepped():
            return gradients
        weights = sum(_local_bytes(p) // p.element_size() for p in trainable)
        return gradients + _ADAM_BYTES_PER_WEIGHT * weights

    def budget(self, device: torch.device, held: int) -> int:
        """For the step that starts now, with `held` bytes on the ledger. 0 means the floor."""
        return self.room(device, held) if self.has_stepped() else 0

    def room(self, device: torch.device, held: int) -> int:
        """Before the optimizer's state exists, this rests on a guess at its size."""
        claims = sum(each.still_to_come(device) for each in list(_all))
        retries = found.retries if (found := memory.counters(device)) else 0
        trust, before = self._trust.get(device, (1.0, retries))
        trust = policy.trust_after_step(trust, retries > before)
        self._trust[device] = trust, retries
        return policy.auto_budget(memory.usable(device), held, claims, trust)


def _local_bytes(parameter: Any) -> int:
    return int((parameter.to_local() if hasattr(parameter, "to_local") else parameter).nbytes)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not (waiting := [each for each in list(_all) if not each._stepped]):
        return
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    owners = [each for each in list(_all) if stepped & set(map(id, each.trainable()))]
    # ZeRO steps flat copies, which belong to no model that we know.
    for each in owners or waiting:
        each._stepped = True


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)
