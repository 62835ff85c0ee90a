"""A block's working memory, found by following lifetimes on its tape.

Each figure counts the values that the block makes, the kept ones included, and the gradients that
pass through it. It leaves out what the block pins.
"""

from collections.abc import Set
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

from relight.ir.graph import Stages
from relight.ir.layout import Layout
from relight.ir.op import Backward, Kind
from relight.ir.records import RESULT, SAVED, Call


class _Facts(NamedTuple):
    """For each call, what no plan changes."""

    made: list[int]
    scratch: list[int]
    backward: list["_Change"]


_facts: WeakKeyDictionary[Layout, _Facts] = WeakKeyDictionary()


def _facts_of(layout: Layout) -> _Facts:
    if (facts := _facts.get(layout)) is None:
        graph, sizes, calls = layout.graph, layout.sizes, layout.calls
        # A gradient's buffer is shared by all values that an addition passed it on to.
        gradients = {value: _Buffer(sizes[value]) for value in graph.outputs}
        splits = _splits(layout)
        facts = _facts[layout] = _Facts(
            [sum(sizes[value] for value in node.makes) for node in graph.nodes],
            [_scratch(layout, call) for call in calls],
            [_backward_of(layout, call, gradients, splits) for call in reversed(calls)][::-1],
        )
        if layout.is_compiled:
            facts.backward[-1] = _Change(_guess_for_compiled_backward(layout), 0)
    return facts


def _guess_for_compiled_backward(layout: Layout) -> int:
    """The gauge corrects it. No replay may exceed it, or that would hide its error at the floor."""
    graph, sizes = layout.graph, layout.sizes
    replay = _replay_peak(layout, graph.saved, frozenset()) - sum(sizes[v] for v in graph.saved)
    return max(replay, 2 * max(sizes[value] for value in graph.producer))


def forward_peak(layout: Layout, kept: Set[int]) -> int:
    graph, sizes, facts = layout.graph, layout.sizes, _facts_of(layout)
    last_use = {v: call for call, node in enumerate(graph.nodes) for v in node.makes + node.reads}
    live = peak = largest = 0
    kept = kept | (graph.saved if layout.is_compiled else _cached_casts(layout))
    for call, node in enumerate(graph.nodes):
        live += facts.made[call]
        largest = max([largest, *[sizes[value] for value in node.makes]])
        peak = max(peak, live + facts.scratch[call])
        for value in {*node.makes, *node.reads}:
            done = last_use[value] == call and value in graph.producer
            if done and value not in kept and value not in graph.outputs:
                live -= sizes[value]
    return peak + 3 * largest // 2  # Python's variables hold some values past their last use


def backward_peak(layout: Layout, kept: frozenset[int], stages: Stages) -> int:
    graph, sizes, facts = layout.graph, layout.sizes, _facts_of(layout)
    saved_by: dict[int, list[int]] = {}
    first_saver: dict[int, int] = {}
    for calls_so_far, value in graph.saves:
        if value in graph.saved:
            saved_by.setdefault(calls_so_far - 1, []).append(value)
            first_saver.setdefault(value, calls_so_far - 1)
    waiting, held = list(stages.groups or [graph.saved]), set(kept)
    live = sum(sizes[value] for value in kept)
    live += sum(sizes[value] for value in graph.outputs)  # their gradients
    peak = live
    for call in range(len(graph.nodes) - 1, -1, -1):
        needs = saved_by.get(call, ())
        for stage in [each for each in waiting if not each.isdisjoint(needs)]:
            waiting.remove(stage)
            made = stage | stages.carried
            peak = max(peak, live + _replay_peak(layout, made, kept))
            live += sum(sizes[value] for value in made - held)
            held, kept = held | made, kept | stages.carried
        rise, change = facts.backward[call]
        peak, live = max(peak, live + rise), live + change
        for value in needs:
            still_read = value in kept and waiting
            if first_saver[value] == call and value in held and not still_read:
                held.remove(value)
                live -= sizes[value]
    return peak


class _Change(NamedTuple):
    """Of memory, in one call's backward."""

    rise: int
    afterwards: int


