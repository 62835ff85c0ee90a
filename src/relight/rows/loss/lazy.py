"""Logits that note what is done to them, until a loss takes them chunk by chunk.

Any use that cannot be noted computes the real logits, so no model is ever given anything but the
right numbers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from relight.compat import private
from relight.rows.loss import elementwise
from relight.rows.loss.head import HeadCall, Product, unobserved
from relight.rows.loss.recipe import Recipe, noted, of_product
from relight.rows.loss.reductions import reduced
from relight.trace import recorder
from relight.values import engines
from relight.values.kinds import is_dense

_ABOUT_SHAPE = {
    *("size", "dim", "numel", "__len__", "is_floating_point", "is_complex", "element_size"),
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn", "is_leaf"),
    *("is_cuda", "is_cpu", "is_nested", "is_sparse", "is_meta", "_base", "output_nr"),
}
_SEE_GRADIENTS = ("register_hook", "retain_grad")
_DDP_NODE = "_DDPSinkBackward"  # on every output, with find_unused_parameters or static_graph


class LazyLogits(Tensor):
    recipe: Recipe
    revealed: Tensor | None = None
    written_by: Recipe | None = None  # through another view, so that its own recipe is out of date

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__
        # Once it is real, a call in place may have changed its shape or its node.
        is_lazy = bool(args) and type(args[0]) is cls and args[0].recipe.real is None
        if name == "__hash__" or (is_lazy and name in _ABOUT_SHAPE):
            with private.without_subclasses():
                return func(*args, **kwargs)
        if name in ("to", "type_as") and len(args) == 2 and type(like := args[1]) is cls:
            return args[0].to(like.device, like.dtype, **kwargs)
        if name == "register_hook" and _is_engine_hook(args[1]):
            if is_lazy and _is_ours(args[0]):
                args[0].recipe.head.has_engine_nodes = True
                with private.without_subclasses():
                    return func(*args, **kwargs)
        elif name in _SEE_GRADIENTS:
            _refuse_if_bypassed(f"{name} on", args[0])
        elif name in ("grad", "backward"):
            _refuse_if_bypassed("a gradient with respect to", (args[1:], kwargs.get("inputs")))
        elif (lazies := _lazies_in(args, kwargs)) and all(map(_can_note, lazies)):
            result = reduced(func, args, kwargs, lazies[0])
            if result is not None or (result := _note(name, func, args, kwargs)) is not None:
                return result
        args, kwargs = private.tree_map_only(cls, lambda x: _reveal(x, name), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only from C++, or with subclasses switched off. Autograd has seen the call."""
        if func is torch.ops.aten.detach.default:
            (alias := _shell(args[0].recipe.detached())).written_by = args[0].written_by
            return alias
        args, kwargs = private.tree_map_only(
            cls, lambda x: x.recipe.materialise(func.__name__).detach(), (args, kwargs or {})
        )
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _reveal(self, "pickling").detach().__reduce_ex__(protocol)


class _Deferring(TorchFunctionMode):
    def __init__(self, head: HeadCall, width: int) -> None:
        self.head, self.width, self.trains = head, width, torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func is private.native_linear
            and len(args) > 1
            and torch.is_grad_enabled() is self.trains
        ):
            inputs = [each for each in (*args, *kwargs.values()) if each is not None]
            if set(types) <= {Tensor} and self._is_wide(*inputs):
                recipe = of_product(self.head, Product(*inputs))
                self.head.room.hold(inputs[0])
                return _lazy(recipe, [])
        return func(*args, **kwargs)

    def _is_wide(self, hidden: Tensor, weight: Tensor, *bias: Tensor) -> bool:
        rows = self.head.rows
        return (
            all(is_dense(each) and each.is_floating_point() for each in (hidden, weight, *bias))
            and hidden.ndim > 1
            and weight.shape == (self.width, hidden.shape[-1])
            and all(each.shape == (self.width,) for each in bias)
            and (rows is None or (rows.shape, rows.device) == (hidden.shape[:-1], hidden.device))
        )


