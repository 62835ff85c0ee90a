"""The room for a cross-entropy over whole logits."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from relight.budget.step import Step

# Bytes per logit. Backward holds the log-softmax and two gradients, all in float32.
SAVED_PER_LOGIT, _GRADIENTS = 4, 8


class _Thread(threading.local):
    loss: "OwnLoss | None" = None


_thread = _Thread()


def head_bytes(logits: int, itemsize: int) -> int:
    """What to reserve before the head runs: the logits too, unless that is decided later."""
    return logits * (SAVED_PER_LOGIT + _GRADIENTS + (itemsize if _thread.loss is None else 0))


def head_ran(step: Step, logits: Tensor, weight_bytes: int) -> None:
    if (loss := _thread.loss) is not None:
        loss.step, loss.node = step, logits.grad_fn
        loss.logits_bytes = logits.nbytes
        loss.need += _GRADIENTS * logits.numel() + weight_bytes


class OwnLoss:
    """A loss that the model computes itself.

    Trainer lets go of the logits before backward, and most hand-written loops do not. The ledger
    knows which by the time that backward begins, so the last of the room is made then.
    """

    def __init__(self) -> None:
        self.step: Step | None = None
        self.node: Any = None
        self.logits_bytes = self.need = 0

    def watch(self, loss: Any, logits: Any) -> None:
        if (step := self.step) is None:
            return
        need = self.need
        if not isinstance(logits, Tensor) or logits.grad_fn is not self.node:
            need += self.logits_bytes  # for what a soft cap has saved
            if type(logits) is Tensor:
                step.ledger.count_storage(logits)
        if isinstance(loss, Tensor) and loss.grad_fn is not None:
            loss.grad_fn.register_prehook(partial(_make_room, step, need))
        else:
            _make_room(step, need)


def _make_room(step: Step, need: int, *_: object) -> None:
    if not step.ledger.backward_seen:
        step.ledger.ask_allocator()  # accelerate, for one, returns a copy of the logits
    step.make_room(need)


@contextmanager
def own_loss() -> Iterator[OwnLoss]:
    before, loss = _thread.loss, OwnLoss()
    _thread.loss = loss
    try:
        yield loss
    finally:
        _thread.loss = before
