"""A compiled forward with no recorder.

The compiler's guards have shown that it makes the calls that it made before, so its tape is the
last one with other tensors. That is told only of its inputs, and of what is kept.
"""

from typing import Any
from weakref import ref

from torch import Tensor

from relight.compat import generators, settings
from relight.compat.devices import device_of
from relight.compat.private import is_copy_on_write, lazy_clone
from relight.compiled.precedent import Deviates, Graph, Precedent, describe
from relight.errors import is_out_of_memory
from relight.ir.records import OUTSIDE
from relight.replay.executor import Invocation
from relight.replay.saved import Saved
from relight.replay.straight import straight
from relight.trace.tracker import MADE, PINNED, Tracked, Tracker
from relight.trace.writer import Writer
from relight.values import arming
from relight.values.snapshots import Snapshot, snapshot_of
from relight.values.store import SavedStorage
from relight.values.views import view
from relight.values.weights import Weight


def repeat(
    last: Precedent, graph: Graph, writer: Writer, arguments: list[Any]
) -> tuple[Precedent, list[Any]] | None:
    """On an empty tape. Gives this run and its outputs, or None if it must be recorded."""
    tracker, described = writer.tracker, describe(arguments)
    if (writer.pins_draws and any(x.op.draws for x in last.calls)) or not _may_repeat(
        last, tracker
    ):
        return None
    if (run := last if described == last.arguments else last.for_shapes(described)) is None:
        return None
    inputs = {value: arguments[place] for place, value, _ in (*run.weights, *run.pins)}
    if (pins := _snapshots(run, inputs)) is None:
        return None
    assert run.trace is not None
    keeps = run.trace.graph.producer.keys() & (tracker.keeps or ())
    invocations = run.invocations.copy() if run is last else run.invocations
    new_shapes = None if run is last else (graph, arguments)
    if (values := _run(run, run.wanted | keeps, invocations, inputs, pins, new_shapes)) is None:
        return None
    tracker.calls, tracker.tape.invocations = list(run.calls), invocations.copy()
    tracker.sizes, tracker.geometries = run.sizes.copy(), run.geometries.copy()
    tracker.views, tracker.has_new_figures = run.views.copy(), run is not last
    for value in keeps:
        lazy_clone(values[value])  # arms it
        tracker.keep(value, values[value], run.sizes[value])
    _take_inputs(run, tracker, arguments, pins)
    return run, _outputs(run, writer, arguments, values | inputs)


def _may_repeat(last: Precedent, tracker: Tracker) -> bool:
    request = tracker.request
    if request.audits or request.expects is None or tracker.keeps is None:
        return False
    if (trace := request.expects.layout.trace) is not last.trace:
        if trace.wiring.calls != last.calls or not trace.is_straight:
            return False
        last.trace = trace
    return last.settings == settings.all_settings()


def _snapshots(run: Precedent, inputs: dict[int, Tensor]) -> list[Snapshot] | None:
    found = []
    for _, value, _ in run.pins:
        snapshot = snapshot_of(inputs[value], inputs[value].untyped_storage(), outside=True)
        if snapshot.geometry != run.geometries[value] or snapshot.is_copy or snapshot in found:
            return None
        found.append(snapshot)
    return found


def _run(
    run: Precedent,
    wanted: frozenset[int],
    invocations: list[Invocation],
    inputs: dict[int, Tensor],
    pins: list[Snapshot],
    new_shapes: tuple[Graph, list[Any]] | None,
) -> dict[int, Tensor] | None:
    """None for what the recorder must deal with, such as a lack of memory."""
    states: list[generators.Draws] = []

    def drawing(place: int, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        with settings.LOCK:
            states.append(generators.states_of(generators.generators_for(args, kwargs)))
            result = func(*args, **kwargs)
            invocations[place] = invocations[place]._replace(draws=generators.moved(states[-1]))
        return result

    # Kernels take pointers that only read. Those end the arming, and would copy shared memory.
    raw = [inputs[each.value] for each in (*run.weights, *run.pins) if each.is_raw]
    armed = list(filter(is_copy_on_write, raw))
    pairs = zip(pins, run.pins, strict=True)
    shared = [(x, inputs[own.value]) for x, own in pairs if own.is_raw and x.shares]
    try:
        for snapshot, _ in shared:
            snapshot.tensor = None
        if new_shapes:
            return run.capture(*new_shapes, wanted, drawing)
        assert run.trace is not None
        straight(run.trace, wanted)(values := inputs.copy(), invocations, run.views, drawing)
        return values
    except (RuntimeError, Deviates) as error:
        if not (type(error) is Deviates or is_out_of_memory(error)):
            raise
        for each in reversed(states):
            generators.restore(each)
        return None
    finally:
        for tensor in armed:
            arming.rearm(tensor)
        for snapshot, tensor in shared:
            snapshot.retake(tensor)


def _take_inputs(
    last: Precedent, tracker: Tracker, arguments: list[Any], pins: list[Snapshot]
) -> None:
    tape, store = tracker.tape, tracker.store
    for snapshot, (_, value, _) in zip(pins, last.pins, strict=True):
        store.pin(value, snapshot, OUTSIDE)
        tracker.sizes[value] = snapshot.nbytes
        tracker.storages[snapshot.storage] = Tracked(PINNED, value, snapshot.geometry, OUTSIDE)
    shares, trusts = device_of(tape.device).is_on_default_stream(), tracker.request.trusts_weights
    for place, value, is_raw in last.weights:
        tensor, span = arguments[place], None if trusts else last.arguments[place]
        key = ref(tensor.untyped_storage())
        weight = Weight(tensor, tensor, key, span, not shares, shares)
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
