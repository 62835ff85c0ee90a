"""One model's step on one device: the control loop between the gauge and the ledger.

At each point, the step reads the gauge, learns how far the last stretch went beyond its estimate,
and reserves what the next stretch took beyond its own on earlier steps. At a point that has never
been measured it goes to the floor, which is always safe.
"""

import math
from collections import Counter
from dataclasses import dataclass
from weakref import ReferenceType, WeakSet, ref

import torch
from torch import Tensor

from relight.budget import messages, policy
from relight.budget.account import Account, LateWork, Measured
from relight.budget.corrections import Correction, Corrections, Junction
from relight.budget.gauge import calibrating, can_follow
from relight.budget.ledger import Ledger
from relight.budget.policy import Memory
from relight.compat import private
from relight.errors import add_note
from relight.ir.graph import Graph
from relight.replay.tape import Tape

FORWARD, OUTSIDE_BLOCKS, LOSS, BACKWARD = "forward", "outside", "loss", "backward"

_MOST_TURNS = 15
_SURPRISE = 0.01  # of the budget


@dataclass(slots=True)
class _Interval:
    point: Junction
    size: int
    unseen: int
    expected: int  # beyond the ledger's count and the estimate
    booked: int  # that count and estimate
    is_followed: bool
    excess: int = 0  # the most that was found beyond `booked`


