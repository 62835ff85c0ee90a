"""One call of a model's head, whose wide products are put off.

The head's Python runs once, on the whole batch, with all its hooks. Only calls of `F.linear` are
left for later, and those give the same on some rows as on all, whatever class made them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import ReferenceType, ref

import torch
from torch import Tensor

from relight.budget.loss_room import LossRoom
from relight.compat import private, settings
from relight.store import weights
from relight.store.views import geometry_of
from relight.store.weights import Weight


@dataclass
class HeadCall:
    room: LossRoom
    is_sharded: bool  # its engine has put nodes on the logits, which backward must pass
    went_into_loss: bool = False
    backward_has_run: bool = False
    rows: Tensor | None = None  # the place of each row, in the shape of the hidden states
    family: list[ReferenceType[Any]] = field(default_factory=list)  # its lazy tensors' recipes


class Product:
    """`F.linear(hidden, weight, bias)`, on the values that these had when it was called."""

    def __init__(self, *inputs: Tensor) -> None:
        self.settings = settings.all_settings()
        # An engine may shrink a parameter after the call, and a gradient must keep its shape.
        self.edges = [each.view_as(each) for each in inputs]
        self._held = [_hold(each) for each in inputs]
        self.inputs_of_whole: list[Tensor] = []
        device = inputs[0].device.type
        casts = device != "meta" and torch.is_autocast_enabled(device)
        is_cast = casts and inputs[0].dtype is not torch.float64
        self.dtype = torch.get_autocast_dtype(device) if is_cast else inputs[0].dtype

    def values(self) -> list[Tensor]:
        """Raises if they are gone, as after an optimizer step."""
        return [each.now("the head, whose logits chunk_loss=True left out,") for each in self._held]

    def in_graph(self) -> list[Tensor]:
        """The values, as nodes at which `autograd.grad` stops: a tied weight is reached twice."""
        pairs = zip(self.edges, self.values(), strict=True)
        return [_Graft.apply(edge, [value]) for edge, value in pairs]

    def compute(self, inputs: Sequence[Tensor], switcher: settings.Switcher) -> Tensor:
        switcher.set(self.settings)
        result: Tensor = private.native_linear(*inputs)
        return result

    def whole(self) -> Tensor:
        with torch.enable_grad(), settings.Switcher() as switcher:
            self.inputs_of_whole = self.in_graph()
            return self.compute(self.inputs_of_whole, switcher)


def _hold(tensor: Tensor) -> Weight:
    held = Weight(tensor, tensor, ref(tensor.untyped_storage()), geometry_of(tensor))
    weights.lasting.add(held)
    return held


class _Graft(torch.autograd.Function):
    """A value, whose gradient goes to `edge`."""

    @staticmethod
    def forward(ctx: Any, edge: Tensor, value: list[Tensor]) -> Tensor:
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
