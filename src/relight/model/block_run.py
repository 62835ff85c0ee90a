"""One recorded run of a block: the rung that it aims at, and its way onto the ledger."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from weakref import ref

from torch import nn

from relight.budget import offload, policy
from relight.budget.booking import Booking
from relight.budget.log import BlockLog
from relight.budget.step import Step
from relight.compat import modules
from relight.ir.graph import Graph
from relight.ir.layout import Layout
from relight.ir.records import OUTSIDE, Cause
from relight.model.manager import Manager
from relight.model.tiling import TileHistory
from relight.plan.profile import profile_of
from relight.replay import audit
from relight.replay.tape import Tape
from relight.sizes import format_size
from relight.trace.request import Request
from relight.values import engines

_LONG_TAPE = 256  # calls
_LEAST_PINS_TO_WARN = 2**12
_MOST_EXTRA_AUDITS = 8
_STEPS_BETWEEN_TRIES = 16


class BlockHistory:
    """What one block has learnt from its earlier runs."""

    def __init__(self, name: str) -> None:
        self.layout: Layout | None = None  # of its last run
        self.input_bytes = 0
        self.limit = 0.0  # of the step of its last run
        self.log = BlockLog(name)  # of its last run that was recorded, or planned as plain
        self.audits = audit.Schedule()
        self.extra_audits = 0
        self.kind: object = None  # blocks of one kind have submodules of the same names
        self.gathers = False  # its backward begins with a collective of ours
        self.has_backward_hooks = False
        self.pins_much = False
        self.tried: Graph | None = None  # the last one whose second run passed a trial
        self.failed_trial = ""
        self.tiling = TileHistory()
        self.is_tiled = False  # the step of its last run was

    def may_be_rebuilt_from(self, manager: Manager, module: nn.Module) -> bool:
        """Rebuilding an output needs the weights before the block's backward brings them back."""
        return not (engines.is_sharded(module) or self.has_backward_hooks or manager.weights_move)

    def look_at(self, module: nn.Module) -> None:
        self.kind = type(module), *(name for name, _ in module.named_modules())
        self.has_backward_hooks = any(map(modules.has_backward_hooks, module.modules()))


