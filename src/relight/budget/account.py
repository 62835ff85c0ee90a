"""One model's settings, and what it has learnt about its own memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from relight.budget.log import StepLog
from relight.errors import warn
from relight.sizes import Budget


@dataclass(frozen=True)
class Options:
    budget: Budget = "auto"
    chunk_loss: bool = False
    offload: bool = False


class Account:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.block_count = 0
        self.modules: WeakSet[nn.Module] = WeakSet()  # every one that is wrapped
        self.log = StepLog()  # of the last step
        self.weights_move = False  # between forward and backward, as when blocks are swapped
        self.head_ratio = 0.0  # memory that the head needs, per byte of its input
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

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warn(message)