@contextmanager
def deferring(head: HeadCall, width: int) -> Iterator[None]:
    """Inside, a linear layer with `width` outputs gives lazy logits."""
    recorder.stand_ins[LazyLogits] = _apply_function
    private.insert_innermost_mode(mode := _Deferring(head, width))
    try:
        yield
    finally:
        private.remove_mode(mode)


def _shell(recipe: Recipe) -> LazyLogits:
    shape = (*recipe.rows.shape, recipe.width)
    lazy: LazyLogits = private.make_wrapper(LazyLogits, recipe.sample, shape)
    lazy.recipe = recipe
    recipe.head.shells.append(ref(lazy))
    return lazy


def _lazy(recipe: Recipe, parents: list[LazyLogits]) -> Tensor:
    edges = [edge for each in _each_once(recipe.products) for edge in each.edges]
    lazy: Tensor = _LogitsNode.apply(recipe, *edges, *parents)
    if _node_of(lazy) is not None:
        recipe.head.in_graph.append(ref(lazy))
    return lazy


def _each_once(products: list[Product]) -> list[Product]:
    """A recipe may read one at several rows, with gradients and without."""
    in_order = sorted(products, key=lambda each: any(x.requires_grad for x in each.edges))
    return list({id(each.inputs_of_whole): each for each in in_order}.values())


class _LogitsNode(torch.autograd.Function):
    """Puts lazy logits in the graph. A gradient comes here only through somebody else's node."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *inputs: Tensor) -> Tensor:
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        return _shell(recipe)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        recipe, needed = ctx.recipe, ctx.needs_input_grad[1:]
        found: dict[int, Tensor | None] = {}
        if gradient is not None:
            real = recipe.materialise("a custom Function")
            if recipe.head.was_written():
                raise RuntimeError(
                    "relight: logits that chunk_loss=True left out were written in place, and also "
                    "given to a Function whose `apply` was bound before relight was enabled. Call "
                    "it as `MyFunction.apply(...)`, or turn chunk_loss off."
                )
            inputs = [tensor for x in _each_once(recipe.products) for tensor in x.inputs_of_whole]
            wanted = {place: each for place, each in enumerate(inputs) if needed[place]}
            options = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
            gradients = torch.autograd.grad(
                real, [*wanted.values()], gradient, allow_unused=True, **options
            )
            found = dict(zip(wanted, gradients, strict=True))
        return None, *map(found.get, range(len(needed)))


class _Reveal(torch.autograd.Function):
    """Real numbers for lazy logits whose gradient must pass somebody else's node."""

    @staticmethod
    def forward(ctx: Any, lazy: Any, cause: str) -> Tensor:
        real: Tensor = lazy.recipe.materialise(cause).detach()
        return real

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _apply_function(proceed: Any, function: type, args: Any, kwargs: dict[str, Any]) -> Any:
    """Autograd takes a Function's inputs past `__torch_function__`, so it gets the real ones."""
    if function.__module__.startswith(f"{__package__}."):
        return proceed(function, args, kwargs)
    passes_on = _passes_on(f"{function.__name__}Backward")

    def given(item: Any) -> Any:
        if type(item) is not LazyLogits or (passes_on and _can_note(item)):
            return item
        return _reveal(item, function.__name__)

    result = proceed(function, tuple(map(given, args)), {k: given(v) for k, v in kwargs.items()})
    for each in private.tree_leaves(result) if passes_on else ():
        if type(each) is LazyLogits and (node := _node_of(each)) is not None:
            node.set_materialize_grads(False)  # or it would make zeros of the logits' size
            each.recipe.stay_in_graph()
            each.recipe.head.has_engine_nodes = True
            each.recipe.head.in_graph.append(ref(each))
    return result


def _passes_on(node: str) -> bool:
    return node == _DDP_NODE or any(node in each.transparent_nodes for each in engines.registered)


def _node_of(lazy: Tensor) -> Any:
    with private.without_torch_function():
        return lazy.grad_fn