class Step:
    def __init__(self, account: Account, ledger: Ledger, budget: int) -> None:
        self.account, self.ledger, self.gauge = account, ledger, ledger.gauge
        self.number = ledger.step
        self.budget = budget
        self.log = account.log
        self.blocks_run = 0
        self.audited: Counter[Graph] = Counter()
        self.last_offloaded: ReferenceType[Tape] | None = None
        self.audited_tapes: WeakSet[Tape] = WeakSet()
        self._corrections = account.corrections.setdefault(ledger.device, Corrections())
        self._turns: dict[tuple[str, str], int] = {}
        self._sizes: dict[str, int] = {}
        self._stretch: _Interval | None = None
        self._highest, self._highest_at, self._most_outside = 0, Junction("", "", 0), 0
        self._reviewing = -1
        self._trained: list[ReferenceType[Tensor]] | None = None
        self._is_over = False
        self._is_whole = account.steps_to_follow > 0  # followed from its start
        if self._is_whole:
            self._follow_all()
        if policy.follows_every_forward(ledger.device.type, account.input_bytes):
            self.gauge.follows_outside = True
        if self.gauge.follows_outside:
            self.gauge.resume()

    def present(self) -> "Step":
        """This step, or a later one in which a backward of this one runs, as in a pipeline."""
        step: Step = self.account.latest.get(self.ledger.device, self)
        return step if step.ledger is self.ledger else self

    @property
    def limit(self) -> float:
        return 0 if self.log.is_careful else policy.limit_of(self.budget, self.ledger.ceiling)

    @property
    def memory(self) -> Memory:
        return Memory(self.ledger.used, self.limit)

    def blocks_to_come(self) -> int:
        """In this forward."""
        return -self.blocks_run % max(self.account.block_count, 1)

    def forwards(self) -> int:
        """How many have begun."""
        return -(-self.blocks_run // max(self.account.block_count, 1))

    def most_unseen(self, size: int) -> int:
        return self._corrections.most_unseen(size)

    def make_room(self, need: float, drops_inputs: bool = True) -> None:
        self.ledger.make_room(need, self.limit, drops_inputs)
        self.log.peak = max(self.log.peak, self.ledger.peak)
        if (stretch := self._stretch) is not None:
            stretch.booked = int(self.ledger.counted + need)
            self.gauge.most_expected += need
            stretch.excess = max(0, int(stretch.unseen - need))

    # The control loop.

    def arrive(self, phase: str, name: str, size: int, may_tile: bool = False) -> None:
        """`size` is that of the block's input, by which earlier measurements are looked up."""
        ledger, gauge = self.ledger, self.gauge
        unseen = ledger.end_stretch() if ledger.end_stretch else self._end_stretch()
        turn = self._turns.get((phase, name), 0)
        self._turns[phase, name] = turn + 1
        if phase == FORWARD:
            self.account.most_forwards = max(self.account.most_forwards, self.forwards())
        forwards = self._turns.get((FORWARD, name), 0) if phase == BACKWARD else 0
        tiles = may_tile or self.log.is_tiled
        point = Junction(phase, name, min(turn, _MOST_TURNS), min(forwards, _MOST_TURNS), tiles)
        found, is_close = self._corrections.look_up(point, size)
        if found is None:
            self.log.is_careful, self.account.steps_to_follow = True, 2
        if not is_close and not gauge.follows_all:
            self._follow_all()
        found = found or Correction()
        # A followed forward shows what is in use now. Otherwise it is as it was on earlier steps.
        is_seen = self._is_whole or (phase != BACKWARD and self._sees_forward())
        ledger.unseen = max(0, (unseen if is_seen else max(unseen, found.unseen)) + found.rise)
        is_followed = gauge.follows_all
        self._stretch = _Interval(point, size, unseen, ledger.unseen, ledger.counted, is_followed)
        gauge.most_expected = ledger.used + _SURPRISE * (self.budget or math.inf)
        ledger.end_stretch, ledger.after_block = self._end_stretch, phase != FORWARD

    def block_begins(self, name: str, size: int, may_tile: bool = False) -> None:
        if not self._sizes:
            self.account.input_bytes = size
        self._sizes[name] = size
        self.arrive(FORWARD, name, size, may_tile)
        self.gauge.resume() if self.gauge.follows_all else self.gauge.pause()

    def book_afterwards(self, need: int) -> None:
        """For a block's first run, whose estimate is known only once it has been recorded."""
        if self._stretch is not None:
            self._stretch.booked += need

    def expects_more(self) -> bool:
        """Whether the present stretch has been seen to rise beyond its estimate."""
        return self._stretch is not None and self._stretch.expected > self._stretch.unseen

    def block_ends(self, name: str, size: int) -> None:
        """Makes room for the stretch that follows, and already for the largest late one.

        Kept values that went only then would leave holes too small for that one's large tensors.
        """
        self.arrive(OUTSIDE_BLOCKS, name, size)
        stretch, ledger = self._stretch, self.ledger
        assert stretch is not None
        ledger.evict(self.late_bytes(name, size) + stretch.unseen - ledger.unseen, self.limit)
        # Until a step has shown that weights stay, leave a swapper its turn before relying on them.
        self.make_room(0, drops_inputs=self.account.steps > 1 or not self.blocks_to_come())
        self.log.head_bytes = max(self.log.head_bytes, ledger.unseen - stretch.unseen)
        if self.gauge.follows_outside:
            self.gauge.resume()

    def late_bytes(self, name: str, size: int) -> int:
        if (late := self.account.late_work) is None or not (then := late.sizes.get(name)):
            return 0
        found, _ = self._corrections.look_up(late.point, late.size * size // then)
        return max(0, found.rise) if found else 0

    def _sees_forward(self) -> bool:
        return self.gauge.follows_outside or self.ledger.device.type == "cuda"

    def _follow_all(self) -> None:
        self._is_whole = self._is_whole or (self.blocks_run <= 1 and self._sees_forward())
        if not self._is_whole:
            self.account.steps_to_follow = 2
        self.gauge.follows_all = self.gauge.follows_outside = True
        calibrating.add(self.gauge)

    def _end_stretch(self) -> int:
        """Reads the gauge and learns from it. Gives what is in use beyond the ledger's count."""
        ledger, stretch, self._stretch = self.ledger, self._stretch, None
        in_backward, fresh = ledger.backward_seen, 0
        if in_backward and self.gauge.follows_all:
            fresh = self.gauge.leave_out_gradients(self._trained_weights(), ledger.forget)
        unseen, high = self.gauge.read(ledger.counted, not in_backward or self.gauge.follows_all)
        if stretch is None:
            self._highest = max(self._highest, high)
            return unseen
        if high - fresh > self._highest:
            self._highest, self._highest_at = high - fresh, stretch.point
        excess = stretch.excess = max(stretch.excess, high - stretch.booked)
        is_surprise = excess > stretch.expected + _SURPRISE * (self.budget or math.inf)
        if is_surprise and not self.gauge.follows_all:
            self.account.steps_to_follow = 2
        if stretch.is_followed or is_surprise:
            is_first = self.log.is_careful or not self._is_whole
            rise = excess - stretch.unseen
            rise = max(rise, 0) if is_first else rise  # at the floor, estimates have more to spare
            found = Correction(stretch.unseen, rise, is_first)
            self._corrections.learn(stretch.point, stretch.size, found)
            if stretch.point.phase == OUTSIDE_BLOCKS and found.rise > self._most_outside:
                self._most_outside = found.rise
                self.log.head_bytes = max(self.log.head_bytes, found.rise)
                self.account.late_work = LateWork(stretch.point, stretch.size, dict(self._sizes))
        return unseen

    def _trained_weights(self) -> list[Tensor]:
        """Walking the model for each block's backward would be quadratic."""
        if self._trained is None:
            self._trained = [ref(each) for each in self.account.parameters() if each.requires_grad]
        return [weight for each in self._trained if (weight := each()) is not None]

    # Backward, and the verdict after it.

    def backward_begins(self) -> None:
        self.ledger.backward_seen = True
        if not all(tape.weights_have_stayed() for tape in self.audited_tapes):
            self.account.weights_move = True
        self.audited_tapes.clear()
        if self._reviewing != (backward := private.backward_id()) and backward >= 0:
            self._reviewing = backward
            # With create_graph, the work on its result belongs to the step too.
            self.gauge.follows_outside = torch.is_grad_enabled() and self.gauge.follows_all
            private.after_backward(self._review)

    def _review(self) -> None:
        account, ledger, log, gauge = self.account, self.ledger, self.log, self.gauge
        if ledger.step != self.number:
            return
        if ledger.end_stretch is not None and gauge.follows_all:
            point, self._trained = self._stretch, None  # an engine may have swapped them
            ledger.end_stretch()
            self._stretch = point  # another backward may come, and goes on with this stretch
        else:
            gauge.leave_out_gradients(account.parameters() if self._has_counters() else (), id)
            self._highest = max(self._highest, gauge.read(ledger.counted, True)[1])
        if self._is_whole and can_follow():
            log.measured = max(log.measured or 0, self._highest)
            account.measured = Measured(account.steps, log.measured, self.budget)
        account.remember(log)
        if self._highest > account.worst.peak:
            account.worst = Measured(account.steps, self._highest, self.budget)
        if log.is_careful:
            log.peak = max(log.peak, self._highest)
        # Above the limit, everything that could go has gone, so that is the floor.
        log.floor = int(log.peak / policy.MARGIN) if log.peak > self.limit else 0
        peak = log.measured if log.measured is not None else max(log.peak, self._highest)
        if self.budget and peak > self.budget and not self._is_over:
            self._is_over = True
            account.steps_over += 1
        in_blocks = self._highest_at.phase in (FORWARD, BACKWARD)
        if log.untiled_need and log.floor and peak > self.budget and in_blocks:
            excess = (peak - log.untiled_need) / max(account.input_bytes, 1)
            account.untiled_excess = max(account.untiled_excess, excess)
        is_asked = account.options.budget not in ("min", "auto")
        if peak > self.budget and log.floor and is_asked:
            account.warn_once("floor", messages.below_floor(self.budget, log, self._advice()))
        elif peak > self.budget > 0 and not log.floor:
            account.warn_once("over", messages.went_over(self.budget, peak, self._place()))

    def _has_counters(self) -> bool:
        return self.ledger.device.type == "cuda"

    def _place(self) -> str:
        phase, name = self._highest_at.phase, self._highest_at.name or "the model"
        if phase == OUTSIDE_BLOCKS:
            return f"the work after {name}, outside the blocks, such as the loss"
        return f"the {phase} of {name}" if phase in (FORWARD, BACKWARD) else "the loss"

    def _advice(self) -> str:
        return messages.advice(self.log, self.account.options, self._has_counters())

    def out_of_memory(self, error: BaseException, freed: bool) -> bool:
        if self.ledger.relieve() or freed:
            self.account.warn_once("memory", messages.allocation_failed(self.ledger.ceiling))
            return True
        if not any("relight" in note for note in getattr(error, "__notes__", ())):
            weights = sum(p.nbytes for p in self.account.parameters() if type(p.data) is Tensor)
            add_note(error, messages.no_fit(self.log, weights, self.ledger.used, self._advice()))
        return False
