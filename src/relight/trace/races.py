"""Calls whose threads race on a GPU. A CPU has the same rules, so that its tests count."""

from typing import Any
from weakref import ref

import torch
from torch import Tensor

from relight.compat import private
from relight.ir.op import Op
from relight.ir.records import Read
from relight.trace.tracker import Tracker
from relight.values import arming, checks
from relight.values.kinds import Unrepeatable, tensors_in

_TWICE = "it names a place twice, and any of the writes may win"
_MAY_BE_TWICE = "it may name a place twice, and is too small to wait for the answer"
_TRIFLE = 8  # times smaller than the block's input


def is_strictly_deterministic() -> bool:
    warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not warns_only


def check_places(tracker: Tracker, op: Op, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises `Unrepeatable` before a write by an index that may name a place twice.

    Which write has won is known only to the result, so that cannot be decided any later.
    """
    assert op.names_twice is not None
    if is_strictly_deterministic():
        return
    if _is_one_permutation(tracker, args):
        return
    try:
        with private.without_torch_function():
            twice = op.names_twice(args, kwargs)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise Unrepeatable("its index is of no known form") from error  # or the call will raise
    if twice is None or twice.is_meta:
        return
    target = next(tensors_in((args, kwargs)))
    is_trifle = _TRIFLE * target.untyped_storage().nbytes() <= tracker.request.input_bytes
    if is_trifle and not checks.can_read(twice.device):
        raise Unrepeatable(_MAY_BE_TWICE)
    if twice:
        raise Unrepeatable(_TWICE)


def note_permutation(tracker: Tracker, result: Any) -> None:
    """Notes that `result` names each place once, so a write by that index needs no check."""
    order = result[-1] if isinstance(result, tuple) else result
    is_list = type(order) is Tensor and order.ndim == 1
    if is_list and arming.can_watch(order, order.untyped_storage()):
        tracker.permutations[id(order)] = ref(order), order._version, tracker.read(order).value


def _is_one_permutation(tracker: Tracker, args: Any) -> bool:
    """Whether a write's only index is an unchanged result of `sort` or the like."""
    index: Any = next((each for each in args[1:3] if type(each) is not int), None)
    if type(index) is tuple and len(index) == 1:
        (index,) = index
    known, version, value = tracker.permutations.get(id(index), (None, 0, 0))
    if known is None or known() is not index or index._version != version:
        return False
    tracked = tracker.check(index)  # a write through `.data` moves no version
    return tracked is not None and tracked.value == value


def wobbles(op: Op, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """Whether this call, which has been made, may round in another way the next time."""
    assert op.adds is not None
    is_inexact = any(each.is_floating_point() or each.is_complex() for each in tensors_in(result))
    return is_inexact and op.adds(args, kwargs) and not is_strictly_deterministic()


def steady(tracker: Tracker, name: str, arguments: Any) -> None:
    """Pins each argument that replay may round otherwise, before a call that compares it."""
    if wobbling := tracker.unsure.after(tracker.calls).wobbling:
        for tensor in tensors_in(arguments):
            if (tracked := tracker.check(tensor)) and tracked.value in wobbling:
                tracker.breaks.add(len(tracker.calls))
                tracker.lose(tensor, name, "it reads a sum whose last bit must not change")


def may_flip(tracker: Tracker, op: Op, reads: tuple[Read, ...], result: Any) -> bool:
    """Whether a call makes a discrete choice from values that replay may round otherwise."""
    wobbling = tracker.unsure.after(tracker.calls).wobbling
    if not (wobbling and any(read.value in wobbling for read in reads)):
        return False
    is_inexact = all(each.is_floating_point() or each.is_complex() for each in tensors_in(result))
    return op.discrete or op.rounds or not is_inexact
