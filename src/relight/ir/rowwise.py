"""The ops whose rows may be computed apart. An op that is not named here mixes rows."""

from enum import Enum
from typing import NamedTuple


class Form(Enum):
    ELEMENTWISE = "works on each element, and broadcasts"
    CAST = "gives the same elements, perhaps in another dtype or order"
    PRODUCT = "multiplies each row by a matrix that does not depend on it"
    GROUPED = "multiplies each row by the matrix of its group; `offs` says where each ends"
    NORM = "mixes the last axes, as many as its second argument has"
    ALONG = "mixes the axes that its `dim` names"
    REDUCES = "makes one element of the axes that its `dim` names"
    STACKS = "adds the axis that its `dim` names"
    KERNEL = "a Function, which by its rule mixes the last axis alone"
    VIEW = "reorders or slices axes"
    RESHAPE = "splits or merges axes"


PRODUCTS = Form.PRODUCT, Form.GROUPED


class Needs(Enum):
    """Which arguments' values a call's backward reads."""

    NOTHING = "none"
    OTHER_FACTOR = "each factor's, if the other wants a gradient"
    RESULT = "its result alone, which depends on all of them"
    DIVISOR = "the divisor's, and both if that wants a gradient"
    ALL = "any"


class RowRule(NamedTuple):
    form: Form
    needs: Needs = Needs.ALL
    place: int = 1  # of `dim` among the arguments, or of a product's matrix
    rows: tuple[int, ...] = ()  # the places of a Function's arguments that have them
    is_product: bool = False  # that Function


RULES: dict[str, RowRule] = {}


def _rule(names: str, form: Form, needs: Needs = Needs.ALL, place: int = 1) -> None:
    RULES.update(dict.fromkeys(names.split(), RowRule(form, needs, place)))


_rule("add __add__ __radd__ sub __sub__ __rsub__ rsub neg __neg__", Form.ELEMENTWISE, Needs.NOTHING)
_rule("mul __mul__ __rmul__", Form.ELEMENTWISE, Needs.OTHER_FACTOR)
_rule("div __truediv__ true_divide", Form.ELEMENTWISE, Needs.DIVISOR)
_rule("sqrt rsqrt reciprocal exp expm1 tanh sigmoid relu", Form.ELEMENTWISE, Needs.RESULT)
_rule(
    "__rtruediv__ __rdiv__ pow __pow__ __rpow__ square abs log log1p sin cos erf log_sigmoid "
    "softplus silu gelu relu6 leaky_relu elu selu celu mish hardswish hardsigmoid hardtanh clamp "
    "clip clamp_min clamp_max maximum minimum addcmul lerp where masked_fill gt ge lt le __gt__ "
    "__ge__ __lt__ __le__",
    Form.ELEMENTWISE,
)
_rule("to type type_as float double half bfloat16 clone contiguous", Form.CAST, Needs.NOTHING)
_rule("linear matmul __matmul__ mm bmm", Form.PRODUCT, Needs.OTHER_FACTOR)
_rule("addmm", Form.PRODUCT, Needs.OTHER_FACTOR, place=2)
_rule("_grouped_mm", Form.GROUPED, Needs.OTHER_FACTOR)
_rule("layer_norm rms_norm", Form.NORM)
_rule("softmax log_softmax", Form.ALONG, Needs.RESULT)
_rule("glu", Form.ALONG)
_rule("normalize", Form.ALONG, place=2)
_rule("cat concat", Form.ALONG, Needs.NOTHING)
_rule("stack", Form.STACKS, Needs.NOTHING)
_rule("sum mean", Form.REDUCES, Needs.NOTHING)
_rule("var std amax logsumexp", Form.REDUCES)
_rule("norm", Form.REDUCES, place=2)
_rule(
    "transpose permute movedim __getitem__ narrow select chunk split unbind",
    Form.VIEW,
    Needs.NOTHING,
)
_rule("view reshape flatten unflatten squeeze unsqueeze", Form.RESHAPE, Needs.NOTHING)
