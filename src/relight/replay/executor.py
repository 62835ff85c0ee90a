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
from relight.ir.op import Op
from relight.ir.records import NO_BYTES, RESULT, SENT, WRITTEN, Call, Geometry, Origin, Saving
from relight.replay.audit import Audit
from relight.values.kinds import Positional, tensors_in, writable
from relight.values.views import copy_of_storage, geometry_of, view


class Invocation(NamedTuple):
    """What it takes to make a call again, besides its tensors."""

    op: Op  # without the constants that price it
    func: Callable[..., Any]
    args: list[Any]  # with None for tensors
    kwargs: dict[str, Any]
    settings: Settings
    draws: Draws
    saves: tuple[Saving, ...]


class _Enough(Exception):
    """Stops a call that has saved all that is wanted of it, before its kernel runs."""


def never_unpacked(_: object) -> Tensor:
    raise ReplayError("relight: a replayed call ran autograd of its own, which cannot be repeated")


def run(
    layout: Layout,
    invocations: Sequence[Invocation],
    program: Program,
    values: dict[int, Tensor],
    audit: Audit | None = None,
    shares_casts: bool = True,
) -> None:
    """Turns `values` from the program's inputs into the values that it was sliced for.

    No value requires a gradient. A call whose kernel may depend on that, or whose saved tensors
    are wanted, gets arguments that do as in forward. The graph that this builds is thrown away.
    """
    saved: list[Tensor] = []
    made: Any
    result: Any = None
    calls, gradless, views, in_force = layout.calls, layout.gradless, layout.views, None
    idle = layout.idle if shares_casts and not (audit or layout.graph.nested) else ()
    private.push_saved_hooks(saved.append, never_unpacked)
    try:
        with settings.LOCK, settings.Switcher() as switcher:
            for index, stores, frees, stops_early in program.instructions:
                op, func, template, kwargs, wanted_settings, draws, saves = invocations[index]
                if index in idle and len(template) + len(kwargs) <= 2:  # it names no device
                    source = calls[index].reads[0].value
                    values[stores[0]] = values.pop(source) if frees else values[source]
                    continue
                if wanted_settings is not in_force:
                    switcher.set(in_force := wanted_settings)
                args, call = template.copy(), calls[index]
                # A `Positional` may put its tensors into wrappers, which the trace does not show.
                is_gradless = stores == gradless[index] and type(func) is not Positional
                if is_gradless:
                    for place, value, at, _, _ in call[1]:
                        args[place] = (
                            values[value] if at is None else view(values[value], views[at])
                        )
                else:
                    _fill_as_in_forward(args, call, values, views)
                for value in frees:
                    del values[value]
                if stops_early:
                    _call_until_saved(func, args, kwargs, saved, len(saves))
                elif draws:
                    result = generators.rewound(draws, func, *args, **kwargs)
                else:
                    result = func(*args, **kwargs) if kwargs else func(*args)
                if is_gradless and type(result) is Tensor and op.ignores_grad and not audit:
                    values[stores[0]], result = result, None
                    continue
                made = {RESULT: list(tensors_in(result)), WRITTEN: args}
                for origin, place, value, _ in call.makes:
                    if value in stores:
                        if origin not in made:
                            made[origin] = _others(op.name, origin, saved, len(saves))
                        geometry = layout.geometries[value]
                        values[value] = _as_in_forward(op.name, made[origin], place, geometry)
                        if audit and value in audit.forward:
                            audit.again(op.name, value, values[value])
                saved.clear()
                result = made = None
    finally:
        private.pop_saved_hooks()
        saved.clear()


def with_settings(wanted: Settings, func: Callable[..., Any], *args: Any) -> Any:
    with settings.LOCK, settings.Switcher() as switcher:
        switcher.set(wanted)
        return func(*args)


def _fill_as_in_forward(
    args: list[Any], call: Call, values: dict[int, Tensor], views: Sequence[Geometry]
) -> None:
    if call.makes[-1].origin in (WRITTEN, SENT):
        values = _with_copies(call, values)
    for place, value, at, requires_grad, twin in call.reads:
        if twin is not None:
            args[place] = args[twin]
            continue
        tensor = values[value] if at is None else view(values[value], views[at])
        if tensor.requires_grad is not requires_grad:
            tensor = tensor.detach().requires_grad_(requires_grad)
        args[place] = tensor


def _with_copies(call: Call, values: dict[int, Tensor]) -> dict[int, Tensor]:
    """The values that an in-place call reads, with copies for those that it writes."""
    op, reads, makes = call
    own = {read.value: values[read.value] for read in reads}
    places = {make.place for make in makes if make.origin is WRITTEN}
    if makes[-1].origin is SENT and op.writes:  # not each of its writes has made a value
        places = {read.place for read in reads}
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


def _others(name: str, origin: Origin, saved: list[Tensor], saves: int) -> list[Tensor]:
    """Lists what a replayed call has saved, or the empty tensor that stands for its talking."""
    if origin is SENT:
        return [torch.empty(0, dtype=NO_BYTES.dtype, device="cpu")]
    if len(saved) != saves:
        raise _differs(name, f"saved {len(saved)} tensors instead of {saves}")
    return list(tensors_in(saved))


def _as_in_forward(name: str, made: list[Tensor], place: int, geometry: Geometry) -> Tensor:
    if place >= len(made):
        raise _differs(name, "made fewer tensors")
    if (found := geometry_of(tensor := made[place])) != geometry:
        raise _differs(name, f"gave the layout {tuple(found)} instead of {tuple(geometry)}")
    return tensor.detach() if tensor.requires_grad else tensor


def _differs(name: str, what: str) -> ReplayError:
    return ReplayError(
        f"relight: in replay, {name} {what}. It depends on something that a tape does not see. "
        "Pass its result to relight.pin()."
    )
