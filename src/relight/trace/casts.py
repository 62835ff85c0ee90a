"""autocast's casts, as calls that replay can make again with no autograd.

The cast of an activation is simply made first. That of a trainable weight is different: autocast
holds it until its context ends, and all uses of the weight share that one autograd node, where
their gradients add up in half precision. Where there is no room for those, a block casts its
weights itself, and the same tensor serves every use. Between uses it has no memory.
"""

import threading
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter

from relight.compat import private
from relight.errors import ReplayError
from relight.ir import ops
from relight.ir.ops import AS_AUTOCAST
from relight.replay.executor import never_unpacked
from relight.replay.saved import unpack
from relight.trace import shared_casts
from relight.trace.request import Casts
from relight.trace.writer import Arguments
from relight.values import engines
from relight.values.arming import StorageRef

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


class _Context(threading.local):
    """What belongs to the present autocast context."""

    marker: StorageRef | None = None  # a cast in torch's cache, which dies when that is cleared
    choice: Casts | None = None  # of its first block. Two makers would give a weight two casts.

    def __init__(self) -> None:
        self.casts: dict[int, tuple[Tensor, int]] = {}  # by a weight's id: its cast, and version
        self.span = shared_casts.Span(0)
        self.span.stop = 0


_context = _Context()


def _has_ended() -> bool:
    return _context.marker is None or _context.marker() is None


def _enter() -> None:
    if not _has_ended():
        return
    _context.choice = None
    device = "cuda" if torch.is_autocast_enabled("cuda") else "cpu"
    saved: list[Tensor] = []
    private.push_saved_hooks(lambda tensor: saved.append(tensor.detach()), never_unpacked)
    try:
        leaf = torch.zeros(1, 1, dtype=torch.float32, device=device, requires_grad=True)
        torch.mm(leaf, leaf)
    finally:
        private.pop_saved_hooks()
    casts = _context.casts  # they hold the weights, and must go with the context
    span = _context.span = shared_casts.Span(_context.span.stop)

    def ends(_: object) -> None:
        casts.clear()
        span.stop = private.next_node_number()

    _context.marker = ref(saved.pop().untyped_storage(), ends)
    saved.clear()


def settle(wish: Casts) -> Casts:
    """Gives the way to cast weights that is nearest `wish` and suits this autocast context."""
    _enter()
    _context.choice = _context.choice or wish
    if (_context.choice is Casts.OWN) is (wish is Casts.OWN):
        return wish
    return Casts.OWN if _context.choice is Casts.OWN else Casts.REPLAYED


def _is_cached(tensor: Tensor) -> bool:
    """Whether autocast would cache this tensor's cast, by the test of torch's `cached_cast`."""
    is_trained = tensor.is_leaf and tensor.requires_grad and tensor.dtype is torch.float32
    return is_trained and tensor._base is None and torch.is_autocast_cache_enabled()


def of_activations(args: Arguments, record: Callable[..., Tensor]) -> Arguments | None:
    """Casts the activations in `args` as autocast would, or gives None if none needs that."""
    changed: list[Any] | None = None
    for place, each in enumerate(args):
        if type(each) is Parameter:
            if each.requires_grad and torch.is_autocast_cache_enabled():
                continue
        elif type(each) is not Tensor:
            continue
        device = "cpu" if each.is_cpu else "cuda" if each.is_cuda else ""
        if not device or (wanted := torch.get_autocast_dtype(device)) is each.dtype:
            continue
        if (
            each.dtype not in _CASTABLE
            or wanted not in _CASTABLE[1:]
            or not torch.is_autocast_enabled(device)
        ):
            continue
        # An `out_dtype` turns autocast off, and two casts of one tensor have an order.
        if torch.dtype in map(type, args) or list(map(id, args)).count(id(each)) > 1:
            return None
        if each.ndim > 1 and each.layout is torch.strided and not _is_cached(each):
            changed = changed or list(args)
            changed[place] = record(
                AS_AUTOCAST, Tensor.bfloat16 if wanted is torch.bfloat16 else Tensor.half, each
            )
    return tuple(changed) if changed else None


def own_places(args: Arguments, shared: Set[int]) -> list[int]:
    """Gives the places in `args` of the weights that the block may cast in autocast's stead."""
    # Another hook would be left with a cast that has no memory.
    hooks = private.top_saved_hooks()
    if hooks is None or hooks[1] is not unpack or not torch.is_grad_enabled():
        return []
    return [
        place
        for place, each in enumerate(args)
        if type(each) is Parameter and _is_cached(each)
        if each.ndim > 1 and not each.is_meta and id(each) not in shared
        if each not in shared_casts.left_to_autocast
        if torch.is_autocast_enabled(each.device.type) and not engines.gatherer(each)
    ]


@contextmanager
def of_weights(
    args: Arguments, places: list[int], record: Callable[..., Tensor]
) -> Iterator[Arguments]:
    """Yields `args` with the weights at `places` cast, by way of `record(op, func, *args)`."""
    _enter()
    changed = list(args)
    for place in places:
        weight = args[place]
        fresh = record(
            ops.describe(Tensor.to), Tensor.to, weight, torch.get_autocast_dtype(weight.device.type)
        )
        cast, version = _context.casts.setdefault(id(weight), (fresh, weight._version))
        if version != weight._version:
            raise ReplayError(
                "relight: a weight has changed inside autocast, whose cached casts are stale from "
                "then on. Leave the autocast context before the optimizer steps."
            )
        if cast is fresh:
            shared_casts.note_own(cast, _context.span)
        elif cast.dtype is fresh.dtype:
            cast.data = fresh.detach()
        changed[place] = cast if cast.dtype is fresh.dtype else fresh
    try:
        yield tuple(changed)
    finally:
        for place in places:
            changed[place].data = changed[place].new_empty(0)
