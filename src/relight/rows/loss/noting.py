"""Which calls on lazy logits can be put off too, and the flat program that computes their rows."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from relight.compat import private, settings
from relight.ir import ops, rowwise
from relight.ir.rowwise import Form
from relight.rows.lazy import is_unmade, state_of
from relight.rows.operation import Operation, as_tuple, outline_of, template_of
from relight.rows.pending import Given, Result, Value
from relight.rows.program import Part, Program, TileCall, numbered
from relight.rows.proof import operation_for
from relight.rows.rows import Picked, Rows
from relight.values.kinds import Hole, Positional, is_dense

_MOVE_ROWS = Form.VIEW, Form.RESHAPE, Form.COPY
_ON_ELEMENTS = Form.ELEMENTWISE, Form.CAST
_JOINED = "joined rows"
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
        tensors.append(args[0])
        return _masked(args[0], args[1].nonzero(as_tuple=True))
    elif op.name in ("cat", "concat") and type(first) in (list, tuple):
        return _joined(template_of(func, args, kwargs, tensors), tensors)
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


def _masked(logits: Tensor, places: tuple[Tensor, ...]) -> Operation:
    template, given = Positional(lambda whole: whole[places], (Hole(0),), {}), outline_of(logits)
    draft = Operation("index", rowwise.VIEW, template, settings.all_settings(), (given,), (), {})
    result = given.on_meta()[tuple(each.to("meta") for each in places)]
    outline = outline_of(result)._replace(requires_grad=draft.trains)
    return replace(draft, results=(outline,))


def _root_of(value: Any) -> Result:
    """The logits that it is a view of."""
    is_view = value.call.operation.is_view and value.call.operation.rule.form is Form.VIEW
    return _root_of(value.call.reads[0]) if is_view else value


def _joined(template: Positional | None, parts: list[Tensor]) -> Operation | None:
    """A `cat` of rows of the same logits, as when they are shifted. It only moves rows."""
    if template is None or not all(map(is_unmade, parts)) or "out" in template.kwargs:
        return None
    root, *others = {_root_of(state_of(each).value) for each in parts}
    inputs, state = tuple(map(outline_of, parts)), settings.all_settings()
    draft = Operation(_JOINED, rowwise.VIEW, template, state, inputs, (), {})
    result = outline_of(template(*[each.on_meta() for each in inputs]))
    are_alike = {each.requires_grad for each in (*inputs, root.outline)} == {draft.trains}
    if others or not are_alike or result.size[-1] != root.outline.size[-1]:
        return None
    return replace(draft, results=(result._replace(requires_grad=draft.trains),))


def _rows_in_root(value: Any, device: torch.device) -> Tensor:
    """A view of the same shape, whose every row holds its number among those of the root."""
    *outer, width = value.outline.size
    if _root_of(value) == value:
        numbers = torch.arange(torch.Size(outer).numel(), device=device)
        return numbers.view((*outer, 1)).expand((*outer, width))
    given = _rows_in_root(value.call.reads[0], device)
    rows: Tensor = as_tuple(value.call.operation.template(given))[value.place]
    return rows


def lowered(value: Result, places: Tensor) -> tuple[Program, list[Any]]:
    """Computes these rows of `value`, as a matrix. With the real tensors that it reads.

    A call that only moves rows leaves no line: it changes which rows of the inputs are read.
    """
    calls: list[TileCall] = []
    _part_of(value, Picked(places), calls, {})
    given, inputs, lines = numbered(calls)
    return Program(inputs, lines), given


def _part_of(value: Value, picked: Picked, calls: list[TileCall], found: dict[Part, Part]) -> Part:
    if isinstance(value, Given):
        return value, picked if len(value.outline.size) > 1 else None
    if value.call.operation.name == _JOINED:
        rows = [_rows_in_root(each, picked.places.device)[..., :1] for each in value.call.reads]
        places = value.call.operation.template(*rows).flatten()[picked.places]
        return _part_of(_root_of(value.call.reads[0]), Picked(places), calls, found)
    if (own := (value, picked)) not in found:
        operation, form = value.call.operation, value.call.operation.rule.form
        reads, count = value.call.reads, 1 if form is Form.PRODUCT else len(value.call.reads)
        parts = [_part_of(x, _read_for(value, x, picked), calls, found) for x in reads[:count]]
        parts += [(weight, None) for weight in reads[count:]]
        is_cut = operation.inputs[0].requires_grad and not value.outline.requires_grad
        found[own] = parts[0] if form in _MOVE_ROWS and not is_cut else own
        if form in _MOVE_ROWS:
            operation = replace(operation, rule=rowwise.COPY, template=_DETACH)
        if found[own] is own:
            calls.append(TileCall(operation, Rows(0, len(picked.places)), (*parts,), (own,)))
    return found[own]


def _read_for(value: Result, read: Value, picked: Picked) -> Picked:
    """The rows of `read` that those of `value` come from."""
    operation, (*outer, width) = value.call.operation, read.outline.size or (1,)
    form, size = operation.rule.form, value.outline.size
    if form is Form.RESHAPE or (form is not Form.VIEW and (*outer,) == size[:-1]):
        return picked
    numbers = torch.arange(torch.Size(outer).numel(), device=picked.places.device).view(*outer, 1)
    if form is Form.VIEW:
        numbers = numbers.expand(*outer, width) if operation.is_view else numbers
        numbers = as_tuple(operation.template(numbers))[value.place]
    return Picked(numbers[..., 0].expand(size[:-1]).flatten()[picked.places])
