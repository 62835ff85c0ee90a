"""One recorded run of a block: the rung that it aims at, and its way onto the ledger."""

from collections import Counter
from collections.abc import Sequence
from weakref import ref

from torch import nn

from relight.budget import policy
from relight.budget.booking import Booking
from relight.budget.log import BlockLog
from relight.budget.planner import Course, Plan
from relight.budget.step import Step
from relight.compat import modules
from relight.ir.layout import Layout
from relight.ir.records import OUTSIDE, Cause
from relight.model.expectations import Form, Run, Shapes
from relight.model.history import BlockHistory
from relight.model.manager import Manager
from relight.plan.profile import Profile, profile_of
from relight.replay.tape import Tape
from relight.sizes import format_size
from relight.trace.guide import Example
from relight.trace.request import Request
from relight.values import engines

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
        self.name, self.module = log.name or "the model", ref(module)
        self.input_bytes = log.input_bytes
        self.discrete_bytes = log.input_bytes or self.discrete_bytes
        self.priced_for = manager.books.priced_for
        self.shared_weights = manager.books.inventory.shared_weights
        self.rung: int | None = 0
        self._guess: float | None = None  # what was booked, if its shapes were not known
        self.trusts_weights = engines.is_sharded(module)
        self.audits = self._audit_is_due(course) and step.ledger.device.type != "meta"
        self.looks_closely = history.audits.looks_closely
        self.listens_below = history.audits.listens_below
        # If it has been silent so far, another rank may run it plainly.
        self.replays_collectives = history.talks or history.layout is None
        self._names: dict[int, str] = {}
        if self.audits:
            history.look_at(module, manager.expectations)
            if not self.trusts_weights:
                manager.swaps.look_at(module)
        may_chain = history.may_be_rebuilt_from(manager.books, module) and not step.offloads
        self.chains = may_chain and step.blocks_to_come() > 0

    def _audit_is_due(self, course: Course) -> bool:
        history = self.history
        is_due = history.audits.is_due(self.step.number, course.place, course.alike)
        is_new = history.layout is not None and self._modules_of(history.layout) is None
        if is_new and history.extra_audits < _MOST_EXTRA_AUDITS:
            history.extra_audits += 1
            return True
        return is_due

    def _modules_of(self, layout: Layout) -> Sequence[str] | None:
        return self.manager.expectations.call_modules.get((self.history.kind, layout.graph))

    def prepare(self, form: Form, shapes: Shapes, like: Run | None, plan: Plan | None) -> None:
        """Make room for the forward, and aim at the planned rung if that fits."""
        step, ledger, history = self.step, self.step.ledger, self.history
        self._form, self._shapes = form, shapes
        expected = like.layout if like else None
        self.expects = like.example if like else None
        if expected is not None and self.audits:
            self.like_audits = step.audited[expected.graph]
        self.labels = self.audits and (expected is None or self._modules_of(expected) is None)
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
        scale = self.input_bytes / then if self.input_bytes and then else 1.0
        profile = profile_of(layout).scaled(scale)
        if step.offloads and not step.limit:
            work = profile.backward_peak(staged=True)
            step.log.least_peak = max(step.log.least_peak, self.input_bytes + work)
        need = self._aim(profile, scale, plan) if step.limit > 0 else profile.least_forward_peak
        step.make_room(need)
        self._guess = None if like and like.shapes == shapes else need

    def _aim(self, profile: Profile, scale: float, plan: Plan | None) -> int:
        """Aims at the highest rung within the plan that fits, and gives its forward's peak."""
        step, ledger, limit = self.step, self.step.ledger, self.step.limit
        is_other = self.expects is None  # its trace may number the values in another way
        is_unsure = is_other or step.intervals.rise > 0
        peaks = profile.most_forward_peaks if is_unsure else profile.forward_peaks
        within = peaks if plan is None or plan.rung is None else peaks[: plan.rung + 1]
        prices = [each.price for each in profile.rungs]
        growth = max(scale, 1)  # attention may be quadratic
        options = policy.rungs_to_aim_at(within, prices, growth)
        rung = ledger.first_that_fits(options, limit).choice
        self.keeps, self.allowance = profile.rungs[rung].keeps, int(limit - ledger.used)
        if is_other:
            self.allowance = min(self.allowance, profile.rungs[rung].nbytes)
        self.rung = None if rung == len(peaks) - 1 else rung
        return peaks[rung]

    def locate(self) -> str:
        if not self._names and (module := self.module()) is not None:
            self._names = {id(each): name for name, each in module.named_modules()}
        found = (self._names.get(id(module)) for module in modules.running_modules())
        return next((name for name in found if name is not None), "")

    def recorded(self, tape: Tape, example: Example) -> None:
        manager, history, step, layout = self.manager, self.history, self.step, tape.layout
        if self.log.layout is not None:  # the block ran a backward, which cut its tape
            self.log = BlockLog(self.log.name, input_bytes=self.input_bytes)
            manager.books.lessons.is_irregular = True
            step.log.entries.append(self.log)
        history.tape = ref(tape)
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
            run = Run(example, self._shapes, self.input_bytes, self.log.pinned_bytes)
            form = self._form
            form = form._replace(is_tiled=True) if history.is_tiled else form
            manager.expectations.note(form, history.traces.get(form), run)
            history.traces[form] = layout.trace
        self.log.kind, self.log.plain_bytes = history.kind, booking.profile.plain_bytes
        self.log.work = booking.profile.backward_work
        if self._guess is not None:
            profile, rung = booking.profile, booking.rung
            need = profile.forward_peaks[rung] if rung else profile.least_forward_peak
            step.intervals.book_afterwards(int(need - self._guess))
            self._guess = None
        step.ledger.offer(booking)
        step.block_ends(self.log.name, self.input_bytes)
        if self.audits:
            step.audited[layout.graph] += 1
            if not self.trusts_weights:
                step.audited_tapes.add(tape)
            if not (tape.has_new_kernel or step.offloads):
                self._warn_of_pins()

    def _warn_of_pins(self) -> None:
        causes: Counter[Cause] = Counter()
        for cause, nbytes in self.log.pins:
            causes[cause] += nbytes * (cause is not OUTSIDE)
        if causes.total() > max(2 * self.input_bytes, _LEAST_PINS):
            (_, call, reason), _ = causes.most_common(1)[0]
            self.manager.books.warner.once(
                "pins",
                f"{self.name} pins {format_size(causes.total())}, more than twice its input, "
                f"mostly for {call}: {reason}. The numbers are right, but with no host memory to "
                "offload to, pins stay. To free them, make that work an autograd.Function or a "
                "custom operator that has no state, or declare one with relight.replayable().",
            )

    def make_room(self, nbytes: int) -> None:
        self.step.ledger.evict(nbytes, self.step.limit)

    def out_of_memory(self, error: BaseException, freed: bool) -> bool:
        return self.step.out_of_memory(error, freed)
