"""One model's settings, and what it has learnt about its own memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from relight.budget.corrections import Corrections, Junction
from relight.budget.log import StepLog
from relight.errors import warn
from relight.sizes import Budget


@dataclass(frozen=True)
class Options:
    budget: Budget = "auto"
    chunk_loss: bool = False
    offload: bool = False
    compile: bool = False
    tile: bool = False


class Measured(NamedTuple):
    step: int  # counted from 1
    peak: int
    budget: int


class LateWork(NamedTuple):
    """The stretch outside the blocks that took the most, such as the loss."""

    point: Junction
    size: int
    sizes: dict[str, int]  # of each block's input at that time


class Account:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.block_count = 0
        self.modules: WeakSet[nn.Module] = WeakSet()  # every one that is wrapped
        self.log = StepLog()  # of the last step
        self.largest_log = self.measured_log = self.log  # the last steps of those kinds
        self.weights_move = False  # between forward and backward, as when blocks are swapped
        self.corrections: dict[torch.device, Corrections] = {}
        self.latest: dict[torch.device, Any] = {}  # each device's present step
        self.late_work: LateWork | None = None
        self.steps_to_follow = 1
        self.input_bytes = 0  # of the last step's first block
        self.most_forwards = 1  # before one backward
        self.steps = 0
        self.measured = self.worst = Measured(0, 0, 0)
        self.steps_over = 0
        self.untiled_excess = 0.0  # beyond the estimate for whole stretches, per byte of input
        self.warned: set[str] = set()
        self._resident: WeakSet[UntypedStorage] | None = None

    def parameters(self) -> Iterable[Tensor]:
        return {id(p): p for module in list(self.modules) for p in module.parameters()}.values()

    def is_resident(self, storage: UntypedStorage) -> bool:
        """Buffers are part of the model, not of the step."""
        if self._resident is None:
            buffers = [each for module in list(self.modules) for each in module.buffers()]
            self._resident = WeakSet(
                b.untyped_storage() for b in buffers if b.layout is torch.strided
            )
        return storage in self._resident

    def remember(self, log: StepLog) -> None:
        """After a step's backward, for the report."""
        if log.measured is not None:
            self.measured_log = log
        if log.input_bytes() >= self.largest_log.input_bytes():
            self.largest_log = log

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warn(message)
