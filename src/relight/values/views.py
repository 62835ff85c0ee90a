"""Other views and real copies of a tensor's memory. None of them ends its arming."""

import ctypes
from functools import lru_cache

import torch
from torch import Tensor, UntypedStorage

from relight.compat.private import data_address
from relight.ir.records import Geometry

_new = tuple.__new__


def geometry_of(tensor: Tensor) -> Geometry:
    # Past the named tuple's own constructor, which is written in Python.
    return _new(Geometry, (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype))


def view(base: Tensor, geometry: Geometry) -> Tensor:
    size, stride, offset, dtype = geometry
    if dtype is base.dtype:
        return base.as_strided(size, stride, offset)
    return view_storage(base.untyped_storage(), geometry)


def view_storage(storage: UntypedStorage, geometry: Geometry) -> Tensor:
    size, stride, offset, dtype = geometry
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)


@lru_cache(maxsize=1024)
def extent_of(geometry: Geometry) -> range:
    """The bytes of its storage that a tensor spans."""
    size, stride, offset, dtype = geometry
    count = 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    return range(offset * dtype.itemsize, (offset + count * all(size)) * dtype.itemsize)


def bytes_in(extent: range) -> Geometry:
    return Geometry(torch.Size([len(extent)]), (1,), extent.start, torch.uint8)


def as_bytes(tensor: Tensor, extent: range | None = None) -> Tensor:
    """All of `tensor`'s storage, or a part of it."""
    storage = tensor.untyped_storage()
    extent = range(storage.nbytes()) if extent is None else extent
    return view_storage(storage, bytes_in(extent))


def host_bytes(tensor: Tensor, extent: range | None = None) -> bytes:
    extent = range(tensor.untyped_storage().nbytes()) if extent is None else extent
    return ctypes.string_at(data_address(tensor) + extent.start, len(extent))


def copy_of(tensor: Tensor) -> Tensor:
    """A real copy with the same strides, of no more memory than `tensor` spans."""
    return view(_span(tensor).clone(), geometry_of(tensor)._replace(offset=0))


def copy_of_storage(tensor: Tensor) -> Tensor:
    """`tensor` in a real copy of its whole storage, so that other views fit that too."""
    return view(as_bytes(tensor).clone(), geometry_of(tensor))


def same_bits(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.stride(), one.dtype) != (other.shape, other.stride(), other.dtype):
        return False
    return torch.equal(_span(one), _span(other))


def _span(tensor: Tensor) -> Tensor:
    return as_bytes(tensor, extent_of(geometry_of(tensor)))
