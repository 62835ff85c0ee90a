"""One recorded run of a block: the rung that it aims at, and its place on the ledger."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import ref

from torch import nn

from relight import _torch
from relight.plan.profile import profile_of
from relight.runtime import engines, journal, offload
from relight.runtime.holding import Holding
from relight.runtime.journal import Entry
from relight.runtime.manager import Account
from relight.sizes import format_size
from relight.tape.graph import Program
from relight.tape.layout import Layout
from relight.tape.storages import OUTSIDE
from relight.tape.tape import Cause, Host, Tape
from relight.tape.values import Guard

if TYPE_CHECKING:
    from relight.runtime.block import Block

_UNKNOWN_BLOCK = 64  # working memory per byte of input, for a block that has never run
_LONG_TAPE = 256  # calls
_LEAST_PINS_TO_WARN = 2**12


class Visit(Host):
    """One recorded run of a block."""

    def __init__(
        self,
        block: "Block",
        module: nn.Module,
        account: Account,
        entry: Entry,
        signature: Any,
        input_bytes: int,
    ) -> None:
        self.block, self.account, self.entry = block, account, entry
        self.name = block.name or "the model"
        self.keys = type(module), signature
        self.input_bytes = input_bytes
        self.discrete_bytes = input_bytes or self.discrete_bytes
        self.rung: int | None = 0
        device_type = account.ledger.device.type
        self.offloads = block.manager.settings.offload and device_type in offload.DEVICE_TYPES
        is_last = not account.blocks_to_come()
        self.trusts_weights = engines.is_sharded(module)
        self.audits = block.audit_is_due(account.step) and device_type != "meta"
        self.module = ref(module)
        self.names: dict[int, str] = {}
        if self.audits:
            block.inner_units = engines.inner_units(module)
            block.has_backward_hooks = any(map(_torch.has_backward_hooks, module.modules()))
        # Rebuilding an output needs the weights before the block's own backward brings them back.
        may_be_away = self.trusts_weights or block.has_backward_hooks or block.manager.weights_move
        self.chains = not (may_be_away or is_last or self.offloads)

    def prepare(self, expected: Layout | None) -> None:
        """Make room for the forward, and aim at the highest rung that fits."""
        account, ledger, block = self.account, self.account.ledger, self.block
        layout, scale, self.expects = expected or block.layout, 1.0, expected
        if expected is not None and self.audits and len(expected.wiring) > _LONG_TAPE:
            self.like_audits = account.audited[expected.graph]
        self.labels = self.audits and (expected is None or expected.graph not in journal.places)
        if layout is None:
            need = _UNKNOWN_BLOCK * self.input_bytes
            ledger.evict(need, account.limit)
            self.allowance = int(account.limit - ledger.used - need)
            self.keeps, self.rung = (None, None) if self.allowance > 0 else (frozenset(), 0)
            return
        if expected is None:
            scale = self.input_bytes / max(block.input_bytes, 1)
        profile, worst = profile_of(layout), max(scale, scale * scale)  # attention may be quadratic
        rung = 0
        if account.limit > 0:
            rung = len(profile.rungs) - 1
            # What is worth more than a block's input is not given up for anything optional.
            dearest = profile.forward_seconds * scale / max(self.input_bytes, 1)
            ledger.evict(worst * profile.forward_peak(rung), account.limit, dearest)
            while rung and ledger.used + worst * profile.forward_peak(rung) > account.limit:
                rung -= 1
            self.keeps = profile.rungs[rung].keeps
            self.allowance = int(account.limit - ledger.used)
            self.rung = None if rung == len(profile.rungs) - 1 else rung
        account.make_room(scale * profile.forward_peak(rung))

    def locate(self) -> str:
        if not self.names and (module := self.module()) is not None:
            self.names = {id(each): name for name, each in module.named_modules()}
        found = (self.names.get(id(module)) for module in _torch.running_modules())
        return next((name for name in found if name is not None), "")

    def recorded(self, tape: Tape) -> None:
        block, account, layout = self.block, self.account, tape.layout
        if self.entry.layout is not None:  # the block ran a backward, which cut its tape
            self.entry = Entry(block.name)
            account.journal.entries.append(self.entry)
        if tape.places:
            journal.places[layout.graph] = tape.places
        block.layout, block.input_bytes, block.entry = layout, self.input_bytes, self.entry
        for key in (layout.graph, self.keys[0]):
            if block.manager.layouts.get((key, self.keys[1])) is not layout:
                block.manager.layouts.put((key, self.keys[1]), layout)
        holding = tape.account = Holding(tape, account, self.entry, self.rung)
        if self.offloads:
            holding.freight = offload.Freight(account)
            if self._short_of_memory(holding):
                holding.freight.ship(holding, tape)
        account.ledger.offer(holding)
        if self.audits:
            account.audited[layout.graph] += 1
            if not self.trusts_weights:
                account.audited_tapes.add(tape)
            self._warn_of_pins()

    def _short_of_memory(self, holding: Holding) -> bool:
        account, to_come = self.account, self.account.blocks_to_come()
        need = to_come * holding.profile.plain_bytes + holding.profile.backward_peak()
        return to_come > 0 and account.ledger.used + need > account.limit

    def _warn_of_pins(self) -> None:
        causes: Counter[Cause] = Counter()
        for cause, nbytes in self.entry.pins:
            causes[cause] += nbytes * (cause is not OUTSIDE)
        if causes.total() > max(2 * self.input_bytes, _LEAST_PINS_TO_WARN):
            (_, call, reason), _ = causes.most_common(1)[0]
            self.block.manager.warn_once(
                "pins",
                f"{self.name} pins {format_size(causes.total())}, more than twice its input, "
                f"mostly for {call}: {reason}. The numbers are right, but less memory is saved. "
                "relight.replayable() declares a Function or operator safe to run again.",
            )

    def backward_begins(self, tape: Tape) -> Sequence[frozenset[int]]:
        stages: Sequence[frozenset[int]] = tape.account.backward_begins(tape)
        return stages

    def backward_ends(self, tape: Tape) -> None:
        tape.account.backward_ends(tape)

    def replayed(self, tape: Tape, program: Program) -> None:
        tape.account.entry.programs.append(program)

    def rebuilt(self, guard: Guard) -> None:
        self.account.ledger.count(guard, guard.nbytes)

    def make_room(self, nbytes: int) -> None:
        self.account.ledger.evict(nbytes, self.account.limit)

    def out_of_memory(self, error: BaseException, freed: bool = False) -> bool:
        return self.account.out_of_memory(error, freed)
