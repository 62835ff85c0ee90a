"""Sends a tape's values to pinned host memory."""

from functools import cache

import torch
from torch import Tensor, UntypedStorage

from relight.budget import memory
from relight.budget.ledger import Ledger
from relight.ir.records import OUTSIDE
from relight.plan.profile import Profile
from relight.plan.transfers import choose_shipment
from relight.replay.tape import Tape
from relight.values.host import HostCopy, HostLink
from relight.values.kinds import bytes_of
from relight.values.snapshots import Snapshot

HOST_SHARE = 0.5  # of the host memory that is free to this rank when offloading starts
DEVICE_TYPES = {"cuda"}
_LEAST_BYTES = 2**16  # a smaller tensor is not worth a copy's latency


@cache
def link_of(device: torch.device) -> HostLink:
    return HostLink(device, cap=int(HOST_SHARE * memory.free_on_host()))


def send(
    tape: Tape, profile: Profile, rung: int, ledger: Ledger, hidden: Tensor | None
) -> tuple[dict[int, HostCopy], int]:
    """Gives the copies of its inputs, and the rung whose values have gone too."""
    link, store = link_of(tape.device), tape.store

    def copy(tensor: Tensor) -> HostCopy | None:
        nbytes = tensor.untyped_storage().nbytes()
        if nbytes < _LEAST_BYTES or (numbers := link.take(nbytes)) is None:
            return None
        ledger.count_storage(tensor)
        return HostCopy(link, numbers, tensor)

    # Only a hidden state: a mask or a rotary table is shared with the blocks to come. That of a
    # frozen embedding is in no graph, and autograd holds one that is a leaf.
    frozen = None if hidden is None or hidden.requires_grad else hidden.untyped_storage()
    inputs = {
        value: each.tensor
        for value, each in store.snapshots.items()
        if store.causes.get(value) is OUTSIDE and each.tensor is not None and not each.on_host
        if each.in_graph or (frozen is not None and _is_all_of(each, frozen))
    }
    nbytes = sum(store.snapshots[value].nbytes for value in inputs)
    rungs = profile.rungs[: rung + 1] if rung else ()
    sample = max([*inputs.values(), *store.kept.values()], key=bytes_of, default=None)
    if sample is None:
        return {}, 0
    room, speed = link.book.room(), link.speed(sample)
    shipment = choose_shipment(nbytes, rungs, profile.forward_seconds, room, speed)
    sent = {v: made for v, tensor in inputs.items() if shipment.inputs and (made := copy(tensor))}
    for value in rungs[shipment.rung].keeps & store.kept.keys() if rungs else ():
        if made := copy(store.kept[value]):
            store.move_to_host(value, made)
    return sent, shipment.rung


def _is_all_of(snapshot: Snapshot, storage: UntypedStorage) -> bool:
    """A batch that is cut from a data set would take all of that along."""
    return snapshot.storage() is storage and snapshot.nbytes == storage.nbytes()
