"""What happens around one block's forward: the choice of a rung, and the recording."""

import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from relight import _torch
from relight.plan.profile import profile_of
from relight.runtime import engines, journal, offload
from relight.runtime.holding import Holding
from relight.runtime.journal import Entry
from relight.runtime.manager import Account, Manager, PlainRun
from relight.runtime.wrapping import Role, bytes_of, first_tensor
from relight.sizes import format_size
from relight.tape import audit, recorder
from relight.tape.arguments import CONSTANT_TYPES
from relight.tape.graph import Program
from relight.tape.layout import Layout
from relight.tape.storages import OUTSIDE
from relight.tape.tape import Cause, Host, Tape
from relight.tape.values import Guard

_UNKNOWN_BLOCK = 64  # working memory per byte of input, for a block that has never run
_PLAIN_SHARE = 0.5  # a plain block cannot be evicted, so the rest stays for further forwards
_MOST_EXTRA_AUDITS = 8
_LONG_TAPE = 256  # calls
_LEAST_PINS_TO_WARN = 2**12


def obstacle() -> str:
    """Why nothing can be taped here and now, if so. A second run would not be safe either."""
    if _torch.transforms_active() or not _torch.saved_hooks_allowed():
        return "a torch.func transform is active"
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return "torch.jit is tracing"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    if _torch.forward_mode_active():
        return "forward-mode differentiation is active"
    if _torch.dispatch_modes():
        return "a TorchDispatchMode is active, and may change what calls do"
    return ""


