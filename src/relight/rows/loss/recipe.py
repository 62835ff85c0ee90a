"""How a lazy tensor follows from the head's products, and which calls can be noted on one."""

import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from numbers import Number
from typing import Any
from weakref import ReferenceType, ref

import torch
from torch import Tensor

from relight.compat import private, settings
from relight.compat.guard import guarded
from relight.ir import ops
from relight.ir.arguments import is_constant
from relight.ir.op import Backward, Op
from relight.ir.rowwise import Form, Needs
from relight.rows.loss.chunks import Formula
from relight.rows.loss.head import HeadCall, Operand, Product, unobserved

Transform = Callable[..., Tensor]
_numbers = itertools.count()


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
        self.is_bare = False  # one product's result, at most cast to float32
        self.steps: int = sum(each.steps for each in parents)  # each takes memory in a chunk
        self.memory = object()  # the same for all that may be views of each other
        self.settings, self.number = settings.core_settings(), next(_numbers)
        for each in {id(x): x for x in (head, *[parent.head for parent in parents])}.values():
            each.family.append(ref(self))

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
        for each in self._unreal_kin():
            if each.step is None:
                each.real = each.products[0].whole(each.head)
            else:
                with settings.Switcher() as switcher:
                    switcher.set(each.settings)
                    each.real = each.step(*[parent.real for parent in each.parents])
            each.parents = ()  # so that those which nobody else holds are freed
            if each.real.requires_grad:
                each.head.versions.append((private.version_counter(each.real), each.real._version))

    def _unreal_kin(self) -> Iterator["Recipe"]:
        """In the order of their making. It holds none of them."""
        found: dict[int, ReferenceType[Recipe]] = {}
        heads = [self.head]
        for head in heads:
            for reference in head.family:
                if (each := reference()) is not None and each.real is None:
                    found[each.number] = reference
                    others = [x.head for x in (each, *each.parents)]
                    heads += [x for x in others if not any(x is known for known in heads)]
        return filter(None, (found[number]() for number in sorted(found)))


def _detached(logits: Tensor) -> Tensor:
    return logits.detach()


def of_product(head: HeadCall, product: Product) -> Recipe:
    hidden, weight = product.edges[:2]
    if head.rows is None:
        head.rows = torch.arange(hidden.shape[:-1].numel(), device=hidden.device)
        head.rows = head.rows.view(hidden.shape[:-1])
    sample = hidden.new_empty((0, len(weight)), dtype=product.dtype)
    made = Recipe(head, head.rows, sample, [product], lambda results: results[product])
    made.is_bare = True
    return made


def noted(
    func: Any, first: Recipe, rest: Any, kwargs: dict[str, Any]
) -> Recipe | list[Recipe] | None:
    """The recipe of `func(first, *rest, **kwargs)`, or None if that takes the real logits."""
    op = ops.describe(func)
    if op.rows is None or op.rows.place != 1:
        return None
    name, form = op.name, op.rows.form
    is_masked = name == "__getitem__" and _is_row_mask(rest[0], first.rows) if rest else False
    if is_masked:
        rest = (rest[0].clone(),)
    elif not all(map(cannot_change, private.tree_leaves((rest, kwargs)))):
        return None
    else:
        rest, kwargs = private.tree_map_only(object, lambda x: x, (rest, kwargs))  # copies lists

    def step(*logits: Tensor) -> Any:
        return func(*logits, *rest, **kwargs)

    if form is Form.ALONG and (options := along_last_axis(first, rest, kwargs)) is not None:
        return on_values(op, [first], step, lambda logits: func(logits, dim=-1, **options))
    # Only a product's own order in memory is known.
    if name == "contiguous" and first.step is None and not (rest or kwargs):
        return first
    if form is Form.COPY:
        return first.detached() if name == "detach" else _on_rows(first, first.rows, step)
    if is_masked:
        return _on_rows(first, first.rows[rest], step)
    if form is Form.RESHAPE:
        return _reshaped(first, step)
    return _sliced(first, step) if form is Form.VIEW and _are_basic(rest) else None


