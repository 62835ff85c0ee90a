"""Logits that note what is done to them, until a cross-entropy takes them chunk by chunk.

Reshaping and slicing the rows, and pointwise calls with scalars, are only noted. Any other use
computes the real logits, so no model is ever given anything but the right numbers.
"""

import inspect
from collections.abc import Callable
from math import prod
from typing import Any
from weakref import ReferenceType, ref

import torch
import torch.nn.functional as F
from torch import Tensor

from relight import _torch
from relight.loss.chunks import Job, chunked_cross_entropy
from relight.loss.head import HeadCall

_ARITHMETIC = "add sub mul div truediv neg"
_POINTWISE = {
    *_ARITHMETIC.split(),
    *(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")),
    *("tanh", "sigmoid", "clamp", "float", "double", "half", "bfloat16", "to", "type"),
}
_SAVE_NOTHING = {"float", "to", "mul", "__mul__", "__rmul__", "div", "__truediv__"}
_ON_ROWS = {"view", "reshape", "flatten", "__getitem__", "contiguous", "clone", "detach"}
_ABOUT_SHAPE = {
    *("size", "dim", "numel", "__len__", "is_floating_point", "is_complex", "element_size"),
    *(
        "shape",
        "dtype",
        "device",
        "ndim",
        "requires_grad",
        "grad_fn",
        "is_cuda",
        "is_cpu",
        "layout",
    ),
    *("_base", "is_leaf", "is_nested", "is_sparse", "is_meta", "__hash__", "output_nr"),
}
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)
# Nodes that pass a gradient on unchanged, so that the loss may go round them.
transparent_nodes = {"_StandInBackward"}


