"""The executor: runs a program on tensors. It decides nothing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relight.compat import generators, private, settings
from relight.compat.generators import Draws
from relight.compat.settings import Settings
from relight.errors import ReplayError
from relight.ir.graph import Program
from relight.ir.layout import Layout
from relight.ir.records import RESULT, SAVED, WRITTEN, Geometry, Make, Read
from relight.replay.audit import Fingerprints
from relight.values.kinds import Positional, inner_tensors, tensors_in, writable
from relight.values.views import copy_of_storage, view


class Invocation(NamedTuple):
    """What it takes to make a call again, besides its tensors."""

    func: Callable[..., Any]
    args: list[Any]  # with None for tensors
    kwargs: dict[str, Any]
    settings: Settings
    draws: Draws
    saves: tuple[Geometry | None, ...]  # of each tensor that autograd saved; None for a weight


class _Enough(Exception):
    """Stops a call that has saved all that is wanted of it, before its kernel runs."""


def never_unpacked(_: object) -> Tensor:
    raise ReplayError("relight: a replayed call ran autograd of its own, which cannot be repeated")


def run(
    layout: Layout,
    invocations: Sequence[Invocation],
    program: Program,
    values: dict[int, Tensor],
    audit: Fingerprints | None = None,
) -> None:
    """Turn `values` from the program's inputs into the values that it was sliced for.

    No value requires a gradient. A call whose kernel may depend on that, or whose saved tensors
    are wanted, gets arguments that do as in forward. The graph that this builds is thrown away.
    """
    saved: list[Tensor] = []
    audited = audit.forward if audit else {}
    calls, gradless, settings_in_force = layout.calls, layout.gradless, None
    private.push_saved_hooks(saved.append, never_unpacked)
    try:
        with settings.LOCK, settings.Switcher() as switcher:
            for index, stores, frees, stops_early in program.instructions:
                op, reads, makes = calls[index]
                func, template, kwargs, wanted_settings, draws, saves = invocations[index]
                if wanted_settings is not settings_in_force:
                    switcher.set(settings_in_force := wanted_settings)
                args = template.copy()
                # A `Positional` may put its tensors into wrappers, which the layout does not show.
                is_gradless = stores == gradless[index] and type(func) is not Positional
                if is_gradless:
                    for place, value, shape, _, _ in reads:
                        args[place] = values[value] if shape is None else view(values[value], shape)
                else:
                    _fill_as_in_forward(args, reads, makes, values)
                for value in frees:
                    del values[value]
                result = None
                if stops_early:
                    _call_until_saved(func, args, kwargs, saved, len(saves))
                elif draws:
                    with generators.rewound(draws):
                        result = func(*args, **kwargs)
                else:
                    result = func(*args, **kwargs) if kwargs else func(*args)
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
                    if (value := make.value) in stores:
                        values[value] = _collect(op.name, make, result, args, saved, len(saves))
                        if audit and value in audited:
                            audit.again(value, values[value])
                saved.clear()
                del args, result
    finally:
        private.pop_saved_hooks()
        saved.clear()


def _fill_as_in_forward(
    args: list[Any], reads: tuple[Read, ...], makes: tuple[Make, ...], values: dict[int, Tensor]
) -> None:
    if makes[-1].origin is WRITTEN:
        values = _with_copies(reads, makes, values)
    for place, value, shape, requires_grad, twin in reads:
        if twin is not None:
            args[place] = args[twin]
            continue
        tensor = values[value] if shape is None else view(values[value], shape)
        if tensor.requires_grad is not requires_grad:
            tensor = tensor.detach().requires_grad_(requires_grad)
        args[place] = tensor


def _with_copies(
    reads: tuple[Read, ...], makes: tuple[Make, ...], values: dict[int, Tensor]
) -> dict[int, Tensor]:
    """The values that an in-place call reads, with copies for those that it writes."""
    own = {read.value: values[read.value] for read in reads}
    places = {make.place for make in makes if make.origin is WRITTEN}
    for value in {read.value for read in reads if read.place in places}:
        own[value] = copy_of_storage(own[value]).detach()
        if torch.is_grad_enabled() and any(r.requires_grad for r in reads if r.value == value):
            own[value] = writable(own[value])
    return own


def _call_until_saved(
    func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], saved: list[Tensor], n: int
) -> None:
    def pack(tensor: Tensor) -> None:
        saved.append(tensor)
        if len(saved) == n:
            raise _Enough

    private.push_saved_hooks(pack, never_unpacked)
    try:
        func(*args, **kwargs)
    except _Enough:
        pass
    finally:
        private.pop_saved_hooks()


def _collect(
    name: str, make: Make, result: Any, args: list[Any], saved: list[Tensor], saves: int
) -> Tensor:
    origin, place = make.origin, make.place
    tensor: Tensor
    if origin is RESULT:
        tensor = list(tensors_in(result))[place]
    elif origin is SAVED:
        dense = [inner for each in saved for inner in inner_tensors(each)]
        if len(saved) != saves or place >= len(dense):
            raise _differs(name, f"saved {len(saved)} tensors instead of {saves}")
        tensor = dense[place]
    else:
        tensor = args[place]
    found = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    if found != make.geometry:
        raise _differs(name, f"gave the layout {found} instead of {tuple(make.geometry)}")
    return tensor.detach() if tensor.requires_grad else tensor


def _differs(name: str, what: str) -> ReplayError:
    return ReplayError(
        f"relight: in replay, {name} {what}. It depends on something that a tape does not see. "
        "Pass its result to relight.pin()."
    )
