"""Replay in stages: rebuild what backward needs first, and the rest only when it gets there.

In a transformer block that is the MLP first and attention later. The calls that lead up to the
first stage then run twice, so a split is taken only where it lowers the peak for little time.
"""

from collections.abc import Sequence

from relight.ir.layout import Layout
from relight.plan.costs import Cost
from relight.plan.ladder import seconds_of
from relight.plan.peaks import backward_peak

Stages = tuple[frozenset[int], ...]

_MOST_CALLS_SIMULATED = 8000  # in all splits tried
_MOST_EXTRA_TIME = 0.5  # of one whole replay
_LEAST_SAVING = 0.03


def split_into_stages(layout: Layout, costs: Sequence[Cost]) -> Stages:
    graph, nothing = layout.graph, frozenset[int]()
    last_saver = {value: at for at, value in graph.saves if value in graph.saved}
    places = sorted(set(last_saver.values()))[1:]
    whole = seconds_of(graph.slice(graph.saved, nothing), costs)
    best: Stages = (graph.saved,)
    least = (1 - _LEAST_SAVING) * backward_peak(layout, nothing, best)
    for place in places[:: len(places) * len(graph.nodes) // _MOST_CALLS_SIMULATED + 1]:
        late = frozenset(value for value, at in last_saver.items() if at >= place)
        stages = late, graph.saved - late
        seconds = sum(seconds_of(graph.slice(stage, nothing), costs) for stage in stages)
        if seconds > (1 + _MOST_EXTRA_TIME) * whole:
            break  # later splits only repeat more
        if (peak := backward_peak(layout, nothing, stages)) < least:
            best, least = stages, 0.99 * peak
    return best