class _Buffer:
    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.users = nbytes, 1

    def leave(self) -> int:
        """The bytes that this frees."""
        self.users -= 1
        return 0 if self.users else self.nbytes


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
) -> _Change:
    (op, reads, makes), sizes = call, layout.sizes
    incoming = [gradients.pop(make.value) for make in makes if make.value in gradients]
    if not any(make.requires_grad for make in makes):
        return _Change(0, -sum(buffer.leave() for buffer in incoming))
    # A gradient from outside the tape, such as a pinned call's, has its size all the same.
    rise = 0 if incoming else sum(sizes[make.value] for make in makes if make.origin is RESULT)
    outgoing, change, largest = [], 0, 0
    for read in reads:
        if read.requires_grad:
            whole = 0 if read.value in splits else sizes[read.value]
            nbytes = max(whole, layout.geometry_of(read).nbytes)
            if op.backward is Backward.PASSES_ON and incoming and incoming[0].nbytes == nbytes:
                incoming[0].users += 1
                outgoing.append((read.value, incoming[0]))
            else:
                rise, change, largest = rise + nbytes, change + nbytes, max(largest, nbytes)
                outgoing.append((read.value, _Buffer(nbytes)))
    result = max([buffer.nbytes for buffer in incoming], default=0)
    if op.tiles:
        rise += op.tiles.scratch_bytes + op.tiles.sum_bytes
    elif op.kind is Kind.PRODUCT:
        rise += _saved_bytes(layout, call)  # each cast or copy has a gradient of its own
    elif op.kind is Kind.ATTENTION and (scores := _saved_scores(layout, call)):
        rise += scores  # the gradient of each such tensor comes as the one after it goes
    elif op.backward is Backward.SCRATCH or (op.backward is Backward.DIVIDES and outgoing[1:]):
        rise += 2 * max(largest, result)
    elif any(0 < buffer.nbytes < result for _, buffer in outgoing):
        rise += result  # a broadcast input's gradient is summed from one of full size
    change -= sum(buffer.leave() for buffer in incoming)
    for value, buffer in outgoing:
        if value in layout.weights:
            change -= buffer.leave()
        elif (earlier := gradients.get(value)) is None:
            gradients[value] = buffer
        elif value in splits and (so_far := earlier.nbytes + buffer.nbytes) < sizes[value]:
            gradients[value] = _Buffer(so_far)  # the parts wait, to be joined at once
            change += so_far - earlier.leave() - buffer.leave()
        else:
            total = gradients[value] = _Buffer(layout.sizes[value])
            rise = max(rise, change + total.nbytes)
            change += total.nbytes - earlier.leave() - buffer.leave()
    return _Change(rise, change)


def _saved_bytes(layout: Layout, call: Call) -> int:
    return sum(layout.sizes[make.value] for make in call.makes if make.origin is SAVED)


def _cached_casts(layout: Layout) -> set[int]:
    """autocast holds its copy of each trainable weight until its context ends."""
    casts, sizes = set(), layout.sizes
    for _, reads, makes in layout.calls:
        halves = {
            sizes[r.value] // 2 for r in reads if r.requires_grad and r.value in layout.weights
        }
        casts |= {m.value for m in makes if m.origin is SAVED and sizes[m.value] in halves}
    return casts


def _scratch(layout: Layout, call: Call) -> int:
    """What a call allocates for a moment, besides the values that it makes."""
    kind = call.op.kind
    if call.op.tiles:
        return call.op.tiles.scratch_bytes
    if kind is Kind.ATTENTION:
        return _attention_scratch(layout, call)
    if kind is Kind.CONVOLUTION and layout.device_type == "cpu":
        # oneDNN reorders them in memory of its own, which no gauge sees.
        return (
            sum(layout.geometry_of(read).nbytes for read in call.reads)
            + call.makes[0].geometry.nbytes
        )
    # autocast converts a product's inputs, and a CPU those of a pointwise call on mixed dtypes.
    promotes = kind is Kind.POINTWISE and len(call.reads) > 1 and layout.device_type == "cpu"
    if not (promotes or kind is Kind.PRODUCT):
        return 0
    dtype, inputs = call.makes[0].geometry.dtype, map(layout.geometry_of, call.reads)
    converted = sum(prod(each.size) for each in inputs if each.dtype is not dtype)
    return max(0, converted * dtype.itemsize - _saved_bytes(layout, call))


def _saved_scores(layout: Layout, call: Call) -> int:
    """The bytes of the softmax that unfused attention saves. A fused kernel saves none."""
    if len(call.reads) < 3 or len(keys := layout.geometry_of(call.reads[1]).size) < 2:
        return 0
    scores = prod(call.makes[0].geometry.size[:-1]) * keys[-2]
    saved = [make.geometry for make in call.makes if make.origin is SAVED and make.requires_grad]
    return max((each.nbytes for each in saved if prod(each.size) == scores), default=0)


def _attention_scratch(layout: Layout, call: Call) -> int:
    """A fused kernel needs none. The unfused one works in float32, and saves its softmax."""
    if not _saved_scores(layout, call):
        return 0
    inputs = [layout.geometry_of(read).size for read in call.reads[:3]]
    size, _, _, dtype = call.makes[0].geometry
    scores, saved_bytes = prod(size[:-1]) * inputs[1][-2], _saved_bytes(layout, call)
    # The scores before and after softmax and a mask of them are gone before dropout saves more.
    softmax = max(0, 9 * scores - saved_bytes)
    casts = 2 * scores + 8 * sum(map(prod, inputs)) if dtype.itemsize < 4 else 0
    return softmax + casts


def _replay_peak(layout: Layout, wanted: frozenset[int], kept: frozenset[int]) -> int:
    graph, sizes, facts = layout.graph, layout.sizes, _facts_of(layout)
    live = peak = 0
    for call, stores, frees, _ in graph.slice(wanted, kept).instructions:
        peak = max(peak, live + facts.made[call] + facts.scratch[call])
        live += sum(sizes[value] for value in stores)
        live -= sum(sizes[v] for v in frees if v in graph.producer and v not in kept)
    return peak
