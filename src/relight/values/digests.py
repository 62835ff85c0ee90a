"""Small summaries of tensors, by which a later one is compared with an earlier one that is gone.

On a card they stay on the device, and so does the answer: nothing here waits.
"""

from math import isqrt, prod
from typing import Any

import torch
from torch import Tensor

from relight.compat import allocations
from relight.ir.records import Geometry
from relight.values.views import as_bytes, extent_of, geometry_of, host_bytes, view_storage

Flag = Tensor | bool

_NARROW, _WIDE = 251, 4093  # primes, so that a matrix's own rows never line up with these
_MOST_HASHED = 2**14  # bytes
_LEAST_ROW = 256  # elements
_MARK = 1  # in each byte. As a float that is tiny and finite, so it does no harm in padding
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum_of(tensor: Tensor, extent: range | None = None) -> Any:
    """Sums over the bytes that `tensor` spans, which any change of a bit shows in."""
    if tensor.is_meta:
        return 0
    extent = extent_of(geometry_of(tensor)) if extent is None else extent
    if tensor.is_cpu and len(extent) <= _MOST_HASHED:
        return hash(host_bytes(tensor, extent))
    with allocations.hidden(True):  # from the gauge, which would take longer than this does
        words, is_aligned = len(extent) // 8, not (extent.start % 8 or len(extent) % 8)
        if is_aligned and words > _WIDE and not tensor.is_cpu:
            # One kernel, over rows that overlap so as to end where the bytes do.
            size = torch.Size([words // _WIDE, _WIDE + words % _WIDE])
            rows = Geometry(size, (_WIDE, 1), extent.start // 8, torch.int64)
            return view_storage(tensor.untyped_storage(), rows).sum(1)
        raw = as_bytes(tensor, extent)
        raw = raw.clone() if extent.start % 8 else raw
        columns = _NARROW if len(raw) < 8 * _NARROW * _WIDE else _WIDE
        body, rest = raw.tensor_split([8 * columns * (words // columns)])
        table = body.view(torch.int64).view(words // columns, columns)
        whole = torch.cat([table.sum(0).view(torch.uint8), table.sum(1).view(torch.uint8), rest])
        return hash(host_bytes(whole)) if whole.is_cpu else whole


def differ(first: Any, second: Any) -> Flag:
    """Whether two checksums differ."""
    if not isinstance(first, Tensor):
        return bool(first != second)
    differs: Flag = first.shape != second.shape or (first != second).any()
    return differs


def mark(tensor: Tensor) -> Tensor:
    """Fills memory that a kernel is about to write, so that what it leaves out can be told."""
    if (integers := _INTEGERS.get(tensor.element_size())) and not tensor.is_complex():
        tensor.data.view(integers).fill_(_marked(tensor))
    else:  # real data would hold any single byte
        tensor.data.zero_()
    return tensor


def is_marked(tensor: Tensor) -> Tensor | None:
    """For each element, whether it is as `mark` left it. None for a dtype that has no mark."""
    integers = None if tensor.is_complex() else _INTEGERS.get(tensor.element_size())
    return tensor.detach().view(integers) == _marked(tensor) if integers else None


def _marked(tensor: Tensor) -> int:
    return int.from_bytes(bytes([_MARK]) * tensor.element_size(), "little")


def rounding_of(dtype: torch.dtype) -> float:
    """How far two orders of one sum may be apart, as a share of the result."""
    return 0.0 if not dtype.is_floating_point else 3e-2 if dtype.itemsize <= 2 else 1e-3


class Digest:
    """A small summary of a tensor, by which a later one can be compared with it.

    Each row has its sum, its norm, and the sum of every other element, which shows their order.
    If it `is_exact`, it has a checksum too.
    """

    def __init__(
        self, tensor: Tensor, is_exact: bool = False, has_infinities: bool = False, row: int = 0
    ) -> None:
        """A row is the last axes, as many as make `row` elements."""
        self._has_infinities, self._shape = has_infinities, tensor.shape
        self._checksum = checksum_of(tensor.detach().contiguous()) if is_exact else None
        shape = tensor.shape or (1,)
        count = tensor.numel()
        least = min(row, count) if row else min(_LEAST_ROW, isqrt(count))
        first = max(at for at in range(len(shape)) if prod(shape[at:]) >= least)
        self._axes = tuple(range(first, len(shape)))
        self._rows = self._of(tensor)

    def _of(self, tensor: Tensor) -> Tensor:
        with allocations.hidden(True):
            x = torch.atleast_1d(tensor.detach())
            if x.is_complex():
                x = x.real + x.imag
            elif x.element_size() == 1:
                x = x.view(torch.uint8).half()
            elif not x.is_floating_point():
                x = x.double()
            elif self._has_infinities:
                x = x.nan_to_num(torch.nan, 1.0, -1.0)
            axes, dtype = self._axes, torch.promote_types(x.dtype, torch.float32)
            norms = torch.linalg.vector_norm(x, 2, axes, dtype=dtype)
            some = x[(..., *[slice(None, None, 2)] * len(axes))]
            return torch.stack([x.sum(axes, dtype=dtype), norms, some.sum(axes, dtype=dtype)])

    def differs_from(self, tensor: Tensor, tolerance: float, gaps: Tensor | None = None) -> Flag:
        """Whether `tensor` differs beyond `tolerance`. Rows with any of the `gaps` are left out."""
        if tensor.shape != self._shape:
            return True
        if self._checksum is not None and (gaps is None or not gaps.any()):
            return differ(self._checksum, checksum_of(tensor.detach().contiguous()))
        found = self._of(tensor)
        with allocations.hidden(True):
            norms, distances = self._rows[1], (found - self._rows).abs_()
            if gaps is not None:  # what they held may be huge, and must not widen the tolerance
                norms = norms.masked_fill(torch.atleast_1d(gaps).any(self._axes), torch.nan)
            most = tolerance * (norms + norms.nan_to_num(0, 0).mean())
            is_off = ~((distances[0] + distances[2]) / 4 + distances[1] <= most) & most.isfinite()
            return is_off.any()
