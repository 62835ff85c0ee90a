"""Which calls on lazy logits can be put off too, and the flat program that computes their rows."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from relight.compat import private, settings
from relight.ir import ops, rowwise
from relight.ir.rowwise import Form
from relight.rows.lazy import computed, is_unmade, state_of
from relight.rows.operation import Operation, outline_of, template_of
from relight.rows.pending import Given, Result, Value
from relight.rows.program import Part, Program, TileCall, numbered
from relight.rows.proof import operation_for
from relight.rows.rows import Picked, Rows
from relight.values.kinds import Hole, Positional, is_dense

_MOVE_ROWS = Form.VIEW, Form.RESHAPE, Form.COPY
_ON_ELEMENTS = Form.ELEMENTWISE, Form.CAST
_DETACH = Positional(Tensor.detach, (Hole(0),), {})


def form_of(func: Any) -> Form | None:
    rule = None if isinstance(func, private.OPERATOR_TYPES) else ops.describe(func).rows
    return rule.form if rule and rule.place == 1 else None


def out_of_place(name: str) -> Any:
    """The method that gives as a new tensor what this one writes, if it works on each element."""
    if name.startswith("__i"):
        stem = f"__{name[3:]}".replace("__div__", "__truediv__")
    else:
        stem = name[:-1] if name.endswith("_") and not name.endswith("__") else ""
    method = getattr(Tensor, stem, None)
    return method if callable(method) and form_of(method) in _ON_ELEMENTS else None


def along_last_axis(logits: Tensor, rest: Any, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The call's keywords, for rows of any rank, if its `dim` is the last axis."""
    options = dict(zip(["dim"], rest, strict=False)) | kwargs
    is_last = type(options.get("dim")) is int and options["dim"] in (-1, logits.ndim - 1)
    return options | {"dim": -1} if is_last and len(rest) <= 1 and "out" not in options else None


def proved(func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Operation | None:
    """Proves that each row of the results comes from one whole row of each of `tensors`."""
    form, op, first = form_of(func), ops.describe(func), args[0] if args else None
    rule = op.rows
    if form is Form.LOSS and kwargs.get("reduction") == "none" and getattr(first, "ndim", 0) > 1:
        rule = rowwise.EACH
    elif form is Form.ALONG and is_unmade(first):
        if (options := along_last_axis(args[0], args[1:], kwargs)) is None:
            return None
        args, kwargs = args[:1], options
    elif op.name == "__getitem__" and is_unmade(first) and _is_row_mask(args[1], args[0]):
        select = partial(_rows_at, args[1].nonzero(as_tuple=True))
        return _moving_rows(op.name, template_of(select, args[:1], {}, tensors), tensors)
    elif op.name in ("cat", "concat") and type(first) in (list, tuple):
        return _moving_rows(op.name, template_of(func, args, kwargs, tensors), tensors)
    elif form not in (*_MOVE_ROWS, *_ON_ELEMENTS, Form.PRODUCT):
        return None
    template = template_of(func, args, kwargs, tensors)
    if not (rule and template and all(is_unmade(x) or _is_plain(x) for x in tensors)):
        return None
    found = operation_for(op.name, rule, template, tensors)
    return found if found and _keeps_rows_whole(found, tensors) else None


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, Parameter) and is_dense(tensor)


def _keeps_rows_whole(operation: Operation, tensors: list[Tensor]) -> bool:
    form, given, (size, _, dtype, _) = operation.rule.form, tensors[0].shape, operation.results[0]
    if form is Form.VIEW:
        return operation.axes.get(len(size) - 1) == (len(given) - 1,)
    if form is Form.PRODUCT:  # only a head's own, with a matrix and a bias that all rows share
        is_own = not any(map(is_unmade, tensors)) and all(x.ndim == 1 for x in tensors[2:])
        return is_own and operation.has_one_matrix and dtype.is_floating_point
    return dtype.is_floating_point and (form is not Form.RESHAPE or size[-1:] == given[-1:])


def _is_row_mask(index: Any, logits: Tensor) -> bool:
    is_mask = type(index) is Tensor and index.dtype is torch.bool and 0 < index.ndim < logits.ndim
    return is_mask and index.shape == logits.shape[: index.ndim]


def _rows_at(places: tuple[Tensor, ...], whole: Tensor) -> Tensor:
    return whole[tuple(each.to(whole.device) for each in places)]


def _moving_rows(name: str, template: Positional | None, parts: list[Tensor]) -> Operation | None:
    """Proves that a mask or a `cat` only copies whole rows, all from the same logits."""
    if template is None or not all(map(is_unmade, parts)) or "out" in template.kwargs:
        return None
    source, *others = {_source_of(state_of(each).value) for each in parts}
    inputs = tuple(map(outline_of, parts))
    draft = Operation(name, rowwise.VIEW, template, settings.all_settings(), inputs, (), {})
    result = outline_of(template(*[each.on_meta() for each in inputs]))
    is_partly_cut = draft.trains and not all(each.requires_grad for each in inputs)
    if others or is_partly_cut or result.size[-1] != source.outline.size[-1]:
        return None
    return replace(draft, results=(result._replace(requires_grad=draft.trains),))


def _source_of(value: Any) -> Result:
    """Follows views, masks and `cat`s back to the logits whose rows they take."""
    while value.call.operation.rule.form is Form.VIEW:
        value = value.call.reads[0]
    source: Result = value
    return source


def lowered(value: Result, places: Tensor) -> tuple[Program, list[Any]]:
    """Gives the program that computes these rows of `value`, and the real tensors that it reads.

    A call that only moves rows leaves no line: it changes which rows of the inputs are read.
    """
    calls: list[TileCall] = []
    _part_of(value, Picked(places), calls, {})
    given, inputs, lines = numbered(calls)
    return Program(inputs, lines), given


def _part_of(value: Value, picked: Picked, calls: list[TileCall], found: dict[Part, Part]) -> Part:
    """Appends the calls that compute these rows of `value`, and gives the part that holds them."""
    if isinstance(value, Given):
        return value, picked if len(value.outline.size) > 1 else None
    if (own := (value, picked)) not in found:
        operation, form = value.call.operation, value.call.operation.rule.form
        reads = (_source_of(value),) if form is Form.VIEW else value.call.reads
        count, first = 1 if form is Form.PRODUCT else len(reads), reads[0].outline
        parts = [_part_of(x, _read_for(value, x, picked), calls, found) for x in reads[:count]]
        parts += [(weight, None) for weight in reads[count:]]
        is_cut = first.requires_grad and not value.outline.requires_grad
        found[own] = parts[0] if form in _MOVE_ROWS and not is_cut else own
        if form in _MOVE_ROWS:
            operation = replace(operation, rule=rowwise.COPY, template=_DETACH, inputs=(first,))
        if found[own] is own:
            calls.append(TileCall(operation, Rows(0, len(picked.places)), (*parts,), (own,)))
    return found[own]


def _read_for(value: Result, read: Value, picked: Picked) -> Picked:
    """Gives the rows of `read` that the picked rows of `value` come from."""
    form, outer = value.call.operation.rule.form, read.outline.size[:-1]
    if form is Form.RESHAPE or (form is not Form.VIEW and outer == value.outline.size[:-1]):
        return picked
    numbers = torch.arange(outer.numel(), device=picked.places.device).view(*outer, 1)
    if form is Form.VIEW:  # the calls move the rows' numbers as they would move the rows
        numbers = computed(value, {read: numbers})
    return Picked(numbers[..., 0].expand(value.outline.size[:-1]).flatten()[picked.places])
