"""A graph with the shapes of one batch. Equal recordings share one layout, and so its plans."""

from functools import cached_property
from typing import Any

import torch

from relight.cache import Cache
from relight.tape.graph import Graph, Node
from relight.tape.ops import Op

Geometry = tuple[torch.Size, tuple[int, ...], Any, torch.dtype]  # size, stride, offset, dtype

# (argument's place, value, view, requires_grad). The view is None for the tensor as it was made,
# a geometry, or the place of an earlier argument that was the very same object.
Read = tuple[int, int, Geometry | int | None, bool]
# (origin, place there, value, geometry, requires_grad)
Make = tuple[int, int, int, Geometry, bool]
Wiring = tuple[Op, tuple[Read, ...], tuple[Make, ...]]

RESULT, SAVED, WRITTEN = range(3)

_CACHED_CALLS = 60_000
_graphs: Cache[Graph] = Cache(_CACHED_CALLS)
_layouts: Cache["Layout"] = Cache(_CACHED_CALLS)


class Layout:
    key: tuple[Any, ...]

    def __init__(
        self,
        wiring: tuple[Wiring, ...],
        sizes: tuple[int, ...],
        geometries: tuple[Geometry, ...],
        saves: tuple[tuple[int, int], ...],
        outputs: tuple[int, ...],
        unkeepable: frozenset[int],
        weights: frozenset[int],
        device_type: str,
    ) -> None:
        self.wiring = wiring
        self.sizes = sizes  # bytes of each value's storage
        self.geometries = geometries
        self.weights = weights
        self.device_type = device_type
        key = tuple(map(_node, wiring)), saves, outputs, unkeepable
        self.graph = _graphs.get(key) or _graphs.put(key, Graph(*key), len(wiring) + 1)

    @cached_property
    def gradless(self) -> list[tuple[int] | None]:
        """For each call that gives the same result with no autograd at all: that value."""
        return [_gradless(self, wiring) for wiring in self.wiring]

    def geometry_of(self, read: Read) -> Geometry:
        _, value, view, _ = read
        return view if isinstance(view, tuple) else self.geometries[value]


def find_layout(expected: Layout | None, *key: Any) -> Layout:
    """The shared layout for these arguments of `Layout`."""
    if expected is not None and expected.key == key:  # mostly the same objects, so no hashing
        return expected
    if (layout := _layouts.get(key)) is None:
        layout = _layouts.put(key, Layout(*key), len(key[0]) + 1)
        layout.key = key
    return layout


def _gradless(layout: Layout, wiring: Wiring) -> tuple[int] | None:
    op, reads, makes = wiring
    if makes[0][:2] != (RESULT, 0) or any(make[0] != SAVED for make in makes[1:]):
        return None
    if any(type(read[2]) is int for read in reads):
        return None
    if not any(read[3] for read in reads):
        return (makes[0][2],)
    inputs = [layout.geometry_of(read)[:2] for read in reads]
    return (makes[0][2],) if op.ignores_grad and op.ignores_grad(inputs) else None


def _node(wiring: Wiring) -> Node:
    op, reads, makes = wiring
    early = tuple(make[2] for make in makes if make[0] == SAVED) if op.saves_first else ()
    return Node(op.name, tuple(read[1] for read in reads), tuple(make[2] for make in makes), early)
