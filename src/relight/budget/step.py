"""One model's step on one device: where it has got to, and the limit that it makes room under."""

import math
from collections import Counter
from weakref import WeakSet

import torch
from torch import Tensor

from relight.budget import messages, policy, rescue
from relight.budget.books import Books
from relight.budget.corrections import Junction
from relight.budget.gauge import can_follow
from relight.budget.intervals import BACKWARD, OUTSIDE_BLOCKS, Intervals
from relight.budget.ledger import Ledger
from relight.budget.log import BlockLog
from relight.budget.offload import LEAST_BYTES, Holder
from relight.budget.policy import Memory
from relight.budget.verdict import Verdict
from relight.compat import allocations, private
from relight.compat.devices import LEAST_BYTES_TO_MEASURE, Card, Stopwatch, device_of
from relight.errors import add_note, is_out_of_memory
from relight.ir.graph import Graph
from relight.replay.tape import Tape
from relight.trace.request import Casts
from relight.values import checks
from relight.values.host import start_back

_WORTH_WATCHING = 0.2  # of the card's free memory, if the step holds that much in backward


class Step:
    def __init__(self, books: Books, ledger: Ledger, budget: int, items: int) -> None:
        self.books, self.ledger, self.device = books, ledger, device_of(ledger.device)
        self.number, self.log = ledger.step, books.logbook.last
        self.budget = self.log.budget = budget
        self.blocks_run = 0
        self.casts: Casts | None = None  # what its blocks wish, once one has run under autocast
        self.audited: Counter[Graph] = Counter()
        self.audited_tapes: WeakSet[Tape] = WeakSet()
        self._has_host = ledger.shipping.allow(books.options.offload)
        self.offloads = False  # until a block is large enough for that
        ledger.shipping.audits = checks.is_due(self.log.number)
        if self._has_host and (watch := books.logbook.before.stopwatch):
            ledger.shipping.keep_pace_with(watch)
        self._free = self.device.free_bytes() if isinstance(self.device, Card) else 0
        self._turn, self._stopwatch = 0.0, Stopwatch(self.device)
        self._stopwatch.mark("begins")
        self._has_met_holes = False  # and has given up all for them
        self._reviewing = -1  # the backward that ends with a verdict
        self.intervals = Intervals(books, ledger, budget, items)
        self._verdict = Verdict(books, ledger, self.intervals, budget)

    def present(self) -> "Step":
        """Gives this step, or the later one in which its backward runs, as in a pipeline."""
        step: Step = self.books.steps.get(self.ledger.device, self)
        return step if step.ledger is self.ledger else self

    @property
    def limit(self) -> float:
        """Gives the ledger's limit now, with the room of gradients that do not exist yet.

        What has never been measured runs at the floor, unless a failed allocation would be all
        that came of a misjudgement.
        """
        intervals, budget = self.intervals, max(self.budget, self.intervals.known.unavoidable)
        if intervals.is_new and self.offloads and self.books.options.budget == "auto":
            budget //= 2
        elif intervals.is_new or not (self.device.is_card or can_follow()):
            self.log.is_careful, budget = True, 0
        return budget and policy.limit_of(budget, self.ledger.ceiling, intervals.room)

    @property
    def backward_limit(self) -> float:
        """Gives backward's limit. Below the floor that is the step's peak, not the budget."""
        # The estimate of that peak may be too high, even for the card, which a measurement shows.
        measured = self.books.logbook.measured.peak or self.intervals.highest
        peak = min(self.log.peak, measured or self.log.peak)
        return max(self.limit, peak + self.intervals.room)

    @property
    def beside(self) -> int:
        """What the present interval adds to a peak, besides the blocks' own memory."""
        return self.ledger.unseen - self.intervals.room

    @property
    def memory(self) -> Memory:
        return Memory(self.ledger.used, self.limit)

    def is_tight(self, more: float) -> bool:
        """Whether so many more bytes would bring the card itself near to full."""
        return self.device.is_card and 2 * (self.ledger.used + more) > self._free

    def may_tile(self, size: int) -> bool:
        """Whether a block with an input of that size may be tiled."""
        options, is_near = self.books.options, 2 * policy.first_run_need(size) > self._free
        is_needed = self.device.is_card and (is_near or self.log.is_tiled)
        return options.tile or (is_needed and options.may_resort_to("tile"))

    # Its course.

    @property
    def block_count(self) -> int:
        """Counts the blocks on this step's device."""
        return self.books.blocks_on(self.ledger.device) or 1

    def blocks_to_come(self) -> int:
        """Counts the blocks that are still to run in this forward."""
        return -self.blocks_run % self.block_count

    def forwards(self) -> int:
        """Counts the forwards that have begun in this step."""
        return -(-self.blocks_run // self.block_count)

    def later_blocks(self) -> int:
        """Counts the blocks of the further forwards that earlier steps have had."""
        return max(0, self.books.lessons.most_forwards - self.forwards()) * self.block_count

    def takes_turn(self, share: float) -> bool:
        """True for that share of the calls, evenly spread."""
        is_turn = self._turn + share >= 0.5
        self._turn += share - is_turn
        return is_turn

    def gradients_after(self, name: str) -> int:
        """Gives the bytes of new gradients that exist by the end of this block's backward."""
        room, junction = self.intervals.gradient_room, Junction(BACKWARD, name, 0, 1, False, True)
        return room and self.intervals.known.gradients.get(junction, (0, room))[1]

    def expect(self, size: int) -> None:
        """Turns offloading on if the next block's input, of that size, is worth sending."""
        self.offloads |= self._has_host and size >= LEAST_BYTES

    def block_begins(self, name: str, size: int, may_tile: bool = False) -> None:
        self.books.lessons.most_forwards = max(self.books.lessons.most_forwards, self.forwards())
        if size >= LEAST_BYTES_TO_MEASURE:
            with allocations.hidden(True):  # the gauge would slow the calls that are timed
                self.device.measure_rates()
        self.intervals.block_begins(name, size, may_tile)

    def block_ends(self, name: str, size: int) -> None:
        """Makes room for the interval that follows."""
        ledger, intervals, to_come = self.ledger, self.intervals, self.blocks_to_come()
        ledger.shipping.block_ends()
        if not to_come:
            self._stopwatch.mark("head")
        intervals.block_ends(name, size, is_last=not to_come)
        if not self.offloads:  # what went only before the loss would leave holes too small for it
            ledger.evict(intervals.late_bytes(name, size) - intervals.rise, self.limit)
        # Until a step has shown that weights stay, leave a swapper its turn before relying on them.
        self.make_room(0, drops_inputs=self.log.number > 1 or not to_come)
        self.log.head_bytes = max(self.log.head_bytes, intervals.rise)
        self.log.beside_head = self.beside - intervals.rise

    def pass_begins(self) -> None:
        """Begins an interval for a pass without gradients, apart from the loss's."""
        size = self.log.entries[-1].input_bytes
        self.intervals.arrive(OUTSIDE_BLOCKS, "a pass without gradients", size)
        self.log.head_bytes = max(self.log.head_bytes, self.intervals.rise)
        self.make_room(0)

    def backward_begins(self) -> None:
        if not self.log.had_backward:
            self._stopwatch.mark("backward")
        self.ledger.backward_seen = self.log.had_backward = True
        if self.audited_tapes:
            if not all(tape.weights_have_stayed() for tape in self.audited_tapes):
                self.books.lessons.weights_move = True
            self.audited_tapes.clear()
        if self._reviewing != (backward := private.backward_id()) and backward >= 0:
            self._reviewing, self.ledger.gauge.before_backward = backward, self.intervals.look_again
            self.books.lessons.is_irregular |= private.backward_keeps_graph()
            # With create_graph, the work on its result belongs to the step too.
            self.ledger.gauge.goes_on = torch.is_grad_enabled()
            self.ledger.has_made_graph |= torch.is_grad_enabled()
            private.after_backward(self._review)

    def _review(self) -> None:
        self.ledger.has_made_graph &= self.ledger.gauge.goes_on
        if self.ledger.step == self.number:
            with private.without_torch_function():
                self._stopwatch.mark("ends")
                self.log.stopwatch = self._stopwatch
                self.log.link_rate = 1 / self.ledger.shipping.price()
                self._verdict.give()

    # Making room.

    def make_room(self, need: float, drops_inputs: bool = True) -> None:
        """Frees memory for an allocation that will be made whether it fits or not."""
        ledger, limit = self.ledger, self.limit
        if self.offloads and ledger.used + need > limit:
            # Below the floor, to wait for the link would not lower the peak that backward sets.
            ledger.evict(need, limit, ledger.shipping.price() / 2)
            limit = max(limit, self.backward_limit * ledger.backward_seen, self.log.least_peak)
        (ledger.clear_out if drops_inputs else ledger.evict)(need, limit)
        ledger.peak = max(ledger.peak, int(ledger.used + need))
        self.log.peak = max(self.log.peak, int(ledger.used + need - self.intervals.room))
        self.intervals.book(need)

    def bring_back(self, holder: Holder) -> None:
        """Fetches what `holder` has offloaded, as its backward begins."""
        self.ledger.shipping.backward_reaches(holder)
        away = [each for each in holder.copies() if each.on_device is None]
        if away:
            self.ledger.evict(sum(each.nbytes for each in away), self.backward_limit)
            try:
                start_back(away)
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.out_of_memory(error)):
                    raise
                start_back(away)

    def fetch_ahead(self, need: float) -> None:
        """Fetches offloaded values early, leaving room for a backward that takes `need`."""
        ledger, before, limit = self.ledger, self.ledger.counted, self.backward_limit
        # Blocks differ in their work, and nothing can repeat a backward kernel that lacks memory.
        margin = max(need, limit - min(self._free, ledger.ceiling) / 2)
        ledger.shipping.fetch_ahead(limit - ledger.used - need, margin)
        self.intervals.book_afterwards(ledger.counted - before)

    def mind_holes(self, need: float, block: BlockLog) -> None:
        """Gives up all that the step holds, if the allocator's holes cannot take a backward's work.

        They can add up to a third of the card, and be too small for its largest value. Changing
        `max_split_size_mb` now is no cure: torch would then free segments that are in use.
        """
        card, ledger = self.device, self.ledger
        if self._has_met_holes or not (isinstance(card, Card) and self.is_tight(need)):
            return
        largest = block.profile().largest_bytes
        # One more, since a small gradient will be cut from the place of a large one.
        count = 1 + math.ceil((need + ledger.unseen) / (largest or math.inf))
        if not card.has_places(count, largest):
            self._has_met_holes = True
            before = ledger.counted
            ledger.relieve()
            self.intervals.book_afterwards(ledger.counted - before)

    def stand_by(self) -> None:
        """Gets ready to make room for any call outside a tape that runs out of memory."""
        if self.device.is_card:
            is_full = self.ledger.counted > _WORTH_WATCHING * self._free
            rescue.stand_by(self.out_of_memory, self.ledger.waiting, is_full)

    def out_of_memory(self, error: BaseException, freed: bool = False) -> bool:
        """Whether memory was freed, here or by the caller, so that a call is worth another try."""
        books, ledger = self.books, self.ledger
        before = ledger.counted
        with private.without_torch_function():
            freed = ledger.relieve() or freed
        self.intervals.book_afterwards(ledger.counted - before)
        if freed:
            books.warner.once("memory", messages.allocation_failed(ledger.ceiling))
        elif not any("relight" in note for note in getattr(error, "__notes__", ())):
            weights = sum(p.nbytes for p in books.inventory.parameters() if type(p.data) is Tensor)
            advice = messages.advice(self.log, books.options, self.device.is_card)
            add_note(error, messages.no_fit(self.log, weights, ledger.used, advice))
        return freed
