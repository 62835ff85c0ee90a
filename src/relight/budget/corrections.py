"""What the gauge has found beyond the estimates, at each junction of a step. Plain data.

Memory outside the blocks is a + bn + cn² in the size n of a batch, with no term below zero. So a
few samples bound it at every size: by their chord between two, and by a + cn² beyond the last.
"""

import bisect
from typing import NamedTuple

_NEAR = 1.1  # a sample this close leaves nothing to measure
_APART = 1.15  # two samples must be, for their slope to mean anything
_FURTHEST = 2  # beyond this many times the largest batch so far, nothing is known
_FIRST_DOUBT = 8  # per byte of input, that a step above the floor may take on top


class Junction(NamedTuple):
    """Where the ledger acts. It stands for the interval from there to the next one."""

    phase: str
    name: str = ""
    turn: int = 0  # how often it has come in this step before
    forwards: int = 0  # in backward: how often its block ran, which sets what autograd holds
    tiles: bool = False  # what is found with them says nothing of a step without
    makes_gradients: bool = False  # the step began with none, so those that it makes stay


class Sample(NamedTuple):
    size: int  # of the block's input
    unseen: int  # in use at the junction, beyond the ledger's count
    rise: int = 0  # how much further than estimated the memory then rose
    is_first: bool = False  # from a step at the floor, which also pays for lazy set-up


class Bound(NamedTuple):
    unseen: int = 0
    rise: int = 0
    doubt: int = 0  # by how much measuring could change their sum


def _span(size: int, near: Sample, far: Sample | None, field: int) -> tuple[float, float]:
    """The least and the most at `size`, from the sample that is `near` and the next one."""
    value, ratio = near[field], size / near.size
    if far is not None and (near.size - size) * (far.size - size) < 0:
        linear = (size - near.size) / (far.size - near.size)
        square = (size**2 - near.size**2) / (far.size**2 - near.size**2)
        one, other = value + linear * (far[field] - value), value + square * (far[field] - value)
    elif ratio <= 1 or value < 0:
        one, other = value, value * min(ratio, 1) ** 2
    else:
        square = value  # the most of it that may grow so
        if far is not None and near.size >= _APART * far.size:
            square = min(value, (value - far[field]) / (1 - (far.size / near.size) ** 2))
        one, other = value, value + max(square, 0) * (ratio**2 - 1)
    return (one, other) if one <= other else (other, one)


def _at_least(sample: Sample, other: Sample) -> Sample:
    """The worst case stands, since a loss may be large only now and then."""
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

    def at(self, size: int) -> Bound | None:
        samples, size = self._samples, max(size, 1)
        place = bisect.bisect_left(samples, (size,))
        if place < len(samples):
            near, far = samples[place], samples[place - 1] if place else None
        elif size <= _FURTHEST * samples[-1].size:
            near, far = samples[-1], samples[-2] if place > 1 else None
        else:
            return None
        least_unseen, unseen = _span(size, near, far, 1)
        least_rise, rise = _span(size, near, far, 2)
        doubt = unseen + rise - least_unseen - least_rise
        if far is not None and far.size < size < near.size and size**2 < far.size * near.size:
            near = far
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
        """At any junction, as when a loop holds gradients from one backward to the next."""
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
