"""The calls that turn lazy logits into something small, and so can run chunk by chunk."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from relight.ir import ops
from relight.ir.op import RowEffect
from relight.rows.loss.chunks import Finish, Job, SummedCrossEntropy, in_chunks
from relight.rows.loss.recipe import Recipe, along_last_axis

_CROSS_ENTROPY = inspect.signature(F.cross_entropy)
_MOST_GATHERED = 1 / 16  # of a row


def reduced(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The call's result, or None if it takes the real logits."""
    logits, recipe = args[0], args[0].recipe
    if not recipe.rows.numel():
        return None
    if func is F.cross_entropy:
        return _cross_entropy(_CROSS_ENTROPY.bind(*args, **kwargs))
    if (op := ops.describe(func)).rows is not RowEffect.REDUCES or _is_better_whole(logits):
        return None
    if op.name == "gather":
        return _gather(logits, dict(zip(("dim", "index"), args[1:], strict=False)) | kwargs)
    if (options := along_last_axis(recipe, args[1:], kwargs)) is None:
        return None
    logits = logits.detach() if op.discrete else logits
    return _per_row(logits, lambda chunk, _: func(chunk, dim=-1, **options))


def _is_better_whole(logits: Any) -> bool:
    """A result per row runs the head again in backward, which only a lack of memory is worth."""
    trains = logits.requires_grad and torch.is_grad_enabled()
    head = logits.recipe.head
    return bool(trains and head.may_choose and head.room.fits_whole(logits.numel()))


def _job(recipe: Recipe, finish: Finish) -> Job:
    rows = recipe.rows.flatten()
    return Job(recipe.head, recipe.products, recipe.formula, rows, recipe.width, finish)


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


def _cross_entropy(call: inspect.BoundArguments) -> Tensor | None:
    call.apply_defaults()
    given = dict(call.arguments)
    logits, target = given.pop("input"), given.pop("target")
    recipe, reduction = logits.recipe, given["reduction"]
    supported = (
        all(given[name] is None for name in ("weight", "size_average", "reduce"))
        and recipe.rows.ndim == 1
        and type(target) is Tensor
        and (target.shape, target.device) == (recipe.rows.shape, recipe.rows.device)
    )
    if not supported:
        return None
    target = target.clone()  # backward may run the chunks again, after the caller has reused it
    if reduction not in ("mean", "sum"):
        if _is_better_whole(logits):
            return None
        return _per_row(logits, lambda chunk, rows: F.cross_entropy(chunk, target[rows], **given))
    counts, rows = target != given["ignore_index"], recipe.rows
    if target.is_cpu:  # elsewhere the host would wait for the whole forward to learn their number
        found = counts.nonzero()[:, 0]
        # With no label at all, one row stays, so that every weight gets its gradient of zeros.
        places = found if len(found) else slice(1)
        target, rows = target[places], rows[places]
    finish = SummedCrossEntropy(target, given["ignore_index"], given["label_smoothing"])
    job = Job(recipe.head, recipe.products, recipe.formula, rows, recipe.width, finish)
    counted = counts.sum()
    job.divisor = counted if reduction == "mean" else torch.ones_like(counted)
    job.works_in_place = (
        recipe.saves_nothing
        and recipe.sample.dtype is torch.float32
        and not given["label_smoothing"]
    )
    return in_chunks(job, logits)
