"""Calls that work on each element of several lazy logits, of real tensors, or in place."""

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from relight.compat import private
from relight.ir import ops
from relight.ir.rowwise import Form
from relight.rows.loss.recipe import Recipe, cannot_change, of_operand, on_values
from relight.values.kinds import is_dense

_FORMS = Form.ELEMENTWISE, Form.CAST


def _form_of(func: Any) -> Form | None:
    rule = ops.describe(func).rows
    return rule.form if rule else None


def out_of_place(name: str) -> Any:
    """The method that gives as a new tensor what this one writes, if it works on each element."""
    if name.startswith("__i"):
        stem = f"__{name[3:]}".replace("__div__", "__truediv__")
    else:
        stem = name[:-1] if name.endswith("_") and not name.endswith("__") else ""
    method = getattr(Tensor, stem, None)
    return method if callable(method) and _form_of(method) in _FORMS else None


def is_elementwise(func: Any, kwargs: dict[str, Any]) -> bool:
    form, writes = _form_of(func), kwargs.get("inplace") or "out" in kwargs
    return not writes and (
        form in _FORMS or (form is Form.LOSS and kwargs.get("reduction") == "none")
    )


def combined(
    func: Any, args: Any, kwargs: dict[str, Any], detached: set[Recipe], in_place: Any = None
) -> Recipe | None:
    """Lazy logits are given as their recipes. `in_place` is the real call, if that is another."""
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    places = [key for key, each in given.items() if type(each) is Recipe]
    first, op = given[places[0]], ops.describe(func)
    shape = (*first.rows.shape, first.width)
    if any((*given[key].rows.shape, given[key].width) != shape for key in places):
        return None
    real = [key for key, each in given.items() if isinstance(each, Tensor)]
    if real and (op.converts or not all(_fits(given[key], shape, first) for key in real)):
        return None
    constants = {key: each for key, each in given.items() if key not in (*places, *real)}
    if not all(map(cannot_change, private.tree_leaves(constants))):
        return None
    constants = private.tree_map_only(object, lambda each: each, constants)  # copies the lists
    operands = [given[key] for key in places] + [of_operand(given[key], first) for key in real]
    count, keys = len(args), [*places, *real]

    def calling(function: Any) -> Any:
        def call(*tensors: Tensor) -> Any:
            named = constants | dict(zip(keys, tensors, strict=True))
            return function(*[named.pop(place) for place in range(count)], **named)

        return call

    return on_values(op, operands, calling(in_place or func), calling(func), detached)


def _fits(tensor: Tensor, shape: tuple[int, ...], like: Recipe) -> bool:
    """Whether it broadcasts to that shape."""
    is_plain = type(tensor) in (Tensor, Parameter) and is_dense(tensor) and not tensor.is_complex()
    is_here = tensor.device == like.rows.device or (tensor.is_cpu and not tensor.ndim)
    pairs = zip(tensor.shape[::-1], shape[::-1], strict=False)
    return is_plain and is_here and tensor.ndim <= len(shape) and all(n in (1, m) for n, m in pairs)
