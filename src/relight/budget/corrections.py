"""What the gauge has found beyond the estimates, at each junction of a step. Plain data.

Memory outside the blocks is a + bn + cn² in the size n of a batch, with no term below zero. So a
few samples bound it at every size: by their chord between two, and by a + cn² beyond the last.
"""

import bisect
from collections import defaultdict
from typing import NamedTuple

_NEAR = 1.1  # a sample this close leaves nothing to measure
_APART = 1.15  # two samples must be, for their slope to mean anything
_FAR = 2  # times the largest batch so far. Beyond, that bound would leave no room for anything
_FIRST_DOUBT = 8  # per byte of input, that a step above the floor may take on top
_UNSEEN, _RISE = 1, 2  # fields of a `Sample`, which are bounded alike


class Junction(NamedTuple):
    """Where the ledger acts. It stands for the interval from there to the next one."""

    phase: str
    name: str = ""
    turn: int = 0  # how often it has come in this step before
    forwards: int = 0  # in backward: how often its block ran, which sets what autograd holds
    tiles: bool = False  # what is found with them says nothing of a step without
    makes_gradients: bool = False  # the step began with none, so those that it makes stay
    makes_graph: bool = False  # in or after a backward with create_graph, whose work stays


class Sample(NamedTuple):
    size: int  # of the block's input
    unseen: int  # in use at the junction, beyond the ledger's count
    rise: int = 0  # how much further than estimated the memory then rose
    is_first: bool = False  # from a step at the floor, which also pays for lazy set-up


class Bound(NamedTuple):
    unseen: int = 0
    rise: int = 0
    doubt: int = 0  # by how much measuring could change their sum


class LateWork(NamedTuple):
    """The interval outside the blocks that took the most, such as the loss."""

    junction: Junction
    size: int
    sizes: dict[str, int]  # of each block's input at that time


def _bound(samples: list[Sample], place: int, size: int, field: int) -> tuple[float, float]:
    """Gives the most that a field can be at `size`, and by how much that may be too high.

    `place` is where that size lies among the samples.
    """
    if place == 0:
        share, value = (size / samples[0].size) ** 2, samples[0][field]
        return max(value, share * value), (1 - share) * abs(value)
    if place == len(samples):
        return _beyond(samples, size, field)
    low, high = samples[place - 1], samples[place]
    linear = (size - low.size) / (high.size - low.size)
    square = (size * size - low.size**2) / (high.size**2 - low.size**2)
    more = high[field] - low[field]
    return low[field] + more * (linear if more > 0 else square), (linear - square) * abs(more)


def _beyond(samples: list[Sample], size: int, field: int) -> tuple[float, float]:
    """Like `_bound`, for a size above all the samples."""
    last = samples[-1]
    quadratic: float = max(last[field], 0)  # the most of it that may grow with the square
    if len(samples) > 1 and last.size >= _APART * (before := samples[-2]).size:
        gap = 1 - (before.size / last.size) ** 2
        quadratic = min(quadratic, max(last[field] - before[field], 0) / gap)
    more = doubt = quadratic * ((size / last.size) ** 2 - 1)
    if size > _FAR * last.size and len(samples) > 2:
        # Follow the parabola through three samples, with a tenth to spare.
        first, middle = samples[0], samples[(len(samples) - 1) // 2]
        early = (middle[field] - first[field]) / (middle.size - first.size)
        late = (last[field] - middle[field]) / (last.size - middle.size)
        bend = max(0, late - early) / (last.size - first.size)
        more = min(more, 1.1 * (size - last.size) * (max(late, 0) + bend * (size - middle.size)))
    return last[field] + more, doubt


def _at_least(sample: Sample, other: Sample) -> Sample:
    """Merges two samples into their worst case: a loss may be large only now and then."""
    share = min(1, sample.size / other.size) ** 2
    unseen = max(sample.unseen, int(share * other.unseen))
    total, others = sample.unseen + sample.rise, other.unseen + other.rise
    if other.rise > 0 or other.size == sample.size:
        total = max(total, int(share * others))
    return sample._replace(unseen=unseen, rise=total - unseen)


class Fit:
    """The samples of one junction."""

    def __init__(self) -> None:
        self._samples: list[Sample] = []  # in order of size

    @property
    def largest(self) -> int:
        return self._samples[-1].size

    def at(self, size: int) -> Bound:
        samples, size = self._samples, size or 1
        place = bisect.bisect_left(samples, (size,))
        unseen, doubt = _bound(samples, place, size, _UNSEEN)
        rise, more_doubt = _bound(samples, place, size, _RISE)
        doubt += more_doubt
        low, high = samples[max(place - 1, 0)], samples[min(place, len(samples) - 1)]
        near = low if size * size < low.size * high.size else high
        if near.is_first:
            doubt += unseen + rise + _FIRST_DOUBT * size
        elif size <= _NEAR * near.size and near.size <= _NEAR * size:
            doubt = 0
        return Bound(int(unseen), int(rise), int(doubt))

    def learn(self, new: Sample) -> None:
        new = new._replace(size=max(new.size, 1))
        others = []
        for old in self._samples:
            is_near = old.size <= _NEAR * new.size and new.size <= _NEAR * old.size
            if old.is_first and is_near:
                new = new._replace(is_first=False)
                continue
            if not old.is_first:
                new = _at_least(new, old)._replace(is_first=new.is_first and not is_near)
            if not (is_near and old.size <= new.size):
                others.append(old)
        if not new.is_first:
            others = [_at_least(old, new) for old in others]
        is_covered = any(new.size < old.size <= _NEAR * new.size for old in others)
        self._samples = others if is_covered else sorted([*others, new])


class Corrections:
    """All that a model's steps have shown on one device."""

    def __init__(self) -> None:
        self.fits: defaultdict[Junction, Fit] = defaultdict(Fit)
        self.late_work: LateWork | None = None
        self.unavoidable = 0  # a peak at the floor that was set by work outside the blocks
        self.first_block, self.input_bytes = "", 0  # of the last step
        self.bytes_per_item = 0.0  # of that input, for each element of what the step began with
        self._most_unseen = 0, 1  # and at which size
        # The bytes of a step's new gradients, at the start and at the end of an interval.
        self.gradients: dict[Junction, tuple[int, int]] = {}

    def most_unseen(self, size: int) -> int:
        """Gives the most memory that the ledger has missed, at any point between blocks."""
        nbytes, then = self._most_unseen
        return nbytes * max(size, then) // then

    def look_up(self, junction: Junction, size: int) -> Bound | None:
        if fit := self.fits.get(junction):
            return fit.at(size)
        # A step that adds to its gradients takes what one that makes them does, less those.
        other = self.fits.get(junction._replace(makes_gradients=not junction.makes_gradients))
        if other is None:
            return None
        found = other.at(size)
        before, after = self.gradients.get(junction, (0, 0))
        return Bound(found.unseen, found.rise + after - before, found.doubt + after - before)

    def learn(self, junction: Junction, sample: Sample) -> None:
        self._most_unseen = max(self._most_unseen, (sample.unseen, max(sample.size, 1)))
        self.fits[junction].learn(sample)