class _Recipe:
    """How one lazy tensor follows from the head."""

    def __init__(
        self,
        head: HeadCall,
        rows: Tensor,
        sample: Tensor,
        parent: "_Recipe | None" = None,
        step: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.head, self.parent, self.step = head, parent, step
        self.rows = rows  # its shape without the last axis, holding indices of hidden states
        self.sample = sample  # no rows, but its width, dtype and device
        self.real: Tensor | None = None
        self.pointwise: list[Callable[[Tensor], Tensor]] = parent.pointwise if parent else []
        self.only_scaled: bool = parent.only_scaled if parent else True  # or cast, so far
        self.first_dtype: torch.dtype = parent.first_dtype if parent else sample.dtype
        self.family: list[ReferenceType[_Recipe]] = parent.family if parent else []
        self.family.append(ref(self))

    def materialise(self) -> Tensor:
        if self.real is None:
            with torch.inference_mode(False):
                self._materialise_family()
        assert self.real is not None
        return self.real

    def _materialise_family(self) -> None:
        # All at once, so that a later write through one reaches exactly its views.
        for reference in self.family:
            if (each := reference()) is not None and each.real is None:
                if each.parent is None or each.step is None:
                    each.real = each.head.whole()
                else:
                    assert each.parent.real is not None
                    with torch.enable_grad():
                        each.real = each.step(each.parent.real)


class LazyLogits(Tensor):
    recipe: _Recipe

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__
        if name in _ABOUT_SHAPE or (name == "register_hook" and _is_engine_hook(args[1])):
            with _torch.without_subclasses():
                return func(*args, **kwargs)
        if args and isinstance(args[0], cls) and args[0].recipe.real is None and _is_ours(args[0]):
            if func is F.cross_entropy:
                result = _cross_entropy(_CROSS_ENTROPY.bind(*args, **kwargs))
            else:
                result = _note(args[0], name, func, args[1:], kwargs)
            if result is not None:
                return result
        if name in ("register_hook", "retain_grad") and args[0].recipe.head.went_into_loss:
            raise RuntimeError(
                f"relight: {name} on the logits would never see the loss's gradient, which "
                "chunk_loss=True computes without them. Turn chunk_loss off."
            )
        args, kwargs = _torch.tree_map_only(cls, _reveal, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only from C++, or with subclasses switched off. Autograd has seen the call."""
        if func is torch.ops.aten.detach.default:
            return _shell(args[0].recipe)
        real = _torch.tree_map_only(cls, lambda x: x.recipe.materialise().detach(), (args, kwargs))
        return func(*real[0], **(real[1] or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _reveal(self).detach().__reduce_ex__(protocol)


def defer(head: HeadCall, width: int, dtype: torch.dtype) -> Tensor:
    hidden = head.hidden
    rows = torch.arange(prod(hidden.shape[:-1]), device=hidden.device).view(hidden.shape[:-1])
    return _lazy(_Recipe(head, rows, hidden.new_empty((0, width), dtype=dtype)))


def _shell(recipe: _Recipe) -> LazyLogits:
    shape = (*recipe.rows.shape, recipe.sample.shape[-1])
    lazy: LazyLogits = _torch.make_wrapper(LazyLogits, recipe.sample, shape)
    lazy.recipe = recipe
    return lazy


def _lazy(recipe: _Recipe) -> Tensor:
    head = recipe.head
    weights = [] if head.sharded else [p for p in head.module.parameters() if p.requires_grad]
    lazy: Tensor = _StandIn.apply(recipe, head.hidden, *weights)
    return lazy


class _StandIn(torch.autograd.Function):
    """Puts lazy logits in the graph. A gradient comes here only if a custom Function took them."""

    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, *inputs: Tensor) -> Tensor:
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        return _shell(recipe)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        recipe, needed = ctx.recipe, ctx.needs_input_grad[1:]
        if gradient is None:
            return (None,) * (1 + len(needed))
        if recipe.head.sharded and any(p.requires_grad for p in recipe.head.module.parameters()):
            raise RuntimeError(
                "relight: the logits of a sharded head went into a custom autograd.Function, "
                "which chunk_loss=True cannot follow. Turn chunk_loss off."
            )
        real = recipe.materialise()
        wanted = [x for x, on in zip(recipe.head.inputs_of_whole, needed, strict=False) if on]
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
        found = iter(torch.autograd.grad(real, wanted, gradient, allow_unused=True, **options))
        return None, *[next(found) if on else None for on in needed]


class _Reveal(torch.autograd.Function):
    """Real numbers for lazy logits that somebody else's node has been put on."""

    @staticmethod
    def forward(ctx: Any, lazy: Any) -> Tensor:
        real: Tensor = lazy.recipe.materialise().detach()
        return real

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _is_ours(lazy: LazyLogits) -> bool:
    node = lazy.grad_fn
    while node is not None and node.name() in transparent_nodes:
        if node.name() == "_StandInBackward":
            return True
        node = node.next_functions[0][0]
    return False


def _is_engine_hook(hook: Any) -> bool:
    """Engines hook every output only to learn that backward has begun."""
    owner = getattr(getattr(hook, "func", hook), "__module__", "")
    return str(owner).startswith(("torch.distributed", "deepspeed"))


def _reveal(lazy: LazyLogits) -> Tensor:
    if _is_ours(lazy):
        return lazy.recipe.materialise()
    real: Tensor = _Reveal.apply(lazy)
    return real


def _note(lazy: LazyLogits, name: str, func: Any, rest: Any, kwargs: Any) -> Tensor | None:
    recipe = lazy.recipe
    if any(isinstance(leaf, Tensor) for leaf in _torch.tree_leaves((rest, kwargs))):
        return None

    def step(logits: Tensor) -> Tensor:
        result: Tensor = func(logits, *rest, **kwargs)
        return result

    if name in ("detach", "clone", "contiguous"):
        rows, sample = recipe.rows, recipe.sample
    elif name in _ON_ROWS and (moved := _moved_rows(recipe, name, rest, step)) is not None:
        rows, sample = moved, recipe.sample
    elif name in _POINTWISE and _keeps_kind(sample := step(recipe.sample), recipe.sample):
        rows = recipe.rows
    else:
        return None
    noted = _Recipe(recipe.head, rows, sample, recipe, None if name == "detach" else step)
    if name == "detach":
        noted.step = lambda logits: logits  # the shell below is what leaves the graph
    if name in _POINTWISE and sample is not recipe.sample:
        noted.pointwise = [*recipe.pointwise, step]
        noted.only_scaled &= name in _SAVE_NOTHING
    return _lazy(noted) if torch.is_grad_enabled() and name != "detach" else _shell(noted)


def _keeps_kind(result: Any, sample: Tensor) -> bool:
    return (
        isinstance(result, Tensor) and result.is_floating_point() and result.device == sample.device
    )


def _moved_rows(
    recipe: _Recipe, name: str, rest: Any, step: Callable[[Tensor], Tensor]
) -> Tensor | None:
    """The rows after a slice or a reshape, or None unless every row stays whole and single."""
    rows, width = recipe.rows, recipe.sample.shape[-1]
    if name == "__getitem__":
        index = rest[0] if isinstance(rest[0], tuple) else (rest[0],)
        if not all(each is ... or type(each) in (int, slice) for each in index):
            return None
        moved = step(rows.unsqueeze(-1).expand(*rows.shape, width))
        return moved[..., 0] if moved.shape[-1:] == (width,) and not moved.stride(-1) else None
    shaped = step(torch.empty((*rows.shape, width), dtype=recipe.sample.dtype, device="meta"))
    whole_rows = shaped.dtype == recipe.sample.dtype and shaped.shape[-1:] == (width,)
    return rows.reshape(shaped.shape[:-1]) if whole_rows else None


def _cross_entropy(call: inspect.BoundArguments) -> Tensor | None:
    call.apply_defaults()
    given = call.arguments
    recipe, target = given["input"].recipe, given["target"]
    supported = (
        torch.is_grad_enabled()
        and given["reduction"] in ("mean", "sum")
        and all(given[name] is None for name in ("weight", "size_average", "reduce"))
        and recipe.rows.ndim == 1
        and target.shape == recipe.rows.shape
        and target.numel() > 0
    )
    if not supported:
        return None
    recipe.head.went_into_loss = True
    return chunked_cross_entropy(
        Job(
            recipe.head,
            recipe.rows,
            recipe.pointwise,
            recipe.sample.shape[-1],
            recipe.first_dtype,
            target,
            given["ignore_index"],
            given["label_smoothing"],
            mean=given["reduction"] == "mean",
            works_in_place=recipe.only_scaled
            and recipe.sample.dtype is torch.float32
            and not given["label_smoothing"],
        )
    )
