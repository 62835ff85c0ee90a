"""A graph with the shapes of one batch. Equal recordings share one layout, and so its plans."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from relight.cache import Cache
from relight.ir.graph import Graph, Node
from relight.ir.op import Tiles
from relight.ir.records import RESULT, SAVED, Call, Geometry, Read, Save

_CACHED_CALLS = 60_000
_graphs: Cache[Graph] = Cache(_CACHED_CALLS)
_layouts: Cache["Layout"] = Cache(_CACHED_CALLS)


class Recording(NamedTuple):
    calls: tuple[Call, ...]
    sizes: tuple[int, ...]  # bytes of each value's storage
    geometries: tuple[Geometry, ...]  # of each value, as it was made
    saves: tuple[Save, ...]
    outputs: tuple[int, ...]
    unkeepable: frozenset[int]  # overwritten later, or the next block's to hold
    weights: frozenset[int]
    device_type: str  # that it is priced for
    nested: tuple[range, ...] = ()  # the calls of each checkpoint that the block made itself


@dataclass(frozen=True, eq=False)
class Layout:
    """Compared by identity, so that it costs nothing to look up what belongs to it."""

    recording: Recording
    graph: Graph

    @property
    def calls(self) -> tuple[Call, ...]:
        return self.recording.calls

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.recording.sizes

    @property
    def geometries(self) -> tuple[Geometry, ...]:
        return self.recording.geometries

    @property
    def weights(self) -> frozenset[int]:
        return self.recording.weights

    @property
    def device_type(self) -> str:
        return self.recording.device_type

    @cached_property
    def gradless(self) -> tuple[tuple[int] | None, ...]:
        """For each call that gives the same result with no autograd at all: that value."""
        return tuple(map(self._gradless, self.calls))

    @cached_property
    def read_by_pointer(self) -> frozenset[int]:
        """The weights that raw kernels read, which disarms them."""
        return self.weights & {r.value for call in self.calls if call.op.raw for r in call.reads}

    @property
    def is_compiled(self) -> bool:
        """Then autograd sees one call, which saves all at its end and has one backward."""
        return bool(self.calls) and self.calls[-1].op.gradients is not None

    @cached_property
    def tiled(self) -> dict[int, Tiles]:
        """By the place of each call that runs in tiles."""
        return {place: call.op.tiles for place, call in enumerate(self.calls) if call.op.tiles}

    def geometry_of(self, read: Read) -> Geometry:
        return read.view or self.geometries[read.value]

    def _gradless(self, call: Call) -> tuple[int] | None:
        if not gives_one_result(call) or any(read.twin is not None for read in call.reads):
            return None
        inputs, ignores_grad = list(map(self.geometry_of, call.reads)), call.op.ignores_grad
        is_free = not any(read.requires_grad for read in call.reads)
        return (
            (call.makes[0].value,) if is_free or (ignores_grad and ignores_grad(inputs)) else None
        )


def gives_one_result(call: Call) -> bool:
    first, *others = call.makes
    return (first.origin, first.place) == (RESULT, 0) and all(m.origin is SAVED for m in others)


def layout_of(recording: Recording, expected: Layout | None = None) -> Layout:
    if expected is not None and expected.recording == recording:  # mostly the same objects
        return expected
    if (layout := _layouts.get(recording)) is not None:
        return layout
    weight = len(recording.calls) + 1
    nodes = tuple([_node(call, recording.weights) for call in recording.calls])
    key = nodes, recording.saves, recording.outputs, recording.unkeepable, recording.nested
    graph = _graphs.get(key) or _graphs.put(key, Graph(*key), weight)
    return _layouts.put(recording, Layout(recording, graph), weight)


def _node(call: Call, weights: frozenset[int]) -> Node:
    """A value that has become a weight is there for replay, whichever call made it."""
    saved = tuple(make.value for make in call.makes if make.origin is SAVED)
    return Node(
        call.op.name,
        tuple(read.value for read in call.reads),
        tuple(make.value for make in call.makes if make.value not in weights),
        early=saved if call.op.saves_first else (),
    )
