"""One call of a model's head, whose wide products are put off.

The head's Python runs once, on the whole batch, with all its hooks. Only calls of `F.linear` are
left for later, and those give the same on some rows as on all, whatever class made them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import Any
from weakref import ReferenceType, ref

import torch
from torch import Tensor

from relight.budget.loss_room import Room
from relight.compat import private, settings
from relight.errors import ReplayError
from relight.trace import recorder
from relight.values import arming, weights
from relight.values.views import copy_of, geometry_of
from relight.values.weights import Weight

_TOO_LATE = (
    "relight: these logits were left out by chunk_loss=True, and the head's weights or its input "
    "have been modified by an inplace operation since, so they cannot be computed any more. Run "
    "backward, and whatever reads them, such as `logits.argmax(-1)`, before the optimizer steps."
)


@dataclass
class HeadCall:
    room: Room
    is_sharded: bool  # its engine may free the weights, and fetch them when backward comes by
    kernel: Any = None  # a compiled cross-entropy, if one is wanted
    has_engine_nodes: bool = False  # on its lazy tensors, and every backward must run them
    saved_hooks: Any = field(default_factory=private.top_saved_hooks)
    went_into_loss: bool = False
    backward_has_run: bool = False
    rows: Tensor | None = None  # the place of each row, in the shape of the hidden states
    family: list[ReferenceType[Any]] = field(default_factory=list)  # its lazy tensors' recipes
    shells: list[ReferenceType[Any]] = field(default_factory=list)  # the lazy tensors themselves
    in_graph: list[ReferenceType[Tensor]] = field(default_factory=list)  # those with nodes we know
    versions: list[tuple[Tensor, int]] = field(default_factory=list)  # of the real ones, as made

    @property
    def may_choose(self) -> bool:
        """Whether free memory may decide between whole and chunked.

        Ranks must agree on a sharded head's backward, and a checkpoint's two runs on what is saved.
        """
        return not self.is_sharded and self.saved_hooks is None

    def anchors(self) -> list[Tensor]:
        """Lazy tensors that get no gradient, but lead backward through the engines' nodes."""
        found = [each() for each in self.in_graph if self.has_engine_nodes]
        return [each for each in found if each is not None]

    def was_written(self) -> bool:
        return any(counter._version != version for counter, version in self.versions)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides work that plain training did earlier from modes, tapes and saved-tensor hooks.

    A checkpoint would expect its second run to save the same tensors again.
    """
    lifted = []
    while (hooks := private.top_saved_hooks()) is not None:
        lifted.append(hooks)
        private.pop_saved_hooks()
    try:
        with recorder.paused(), private.without_torch_function():
            yield
    finally:
        for hooks in reversed(lifted):
            private.push_saved_hooks(*hooks)


class Product:
    """`F.linear(hidden, weight, bias)`, on the values that these had when it was called."""

    places: Tensor | None = None  # for each row of its recipe, its own. None if they are the same

    def __init__(self, *inputs: Tensor) -> None:
        self.settings = settings.all_settings()
        # An engine may shrink a parameter after the call, and a gradient must keep its shape.
        self.edges = list(map(_edge_of, inputs))
        self._held = [_hold(each) for each in inputs]
        self.inputs_of_whole: list[Tensor] = []
        device = inputs[0].device.type
        casts = device != "meta" and torch.is_autocast_enabled(device)
        is_cast = casts and inputs[0].dtype is not torch.float64
        self.dtype = torch.get_autocast_dtype(device) if is_cast else inputs[0].dtype
        if not torch.is_grad_enabled():  # such logits are often kept across steps
            self.keep_values()

    def keep_values(self) -> None:
        """Whatever is written later. That costs memory only then."""
        for each in self._held:
            each.preserve(arming.own_copy if each.watch else copy_of)

    def at(self, rows: Tensor, is_detached: bool) -> "Product":
        """The same, for a recipe whose rows are these of the present one's."""
        moved = copy(self)
        moved.places = rows if self.places is None else self.places[rows]
        moved.edges = [each.detach() for each in self.edges] if is_detached else self.edges
        return moved

    def values(self) -> list[Tensor]:
        """Raises if they are gone, as after an optimizer step."""
        try:
            return [each.now("the head") for each in self._held]
        except ReplayError as error:
            raise ReplayError(_TOO_LATE) from error

    def let_go(self) -> None:
        """After the last backward: an update by hand must not have to copy the weight."""
        for each in self._held:
            each.unshare(sums=False)

    def in_graph(self, anchors: Sequence[Tensor] = ()) -> list[Tensor]:
        """The values, as nodes at which `autograd.grad` stops: a tied weight is reached twice."""
        pairs = zip(self.edges, self.values(), strict=True)
        return [_Graft.apply(e, [value], *anchors if e.requires_grad else ()) for e, value in pairs]

    def compute(self, inputs: Sequence[Tensor], switcher: settings.Switcher) -> Tensor:
        switcher.set(self.settings)
        result: Tensor = private.native_linear(*inputs)
        return result

    def whole(self, head: HeadCall) -> Tensor:
        anchors = head.anchors()
        if anchors and head.is_sharded:  # this backward comes before the engine's fetch
            for each in self._held[1:]:
                each.preserve()
        with torch.enable_grad(), settings.Switcher() as switcher:
            self.inputs_of_whole[:] = self.in_graph(anchors)
            return self.compute(self.inputs_of_whole, switcher)


class Operand(Product):
    """A real tensor that has met lazy logits, such as a teacher's, a mask or a temperature."""

    def __init__(self, tensor: Tensor, shape: torch.Size, device: torch.device) -> None:
        self._shape = tensor.shape
        padded = tensor.to(device)[(None,) * (len(shape) + 1 - tensor.ndim)]
        super().__init__(padded)
        self.dtype = tensor.dtype
        self.keep_values()
        own = torch.arange(padded.shape[:-1].numel(), device=device).view(padded.shape[:-1])
        self.places = own.expand(shape).flatten()

    def compute(self, inputs: Sequence[Tensor], switcher: settings.Switcher) -> Tensor:
        switcher.set(self.settings)
        return inputs[0] if self._shape else inputs[0].flatten()[0]

    def whole(self, head: HeadCall) -> Tensor:
        with torch.enable_grad():
            self.inputs_of_whole[:] = self.in_graph()
            return self.inputs_of_whole[0].view(self._shape)


def _edge_of(tensor: Tensor) -> Tensor:
    """Its place in the graph as it is now. A view's would follow a later write."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.detach()
    edge: Tensor = (
        tensor.view_as(tensor) if weights.is_weight(tensor) else _Graft.apply(tensor, [tensor])
    )
    return edge


def _hold(tensor: Tensor) -> Weight:
    held = Weight(tensor, tensor, ref(tensor.untyped_storage()), geometry_of(tensor), sums=False)
    held.share(arming.may_share(tensor))
    weights.lasting.add(held)
    return held


class _Graft(torch.autograd.Function):
    """A value, whose gradient goes to `edge`."""

    @staticmethod
    def forward(ctx: Any, edge: Tensor, value: list[Tensor], *anchors: Tensor) -> Tensor:
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
