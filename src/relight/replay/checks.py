"""What is checked on every step, since nothing proves it.

On a GPU each answer is a flag that stays there, and all are read once, when backward ends.
"""

from collections import deque
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relight.compat import allocations, private
from relight.errors import ReplayError
from relight.values.views import extent_of, geometry_of
from relight.values.weights import checksum_of

Flag = Tensor | bool
_LEAST_ROW = 256  # elements


class Doubt(NamedTuple):
    is_fault: Flag
    what: str  # went wrong if so, and what to do


class _Unread(NamedTuple):
    flags: Tensor  # on the host, once `arrival` has passed
    arrival: Any
    doubts: list[str]
    block: str


_unread: deque[_Unread] = deque()


def can_read(device: torch.device) -> bool:
    """Whether the host has a result without waiting for it."""
    return device.type == "cpu"


def rounding_of(dtype: torch.dtype) -> float:
    """How far two orders of one sum may be apart, in the size of the result."""
    return 3e-2 if dtype.itemsize <= 2 else 1e-3


def order_of(dtype: torch.dtype) -> float:
    """The same over a whole tensor, where single elements even out."""
    return 4 * torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def checksum(tensor: Tensor) -> Any:
    """Of every bit."""
    with allocations.hidden(True):  # from the gauge, which would take longer than it does
        return checksum_of(tensor.detach(), extent_of(geometry_of(tensor)))


def differ(first: Any, second: Any) -> Flag:
    """Two checksums."""
    return (first != second).any() if isinstance(first, Tensor) else bool(first != second)


class Digest:
    """Of one tensor. Unless it is `exact`, it allows for sums in another order."""

    def __init__(self, tensor: Tensor, exact: bool) -> None:
        self._exact = exact or not (tensor.is_floating_point() and tensor.element_size() > 1)
        self._found = self._of(tensor)

    def _of(self, tensor: Tensor) -> Any:
        if self._exact:
            return checksum(tensor if tensor.is_contiguous() else tensor.detach().contiguous())
        tensor = torch.atleast_1d(tensor.detach())
        wide = [at for at in range(tensor.ndim) if prod(tensor.shape[at:]) >= _LEAST_ROW]
        row = tuple(range(max(wide, default=0), tensor.ndim))
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        return tensor.sum(row, dtype=dtype), torch.linalg.vector_norm(tensor, 2, row, dtype=dtype)

    def differs_from(self, tensor: Tensor) -> Flag:
        if self._exact:
            return differ(self._found, self._of(tensor))
        (sums, norms), (new_sums, new_norms) = self._found, self._of(tensor)
        gap = (new_sums - sums).abs() / 4 + (new_norms - norms).abs()
        most = rounding_of(tensor.dtype) * (norms + norms.nan_to_num(0, 0).mean())
        fault: Tensor = (~(gap <= most) & most.isfinite()).any()
        return fault


def settle(doubts: list[Doubt], block: str) -> None:
    """Raises for a fault among them: now if that takes no wait, and else when backward ends."""
    by_device: dict[torch.device, list[Doubt]] = {}
    while doubts:
        flag, what = doubt = doubts.pop(0)
        if isinstance(flag, Tensor) and not can_read(flag.device):
            by_device.setdefault(flag.device, []).append(doubt)
        elif flag:
            raise _error(block, what)
    for device, found in by_device.items():
        flags: Any = [each.is_fault for each in found]
        on_host = torch.stack(flags).to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(device).record_event() if flags[0].is_cuda else None
        _unread.append(_Unread(on_host, arrival, [each.what for each in found], block))
    if by_device:
        private.after_backward(read) if private.backward_id() >= 0 else read()


def read() -> None:
    """Waits only until the last replay is done, so the device still has that block's backward."""
    while _unread:
        flags, arrival, doubts, block = _unread.popleft()
        if arrival is not None:
            arrival.synchronize()
        if True in (faults := flags.tolist()):
            _unread.clear()
            raise _error(block, doubts[faults.index(True)])


def _error(block: str, what: str) -> ReplayError:
    return ReplayError(f"relight: this step's gradients would be wrong. In {block}, {what}")
