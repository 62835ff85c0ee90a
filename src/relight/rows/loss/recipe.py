"""How a lazy tensor follows from the head's products, and which calls can be noted on one."""

from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from relight.compat import private, settings
from relight.compat.guard import guarded
from relight.ir import ops
from relight.ir.arguments import is_constant
from relight.ir.op import Backward, Op, RowEffect
from relight.rows.loss.chunks import Formula
from relight.rows.loss.head import HeadCall, Product, unobserved

Transform = Callable[..., Tensor]


class Recipe:
    def __init__(
        self,
        head: HeadCall,
        rows: Tensor,
        sample: Tensor,
        products: list[Product],
        formula: Formula,
        parents: Sequence["Recipe"] = (),
        step: Transform | None = None,
    ) -> None:
        self.head, self.products, self.formula = head, products, formula
        self.parents, self.step = parents, step  # the same, on whole tensors
        self.rows = rows  # its shape without the last axis, holding indices of hidden states
        self.sample = sample  # no rows, but its width, dtype and device
        self.real: Tensor | None = None
        self.saves_nothing: bool = all(each.saves_nothing for each in parents)
        self.settings = settings.core_settings()
        head.family.append(ref(self))

    @property
    def width(self) -> int:
        return self.sample.shape[-1]

    def detached(self) -> "Recipe":
        return _on_rows(self, self.rows, _detached)

    def stay_in_graph(self) -> None:
        """It was noted inside a Function that passes the gradient on."""
        self.settings = (True, *self.settings[1:])
        if self.step is _detached:
            self.step = lambda logits: logits

    def materialise(self, cause: str) -> Tensor:
        if self.real is None:
            assert self.head.rows is not None
            logits = self.head.rows.numel() * self.width
            if not self.head.backward_has_run:
                self.head.room.goes_whole(logits, self.products[0].dtype.itemsize, cause)
            with torch.inference_mode(False), unobserved():
                guarded(self._materialise_family)
        assert self.real is not None
        return self.real

    def _materialise_family(self) -> None:
        # All at once, so that a later write through one reaches exactly its views.
        for reference in self.head.family:
            if (each := reference()) is None or each.real is not None:
                continue
            if each.step is None:
                each.real = each.products[0].whole(self.head)
            else:
                with settings.Switcher() as switcher:
                    switcher.set(each.settings)
                    each.real = each.step(*[parent.real for parent in each.parents])
            each.parents = ()  # so that those which nobody else holds are freed
            if each.real.requires_grad:
                self.head.versions.append((private.version_counter(each.real), each.real._version))


def _detached(logits: Tensor) -> Tensor:
    return logits.detach()


def of_product(head: HeadCall, product: Product) -> Recipe:
    hidden, weight = product.edges[:2]
    if head.rows is None:
        head.rows = torch.arange(hidden.shape[:-1].numel(), device=hidden.device)
        head.rows = head.rows.view(hidden.shape[:-1])
    sample = hidden.new_empty((0, len(weight)), dtype=product.dtype)
    return Recipe(head, head.rows, sample, [product], lambda results: results[product])


def noted(
    func: Any, operands: list[Recipe], rest: Any, kwargs: dict[str, Any]
) -> Recipe | list[Recipe] | None:
    """The recipe of `func(*operands, *rest, **kwargs)`, or None if that takes the real logits."""
    first, op = operands[0], ops.describe(func)
    name = op.name
    is_masked = name == "__getitem__" and _is_row_mask(rest[0], first.rows) if rest else False
    if is_masked:
        rest = (rest[0].clone(),)
    elif not all(map(_cannot_change, private.tree_leaves((rest, kwargs)))):
        return None
    else:
        rest, kwargs = private.tree_map_only(
            object, lambda x: x, (rest, kwargs)
        )  # copies the lists

    def step(*logits: Tensor) -> Any:
        return func(*logits, *rest, **kwargs)

    if op.rows in (RowEffect.LINEAR, RowEffect.ELEMENTWISE):
        return _on_values(op, operands, step, step)
    if len(operands) > 1:
        return None
    if (
        op.rows is RowEffect.ALONG_DIM
        and (options := along_last_axis(first, rest, kwargs)) is not None
    ):
        return _on_values(op, operands, step, lambda logits: func(logits, dim=-1, **options))
    if name == "contiguous" and first.rows.is_contiguous() and not (rest or kwargs):
        return first
    if op.rows is RowEffect.KEEPS:
        return first.detached() if name == "detach" else _on_rows(first, first.rows, step)
    if is_masked:
        return _on_rows(first, first.rows[rest], step)
    if op.rows is RowEffect.RESHAPES:
        return _reshaped(first, step)
    return _sliced(first, step) if op.rows is RowEffect.SLICES and _are_basic(rest) else None


