"""One deferred call of a model's head, which can be run on any rows."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from relight import _torch
from relight.tape import ambient


class Room(Protocol):
    """What the loss asks of whoever manages memory."""

    def chunks(self, rows: int, row_bytes: int, fixed_bytes: int, weight_bytes: int) -> int: ...

    def hold(self, tensor: Tensor) -> None: ...

    def unwatched(self) -> AbstractContextManager[None]: ...


class HeadCall:
    def __init__(
        self,
        module: nn.Module,
        forward: Callable[[Tensor], Tensor],
        hidden: Tensor,
        room: Room,
        is_sharded: Callable[[nn.Module], bool],
        is_bare_linear: bool,
    ) -> None:
        self.module, self.forward, self.hidden, self.room = module, forward, hidden, room
        self.sharded = [each for each in module.modules() if is_sharded(each)]
        self.is_bare_linear = is_bare_linear
        self.went_into_loss = False
        self.inputs_of_whole: list[Tensor] = []
        self.settings = ambient.all_settings()
        self.versions = [(each, each._version) for each in (hidden, *module.parameters())]
        self._dropouts = [
            each for each in module.modules() if type(each) is nn.Dropout and each.training
        ]
        self._masks: dict[nn.Module, Tensor] = {}

    def weights(self) -> dict[int, Tensor]:
        """Whole weights, in the autograd graph, by the id of the parameter that they stand for."""
        weights: dict[int, Tensor] = {id(p): p for p in self.module.parameters() if p.requires_grad}
        for module in self.sharded:
            weights |= _borrow(module, self.hidden)
        return weights

    @contextmanager
    def bound(self, weights: dict[int, Tensor]) -> Iterator[Callable[[Tensor, Any], Tensor]]:
        """The head as a function of some rows and their indices, on these weights.

        No hook fires and nothing is gathered, so ranks may take different numbers of chunks.
        """
        if any(tensor._version != version for tensor, version in self.versions):
            raise RuntimeError(
                "relight: the head or its input has changed since forward, so the logits that "
                "chunk_loss=True left out can no longer be computed. Use them before the "
                "optimizer steps, or turn chunk_loss off."
            )
        with ExitStack() as stack:
            stack.enter_context(self.room.unwatched())
            stack.enter_context(ambient.Switchboard()).set(self.settings)
            stack.enter_context(_torch.bare_modules(self.module, weights))
            yield self._on_rows

    def _on_rows(self, rows: Tensor, indices: Any) -> Tensor:
        with ExitStack() as stack:
            for dropout in self._dropouts:
                stack.enter_context(swapped_forward(dropout, partial(self._drop, dropout, indices)))
            return self.forward(rows)

    def _drop(self, dropout: Any, indices: Any, rows: Tensor) -> Tensor:
        """One draw for all rows, as without chunks, so that an adapter sees the same mask."""
        if dropout not in self._masks:
            ones = rows.new_ones((*self.hidden.shape[:-1], rows.shape[-1]))
            self._masks[dropout] = nn.functional.dropout(ones, dropout.p).flatten(0, -2)
            self.room.hold(self._masks[dropout])
        return rows * self._masks[dropout][indices].view_as(rows)

    def whole(self) -> Tensor:
        with torch.enable_grad():
            hidden, weights = aliased(self.hidden, self.weights())
        self.inputs_of_whole = [hidden, *weights.values()]
        with self.bound(weights) as head:
            return head(hidden, slice(None))


def aliased(hidden: Tensor, weights: dict[int, Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
    """Nodes at which `autograd.grad` stops. A tied weight is also reached through `hidden`."""
    return hidden.view_as(hidden), {key: each.view_as(each) for key, each in weights.items()}


@contextmanager
def swapped_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if before is not None:
            vars(module)["forward"] = before


class _Lend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copy: bool, anchor: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.anchor = torch.zeros_like(anchor)
        lent = [each.detach().clone() if copy else each.detach() for each in weights]
        ctx.mark_non_differentiable(
            *[tensor for tensor, each in zip(lent, weights, strict=True) if not each.requires_grad]
        )
        ctx.set_materialize_grads(False)
        return tuple(lent)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.anchor, *gradients


def _borrow(module: nn.Module, hidden: Tensor) -> dict[int, Tensor]:
    """Gathers a sharded module's weights once, by calling it with a forward that returns them.

    To the engine this is an ordinary call, so it gathers, reduces and frees as it always does.
    """
    # FSDP frees a whole unit's storage under us; ZeRO only lets go of one module's own.
    is_unit = _torch.shard_kind(module) == "own"
    if not (names := [name for name, _ in module.named_parameters(recurse=is_unit)]):
        return {}

    def lend(anchor: Tensor) -> Any:
        return _Lend.apply(is_unit, anchor, *map(module.get_parameter, names))

    with swapped_forward(module, lend):
        lent = module(hidden.new_zeros(1, requires_grad=True))
    return {id(module.get_parameter(name)): each for name, each in zip(names, lent, strict=True)}
