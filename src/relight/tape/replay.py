"""The executor: runs a program on tensors. It decides nothing."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from relight import _torch
from relight.errors import ReplayError
from relight.tape import ambient
from relight.tape.arguments import Positional, inner_tensors, tensors_in, writable
from relight.tape.graph import Program
from relight.tape.layout import RESULT, SAVED, WRITTEN, Layout, Make, Read
from relight.tape.views import copy_of_storage, view

# (function, arguments with None for tensors, keywords, settings, generator states, tensors saved)
Call = tuple[Callable[..., Any], list[Any], dict[str, Any], ambient.Settings, ambient.Draws, int]


class Audit(Protocol):
    forward: dict[int, Tensor]  # by the values that it wants to see again

    def again(self, value: int, tensor: Tensor) -> None: ...


class _Enough(Exception):
    """Stops a call that has saved all that is wanted of it, before its kernel runs."""


def never_unpacked(_: object) -> Tensor:
    raise ReplayError("relight: a replayed call ran autograd of its own, which cannot be repeated")


def run(
    layout: Layout,
    calls: Sequence[Call],
    program: Program,
    values: dict[int, Tensor],
    audit: Audit | None = None,
) -> None:
    """Turn `values` from the program's inputs into the values that it was sliced for.

    No value requires a gradient. A call whose kernel may depend on that, or whose saved tensors
    are wanted, gets arguments that do as in forward. The graph that this builds is thrown away.
    """
    saved: list[Tensor] = []
    audited = audit.forward if audit else {}
    wiring, gradless, settings_in_force = layout.wiring, layout.gradless, None
    _torch.push_saved_hooks(saved.append, never_unpacked)
    try:
        with ambient.LOCK, ambient.Switchboard() as switchboard:
            for index, stores, frees, stops_early in program.instructions:
                op, reads, makes = wiring[index]
                func, template, kwargs, settings, draws, saves = calls[index]
                if settings is not settings_in_force:
                    switchboard.set(settings_in_force := settings)
                args = template.copy()
                # A `Positional` may put its tensors into wrappers, which the layout does not show.
                is_gradless = stores == gradless[index] and type(func) is not Positional
                if is_gradless:
                    for place, value, shape, _ in reads:
                        args[place] = values[value] if shape is None else view(values[value], shape)  # type: ignore[arg-type]
                else:
                    _fill_as_in_forward(args, reads, makes, values)
                for value in frees:
                    del values[value]
                result = None
                if stops_early:
                    _call_until_saved(func, args, kwargs, saved, saves)
                elif draws:
                    with ambient.rewound(draws):
                        result = func(*args, **kwargs)
                else:
                    result = func(*args, **kwargs)
                if (
                    is_gradless
                    and op.ignores_grad
                    and type(result) is Tensor
                    and stores[0] not in audited
                ):
                    values[stores[0]] = result
                    del args, result
                    continue
                for make in makes:
                    if (value := make[2]) in stores:
                        values[value] = _collect(op.name, make, result, args, saved, saves)
                        if audit and value in audited:
                            audit.again(value, values[value])
                saved.clear()
                del args, result
    finally:
        _torch.pop_saved_hooks()
        saved.clear()


def _fill_as_in_forward(
    args: list[Any], reads: tuple[Read, ...], makes: tuple[Make, ...], values: dict[int, Tensor]
) -> None:
    if makes[-1][0] == WRITTEN:
        values = _with_copies(reads, makes, values)
    for place, value, shape, requires_grad in reads:
        tensor = values[value]
        if shape is not None:
            if type(shape) is int:
                args[place] = args[shape]
                continue
            tensor = view(tensor, shape)  # type: ignore[arg-type]
        if tensor.requires_grad is not requires_grad:
            tensor = tensor.detach().requires_grad_(requires_grad)
        args[place] = tensor


def _with_copies(
    reads: tuple[Read, ...], makes: tuple[Make, ...], values: dict[int, Tensor]
) -> dict[int, Tensor]:
    """The values that an in-place call reads, with copies for those that it writes."""
    own = {value: values[value] for _, value, _, _ in reads}
    places = {make[1] for make in makes if make[0] == WRITTEN}
    for place, value, _, _ in reads:
        if place in places:
            own[value] = copy_of_storage(own[value]).detach()
            if torch.is_grad_enabled() and any(read[3] for read in reads if read[1] == value):
                own[value] = writable(own[value])
    return own


def _call_until_saved(
    func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], saved: list[Tensor], n: int
) -> None:
    def pack(tensor: Tensor) -> None:
        saved.append(tensor)
        if len(saved) == n:
            raise _Enough

    _torch.push_saved_hooks(pack, never_unpacked)
    try:
        func(*args, **kwargs)
    except _Enough:
        pass
    finally:
        _torch.pop_saved_hooks()


def _collect(
    name: str, make: Make, result: Any, args: list[Any], saved: list[Tensor], saves: int
) -> Tensor:
    origin, place, _, (size, stride, offset, dtype), _ = make
    tensor: Tensor
    if origin == RESULT:
        tensor = result if type(result) is Tensor else list(tensors_in(result))[place]
    elif origin == SAVED:
        dense = [inner for each in saved for inner in inner_tensors(each)]
        if len(saved) != saves or place >= len(dense):
            raise _differs(name, f"saved {len(saved)} tensors instead of {saves}")
        tensor = dense[place]
    else:
        tensor = args[place]
    found = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    if found != (size, stride, offset, dtype):
        raise _differs(name, f"gave the layout {found} instead of {make[3]}")
    return tensor.detach() if tensor.requires_grad else tensor


def _differs(name: str, what: str) -> ReplayError:
    return ReplayError(
        f"relight: in replay, {name} {what}. It depends on something that a tape does not see. "
        "Pass its result to relight.pin()."
    )
