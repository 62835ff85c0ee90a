"""For a price per byte, the cheapest values to keep, as a minimum cut.

source -> each wanted value (unbounded) -> its producer (price x bytes) -> sink (the call's time),
and call -> each value that it reads (unbounded). Cutting a value's edge keeps it; cutting a
call's edge replays it.
"""

from collections.abc import Sequence, Set

import networkx as nx

from relight.ir.graph import Graph
from relight.plan.costs import Cost

_TICK = 1e-12  # max-flow is exact only on integers


def cheapest_to_keep(
    graph: Graph,
    sizes: Sequence[int],
    costs: Sequence[Cost],
    wanted: frozenset[int],
    kept: Set[int],
    price: float,
) -> frozenset[int]:
    """What to keep besides `kept`, when a byte of memory is worth `price` seconds."""
    network: nx.DiGraph[object] = nx.DiGraph()
    candidates = []
    for call, stores, _, _ in graph.slice(wanted, kept).instructions:
        node, cost = graph.nodes[call], costs[call]
        start, kernel = ("start", call), ("kernel", call)
        early = cost.early_seconds if node.early else 0.0
        network.add_edge(kernel, "sink", capacity=round(max(cost.seconds - early, 0) / _TICK))
        if node.early:
            network.add_edge(kernel, start)
            network.add_edge(start, "sink", capacity=round(early / _TICK))
        for value in node.reads:
            if value in graph.producer and value not in kept:
                network.add_edge(start if node.early else kernel, value)
        for value in stores:
            maker = start if value in node.early else kernel
            if value in graph.unkeepable:
                network.add_edge(value, maker)
            else:
                network.add_edge(value, maker, capacity=round(price * sizes[value] / _TICK) + 1)
                candidates.append((value, maker))
            if value in wanted:
                network.add_edge("source", value)
    if not candidates:
        return frozenset()
    flow = nx.algorithms.flow.boykov_kolmogorov
    _, (replayed, _) = nx.minimum_cut(network, "source", "sink", flow_func=flow)
    cut = {value for value, maker in candidates if value in replayed and maker not in replayed}
    # The source's side may hold values that nothing asks for.
    return frozenset(cut & (graph.slice(wanted, cut | set(kept)).inputs | wanted))
