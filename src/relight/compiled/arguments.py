"""The first layer's arguments, made to look like later layers', which spares a compilation."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from relight.compat.private import tree_leaves, tree_map_only
from relight.values.kinds import is_dense


def wanting_gradient(module: nn.Module, args: tuple[Any, ...]) -> Tensor | None:
    """A copy of an input that needs none, as above frozen embeddings. None for any other."""
    if not args or type(hidden := args[0]) is not Tensor or hidden.requires_grad:
        return None
    if not (is_dense(hidden) and hidden.is_floating_point() and hidden.is_contiguous()):
        return None
    if not any(each.requires_grad for each in module.parameters()):
        return None
    copy: Tensor = _Alias.apply(hidden.clone(), torch.empty(0, requires_grad=True))
    return copy


def would_show(graph: fx.Graph) -> bool:
    """Whether some result needs a gradient for no weight's sake, and so maybe for that copy's."""
    trained: set[fx.Node] = set()
    for node in graph.nodes:
        value = node.meta.get("example_value")
        is_weight = node.op == "placeholder" and isinstance(value, nn.Parameter)
        if (is_weight and value.requires_grad) or not trained.isdisjoint(node.all_input_nodes):
            trained.add(node)
    (output,) = graph.find_nodes(op="output")
    others = [each.meta.get("example_value") for each in set(output.all_input_nodes) - trained]
    return any(getattr(each, "requires_grad", False) for each in others)


def without_bases(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Replaces views by aliases, to compile for: code for a view would serve views alone."""
    aliases: dict[int, Tensor] = {}

    def alias_of(each: Any) -> Any:
        if type(each) is not Tensor or each._base is None or each.grad_fn is None:
            return each
        return aliases.setdefault(id(each), _Alias.apply(each, None))

    return tuple(map(alias_of, args)), {name: alias_of(each) for name, each in kwargs.items()}


def with_original(result: Any, copy: Tensor, original: Tensor) -> Any:
    """Where a block has returned the copy of its input, puts that input back."""
    if not any(each is copy for each in tree_leaves(result)):
        return result
    return tree_map_only(Tensor, lambda x: original if x is copy else x, result)


class _Alias(torch.autograd.Function):
    """The same values in a tensor that is no view, and needs a gradient if either argument does."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, _: Tensor | None) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
