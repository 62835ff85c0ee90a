"""The calls that turn lazy logits into something small, and so can run chunk by chunk."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from relight.compat import private
from relight.ir import ops
from relight.ir.rowwise import Form
from relight.rows.loss.chunks import Finish, Job, SummedCrossEntropy, in_chunks
from relight.rows.loss.recipe import Recipe, along_last_axis, cannot_change

_SIGNATURES = {each: inspect.signature(each) for each in (F.cross_entropy, F.nll_loss)}
_REDUCTIONS = "sum", "mean", "batchmean"
_MOST_GATHERED = 1 / 16  # of a row


def reduced(func: Any, args: Any, kwargs: dict[str, Any], logits: Any) -> Any:
    """The call's result, or None if it takes the real logits. `logits` is its first lazy tensor."""
    recipe, op = logits.recipe, ops.describe(func)
    is_first = bool(args) and args[0] is logits
    if not recipe.rows.numel():
        return None
    if func in _SIGNATURES and is_first:
        (call := _SIGNATURES[func].bind(*args, **kwargs)).apply_defaults()
        return _classifying(func, dict(call.arguments))
    form = op.rows.form if op.rows and op.rows.place == 1 else None
    if form is Form.LOSS and kwargs.get("reduction") != "none":
        return _elementwise_loss(func, args, kwargs)
    is_choice = op.name in ("topk", "max", "min")
    if not (is_first and (form in (Form.REDUCES, Form.PICKS) or is_choice)) or _is_better_whole(
        logits
    ):
        return None
    if op.name == "gather":
        return _gather(logits, dict(zip(("dim", "index"), args[1:], strict=False)) | kwargs)
    if not all(map(cannot_change, private.tree_leaves((args[1:], kwargs)))):
        return None
    if is_choice:
        return _chosen(op.name, logits, args[1:], kwargs)
    if op.name in ("sum", "mean") and len(args) == 1 and not kwargs:
        return _total(logits, logits.numel() if op.name == "mean" else 1)
    if (options := along_last_axis(recipe, args[1:], kwargs)) is None:
        return None
    logits = logits.detach() if op.discrete else logits
    return _per_row(logits, lambda chunk, _: func(chunk, dim=-1, **options))


def _total(values: Any, divisor: int) -> Tensor:
    wide = torch.promote_types(values.dtype, torch.float32)
    total: Tensor = values.sum(-1, dtype=wide).sum() / divisor
    return total.to(values.recipe.sample.sum().dtype)  # which autocast may choose


