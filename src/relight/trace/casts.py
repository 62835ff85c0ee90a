"""autocast's casts of trainable weights, as values that replay can make again.

autocast holds each such cast until its context ends, and all uses of the weight share that one
autograd node, where their gradients add up in half precision. So a block casts its weights itself,
in a recorded call, and the same tensor serves every use. Between uses it has no memory.
"""

import threading
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter

from relight.compat import private
from relight.compat.private import any_autocast
from relight.errors import ReplayError
from relight.replay.executor import never_unpacked
from relight.replay.saved import unpack
from relight.trace.writer import Arguments
from relight.values import engines
from relight.values.arming import StorageRef


class _Context(threading.local):
    """What belongs to the present autocast context."""

    marker: StorageRef | None = None  # a cast in torch's cache, which dies when that is cleared
    is_torchs = False  # a block has run plainly, so torch's cache has the weights' casts

    def __init__(self) -> None:
        self.casts: dict[int, tuple[Tensor, int]] = {}  # by a weight's id: its cast, and version


_context = _Context()


def _has_ended() -> bool:
    return _context.marker is None or _context.marker() is None


def _enter() -> None:
    if not _has_ended():
        return
    _context.is_torchs = False
    device = "cuda" if torch.is_autocast_enabled("cuda") else "cpu"
    saved: list[Tensor] = []
    private.push_saved_hooks(lambda tensor: saved.append(tensor.detach()), never_unpacked)
    try:
        leaf = torch.zeros(1, 1, dtype=torch.float32, device=device, requires_grad=True)
        torch.mm(leaf, leaf)
    finally:
        private.pop_saved_hooks()
    casts = _context.casts  # they hold the weights, and must go with the context
    _context.marker = ref(saved.pop().untyped_storage(), lambda _: casts.clear())
    saved.clear()


def may_run_plainly() -> bool:
    return _has_ended() or _context.is_torchs


def leave_to_torch() -> None:
    if any_autocast():
        _enter()
        _context.is_torchs = True


def wanted(args: Arguments, shared: Set[int]) -> list[int]:
    """The places of the weights whose casts autocast would cache, if they may be ours."""
    if not (torch.is_autocast_cache_enabled() and torch.is_grad_enabled()):
        return []
    # Another hook would be left with a cast that has no memory, and a transform refuses `.data`.
    hooks = private.top_saved_hooks()
    if hooks is None or hooks[1] is not unpack or private.transforms_active():
        return []
    places = [
        place
        for place, each in enumerate(args)
        if type(each) is Parameter and each.requires_grad and each.dtype is torch.float32
        if each.ndim > 1 and not each.is_meta and id(each) not in shared
        if torch.is_autocast_enabled(each.device.type) and not engines.gatherer(each)
    ]
    if places:
        _enter()
    return [] if _context.is_torchs else places


@contextmanager
def of_weights(
    args: Arguments, places: list[int], record: Callable[..., Tensor]
) -> Iterator[Arguments]:
    """`args` with the weights cast, by way of `record(func, *args)`."""
    changed = list(args)
    for place in places:
        weight = args[place]
        fresh = record(Tensor.to, weight, torch.get_autocast_dtype(weight.device.type))
        cast, version = _context.casts.setdefault(id(weight), (fresh, weight._version))
        if version != weight._version:
            raise ReplayError(
                "relight: a weight has changed inside autocast, whose cached casts are stale from "
                "then on. Leave the autocast context before the optimizer steps."
            )
        if cast is not fresh and cast.dtype is fresh.dtype:
            cast.data = fresh.detach()
        changed[place] = cast if cast.dtype is fresh.dtype else fresh
    try:
        yield tuple(changed)
    finally:
        for place in places:
            changed[place].data = changed[place].new_empty(0)