def _is_ours(lazy: LazyLogits) -> bool:
    """Whether its recipe tells how its gradient goes. An `apply` bound early escapes the patch."""
    if (node := _node_of(lazy)) is None:
        return True
    is_known = any(each() is lazy for each in reversed(lazy.recipe.head.in_graph))
    return is_known and (node.name() == "_LogitsNodeBackward" or _passes_on(node.name()))


def _can_note(item: Any) -> bool:
    if not isinstance(item, LazyLogits) or item.recipe.real is not None or item.written_by:
        return False
    # A checkpoint's second run may find the logits real, and would then save other tensors.
    return private.top_saved_hooks() in (None, item.recipe.head.saved_hooks) and _is_ours(item)


def _refuse_if_bypassed(what: str, items: Any) -> None:
    for each in private.tree_leaves(items):
        if type(each) is LazyLogits and each.recipe.head.went_into_loss and _node_of(each):
            raise RuntimeError(
                f"relight: {what} the logits would never see the loss's gradient, which "
                "chunk_loss=True computes without them. Turn chunk_loss off."
            )


def _is_engine_hook(hook: Any) -> bool:
    """Engines hook every output only to learn that backward has begun."""
    owner = getattr(getattr(hook, "func", hook), "__module__", "")
    return str(owner).startswith(tuple(engine.package for engine in engines.registered))


def _reveal(lazy: LazyLogits, cause: str) -> Tensor:
    if lazy.revealed is None:
        real = lazy.recipe.materialise(cause)
        if _is_ours(lazy):
            return real
        with torch.inference_mode(False), torch.enable_grad(), unobserved():
            lazy.revealed = _Reveal.apply(lazy, cause)
    assert lazy.revealed is not None
    return lazy.revealed


def _lazies_in(args: Any, kwargs: dict[str, Any]) -> list[LazyLogits]:
    return [each for each in (*args, *kwargs.values()) if type(each) is LazyLogits]


def _note(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first, *others = lazies = _lazies_in(args, kwargs)
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    # Every backward must run an engine's nodes, and only the first head's are led to.
    heads = [each.recipe.head for each in others if each.requires_grad]
    if any(x is not first.recipe.head and (x.has_engine_nodes or x.is_sharded) for x in heads):
        return None
    is_first, pure = bool(args) and args[0] is first, elementwise.out_of_place(name)
    made: Any = None
    if pure or elementwise.is_elementwise(func, kwargs):
        if pure and not (is_first and trains is first.requires_grad):
            return None
        recipes = [each.recipe if type(each) is LazyLogits else each for each in args]
        named = {key: x.recipe if type(x) is LazyLogits else x for key, x in kwargs.items()}
        detached = {each.recipe for each in lazies if trains and _is_detached(each)}
        made = elementwise.combined(pure or func, recipes, named, detached, pure and func)
        if pure:
            return _overwritten(first, made) if made and made.sample.dtype is first.dtype else None
    elif is_first and not others:
        made = noted(func, first.recipe, args[1:], kwargs)

    def tensor_of(recipe: Recipe) -> Any:
        if recipe is first.recipe:
            return first
        return _lazy(recipe, lazies) if trains and name != "detach" else _shell(recipe)

    return tuple(map(tensor_of, made)) if isinstance(made, list) else made and tensor_of(made)


def _is_detached(lazy: LazyLogits) -> bool:
    edges = [edge for product in lazy.recipe.products for edge in product.edges]
    return not lazy.requires_grad and any(edge.requires_grad for edge in edges)


def _overwritten(lazy: LazyLogits, recipe: Recipe) -> LazyLogits:
    """Its other views will be made real, with this write in its place, if anybody reads them."""
    recipe.memory = lazy.recipe.memory
    for reference in recipe.head.shells:
        if (each := reference()) is not None and each.recipe.memory is recipe.memory:
            each.written_by = recipe
    lazy.recipe, lazy.written_by = recipe, None
    return lazy


private.hide_from_dynamo(
    LazyLogits.__torch_function__, LazyLogits.__torch_dispatch__, _apply_function
)