class BlockRun(Request):
    def __init__(
        self,
        manager: Manager,
        history: BlockHistory,
        module: nn.Module,
        step: Step,
        log: BlockLog,
        signature: Hashable,
    ) -> None:
        self.manager, self.history, self.step, self.log = manager, history, step, log
        self.name = log.name or "the model"
        self.module, self.module_class, self.signature = ref(module), type(module), signature
        self.input_bytes = log.input_bytes
        self.discrete_bytes = log.input_bytes or self.discrete_bytes
        self.priced_for, self.shared_weights = manager.priced_for, manager.shared_weights
        self.rung: int | None = 0
        self._is_unbooked = False  # its first run, for which nothing could be estimated
        self.tape: Callable[[], Tape | None] = lambda: None
        device_type = step.ledger.device.type
        self.offloads = manager.options.offload and device_type in offload.DEVICE_TYPES
        self.trusts_weights = engines.is_sharded(module)
        self.audits = self._audit_is_due() and device_type != "meta"
        self.looks_closely = history.audits.looks_closely
        self.listens_below = history.audits.listens_below
        self._names: dict[int, str] = {}
        if self.audits:
            history.look_at(module)
            if not self.trusts_weights:
                manager.look_for_swaps(module)
        may_chain = history.may_be_rebuilt_from(manager, module) and not self.offloads
        self.chains = may_chain and step.blocks_to_come() > 0

    def _audit_is_due(self) -> bool:
        history = self.history
        is_due = history.audits.is_due(self.step.number)
        is_new = history.layout is not None and self._modules_of(history.layout) is None
        if is_new and history.extra_audits < _MOST_EXTRA_AUDITS:
            history.extra_audits += 1
            return True
        return is_due

    def _modules_of(self, layout: Layout) -> Sequence[str] | None:
        return self.manager.call_modules.get((self.history.kind, layout.graph))

    def prepare(self, expected: Layout | None) -> None:
        """Make room for the forward, and aim at the highest rung that fits."""
        step, ledger, history = self.step, self.step.ledger, self.history
        last = history.layout if history.is_tiled == step.log.is_tiled else None
        layout, self.expects = expected or last, expected
        if expected is not None and self.audits and len(expected.calls) > _LONG_TAPE:
            self.like_audits = step.audited[expected.graph]
        self.labels = self.audits and (expected is None or self._modules_of(expected) is None)
        if layout is None:
            ledger.evict(need := policy.first_run_need(self.input_bytes), step.limit)
            self.allowance = int(step.limit - ledger.used - need)
            self.keeps, self.rung = (None, None) if self.allowance > 0 else (frozenset(), 0)
            self._is_unbooked = True
            return
        scale = 1.0 if expected else self.input_bytes / max(history.input_bytes, 1)
        profile = profile_of(layout)
        if step.limit <= 0:
            step.make_room(scale * profile.least_forward_peak)
            return
        peaks = profile.most_forward_peaks if step.expects_more() else profile.forward_peaks
        within = peaks[: history.log.rung + 1] if self._repeats_last_step(expected) else peaks
        options = policy.rungs_to_aim_at(within, scale, profile.forward_seconds, self.input_bytes)
        rung = ledger.first_that_fits(options, step.limit).choice
        self.keeps, self.allowance = profile.rungs[rung].keeps, int(step.limit - ledger.used)
        self.rung = None if rung == len(peaks) - 1 else rung
        step.make_room(scale * peaks[rung])

    def _repeats_last_step(self, expected: Layout | None) -> bool:
        """Then what it gave up would be kept only to be dropped again. Now and then it tries."""
        history, manager, step = self.history, self.manager, self.step
        is_same = expected is history.layout and step.limit == history.limit
        is_settled = manager.most_forwards == 1 and not step.gauge.follows_all
        return is_same and is_settled and manager.steps % _STEPS_BETWEEN_TRIES > 0

    def locate(self) -> str:
        if not self._names and (module := self.module()) is not None:
            self._names = {id(each): name for name, each in module.named_modules()}
        found = (self._names.get(id(module)) for module in modules.running_modules())
        return next((name for name in found if name is not None), "")

    def recorded(self, tape: Tape) -> None:
        manager, history, step, layout = self.manager, self.history, self.step, tape.layout
        if self.log.layout is not None:  # the block ran a backward, which cut its tape
            self.log = BlockLog(self.log.name)
            step.log.entries.append(self.log)
        self.tape = ref(tape)
        history.gathers |= bool(tape.inner_units or tape.fetched)
        history.audits.looks_closely = self.looks_closely
        history.audits.listens_below = self.listens_below
        if self.labels:
            manager.call_modules.put((history.kind, layout.graph), tape.modules)
        tape.modules = self.log.modules = self._modules_of(layout) or ()
        if not self.has_failed:
            history.layout, history.input_bytes, history.log = layout, self.input_bytes, self.log
            history.limit, history.is_tiled = step.limit, step.log.is_tiled
            for kind in (layout.graph, self.module_class):
                if (
                    manager.layouts.get(key := (kind, self.signature, history.is_tiled))
                    is not layout
                ):
                    manager.layouts.put(key, layout)
        if self._is_unbooked:
            kept = sum(layout.sizes[value] for value in tape.store.optional())
            step.book_afterwards(profile_of(layout).least_forward_peak + kept)
            self._is_unbooked = False
        booking = tape.owner = Booking(tape, step, self.log, self.rung)
        if self.offloads:
            booking.offload(tape)
        step.ledger.offer(booking)
        step.block_ends(self.log.name, self.input_bytes)
        if self.audits:
            step.audited[layout.graph] += 1
            if not self.trusts_weights:
                step.audited_tapes.add(tape)
            self._warn_of_pins()

    def _warn_of_pins(self) -> None:
        causes: Counter[Cause] = Counter()
        for cause, nbytes in self.log.pins:
            causes[cause] += nbytes * (cause is not OUTSIDE)
        if causes.total() > max(2 * self.input_bytes, _LEAST_PINS_TO_WARN):
            (_, call, reason), _ = causes.most_common(1)[0]
            self.manager.warn_once(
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