def along_last_axis(recipe: Recipe, rest: Any, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The call's other keywords, if its `dim` is the last axis."""
    options = dict(zip(["dim"], rest, strict=False)) | kwargs
    axis = options.pop("dim", None)
    is_last = type(axis) is int and axis in (-1, recipe.rows.ndim)
    return options if is_last and len(rest) <= 1 and "out" not in options else None


def on_values(
    op: Op,
    operands: list[Recipe],
    step: Transform,
    on_chunk: Transform,
    detached: Set[Recipe] = frozenset(),
) -> Recipe | None:
    """For a call that keeps the shape of its lazy operands. The first operand is one of those."""
    first = operands[0]
    sample = on_chunk(*[each.sample for each in operands])
    is_alike = isinstance(sample, Tensor) and sample.device == first.sample.device
    if not (is_alike and sample.is_floating_point() and sample.shape == first.sample.shape):
        return None
    if sample is first.sample:  # as a cast to its own dtype, which gives the very same tensor
        return first
    rows, parts = first.rows, [(each.products, each.formula) for each in operands]
    if detached or any(each.rows is not rows for each in operands):
        rows = torch.arange(rows.numel(), device=rows.device).view(rows.shape)
        moved: dict[Any, Product] = {}
        parts = [_on_own_rows(each, each in detached, moved) for each in operands]
    products = list(dict.fromkeys(product for own, _ in parts for product in own))

    def formula(results: dict[Product, Tensor]) -> Tensor:
        # Autocast may choose another dtype here than where the chunks run.
        return on_chunk(*[each(results) for _, each in parts]).to(sample.dtype)

    made = Recipe(first.head, rows, sample, products, formula, operands, step)
    is_linear = op.rows is not None and op.rows.needs not in (Needs.RESULT, Needs.ALL)
    made.saves_nothing &= is_linear and (len(operands) == 1 or op.backward is Backward.PASSES_ON)
    is_widened = op.name in ("float", "to") and sample.dtype is torch.float32
    made.is_bare = first.is_bare and is_widened and len(operands) == 1 and not detached
    made.steps += not made.saves_nothing
    return made


def _on_own_rows(
    recipe: Recipe, is_detached: bool, moved: dict[Any, Product]
) -> tuple[list[Product], Formula]:
    """Its products and its formula, for a recipe that counts its rows from 0."""
    own, formula = {}, recipe.formula
    for each in recipe.products:
        if (key := (each, id(recipe.rows), is_detached)) not in moved:
            moved[key] = each.at(recipe.rows.flatten(), is_detached)
        own[each] = moved[key]
    return [*own.values()], lambda results: formula({old: results[x] for old, x in own.items()})


def of_operand(tensor: Tensor, like: Recipe) -> Recipe:
    """A real tensor that broadcasts to the shape of `like`."""
    operand = Operand(tensor, like.rows.shape, like.rows.device)
    rows = torch.arange(like.rows.numel(), device=like.rows.device).view(like.rows.shape)
    sample = tensor.new_empty((0, tensor.shape[-1])) if tensor.ndim else tensor.detach()
    made = Recipe(like.head, rows, sample, [operand], lambda results: results[operand])
    made.saves_nothing = False
    return made


def _on_rows(parent: Recipe, rows: Tensor, step: Transform) -> Recipe:
    made = Recipe(parent.head, rows, parent.sample, parent.products, parent.formula, [parent], step)
    made.memory, made.is_bare = parent.memory, parent.is_bare
    return made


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


def cannot_change(item: Any) -> bool:
    """The call is made later, when a tensor or an array may hold something else."""
    if type(item) is slice:
        return all(each is None or type(each) is int for each in (item.start, item.stop, item.step))
    return is_constant(item) or isinstance(item, Number)


def _is_row_mask(index: Any, rows: Tensor) -> bool:
    return type(index) is Tensor and index.dtype is torch.bool and 0 < index.ndim <= rows.ndim