def _elementwise_loss(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    reduction = kwargs.get("reduction")
    is_old_style = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    if is_old_style or kwargs.get("weight") is not None or reduction not in _REDUCTIONS:
        return None
    values = func(*args, **kwargs | {"reduction": "none"})
    divisor = {"sum": 1, "mean": values.numel(), "batchmean": len(values)}[str(reduction)]
    result: Tensor = (
        _total(values, divisor) if hasattr(values, "recipe") else values.sum() / divisor
    )
    return result


def _chosen(name: str, logits: Any, rest: Any, kwargs: dict[str, Any]) -> Any:
    """The places first, and then the values there, which get the gradient."""
    given = dict(zip(("k", "dim") if name == "topk" else ("dim",), rest, strict=False)) | kwargs
    count = given.pop("k", 1)
    axis = {"dim": -1} if name == "topk" else {}
    options = along_last_axis(logits.recipe, (), axis | given)
    if (
        options is None
        or len(rest) > 1 + len(axis)
        or count > 1 + _MOST_GATHERED * logits.shape[-1]
    ):
        return None
    keeps_axis = name == "topk" or options.pop("keepdim", False)
    options |= {"k": count} if name == "topk" else {"keepdim": True}
    choose = getattr(torch, name)
    places = _per_row(logits.detach(), lambda chunk, _: choose(chunk, dim=-1, **options).indices)
    pair = logits.gather(-1, places), places
    return getattr(torch.return_types, name)(pair if keeps_axis else [x.squeeze(-1) for x in pair])


def _classifying(func: Any, given: dict[str, Any]) -> Tensor | None:
    logits, target = given.pop("input"), given.pop("target")
    if logits.ndim != 2 or any(given[x] is not None for x in ("weight", "size_average", "reduce")):
        return None
    is_soft = isinstance(target, Tensor) and target.is_floating_point()
    if is_soft and func is F.cross_entropy and not given["label_smoothing"]:
        if target.shape != logits.shape or given["reduction"] not in ("none", "sum", "mean"):
            return None
        losses: Tensor = -(logits.float().log_softmax(-1) * target).sum(-1)
        losses = losses.to(func(logits.recipe.sample, target.new_empty(0, logits.shape[1])).dtype)
        return losses if given["reduction"] == "none" else getattr(losses, given["reduction"])()
    rows = logits.recipe.rows
    if type(target) is not Tensor or (target.shape, target.device) != (rows.shape, rows.device):
        return None
    target = target.clone()  # backward may run the chunks again, after the caller has reused it
    if func is F.cross_entropy and given["reduction"] in ("mean", "sum"):
        return _cross_entropy(logits, target, given)
    if _is_better_whole(logits) or given["reduction"] not in ("none", "sum", "mean"):
        return None
    each = given | {"reduction": "none"}
    losses = _per_row(logits, lambda chunk, rows: func(chunk, target[rows], **each))
    if given["reduction"] == "none":
        return losses
    return losses.sum() / (
        (target != given["ignore_index"]).sum() if given["reduction"] == "mean" else 1
    )


def _is_better_whole(logits: Any) -> bool:
    """A result per row runs the head again in backward, which only a lack of memory is worth."""
    trains = logits.requires_grad and torch.is_grad_enabled()
    head = logits.recipe.head
    return bool(trains and head.may_choose and head.room.fits_whole(logits.numel()))


def _job(recipe: Recipe, finish: Finish) -> Job:
    rows = recipe.rows.flatten()
    return Job(
        recipe.head, recipe.products, recipe.formula, rows, recipe.width, finish, recipe.steps
    )


def _per_row(logits: Any, finish: Finish) -> Tensor:
    result = in_chunks(_job(logits.recipe, finish), logits)
    # A copy, since autograd forbids writing in place to a view of a Function's result.
    return result.view(logits.shape[:-1] + result.shape[1:]).clone()


def _gather(logits: Any, given: dict[str, Any]) -> Tensor | None:
    recipe, index = logits.recipe, given.pop("index", None)
    if along_last_axis(recipe, (), given) != {} or type(index) is not Tensor:
        return None
    if index.shape[:-1] != recipe.rows.shape or index.shape[-1] > 1 + _MOST_GATHERED * recipe.width:
        return None
    flat = index.reshape(-1, index.shape[-1]).clone()
    return _per_row(logits, lambda chunk, rows: chunk.gather(-1, flat[rows]))


def _cross_entropy(logits: Any, target: Tensor, given: dict[str, Any]) -> Tensor:
    recipe, reduction = logits.recipe, given["reduction"]
    counts, rows = target != given["ignore_index"], recipe.rows
    if target.is_cpu:  # elsewhere the host would wait for the whole forward to learn their number
        found = counts.nonzero()[:, 0]
        # With no label at all, one row stays, so that every weight gets its gradient of zeros.
        places = found if len(found) else slice(1)
        target, rows = target[places], rows[places]
    finish = SummedCrossEntropy(target, given["ignore_index"], given["label_smoothing"])
    job = _job(recipe, finish)
    job.rows, job.is_bare = rows, recipe.is_bare
    counted = counts.sum()
    job.divisor = counted if reduction == "mean" else torch.ones_like(counted)
    job.works_in_place = (
        recipe.saves_nothing
        and recipe.sample.dtype is torch.float32
        and not given["label_smoothing"]
    )
    return in_chunks(job, logits)
