"""One tape on the ledger: its rung, its droppable input, and the room for its backward."""

from collections.abc import Sequence
from functools import partial
from weakref import ReferenceType, ref

from relight.plan.profile import profile_of
from relight.runtime.journal import Entry
from relight.runtime.manager import Account
from relight.runtime.offload import Freight
from relight.tape.arming import StorageRef
from relight.tape.storages import OUTSIDE
from relight.tape.tape import Tape
from relight.tape.values import Guard


class Holding:
    def __init__(self, tape: Tape, account: Account, entry: Entry, rung: int | None) -> None:
        """`rung` is the one aimed at while recording. None is the top."""
        self.tape = ref(tape)
        self.account = account
        self.entry = entry
        self.layout = entry.layout = tape.layout
        self.profile = profile_of(tape.layout)
        self.lowest = self.rung = 0
        self.depth = 0  # its place in a chain of tapes that can rebuild each other's inputs
        self.freight: Freight | None = None
        self.in_backward = False
        self._met_input = False
        self._released: set[int] = set()
        if optional := tape.optional():
            top = len(self.profile.rungs) - 1
            self.rung = top if rung is None else min(rung, top)
            self._drop(tape, optional - self.profile.rungs[self.rung].keeps)
        entry.kept = tape.optional()
        self._count(tape)
        account.ledger.waiting.add(self)

    def _count(self, tape: Tape) -> None:
        account, ledger = self.account, self.account.ledger
        for tensor in tape.kept.values():
            ledger.count_storage(tensor)
        for value, guard in tape.guards.items():
            if (storage := guard.storage()) is not None:
                if account.manager.is_resident(storage):
                    continue
                if not guard.is_copy:
                    ledger.forget(storage)
            before = ledger.counted
            ledger.count(guard, guard.nbytes)
            if value in tape.pins:
                self._note_pin(tape, value, guard, is_new=ledger.counted > before)
        for key, cause in tape.strays:
            if (storage := key()) is None or account.manager.is_resident(storage):
                continue
            ledger.count(storage, storage.nbytes())
            if cause is not None:
                self.entry.pinned_bytes += storage.nbytes()
                self.entry.pins.append((cause, storage.nbytes()))

    def _note_pin(self, tape: Tape, value: int, guard: Guard, is_new: bool) -> None:
        self.entry.pins.append((tape.pins[value], guard.nbytes))
        if guard.source and isinstance(earlier := guard.source[0].account, Holding):
            self.depth = max(self.depth, earlier.depth + 1)
            self.entry.chained = True
            if self.account.manager.may_drop_input(earlier.depth + 1):
                self.account.ledger.offer_input(partial(_drop_input, self.tape, value))
        if (
            tape.pins[value] is OUTSIDE
            and guard.nbytes == self.entry.input_bytes
            and not self._met_input
        ):
            self._met_input = True
        elif is_new:
            self.entry.pinned_bytes += guard.nbytes

    def price(self) -> float | None:
        if self.rung <= self.lowest or self.in_backward:
            return None
        return self.profile.rungs[self.rung].price

    def step_down(self) -> None:
        rungs = self.profile.rungs
        self.rung -= 1
        going = rungs[self.rung + 1].keeps - rungs[self.rung].keeps
        self.entry.kept -= going
        if (tape := self.tape()) is not None:
            self._drop(tape, going)

    def _drop(self, tape: Tape, values: frozenset[int]) -> None:
        # A guarded one is held by somebody else too, such as autocast's cache, and may stay.
        storages = [tape.guards[value].storage for value in values if value in tape.guards]
        tape.drop(values)
        for key in storages:
            self._count_if_alive(key)

    def _count_if_alive(self, key: StorageRef) -> None:
        if (storage := key()) is not None:
            self.account.ledger.count(storage, storage.nbytes())

    def release_input(self, tape: Tape, value: int) -> None:
        guard, ledger = tape.guards[value], self.account.ledger
        tape.drop_input(value)
        self._released.add(value)
        ledger.forget(guard)
        self._count_if_alive(guard.storage)

    def backward_begins(self, tape: Tape) -> Sequence[frozenset[int]]:
        """Makes room for replay and backward, and gives the stages."""
        account, ledger, profile = self.account, self.account.ledger, self.profile
        self.in_backward = True
        account.backward_begins()
        if self.freight is not None:
            self.freight.arrive(tape)
        if not tape.calls:
            return ()
        kept, sizes = tape.optional(), self.layout.sizes
        gathered = sum(sizes[value] for value, weight in tape.weights.items() if weight.sharded)
        if tape.fetched:  # they arrive in one buffer, and are copied out of it
            account.make_room(gathered + tape.fetched_bytes)
        held = sum(sizes[value] for value in kept) - self._bytes_to_rebuild(tape) - gathered
        whole = profile.backward_peak(kept) - held
        # Below the floor, staging a block helps only where that block would set the peak.
        limit = max(account.limit, ledger.peak)
        if ledger.used + whole > limit and profile.wanted - kept and len(profile.stages) > 1:
            staged = profile.backward_peak(kept, staged=True) - held
            self.entry.staged = staged < whole and not ledger.evict(
                whole, limit, dearest=self._staging_seconds(kept) / (whole - staged)
            )
        need = profile.backward_peak(kept, self.entry.staged) - held
        if self.rung > self.lowest and not ledger.clear_out(need, limit):
            while self.rung > self.lowest:  # with nothing kept, stages have more to spare
                self.step_down()
            return self.backward_begins(tape)
        account.make_room(need)
        return profile.stages if self.entry.staged else ()

    def backward_ends(self, tape: Tape) -> None:
        """The graph stays, so go back to what forward left, and be evictable again."""
        for value in list(self._released):
            if tape.guards[value].source or tape.guards[value].fetch:
                self.release_input(tape, value)
        self.in_backward = False
        self.account.ledger.offer(self)

    def _staging_seconds(self, kept: frozenset[int]) -> float:
        graph, seconds_of = self.layout.graph, self.profile.seconds_of
        staged = sum(seconds_of(graph.program(stage, kept)) for stage in self.profile.stages)
        return staged - seconds_of(graph.program(graph.saved, kept))

    def _bytes_to_rebuild(self, tape: Tape) -> int:
        """Of the dropped inputs that this tape's replay brings back."""
        total, pending = 0, [tape]
        while pending:
            for guard in pending.pop().guards.values():
                if guard.tensor is None and guard.source:
                    total += guard.nbytes
                    if guard.source[0] not in pending:
                        pending.append(guard.source[0])
        return total


def _drop_input(reference: ReferenceType[Tape], value: int) -> None:
    tape = reference()
    if tape is None or value not in tape.guards or tape.account.in_backward:
        return
    guard = tape.guards[value]
    if guard.source is None or guard.tensor is None:
        return
    if not guard.source[0].weights_have_stayed():
        tape.account.account.manager.weights_move = True
        return
    tape.account.release_input(tape, value)
    tape.account.entry.input_dropped = True
