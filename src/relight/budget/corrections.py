"""What the gauge has found beyond the estimates, at each point of a step. Plain data."""

import bisect
from typing import NamedTuple

_NEAR = 1.15  # a batch this much larger stands for a smaller one
_FURTHEST = 2  # beyond this many times the largest batch so far, nothing is known


class Junction(NamedTuple):
    """Where the ledger acts. It stands for the stretch from there to the next one."""

    phase: str
    name: str
    turn: int  # how often it has come in this step before
    forwards: int = 0  # in backward: how often its block ran, which sets what autograd holds
    tiles: bool = False  # what is found with them says nothing of a step without


class Correction(NamedTuple):
    unseen: int = 0  # in use at the point, beyond the ledger's count
    rise: int = 0  # how much further than estimated the memory then rose
    is_first: bool = False  # from a step at the floor, which also pays for lazy set-up


def _grown(found: Correction, ratio: float) -> Correction:
    """The most that it can be on a batch `ratio` times as large."""
    growth = ratio**2  # a mask or a pairwise loss grows so
    return Correction(int(growth * found.unseen), max(found.rise, int(growth * found.rise)))


class Corrections:
    def __init__(self) -> None:
        self._sizes: dict[
            Junction, list[int]
        ] = {}  # of the block inputs that were measured, in order
        self._found: dict[tuple[Junction, int], Correction] = {}
        self._most_unseen = 0, 1  # and at which size

    def most_unseen(self, size: int) -> int:
        """At any point, as when a loop holds gradients from one backward to the next."""
        nbytes, then = self._most_unseen
        return nbytes * max(size, then) // then

    def look_up(self, point: Junction, size: int) -> tuple[Correction | None, bool]:
        """A safe correction if there is one, and whether it is close enough not to measure."""
        sizes = self._sizes.get(point, ())
        if (place := bisect.bisect_left(sizes, size)) < len(sizes):
            found = self._found[point, sizes[place]]
            return found, sizes[place] <= _NEAR * size and not found.is_first
        if not sizes or size > _FURTHEST * sizes[-1]:
            return None, False
        return _grown(self._found[point, sizes[-1]], size / sizes[-1]), False

    def learn(self, point: Junction, size: int, new: Correction) -> None:
        """The worst case stands, since a loss may be large only now and then."""
        self._most_unseen = max(self._most_unseen, (new.unseen, max(size, 1)))
        sizes = self._sizes.setdefault(point, [])
        place = bisect.bisect_left(sizes, size)
        if place < len(sizes) and sizes[place] <= _NEAR * size:
            # It will stand for that larger batch, which took no more than was measured on it.
            most, then = _grown(new, sizes[place] / max(size, 1)), self._found[point, sizes[place]]
            unseen = max(new.unseen, min(most.unseen, then.unseen))
            new = new._replace(unseen=unseen, rise=max(new.rise, min(most.rise, then.rise)))
            size = sizes[place]
        else:
            sizes.insert(place, size)
        old = self._found.get((point, size))
        if old is not None and not old.is_first:
            unseen = max(old.unseen, new.unseen)
            new = Correction(unseen, max(old.unseen + old.rise, new.unseen + new.rise) - unseen)
        self._found[point, size] = new._replace(is_first=new.is_first and old is None)
