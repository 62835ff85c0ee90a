"""Functions under `relight.checkpoint`, which belong to no enabled model."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar
from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from relight.compat.guard import guarded
from relight.errors import warn
from relight.ir.graph import Stages
from relight.model import fallbacks
from relight.model.forward import first_tensor
from relight.model.history import History
from relight.plan.profile import profile_of
from relight.replay.tape import Owner, Tape
from relight.trace import recorder, selftest
from relight.trace.guide import Example
from relight.trace.request import Request
from relight.values import engines


class _RegionHistory(History):
    example: Example | None = None  # its last run


class _Region(Request, Owner):
    """One run of a function under `checkpoint`."""

    step = 0  # counts backwards
    histories: ClassVar[WeakIdKeyDictionary] = WeakIdKeyDictionary()

    def __init__(self, function: Callable[..., Any], args: Any) -> None:
        owner = _owner(function, args)
        self.history = self.histories.get(owner) or self.histories.setdefault(
            owner, _RegionHistory()
        )
        self.history.runs_again()
        schedule, self.expects = self.history.audits, self.history.example
        self.looks_closely, self.listens_below = schedule.looks_closely, schedule.listens_below
        self.audits = schedule.is_due(_Region.step)

    def recorded(self, tape: Tape, example: Example) -> None:
        history, schedule = self.history, self.history.audits
        tape.owner, history.example, history.tape = self, example, ref(tape)
        schedule.looks_closely, schedule.listens_below = self.looks_closely, self.listens_below

    def out_of_memory(self, error: BaseException, freed: bool = False) -> bool:
        return freed

    def backward_begins(self, tape: Tape) -> Stages:
        _Region.step += 1
        return profile_of(tape.layout).stages if tape.layout.graph.nested else Stages()


def near(function: Any, args: Any) -> list[Any]:
    """What a call can be seen to use: its arguments, and what its function is bound to."""
    while isinstance(function, partial):
        function, args = function.func, (*function.args, *function.keywords.values(), *args)
    found = [function, getattr(function, "__self__", None), *args]
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # its variable has no value yet
            found.append(cell.cell_contents)
    return found


def code_of(function: Any) -> object:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__code__", type(function))


def _owner(function: Any, args: Any) -> object:
    """What stays the same from step to step: a module or weight that it uses, or its code."""
    owners = (each for each in near(function, args) if isinstance(each, nn.Module | nn.Parameter))
    return next(owners, code_of(function))


def taped(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], kind: Any = None) -> Any:
    """Checkpoints one call of `function`. `kind` makes its recorder, if not the usual one."""
    run = partial(function, *args, **kwargs)
    if not torch.is_grad_enabled() or recorder.current.off:
        return run()
    if recorder.current.recorder is not None:
        return recorder.nested(function, args, kwargs, run)
    device = _device_of(first_tensor((args, kwargs)))
    if selftest.failure() or selftest.failure(device):  # which has warned
        return fallbacks.stock_checkpoint(function, args, kwargs)
    if why := fallbacks.why_untaped(device):
        warn(f"a checkpointed function cannot be taped: {why}.")
        return fallbacks.run_untaped(function, args, kwargs)
    engines.prepare()
    return guarded(recorder.record, _Region(function, args), device, run, kind)


def _device_of(hidden: Tensor | None) -> torch.device:
    if hidden is not None and not hidden.is_cpu:
        return hidden.device
    # A closure may hold tensors on a GPU.
    return torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
