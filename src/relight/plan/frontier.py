"""Peak memory against extra compute, for a run of blocks and the head after them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from relight.plan import chain
from relight.plan.profile import Profile


class Link(NamedTuple):
    """One block of the run."""

    profile: Profile
    input_bytes: int
    pinned_bytes: int
    chained: bool
    own_pinned_bytes: int = 0  # of those, what it made itself
    beside: int = 0  # in its backward, outside it. Gradients that are still to come count less


class Point(NamedTuple):
    peak_bytes: int
    extra_compute: float  # replayed FLOPs, as a share of the blocks' own in a plain step


def plain_flops(links: Sequence[Link]) -> float:
    return max(sum(link.profile.plain_flops for link in links), 1.0)


def floor(links: Sequence[Link], head_bytes: int) -> Point:
    """Nothing kept, replay in stages where it counts, and all inputs dropped that may be."""
    droppable = chain.droppable(len(links))
    held = run = peak = 0
    flops = 0.0
    for place, link in enumerate(links):
        profile, graph = link.profile, link.profile.graph
        flops += profile.flops_of(graph.program(graph.saved)) + profile.repeated_flops
        if link.chained and place in droppable:
            earlier = links[place - 1].profile
            flops += earlier.flops_of(earlier.graph.program(frozenset(earlier.graph.outputs)))
            held, run = held + link.pinned_bytes, run + link.input_bytes
        else:
            held, run = held + link.pinned_bytes + link.input_bytes, 0
        peak = max(peak, held + run + _work_at_the_floor(link) + link.beside)
    output = links[-1].input_bytes
    return Point(max(peak, held + 2 * output + head_bytes), flops / plain_flops(links))


def offloaded_floor(links: Sequence[Link], head_bytes: int) -> Point:
    """The inputs wait on the host."""
    pins = peak = 0
    for link in links:
        pins += link.pinned_bytes
        peak = max(peak, pins + link.input_bytes + _work_at_the_floor(link) + link.beside)
    at_the_head = pins + 2 * links[-1].input_bytes + head_bytes
    extra = floor([each._replace(chained=False) for each in links], head_bytes).extra_compute
    return Point(max(peak, at_the_head), extra)


def _work_at_the_floor(link: Link) -> int:
    """Gives a block's memory in backward at the floor: its replay, and gradients."""
    profile = link.profile
    return profile.backward_peak(staged=True) if profile.graph.saved else profile.least_forward_peak


def frontier(
    links: Sequence[Link], head_bytes: int, larger_heads: Sequence[tuple[float, int]] = ()
) -> list[Point]:
    """From the floor up to replaying nothing, best time saved per byte first.

    Each of `larger_heads` is the price up to which fewer chunks push out kept values, and bytes.
    """
    rungs, total = [0] * len(links), plain_flops(links)
    steps = []
    for place, link in enumerate(links):
        prices = [rung.price for rung in link.profile.rungs[1:]]
        steps += [(-max(prices[k:]), k, -place) for k in range(len(prices))]

    def flops(place: int) -> float:
        profile = links[place].profile
        return (
            profile.flops_of(profile.graph.program(profile.wanted, keeps(place)))
            + profile.repeated_flops
        )

    def keeps(place: int) -> frozenset[int]:
        return links[place].profile.rungs[rungs[place]].keeps

    def point(price: float = math.inf) -> Point:
        last = links[-1]
        head = max([head_bytes, *[nbytes for worth, nbytes in larger_heads if worth >= price]])
        own = last.profile.rungs[rungs[-1]].nbytes
        work = last.profile.backward_peak(keeps(-1)) - own + last.beside
        on_top = max(work, 2 * last.input_bytes + head)
        return Point(max(held + on_top, beside), max(replayed, 0.0) / total)

    beside = max(link.beside for link in links)
    held = sum(link.input_bytes + link.pinned_bytes for link in links)
    replayed = sum(map(flops, range(len(links))))
    points = [floor(links, head_bytes), point()]
    for price, _, place in sorted(steps):
        place, ladder = -place, links[-place].profile.rungs
        replayed -= flops(place)
        rungs[place] += 1
        held += ladder[rungs[place]].nbytes - ladder[rungs[place] - 1].nbytes
        replayed += flops(place)
        points.append(point(-price))
    return points
