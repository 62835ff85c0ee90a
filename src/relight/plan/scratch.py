"""What a call allocates besides the values that it makes."""

from math import prod

from relight.ir.layout import Layout
from relight.ir.op import Kind
from relight.ir.records import SAVED, Call
from relight.plan.timeline import Term


def term(layout: Layout, value: int, nbytes: float) -> Term:
    """So many bytes on this layout, which grow as `value` does."""
    return value, nbytes / max(layout.sizes[value], 1)


def saved_besides(call: Call) -> list[int]:
    return [make.value for make in call.makes if make.origin is SAVED]


def casts_of_weights(layout: Layout, call: Call) -> list[Term]:
    """Gives autocast's copies of the call's trainable weights, held until its context ends."""
    if not call.op.autocasts:
        return []
    dtype = layout.geometries[call.makes[0].value].dtype
    return [
        (read.value, dtype.itemsize / own.itemsize)
        for read in call.reads
        if read.requires_grad and read.value in layout.weights
        if (own := layout.geometry_of(read).dtype) is not dtype
    ]


def replayed_casts(layout: Layout) -> set[int]:
    """Those of autocast's copies that are values of the tape."""
    casts, sizes = set(), layout.sizes
    for call in layout.calls:
        nbytes = {sizes[value] * factor for value, factor in casts_of_weights(layout, call)}
        casts |= {value for value in saved_besides(call) if sizes[value] in nbytes}
    return casts


def scratch_of(layout: Layout, call: Call) -> list[Term]:
    """Gives the memory that a call takes for a moment, in forward."""
    kind, result = call.op.kind, call.makes[0].value
    if call.op.summary:
        return [term(layout, result, call.op.summary.scratch_bytes)]
    if kind is Kind.ATTENTION:
        return _attention_scratch(layout, call)
    inputs = [(read.value, layout.geometry_of(read)) for read in call.reads]
    if kind is Kind.CONVOLUTION and layout.device_type == "cpu":
        # oneDNN reorders them in memory of its own, which no gauge sees.
        return [(result, 1), *[term(layout, value, each.nbytes) for value, each in inputs]]
    # autocast converts a product's inputs, and a CPU those of a pointwise call on mixed dtypes.
    promotes = kind is Kind.POINTWISE and len(call.reads) > 1 and layout.device_type == "cpu"
    if not (promotes or kind is Kind.PRODUCT):
        return []
    dtype = layout.geometries[result].dtype
    converted = [(v, prod(x.size) * dtype.itemsize) for v, x in inputs if x.dtype is not dtype]
    saved = {layout.sizes[value] for value in saved_besides(call)}
    return [term(layout, value, nbytes) for value, nbytes in converted if nbytes not in saved]


def saved_scores(layout: Layout, call: Call) -> int | None:
    """The softmax that unfused attention saves. A fused kernel saves none."""
    if len(call.reads) < 3 or len(keys := layout.geometry_of(call.reads[1]).size) < 2:
        return None
    shapes = layout.geometries
    count = prod(shapes[call.makes[0].value].size[:-1]) * keys[-2]
    saved = [make.value for make in call.makes if make.origin is SAVED and make.requires_grad]
    scores = [value for value in saved if prod(shapes[value].size) == count]
    return max(scores, key=lambda value: shapes[value].nbytes, default=None)


def _attention_scratch(layout: Layout, call: Call) -> list[Term]:
    """Gives the scratch of unfused attention, which works in float32. A fused kernel has none."""
    if (scores := saved_scores(layout, call)) is None:
        return []
    count, result = prod(layout.geometries[scores].size), call.makes[0].value
    # The scores before and after softmax and a mask of them are gone before dropout saves more.
    # A card has no kernel for a softmax that is safe on masked rows, and makes two more of them.
    each = 9 if layout.device_type == "cpu" else 14
    softmax = max(0, each * count - sum(layout.sizes[value] for value in saved_besides(call)))
    if layout.geometries[result].dtype.itemsize >= 4:
        return [term(layout, scores, softmax)]
    inputs = sum(prod(layout.geometry_of(read).size) for read in call.reads[:3])
    return [term(layout, scores, softmax + 2 * count), term(layout, result, 8 * inputs)]
