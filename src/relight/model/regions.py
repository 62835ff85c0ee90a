"""Functions under `relight.checkpoint`, which belong to no enabled model."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from relight.errors import warn
from relight.ir.graph import Stages
from relight.model import fallbacks
from relight.model.fallbacks import obstacle, stock_checkpoint
from relight.model.forward import first_tensor
from relight.plan.profile import profile_of
from relight.replay import audit
from relight.replay.tape import Owner, Tape
from relight.trace import recorder, selftest
from relight.trace.request import Request
from relight.values import engines


class _Region(Request, Owner):
    """One run of a function under `checkpoint`."""

    step = 0  # counts backwards
    schedules: ClassVar[WeakIdKeyDictionary] = WeakIdKeyDictionary()

    def __init__(self, function: Callable[..., Any], args: Any) -> None:
        self.schedule = self.schedules.setdefault(_owner(function, args), audit.Schedule())
        self.looks_closely = self.schedule.looks_closely
        self.listens_below = self.schedule.listens_below
        self.audits = self.schedule.is_due(_Region.step)

    def recorded(self, tape: Tape) -> None:
        tape.owner, self.schedule.looks_closely = self, self.looks_closely
        self.schedule.listens_below = self.listens_below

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


def taped(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled() or recorder.current.off:
        return function(*args, **kwargs)
    if recorder.current.recorder or recorder.current.again:
        return recorder.nested(function, args, kwargs, partial(function, *args, **kwargs))
    if selftest.failure():
        return stock_checkpoint(function, args, kwargs)
    if why := obstacle():
        warn(f"a checkpointed function runs plainly and saves no memory: {why}.")
        return function(*args, **kwargs)
    hidden = first_tensor((args, kwargs))
    if hidden is not None and hidden.device.type != "cpu":
        device = hidden.device
    else:  # a closure may hold tensors on a GPU
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    if device.type not in fallbacks.DEVICE_TYPES:
        return stock_checkpoint(function, args, kwargs)
    engines.prepare()
    return recorder.record(_Region(function, args), device, partial(function, *args, **kwargs))
