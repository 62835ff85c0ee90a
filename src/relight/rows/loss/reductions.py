"""The calls that turn lazy logits into something small, and so can run chunk by chunk."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from relight.ir import ops
from relight.ir.rowwise import Form
from relight.rows.lazy import is_unmade, state_of
from relight.rows.loop import Finish
from relight.rows.loss.chunks import Chunks, SummedCrossEntropy
from relight.rows.loss.noting import along_last_axis, form_of
from relight.rows.operation import template_of
from relight.rows.rows import widened

_SIGNATURES = {each: inspect.signature(each) for each in (F.cross_entropy, F.nll_loss)}
_REDUCTIONS = "sum", "mean", "batchmean"
_MOST_GATHERED = 1 / 16  # of a row


def reduced(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call's result, or None if it takes the real logits."""
    form, op = form_of(func), ops.describe(func)
    is_choice, others = op.name in ("topk", "max", "min"), list[Tensor]()
    is_loss = form is Form.LOSS and kwargs.get("reduction") != "none"
    if not (is_loss or is_choice or func in _SIGNATURES or form in (Form.REDUCES, Form.PICKS)):
        return None
    logits = next(filter(is_unmade, (*args, *kwargs.values())), None)
    if logits is None or not _may_chunk(func, logits):
        return None
    if is_loss:
        return _elementwise_loss(func, args, kwargs)
    if not (args and args[0] is logits and logits.numel()):
        return None
    if func in _SIGNATURES:
        (call := _SIGNATURES[func].bind(*args, **kwargs)).apply_defaults()
        return _classifying(func, dict(call.arguments))
    if _is_better_whole(logits):
        return None
    if op.name == "gather":
        return _gather(logits, dict(zip(("dim", "index"), args[1:], strict=False)) | kwargs)
    if template_of(func, args[1:], kwargs, others) is None or others:
        return None
    if is_choice:
        return _chosen(op.name, logits, args[1:], kwargs)
    if op.name in ("sum", "mean") and len(args) == 1 and not kwargs:
        return _total(logits, logits.numel() if op.name == "mean" else 1)
    if (options := along_last_axis(logits, args[1:], kwargs)) is None:
        return None
    return _per_row(logits.detach() if op.discrete else logits, lambda x, _: func(x, **options))


def _may_chunk(func: Any, logits: Tensor) -> bool:
    """Whether to chunk, judging by the least that the call would hold on whole logits."""
    trains = logits.requires_grad and torch.is_grad_enabled()
    sizes = [logits.nbytes] * (1 + trains + (func is F.cross_entropy))
    if func is F.cross_entropy and trains and torch.is_autocast_enabled(logits.device.type):
        sizes[1:] = [4 * logits.numel()] * 2
    return bool(state_of(logits).heads[0].room.may_chunk(*sizes))


def _no_rows(logits: Tensor) -> Tensor:
    """Makes empty logits, on which a call shows the dtype that autocast chooses."""
    return torch.empty(0, logits.shape[-1], dtype=logits.dtype, device=logits.device)


def _total(values: Tensor, divisor: int) -> Tensor:
    total = values.sum(-1, dtype=widened(values.dtype)).sum() / divisor
    return total.to(_no_rows(values).sum().dtype)


def _elementwise_loss(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    reduction = kwargs.get("reduction")
    is_old_style = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    if is_old_style or kwargs.get("weight") is not None or reduction not in _REDUCTIONS:
        return None
    values = func(*args, **kwargs | {"reduction": "none"})
    return _total(values, {"sum": 1, "mean": values.numel()}.get(str(reduction)) or len(values))


def _chosen(name: str, logits: Any, rest: Any, kwargs: dict[str, Any]) -> Any:
    """Chunks `topk`, `max` or `min`: the places first, and then the values there."""
    given = dict(zip(("k", "dim") if name == "topk" else ("dim",), rest, strict=False)) | kwargs
    count = given.pop("k", 1)
    axis = {"dim": -1} if name == "topk" else {}
    options = along_last_axis(logits, (), axis | given)
    if options is None or len(rest) > 1 + len(axis) or not _is_few(count, logits):
        return None
    keeps_axis = name == "topk" or options.pop("keepdim", False)
    options |= {"k": count} if name == "topk" else {"keepdim": True}
    choose = getattr(torch, name)
    places = _per_row(logits.detach(), lambda chunk, _: choose(chunk, **options).indices)
    pair = logits.gather(-1, places), places
    return getattr(torch.return_types, name)(pair if keeps_axis else [x.squeeze(-1) for x in pair])


def _classifying(func: Any, given: dict[str, Any]) -> Tensor | None:
    logits, target, reduction = given["input"], given["target"], given["reduction"]
    is_unusual = any(given[each] is not None for each in ("weight", "size_average", "reduce"))
    if is_unusual or logits.ndim != 2 or reduction not in ("none", "sum", "mean"):
        return None
    is_soft = isinstance(target, Tensor) and target.is_floating_point()
    if is_soft and target.shape == logits.shape and given.get("label_smoothing") == 0:
        losses: Tensor = -(logits.float().log_softmax(-1) * target).sum(-1)
        losses = losses.to(func(_no_rows(logits), _no_rows(target)).dtype)
        return losses if reduction == "none" else getattr(losses, reduction)()
    own = logits.shape[:1], logits.device, torch.int64
    if type(target) is not Tensor or (target.shape, target.device, target.dtype) != own:
        return None
    target = target.clone()  # backward may run the chunks again, after the caller has reused it
    options = {key: given[key] for key in ("ignore_index", "label_smoothing") if key in given}
    if func is F.cross_entropy and reduction != "none":
        return SummedCrossEntropy(logits, target, options, reduction == "mean").run(logits)
    if _is_better_whole(logits):
        return None
    each = partial(func, reduction="none", **options)
    losses = _per_row(logits, lambda chunk, rows: each(chunk, target[rows.start : rows.stop]))
    counted = (target != given["ignore_index"]).sum() if reduction == "mean" else 1
    return losses if reduction == "none" else losses.sum() / counted


def _is_better_whole(logits: Any) -> bool:
    """Whether there is room for whole logits, which spares a second run of the head."""
    trains = logits.requires_grad and torch.is_grad_enabled()
    heads = state_of(logits).heads
    may_choose = trains and all(each.may_choose for each in heads)
    return bool(may_choose and heads[0].room.fits_whole(logits.numel()))


def _is_few(count: int, logits: Tensor) -> bool:
    return count <= 1 + _MOST_GATHERED * logits.shape[-1]


def _per_row(logits: Tensor, finish: Finish) -> Tensor:
    result = Chunks(logits, finish).run(logits)
    # A copy, since autograd forbids writing in place to a view of a Function's result.
    return result.view(logits.shape[:-1] + result.shape[1:]).clone()


def _gather(logits: Tensor, given: dict[str, Any]) -> Tensor | None:
    index = given.pop("index", None)
    if along_last_axis(logits, (), given) != {"dim": -1} or type(index) is not Tensor:
        return None
    is_per_row = index.ndim == logits.ndim and index.shape[:-1] == logits.shape[:-1]
    if not (is_per_row and _is_few(index.shape[-1], logits)):
        return None
    flat = index.reshape(-1, index.shape[-1]).clone()
    return _per_row(logits, lambda chunk, rows: chunk.gather(-1, flat[rows.start : rows.stop]))
