"""What happens around one block's forward: it is taped, runs plainly, or falls back."""

import itertools
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from relight import _torch
from relight.plan.profile import profile_of
from relight.runtime import engines, journal
from relight.runtime.journal import Entry
from relight.runtime.manager import Account, Manager, PlainRun
from relight.runtime.visit import Visit
from relight.runtime.wrapping import Role, bytes_of, first_tensor
from relight.tape import audit, recorder
from relight.tape.arguments import CONSTANT_TYPES
from relight.tape.layout import Layout

_PLAIN_SHARE = 0.5  # a plain block cannot be evicted, so the rest stays for further forwards
_PLAIN = "everything fits, so it runs plainly"
_MOST_EXTRA_AUDITS = 8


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


def stock_checkpoint(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inner = partial(function, **kwargs)
    return torch.utils.checkpoint.checkpoint(inner, *args, use_reentrant=False)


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
        self.entry = Entry(name)  # of its last run that was recorded, or planned as plain
        self.audits = audit.Schedule()
        self.has_backward_hooks = False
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
        trains = (hidden is not None and hidden.requires_grad) or self._saved_last_time()
        if not trains and _is_frozen(module, args, kwargs):
            entry.untaped = "nothing in it needs a gradient"
            return forward(*args, **kwargs)
        if why := obstacle():
            self._fall_back(entry, f"{why}, so it runs plainly and saves no memory")
            return forward(*args, **kwargs)
        if device.type not in self.DEVICE_TYPES:
            self._fall_back(entry, f"it is on {device.type}, so torch's checkpoint runs it twice")
            return stock_checkpoint(forward, args, kwargs)

        engines.prepare()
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

    def untaped(self, module: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        entries = self.manager.journal.entries
        if any(entry.name == self.name for entry in entries):
            entries.clear()
        entries.append(Entry(self.name, untaped=self.manager.failure, is_fallback=True))
        return stock_checkpoint(forward, args, kwargs)

    def _saved_last_time(self) -> bool:
        return self.layout is not None and bool(self.layout.graph.saves)

    def _fall_back(self, entry: Entry, why: str) -> None:
        entry.untaped, entry.is_fallback = why, True
        self.manager.warn_once(why, f"{self.name or 'the model'} cannot be taped: {why}.")

    def _may_run_plainly(self, module: Any, account: Account, layout: Layout, nbytes: int) -> bool:
        manager, profile = self.manager, profile_of(layout)
        need = (1 + account.blocks_to_come()) * profile.plain_bytes + manager.head_ratio * nbytes
        return (
            account.ledger.used + need + profile.backward_peak() <= _PLAIN_SHARE * account.limit
            and not engines.gathers_by_hand(module)
            # Plain autograd would read a weight's old place, where replay looks for its values.
            and not manager.weights_move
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
        entry = self.entry
        if entry.untaped != _PLAIN or entry.layout is not layout:
            pinned = entry.pinned_bytes * nbytes // (entry.input_bytes or 1)
            self.entry = Entry(self.name, layout, nbytes, pinned, entry.chained, untaped=_PLAIN)
        return self.entry

    def audit_is_due(self, step: int) -> bool:
        is_due = self.audits.is_due(step)
        unaudited = self.layout is not None and self.layout.graph not in journal.places
        if unaudited and self.extra_audits < _MOST_EXTRA_AUDITS:
            self.extra_audits += 1
            return True
        return is_due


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
