"""One tape on the ledger: its rung, its droppable input, and the room for its backward."""

from collections.abc import Callable, Iterator
from functools import partial
from weakref import ref

from relight.budget import policy
from relight.budget.intervals import BACKWARD
from relight.budget.log import BlockLog
from relight.budget.offload import Cargo
from relight.budget.step import Step
from relight.compat.private import storage_users
from relight.ir.graph import Program, Stages
from relight.ir.records import OUTSIDE, Cause
from relight.plan import chain
from relight.plan.profile import profile_of
from relight.replay.tape import Owner, Tape
from relight.values.arming import StorageRef
from relight.values.host import HostCopy
from relight.values.snapshots import Snapshot, Source

_OPAQUE = Cause("", "a saved tensor", "it is of a kind that cannot be taken apart")


class Booking(Owner):
    def __init__(self, tape: Tape, step: Step, log: BlockLog, rung: int | None) -> None:
        """Books a tape that has ended, on the `rung` that it aimed at. None is the top."""
        self.tape = ref(tape)
        self.step, self.ledger = step, step.ledger
        self.log = log
        self.layout = log.layout = tape.layout
        self.profile = profile_of(tape.layout)
        self.lowest = self.rung = 0
        self.in_backward = False
        self._input: int | None = None  # the value of the hidden state
        self._released: set[int] = set()
        if optional := tape.store.optional():
            top = len(self.profile.rungs) - 1
            self.rung = top if rung is None else min(rung, top)
            self._drop(tape, optional - self.profile.rungs[self.rung].keeps)
        log.kept = tape.store.optional()
        self._count(tape)
        self.ledger.waiting.add(self)
        if step.offloads:
            self.ledger.shipping.add(self)

    def _count(self, tape: Tape) -> None:
        is_resident, ledger, store = self.step.books.inventory.is_resident, self.ledger, tape.store
        for tensor in store.kept.values():
            ledger.count_storage(tensor)
        if ledger.gauge.follows:  # it must be told of each
            for cast in tape.casts:
                ledger.count_storage(cast)
        elif tape.casts:
            ledger.count(self, self.profile.held_casts)
        for value, snapshot in store.snapshots.items():
            if (storage := snapshot.storage()) is not None and is_resident(storage):
                continue
            is_new = not ledger.counts(snapshot)
            ledger.count_snapshot(snapshot)
            if cause := store.causes.get(value):
                self._note_pin(value, snapshot, cause, is_new)
        for key, cause, _ in tape.outliving:
            if (storage := key()) is None or is_resident(storage):
                continue
            ledger.count(storage, storage.nbytes())
            if cause is not None:
                self.log.pinned_bytes += storage.nbytes()
                self.log.pins.append((cause, storage.nbytes()))
        if tape.opaque_bytes:
            self.log.pinned_bytes += tape.opaque_bytes
            self.log.pins.append((_OPAQUE, tape.opaque_bytes))

    def _note_pin(self, value: int, snapshot: Snapshot, cause: Cause, is_new: bool) -> None:
        self.log.pins.append((cause, snapshot.nbytes))
        if snapshot.source:
            self.log.chained, blocks = True, self.step.books.block_count
            if (snapshot.source.depth + 1) % blocks in chain.droppable(blocks):
                self.ledger.offer_input(self, value)
        if cause is OUTSIDE and snapshot.nbytes == self.log.input_bytes and self._input is None:
            self._input = value
        elif is_new:
            self.log.pinned_bytes += snapshot.nbytes

    def price(self) -> float | None:
        if self.rung <= self.lowest or self.in_backward:
            return None
        return self.profile.rungs[self.rung].price

    def step_down(self) -> None:
        rungs = self.profile.rungs
        self.rung -= 1
        going = rungs[self.rung + 1].keeps - rungs[self.rung].keeps
        self.log.kept -= going
        if (tape := self.tape()) is not None:
            self._drop(tape, going)

    def _drop(self, tape: Tape, values: frozenset[int]) -> None:
        # One with a snapshot is held by somebody else too, such as autocast's cache, and may stay.
        shared = [
            tape.store.snapshots[each].storage for each in values & tape.store.snapshots.keys()
        ]
        tape.store.drop(values)
        for key in shared:
            self._count_if_alive(key)

    def _count_if_alive(self, key: StorageRef) -> None:
        if (storage := key()) is not None:
            self.ledger.count(storage, storage.nbytes())

    def drop_input(self, value: int) -> None:
        tape = self.tape()
        snapshot = tape.store.snapshots.get(value) if tape and not self.in_backward else None
        if tape is None or snapshot is None or snapshot.source is None or snapshot.tensor is None:
            return
        if snapshot.source.weights_have_stayed():
            self._release_input(tape, value)
            self.log.input_dropped = True
        else:
            self.step.books.lessons.weights_move = True

    def _release_input(self, tape: Tape, value: int, on_host: HostCopy | None = None) -> None:
        snapshot = tape.store.snapshots[value]
        tape.store.drop_input(value, on_host)
        self._released.add(value)
        self.ledger.forget(snapshot)
        self._count_if_alive(snapshot.storage)

    def cargo(self, least: float) -> Iterator[Cargo]:
        """Lists what may be offloaded: pins first, then kept values from the lowest rung up."""
        if (tape := self.tape()) is None or self.in_backward:
            return
        store = tape.store
        for value in list(store.causes):
            snapshot = store.snapshots[value]
            # What lives on outside, such as a mask, is shared with the blocks to come.
            is_shared = value != self._input and store.causes[value] is OUTSIDE
            if store.holds_alone(value) and not (is_shared and snapshot.storage()):
                assert snapshot.tensor is not None
                yield (
                    snapshot.tensor,
                    partial(self._has_sent, partial(self._release_input, tape, value)),
                )
        for key, _, reference in tape.outliving:
            saved = reference and reference()
            storage = key()
            if (
                saved
                and saved.tensor is not None
                and storage is not None
                and storage_users(storage) == 1
            ):
                yield saved.tensor, partial(self._has_sent, saved.move_to_host)
        large = [value for value in store.kept if self.layout.sizes[value] >= least]
        for rung, value in sorted((self.profile.rung_of(value), value) for value in large):
            send = partial(store.move_to_host, value)
            yield store.kept[value], partial(self._has_sent, send, rung=rung)

    def _has_sent(self, replace: Callable[[HostCopy], None], copy: HostCopy, rung: int = 0) -> None:
        replace(copy)
        self.lowest = max(self.lowest, rung)
        self.log.offloaded_bytes += copy.nbytes

    def copies(self) -> list[HostCopy]:
        if (tape := self.tape()) is None or not self.log.offloaded_bytes:
            return []
        saved = [each.saved() for each in tape.outliving if each.saved]
        return [*tape.store.on_host(), *[x.on_host for x in saved if x and x.on_host]]

    def backward_begins(self, tape: Tape) -> Stages:
        """Makes room for replay and backward, and gives the stages."""
        step = self.step.present()
        self.in_backward, self.lowest = True, 0
        step.backward_begins()
        step.intervals.arrive(BACKWARD, self.log.name, self.log.input_bytes)
        self.log.beside = step.beside
        if self.step.offloads:
            step.bring_back(self)
            tape.store.bring_back(self.layout.geometries)
        return self._make_room(tape, step) if tape.invocations else Stages()

    def _make_room(self, tape: Tape, step: Step) -> Stages:
        ledger, profile, store = self.ledger, self.profile, tape.store
        kept, sizes = store.optional(), self.layout.sizes
        gathered = sum(sizes[value] for value, weight in store.weights.items() if weight.sharded)
        held = sum(sizes[value] for value in kept) - _bytes_to_rebuild(tape) - gathered
        need = profile.backward_peak(kept) - held
        limit = step.backward_limit
        may_stage = ledger.used + need > limit and profile.wanted - kept and not tape.inner_units
        if may_stage and profile.stages.groups:
            staged = profile.backward_peak(kept, staged=True) - held
            options = policy.whole_or_staged(need, staged, profile.staging_seconds(kept))
            self.log.staged = bool(ledger.first_that_fits(options, limit).choice)
        need = profile.backward_peak(kept, self.log.staged) - held
        if self.rung and not ledger.clear_out(need, limit):
            while self.rung:  # with nothing kept, stages have more to spare
                self.step_down()
            return self._make_room(tape, step)
        step.make_room(need)
        step.fetch_ahead(need)
        step.mind_holes(need, self.log)
        return profile.stages if self.log.staged else Stages()

    def backward_ends(self, tape: Tape) -> None:
        """Goes back to what forward left, after a backward that keeps its graph."""
        for value in list(self._released):
            if tape.store.snapshots[value].source:
                self._release_input(tape, value)
        self.in_backward = False
        self.ledger.offer(self)
        if self.step.offloads:
            self.ledger.shipping.add(self)

    def replayed(self, program: Program) -> None:
        self.log.programs.append(program)

    def rebuilt(self, snapshot: Snapshot) -> None:
        self.ledger.count_snapshot(snapshot)

    def out_of_memory(self, error: BaseException) -> bool:
        return self.step.out_of_memory(error, freed=False)


def _bytes_to_rebuild(tape: Tape) -> int:
    """Gives the bytes of the dropped inputs that this tape's replay brings back."""
    total, pending = 0, list[Source]([tape])
    while pending:
        for snapshot in pending.pop().inputs():
            if snapshot.tensor is None and snapshot.source:
                total += snapshot.nbytes
                if snapshot.source not in pending:
                    pending.append(snapshot.source)
    return total