def compiled_checkpoint(forward: Any, taped: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Hands a block to torch's checkpoint, which the compiler understands.

    If the compiler gives up on it, that checkpoint runs eagerly, and would run the block's Python
    twice. So the block is taped inside it then, which leaves it nothing to recompute.
    """

    def inside(*args: Any) -> Any:
        return forward(*args, **kwargs) if torch.compiler.is_compiling() else taped(args, kwargs)

    return torch.utils.checkpoint.checkpoint(inside, *args, use_reentrant=False)


class Block(Role):
    DEVICE_TYPES = ("cpu", "cuda", "meta")

    def __init__(self, manager: Manager, name: str) -> None:
        super().__init__(manager, name)
        self.layout: Layout | None = None  # of its last run
        self.input_bytes = 0
        self.entry = Entry(name)  # of its last recorded run
        self.runs = 0
        self.extra_audits = 0
        self.inner_units: list[nn.Module] = []

    def compiled(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return compiled_checkpoint(forward, partial(self.run, module, forward), args, kwargs)

    def run(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if recorder.current.recorder is not None:
            return forward(*args, **kwargs)  # already on an outer tape
        hidden = args[0] if args and type(args[0]) is Tensor else first_tensor((args, kwargs))
        if (run := self.manager.plain_run) is not None:
            if run.covers(self.layout, hidden):
                run.blocks_left -= 1
                run.account.blocks_run += 1
                run.account.journal.entries.append(self._plain_entry(run.layout, run.input_bytes))
                return forward(*args, **kwargs)
            run.end()
            self.manager.plain_run = None
        sample = next(module.parameters(), None) if hidden is None else hidden
        device = torch.get_default_device() if sample is None else sample.device
        account = self.manager.account(device, self)
        self.manager.block_begins(account)
        entry = Entry(self.name)
        account.journal.entries.append(entry)
        if not (hidden is not None and hidden.requires_grad) and _is_frozen(module, args, kwargs):
            entry.untaped = "nothing in it needs a gradient"
            return forward(*args, **kwargs)
        if why := obstacle():
            self._fall_back(entry, f"{why}, so it runs plainly and saves no memory")
            return forward(*args, **kwargs)
        if device.type not in self.DEVICE_TYPES:
            self._fall_back(entry, f"it is on {device.type}, so torch's checkpoint runs it twice")
            function = partial(forward, **kwargs)
            return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)

        nbytes = 0 if hidden is None or hidden.is_nested else bytes_of(hidden)
        entry.input_bytes = nbytes
        signature = _signature(module, args, kwargs)
        if nbytes and hidden is not None:
            account.journal.batch = account.journal.batch or tuple(hidden.shape)
        exact = self.layout and self.manager.layouts.get((self.layout.graph, signature))
        if exact and hidden is not None and self._may_run_plainly(module, account, exact, nbytes):
            account.journal.entries[-1] = self._plain_entry(exact, nbytes)
            return self._start_plain_run(account, exact, hidden, forward(*args, **kwargs))
        visit = Visit(self, module, account, entry, signature, nbytes)
        visit.prepare(exact or self.manager.layouts.get((type(module), signature)))
        with engines.off_the_tape(self.inner_units) if self.inner_units else nullcontext():
            return recorder.record(visit, device, partial(forward, *args, **kwargs))

    def _fall_back(self, entry: Entry, why: str) -> None:
        entry.untaped, entry.is_fallback = why, True
        self.manager.warn_once(why, f"{self.name or 'the model'} cannot be taped: {why}.")

    def _may_run_plainly(self, module: Any, account: Account, layout: Layout, nbytes: int) -> bool:
        manager, profile = self.manager, profile_of(layout)
        need = (1 + account.blocks_to_come()) * profile.plain_bytes + manager.head_ratio * nbytes
        return (
            account.ledger.used + need + profile.backward_peak() <= _PLAIN_SHARE * account.limit
            and not engines.gathers_by_hand(module)
            # An outer checkpoint must find the same tensors saved each time that it runs us.
            and _torch.top_saved_hooks() is None
        )

    def _start_plain_run(
        self, account: Account, layout: Layout, hidden: Tensor, result: Any
    ) -> Any:
        """Books the like blocks that follow too, so that they have nothing to work out."""
        profile, output = profile_of(layout), first_tensor(result)
        to_come = account.blocks_to_come()
        nbytes = (1 + to_come) * profile.plain_bytes
        account.make_room(nbytes + profile.backward_peak())
        if output is not None and output.grad_fn is not None:
            line = account.ledger.count_until_backward(output, nbytes)
            self.manager.plain_run = PlainRun(
                account, layout, hidden.shape, bytes_of(hidden), line, profile.plain_bytes, to_come
            )
        return result

    def _plain_entry(self, layout: Layout, nbytes: int) -> Entry:
        pinned = self.entry.pinned_bytes * nbytes // (self.input_bytes or 1)
        why = "everything fits, so it runs plainly"
        return Entry(self.name, layout, nbytes, pinned, self.entry.chained, untaped=why)

    def audit_is_due(self) -> bool:
        self.runs += 1
        unaudited = self.layout is not None and self.layout.graph not in journal.places
        if unaudited and self.extra_audits < _MOST_EXTRA_AUDITS:
            self.extra_audits += 1
            return True
        return audit.is_due(self.runs)


def _is_frozen(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """An argument of unknown type, such as a cache, may hold a tensor that needs a gradient."""
    leaves = _torch.tree_leaves((args, kwargs))
    return all(
        not each.requires_grad if isinstance(each, Tensor) else type(each) in CONSTANT_TYPES
        for each in itertools.chain(leaves, module.parameters())
    )


def _signature(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Enough of a call to expect the same layout again. A wrong guess costs no numbers."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and not x.is_nested]
    shapes = tuple([(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors])
    return (
        shapes,
        module.training,
        torch.is_autocast_enabled("cuda"),
        torch.is_autocast_enabled("cpu"),
    )


class Visit(Host):
    """One recorded run of a block."""

    def __init__(
        self,
        block: Block,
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
        self.chains = not (engines.is_sharded(module) or is_last or self.offloads)
        self.audits = block.audit_is_due() and device_type != "meta"
        self.module = ref(module)
        self.names: dict[int, str] = {}
        if self.audits:
            block.inner_units = engines.inner_units(module)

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
