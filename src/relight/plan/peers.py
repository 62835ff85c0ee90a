"""What the same blocks would take under stock checkpointing, and under none."""

from collections.abc import Sequence

from relight.plan.frontier import Link, Point, plain_flops
from relight.plan.profile import Profile


def plain(links: Sequence[Link], head_bytes: int) -> Point:
    """Estimates plain training. `head_bytes` is taken after the last block, besides its output."""
    held = peak = 0
    for link in links:
        profile = link.profile
        held += link.pinned_bytes + link.input_bytes * _saves_input(link)
        peak = max(peak, held + link.beside + _plain_backward_peak(profile))
        held += profile.saved_bytes + sum(x.plain_bytes for x in profile.layout.summaries.values())
    return Point(max(peak, held + links[-1].input_bytes + head_bytes), 0.0)


def stock(links: Sequence[Link], head_bytes: int) -> Point:
    """Estimates stock checkpointing: a block holds its inputs, and reruns up to its last save."""
    held = peak = 0
    for link in links:
        profile = link.profile
        held += link.input_bytes + link.pinned_bytes - link.own_pinned_bytes
        # The second run has temporaries of its own, as those of attention with no fused kernel.
        work = max(_plain_backward_peak(profile), profile.backward_peak())
        peak = max(peak, held + link.beside + link.own_pinned_bytes + work)
    extra = sum(_second_run_flops(link.profile) for link in links) / plain_flops(links)
    return Point(max(peak, held + links[-1].input_bytes + head_bytes), extra)


def _plain_backward_peak(profile: Profile) -> int:
    """Gives a block's peak in plain backward, with the calls behind each summary."""
    summaries = profile.layout.summaries.values()
    temporaries = max((each.whole_bytes - each.plain_bytes for each in summaries), default=0)
    inside = sum(each.plain_bytes for each in summaries) + temporaries
    return profile.backward_peak(profile.graph.saved) + inside


def _saves_input(link: Link) -> bool:
    graph = link.profile.graph
    outside = {value for _, value in graph.saves} - graph.saved - link.profile.layout.weights
    return any(link.profile.bytes_of([value]) == link.input_bytes for value in outside)


def _second_run_flops(profile: Profile) -> float:
    graph = profile.graph
    if not graph.saves:
        return 0.0
    calls, value = graph.saves[-1]
    last = graph.nodes[calls - 1]
    # A call saves its inputs before its kernel starts.
    runs_last = value in last.makes and value not in last.early
    runs_last |= calls - 1 in profile.layout.summaries
    return sum(forward for forward, _ in profile.flops[: max(0, calls - 1 + runs_last)])