def along_last_axis(recipe: Recipe, rest: Any, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The call's other keywords, if its `dim` is the last axis."""
    options = dict(zip(["dim"], rest, strict=False)) | kwargs
    axis = options.pop("dim", None)
    is_last = type(axis) is int and axis in (-1, recipe.rows.ndim)
    return options if is_last and len(rest) <= 1 and "out" not in options else None


def _on_values(
    op: Op, operands: list[Recipe], step: Transform, on_chunk: Transform
) -> Recipe | None:
    first = operands[0]
    if any(each.rows is not first.rows or each.width != first.width for each in operands):
        return None
    sample = on_chunk(*[each.sample for each in operands])
    is_alike = isinstance(sample, Tensor) and sample.device == first.sample.device
    if not (is_alike and sample.is_floating_point()):
        return None
    if sample is first.sample:  # as a cast to its own dtype, which gives the very same tensor
        return first
    formulas = [each.formula for each in operands]
    products = list(dict.fromkeys(product for each in operands for product in each.products))

    def formula(results: dict[Product, Tensor]) -> Tensor:
        # Autocast may choose another dtype here than where the chunks run.
        return on_chunk(*[each(results) for each in formulas]).to(sample.dtype)

    made = Recipe(first.head, first.rows, sample, products, formula, operands, step)
    made.saves_nothing &= op.rows is RowEffect.LINEAR and (
        len(operands) == 1 or op.backward is Backward.PASSES_ON
    )
    return made


def _on_rows(parent: Recipe, rows: Tensor, step: Transform) -> Recipe:
    return Recipe(parent.head, rows, parent.sample, parent.products, parent.formula, [parent], step)


def _reshaped(recipe: Recipe, step: Transform) -> Recipe | None:
    dtype, width = recipe.sample.dtype, recipe.width
    shaped = step(torch.empty((*recipe.rows.shape, width), dtype=dtype, device="meta"))
    if shaped.dtype != dtype or shaped.shape[-1:] != (width,):
        return None
    return _on_rows(recipe, recipe.rows.reshape(shaped.shape[:-1]), step)


def _sliced(recipe: Recipe, step: Any) -> Recipe | list[Recipe] | None:
    """None unless every row stays whole."""
    found = step(recipe.rows.unsqueeze(-1).expand(*recipe.rows.shape, recipe.width))
    parts = [found] if isinstance(found, Tensor) else found
    if not all(part.shape[-1:] == (recipe.width,) and not part.stride(-1) for part in parts):
        return None
    if isinstance(found, Tensor):
        return _on_rows(recipe, found[..., 0], step)
    return [
        _on_rows(recipe, part[..., 0], lambda logits, place=place: step(logits)[place])
        for place, part in enumerate(parts)
    ]


def _are_basic(rest: Any) -> bool:
    index = rest[0] if rest and isinstance(rest[0], tuple) else rest
    return all(each is ... or type(each) in (int, slice) for each in index)


def _cannot_change(item: Any) -> bool:
    """The call is made later, when a tensor or an array may hold something else."""
    if type(item) is slice:
        return all(each is None or type(each) is int for each in (item.start, item.stop, item.step))
    return is_constant(item) or isinstance(item, Number)


def _is_row_mask(index: Any, rows: Tensor) -> bool:
    return type(index) is Tensor and index.dtype is torch.bool and 0 < index.ndim <= rows.ndim
