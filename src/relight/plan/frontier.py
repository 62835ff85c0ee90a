"""Peak memory against extra compute, for a run of blocks and the head after them."""

import math
from collections.abc import Sequence
from functools import partial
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


def floor(links: Sequence[Link], head_bytes: int, offloads: bool = False) -> Point:
    """Estimates a step that keeps nothing, and drops the inputs that it may, or `offloads` all."""
    droppable = chain.droppable(len(links))
    held = run = peak = 0
    flops = 0.0
    for place, link in enumerate(links):
        profile, graph = link.profile, link.profile.graph
        flops += profile.flops_of(graph.program(graph.saved)) + profile.repeated_flops
        held += link.pinned_bytes
        if offloads:
            run = link.input_bytes
        elif link.chained and place in droppable:
            earlier = links[place - 1].profile
            flops += earlier.flops_of(earlier.graph.program(frozenset(earlier.graph.outputs)))
            run += link.input_bytes
        else:
            held, run = held + link.input_bytes, 0
        work = profile.backward_peak(staged=True) if graph.saved else profile.least_forward_peak
        peak = max(peak, held + run + work + link.beside)
    output = links[-1].input_bytes
    return Point(max(peak, held + 2 * output + head_bytes), flops / plain_flops(links))


offloaded_floor = partial(floor, offloads=True)


def frontier(
    links: Sequence[Link], head_bytes: int, larger_heads: Sequence[tuple[float, int]] = ()
) -> list[Point]:
    """Lists the points from the floor up to replaying nothing, best time saved per byte first.

    Each of `larger_heads` is the price up to which fewer chunks push out kept values, and bytes.
    """
    rungs, total = [0] * len(links), plain_flops(links)
    steps = []
    for place, link in enumerate(links):
        prices = [rung.price for rung in link.profile.rungs[1:]]
        steps += [(-max(prices[k:]), k, -place) for k in range(len(prices))]

    def flops(place: int) -> float:
        profile = links[place].profile
        program = profile.graph.program(profile.wanted, profile.rungs[rungs[place]].keeps)
        return profile.flops_of(program) + profile.repeated_flops

    def point(price: float = math.inf) -> Point:
        last = links[-1]
        head = max([head_bytes, *[nbytes for worth, nbytes in larger_heads if worth >= price]])
        rung = last.profile.rungs[rungs[-1]]
        work = last.profile.backward_peak(rung.keeps) - rung.nbytes + last.beside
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
