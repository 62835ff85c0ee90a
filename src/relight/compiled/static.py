"""A compiled forward with no recorder.

The compiler's guards have shown that it makes the calls that it made before. If its arguments have
the same shapes too, as from one layer to the next, its tape is the last one with other tensors.
So it runs as straight code, and the tape is told only of its inputs and of what is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from relight.compat import generators, settings
from relight.compat.private import is_copy_on_write, lazy_clone
from relight.errors import is_out_of_memory
from relight.ir.layout import Layout
from relight.ir.records import OUTSIDE, Call, Geometry
from relight.replay.executor import Invocation
from relight.replay.saved import Saved
from relight.replay.straight import straight
from relight.trace.tracker import MADE, PINNED, Tracked, Tracker
from relight.trace.writer import Writer
from relight.values import arming, engines
from relight.values.snapshots import Snapshot, snapshot_of
from relight.values.store import SavedStorage
from relight.values.views import geometry_of, view
from relight.values.weights import Weight


class _Input(NamedTuple):
    place: int  # among the arguments
    value: int
    is_raw: bool  # a kernel takes a pointer to it
    view: Geometry | None  # as it was first read, unless that is as it was given


class _Output(NamedTuple):
    value: int  # -1 for what is no tensor
    view: Any  # None for the value as it is. Or else that constant
    place: int = -1  # among the arguments, if it is one of them


@dataclass(slots=True)
class Precedent:
    """One recorded run of a graph. It holds no tensor."""

    arguments: list[Any]  # numbers, and the geometries of tensors
    settings: settings.Settings
    calls: tuple[Call, ...]
    geometries: list[Geometry]
    views: list[Geometry]
    invocations: list[Invocation]
    weights: list[_Input]
    pins: list[_Input]
    outputs: list[_Output]
    results: int  # how many of those are the block's own. The others are saved for backward
    wanted: frozenset[int]  # whatever is kept
    layout: Layout | None = None  # of its tape, once a later run has been given that


def _described(arguments: Sequence[Any]) -> list[Any]:
    return [geometry_of(each) if isinstance(each, Tensor) else each for each in arguments]


def precedent_of(
    tracker: Tracker, arguments: Sequence[Any], outputs: Sequence[Any], results: int
) -> Precedent | None:
    """After a run that is all of the tape so far. None unless its arguments explain all of it."""
    calls, store = tracker.calls, tracker.store
    raw = {read.value for call in calls if call.op.raw for read in call.reads}
    weights, pins, described = list[_Input](), list[_Input](), _described(arguments)
    for place, tensor in enumerate(arguments):
        if isinstance(tensor, Tensor) and (tracked := tracker.check(tensor)) and tracked.value >= 0:
            weight, first = store.weights.get(tracked.value), tracker.geometries[tracked.value]
            seen = None if first == described[place] else first
            own = _Input(place, tracked.value, tracked.value in raw, seen)
            if weight and weight.parameter is tensor and not (weight.sharded or weight.is_copy):
                weights.append(own)
            elif tracked.state == PINNED and tracked.cause is OUTSIDE:
                pins.append(own)
    made = {make.value for call in calls for make in call.makes}
    known = [*made, *[each.value for each in (*weights, *pins)]]
    if sorted(known) != list(range(len(tracker.sizes))) or engines.gathering:
        return None
    found, places = list[_Output](), {id(each): place for place, each in enumerate(arguments)}
    for each in outputs:
        if not isinstance(each, Tensor):
            found.append(_Output(-1, each))
        elif (tracked := tracker.check(each)) is None or tracked.value not in known:
            return None
        else:
            seen = None if geometry_of(each) == tracked.geometry else geometry_of(each)
            found.append(_Output(tracked.value, seen, places.get(id(each), -1)))
    drawn = [make.value for call in calls if call.op.draws for make in call.makes]
    return Precedent(
        described,
        settings.all_settings(),
        tuple(calls),
        list(tracker.geometries),
        list(tracker.views),
        list(tracker.tape.invocations),
        weights,
        pins,
        found,
        results,
        frozenset(made.intersection(each.value for each in found)).union(drawn),
    )


def repeat(last: Precedent, writer: Writer, arguments: list[Any]) -> list[Any] | None:
    """The graph's outputs, on a tape that is still empty. None if the run must be recorded."""
    tracker = writer.tracker
    if (layout := _layout_for(last, tracker, arguments)) is None:
        return None
    inputs = {
        value: arguments[place] if seen is None else view(arguments[place], seen)
        for place, value, _, seen in (*last.weights, *last.pins)
    }
    if (pins := _snapshots(last, layout, inputs)) is None:
        return None
    keeps = layout.graph.producer.keys() & (tracker.keeps or ())
    invocations = last.invocations.copy()
    if (values := _run(last, layout, last.wanted | keeps, invocations, inputs, pins)) is None:
        return None
    tracker.calls, tracker.tape.invocations = list(layout.calls), invocations
    tracker.sizes, tracker.geometries = list(layout.sizes), list(layout.geometries)
    tracker.views = list(layout.views)
    for value in keeps:
        lazy_clone(values[value])  # arms it
        tracker.keep(value, values[value], layout.sizes[value])
    _take_inputs(last, tracker, arguments, inputs, pins)
    return _outputs(last, writer, arguments, values | inputs)


