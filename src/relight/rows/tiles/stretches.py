"""Splits pending calls into stretches: groups that one loop over the same rows can compute.

A tensor that Python still holds ends a stretch. It gets an ordinary place in the graph, so whatever
is done with it later, such as `retain_grad`, sees all of its gradient.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from relight.rows.pending import Pending, Result, Value, calls_behind
from relight.rows.rows import Rows
from relight.rows.tiles.program import TileProgram, program_of


class Stretch(NamedTuple):
    """Only its last call's result becomes real.

    Two results would share one node of the graph, and backward would reach an unused one's weights.
    """

    calls: list[Pending]
    program: TileProgram | None = None  # unless it cannot be tiled
    inputs: Sequence[Value] = ()  # of that program


def split(held: Iterable[Pending]) -> list[Stretch]:
    """Splits the calls behind `held` into stretches, in an order in which they can run."""
    ends = {each for call in held for each in _with_bases(call)}
    found = []
    for end in sorted(ends, key=lambda call: call.number):
        calls = calls_behind([end], lambda read: read.call in ends)
        tries = [_follow(calls, rows) for rows in _candidates(end)]
        proved = next((rows for rows, obstacles in tries if not obstacles), None)
        if not proved and (obstacles := tries[0][1] if tries else set(calls[:-1])):
            return split(ends | obstacles)  # those must become real too
        found.append((calls, proved))
    return [Stretch(x, *program_of(x, rows)) if rows else Stretch(x) for x, rows in found]


def _with_bases(call: Pending) -> list[Pending]:
    """Views are taken of the real base, so that they alias as they would have."""
    base = call.reads[0]
    if call.operation.is_view and isinstance(base, Result):
        return [call, *_with_bases(base.call)]
    return [call]


def _candidates(end: Pending) -> list[Rows]:
    """Lists the axes that could be tiled, longest first. The last holds a row's columns."""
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
