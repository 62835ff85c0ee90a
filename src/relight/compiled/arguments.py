"""The first layer's arguments, made to look like later layers', which spares a compilation."""

from typing import Any

import torch
from torch import Tensor, nn

from relight.values.kinds import is_dense


def wanting_gradient(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Above frozen embeddings the input needs none. To work one out for nothing costs little."""
    if not args or type(hidden := args[0]) is not Tensor or hidden.requires_grad:
        return args
    is_own = is_dense(hidden) and hidden.untyped_storage().nbytes() == hidden.nbytes
    if not (is_own and hidden.is_floating_point() and not hidden.is_inference()):
        return args
    if not any(each.requires_grad for each in module.parameters()):
        return args
    return _Alias.apply(hidden, torch.empty(0, requires_grad=True)), *args[1:]


def without_bases(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """What is compiled for a view serves only views. What is compiled for an alias serves all."""
    aliases: dict[int, Tensor] = {}

    def alias_of(each: Tensor) -> Tensor:
        if type(each) is not Tensor or each._base is None or each.grad_fn is None:
            return each
        return aliases.setdefault(id(each), _Alias.apply(each, None))

    own = [alias_of(x) if isinstance(x, Tensor) else x for x in (*args, *kwargs.values())]
    return tuple(own[: len(args)]), dict(zip(kwargs, own[len(args) :], strict=True))


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, _: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient if ctx.needs_input_grad[0] else None, None
