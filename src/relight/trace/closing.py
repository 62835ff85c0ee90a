"""When a block ends: completes its tape, and lets go of all that no replay can need."""

from weakref import ref

from torch import Tensor, UntypedStorage

from relight.compat.private import is_copy_on_write, storage_users
from relight.ir.layout import Layout
from relight.ir.records import OUTSIDE
from relight.ir.trace import Wiring, trace_of
from relight.replay.tape import Outliving, Tape, live_weights
from relight.trace import collectives
from relight.trace.saves import SavingTracker
from relight.trace.tracker import MADE, PINNED, UNKNOWN, WEIGHT, Tracked, Tracker
from relight.values import arming, engines
from relight.values.arming import StorageRef, arm, disarm
from relight.values.kinds import is_dense
from relight.values.snapshots import export
from relight.values.views import view_storage
from relight.values.weights import Weight, span_of


def close(tracker: SavingTracker, returned: list[Tensor]) -> Tape:
    tape, store, request = tracker.tape, tracker.store, tracker.request
    # A raw kernel may have written a value that no later call has read.
    tracker.check_all(list(store.kept.values()))
    tracker.look_before_freeing()
    tracker.exposed.clear()
    if tracker.repointed_weights or tracker.preserved:
        _settle_weights(tracker)
    checked = [tracker.check(tensor) for tensor in returned if tensor.requires_grad]
    outputs = [each for each in checked if each and each.state == MADE]
    # The first output is the next block's input, which that block holds.
    stream = {each.value for each in outputs[:1]}
    store.drop(stream)
    _share_copies(tracker)
    for snapshot in store.snapshots.values():
        if snapshot.is_small and (storage := snapshot.storage()) is not None:
            disarm(storage)
        if snapshot.source:
            tape.depth = max(tape.depth, snapshot.source.depth + 1)
    by_storage = {ref(tensor.untyped_storage()): tensor for tensor in returned}
    are_sharded = engines.gathering and any(each.sharded for each in store.weights.values())
    are_away = tape.inner_units or are_sharded
    chains = request.chains and not (are_away or tracker.sent)
    exports = _settle_storages(tracker, outputs if chains else [], by_storage)
    saves = tracker.final_saves()
    wiring = Wiring(
        calls=tuple(tracker.calls),
        saves=collectives.book(tracker, saves) if tracker.sent else saves,
        outputs=tuple(dict.fromkeys([each.value for each in outputs])),
        unkeepable=frozenset(tracker.overwritten | stream | tracker.sent),
        weights=frozenset(store.weights),
        device_type=request.priced_for or tape.device.type,
        nested=tuple(tracker.nested),
    )
    expected = request.expects.layout if request.expects else None
    trace = trace_of(wiring, expected.trace if expected else None)
    layout = Layout(trace, tracker.sizes, tracker.geometries, tracker.views)
    tape.layout = expected if expected and expected.is_like(layout) else layout
    tape.modules = tracker.modules
    _prune(tracker, exports)
    tape.findings.recording_ends()
    tape.share_weights(tracker.unshared_weights)
    return tape


def _settle_weights(tracker: Tracker) -> None:
    """Updates the tape's weights after the block has written or replaced some, as by clipping."""
    store, moved = tracker.store, tracker.repointed_weights
    for parameter in filter(is_dense, moved.values()):
        tracked = tracker.check(parameter)
        if tracked is None or tracked.state != MADE:
            continue
        # What stays in a parameter is a weight from here on, and needs no replay.
        key = ref(parameter.untyped_storage())
        made = view_storage(parameter.untyped_storage(), tracked.geometry)
        store.drop([tracked.value])
        store.add_weight(tracked.value, Weight(parameter, made, key, span_of(made, parameter)))
        tracked.state = WEIGHT
        if tracked.saved is not None:
            store.add_saved(tracked.value, tracked.saved)
    for weight in [*tracker.preserved, *[w for w in live_weights() if id(w.parameter) in moved]]:
        weight.rejoin()


def _share_copies(tracker: Tracker) -> None:
    """Drops the copy of each pinned storage that nothing can write any more."""
    for snapshot in tracker.store.snapshots.values():
        tracked = tracker.storages.get(snapshot.storage) if snapshot.is_copy else None
        held = tracked.saved.tensor if tracked and tracked.saved else None
        if held is None or storage_users(held.untyped_storage()) > 1 or held.storage_offset():
            continue
        if arming.may_share(held) and snapshot.covers(held) and arm(held):
            snapshot.retake(held)


def _settle_storages(
    tracker: Tracker, outputs: list[Tracked], returned: dict[StorageRef, Tensor]
) -> dict[int, UntypedStorage]:
    """Tells the store what autograd has saved. Gives the outputs that replay could rebuild."""
    store, outliving, exports = tracker.store, tracker.tape.outliving, {}
    for key, tracked in tracker.storages.items():
        state, value, saved = tracked.state, tracked.value, tracked.saved
        if state == WEIGHT:
            if store.weights[value].sharded:  # the engine may keep it gathered for backward
                outliving.append(Outliving(key, None))
            continue
        if saved is not None and state != UNKNOWN:
            store.add_saved(value, saved)
        if state == PINNED:
            snapshot = store.snapshots[value]
            if saved is not None and not (snapshot.shares or snapshot.is_small):
                saved.empty(key)  # or it would be held twice
            continue
        if (storage := key()) is None:
            continue
        if state == UNKNOWN:
            if saved is not None:
                outliving.append(Outliving(key, tracked.cause, ref(saved)))
            elif tracked.cause is not OUTSIDE:
                outliving.append(Outliving(key))
            continue
        kept = store.kept.get(value)
        if kept is not None and storage_users(storage) == 1:
            continue
        if saved is not None:
            was_untouched = tracked.is_untouched
            tracked.touch(returned.get(key))
            # With no version counter a later write would go unnoticed, so it is replayed then.
            if saved.counter is not None or not was_untouched:
                saved.empty(key)
        if kept is not None and is_copy_on_write(kept):
            store.keep_shared(value, storage)
            continue
        store.drop([value])
        outliving.append(Outliving(key, None))
        if tracked in outputs:
            exports[value] = storage
        else:
            disarm(storage)
    return exports


def _prune(tracker: Tracker, exports: dict[int, UntypedStorage]) -> None:
    tape = tracker.tape
    graph, sizes, store = tape.layout.graph, tape.layout.sizes, tape.store
    needed = graph.program(graph.saved | tape.findings.suspects).inputs.union(store.wanted())
    needed |= tape.compiled.inputs if tape.compiled else frozenset()
    if exports:
        further = graph.program(frozenset(exports)).inputs
        extra = sum(sizes[value] for value in further - needed if value in store.snapshots)
        # Being able to rebuild an output must not pin much of what dropping it would save.
        is_worth_it = 4 * extra <= sum(sizes[value] for value in exports)
        # The next block takes its input for exact, and may make discrete choices from it.
        if is_worth_it and tape.layout.trace.wobbling.isdisjoint(exports):
            needed |= further
            for value, storage in exports.items():
                export(storage, tape, value)
        else:
            for storage in exports.values():
                disarm(storage)
    for value in store.causes.keys() - needed:
        store.unpin(value)
    if tracker.has_written_weights or tracker.repointed_weights:
        for value in store.weights.keys() - needed - tracker.saved_weights:
            weight = store.weights[value]
            if weight.is_copy or not weight.has_stayed():
                store.remove_weight(value)
