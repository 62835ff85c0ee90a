"""The control loop between the gauge and the ledger, for one step.

A *junction* is a point where the ledger can act: before and after a block, before the loss, and as
a block's backward begins. At each, the step reads the gauge, learns how far the last interval went
beyond its estimate, and reserves what the next one took beyond its own on earlier steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from relight.budget.books import Books
from relight.budget.corrections import Bound, Junction, LateWork, Sample
from relight.budget.ledger import Ledger
from relight.compat import allocations, private
from relight.compat.devices import Card, device_of
from relight.values.kinds import tensors_in
from relight.values.weights import is_weight

FORWARD, OUTSIDE_BLOCKS, LOSS, BACKWARD = "forward", "outside", "loss", "backward"

_ANY_BACKWARD = Junction("any backward")
_SAVED_BY_THE_LOSS = Junction("saved by the loss")
_MOST_TURNS = 15
_SURPRISE = 0.01  # of the budget
_MUCH_LARGER = 1.15  # a run is sized by its largest batch, so that one is measured
_BACKWARD_OF_A_LOSS = 4  # times what its forward has left in use, at the most
_DOUBT = 0.04  # of the budget may go unused for want of a measurement
_LEAST_LOOKED_AT = 2**14  # bytes of a block's input; below, a walk through the loss's graph shows
_NEARLY = 1.05  # so that a need which is measured a little low still counts its last piece
_MOST_PIECES = 8


@dataclass(slots=True)
class _Interval:
    junction: Junction
    size: int
    unseen: int
    expected: int  # beyond the ledger's count and the estimate
    booked: int  # that count and estimate
    gradients: int  # that the step had made when it began
    is_followed: bool
    learns: bool
    excess: int = 0  # the most that was found beyond `booked`

    @property
    def most(self) -> int:
        return self.booked + self.expected


class Intervals:
    def __init__(self, books: Books, ledger: Ledger, budget: int, items: int) -> None:
        """The step begins with a tensor of so many `items`."""
        self._books, self._ledger, self._gauge = books, ledger, ledger.gauge
        self._log, self._budget, self._items = books.logbook.last, budget, items
        lessons, trained = books.lessons, books.inventory.trained()
        self.known, self._device = lessons.by_device[ledger.device], device_of(ledger.device)
        self._turns: dict[tuple[str, str], int] = {}
        self._sizes: dict[str, int] = {}
        self._late_bytes: dict[object, int] = {}
        self._interval: _Interval | None = None
        self._unread: _Interval | None = None  # the one before, if that ended with no reading
        self._most_outside = self._for_the_loss = 0
        self._last_block = 0, 0  # the size of its input, and the first node after it
        self.highest, self.highest_at, self.highest_with_gradients = 0, Junction(""), 0
        self.is_new = False  # it has met a junction that was never measured
        self.makes_gradients = all(each.grad is None for each in trained if each.is_leaf)
        self.gradient_room = self.room = self._room_of(len(trained))  # at first, and by now
        is_room_unknown = self.makes_gradients and ledger.device not in lessons.gradients
        # Whether the gauge follows it from its start.
        self.is_whole = lessons.steps_to_follow > 0 or is_room_unknown or self._expects_doubt()
        if self.is_whole:
            self._follow()

    def _room_of(self, weights: int) -> int:
        """Gives the bytes of the gradients still to come. None are, in an engine's buffer."""
        known = self._books.lessons.gradients.get(self._ledger.device)
        if known is None or not self.makes_gradients or known.weights != weights:
            return 0
        if any(each() is not None for each in known.storages):
            return 0
        known.storages.clear()
        return known.nbytes

    def _expects_doubt(self) -> bool:
        """Whether this step will need measuring, judging by the size of its first tensor."""
        if not (size := round(self._items * self.known.bytes_per_item)):
            return False
        first = Junction(FORWARD, self.known.first_block, makes_gradients=self.makes_gradients)
        fits = self.known.fits
        kinds = [
            first._replace(tiles=tiles, makes_gradients=makes)
            for tiles in (False, True)
            for makes in (False, True)
        ]
        if size > _MUCH_LARGER * max([fits[x].largest for x in kinds if x in fits], default=0):
            return True
        bounds = self.known.look_up(first, size), self._late(self.known.first_block, size)
        return any(each and self._is_worth_measuring(each) for each in bounds)

    def _is_worth_measuring(self, bound: Bound) -> bool:
        """Whether following this step pays. On a card, it costs more than a bound can gain."""
        return not self._device.is_card and 0 < _DOUBT * self._budget < bound.doubt

    def _follow(self) -> None:
        self._gauge.follows = True
        self._gauge.trifle = max(self.known.input_bytes // 4, 1)
        self._gauge.resume()

    # What earlier steps have shown.

    def most_unseen(self, size: int) -> int:
        return self.known.most_unseen(size)

    def beside_a_backward(self, size: int) -> int | None:
        """Gives the most that any block's backward has taken beyond its estimate."""
        found = self.known.look_up(_ANY_BACKWARD, size)
        return found and max(found.unseen, self.most_unseen(size))

    def late_bytes(self, name: str, size: int) -> int:
        """Gives the bytes to leave for the largest work outside the blocks, such as the loss."""
        late = self.known.late_work
        key = late and late.sizes.get(name), size
        if self._gauge.follows or key not in self._late_bytes:
            found = self._late(name, size)
            self._late_bytes[key] = max(0, found.rise) if found else 0
        return self._late_bytes[key]

    def _late(self, name: str, size: int) -> Bound | None:
        if (late := self.known.late_work) is None or not (then := late.sizes.get(name)):
            return None
        junction = late.junction._replace(makes_gradients=self.makes_gradients)
        return self.known.look_up(junction, late.size * size // then)

    # Junctions.

    def arrive(
        self,
        phase: str,
        name: str,
        size: int,
        may_tile: bool = False,
        learns: bool = True,
        is_brief: bool = False,
    ) -> None:
        """Ends one interval and begins the next, at a block whose input has that `size`.

        Reading a card's counters takes as long as ten calls, so a brief interval does without.
        """
        ledger, gauge, has_counters = self._ledger, self._gauge, self._device.is_card
        unseen = (ledger.end_interval or self.end)(not is_brief)
        turn = self._turns.get((phase, name), 0)
        self._turns[phase, name] = turn + 1
        forwards = self._turns.get((FORWARD, name), 0) if phase is BACKWARD else 0
        tiles, makes = may_tile or self._log.is_tiled, self.makes_gradients
        turn, forwards = min(turn, _MOST_TURNS), min(forwards, _MOST_TURNS)
        junction = Junction(phase, name, turn, forwards, tiles, makes, ledger.has_made_graph)
        if (found := self.known.look_up(junction, size)) is None and learns:
            self.is_new, self._books.lessons.steps_to_follow = True, 2
        # The gauge cannot see what plain blocks free in their backward, so a bound stands then.
        is_in_doubt = found is None or (self._is_worth_measuring(found) and not ledger.plain_bytes)
        if is_in_doubt and not gauge.follows and phase is not BACKWARD:
            self.is_whole = len(self._sizes) <= 1 and has_counters and phase is FORWARD
            self._follow()
        found = found or Bound()
        if self.gradient_room:
            unknown = (self.gradient_room if ledger.backward_seen else 0,)
            self.room = self.gradient_room - self.known.gradients.get(junction, unknown)[0]
        # The gauge may show what is in use now. Otherwise that is as it was on earlier steps.
        if not (self.is_whole or (has_counters and phase is not BACKWARD and not is_brief)):
            unseen = max(unseen, found.unseen)
        ledger.unseen = max(0, unseen + found.rise)
        gradients, counted = gauge.gradient_bytes, ledger.counted
        self._interval = _Interval(
            junction, size, unseen, ledger.unseen, counted, gradients, gauge.follows, learns
        )
        ledger.end_interval, ledger.after_block = self.end, phase is not FORWARD

    def pass_by(self, name: str, phase: str) -> None:
        """Counts a junction that is left out, so that later turns keep their numbers."""
        self._turns[phase, name] = self._turns.get((phase, name), 0) + 1

    def block_begins(self, name: str, size: int, may_tile: bool) -> None:
        if not self._sizes:
            self.known.input_bytes, self.known.first_block = size, name
            self.known.bytes_per_item = size / self._items if self._items else 0.0
        self._sizes[name] = size
        self.arrive(FORWARD, name, size, may_tile)
        if self._gauge.follows:
            self._gauge.trifle = 0  # a block may make any number of small calls
            self._gauge.resume()

    def block_ends(self, name: str, size: int, is_last: bool) -> None:
        self._sizes[name] = size
        self.arrive(OUTSIDE_BLOCKS, name, size, is_brief=not is_last)
        self._gauge.trifle = max(size // 4, 1)
        if self._device.is_card or size >= _LEAST_LOOKED_AT:
            self._last_block = size, private.next_node_number()
            self._gauge.before_backward = self._look_at_the_loss

    @property
    def rise(self) -> int:
        """How far the present interval has been seen to go beyond its estimate."""
        return self._interval.expected - self._interval.unseen if self._interval else 0

    def book(self, need: float) -> None:
        """Notes that the present interval is estimated to take `need` beyond the ledger."""
        if (interval := self._interval) is not None:
            interval.booked = int(self._ledger.counted + need)
            interval.excess = max(0, int(interval.unseen - need))

    def book_afterwards(self, more: int) -> None:
        """Raises the interval's estimate, for a block whose need is known only once it has run."""
        if self._interval is not None:
            self._interval.booked += more

    def runs_plainly(self) -> None:
        """Learns nothing from this interval: a plain block says nothing of a tape's estimate."""
        if self._interval is not None:
            self._interval.learns = False

    def _look_at_the_loss(self, roots: Sequence[Any]) -> None:
        """Makes more room as backward begins, if the card may have none for the loss's part."""
        ledger, gauge, (size, _) = self._ledger, self._gauge, self._last_block
        held: list[Tensor] = []
        ledger.tidy_after_retry()
        with private.without_torch_function():
            if self._device.is_card:
                nbytes = gauge.in_use_beside(ledger.counted)
            else:  # no counters, so what autograd holds after the last block stands in for them
                by_storage = {x.untyped_storage(): x for x in self._saved_by_the_loss(roots)}
                held = [x for key, x in by_storage.items() if not ledger.counts(key) and x.is_cpu]
                nbytes = sum(each.untyped_storage().nbytes() for each in held)
            known = self.known.look_up(_SAVED_BY_THE_LOSS, size)
            is_surprise = known is not None and nbytes > known.unseen + self._surprise(nbytes)
            if is_surprise and not gauge.follows:
                self._books.lessons.steps_to_follow, gauge.follows = 2, True
                gauge.follow_from_here(held, nbytes)
            # Nothing can make one of torch's own backward kernels again, if it runs out of memory.
            is_new = is_surprise or known is None
            need = _BACKWARD_OF_A_LOSS * nbytes if is_new else ledger.unseen - nbytes
            self._for_the_loss = need
            if not self._device.has_room(need) and (is_new or self._holes_prevent(roots)):
                self.end_early()
                ledger.give_up_all() if is_new else ledger.relieve()
                self.book(0)
        if gauge.follows:
            self.known.fits[_SAVED_BY_THE_LOSS].learn(Sample(size, nbytes))

    def look_again(self, roots: Sequence[Any]) -> None:
        """Makes the same room as a further backward begins. The last one may have filled it."""
        with private.without_torch_function():
            if not self._device.has_room(self._for_the_loss) and self._holes_prevent(roots):
                self._ledger.give_up_all()

    def _saved_by_the_loss(self, roots: Sequence[Any]) -> list[Tensor]:
        tensors = [each for each in roots if type(each) is Tensor]
        saved = tensors_in(private.saved_on_the_way_to(tensors, self._last_block[1]))
        return [each for each in saved if not is_weight(each)]

    def _holes_prevent(self, roots: Sequence[Any]) -> bool:
        """Whether the allocator's holes are too small for the loss's gradients, found by trying.

        Each is as large as the largest tensor that the loss has saved.
        """
        assert isinstance(self._device, Card)
        saved, need = self._saved_by_the_loss(roots), self._for_the_loss
        piece = max(need // _MOST_PIECES, 1, *[each.nbytes for each in saved])
        with allocations.hidden(True):
            return not self._device.can_allocate([piece] * int(_NEARLY * need / piece))

    def _surprise(self, beside: int = 0) -> float:
        """Gives the excess that counts as a surprise. A card's counters also show rounding."""
        more = self._device.is_card * _SURPRISE * 10 * (beside + self._ledger.plain_bytes)
        return _SURPRISE * (self._budget or math.inf) + more

    # Learning.

    def end_early(self) -> None:
        """Learns from the present interval so far. It goes on, from what is in use by then."""
        interval = self._interval
        (self._ledger.end_interval or self.end)(True)
        self._interval = interval

    def end(self, with_counters: bool = True) -> int:
        """Reads the gauge and learns from it. Gives what is in use beyond the ledger's count."""
        ledger, gauge, interval, self._interval = self._ledger, self._gauge, self._interval, None
        with_counters = self._device.is_card and with_counters and not ledger.backward_seen
        unread, self._unread = self._unread, None
        if not (gauge.follows or with_counters):
            self._unread = interval if self._device.is_card and not ledger.backward_seen else None
            return 0
        if unread and interval and unread.most > interval.most:
            interval = unread  # the peak is of both, and more likely that one's
        if ledger.backward_seen:
            gauge.leave_out_gradients(self._books.inventory.trained(), ledger)
        unseen, high = gauge.read(ledger.counted)
        self.note_high(high, interval)
        if interval is None or not interval.learns:
            return unseen
        interval.excess = max(interval.excess, high - interval.gradients - interval.booked)
        is_surprise = interval.excess > interval.expected + self._surprise()
        if is_surprise and not (gauge.follows or self._device.is_card):  # whose counters suffice
            self._books.lessons.steps_to_follow = 2
        if interval.is_followed or is_surprise:
            self._learn(interval)
        return unseen

    def note_high(self, high: int, interval: _Interval | None = None) -> None:
        self.highest_with_gradients = max(self.highest_with_gradients, high)
        if high - self._gauge.gradient_bytes > self.highest:
            self.highest = high - self._gauge.gradient_bytes
            self.highest_at = interval.junction if interval else self.highest_at

    def _learn(self, interval: _Interval) -> None:
        junction, size, corrections = interval.junction, interval.size, self.known
        is_first, rise, gauge = self.is_new, interval.excess - interval.unseen, self._gauge
        if is_first or not self.is_whole:  # estimates have more to spare, or the gauge saw less
            rise = max(rise, 0)
        corrections.learn(junction, Sample(size, interval.unseen, rise, is_first))
        if self.makes_gradients and self.is_whole:
            corrections.gradients[junction] = interval.gradients, gauge.gradient_bytes
        if junction.phase is BACKWARD:
            for entry in self._log.entries:
                if entry.name == junction.name and entry.beside is not None:
                    entry.beside = max(entry.beside, interval.excess - self.room)
            own = gauge.gradient_bytes - interval.gradients
            beyond = Sample(size, max(0, interval.unseen + rise - own), 0, is_first)
            corrections.fits[_ANY_BACKWARD].learn(beyond)
        # A surprise is learnt by itself, so it must be compared with what other steps have shown.
        known = 0 if interval.is_followed else self.late_bytes(junction.name, size)
        if junction.phase is OUTSIDE_BLOCKS and rise > max(known, self._most_outside):
            self._most_outside = rise
            self._log.head_bytes = max(self._log.head_bytes, rise)
            self.known.late_work = LateWork(junction, size, dict(self._sizes))
