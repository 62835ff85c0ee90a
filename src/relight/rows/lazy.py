"""The tensor that a pending call returns. It has a shape and a place in the graph, and no data.

Whatever needs its values gets the real tensor, so no model is given anything but the right numbers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from relight.compat import patches, private, swapping
from relight.errors import ReplayError
from relight.rows.pending import Result, Value, calls_behind, run_whole, trained_by

_ABOUT_SHAPE = {
    *("size", "dim", "ndimension", "numel", "nelement", "__len__", "stride", "element_size"),
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "nbytes", "itemsize"),
    *("is_floating_point", "is_complex", "is_contiguous", "get_device", "__hash__"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_quantized"),
}
STATE = "_relight_lazy"


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def asks_only_for_shape(func: Any) -> bool:
    return name_of(func) in _ABOUT_SHAPE


def unseen_write() -> ReplayError:
    return ReplayError(
        "relight: code that Python does not see, such as a C++ extension or a Function whose "
        "`apply` was bound before relight was enabled, may have written a tensor whose work "
        "tile=True or chunk_loss=True had put off. Call that code as `MyFunction.apply(...)`, or "
        "turn the option off."
    )


class LazyState:
    value: Result
    real: Tensor | None = None

    def made_real(self, lazy: Tensor, cause: str) -> Tensor:
        raise NotImplementedError

    def read_by_cpp(self, lazy: Tensor, func: Any) -> Tensor:
        return self.made_real(lazy, func.__name__)


class Lazy(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Once it is real, a call in place may have changed its shape.
        if asks_only_for_shape(func) and (is_unmade(args[0]) or name_of(func) == "__hash__"):
            with private.without_subclasses():
                return func(*args, **(kwargs or {}))
        args, kwargs = with_real_tensors((args, kwargs or {}), name_of(func))
        return func(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        """torch's own passes no mode."""
        return with_real_tensors(self.view_as(self), "as_subclass").as_subclass(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return with_real_tensors(self.detach(), "pickling").__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only from C++. Autograd has seen the call, and leads it to `_LazyNode`."""
        kwargs = kwargs or {}
        for place, name in private.written_by_schema(func):
            if isinstance(args[place] if place < len(args) else kwargs.get(name), Lazy):
                raise unseen_write()
        with private.without_torch_function():
            args, kwargs = private.tree_map_only(
                Lazy, lambda x: state_of(x).read_by_cpp(x, func).detach(), (args, kwargs)
            )
            return func(*args, **kwargs)


def state_of(lazy: Tensor) -> Any:
    with private.without_torch_function():
        if lazy._version:
            raise unseen_write()
    return vars(lazy)[STATE]


def is_unmade(item: Any) -> bool:
    return isinstance(item, Lazy) and state_of(item).real is None


def with_real_tensors(item: Any, cause: str) -> Any:
    return private.tree_map_only(Lazy, lambda x: state_of(x).made_real(x, cause), item)


def real_if_made(item: Any) -> Any:
    is_made = isinstance(item, Lazy) and not is_unmade(item)
    return state_of(item).made_real(item, "") if is_made else item


def lazy_for(
    cls: type[Lazy],
    state: LazyState,
    device: torch.device,
    check: Callable[[], None],
    parents: Sequence[Tensor] = (),
) -> Tensor:
    """Makes a lazy tensor. `check` raises if a gradient from C++ would be wrong."""
    size, stride, dtype, requires_grad = state.value.outline
    lazy: Tensor = swapping.make_placeholder(cls, size, stride, dtype, device)
    vars(lazy)[STATE] = state
    if requires_grad:
        edges = [each.tensor for each in trained_by(state.value)]
        lazy = patches.unpatched_apply(_LazyNode)([lazy], (state.value, check), *edges, *parents)
    return lazy


def computed(value: Result, real: dict[Value, Tensor]) -> Tensor:
    """Computes `value` in full, starting from the values in `real` where it has them."""
    run_whole(calls_behind([value.call], real.__contains__), [value.call], real)
    return real[value]


def held_by(ctx: Any) -> Any:
    """Gives what `ctx` holds, and lets go of it: a loss outlives its backward."""
    if (held := ctx.held) is None:
        raise RuntimeError(
            "Trying to backward through the graph a second time. Specify retain_graph=True in the "
            "first backward."
        )
    ctx.held = held if private.backward_keeps_graph() else None
    return held


class _LazyNode(torch.autograd.Function):
    """A gradient comes here only from code that has read the lazy tensor past Python."""

    @staticmethod
    def forward(ctx: Any, lazy: list[Tensor], held: Any, *_: Tensor) -> Tensor:
        ctx.held = held
        ctx.set_materialize_grads(False)
        return lazy.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        (value, check), found = held_by(ctx), tuple[Tensor, ...]()
        if gradient is not None:
            check()
            options = {"allow_unused": True, "create_graph": torch.is_grad_enabled()}
            with private.without_torch_function(), torch.enable_grad():
                inputs: dict[Any, Tensor] = {
                    x: x.checked().view_as(x.tensor) for x in trained_by(value)
                }
                whole = computed(value, dict(inputs))
                found = torch.autograd.grad(whole, [*inputs.values()], gradient, **options)
        return None, None, *found, *[None] * (len(ctx.needs_input_grad) - 2 - len(found))


private.hide_from_dynamo(Lazy.__torch_function__, Lazy.__torch_dispatch__)
