"""A trace with the shapes of one batch. Like blocks in one step share a layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from relight.ir.graph import Graph
from relight.ir.op import Summary
from relight.ir.records import Call, Geometry, Read
from relight.ir.trace import Trace


@dataclass(frozen=True, eq=False)
class Layout:
    trace: Trace
    sizes: Sequence[int]  # bytes of each value's storage
    geometries: Sequence[Geometry]  # of each value, as it was made
    views: Sequence[Geometry]  # that calls read

    @cached_property
    def graph(self) -> Graph:
        return self.trace.graph

    @property
    def calls(self) -> tuple[Call, ...]:
        return self.trace.wiring.calls

    @property
    def weights(self) -> frozenset[int]:
        return self.trace.wiring.weights

    @property
    def device_type(self) -> str:
        return self.trace.wiring.device_type

    @property
    def summaries(self) -> dict[int, Summary]:
        return self.trace.summaries

    @property
    def is_compiled(self) -> bool:
        return self.trace.is_compiled

    @cached_property
    def gradless(self) -> list[tuple[int] | None]:
        """For each call that gives the same result with no autograd at all: that value."""
        found, calls = list(self.trace.gradless), self.calls
        for place in self.trace.gradless_by_shape:
            op, reads, _ = calls[place]
            if not (op.ignores_grad and op.ignores_grad(list(map(self.geometry_of, reads)))):
                found[place] = None
        return found

    @cached_property
    def idle(self) -> set[int]:
        """The places of the casts to float32 that autocast undoes, as in PEFT's adapters."""
        calls, shapes = self.calls, self.geometries
        return {
            place
            for place, back in self.trace.round_trips.items()
            if shapes[calls[place].reads[0].value] == shapes[back]
            if shapes[calls[place].makes[0].value].dtype is torch.float32
        }

    def geometry_of(self, read: Read) -> Geometry:
        return self.geometries[read.value] if read.view is None else self.views[read.view]

    def is_like(self, other: "Layout") -> bool:
        shapes = self.trace, self.sizes, self.views, self.geometries
        return shapes == (other.trace, other.sizes, other.views, other.geometries)
