"""One row-wise call without its tensors: what it gives, and which rows it reads for which."""

from dataclasses import dataclass
from math import prod
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relight.compat.settings import Settings
from relight.ir.arguments import CONSTANT_TYPES
from relight.ir.rowwise import PRODUCTS, Form, Needs, RowRule
from relight.rows.rows import Rows
from relight.values.kinds import Hole, Positional, Unrepeatable


class Outline(NamedTuple):
    """A tensor without its data."""

    size: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @property
    def nbytes(self) -> int:
        return prod(self.size) * self.dtype.itemsize

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.size, self.stride, dtype=self.dtype, device="meta")


def outline_of(tensor: Tensor) -> Outline:
    return Outline(tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad)


def take_out(item: Any, tensors: list[Tensor], objects: list[Any] | None = None) -> Any:
    """`item`, with holes for its tensors. All else must be constant, or go to `objects`.

    Unlike a `Splitter`, it leaves lazy tensors whole. The holes for objects count from the end.
    """
    kind = type(item)
    if isinstance(item, Tensor):
        tensors.append(item)
        return Hole(len(tensors) - 1)
    if kind in CONSTANT_TYPES or isinstance(item, Number):
        return item
    if kind is tuple or kind is list:
        return kind([take_out(each, tensors, objects) for each in item])
    if kind is dict:
        return {key: take_out(each, tensors, objects) for key, each in item.items()}
    if kind is slice and {type(item.start), type(item.stop), type(item.step)} <= CONSTANT_TYPES:
        return item
    if objects is not None:
        objects.insert(0, item)
        return Hole(-len(objects))
    raise Unrepeatable(f"it takes a {kind.__name__}")


def template_of(func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Positional | None:
    """None if an argument may hold something else by the time that the call is made."""
    try:
        return Positional(func, take_out(tuple(args), tensors), take_out(kwargs, tensors))
    except Unrepeatable:
        return None


def without_example(name: str, func: Any, args: Any) -> tuple[Any, Any]:
    """Rewrites `x.to(other)` to name the dtype and device, so that it reads no `other`."""
    if name not in ("to", "type_as") or len(args) != 2 or not isinstance(like := args[1], Tensor):
        return func, args
    return Tensor.to, (args[0], *[like.device] * (like.device != args[0].device), like.dtype)


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


# For each axis of the results that a call does not mix: that axis in each argument, or None for an
# argument that all rows read whole.
Axes = dict[int, tuple[int | None, ...]]


@dataclass(frozen=True, eq=False)
class Operation:
    """Equal calls share one, so it is compared by identity."""

    name: str
    rule: RowRule
    template: Positional
    settings: Settings
    inputs: tuple[Outline, ...]
    results: tuple[Outline, ...]
    axes: Axes
    gives_tuple: bool = False
    is_view: bool = False
    is_identity: bool = False  # it returns its very argument

    def rows_read(self, rows: Rows) -> tuple[Rows | None, ...] | None:
        """What of each argument these rows of the results depend on. None if it mixes them."""
        if self.rule.form is Form.RESHAPE:
            found = rows.reshaped(self.results[0].size, self.inputs[0].size)
            return None if found is None else (found,)
        if rows.axis not in self.axes or (self.rule.form is Form.GROUPED and rows.outer > 1):
            return None
        return tuple(None if at is None else rows._replace(axis=at) for at in self.axes[rows.axis])

    def for_tiles(self, rows: Rows) -> Positional:
        """The call for any number of these rows."""
        if self.rule.form is not Form.RESHAPE:  # whose constants describe the whole
            return self.template
        size = [-1 if axis == rows.axis else n for axis, n in enumerate(self.results[0].size)]
        return Positional(torch.reshape, (Hole(0), tuple(size)), {})

    @property
    def trains(self) -> bool:
        return bool(self.settings[0]) and any(each.requires_grad for each in self.inputs)

    @property
    def factors(self) -> tuple[int, int]:
        """The places of the two that it multiplies."""
        return self.rule.place - 1, self.rule.place

    @property
    def has_one_matrix(self) -> bool:
        return self.rule.form is Form.PRODUCT and len(self.inputs[self.factors[1]].size) == 2

    def read_by_backward(self) -> list[int]:
        """The places of the arguments whose values its gradients depend on."""
        if self.rule.needs is Needs.NOTHING or not self.results[0].requires_grad:
            return []
        divides_first = self.rule.needs is Needs.DIVISOR and self.template.args[0] == Hole(0)
        if divides_first and not any(each.requires_grad for each in self.inputs[1:]):
            return list(range(1, len(self.inputs)))
        if self.rule.needs is not Needs.OTHER_FACTOR:
            return list(range(len(self.inputs)))
        pairs = [self.factors, self.factors[::-1]] if self.inputs[1:] else []
        return [own for own, other in pairs if self.inputs[other].requires_grad]

    @property
    def saves_rows(self) -> bool:
        return any(len(self.inputs[at].size) > 1 for at in self.read_by_backward())

    @property
    def flops(self) -> float:
        if self.rule.form not in PRODUCTS and not self.rule.is_product:
            return 0.0
        return 2.0 * prod(self.results[0].size) * self.inputs[self.factors[0]].size[-1]
