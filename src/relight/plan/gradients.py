"""How each call's backward changes the memory in use."""

from collections.abc import Iterable, Set

from relight.ir.layout import Layout
from relight.ir.op import Backward, Kind
from relight.ir.records import RESULT, Call
from relight.plan.scratch import casts_of_weights, saved_besides, saved_scores, term
from relight.plan.timeline import Term, for_a_moment


class _Buffer:
    """A gradient. It is shared by all values that an addition passed it on to."""

    def __init__(self, layout: Layout, value: int, nbytes: int) -> None:
        self.nbytes, self.users = nbytes, 1
        self.term = term(layout, value, nbytes)

    def times(self, count: int) -> Term:
        return self.term[0], count * self.term[1]


def _leave(buffers: Iterable[_Buffer]) -> list[Term]:
    freed = []
    for buffer in buffers:
        buffer.users -= 1
        if not buffer.users:
            freed.append(buffer.times(-1))
    return freed


def backward_of_each(layout: Layout) -> list[list[Term]]:
    gradients = {v: _Buffer(layout, v, layout.sizes[v]) for v in layout.graph.outputs}
    splits = _splits(layout)
    return [_backward_of(layout, call, gradients, splits) for call in layout.calls[::-1]][::-1]


def _splits(layout: Layout) -> set[int]:
    """Values that are read in parts, each part once, as a fused projection's result is."""
    parts: dict[int, list[int]] = {}
    for call in layout.calls:
        for read in call.reads:
            if read.requires_grad and read.value in layout.graph.producer:
                parts.setdefault(read.value, []).append(layout.geometry_of(read).nbytes)
    return {v for v, sizes in parts.items() if sizes[1:] and sum(sizes) == layout.sizes[v]}


def _backward_of(
    layout: Layout, call: Call, gradients: dict[int, _Buffer], splits: Set[int]
) -> list[Term]:
    (op, reads, makes), sizes = call, layout.sizes
    incoming = [gradients.pop(make.value) for make in makes if make.value in gradients]
    if not any(make.requires_grad for make in makes):
        return _leave(incoming)
    outgoing, fresh = [], []
    for read in reads:
        if read.requires_grad:
            whole = 0 if read.value in splits else sizes[read.value]
            nbytes = max(whole, layout.geometry_of(read).nbytes)
            if op.backward is Backward.PASSES_ON and incoming and incoming[0].nbytes == nbytes:
                incoming[0].users += 1
                outgoing.append((read.value, incoming[0]))
            else:
                fresh.append(_Buffer(layout, read.value, nbytes))
                outgoing.append((read.value, fresh[-1]))
    changes = [buffer.term for buffer in fresh]
    changes += for_a_moment(_temporaries(layout, call, incoming, fresh, len(outgoing)))
    changes += _leave(incoming)
    for value, buffer in outgoing:
        if value in layout.weights:
            changes += _leave([buffer])
        elif (earlier := gradients.get(value)) is None:
            gradients[value] = buffer
        elif value in splits and (so_far := earlier.nbytes + buffer.nbytes) < sizes[value]:
            gradients[value] = _Buffer(layout, value, so_far)  # the parts wait to be joined
            changes += [*_leave([earlier, buffer]), gradients[value].term]
        else:
            gradients[value] = _Buffer(layout, value, sizes[value])
            changes += [gradients[value].term, *_leave([earlier, buffer])]
    return changes


def _temporaries(
    layout: Layout, call: Call, incoming: list[_Buffer], fresh: list[_Buffer], gradients: int
) -> list[Term]:
    op, found = call.op, list[Term]()
    if not incoming:  # a gradient from outside the tape, such as a pinned call's, has its size too
        found += [(make.value, 1) for make in call.makes if make.origin is RESULT]
    result = max(incoming, key=lambda each: each.nbytes, default=None)
    largest = max([*incoming, *fresh], key=lambda each: each.nbytes, default=None)
    if summary := op.summary:
        found.append(term(layout, call.makes[0].value, summary.scratch_bytes + summary.sum_bytes))
    elif op.kind is Kind.PRODUCT:  # each cast or copy has a gradient of its own
        found += [(value, 1) for value in saved_besides(call)] or casts_of_weights(layout, call)
    elif op.kind is Kind.ATTENTION and (scores := saved_scores(layout, call)) is not None:
        found.append((scores, 1))  # the gradient of each such tensor comes as the one after it goes
    elif op.kind is Kind.ATTENTION and layout.device_type == "cuda" and largest:
        found.append(largest.times(4))  # the queries' gradient in float32, and one per key head
    elif op.backward is Backward.SOFTMAX and layout.device_type == "cuda" and result:
        found.append(result.times(1 + (fresh[0].nbytes < result.nbytes)))  # and one before a cast
    elif op.backward is Backward.SCRATCH or (op.backward is Backward.DIVIDES and gradients > 1):
        found += [largest.times(2)] if largest else []
    elif result and not op.converts and any(0 < buffer.nbytes < result.nbytes for buffer in fresh):
        found.append(result.term)  # a broadcast input's gradient is summed from one of full size
    return found
