"""What a follower needs to record a run like an earlier one: its lines, and that run's figures."""

from collections.abc import Hashable, Sequence, Set
from typing import Any, NamedTuple

from relight.cache import Cache
from relight.ir.layout import Layout
from relight.ir.records import SENT, WRITTEN, Call
from relight.replay.executor import Invocation
from relight.trace.lines import NUMBERS, Segment, may_write, write_segment
from relight.trace.request import Casts
from relight.trace.tracker import Tracker
from relight.trace.writer import MOST_TWINS, count_of_settings, takes_pointers
from relight.values import engines
from relight.values.kinds import Positional

_LONGEST_SEGMENT = 256  # calls
_CACHED_CALLS = 6_000
_SOME_DRAWS: Any = (None,)
_NO_FUNCTION = Positional(NotImplementedError, (), {})  # a line takes the one that it is given
_guides: Cache["Guide"] = Cache(_CACHED_CALLS)


class Guide:
    """The lines for all runs of a trace that have the same functions, options and settings."""

    def __init__(
        self, layout: Layout, calls: Sequence[Any], breaks: Set[int], casts: Casts
    ) -> None:
        self._layout, self._invocations, self._casts = layout, calls, casts
        self.breaks, self.sightings = breaks, 0
        self.is_sharded, self.pointer_ops = bool(engines.gathering), len(takes_pointers)
        self.odd = {place for place, each in enumerate(calls) if each is None}  # for the writer
        self.nested = [at for at, x in enumerate(calls) if x and type(x.func) is Positional]
        self._segments: dict[int, Segment] = {}

    def segment_at(self, start: int) -> Segment | None:
        """Gives the lines that start at this call, written on first use. None if there are none."""
        if (found := self._segments.get(start)) is not None:
            return found
        count = len(self._invocations)
        if self.sightings < 2 or start >= count or start in self.odd or not self._starts_at(start):
            return None
        stop = start + 1
        while stop < count and stop not in self.odd and not self._starts_at(stop):
            stop += 1
        given = self._layout, self._invocations, range(start, stop), self._casts, self.is_sharded
        return self._segments.setdefault(start, write_segment(*given))

    def _starts_at(self, place: int) -> bool:
        return place % _LONGEST_SEGMENT == 0 or place in self.breaks or place - 1 in self.odd

    def leave_to_writer(self, place: int) -> None:
        """Marks a call that its line did not take, so that a new segment starts after it."""
        self.odd.add(place)
        self._segments = {k: x for k, x in self._segments.items() if place not in x.places}


class Example(NamedTuple):
    """One recorded run. It holds no object of the user's."""

    layout: Layout
    guide: Any  # a `Guide`, or None for a compiled block
    invocations: list[Any]
    saved_views: dict[tuple[int, int], Any]


def example_of(tracker: Tracker, before: Example | None, missed: int | None) -> Example:
    """Makes a finished run into the next one's example. Its lines first `missed` at that call."""
    tape = tracker.tape
    layout, guide = tape.layout, before.guide if before else None
    if tape.compiled:
        return before if before and layout is before.layout else Example(layout, None, [], {})
    if before is None or guide is None or not _has_served(guide, tracker, before):
        guide = _guide_for(tracker)
        guide.sightings += 1
        if before and guide is before.guide and missed is not None and missed < len(layout.calls):
            guide.leave_to_writer(missed)
    elif layout is before.layout and not tracker.has_new_figures:
        return before
    invocations: list[Any] = list(tape.invocations)
    for place in (*guide.nested, *guide.odd):
        invocations[place] = None
    return Example(layout, guide, invocations, tracker.saved_views)


def _has_served(guide: Guide, tracker: Tracker, before: Example) -> bool:
    return (
        tracker.tape.layout.trace is before.layout.trace
        and guide.odd.issuperset(tracker.written_calls)
        and guide.breaks >= tracker.breaks
        and guide.pointer_ops == len(takes_pointers)
    )


def _guide_for(tracker: Tracker) -> Guide:
    layout, casts, breaks = tracker.tape.layout, tracker.request.casts, frozenset(tracker.breaks)
    pairs = zip(layout.calls, tracker.tape.invocations, strict=True)
    calls = [
        _bare(layout, call, each) if _can_follow(layout, call, each) else None
        for call, each in pairs
    ]
    calls = [None if at in tracker.from_below else each for at, each in enumerate(calls)]
    dtypes = tuple([each.dtype for each in (*layout.geometries, *layout.views)])
    surroundings = casts, bool(engines.gathering), len(takes_pointers), tracker.tape.device.type
    key = layout.trace, tuple(map(_manner, calls)), dtypes, breaks, surroundings
    return _guides.get(key) or _guides.put(key, Guide(layout, calls, breaks, casts), len(calls))


def _can_follow(layout: Layout, call: Call, invocation: Invocation) -> bool:
    op, func = call.op, invocation.func
    values = [each.value for each in call.reads] + [each.value for each in call.makes]
    return not (
        op.writes
        or op.discrete
        or op.summary
        or op.is_foreign
        or may_write(func.kwargs if type(func) is Positional else invocation.kwargs)
        or any(make.origin in (WRITTEN, SENT) for make in call.makes)
        or len(call.reads) > MOST_TWINS
        # Their views carry bits that no geometry has.
        or any(layout.geometries[value].dtype.is_complex for value in values)
    )


def _bare(layout: Layout, call: Call, invocation: Invocation) -> Invocation:
    state = invocation.settings[: count_of_settings(invocation.op)]
    func = _NO_FUNCTION if type(invocation.func) is Positional else invocation.func
    # That a call drew nothing for an empty tensor says nothing of a full one.
    is_empty = any(0 in layout.geometry_of(read).size for read in call.reads)
    draws = _SOME_DRAWS if invocation.draws or (call.op.draws and is_empty) else ()
    return invocation._replace(func=func, draws=draws, settings=state)


def _manner(call: Invocation | None) -> Hashable:
    """Gives all of a call but its numbers."""
    if call is None:
        return None
    given = [*call.args, *call.kwargs.values()]
    options = [(type(each), None if type(each) in NUMBERS else each) for each in given]
    func = None if call.func is _NO_FUNCTION else call.func
    return call.op, func, *call.kwargs, *options, call.settings, call.saves, bool(call.draws)
