"""What a step did, as plain data for the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from relight.compat.devices import Stopwatch
from relight.ir.graph import Program
from relight.ir.layout import Layout
from relight.ir.records import OUTSIDE, Cause
from relight.plan.frontier import Link
from relight.plan.profile import Profile, profile_of
from relight.plan.seconds import Fused

_WORTH_TILING = 4  # times a block's input
_ALIKE = 0.05  # estimated peaks this close, on one shape, belong to the same plan


@dataclass(slots=True)
class BlockLog:
    """One run of one block."""

    name: str
    layout: Layout | None = None
    modules: Sequence[str] = ()  # within the block, that made each call
    input_bytes: int = 0
    pinned_bytes: int = 0  # besides its input, and what an earlier block pinned too
    chained: bool = False  # the block before it can rebuild its input
    kept: frozenset[int] = frozenset()
    pins: list[tuple[Cause, int]] = field(default_factory=list)  # with their bytes
    programs: list[Program] = field(default_factory=list)
    staged: bool = False
    input_dropped: bool = False
    offloaded_bytes: int = 0
    untaped: str = ""  # why it has no tape
    is_fallback: bool = False
    not_tiled: str = ""  # why not, although tile=True
    beside: int | None = None  # in its backward, outside it. Gradients still to come count less
    kind: int = -1  # of the block
    plain_bytes: int = 0  # that it holds, or would hold, with no tape
    work: int = 0  # that its backward takes on top of that
    fused: Fused = field(default_factory=Fused)
    scale: float = 1.0  # with no tape, its layout is that of a batch this many times smaller

    def profile(self) -> Profile:
        assert self.layout is not None
        return profile_of(self.layout).scaled(self.scale)

    def tiled(self) -> list[tuple[str, int]]:
        """For each tiled stretch, the modules that it lies in and its number of tiles."""
        found = self.layout.summaries if self.layout else {}
        return [(self.modules[at] if self.modules else "", x.rounds) for at, x in found.items()]

    def link(self) -> Link:
        own = sum(nbytes for cause, nbytes in self.pins if cause is not OUTSIDE)
        profile, pinned = self.profile(), self.pinned_bytes
        return Link(
            profile, self.input_bytes, pinned, self.chained, min(own, pinned), self.beside or 0
        )


@dataclass(slots=True)
class StepLog:
    number: int = 0  # counted from 1
    budget: int = 0  # in force; 0 is the floor
    peak: int = 0  # estimated, with what the gauge has found on earlier steps
    measured: int | None = None  # None unless the gauge has followed all of the step
    pass_peak: int = 0  # of a pass without gradients, if that was the step's
    least_peak: int = 0  # that the backward of its largest block will take, whatever is done
    floor: int = 0  # known only if the step ran at it
    is_careful: bool = False  # it ran at the floor, because the gauge had not seen its like
    logits_bytes: int = 0  # of a head that gave whole logits
    own_tiles_bytes: int = 0  # what a trainer's tiles would take, had the budget not narrowed them
    head_bytes: int = 0  # for the most work in one interval outside the blocks
    least_head_bytes: int = 0
    least_chunk_bytes: int = 0  # of those. The rest are gradients, mostly of the head's weight
    beside_head: int = 0  # in use outside the blocks after the last, less the gradients to come
    larger_heads: Sequence[tuple[float, int]] = ()  # see `plan.frontier`
    loss_chunks: int = 0
    had_backward: bool = False
    is_over: bool = False  # its budget, on any device
    is_tiled: bool = False  # the batch does not fit without tiles
    peak_in_blocks: int = 0  # if it went over its budget there, although it ran at the floor
    stopwatch: Stopwatch | None = None  # with the marks "begins", "head", "backward" and "ends"
    link_rate: float = 0.0  # bytes a second, to the host
    batch: tuple[int, ...] = ()
    entries: list[BlockLog] = field(default_factory=list)

    def input_bytes(self) -> int:
        return sum(entry.input_bytes for entry in self.entries)

    def fullest(self) -> BlockLog | None:
        """The block beside whose backward the most was in use."""
        return max(self.entries, key=lambda entry: entry.beside or 0, default=None)

    def has_rows(self) -> bool:
        """Whether most of what some block saves comes from row-wise calls, which tiles spare."""
        for entry in [each for each in self.entries if each.layout]:
            profile, calls = entry.profile(), entry.profile().layout.calls
            saved = [x for x in profile.graph.saved if calls[profile.graph.producer[x]].op.rows]
            least = max(profile.saved_bytes / 2, _WORTH_TILING * entry.input_bytes)
            if profile.bytes_of(saved) > least:
                return True
        return False

    def replays(self) -> bool:
        programs = [program for entry in self.entries for program in entry.programs]
        return self.is_tiled or any(program.instructions for program in programs)

    def repeats(self, other: "StepLog | None") -> bool:
        """Whether it has that step's batch and plan, and so its peak."""
        if other is None or (self.batch, self.input_bytes()) != (other.batch, other.input_bytes()):
            return False
        same_limit = (self.budget, self.is_careful) == (other.budget, other.is_careful)
        same_modes = [x.untaped for x in self.entries] == [x.untaped for x in other.entries]
        is_alike = same_limit or abs(self.peak - other.peak) <= _ALIKE * other.peak
        return (same_modes and is_alike) or not (self.replays() or other.replays())


class Measured(NamedTuple):
    step: int = 0  # counted from 1
    peak: int = 0


class Logbook:
    """What a report tells of a model's steps."""

    def __init__(self) -> None:
        self.last = self.before = StepLog()
        self.last_largest = self.last_measured = self.last
        self.measured = self.worst = Measured()
        self.steps = self.steps_over = 0
        self.pass_peak = 0  # of those without gradients, since the last backward

    def turn_page(self) -> None:
        self.steps += 1
        self.before, self.last = self.last, StepLog(self.steps)

    def close(self, log: StepLog, highest: int) -> None:
        """Completes a step's log after its backward."""
        if log.measured is not None:
            self.last_measured, self.measured = log, Measured(self.steps, log.measured)
        if log.input_bytes() >= self.last_largest.input_bytes():
            self.last_largest = log
        if highest > self.worst.peak:
            self.worst = Measured(self.steps, highest)
