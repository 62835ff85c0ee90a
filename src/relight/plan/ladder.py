"""Nested plans for one graph, from keeping nothing to replaying nothing.

Each rung keeps all that the one below keeps, so a tape can step down at any moment by letting go.
"""

import math
from collections.abc import Iterator, Sequence

from relight.ir.graph import Graph
from relight.ir.layout import Layout
from relight.plan.costs import Cost, seconds_of
from relight.plan.cut import cheapest_to_keep

Ladder = tuple[frozenset[int], ...]

_PRICE_STEP = 1.8
_MOST_CALLS_TO_CUT = 400
_MOST_TO_ORDER = 12
_LONG_TAPE_RUNGS = 16
_COMPILED_RUNGS, _EVEN_STEPS = 6, 1.0


def build_ladder(graph: Graph, sizes: Sequence[int], costs: Sequence[Cost]) -> Ladder:
    rungs = _by_cuts if len(graph.nodes) <= _MOST_CALLS_TO_CUT else _by_worth
    return frozenset(), *rungs(graph, sizes, costs)


def few_of(ladder: Ladder, layout: Layout, costs: Sequence[Cost]) -> Ladder:
    """Thins out a compiled block's ladder, since each rung has a graph of its own to compile.

    Such a graph makes no discrete choice again, so all rungs but the lowest keep those.
    """
    graph, chosen = layout.graph, set[int]()
    for call, node in zip(layout.calls, graph.nodes, strict=True):
        if call.op.discrete or chosen.intersection(node.reads) - graph.worth_keeping:
            chosen.update(node.makes)
    least = graph.worth_keeping.intersection(chosen)
    rungs = list(dict.fromkeys([ladder[0], *[keeps | least for keeps in ladder]]))
    nbytes = {keeps: sum(layout.sizes[value] for value in keeps) for keeps in rungs}
    seconds = {x: seconds_of(graph.slice(graph.worth_keeping, x), costs) for x in rungs}

    def gain(at: int) -> float:
        """Gives a rung's gain over a mix of its neighbours. Even steps keep the link busy."""
        (x0, y0), (x1, y1), (x2, y2) = [(nbytes[x], seconds[x]) for x in rungs[at - 1 : at + 2]]
        evenness = _EVEN_STEPS * (x1 - x0) * (x2 - x1) / max(x2 - x0, 1) * (y0 - y2)
        return (x1 - x0) * (y2 - y0) - (x2 - x0) * (y1 - y0) + evenness

    while len(rungs) > _COMPILED_RUNGS:
        del rungs[min(range(1, len(rungs) - 1), key=gain)]
    return tuple(rungs)


def _worth(graph: Graph, sizes: Sequence[int], costs: Sequence[Cost], value: int) -> float:
    return costs[graph.producer[value]].seconds / max(sizes[value], 1)


def _by_cuts(graph: Graph, sizes: Sequence[int], costs: Sequence[Cost]) -> Iterator[frozenset[int]]:
    """Gives rungs by lowering the price of memory, and cutting what is still replayed."""
    wanted, kept, price = graph.worth_keeping, frozenset[int](), math.inf
    while missing := wanted - kept:
        # Above this price, next to nothing that is still replayed pays for its bytes.
        stored = [v for each in graph.slice(wanted, kept).instructions for v in each.stores]
        best = max(_worth(graph, sizes, costs, v) for v in stored if v not in graph.unkeepable)
        price = min(price, best) * _PRICE_STEP
        lowest = min(_worth(graph, sizes, costs, value) for value in missing)
        while not (step := cheapest_to_keep(graph, sizes, costs, wanted, kept, price)):
            if price < lowest / _PRICE_STEP:
                step = missing
                break
            price /= _PRICE_STEP
        # Small steps fill a budget, so each call's results get a rung, by time saved per byte.
        by_call: dict[int, set[int]] = {}
        for value in sorted(step):
            by_call.setdefault(graph.producer[value], set()).add(value)
        groups = list(by_call.values())
        while 1 < len(groups) <= _MOST_TO_ORDER:
            now = seconds_of(graph.slice(wanted, kept), costs)
            gains = [
                (now - seconds_of(graph.slice(wanted, kept | group), costs))
                / max(sum(sizes[value] for value in group), 1)
                for group in groups
            ]
            yield (kept := kept | groups.pop(gains.index(max(gains))))
        yield (kept := kept | step)


def _by_worth(
    graph: Graph, sizes: Sequence[int], costs: Sequence[Cost]
) -> Iterator[frozenset[int]]:
    """Gives rungs of about even steps, for a long tape, on which cuts would take too long."""
    ranked = sorted(graph.worth_keeping, key=lambda value: -_worth(graph, sizes, costs, value))
    share, nbytes = sum(sizes[value] for value in ranked) / _LONG_TAPE_RUNGS, 0
    for count, value in enumerate(ranked, 1):
        nbytes += sizes[value]
        if nbytes >= share or count == len(ranked):
            yield frozenset(ranked[:count])
            nbytes = 0
