"""Tensors with no memory that turn into real ones, while Python keeps the very same object."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from relight.compat.private import is_held_by_cpp, without_torch_function

_C: Any = torch._C
_Tensor: Any = Tensor


def make_placeholder(
    cls: type, size: torch.Size, stride: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    made: Tensor = _Tensor._make_wrapper_subclass(cls, size, stride, dtype=dtype, device=device)
    _C._set_throw_on_mutable_data_ptr(made)  # or an extension would be handed a null pointer
    return made


def is_watched(tensor: Any) -> bool:
    """Whether somebody waits for its gradient."""
    return bool(tensor._backward_hooks or tensor.retains_grad)


def swap(placeholder: Tensor, real: Tensor) -> None:
    """Swaps two tensors, even with weak references or in a graph, which torch's own refuses."""
    placeholder.__class__, real.__class__ = real.__class__, placeholder.__class__
    _C._swap_tensor_impl(placeholder, real)


@cache
def works() -> bool:
    """Whether this torch can swap tensors. Only tiles need that."""

    class Probe(Tensor):
        __torch_dispatch__: Any = classmethod(lambda *_: NotImplemented)

    try:
        with without_torch_function(), torch.inference_mode(False):
            real = torch.ones(2, dtype=torch.float32, device="cpu")
            part, held = (
                real[1:],
                make_placeholder(Probe, real.shape, (1,), real.dtype, real.device),
            )
            was_free = not is_held_by_cpp(held) and is_held_by_cpp(real)
            swap(held, real)
            return was_free and part._base is held and held.tolist() == [1, 1]
    except (AttributeError, RuntimeError, TypeError):
        return False
