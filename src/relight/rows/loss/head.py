"""One call of a model's head, and the real tensors that its lazy logits are made from.

The head's Python runs once, on the whole batch, with all its hooks. Only calls of `F.linear` are
left for later, and those give the same on some rows as on all, whatever class made them.
"""

from dataclasses import dataclass, field
from typing import Any
from weakref import ReferenceType, ref

import torch
from torch import Tensor

from relight.budget.loss_room import Room
from relight.compat import private
from relight.errors import ReplayError
from relight.rows.lazy import is_unmade
from relight.rows.operation import outline_of
from relight.rows.pending import Given
from relight.values import arming, weights
from relight.values.views import copy_of, geometry_of

_TOO_LATE = (
    "relight: these logits were left out by chunk_loss=True, and the head's weights or its input "
    "have been modified by an inplace operation since, so they cannot be computed any more. Run "
    "backward, and whatever reads them, such as `logits.argmax(-1)`, before the optimizer steps."
)


@dataclass(eq=False)
class HeadCall:
    room: Room
    is_sharded: bool  # its engine may free the weights, and fetch them when backward comes by
    kernel: Any = None  # a compiled cross-entropy, if one is wanted
    saved_hooks: Any = field(default_factory=private.top_saved_hooks)
    logits: int = 0  # how many it has put off
    itemsize: int = 0
    has_engine_nodes: bool = False  # behind its lazy tensors, and every backward must run them
    went_into_loss: bool = False
    backward_has_run: bool = False
    lazies: list[ReferenceType[Tensor]] = field(default_factory=list)
    versions: list[tuple[Tensor, int]] = field(default_factory=list)  # of the real ones, as made

    @property
    def may_choose(self) -> bool:
        """Whether free memory may decide between whole and chunked.

        Ranks must agree on a sharded head's backward, and a checkpoint's two runs on what is saved.
        """
        return not self.is_sharded and self.saved_hooks is None

    def unmade(self) -> list[Any]:
        return list({id(x): x for each in self.lazies if is_unmade(x := each())}.values())


class Held(Given):
    """Logits outlive their module, so nobody sees the writes to what they read."""

    def __init__(self, tensor: Tensor, outlasts_writes: bool, is_sharded: bool = False) -> None:
        self.outline, self.is_sharded = outline_of(tensor), is_sharded
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            self.tensor = tensor.detach()
        else:  # An engine may shrink a weight, and another view's node would follow a later write.
            self.tensor = tensor.view_as(tensor) if weights.is_weight(tensor) else graft(tensor)
        storage, span = ref(tensor.untyped_storage()), geometry_of(tensor)
        self.witness = weights.Weight(tensor, tensor, storage, span, sums=False)
        self.witness.share(arming.may_share(tensor))
        weights.make_lasting(self.witness)
        if outlasts_writes:  # which costs memory only if one comes
            self.witness.preserve(arming.own_copy if self.witness.watch else copy_of)

    def checked(self, *anchors: Tensor) -> Tensor:
        try:
            values = self.witness.now("the head")
        except ReplayError as error:
            raise ReplayError(_TOO_LATE) from error
        return graft(self.tensor, values, *anchors if self.tensor.requires_grad else ())


def graft(edge: Tensor, values: Tensor | None = None, *anchors: Tensor) -> Tensor:
    """`values`, whose gradient goes to `edge`. Backward is also led to `anchors`, with none."""
    grafted: Tensor = _Graft.apply(edge, [edge if values is None else values], *anchors)
    return grafted


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edge: Tensor, values: list[Tensor], *anchors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
