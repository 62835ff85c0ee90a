"""Noticing that a model trains although none of its blocks is ever called."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn

from relight.compat import patches, patching
from relight.model import fallbacks
from relight.model.manager import Manager

_MOST_LOOKS = 8  # each takes a walk through a backward's graph
_NEVER_CALLED = (
    "this model trains, but its code calls none of the blocks that relight has found, such as a "
    "{kind}. So nothing is checkpointed. Call each block as `block(x)`, or name the modules that "
    "are called with blocks=."
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.waiting: WeakKeyDictionary[Manager, tuple[WeakSet[nn.Module], Iterator[int]]]
        self.waiting = WeakKeyDictionary()


_thread = _Thread()


def watch(manager: Manager, blocks: Iterable[nn.Module]) -> None:
    _patch()
    _thread.waiting[manager] = WeakSet(blocks), iter(range(_MOST_LOOKS))


@patching.once
def _patch() -> None:
    patches.intercept_backward(_around_backward)


@contextmanager
def _around_backward(roots: Sequence[Any]) -> Iterator[None]:
    for manager, (blocks, looks) in list(_thread.waiting.items()):
        if manager.has_run or fallbacks.compiler_has_run or next(looks, None) is None:
            del _thread.waiting[manager]
            continue
        trained = _leaves_of(roots)
        if used := [x for x in blocks if any(id(each) in trained for each in x.parameters())]:
            manager.books.warner.once(
                "never called", _NEVER_CALLED.format(kind=type(used[0]).__name__)
            )
    yield


def _leaves_of(roots: Sequence[Any]) -> set[int]:
    """The ids of the tensors that a backward gives gradients to."""
    seen: set[Any] = {None, *[x.grad_fn if isinstance(x, Tensor) else x.node for x in roots]}
    waiting = list(seen - {None})
    while waiting:
        new = {following for following, _ in waiting.pop().next_functions} - seen
        seen |= new
        waiting += new
    return {id(each.variable) for each in seen if hasattr(each, "variable")}
