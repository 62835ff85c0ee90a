"""Proves which axes a call leaves unmixed, and finds what it will give without making it.

The axes follow from the op's rule and the call's own arguments. A run on two rows then shows the
result's dtype and order in memory, as this device and autocast choose them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from relight.cache import Cache
from relight.compat import generators, settings
from relight.compat.private import is_copy_on_write
from relight.errors import is_out_of_memory
from relight.ir.rowwise import COPIES, PRODUCTS, Form, RowRule
from relight.rows.lazy import Lazy
from relight.rows.operation import Axes, Operation, Outline, as_tuple, outline_of
from relight.rows.rows import Rows, order_of
from relight.values import arming
from relight.values.kinds import Hole, Positional
from relight.values.views import geometry_of
from relight.values.weights import is_weight

_SAMPLE_ROWS, _SAMPLE_COLUMNS = 2, 16
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19)
_REFUSED_KEYWORDS = {"out", "axis", "memory_format", "out_dtype"}

_operations: Cache[tuple[Operation | None]] = Cache(4096)


class _Unproved(Exception):
    pass


def operation_for(
    name: str, rule: RowRule, template: Positional, tensors: Sequence[Tensor], objects: Any = ()
) -> Operation | None:
    """Proves a call row-wise, or gives None. Lazy tensors among `tensors` stay lazy."""
    inputs, present = tuple(map(outline_of, tensors)), settings.all_settings()
    devices = tuple(each.device for each in tensors)
    # As text, since 1, 1.0 and True are equal.
    key: Any = template.func, repr((template.args, template.kwargs, present)), inputs, devices
    if (known := _operations.get(key)) is not None:
        return known[0]
    draft = Operation(name, rule, template, present, inputs, (), {})
    is_kernel = rule.form is Form.KERNEL
    try:
        found = _prove_kernel(draft, tensors, objects) if is_kernel else _prove(draft, devices)
    except Exception as error:  # if the fault is the caller's, the real call raises it again
        if is_kernel or is_out_of_memory(error):
            return None
        found = None
    if found and is_kernel:  # its objects may decide its result, so it is proved every time
        key = key, found.results
    return (_operations.get(key) or _operations.put(key, (found,)))[0]


def _prove_kernel(draft: Operation, tensors: Sequence[Tensor], objects: Any) -> Operation:
    """Proves a kernel that is declared with `rows`, by a run on two rows and its real weights."""
    inputs, rows = draft.inputs, draft.rule.rows
    holes = [each for at, each in enumerate(draft.template.args) if at in rows]
    places = [each.place for each in holes if type(each) is Hole and each.place >= 0]
    if len(places) < len(rows) or len({inputs[at].size[:-1] for at in places}) > 1:
        raise _Unproved
    if any(key[0] != "_" for each in tensors for key in vars(each)):  # a tile would lack it
        raise _Unproved
    outer = inputs[places[0]].size[:-1]
    axes: Axes = {
        axis: tuple(axis if at in places else None for at in range(len(inputs)))
        for axis, length in enumerate(outer)
        if length >= _SAMPLE_ROWS
    }
    others = [each for at, each in enumerate(tensors) if at not in places]
    if not axes or 0 in outer or any(type(each) is Lazy for each in others):
        raise _Unproved
    axis, samples = max(axes, key=outer.__getitem__), list(tensors)
    for at in places:
        samples[at] = _sample(inputs[at], tensors[at].device, axis)
    before = generators.states_of(generators.generators_for(samples, {}))
    armed = [each for each in others if not is_weight(each) and is_copy_on_write(each)]
    try:
        with torch.no_grad():
            result = draft.template(*samples, *objects)
    finally:
        generators.restore(drawn := generators.moved(before))
        for each in armed:  # it takes pointers, but by its rule it only reads
            arming.rearm(each)
    if drawn or type(result) is not Tensor or result.shape[:-1] != samples[places[0]].shape[:-1]:
        raise _Unproved
    if not result.is_floating_point() or any(map(result.is_set_to, samples)):
        raise _Unproved
    size = torch.Size([*outer, result.shape[-1]])
    return replace(draft, results=(_outline_like(result, size, draft.trains),), axes=axes)


def _prove(draft: Operation, devices: Sequence[torch.device]) -> Operation:
    form, inputs = draft.rule.form, draft.inputs
    args, kwargs = draft.template.args, draft.template.kwargs
    is_refused = any(kwargs.get(name) is not None for name in _REFUSED_KEYWORDS)
    if is_refused or not form.can_be_put_off or kwargs.get("inplace") or not args:
        raise _Unproved
    if any(each.dtype.is_complex or 0 in each.size for each in inputs):
        raise _Unproved
    if form in (Form.VIEW, Form.RESHAPE):
        return _prove_view(draft)
    size = _size_of_result(draft)
    axes = _axes(draft, size)
    shrink = _narrowed if form in PRODUCTS else torch.Size  # or a sample would copy the weight
    expected, places = shrink(size), list[int | None]([None] * len(inputs))
    if axes or not size or inputs[0].size[:-1].numel() > 1:  # a single row is its own sample
        axis = max(axes, key=lambda each: size[each])
        expected, places = Rows(axis, 0).size_of_tile(expected, _SAMPLE_ROWS), [*axes[axis]]
    samples = [
        _sample(outline._replace(size=shrink(outline.size)), device, at)
        for outline, device, at in zip(inputs, devices, places, strict=True)
    ]
    versions = [each._version for each in samples]
    with torch.no_grad():
        result = draft.template(*samples)
    device = next(each for each, outline in zip(devices, inputs, strict=True) if outline.size)
    if (
        type(result) is not Tensor
        or result.shape != expected
        or result.device != device
        or result.dtype.is_complex
        or versions != [each._version for each in samples]
    ):
        raise _Unproved
    trains = draft.trains and draft.name != "detach"
    if trains and not result.is_floating_point():  # a stretch's gradient must reach all it trains
        raise _Unproved
    is_identity = result is samples[0]
    if draft.name == "contiguous":  # two rows do not show whether all of them are
        is_identity, result = inputs[0].on_meta().is_contiguous(), result.new_empty(result.shape)
    results = (_outline_like(result, size, trains),)
    return replace(draft, results=results, axes=axes, is_identity=is_identity)


def _outline_like(sample: Tensor, size: torch.Size, trains: bool) -> Outline:
    stride = torch.empty_permuted(size, order_of(sample.stride()), device="meta").stride()
    return Outline(size, stride, sample.dtype, trains)


def _narrowed(size: Sequence[int]) -> torch.Size:
    return torch.Size([min(each, _SAMPLE_COLUMNS) for each in size])


def _sample(outline: Outline, device: torch.device, axis: int | None) -> Tensor:
    size = list(outline.size)
    if axis is not None:
        size[axis] = _SAMPLE_ROWS
    stored = [extent if step else 1 for extent, step in zip(size, outline.stride, strict=True)]
    made = torch.empty_permuted(
        stored, order_of(outline.stride), dtype=outline.dtype, device=device
    )
    return made.fill_(1).expand(size)


def _size_of_result(draft: Operation) -> torch.Size:
    sizes = [each.size for each in draft.inputs]
    if draft.rule.form is Form.ELEMENTWISE:
        return torch.Size(torch.broadcast_shapes(*sizes))
    if draft.rule.form in COPIES:
        if sizes[1:]:
            raise _Unproved
        return sizes[0]
    if draft.rule.form is Form.GROUPED:
        args, kwargs = draft.template.args, draft.template.kwargs
        is_plain = args == (Hole(0), Hole(1)) and kwargs.get("offs") == Hole(2)
        if not is_plain or list(map(len, sizes)) != [2, 3, 1] or sizes[0][1] != sizes[1][1]:
            raise _Unproved
        return torch.Size([sizes[0][0], sizes[1][2]])
    # All of one dtype, since autocast does not reach the meta device.
    result = draft.template(*[torch.empty(each, device="meta") for each in sizes])
    if not isinstance(result, Tensor):
        raise _Unproved
    return result.shape


def _axes(draft: Operation, size: torch.Size) -> Axes:
    rule, inputs = draft.rule, draft.inputs
    args, kwargs = draft.template.args, draft.template.kwargs
    rank, first = len(size), len(inputs[0].size)
    long = [axis for axis in range(rank) if size[axis] >= _SAMPLE_ROWS]

    def broadcast(outline: Outline, axis: int) -> int | None:
        own = axis - rank + len(outline.size)
        return own if own >= 0 and outline.size[own] > 1 else None

    if rule.form in (Form.ELEMENTWISE, *COPIES):
        return {axis: tuple(broadcast(each, axis) for each in inputs) for axis in long}
    if rule.form is Form.PRODUCT:
        left, right = draft.factors
        is_plain = args[left : right + 1] == (Hole(left), Hole(right)) and set(kwargs) <= {"bias"}
        if not is_plain or len(inputs[right].size) < 2 or len(inputs[left].size) != rank:
            raise _Unproved
        return {
            axis: tuple(
                None if (at, axis) == (right, rank - 2) else broadcast(each, axis)
                for at, each in enumerate(inputs)
            )
            for axis in long
            if axis < rank - 1
        }
    if rule.form is Form.GROUPED:
        return {axis: (axis, None, None) for axis in long if axis == 0}
    if rule.form is Form.NORM:
        mixed = len(args[1] if args[1:] else kwargs.get("normalized_shape", size))
        return {axis: (axis, *[None] * len(inputs[1:])) for axis in long if axis < rank - mixed}
    if any(len(each.size) != first for each in inputs):
        raise _Unproved
    dims = _dims(rule, args, kwargs, max(rank, first))
    if rule.form is Form.STACKS:
        return {a: (a - (a > min(dims)),) * len(inputs) for a in long if a not in dims}
    if rank == first:
        return {axis: (axis,) * len(inputs) for axis in long if axis not in dims}
    left_over = [axis for axis in range(first) if axis not in dims]
    return {axis: (left_over[axis],) for axis in long}


def _dims(rule: RowRule, args: tuple[Any, ...], kwargs: dict[str, Any], rank: int) -> set[int]:
    """Gives the axes that the call spells out. Defaults differ from op to op, so none counts."""
    given = args[rule.place] if len(args) > rule.place else kwargs.get("dim")
    dims: Any = given if type(given) in (tuple, list) else [given]
    if not dims or any(type(each) is not int for each in dims):
        raise _Unproved
    return {each % rank for each in dims}


def _prove_view(draft: Operation) -> Operation:
    """Proves a view on the meta device, which tells exactly what it is."""
    (source,) = draft.inputs
    result = draft.template(whole := source.on_meta())
    parts = as_tuple(result)
    is_view = all(each is whole or each._base is whole for each in parts)
    if any(each.dtype is not source.dtype or not each.numel() for each in parts):
        raise _Unproved
    if draft.rule.form is Form.VIEW and not is_view:
        raise _Unproved
    return replace(
        draft,
        results=tuple(outline_of(x)._replace(requires_grad=draft.trains) for x in parts),
        axes=_axes_of_view(draft.template, source.size) if draft.rule.form is Form.VIEW else {},
        gives_tuple=not isinstance(result, Tensor),
        is_view=is_view,
        is_identity=result is whole,
    )


def _axes_of_view(template: Positional, size: torch.Size) -> Axes:
    """An axis passes if it comes through whole, and one row of it comes through as one row."""

    def views(size: torch.Size) -> list[Any]:
        probe = torch.empty_strided(size, _PRIMES[: len(size)], device="meta")  # they name the axes
        return [geometry_of(each) for each in as_tuple(template(probe))]

    whole, axes = views(size), Axes()
    for axis, (length, prime) in enumerate(zip(size, _PRIMES, strict=False)):
        found = list(zip(whole[0].size, whole[0].stride, strict=True))
        if length < _SAMPLE_ROWS or (length, prime) not in found:
            continue
        at = found.index((length, prime))
        try:
            narrow = views(Rows(axis, length).size_of_tile(size, 1))
        except (RuntimeError, IndexError):
            continue
        expected = [(Rows(at, length).size_of_tile(x.size, 1), x.offset) for x in whole]
        is_whole = all((x.size[at], x.stride[at]) == (length, prime) for x in whole)
        if is_whole and [(x.size, x.offset) for x in narrow] == expected:
            axes[at] = (axis,)
    return axes
