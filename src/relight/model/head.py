"""A call of a model's head under `chunk_loss=True`, which gives lazy logits."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relight.budget import policy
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


def decided(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call of the head by its model, which has chosen whether to defer it."""
    debt = guard.owe(partial(setattr, _decided, "depth", _decided.depth))
    _decided.depth += 1
    try:
        return forward(*args, **kwargs)
    finally:
        guard.repay(debt)


def is_called_by_hand(manager: Manager, module: nn.Module) -> bool:
    """Whether this is a head that the user's own code calls, as for multi-token prediction."""
    is_head = manager.options.chunk_loss and module.training and module in manager.heads
    return is_head and not _decided.depth


def defer(caller: Wrapper, head: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    hidden = first_tensor((args, kwargs))
    if type(hidden) is not Tensor or torch.is_inference_mode_enabled():
        return forward(*args, **kwargs)
    modules = list(head.modules())
    width = max(getattr(each, "out_features", 0) for each in modules)
    logits = width * hidden.shape[:-1].numel()
    is_sharded = any(map(engines.is_sharded, modules))
    if torch.is_grad_enabled():
        step = caller.manager.account.step(hidden.device, caller)
        call = HeadCall(LossRoom(step, hidden.nbytes), is_sharded)
        call.kernel = _compiled_loss() if caller.manager.options.compile else None
        is_whole = call.may_choose and policy.leaves_logits_whole(step.memory, 4 * logits)
    else:
        call = HeadCall(Room(hidden.nbytes), is_sharded)
        is_whole = policy.keeps_logits_without_gradients(4 * logits, _cost_of_keeping(head))
    if is_whole:
        return forward(*args, **kwargs)
    result = guard.guarded(_deferred, call, width, forward, args, kwargs)
    if not call.logits and type(result) is Tensor and result.requires_grad:
        cause = f"the head, a {type(head).__name__} that makes no plain call of F.linear,"
        call.room.hold(result)
        call.room.goes_whole(result.numel(), 0, cause)
    return result


def _compiled_loss() -> Any:
    from relight.compiled import loss  # importing torch's compiler takes seconds

    return loss.cross_entropy


def _cost_of_keeping(head: nn.Module) -> int:
    """Lazy logits that outlast an optimizer step hold a copy of whatever storage that writes."""
    trained = [each for each in head.parameters() if each.requires_grad and is_dense(each)]
    return sum(each.untyped_storage().nbytes() - each.nbytes for each in trained)


def _deferred(call: HeadCall, width: int, forward: Any, args: Any, kwargs: Any) -> Any:
    with deferring(call, width), _native_linear():
        return forward(*args, **kwargs)


@contextmanager
def _native_linear() -> Iterator[None]:
    """ZeRO-3 puts a Function in its place, so that autograd does not hold a gathered weight."""
    present = F.linear
    is_zero = str(present.__module__).startswith("deepspeed")
    debt = guard.owe(lambda: setattr(F, "linear", present))
    F.linear = private.native_linear if is_zero else present
    try:
        yield
    finally:
        guard.repay(debt)
