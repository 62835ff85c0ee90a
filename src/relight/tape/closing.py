"""When a block ends: completes its tape, and lets go of all that no replay can need."""

from weakref import ref

from torch import Tensor, UntypedStorage

from relight._torch import is_copy_on_write, lazy_clone, storage_users
from relight.tape import values
from relight.tape.arming import StorageRef, arm, disarm, may_share
from relight.tape.layout import find_layout
from relight.tape.storages import GUARDED, MADE, OUTSIDE, UNKNOWN, WEIGHT, Slot, Storages
from relight.tape.tape import Tape


def close(storages: Storages, returned: list[Tensor]) -> None:
    tape = storages.tape
    # A raw kernel may have written a value that no later call has read.
    storages.check_all([*tape.kept.values(), *storages.exposed])
    storages.exposed.clear()
    checked = [storages.check(tensor) for tensor in returned if tensor.requires_grad]
    outputs = [slot for slot in checked if slot and slot.state == MADE]
    # The first output is the next block's input, which that block holds.
    stream = {slot.value for slot in outputs[:1]}
    tape.drop(stream)
    _share_copies(storages)
    for guard in tape.guards.values():
        if guard.is_small and (storage := guard.storage()) is not None:
            disarm(storage)
    by_storage = {ref(tensor.untyped_storage()): tensor for tensor in returned}
    chains = tape.host.chains and not any(each.sharded for each in tape.weights.values())
    exports = _settle_slots(storages, outputs if chains else [], by_storage)
    tape.layout = find_layout(
        tape.host.expects,
        tuple(storages.wiring),
        tuple(storages.sizes),
        tuple(storages.geometries),
        tuple([(at, slot.value) for at, slot in storages.saves if slot.state != UNKNOWN]),
        tuple(dict.fromkeys([slot.value for slot in outputs])),
        frozenset(storages.overwritten | stream),
        frozenset(tape.weights),
        tape.device.type,
    )
    _prune(tape, exports)


def _share_copies(storages: Storages) -> None:
    """Where nothing can write a copied storage any more, hold it once and not twice."""
    for guard in storages.tape.guards.values():
        slot = storages.slots.get(guard.storage) if guard.is_copy else None
        held = slot.cell.tensor if slot and slot.cell else None
        if held is None or storage_users(held.untyped_storage()) > 1:
            continue
        if may_share(held) and not held.storage_offset() and guard.covers(held) and arm(held):
            guard.tensor = lazy_clone(held)


def _settle_slots(
    storages: Storages, outputs: list[Slot], returned: dict[StorageRef, Tensor]
) -> dict[int, UntypedStorage]:
    """Tell cells their final values, and deal with the storages that outlive the block."""
    tape, exports = storages.tape, {}
    for key, slot in storages.slots.items():
        state, value, cell = slot.state, slot.value, slot.cell
        if state == WEIGHT:
            if tape.weights[value].sharded:
                tape.strays.append((key, None))  # the engine may keep it gathered for backward
            continue
        if cell is not None and state != UNKNOWN:
            cell.value, tape.cells[value] = value, ref(cell)
        if (
            state == GUARDED
            and cell
            and not (tape.guards[value].shares or tape.guards[value].is_small)
        ):
            cell.tensor, cell.origin = None, key  # or it would be held twice
        if state == GUARDED or (storage := key()) is None:
            continue
        if state == UNKNOWN:
            if slot.cause is not OUTSIDE or cell is not None:
                tape.strays.append((key, slot.cause if cell else None))
            continue
        kept = tape.kept.get(value)
        if kept is not None and storage_users(storage) == 1:
            continue
        tape.kept.pop(value, None)
        if cell is not None:
            was_untouched = slot.is_untouched
            slot.touch(returned.get(key))
            # With no witness a later write would go unnoticed, so the value is replayed then.
            if cell.witness is not None or not was_untouched:
                cell.origin = key
        if kept is not None and is_copy_on_write(kept):
            tape.guards[value] = values.guard(kept, storage)
            continue
        tape.strays.append((key, None))
        if slot in outputs:
            exports[value] = storage
        else:
            disarm(storage)
    return exports


def _prune(tape: Tape, exports: dict[int, UntypedStorage]) -> None:
    graph, sizes = tape.layout.graph, tape.layout.sizes
    needed = graph.program(graph.saved).inputs.union(tape.cells)
    if exports:
        further = graph.program(frozenset(exports)).inputs
        extra = sum(sizes[value] for value in further - needed if value in tape.guards)
        # Being able to rebuild an output must not pin much of what dropping it would save.
        if 4 * extra <= sum(sizes[value] for value in exports):
            needed |= further
            for value, storage in exports.items():
                values.export(storage, tape, value)
        else:
            for storage in exports.values():
                disarm(storage)
    for value in [v for v in tape.guards if v not in needed and v not in graph.producer]:
        del tape.guards[value], tape.pins[value]
