"""Noticing that a model trains although none of its blocks is ever called."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from relight.compat import patches, patching, private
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
        trained = {
            id(x.variable) for x in private.nodes_of_backward(roots) if hasattr(x, "variable")
        }
        if used := [x for x in blocks if any(id(each) in trained for each in x.parameters())]:
            manager.books.warner.once(
                "never called", _NEVER_CALLED.format(kind=type(used[0]).__name__)
            )
    yield
