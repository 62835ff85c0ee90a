"""The tensor that a pending call returns. Once computed, that very object turns into a real one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from relight.compat import patches, private, swapping
from relight.errors import ReplayError
from relight.rows.tiles.pending import Given, Result, Value, calls_behind, run_whole, unseen_write

_ABOUT_SHAPE = {
    *("size", "dim", "ndimension", "numel", "nelement", "__len__", "stride", "element_size"),
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "nbytes", "itemsize"),
    *("is_floating_point", "is_complex", "is_contiguous", "get_device", "__hash__"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_quantized"),
}
_STATE = "_relight_lazy"


def asks_only_for_shape(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return (getattr(func.__self__, "__name__", "") if name == "__get__" else name) in _ABOUT_SHAPE


class LazyState:
    def __init__(self, value: Result, on_bypass: Callable[[Tensor], None]) -> None:
        self.value, self.on_bypass = value, on_bypass
        self.real: Tensor | None = None  # if C++ knows the lazy tensor, so that it cannot turn
        self.is_bypassed = self.has_cpp_view = False
        self.version = 0  # of `real`, as it was made

    def check_unshared(self) -> None:
        """C++ has worked on a copy, which no write to the real tensor and no hook on it reaches."""
        with private.without_torch_function():
            if (real := self.real) is None:
                return
            if (self.has_cpp_view and real._version != self.version) or swapping.is_watched(real):
                raise ReplayError(
                    "relight: with tile=True, code that Python does not see, such as a C++ "
                    "extension or vmap, has read a tensor that was then written or given a hook. "
                    "Pass that tensor to relight.pin() before such code gets it."
                )


class Lazy(Tensor):
    """Inside its block the recorder sees each call first. These methods are for all other cases."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if asks_only_for_shape(func) and type(args[0]) is cls and state_of(args[0]).real is None:
            with private.without_subclasses():
                return func(*args, **(kwargs or {}))
        args, kwargs = with_real_tensors((args, kwargs or {}))
        return func(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        """torch's own passes no mode."""
        return self.view_as(self).as_subclass(cls)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only from C++. Autograd has seen the call, and leads it to `_LazyNode`."""

        def data_of(lazy: Lazy) -> Tensor:
            state = state_of(lazy)
            state.is_bypassed, state.has_cpp_view = True, state.has_cpp_view or func.is_view
            state.on_bypass(lazy)
            return (_computed(state.value, {}) if state.real is None else state.real).detach()

        for place, name in private.written_by_schema(func):
            if type(args[place] if place < len(args) else (kwargs or {}).get(name)) is cls:
                raise unseen_write()
        with private.without_torch_function():
            args, kwargs = private.tree_map_only(cls, data_of, (args, kwargs or {}))
            return func(*args, **kwargs)


def state_of(lazy: Tensor) -> LazyState:
    with private.without_torch_function():
        if lazy._version:
            raise unseen_write()
    state: LazyState = vars(lazy)[_STATE]
    return state


def lazy_for(value: Result, device: torch.device, on_bypass: Callable[[Tensor], None]) -> Tensor:
    size, stride, dtype, requires_grad = value.outline
    lazy: Tensor = swapping.make_placeholder(Lazy, size, stride, dtype, device)
    state = vars(lazy)[_STATE] = LazyState(value, on_bypass)
    if requires_grad:
        reads = dict.fromkeys(read for call in calls_behind([value.call]) for read in call.reads)
        given = [each for each in reads if isinstance(each, Given) and each.outline.requires_grad]
        lazy = patches.unpatched_apply(_LazyNode)([lazy], state, given, *[x.tensor for x in given])
    return lazy


def turn_real(lazy: Tensor, real: Tensor) -> None:
    """`real` must not be used afterwards."""
    state = state_of(lazy)
    if state.is_bypassed or swapping.is_held_by_cpp(lazy):
        state.real, state.version = real, real._version
        return
    del vars(lazy)[_STATE]
    swapping.swap(lazy, real)


def with_real_tensors(item: Any) -> Any:
    """For lazy tensors that stay so, such as those of a block that raised."""

    def real_of(lazy: Lazy) -> Tensor:
        if (state := state_of(lazy)).real is None:
            with private.without_torch_function(), torch.inference_mode(False):
                state.real = _computed(state.value, {})
        return state.real

    return private.tree_map_only(Lazy, real_of, item)


def _computed(value: Result, real: dict[Value, Tensor]) -> Tensor:
    run_whole(calls_behind([value.call]), [value.call], real)
    return real[value]


class _LazyNode(torch.autograd.Function):
    """Gives a lazy tensor a place in the graph. Only a call from C++ sends a gradient here."""

    @staticmethod
    def forward(
        ctx: Any, lazy: list[Tensor], state: LazyState, given: list[Given], *_: Any
    ) -> Tensor:
        ctx.state, ctx.given = state, given
        return lazy.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.state.check_unshared()
        again = torch.is_grad_enabled()
        with private.without_torch_function(), torch.enable_grad():
            inputs = [each.checked().view_as(each.tensor) for each in ctx.given]
            whole = _computed(ctx.state.value, dict(zip(ctx.given, inputs, strict=True)))
            found = torch.autograd.grad(
                whole, inputs, gradient, allow_unused=True, create_graph=again
            )
        return None, None, None, *found


private.hide_from_dynamo(Lazy.__torch_function__, Lazy.__torch_dispatch__)