def _layout_for(last: Precedent, tracker: Tracker, arguments: list[Any]) -> Layout | None:
    request = tracker.request
    if request.audits or request.on_save or request.expects is None or tracker.keeps is None:
        return None
    if last.arguments != _described(arguments) or last.settings != settings.all_settings():
        return None
    if (layout := request.expects.layout) is not last.layout:
        figures = layout.calls, layout.geometries, layout.views
        if figures != (last.calls, last.geometries, last.views):
            return None
        last.layout = layout
    return None if engines.gathering else last.layout


def _snapshots(last: Precedent, layout: Layout, inputs: dict[int, Tensor]) -> list[Snapshot] | None:
    found = []
    for _, value, _, _ in last.pins:
        snapshot = snapshot_of(inputs[value], inputs[value].untyped_storage(), outside=True)
        is_like = snapshot.geometry == layout.geometries[value] and not snapshot.is_copy
        if not is_like or snapshot.nbytes != layout.sizes[value] or snapshot in found:
            return None
        found.append(snapshot)
    return found


def _run(
    last: Precedent,
    layout: Layout,
    wanted: frozenset[int],
    invocations: list[Invocation],
    inputs: dict[int, Tensor],
    pins: list[Snapshot],
) -> dict[int, Tensor] | None:
    """None for lack of memory, which the recorder deals with."""
    states: list[generators.Draws] = []

    def drawing(place: int, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        with settings.LOCK:
            states.append(generators.states_of(generators.generators_for(args, kwargs)))
            result = func(*args, **kwargs)
            invocations[place] = invocations[place]._replace(draws=generators.moved(states[-1]))
        return result

    values = inputs.copy()
    # Kernels take pointers that only read. Those end the arming, and would copy shared memory.
    raw = [values[each.value] for each in (*last.weights, *last.pins) if each.is_raw]
    armed = list(filter(is_copy_on_write, raw))
    pairs = zip(pins, last.pins, strict=True)
    shared = [(x, values[own.value]) for x, own in pairs if own.is_raw and x.shares]
    try:
        for snapshot, _ in shared:
            snapshot.tensor = None
        straight(layout.trace, wanted)(values, invocations, layout.views, drawing)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        for each in reversed(states):
            generators.restore(each)
        return None
    finally:
        for tensor in armed:
            arming.rearm(tensor)
        for snapshot, tensor in shared:
            snapshot.retake(tensor)
    return values


def _take_inputs(
    last: Precedent,
    tracker: Tracker,
    arguments: list[Any],
    inputs: dict[int, Tensor],
    pins: list[Snapshot],
) -> None:
    tape, store = tracker.tape, tracker.store
    for snapshot, (_, value, _, _) in zip(pins, last.pins, strict=True):
        store.pin(value, snapshot, OUTSIDE)
        tracker.storages[snapshot.storage] = Tracked(PINNED, value, snapshot.geometry, OUTSIDE)
    shares, trusts = arming.may_share_on(tape.device), tracker.request.trusts_weights
    for place, value, is_raw, _ in last.weights:
        tensor, span = inputs[value], None if trusts else last.arguments[place]
        key = ref(tensor.untyped_storage())
        weight = Weight(arguments[place], tensor, key, span, not shares, shares)
        store.add_weight(value, weight)
        if weight.twin is not None:
            tape.twinned.append(weight)
        if is_raw and weight.watch:
            tape.read_raw.append(weight)


def _outputs(
    last: Precedent, writer: Writer, arguments: list[Any], values: dict[int, Tensor]
) -> list[Any]:
    """With a handle ready for each that is only saved. The tracker follows the others."""
    tracker, cells, outputs = writer.tracker, dict[int, SavedStorage](), []
    tape, weights, count = tracker.tape, tracker.store.weights, len(last.calls)
    followed = {each.value for each in last.pins}
    followed.update(each.value for each in last.outputs[: last.results])
    for value, geometry, place in last.outputs:
        if value < 0:
            outputs.append(geometry)
            continue
        whole = values[value]
        if place >= 0:
            tensor = arguments[place]
        else:
            tensor = whole if geometry is None else view(whole, geometry).detach()
        outputs.append(tensor)
        if value in followed:
            _follow(tracker, value, whole)
            continue
        saved = Saved()
        saved.tape, saved.version = tape, tensor._version
        if value in weights:
            saved.counter, saved.parameter = (
                tensor,
                None if place >= 0 else weights[value].parameter,
            )
            writer.ready[id(tensor)] = tensor, saved, ()
        else:
            cell = saved.storage = cells.get(value) or cells.setdefault(value, SavedStorage())
            cell.value, saved.geometry = value, geometry or last.geometries[value]
            writer.ready[id(tensor)] = tensor, saved, ((count, value),)
    tracker.store.add_all_saved(cells)
    return outputs


def _follow(tracker: Tracker, value: int, tensor: Tensor) -> None:
    key = ref(tensor.untyped_storage())
    if key not in tracker.storages and value not in tracker.store.weights:
        lazy_clone(tensor)
        made = tracker.storages[key] = Tracked(MADE, value, tracker.geometries[value])
        made.result, made.version = ref(tensor), tensor._version
        tracker.results[id(tensor)] = made
