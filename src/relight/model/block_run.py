"""One recorded run of a block: the rung that it aims at, and its way onto the ledger."""

from collections import Counter
from collections.abc import Callable, Sequence
from weakref import ref

from torch import nn

from relight.budget import offload, policy
from relight.budget.booking import Booking
from relight.budget.log import BlockLog
from relight.budget.step import Step
from relight.compat import modules, private
from relight.ir.layout import Layout
from relight.ir.records import OUTSIDE, Cause
from relight.model import plain
from relight.model.expectations import Course, Form, Run, Shapes
from relight.model.history import BlockHistory
from relight.model.manager import Manager
from relight.plan.profile import Profile, profile_of
from relight.replay.tape import Tape
from relight.sizes import format_size
from relight.trace.guide import Example
from relight.trace.request import Request
from relight.values import engines
from relight.values.kinds import tensors_in

_LEAST_PINS = 2**12
_MOST_EXTRA_AUDITS = 8


class BlockRun(Request):
    def __init__(
        self,
        manager: Manager,
        history: BlockHistory,
        module: nn.Module,
        step: Step,
        log: BlockLog,
        course: Course,
    ) -> None:
        self.manager, self.history, self.step, self.log = manager, history, step, log
        self.name, self.module, self._course = log.name or "the model", ref(module), course
        self.input_bytes = log.input_bytes
        self.discrete_bytes = log.input_bytes or self.discrete_bytes
        self.priced_for = manager.priced_for
        self.shared_weights = manager.books.inventory.shared_weights
        self.rung: int | None = 0
        self.arguments: object = ()  # while it runs
        self.may_end_plainly = False  # the last blocks of its forward
        self._guess: float | None = None  # what was booked, if its shapes were not known
        self.tape: Callable[[], Tape | None] = _no_tape
        device_type = step.ledger.device.type
        self.offloads = manager.options.offload and device_type in offload.DEVICE_TYPES
        self.trusts_weights = engines.is_sharded(module)
        self.audits = self._audit_is_due() and device_type != "meta"
        self.looks_closely = history.audits.looks_closely
        self.listens_below = history.audits.listens_below
        # If it has been silent so far, another rank may run it plainly.
        self.replays_collectives = history.talks or history.layout is None
        self._names: dict[int, str] = {}
        if self.audits:
            history.look_at(module, manager.expectations)
            if not self.trusts_weights:
                manager.swaps.look_at(module)
        may_chain = history.may_be_rebuilt_from(manager.books, module) and not self.offloads
        self.chains = may_chain and step.blocks_to_come() > 0

    def _audit_is_due(self) -> bool:
        history, course = self.history, self._course
        is_due = history.audits.is_due(self.step.number, course.place, course.alike)
        is_new = history.layout is not None and self._modules_of(history.layout) is None
        if is_new and history.extra_audits < _MOST_EXTRA_AUDITS:
            history.extra_audits += 1
            return True
        return is_due

    def _modules_of(self, layout: Layout) -> Sequence[str] | None:
        return self.manager.expectations.call_modules.get((self.history.kind, layout.graph))

    def prepare(self, form: Form, shapes: Shapes, like: Run | None) -> None:
        """Make room for the forward, and aim at the highest rung that fits."""
        step, ledger, history = self.step, self.step.ledger, self.history
        self._form, self._shapes = form, shapes
        expected = like.layout if like else None
        self.expects = like.example if like else None
        if expected is not None and self.audits:
            self.like_audits = step.audited[expected.graph]
        self.labels = self.audits and (expected is None or self._modules_of(expected) is None)
        self.like = like
        layout, then = (
            (like.layout, like.input_bytes) if like else (history.layout, history.input_bytes)
        )
        if layout is None or (like is None and history.is_tiled != step.log.is_tiled):
            need: float = policy.first_run_need(self.input_bytes)
            ledger.evict(need, step.limit)
            self.allowance = int(step.limit - ledger.used - need)
            self.keeps, self.rung = (None, None) if self.allowance > 0 else (frozenset(), 0)
            self._guess = 0
            return
        scale, profile = self.input_bytes / max(then, 1), profile_of(layout)
        need = scale * (self._aim(profile, scale) if step.limit > 0 else profile.least_forward_peak)
        step.make_room(need)
        self._guess = None if like and like.shapes == shapes else need

    def _aim(self, profile: Profile, scale: float) -> int:
        """Gives the peak of that rung's forward."""
        step, ledger, limit = self.step, self.step.ledger, self.step.limit
        is_other = self.expects is None  # its trace may number the values in another way
        is_unsure = is_other or step.expects_more()
        peaks = profile.most_forward_peaks if is_unsure else profile.forward_peaks
        within = peaks[: self._highest_useful_rung(profile, scale) + 1]
        options = policy.rungs_to_aim_at(within, scale, profile.forward_seconds, self.input_bytes)
        rung = ledger.first_that_fits(options, limit).choice
        self.keeps, self.allowance = profile.rungs[rung].keeps, int(limit - ledger.used)
        if is_other:
            self.allowance = min(self.allowance, int(scale * profile.rungs[rung].nbytes))
        self.rung = None if rung == len(peaks) - 1 else rung
        return peaks[rung]

    def _highest_useful_rung(self, profile: Profile, scale: float) -> int:
        """To keep a value and then evict it costs the host as much as to replay it."""
        step, alike = self.step, self._course.alike
        if alike == 1 or self.offloads or not scale:  # offloaded values leave the device
            return len(profile.rungs) - 1
        if (
            known := step.aims.get(key := (profile, scale, alike, self.may_end_plainly))
        ) is not None:
            return known
        work = min(scale, 1) * (profile.backward_peak() - profile.saved_bytes)
        room = (step.limit - alike * self.input_bytes) / scale - work
        useful = policy.highest_useful_rung(profile.rung_bytes, alike, room)
        if self.may_end_plainly and self._course.rest <= 1.01 * alike:
            count = plain.expected_count(step, self.log.name, profile, scale, self.input_bytes)
            left = room - count * (profile.made_bytes - self.input_bytes / scale)
            beside = policy.highest_useful_rung(profile.rung_bytes, alike - count, left)
            useful = min(useful, max(beside, profile.rungs_better_than_plain))
        return step.aims.setdefault(key, useful)

    def locate(self) -> str:
        if not self._names and (module := self.module()) is not None:
            self._names = {id(each): name for name, each in module.named_modules()}
        found = (self._names.get(id(module)) for module in modules.running_modules())
        return next((name for name in found if name is not None), "")

    def recorded(self, tape: Tape, example: Example) -> None:
        manager, history, step, layout = self.manager, self.history, self.step, tape.layout
        if self.log.layout is not None:  # the block ran a backward, which cut its tape
            self.log = BlockLog(self.log.name)
            step.log.entries.append(self.log)
        self.tape = history.tape = ref(tape)
        history.talks |= tape.talks_to_ranks
        history.audits.looks_closely = self.looks_closely
        history.audits.listens_below = self.listens_below
        if self.labels:
            manager.expectations.call_modules.put((history.kind, layout.graph), tape.modules)
        tape.modules = self.log.modules = self._modules_of(layout) or ()
        booking = tape.owner = Booking(tape, step, self.log, self.rung)
        if not self.has_failed:
            history.layout, history.input_bytes = layout, self.input_bytes or 1
            history.log, history.is_tiled = self.log, step.log.is_tiled
            run, form = (
                Run(
                    example, self._shapes, self.input_bytes, self.log.pinned_bytes, self.pins_much()
                ),
                self._form,
            )
            form = form._replace(is_tiled=True) if history.is_tiled else form
            manager.expectations.note(form, history.traces.get(form), run)
            history.traces[form] = layout.trace
        self.log.kind, self.log.plain_bytes = history.kind, booking.profile.plain_bytes
        if self._guess is not None:
            profile, rung = booking.profile, booking.rung
            need = profile.forward_peaks[rung] if rung else profile.least_forward_peak
            step.book_afterwards(int(need - self._guess))
            self._guess = None
        if self.offloads:
            booking.offload(tape, next(tensors_in(self.arguments), None))
        step.ledger.offer(booking)
        step.block_ends(self.log.name, self.input_bytes)
        if self.audits:
            step.audited[layout.graph] += 1
            if not self.trusts_weights:
                step.audited_tapes.add(tape)
            if not tape.has_new_kernel:
                self._warn_of_pins()

    def pins_much(self) -> bool:
        """Its arguments would stay for a second run too."""
        log = self.log
        if not self.is_much(log.pinned_bytes) or ((tape := self.tape()) and tape.has_new_kernel):
            return False
        outside = Counter(nbytes for cause, nbytes in log.pins if cause is OUTSIDE)
        with private.without_torch_function():
            given = outside & Counter(each.nbytes for each in tensors_in(self.arguments))
        return self.is_much(sum(nbytes for _, nbytes in log.pins) - sum(given.elements()))

    def is_much(self, pinned_bytes: int) -> bool:
        return pinned_bytes >= max(self.input_bytes, _LEAST_PINS)

    def _warn_of_pins(self) -> None:
        causes: Counter[Cause] = Counter()
        for cause, nbytes in self.log.pins:
            causes[cause] += nbytes * (cause is not OUTSIDE)
        if causes.total() > max(2 * self.input_bytes, _LEAST_PINS):
            (_, call, reason), _ = causes.most_common(1)[0]
            self.manager.books.warner.once(
                "pins",
                f"{self.name} pins {format_size(causes.total())}, more than twice its input, "
                f"mostly for {call}: {reason}. The numbers are right, but it saves less "
                "memory, or runs a second time where the budget needs that. "
                "relight.replayable() declares a Function or operator safe to run again.",
            )

    def make_room(self, nbytes: int) -> None:
        self.step.ledger.evict(nbytes, self.step.limit)

    def out_of_memory(self, error: BaseException, freed: bool) -> bool:
        return self.step.out_of_memory(error, freed)


def _no_tape() -> None:
    return None
