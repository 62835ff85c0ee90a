"""What the gauge has found beyond the estimates, at each junction of a step. Plain data.

Memory outside the blocks is a + bn + cn² in the size n of a batch, with no term below zero. So a
few samples bound it at every size: by their chord between two, and by a + cn² beyond the last.
"""

import bisect
from typing import NamedTuple

_NEAR = 1.1  # a sample this close leaves nothing to measure
_APART = 1.15  # two samples must be, for their slope to mean anything
_FAR = 2  # times the largest batch so far. Beyond, that bound would leave no room for anything
_FIRST_DOUBT = 8  # per byte of input, that a step above the floor may take on top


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


def _between(low: Sample, high: Sample, size: int) -> tuple[float, float, float]:
    """The most unseen, the most rise, and by how much both may be too high."""
    linear = (size - low.size) / (high.size - low.size)
    square = (size * size - low.size**2) / (high.size**2 - low.size**2)
    unseen, rise = high.unseen - low.unseen, high.rise - low.rise
    return (
        low.unseen + unseen * (linear if unseen > 0 else square),
        low.rise + rise * (linear if rise > 0 else square),
        (linear - square) * (abs(unseen) + abs(rise)),
    )


def _below(least: Sample, size: int) -> tuple[float, float, float]:
    share, (_, unseen, rise, _) = (size / least.size) ** 2, least
    return unseen, max(rise, share * rise), (1 - share) * (unseen + abs(rise))


def _beyond(before: Sample | None, last: Sample, size: int) -> tuple[float, float, float]:
    squares = [max(last.unseen, 0.0), max(last.rise, 0.0)]  # the most of each that may grow so
    if before is not None and last.size >= _APART * before.size:
        gap, grown = 1 - (before.size / last.size) ** 2, (last[1] - before[1], last[2] - before[2])
        squares = [min(most, max(more, 0) / gap) for most, more in zip(squares, grown, strict=True)]
    unseen, rise = (each * ((size / last.size) ** 2 - 1) for each in squares)
    return last.unseen + unseen, last.rise + rise, unseen + rise


def _curved(low: Sample, middle: Sample, high: Sample, size: int) -> tuple[float, float]:
    """The unseen and the rise on the curve through three samples, with a tenth to spare."""

    def at(field: int) -> float:
        early = (middle[field] - low[field]) / (middle.size - low.size)
        late = (high[field] - middle[field]) / (high.size - middle.size)
        bend = max(0, late - early) / (high.size - low.size)
        return high[field] + 1.1 * (size - high.size) * (max(late, 0) + bend * (size - middle.size))

    return at(1), at(2)


def _at_least(sample: Sample, other: Sample) -> Sample:
    """Merges two samples into their worst case: a loss may be large only now and then."""
    share = min(1, sample.size / other.size) ** 2
    unseen = max(sample.unseen, int(share * other.unseen))
    total, others = sample.unseen + sample.rise, other.unseen + other.rise
    if other.rise > 0 or other.size == sample.size:
        total = max(total, int(share * others))
    return sample._replace(unseen=unseen, rise=total - unseen)


class Fit:
    def __init__(self) -> None:
        self._samples: list[Sample] = []  # in order of size

    @property
    def largest(self) -> int:
        return self._samples[-1].size

    def at(self, size: int) -> Bound:
        samples, size = self._samples, size or 1
        place = bisect.bisect_left(samples, (size,))
        if place == 0:
            unseen, rise, doubt = _below(near := samples[0], size)
        elif place < len(samples):
            low, high = samples[place - 1], samples[place]
            unseen, rise, doubt = _between(low, high, size)
            near = low if size * size < low.size * high.size else high
        else:
            near, before = samples[-1], samples[-2] if place > 1 else None
            unseen, rise, doubt = _beyond(before, near, size)
            if size > _FAR * near.size and place > 2:
                most = _curved(samples[0], samples[(place - 1) // 2], near, size)
                unseen, rise = min(unseen, most[0]), min(rise, most[1])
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
    def __init__(self) -> None:
        self._fits: dict[Junction, Fit] = {}
        self._most_unseen = 0, 1  # and at which size
        # The bytes of a step's new gradients, at the start and at the end of an interval.
        self.gradients: dict[Junction, tuple[int, int]] = {}

    def most_unseen(self, size: int) -> int:
        """Gives the most memory that the ledger has missed, at any point between blocks."""
        nbytes, then = self._most_unseen
        return nbytes * max(size, then) // then

    def largest(self, junction: Junction) -> int:
        fit = self._fits.get(junction)
        return fit.largest if fit else 0

    def look_up(self, junction: Junction, size: int) -> Bound | None:
        fit = self._fits.get(junction)
        if fit and (found := fit.at(size)):
            return found
        # A step that adds to its gradients takes what one that makes them does, less those.
        other = self._fits.get(junction._replace(makes_gradients=not junction.makes_gradients))
        if not (other and (found := other.at(size))):
            return None
        before, after = self.gradients.get(junction, (0, 0))
        return Bound(found.unseen, found.rise + after - before, found.doubt + after - before)

    def learn(self, junction: Junction, sample: Sample) -> None:
        self._most_unseen = max(self._most_unseen, (sample.unseen, max(sample.size, 1)))
        self.fit(junction).learn(sample)

    def fit(self, junction: Junction) -> Fit:
        return self._fits.get(junction) or self._fits.setdefault(junction, Fit())
