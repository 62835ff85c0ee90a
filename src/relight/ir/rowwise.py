"""How an op keeps rows apart, so that `rows/` may put it off. `ops.py` says which op does what."""

from enum import Enum
from typing import NamedTuple


class Form(Enum):
    ELEMENTWISE = "works on each element, and broadcasts"
    CAST = "gives the same elements, perhaps in another dtype"
    COPY = "gives the same elements, perhaps in another order in memory"
    PRODUCT = "multiplies each row by a matrix that does not depend on it"
    GROUPED = "multiplies each row by the matrix of its group; `offs` says where each ends"
    NORM = "mixes the last axes, as many as its second argument has"
    ALONG = "mixes the axes that its `dim` names"
    REDUCES = "makes one element of the axes that its `dim` names"
    STACKS = "adds the axis that its `dim` names"
    KERNEL = "a Function or operator, which by its rule mixes the last axis alone"
    VIEW = "reorders or slices axes"
    RESHAPE = "splits or merges axes"
    PICKS = "chooses places along its `dim`, or takes what is at some"
    LOSS = "works on each element, and then as its `reduction` says"

    @property
    def can_be_put_off(self) -> bool:
        """Whether such a call can give a lazy tensor. The others only end a chunked loss."""
        return self not in (Form.PICKS, Form.LOSS)


PRODUCTS = Form.PRODUCT, Form.GROUPED
COPIES = Form.CAST, Form.COPY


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
    rows: tuple[int, ...] = ()  # the places of a kernel's arguments that have them
    is_product: bool = False  # that kernel


EACH = RowRule(Form.ELEMENTWISE)
ADDS = RowRule(Form.ELEMENTWISE, Needs.NOTHING)
SCALES = RowRule(Form.ELEMENTWISE, Needs.OTHER_FACTOR)
DIVIDES = RowRule(Form.ELEMENTWISE, Needs.DIVISOR)
BY_RESULT = RowRule(Form.ELEMENTWISE, Needs.RESULT)
CAST = RowRule(Form.CAST, Needs.NOTHING)
COPY = RowRule(Form.COPY, Needs.NOTHING)
PRODUCT = RowRule(Form.PRODUCT, Needs.OTHER_FACTOR)
SUMS = RowRule(Form.REDUCES, Needs.NOTHING)
REDUCES = RowRule(Form.REDUCES)
VIEW = RowRule(Form.VIEW, Needs.NOTHING)
RESHAPE = RowRule(Form.RESHAPE, Needs.NOTHING)
