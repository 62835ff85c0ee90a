"""Splits pending calls into stretches: groups that one loop over the same rows can compute.

A tensor that Python still holds ends a stretch. It gets an ordinary place in the graph, so whatever
is done with it later, such as `retain_grad`, sees all of its gradient.
"""

from collections.abc import Iterable, Set
from typing import NamedTuple

from relight.tile.pending import Pending, Result, calls_behind
from relight.tile.rows import Rows


class Stretch(NamedTuple):
    calls: list[Pending]
    ends: list[Pending]  # whose results become real
    rows: dict[Pending, Rows]  # of each call's results. Empty if it cannot be tiled


def split(held: Iterable[Pending]) -> list[Stretch]:
    """In an order in which they can run."""
    ends: set[Pending] = set()
    more = set(held)
    while True:
        for call in more:
            ends.update(_with_bases(call))
        stretches, more = _group(ends)
        if not more:
            return stretches


def _with_bases(call: Pending) -> list[Pending]:
    """Views are taken of the real base, so that they alias as they would have."""
    base = call.reads[0]
    if call.operation.is_view and isinstance(base, Result):
        return [call, *_with_bases(base.call)]
    return [call]


def _group(ends: Set[Pending]) -> tuple[list[Stretch], set[Pending]]:
    """The stretches, or else calls that must become ends too."""
    depth: dict[Pending, int] = {}  # how many ends lie before it
    for call in calls_behind(ends):
        earlier = [read.call for read in call.reads if isinstance(read, Result)]
        depth[call] = max([depth[each] + (each in ends) for each in earlier], default=0)
    stretches: list[Stretch] = []
    for end in sorted(ends, key=lambda call: (depth[call], call.number)):
        calls = calls_behind([end], ends)
        tries = [_follow(calls, rows) for rows in _candidates(end)]
        proved = [rows for rows, obstacles in tries if not obstacles]
        if not proved and (obstacles := tries[0][1] if tries else set(calls[:-1])):
            return [], obstacles
        alike = [each for each in stretches if depth[each.ends[0]] == depth[end]]
        if not any(_join(each, calls, rows) for rows in proved for each in alike):
            stretches.append(Stretch(calls, [end], proved[0] if proved else {}))
    return stretches, set()


def _candidates(end: Pending) -> list[Rows]:
    """Longest first. The last axis holds a row's own columns."""
    if end.operation.is_view:
        return []
    size = end.operation.results[0].size
    every = [Rows(axis, length) for axis, length in enumerate(size[:-1]) if length > 1]
    unmixed = [each for each in every if end.operation.rows_read(each) is not None]
    return sorted(unmixed, key=lambda each: -each.length)


def _follow(calls: list[Pending], last: Rows) -> tuple[dict[Pending, Rows], set[Pending]]:
    """Follows the last call's rows back. Also gives the calls that are needed in another way."""
    rows, obstacles, own = {calls[-1]: last}, set[Pending](), set(calls)
    for call in reversed(calls):
        if call not in rows or call in obstacles:
            continue
        if (reads := call.operation.rows_read(rows[call])) is None:
            obstacles.add(call)
            continue
        for read, wanted in zip(call.reads, reads, strict=True):
            if not (isinstance(read, Result) and read.call in own):
                continue
            if wanted is None or rows.setdefault(read.call, wanted) != wanted:
                obstacles.add(read.call)
    return rows, obstacles


def _join(stretch: Stretch, calls: list[Pending], rows: dict[Pending, Rows]) -> bool:
    """Only what has a value in common shares a loop, and with it one node of the graph."""
    if not stretch.rows or stretch.rows[stretch.ends[0]].length != rows[calls[-1]].length:
        return False
    if any(stretch.rows.get(call, own) != own for call, own in rows.items()):
        return False
    theirs = {read for call in stretch.calls for read in call.reads}
    if not any(read in theirs for call in calls for read in call.reads):
        return False
    stretch.calls[:] = sorted({*stretch.calls, *calls}, key=lambda call: call.number)
    stretch.ends.append(calls[-1])
    stretch.rows.update(rows)
    return True
