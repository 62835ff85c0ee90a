"""A block's working memory, found by following lifetimes on its trace.

Each timeline counts the values that the block makes, the kept ones included, and the gradients that
pass through it. It leaves out what the block pins. One layout shows what grows with what.
"""

from collections.abc import Set

from relight.ir.graph import Stages
from relight.ir.layout import Layout
from relight.plan.gradients import backward_of_each
from relight.plan.scratch import replayed_casts, scratch_of, term
from relight.plan.timeline import Term, Timeline, for_a_moment

COMPILED_WORK = 5  # tensors of the largest size, which a compiled backward holds at one time


class Lifetimes:
    def __init__(self, layout: Layout) -> None:
        self._graph, self._layout = layout.graph, layout
        self._scratch = [for_a_moment(scratch_of(layout, call)) for call in layout.calls]
        self._largest = max(layout.graph.producer, key=layout.sizes.__getitem__, default=None)
        self._backward = backward_of_each(layout)
        if layout.is_compiled:
            self._backward[-1] = for_a_moment(self._guess_for_compiled_backward())

    def _guess_for_compiled_backward(self) -> list[Term]:
        """Guesses what a compiled backward takes. Replay stays below, so the gauge sees errors."""
        graph, sizes = self._graph, self._layout.sizes
        assert self._largest is not None
        self._replay(line := Timeline(), graph.saved, frozenset())
        replay = line.peak(sizes) - sum(sizes[value] for value in graph.saved)
        return [
            term(self._layout, self._largest, max(replay, COMPILED_WORK * sizes[self._largest]))
        ]

    def forward(self, kept: Set[int]) -> Timeline:
        graph, layout, line = self._graph, self._layout, Timeline()
        last_use = {v: at for at, node in enumerate(graph.nodes) for v in node.makes + node.reads}
        stays = {*kept, *graph.outputs}
        stays |= graph.saved if layout.is_compiled else replayed_casts(layout)
        if self._largest is not None:  # Python's variables hold some values past their last use
            line.add([(self._largest, 1.5)])
        for call, node in enumerate(graph.nodes):
            line.take(node.makes)
            line.add(self._scratch[call])
            own = {*node.makes, *node.reads}.intersection(graph.producer)
            line.free(value for value in own - stays if last_use[value] == call)
        return line

    def backward(self, kept: frozenset[int], stages: Stages) -> Timeline:
        graph, line = self._graph, Timeline()
        saved_by: dict[int, list[int]] = {}
        first_saver: dict[int, int] = {}
        for calls_so_far, value in graph.saves:
            if value in graph.saved:
                saved_by.setdefault(calls_so_far - 1, []).append(value)
                first_saver.setdefault(value, calls_so_far - 1)
        waiting, held = list(stages.groups or [graph.saved]), set(kept)
        line.take(kept)
        line.take(graph.outputs)  # their gradients
        for call in range(len(graph.nodes) - 1, -1, -1):
            needs = saved_by.get(call, ())
            for stage in [each for each in waiting if not each.isdisjoint(needs)]:
                waiting.remove(stage)
                made = stage | stages.carried
                line.free(self._replay(line, made, kept))
                line.take(made - held)
                held, kept = held | made, kept | stages.carried
            line.add(self._backward[call])
            for value in needs:
                still_read = value in kept and waiting
                if first_saver[value] == call and value in held and not still_read:
                    held.remove(value)
                    line.free([value])
        return line

    def _replay(self, line: Timeline, wanted: frozenset[int], kept: frozenset[int]) -> set[int]:
        """Gives the values that it leaves in memory."""
        graph, live = self._graph, set[int]()
        for call, stores, frees, _ in graph.slice(wanted, kept).instructions:
            makes = graph.nodes[call].makes
            line.take(makes)
            line.add(self._scratch[call])
            gone = live.intersection(frees)
            line.free([*gone, *set(makes).difference(stores)])
            live -= gone
            live.update(stores)
        return live
