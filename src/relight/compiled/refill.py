"""Replays a compiled block, by a graph that makes just what its tape has not kept: a refill.

A refill is compiled once that pays. Until then, and wherever it cannot serve, the whole forward
runs again in its place.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from relight.compat import allocations, inductor
from relight.compiled import nodes
from relight.compiled.nodes import Role
from relight.ir.graph import Instruction, Program
from relight.ir.layout import Layout
from relight.ir.records import Call, Geometry
from relight.ir.trace import Wiring, trace_of
from relight.plan.profile import profile_of
from relight.replay import executor
from relight.replay.tape import Tape
from relight.values.views import geometry_of, view

SECONDS_TO_COMPILE = 5.0
_STEPS_TO_COME = 1000  # as far as anybody can tell during the first ones
_MOST_REFILLS = 6


class Refill(NamedTuple):
    kept: frozenset[Node]
    inputs: list[Node]
    makes: list[Node]
    code: inductor.Boxed
    may_draw: bool  # in a custom operator, whose place among the draws is not known


class Refills:
    """Of one forward, by the results that are kept."""

    def __init__(self, module: GraphModule, inputs: list[Node], results: list[Node]) -> None:
        self._module, self.inputs, self.results = module, inputs, results
        self._compiler = inductor.LateCompiler(nodes.sizes_in(module))
        self._known: dict[frozenset[Node], Refill | None] = {}
        self._lost: dict[frozenset[Node], float] = defaultdict(float)  # seconds, for want of one

    def best(self, kept: frozenset[Node], sizes: Sequence[Any]) -> Refill | None:
        """Gives the compiled refill that starts from the most of `kept`, if one serves."""
        found = [each for each in self._known.values() if each and each.kept <= kept]
        is_served = found and self._compiler.serves(sizes)
        return max(found, key=lambda each: len(each.kept)) if is_served else None

    def wish(self, kept: frozenset[Node], wanted: list[Node], gain: float) -> None:
        """Compiles that refill, once to do without it has cost as much."""
        if kept not in self._known and len(self._known) < _MOST_REFILLS:
            self._lost[kept] += gain
            if self._lost[kept] >= SECONDS_TO_COMPILE:
                self._known[kept] = self._compile(kept, wanted)

    def _compile(self, kept: frozenset[Node], wanted: list[Node]) -> Refill | None:
        part, inputs = nodes.part_of(self._module, wanted, kept)
        calls = [each for each in part.graph.nodes if nodes.role_of(each) is not Role.FREE]
        if any(map(nodes.is_exact, calls)) or not kept.union(self.inputs).issuperset(inputs):
            return None
        may_draw = any(nodes.op_of(each).raw for each in calls)
        with allocations.hidden(True):
            code = self._compiler.compile(part)
        return code and Refill(kept, inputs, wanted, code, may_draw)


class Replay:
    """Of one tape, whose calls are an outline of the `real` one."""

    def __init__(
        self,
        real: Call,
        values: dict[Node, int],
        sizes: Sequence[Any],
        refills: Refills | None,
        is_early: bool,
    ) -> None:
        self._real, self._values, self._sizes, self._refills = real, values, sizes, refills
        self._steps = _STEPS_TO_COME if is_early else 1
        self.inputs = frozenset(read.value for read in real.reads)

    def _nodes(self, values: frozenset[int]) -> list[Node]:
        results = self._refills.results if self._refills else ()
        return [node for node in results if self._values[node] in values]

    def _refill(self, tape: Tape, kept: frozenset[int]) -> tuple[frozenset[int], Refill | None]:
        """Gives the kept values that this tape's best refill starts from, and that refill."""
        refills = self._refills
        best = refills.best(frozenset(self._nodes(kept)), self._sizes) if refills else None
        if best is None or (best.may_draw and tape.invocations[0].draws):
            return frozenset(), None
        return frozenset(map(self._values.__getitem__, best.kept)), best

    def of_use(self, tape: Tape, kept: frozenset[int]) -> frozenset[int]:
        usable, refill = self._refill(tape, kept)
        if self._refills is None or (refill and usable == kept):
            return usable
        profile = profile_of(tape.layout)
        now = profile.replay_seconds(usable) if refill else profile.forward_seconds
        gain, wanted = now - profile.replay_seconds(kept), tape.layout.graph.saved - kept
        self._refills.wish(frozenset(self._nodes(kept)), self._nodes(wanted), self._steps * gain)
        return self._refill(tape, kept)[0]

    def plan(
        self, tape: Tape, wanted: frozenset[int], is_exact: bool
    ) -> tuple[Program, Callable[[dict[int, Tensor]], None]]:
        graph, (kept, refill) = tape.layout.graph, self._refill(tape, tape.store.optional())
        if refill and not is_exact and wanted <= (made := graph.saved - kept):
            program = graph.program(made, kept)
            return program, lambda values: self._run_refill(tape, refill, values)
        everything = graph.program(frozenset(graph.producer)).instructions
        program = Program(everything, graph.program(wanted).inputs)
        return program, lambda values: self._run_whole(tape, wanted, values)

    def _run_whole(self, tape: Tape, wanted: frozenset[int], values: dict[int, Tensor]) -> None:
        layout = tape.layout
        values.update({each: _as_it_is(tape, each) for each in self.inputs - values.keys()})
        wiring = Wiring((self._real,), (), (), frozenset(), layout.weights, layout.device_type)
        alone = Layout(trace_of(wiring), layout.sizes, layout.geometries, layout.views)
        program = Program((Instruction(0, tuple(wanted), tuple(self.inputs), False),), self.inputs)
        executor.run(alone, tape.invocations, program, values, tape.audit)

    def _run_refill(self, tape: Tape, refill: Refill, values: dict[int, Tensor]) -> None:
        assert self._refills is not None
        layout, arguments = tape.layout, list(self._sizes)
        reads = dict(zip(self._refills.inputs, self._real.reads, strict=True))
        for node in refill.inputs:
            value, at = self._values[node], reads[node].view if node in reads else None
            whole = values[value] if value in values else _as_it_is(tape, value)
            arguments.append(whole if at is None else view(whole, layout.views[at]))
        values.clear()
        made = executor.with_settings(tape.invocations[0].settings, refill.code, arguments)
        for node, tensor in zip(refill.makes, made, strict=True):
            value = self._values[node]
            values[value] = _laid_out(tensor, layout.geometries[value], layout.sizes[value])
            if tape.audit and value in tape.audit.forward:
                tape.audit.again(self._real.op.name, value, values[value], is_same_code=False)


def _as_it_is(tape: Tape, value: int) -> Tensor:
    """Gives an input unchecked, where nothing that is wanted depends on it."""
    weight = tape.store.weights.get(value)
    if weight and weight.tensor is not None and weight.tensor.untyped_storage().nbytes():
        return weight.tensor
    return tape.store.read(value, tape.name)


def _laid_out(tensor: Tensor, geometry: Geometry, nbytes: int) -> Tensor:
    """Gives `tensor` in forward's layout, where it may have lain inside a larger buffer."""
    if geometry_of(tensor) == geometry:
        return tensor
    return view(tensor.new_empty(nbytes, dtype=torch.uint8), geometry).copy_(tensor)
