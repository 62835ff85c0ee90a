"""What a block does, without any shape. Like blocks share one trace, at every length."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from relight.cache import Cache
from relight.ir.arguments import always
from relight.ir.graph import Graph, Node
from relight.ir.op import Summary
from relight.ir.ops import AS_AUTOCAST
from relight.ir.records import RESULT, SAVED, SENT, Call

_CACHED_CALLS = 15_000
_traces: Cache["Trace"] = Cache(_CACHED_CALLS)
_graphs: Cache[Graph] = Cache(_CACHED_CALLS)  # traces that differ in a summary alone share one


class Wiring(NamedTuple):
    calls: tuple[Call, ...]
    saves: tuple[tuple[int, int], ...]  # for each tensor that autograd saved: calls so far, value
    outputs: tuple[int, ...]
    unkeepable: frozenset[int]  # overwritten later, or the next block's to hold
    weights: frozenset[int]
    device_type: str  # that it is priced for
    nested: tuple[range, ...] = ()  # the calls of each checkpoint that the block made itself


class Unsure:
    """The values in which replay need not give the same bits, along a tape that grows."""

    def __init__(self) -> None:
        self.wobbling: set[int] = set()  # they follow a sum whose order is open
        self.with_gaps: set[int] = set()  # they follow memory that may be uninitialised
        self.blank: set[int] = set()  # they are such memory throughout
        self._count = 0

    def after(self, calls: Sequence[Call]) -> "Unsure":
        for op, reads, makes in calls[self._count :]:
            for values, begins in (self.wobbling, op.wobbles), (self.with_gaps, op.leaves_gaps):
                if begins or (values and any(read.value in values for read in reads)):
                    values.update(make.value for make in makes)
            if op.leaves_gaps and "empty" in op.name:
                self.blank.update(make.value for make in makes)
        self._count = len(calls)
        return self


@dataclass(frozen=True, eq=False)
class Trace:
    """A block's calls and their dataflow. It is compared by identity, so look-ups are cheap."""

    wiring: Wiring
    graph: Graph

    @cached_property
    def gradless(self) -> tuple[tuple[int] | None, ...]:
        """For each call that may give the same result with no autograd at all: that value."""
        return tuple(map(_gradless, self.wiring.calls))

    @cached_property
    def gradless_by_shape(self) -> tuple[int, ...]:
        """The places of those among them that do so for some shapes only."""
        pairs = enumerate(zip(self.wiring.calls, self.gradless, strict=True))
        return tuple(
            place
            for place, (call, value) in pairs
            if value and call.op.ignores_grad is not always and _wants_gradients(call)
        )

    @cached_property
    def aliased(self) -> frozenset[int]:
        """The values that may be met through other tensors than those that calls gave."""
        calls, saves, outputs = self.wiring[:3]
        viewed = [read.value for call in calls for read in call.reads if read.view is not None]
        return frozenset([*viewed, *[value for _, value in saves], *outputs])

    @cached_property
    def lone_weights(self) -> frozenset[int]:
        """The weights that are read just once."""
        reads = Counter(read.value for call in self.wiring.calls for read in call.reads)
        return frozenset(value for value in self.wiring.weights if reads[value] == 1)

    @cached_property
    def round_trips(self) -> dict[int, int]:
        """Maps each conversion that only autocast reads, by place, to autocast's result.

        No kernel may get its input to overwrite, since replay lets the two share their memory.
        """
        calls, graph = self.wiring.calls, self.graph
        readers: dict[int, list[Call]] = {}
        for call in calls:
            for read in call.reads:
                readers.setdefault(read.value, []).append(call)
        found, taken = {}, graph.saved.union(graph.outputs, self.wiring.weights)
        for place, (op, reads, makes) in enumerate(calls):
            if not (op.converts and op.name in ("to", "float") and len(reads) == len(makes) == 1):
                continue
            (read,), later = reads, readers.get(makes[0].value, [])
            is_own = read.value in graph.producer and taken.isdisjoint([read.value, makes[0].value])
            if is_own and read.view is None and len(later) == 1 and later[0].op is AS_AUTOCAST:
                found.update(
                    {place: later[0].makes[0].value} if later[0].reads[0].view is None else {}
                )
        return found

    @cached_property
    def wobbling(self) -> set[int]:
        """The values that replay may round in another way."""
        return Unsure().after(self.wiring.calls).wobbling

    @cached_property
    def is_compiled(self) -> bool:
        """Whether it outlines a compiled block, which autograd sees as one call."""
        return any(call.op.gradients is not None for call in self.wiring.calls)

    @cached_property
    def summaries(self) -> dict[int, Summary]:
        """The figures of each call that stands for many, by its place."""
        return {at: call.op.summary for at, call in enumerate(self.wiring.calls) if call.op.summary}


def trace_of(wiring: Wiring, expected: Trace | None = None) -> Trace:
    if expected is not None and expected.wiring == wiring:  # mostly the same objects
        return expected
    if (trace := _traces.get(wiring)) is not None:
        return trace
    nodes = tuple([_node(call, wiring.weights) for call in wiring.calls])
    key = (nodes, wiring.saves, wiring.outputs, wiring.unkeepable, wiring.nested)
    weight = len(nodes) + 1
    graph = _graphs.get(key) or _graphs.put(key, Graph(*key), weight)
    return _traces.put(wiring, Trace(wiring, graph), weight)


def _wants_gradients(call: Call) -> bool:
    return any(read.requires_grad for read in call.reads)


def _gradless(call: Call) -> tuple[int] | None:
    first, *others = call.makes
    if (first.origin, first.place) != (RESULT, 0) or any(m.origin is not SAVED for m in others):
        return None
    has_twins = any(read.twin is not None for read in call.reads)
    may = not has_twins and (call.op.ignores_grad or not _wants_gradients(call))
    return (first.value,) if may else None


def _node(call: Call, weights: frozenset[int]) -> Node:
    """Gives a call's dataflow. A value that has become a weight is no longer its to make."""
    saved = tuple(make.value for make in call.makes if make.origin is SAVED)
    return Node(
        call.op.name,
        tuple(read.value for read in call.reads),
        tuple(make.value for make in call.makes if make.value not in weights),
        early=saved if call.op.saves_first else (),
        communicates=call.makes[-1].origin is SENT,
    )
