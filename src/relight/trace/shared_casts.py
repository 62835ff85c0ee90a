"""A weight that a block has cast itself, and that autocast has cast for somebody else too.

In plain training those are one cast, at which all gradients add up in half precision. Nothing sees
the other use coming. So backward looks for it in the graph, and adds as plain training would. From
then on, that weight is left to autocast.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from relight.compat import patches, patching, private
from relight.errors import ReplayError

_KEY = "relight"
Edge = tuple[Any, int]  # a node, and a place among its inputs

left_to_autocast: WeakIdKeyDictionary = WeakIdKeyDictionary()  # its keys are weights


class Span:
    """The numbers of the nodes of one autocast context."""

    def __init__(self, start: float) -> None:
        self.start, self.stop = start, math.inf


@dataclass(eq=False)
class _Own:
    span: Span


_waiting: WeakSet[_Own] = WeakSet()  # each lives as long as its node


def note_own(cast: Tensor, span: Span) -> None:
    _watch_backward()
    _waiting.add(own := _Own(span))
    _mark(cast, own)


def note_explicit(cast: Tensor) -> None:
    """Marks a cast that the block's code asked for, which autocast would not share."""
    _mark(cast, None)


def _mark(cast: Tensor, own: _Own | None) -> None:
    if (node := cast.grad_fn) is not None:
        metadata: Any = node.metadata
        metadata[_KEY] = own


@patching.once
def _watch_backward() -> None:
    patches.intercept_backward(_around_backward)


@contextmanager
def _around_backward(roots: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as hooks:
        for edges in _to_join(roots) if _waiting else ():
            total = _Total(len(edges))
            for node, place in edges:
                hooks.enter_context(node.register_hook(partial(total.add, place)))
        yield


def _to_join(roots: Sequence[Any]) -> Iterator[list[Edge]]:
    """Yields, for each cast that should have been one, all the edges that lead to it."""
    readers = _readers_of_casts(roots)
    by_source: dict[Any, list[Any]] = {}
    for cast in readers:
        by_source.setdefault(cast.next_functions[0][0], []).append(cast)
    for source, casts in by_source.items():
        marks = {cast: cast.metadata.get(_KEY) for cast in casts} if len(casts) > 1 else {}
        if not any(marks.values()) or all(marks.values()):
            continue
        left_to_autocast[source.variable] = None
        for own, mark in marks.items():
            same = [
                cast
                for cast in casts
                if mark and _KEY not in cast.metadata
                if mark.span.start <= private.number_of(cast) < mark.span.stop
                if private.gradient_dtype(cast) is private.gradient_dtype(own)
            ]
            if same:
                yield readers[own] + readers[same[0]]


def _readers_of_casts(roots: Sequence[Any]) -> dict[Any, list[Edge]]:
    readers: dict[Any, list[Edge]] = {}
    for node in private.nodes_of_backward(roots):
        for place, (following, _) in enumerate(node.next_functions):
            if type(following) is private.CastNode:
                readers.setdefault(following, []).append((node, place))
    return readers


class _Total:
    """Takes the gradients off some edges, and sends their sum along the last."""

    def __init__(self, edges: int) -> None:
        self._left = edges
        self._sum: Tensor | None = None

    def add(self, place: int, gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        self._left -= 1
        if (own := gradients[place]) is not None:
            self._sum = own if self._sum is None else self._sum + own
        elif not self._left and self._sum is not None:
            raise ReplayError(
                "relight: under autocast, a block's weight is also used outside the block, and one "
                "of its uses has given no gradient. Run this step again: that is known now."
            )
        return *gradients[:place], None if self._left else self._sum, *gradients[place + 1 :]
