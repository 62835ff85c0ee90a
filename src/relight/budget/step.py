"""One model's step on one device: the control loop between the gauge and the ledger.

At each junction, the step reads the gauge, learns how far the last interval went beyond its
estimate, and reserves what the next one took beyond its own on earlier steps. At a junction that
has never been measured it goes to the floor, which is always safe.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import ReferenceType, WeakSet

import torch
from torch import Tensor

from relight.budget import messages, policy
from relight.budget.corrections import Bound, Junction, Sample
from relight.budget.gauge import can_follow
from relight.budget.inventory import Inventory
from relight.budget.ledger import Ledger
from relight.budget.lessons import DeviceLessons, Gradients, LateWork, Lessons
from relight.budget.log import Logbook
from relight.budget.options import Options
from relight.budget.policy import Memory
from relight.compat import private
from relight.errors import Warner, add_note
from relight.ir.graph import Graph
from relight.replay.tape import Tape
from relight.trace.request import Casts
from relight.values.kinds import tensors_in
from relight.values.weights import is_weight

FORWARD, OUTSIDE_BLOCKS, LOSS, BACKWARD = "forward", "outside", "loss", "backward"

_ANY_BACKWARD = Junction("any backward")
_SAVED_BY_THE_LOSS = Junction("saved by the loss")
_MOST_TURNS = 15
_SURPRISE = 0.01  # of the budget
_MUCH_LARGER = 1.15  # a run is sized by its largest batch, so that one is measured


@dataclass(slots=True)
class Books:
    """What the steps of one model share."""

    options: Options
    inventory: Inventory
    lessons: Lessons
    logbook: Logbook
    warner: Warner
    block_count: int = 0
    steps: dict[torch.device, "Step"] = field(default_factory=dict)  # the present ones
    devices: dict[str, torch.device] = field(default_factory=dict)  # where each block last ran
    _counts: Counter[torch.device] = field(default_factory=Counter)

    def runs_on(self, name: str, device: torch.device) -> None:
        if self.devices.get(name) != device:
            self.devices[name] = device
            self._counts = Counter(self.devices.values())

    def blocks_on(self, device: torch.device) -> int:
        """Under `device_map`, each card has some. One that has not run yet may be anywhere."""
        if len(self._counts) < 2:
            return self.block_count
        return self.block_count - len(self.devices) + self._counts[device]


@dataclass(slots=True)
class _Interval:
    junction: Junction
    size: int
    unseen: int
    expected: int  # beyond the ledger's count and the estimate
    booked: int  # that count and estimate
    gradients: int  # that the step had made when it began
    is_followed: bool
    excess: int = 0  # the most that was found beyond `booked`


class Step:
    def __init__(self, books: Books, ledger: Ledger, budget: int, items: int) -> None:
        self.books, self.ledger, self.gauge = books, ledger, ledger.gauge
        self.number, self.log, lessons = ledger.step, books.logbook.last, books.lessons
        self.budget = self.log.budget = budget
        self.blocks_run = 0
        self.casts: Casts | None = None  # what its blocks wish, once one has run under autocast
        self.aims: dict[object, int] = {}  # the highest rung that like blocks aim at
        self.audited: Counter[Graph] = Counter()
        self.last_offloaded: ReferenceType[Tape] | None = None
        self.audited_tapes: WeakSet[Tape] = WeakSet()
        self._known = lessons.by_device.get(ledger.device) or DeviceLessons()
        lessons.by_device[ledger.device], self._corrections = self._known, self._known.corrections
        self._has_counters = ledger.device.type == "cuda"
        self._items = items
        self._turns: dict[tuple[str, str], int] = {}
        self._sizes: dict[str, int] = {}
        self._late_bytes: dict[object, int] = {}
        self._interval: _Interval | None = None
        self._highest, self._highest_at, self._most_outside = 0, Junction(""), 0
        self._highest_with_gradients = 0
        self._reviewing, self._is_over = -1, False
        self._last_block = 0, 0  # the size of its input, and the first node after it
        trained = books.inventory.trained()
        self._makes_gradients = all(each.grad is None for each in trained if each.is_leaf)
        self.gradient_room = self._room = self._room_of(len(trained))
        # Followed from its start.
        is_room_unknown = self._makes_gradients and ledger.device not in lessons.gradients
        self._is_whole = lessons.steps_to_follow > 0 or is_room_unknown or self._expects_doubt()
        if self._is_whole:
            self._follow()

    def _room_of(self, weights: int) -> int:
        """Gradients that do not exist yet. Those that lie in an engine's buffer always do."""
        known = self.books.lessons.gradients.get(self.ledger.device)
        if known is None or not self._makes_gradients or known.weights != weights:
            return 0
        if any(each() is not None for each in known.storages):
            return 0
        known.storages.clear()
        return known.nbytes

    def _expects_doubt(self) -> bool:
        """The size of the batch is not known yet, but what the step began with foretells it."""
        if not (size := round(self._items * self._known.bytes_per_item)):
            return False
        first = Junction(FORWARD, self._known.first_block, makes_gradients=self._makes_gradients)
        kinds = [
            first._replace(tiles=tiles, makes_gradients=makes)
            for tiles in (False, True)
            for makes in (False, True)
        ]
        if size > _MUCH_LARGER * max(map(self._corrections.largest, kinds)):
            return True
        bounds = self._corrections.look_up(first, size), self._late(self._known.first_block, size)
        return any(each and policy.is_worth_measuring(each.doubt, self.budget) for each in bounds)

    def present(self) -> "Step":
        """This step, or a later one in which a backward of this one runs, as in a pipeline."""
        step = self.books.steps.get(self.ledger.device, self)
        return step if step.ledger is self.ledger else self

    @property
    def limit(self) -> float:
        """For the ledger, now. The gradients that are still to come leave their room to it."""
        if self.log.is_careful or not (budget := max(self.budget, self._known.unavoidable)):
            return 0
        return policy.limit_of(budget, self.ledger.ceiling, self._room)

    @property
    def beside(self) -> int:
        """What the present interval adds to a peak, besides the blocks' own memory."""
        return self.ledger.unseen - self._room

    @property
    def memory(self) -> Memory:
        return Memory(self.ledger.used, self.limit)

    @property
    def backward_limit(self) -> float:
        measured = self.books.logbook.measured.peak
        estimated = self.log.peak + self._room
        return policy.backward_limit(self.memory, estimated, measured and measured + self._room)

    @property
    def block_count(self) -> int:
        """On this device."""
        return self.books.blocks_on(self.ledger.device) or 1

    def blocks_to_come(self) -> int:
        """In this forward."""
        return -self.blocks_run % self.block_count

    def forwards(self) -> int:
        """How many have begun."""
        return -(-self.blocks_run // self.block_count)

    def later_blocks(self) -> int:
        """In the forwards that earlier steps have had after this one."""
        return max(0, self.books.lessons.most_forwards - self.forwards()) * self.block_count

    def most_unseen(self, size: int) -> int:
        return self._corrections.most_unseen(size)

    def beside_a_backward(self, size: int) -> int | None:
        """The most that any block's has taken beyond its estimate."""
        found = self._corrections.look_up(_ANY_BACKWARD, size)
        return found and max(found.unseen, self.most_unseen(size))

    def gradients_after(self, name: str) -> int:
        """How much of their room they take again by the end of this block's backward."""
        if not self.gradient_room:
            return 0
        junction = Junction(BACKWARD, name, 0, 1, False, True)
        return self._corrections.gradients.get(junction, (0, self.gradient_room))[1]

    def make_room(self, need: float, drops_inputs: bool = True) -> None:
        ledger = self.ledger
        if self.last_offloaded and not (ledger.backward_seen or ledger.evict(need, self.limit)):
            self.let_shipment_go()
        ledger.make_room(need, self.limit, drops_inputs)
        self.log.peak = max(self.log.peak, int(ledger.used + need - self._room))
        if (interval := self._interval) is not None:
            interval.booked = int(ledger.counted + need)
            interval.excess = max(0, int(interval.unseen - need))

    def let_shipment_go(self) -> None:
        """Frees what is on its way to the host. The device waits until that has arrived."""
        tape = self.last_offloaded and self.last_offloaded()
        for each in tape.store.on_host() if tape else ():
            each.settle()

    # The control loop.

    def arrive(self, phase: str, name: str, size: int, may_tile: bool = False) -> None:
        """`size` is that of the block's input, by which earlier measurements are looked up."""
        ledger, gauge, lessons = self.ledger, self.gauge, self.books.lessons
        # Reading CUDA's counters takes as long as ten calls, and the next block will do so.
        is_brief = phase is OUTSIDE_BLOCKS and self.blocks_to_come() > 0
        unseen = (ledger.end_interval or self._end_interval)(not is_brief)
        turn = self._turns.get((phase, name), 0)
        self._turns[phase, name] = turn + 1
        forwards = self._turns.get((FORWARD, name), 0) if phase is BACKWARD else 0
        junction = Junction(
            phase,
            name,
            min(turn, _MOST_TURNS),
            min(forwards, _MOST_TURNS),
            may_tile or self.log.is_tiled,
            self._makes_gradients,
        )
        if (found := self._corrections.look_up(junction, size)) is None:
            self.log.is_careful, lessons.steps_to_follow = True, 2
        # The gauge cannot see what plain blocks free in their backward, so a bound stands then.
        is_in_doubt = found is None or (
            policy.is_worth_measuring(found.doubt, self.budget) and not ledger.plain_bytes()
        )
        if is_in_doubt and not gauge.follows and phase is not BACKWARD:
            self._is_whole = self.blocks_run <= 1 and self._has_counters and phase is FORWARD
            self._follow()
        found = found or Bound()
        if self.gradient_room:
            unknown = (self.gradient_room if ledger.backward_seen else 0,)
            self._room = self.gradient_room - self._corrections.gradients.get(junction, unknown)[0]
        # The gauge may show what is in use now. Otherwise that is as it was on earlier steps.
        if not (self._is_whole or (self._has_counters and phase is not BACKWARD and not is_brief)):
            unseen = max(unseen, found.unseen)
        ledger.unseen = max(0, unseen + found.rise)
        self._interval = _Interval(
            junction,
            size,
            unseen,
            ledger.unseen,
            ledger.counted,
            gauge.gradient_bytes,
            gauge.follows,
        )
        ledger.end_interval, ledger.after_block = self._end_interval, phase is not FORWARD

    def block_begins(self, name: str, size: int, may_tile: bool = False) -> None:
        lessons = self.books.lessons
        if not self._sizes:
            self._known.input_bytes, self._known.first_block = size, name
            self._known.bytes_per_item = size / self._items if self._items else 0.0
        self._sizes[name] = size
        lessons.most_forwards = max(lessons.most_forwards, self.forwards())
        self.arrive(FORWARD, name, size, may_tile)
        if self.gauge.follows:
            self.gauge.trifle = 0  # a block may make any number of small calls
            self.gauge.resume()

    def book_afterwards(self, more: int) -> None:
        """For a block whose estimate is known only once it has been recorded."""
        if self._interval is not None:
            self._interval.booked += more

    def expects_more(self) -> bool:
        """Whether the present interval has been seen to rise beyond its estimate."""
        return self._interval is not None and self._interval.expected > self._interval.unseen

    def block_ends(self, name: str, size: int) -> None:
        """Makes room for the interval that follows, and already for the largest late one.

        Kept values that went only then would leave holes too small for that one's large tensors.
        """
        self._sizes[name] = size
        self.arrive(OUTSIDE_BLOCKS, name, size)
        interval, ledger, gauge = self._interval, self.ledger, self.gauge
        assert interval is not None
        ledger.evict(self.late_bytes(name, size) + interval.unseen - ledger.unseen, self.limit)
        # Until a step has shown that weights stay, leave a swapper its turn before relying on them.
        self.make_room(0, drops_inputs=self.log.number > 1 or not self.blocks_to_come())
        self.log.head_bytes = max(self.log.head_bytes, ledger.unseen - interval.unseen)
        self.log.beside_head = interval.unseen - self._room
        gauge.trifle = max(size // 4, 1)
        if policy.looks_at_every_loss(ledger.device.type, size):
            self._last_block = size, private.next_node_number()
            gauge.before_backward = self._look_at_the_loss

    def pass_begins(self) -> None:
        """What has gone for its sake must not be taken for room that the loss did not need."""
        self.arrive(OUTSIDE_BLOCKS, "a pass without gradients", self.log.entries[-1].input_bytes)
        assert self._interval is not None
        self.log.head_bytes = max(self.log.head_bytes, self.ledger.unseen - self._interval.unseen)
        self.make_room(0)

    def late_bytes(self, name: str, size: int) -> int:
        late = self._known.late_work
        key = late and late.sizes.get(name), size
        if self.gauge.follows or key not in self._late_bytes:
            found = self._late(name, size)
            self._late_bytes[key] = max(0, found.rise) if found else 0
        return self._late_bytes[key]

    def _late(self, name: str, size: int) -> Bound | None:
        if (late := self._known.late_work) is None or not (then := late.sizes.get(name)):
            return None
        junction = late.junction._replace(makes_gradients=self._makes_gradients)
        return self._corrections.look_up(junction, late.size * size // then)

    def _follow(self) -> None:
        self.gauge.follows = True
        self.gauge.trifle = max(self._known.input_bytes // 4, 1)
        self.gauge.resume()

    def _look_at_the_loss(self, roots: Sequence[Any]) -> None:
        """A CPU has no counters. What autograd holds after the last block stands in for them."""
        ledger, gauge, (size, since) = self.ledger, self.gauge, self._last_block
        ends = [each for each in roots if type(each) is Tensor]
        with private.without_torch_function():
            saved = tensors_in(private.saved_on_the_way_to(ends, since))
            held = {each.untyped_storage(): each for each in saved if not is_weight(each)}
            held = {key: x for key, x in held.items() if not ledger.counts(key) and x.is_cpu}
            nbytes = sum(each.nbytes() for each in held)
            known = self._corrections.look_up(_SAVED_BY_THE_LOSS, size)
            if not gauge.follows and known and nbytes > known.unseen + self._surprise():
                self.books.lessons.steps_to_follow, gauge.follows = 2, True
                for tensor in held.values():
                    gauge.note(tensor, is_new=True)
        if gauge.follows:
            self._corrections.fit(_SAVED_BY_THE_LOSS).learn(Sample(size, nbytes))

    def _surprise(self) -> float:
        return _SURPRISE * (self.budget or math.inf)

    def _end_interval(self, with_counters: bool = True) -> int:
        """Reads the gauge and learns from it. Gives what is in use beyond the ledger's count."""
        ledger, gauge, interval, self._interval = self.ledger, self.gauge, self._interval, None
        with_counters = self._has_counters and with_counters and not ledger.backward_seen
        if not (gauge.follows or with_counters):
            return 0
        if ledger.backward_seen:
            gauge.leave_out_gradients(self.books.inventory.trained(), ledger)
        unseen, high = gauge.read(ledger.counted, True)
        self._note_high(high, interval)
        if interval is None:
            return unseen
        interval.excess = max(interval.excess, high - interval.gradients - interval.booked)
        is_surprise = interval.excess > interval.expected + self._surprise()
        if is_surprise and not gauge.follows:
            self.books.lessons.steps_to_follow = 2
        if interval.is_followed or is_surprise:
            self._learn(interval)
        return unseen

    def _note_high(self, high: int, interval: _Interval | None) -> None:
        self._highest_with_gradients = max(self._highest_with_gradients, high)
        if high - self.gauge.gradient_bytes > self._highest:
            self._highest = high - self.gauge.gradient_bytes
            self._highest_at = interval.junction if interval else self._highest_at

    def _learn(self, interval: _Interval) -> None:
        junction, size, corrections = interval.junction, interval.size, self._corrections
        is_first, rise = self.log.is_careful, interval.excess - interval.unseen
        if is_first or not self._is_whole:  # estimates have more to spare, or the gauge saw less
            rise = max(rise, 0)
        corrections.learn(junction, Sample(size, interval.unseen, rise, is_first))
        if self._makes_gradients and self._is_whole:
            corrections.gradients[junction] = interval.gradients, self.gauge.gradient_bytes
        if junction.phase is BACKWARD:
            self._note_beside(junction.name, interval.excess - self._room)
            own = self.gauge.gradient_bytes - interval.gradients
            beyond = Sample(size, max(0, interval.unseen + rise - own), 0, is_first)
            corrections.fit(_ANY_BACKWARD).learn(beyond)
        if junction.phase is OUTSIDE_BLOCKS and rise > self._most_outside:
            self._most_outside = rise
            self.log.head_bytes = max(self.log.head_bytes, rise)
            self._known.late_work = LateWork(junction, size, dict(self._sizes))

    def _note_beside(self, name: str, nbytes: int) -> None:
        for entry in self.log.entries:
            if entry.name == name and entry.beside is not None:
                entry.beside = max(entry.beside, nbytes)

    # Backward, and the verdict after it.

    def backward_begins(self) -> None:
        self.ledger.backward_seen = self.log.had_backward = True
        if self.audited_tapes:
            if not all(tape.weights_have_stayed() for tape in self.audited_tapes):
                self.books.lessons.weights_move = True
            self.audited_tapes.clear()
        if self._reviewing != (backward := private.backward_id()) and backward >= 0:
            self._reviewing, self.gauge.before_backward = backward, None
            # With create_graph, the work on its result belongs to the step too.
            self.gauge.goes_on = torch.is_grad_enabled()
            private.after_backward(self._review)

    def _review(self) -> None:
        books, ledger, log, gauge = self.books, self.ledger, self.log, self.gauge
        if ledger.step != self.number:
            return
        if gauge.follows:
            books.inventory.look_again()  # an engine may have swapped the weights
            interval = self._interval
            (ledger.end_interval or self._end_interval)(True)
            self._interval = interval  # another backward may come, and goes on with this one
        elif self._has_counters:
            gauge.leave_out_gradients(books.inventory.trained(), ledger)
            self._note_high(gauge.read(ledger.counted, True).high, None)
        highest = self._beyond_gradients()
        if self._is_whole and can_follow():
            log.measured = highest
        if log.is_careful:
            log.peak = max(log.peak, highest)
            if (fullest := log.fullest()) and policy.is_set_outside(highest, fullest.beside or 0):
                self._known.unavoidable = max(self._known.unavoidable, highest)
        peak, like = log.measured, books.logbook.last_measured
        if peak is None:
            is_over = 0 < self.budget < log.peak
            peak = max(highest, is_over and ((log.repeats(like) and like.measured) or log.peak))
        room = max(gauge.gradient_bytes, self.gradient_room) * self._makes_gradients
        aside, books.logbook.pass_peak = books.logbook.pass_peak - room, 0
        if aside > max(peak, log.measured or log.peak):
            peak = log.pass_peak = aside
            log.measured = log.measured and aside
        books.logbook.close(log, peak)
        self._judge(peak)

    def _beyond_gradients(self) -> int:
        """The peak. All gradients count as there, if the step began with none and they stayed."""
        gauge, gradients = self.gauge, self.books.lessons.gradients
        if not self._makes_gradients:
            return self._highest
        have_stayed = all(each() is not None for each in gauge.gradients)
        if self._is_whole:
            weights = len(self.books.inventory.trained())
            nbytes = gauge.gradient_bytes * have_stayed
            gradients[self.ledger.device] = Gradients(nbytes, weights, list(gauge.gradients))
        if not have_stayed:
            return self._highest
        if not (self._is_whole or self._has_counters):
            return max(0, self._highest - self.gradient_room)
        return max(0, self._highest_with_gradients - max(gauge.gradient_bytes, self.gradient_room))

    def _judge(self, peak: int) -> None:
        books, log = self.books, self.log
        # Above the limit, everything that could go has gone, so that is the floor.
        limit = 0 if log.is_careful else policy.limit_of(self.budget, self.ledger.ceiling)
        log.floor = int(log.peak / policy.MARGIN) if log.peak > limit else 0
        if peak <= self.budget:
            return
        if self.budget and not self._is_over:
            self._is_over = True
            books.logbook.steps_over += 1
        if log.pass_peak:
            if self.budget:
                books.warner.once("pass", messages.pass_went_over(self.budget, log, books.options))
            return
        if log.untiled_need and log.floor and self._highest_at.phase in (FORWARD, BACKWARD):
            excess = (peak - log.untiled_need) / max(self._known.input_bytes, 1)
            books.lessons.untiled_excess = max(books.lessons.untiled_excess, excess)
        if log.floor and books.options.budget not in ("min", "auto"):
            if not books.warner.has_said("floor"):  # the advice takes a plan of its own
                books.warner.once("floor", messages.below_floor(self.budget, log, self._advice()))
        elif self.budget and not log.floor:
            books.warner.once("over", messages.went_over(self.budget, peak, self._place()))

    def _place(self) -> str:
        phase, name = self._highest_at.phase, self._highest_at.name or "the model"
        if phase == OUTSIDE_BLOCKS:
            return f"the work after {name}, outside the blocks, such as the loss"
        return f"the {phase} of {name}" if phase in (FORWARD, BACKWARD) else "the loss"

    def _advice(self) -> str:
        return messages.advice(self.log, self.books.options, self._has_counters)

    def out_of_memory(self, error: BaseException, freed: bool) -> bool:
        if self.ledger.relieve() or freed:
            self.books.warner.once("memory", messages.allocation_failed(self.ledger.ceiling))
            return True
        if not any("relight" in note for note in getattr(error, "__notes__", ())):
            weights = sum(
                p.nbytes for p in self.books.inventory.parameters() if type(p.data) is Tensor
            )
            add_note(error, messages.no_fit(self.log, weights, self.ledger.used, self._advice()))
        return False
