"""Replay in stages: rebuild what backward needs first, and the rest only when it gets there.

In a transformer block that is the MLP first and attention later. The calls that lead up to the
first stage then run twice, so a split is taken only where it lowers the peak for little time.
"""

from relight.ir.graph import Graph, Stages
from relight.ir.layout import Layout
from relight.plan.costs import price, seconds_of
from relight.plan.pricing import Pricing

_MOST_CALLS_SIMULATED = 8000  # in all splits tried
_MOST_EXTRA_TIME = 0.5  # of one whole replay
_LEAST_SAVING = 0.03


def split_into_stages(layout: Layout, pricing: Pricing) -> Stages:
    graph, nothing = layout.graph, frozenset[int]()
    costs = [price(layout, call) for call in layout.calls]  # no earlier batch may decide a floor

    def peak_with(stages: Stages) -> int:
        return pricing.lifetimes.backward(nothing, stages).peak(layout.sizes)

    last_saver = {value: at for at, value in graph.saves if value in graph.saved}
    places = sorted(set(last_saver.values()))[1:]
    whole = seconds_of(graph.slice(graph.saved, nothing), costs)
    best = Stages()
    least = (1 - _LEAST_SAVING) * peak_with(best)
    for place in places[:: len(places) * len(graph.nodes) // _MOST_CALLS_SIMULATED + 1]:
        late = frozenset(value for value, at in last_saver.items() if at >= place)
        stages = Stages((late, graph.saved - late))
        seconds = sum(seconds_of(graph.slice(group, nothing), costs) for group in stages.groups)
        if seconds > (1 + _MOST_EXTRA_TIME) * whole:
            break  # later splits only repeat more
        if (peak := peak_with(stages)) < least:
            best, least = stages, 0.99 * peak
    if graph.nested and peak_with(own := _as_nested(graph, last_saver)) < least:
        return own
    return best


def _as_nested(graph: Graph, last_saver: dict[int, int]) -> Stages:
    """Makes each checkpoint inside a block a stage, run from its own inputs as under torch."""
    part_of = {call: part for part in graph.nested for call in part}
    groups: dict[range | None, set[int]] = {}
    for value, calls_so_far in last_saver.items():
        groups.setdefault(part_of.get(calls_so_far - 1), set()).add(value)
    carried = {
        value
        for call, part in part_of.items()
        for value in graph.nodes[call].reads
        if graph.producer.get(value, call) not in part
    }
    return Stages(tuple(map(frozenset, groups.values())), frozenset(carried - graph.unkeepable))
