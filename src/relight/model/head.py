"""A call of a model's head that gives lazy logits, so that its loss can be chunked."""

import threading
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relight.budget import policy
from relight.budget.ledger import ledger_of
from relight.budget.loss_room import LossRoom, Room
from relight.compat import guard, private
from relight.model.forward import Wrapper, first_tensor
from relight.model.manager import Manager
from relight.rows.loss.head import HeadCall
from relight.rows.loss.logits import deferring
from relight.values import engines
from relight.values.kinds import is_dense


class _Decided(threading.local):
    depth = 0


_decided = _Decided()
_FEW_ROWS = 64  # as in generating, which must not ask the driver for every token


def decided(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a call of the head for which its model has already chosen whether to defer."""
    debt = guard.owe(partial(setattr, _decided, "depth", _decided.depth))
    _decided.depth += 1
    try:
        return forward(*args, **kwargs)
    finally:
        guard.repay(debt)


def is_decided() -> bool:
    return _decided.depth > 0


def width_of(head: nn.Module) -> int:
    """Gives the width of the head's widest linear layer, or else of its widest matrix."""
    width = max(getattr(each, "out_features", 0) for each in head.modules())
    return width or max((len(each) for each in head.parameters() if each.ndim == 2), default=0)


def defer(caller: Wrapper, head: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    manager, hidden, width = caller.manager, first_tensor((args, kwargs)), width_of(head)
    if type(hidden) is not Tensor or hidden.is_nested:
        return forward(*args, **kwargs)
    logits = width * hidden.shape[:-1].numel()
    if not (manager.options.chunk_loss or _may_not_fit(manager, hidden, logits)):
        return forward(*args, **kwargs)
    if torch.is_inference_mode_enabled():  # whose tensors have no versions to guard
        with torch.inference_mode(False), torch.no_grad():
            args, kwargs = private.tree_map_only(Tensor, Tensor.clone, (args, kwargs))
            return defer(caller, head, forward, *args, **kwargs)
    is_sharded = any(map(engines.is_sharded, head.modules()))
    if torch.is_grad_enabled():
        step = manager.account.step(hidden.device, caller)
        call = HeadCall(LossRoom(step, hidden), is_sharded)
        call.kernel = _compiled_loss() if manager.options.compile else None
        is_whole = call.may_choose and policy.leaves_logits_whole(step.memory, 4 * logits)
    else:
        call = HeadCall(Room(manager.books, hidden), is_sharded)
        is_whole = policy.keeps_logits_without_gradients(4 * logits, _cost_of_keeping(head))
    if is_whole:
        return forward(*args, **kwargs)
    result = guard.guarded(_deferred, call, width, forward, args, kwargs)
    if not call.logits and type(result) is Tensor and result.requires_grad:
        cause = f"the head, a {type(head).__name__} that makes no plain call of F.linear,"
        call.room.hold(result)
        call.room.goes_whole(result.numel(), 0, cause)
    return result


def _may_not_fit(manager: Manager, hidden: Tensor, logits: int) -> bool:
    """Whether a usual loss could not. The call that reduces the logits then decides for itself."""
    if not (hidden.is_cuda and manager.options.may_resort_to("chunk_loss")):
        return False
    copies = [4 * logits] * (2 + torch.is_grad_enabled())  # in float32
    return hidden.shape[:-1].numel() > _FEW_ROWS and ledger_of(hidden.device).cannot_hold(*copies)


def _compiled_loss() -> Any:
    from relight.compiled import loss  # importing torch's compiler takes seconds

    return loss.cross_entropy


def _cost_of_keeping(head: nn.Module) -> int:
    """Gives the bytes that lazy logits would copy if they outlasted an optimizer step."""
    trained = [each for each in head.parameters() if each.requires_grad and is_dense(each)]
    return sum(each.untyped_storage().nbytes() - each.nbytes for each in trained)


def _deferred(call: HeadCall, width: int, forward: Any, args: Any, kwargs: Any) -> Any:
    """Runs the head with torch's own `F.linear`, which ZeRO-3 replaces. The caller is `guarded`."""
    debt = guard.owe(partial(setattr, F, "linear", F.linear))
    if str(F.linear.__module__).startswith("deepspeed"):
        F.linear = private.native_linear
    with deferring(call, width):
        result = forward(*args, **kwargs)
    guard.repay(debt)
    return result
