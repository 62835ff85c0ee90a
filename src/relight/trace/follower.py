"""The fast way to record: each call is checked against one line of the trace that is expected.

A line checks what decides the wiring: the function and its options, which value each tensor holds,
that nobody has written it, what autograd saves, and the settings. Shapes, views and numbers are
captured. While those are all as in the example, so are the results', which are then not even read.

The tracker is not told of the values that lines make. Most are dead before it could care, and it
adopts the others when the block ends or leaves its trace. The writer goes on from there.
"""

from collections.abc import Callable
from typing import Any
from weakref import ReferenceType, ref

import torch
from torch import Tensor, UntypedStorage

from relight.compat.devices import device_of
from relight.compat.private import (
    is_copy_on_write,
    storage_address,
    storage_users,
    version_counter,
)
from relight.ir.arguments import is_constant
from relight.ir.op import Op
from relight.ir.records import RESULT, Call, Geometry, SavedAs
from relight.replay.executor import Invocation
from relight.replay.saved import Saved
from relight.trace.guide import Example
from relight.trace.lines import MISS, Line, Segment, may_write
from relight.trace.saves import Pending
from relight.trace.tracker import MADE, WEIGHT, Tracked
from relight.trace.writer import (
    CONTESTED,
    NO_KEYWORDS,
    Arguments,
    Keywords,
    Outcome,
    Reading,
    Writer,
)
from relight.values import arming
from relight.values.arming import StorageRef
from relight.values.kinds import Positional, Splitter, Unrepeatable, is_dense
from relight.values.store import SavedStorage
from relight.values.views import geometry_of
from relight.values.weights import Weight, is_weight

IDLE = Line(None, None, None, None, -1, 0, 0, 0)


class Follower:
    """Records one run of a block by its lines, which read and write these attributes."""

    def __init__(self, writer: Writer, example: Example) -> None:
        tracker, layout = writer.tracker, example.layout
        self.writer, self.tracker, self.tape, self.line = writer, tracker, tracker.tape, IDLE
        self._guide, self._calls = example.guide, layout.calls
        self.missed: int | None = None  # the place of the first call that its line did not take
        self.is_new = self.is_opaque = False
        # The example's figures, until this run's take their place.
        self.sizes, self.geometries = list(layout.sizes), list(layout.geometries)
        self.views, self.invocations = list(layout.views), list(example.invocations)
        self.saved_views = tracker.saved_views = dict(example.saved_views)
        self.tracked, self.saved_inputs = tracker.storages, tracker.saved_inputs
        self.casts, self.held_casts = tracker.request.casts, tracker.tape.casts
        self.trusts_weights = tracker.request.trusts_weights
        self.shares = device_of(tracker.tape.device).is_on_default_stream()
        self.sums = not self.shares

    def begin(self) -> bool:
        """Starts following the segment that begins at the next call. False if there is none."""
        tracker = self.tracker
        if (segment := self._guide.segment_at(len(tracker.calls))) is None:
            return False
        line = segment.lines[0]
        if (len(tracker.sizes), len(tracker.views)) != (line.values, line.views):
            return False
        self._segment: Segment = segment
        self.line, self.keeps, self.writer.follower = line, tracker.keeps or (), self
        # By value. An entry counts once the line that makes the value is done.
        self.tensors: dict[int, ReferenceType[Tensor]] = {}
        self.versions: dict[int, int] = {}
        self.storages: dict[int, StorageRef] = {}  # of those that are viewed or saved
        self.cells: dict[int, SavedStorage] = {}
        self.weights: dict[int, Weight] = {}
        return True

    # Before the call.

    def takes_numbers(self, place: int, args: Arguments, kwargs: Keywords | None) -> bool:
        """Whether the call differs from the example only in numbers, which are then noted."""
        old, kwargs = self.invocations[place], kwargs or NO_KEYWORDS
        template = [
            None if known is None else new for new, known in zip(args, old.args, strict=True)
        ]
        given = [*template, *[kwargs.get(key) for key in old.kwargs]]
        known = [*old.args, *old.kwargs.values()]
        if list(map(type, given)) != list(map(type, known)) or not all(map(is_constant, given)):
            return False
        self.is_new |= given != known
        self.invocations[place] = old._replace(args=template, kwargs=kwargs)
        return True

    def split(self, func: Any, args: Arguments, kwargs: Keywords) -> tuple[Any, list[Tensor]]:
        splitter = Splitter(any_object=self.is_opaque)
        try:
            positional = Positional(func, splitter.split(args), splitter.split(kwargs))
        except Unrepeatable:
            return None, []
        return None if splitter.has_parts or may_write(kwargs) else positional, splitter.tensors

    def is_repeatable(self, op: Op, inputs: Any, args: Arguments, kwargs: Keywords | None) -> bool:
        try:
            inputs = () if self.is_opaque else inputs
            self.writer.check_surroundings(op, inputs, args, kwargs or NO_KEYWORDS)
        except Unrepeatable:
            return False
        return True

    def holds(
        self, tensor: Any, value: int, view: int | None, dtype: torch.dtype, requires_grad: bool
    ) -> bool:
        """Whether `tensor` is a view of a value that a line has made."""
        key = self.storages.get(value)
        if key is None or type(tensor) is not Tensor or tensor.requires_grad is not requires_grad:
            return False
        try:
            if (
                tensor.untyped_storage() is not key()
                or not is_copy_on_write(tensor)
                or tensor.is_neg()
            ):
                return False
            found = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        except RuntimeError:
            return False
        if found == (self.geometries[value] if view is None else self.views[view]):
            return True
        return view is not None and self._takes_view(Geometry(*found), view, dtype)

    def _takes_view(self, geometry: Geometry, view: int, dtype: torch.dtype) -> bool:
        if geometry.dtype is dtype:
            self.views[view], self.is_new = geometry, True
        return geometry.dtype is dtype

    def looks_up(
        self,
        tensor: Any,
        value: int,
        view: int | None,
        dtype: torch.dtype,
        requires_grad: bool,
        numbered: int,
    ) -> Tracked | None:
        """Finds the tracker's record of `tensor`, or gives None if it holds another value."""
        if not isinstance(tensor, Tensor):
            return None
        if tensor.dtype is not dtype or tensor.requires_grad is not requires_grad:
            return None
        tracker = self.tracker
        self._number_up_to(numbered)
        tracked, geometry = tracker.look_up(tensor)
        if (
            tracked.value != value
            or geometry is None
            or (view is None and geometry != tracked.geometry)
        ):
            self.miss()  # a number may be taken that a line would give again
            return None
        self.sizes[value] = tracker.sizes[value]
        if tracker.geometries[value] != self.geometries[value]:
            self.geometries[value], self.is_new = tracker.geometries[value], True
        if (
            view is not None
            and (geometry := tracker.for_replay(tracked, geometry)) != self.views[view]
        ):
            self.views[view], self.is_new = geometry, True
        return tracked

    def _number_up_to(self, count: int) -> None:
        tracker = self.tracker
        if (known := len(tracker.sizes)) < count:
            tracker.sizes += self.sizes[known:count]
            tracker.geometries += self.geometries[known:count]

    def takes_weight(self, weight: Tensor, value: int) -> bool:
        geometry = geometry_of(weight)._replace(offset=0)
        if geometry.dtype is not self.geometries[value].dtype:
            return False
        if geometry != self.geometries[value]:
            self.geometries[value], self.sizes[value], self.is_new = geometry, weight.nbytes, True
        return True

    # After a simple call, which is made again by the writer if anything is amiss.

    def has_failed(self, error: BaseException) -> Any:
        if not self.writer.recover(error, self._packed()):
            raise error
        return MISS

    def _packed(self) -> Pending:
        """Abandons the present call, and gives what it saved beyond the line's own handles."""
        writer = self.writer
        pending, writer.pending, writer.handles, writer.packed = writer.pending, None, [], None
        return pending or []

    def gives_up(self, args: Arguments) -> Any:
        op, reads, _ = self._calls[self.line.place]
        self._packed()
        self.miss(with_reads=True)
        sources = [self.tracked.get(ref(args[read.place].untyped_storage())) for read in reads]
        self.writer.writes(op, Reading(args, reads, sources, ()), ())  # it may have taken pointers
        return MISS

    def captures(self, result: Tensor, value: int, given: Tensor | None = None) -> bool:
        """Notes the shape of `result` as that of `value`. False if it is a view of `given`."""
        try:
            geometry, nbytes = geometry_of(result), result.untyped_storage().nbytes()
        except RuntimeError:
            return False
        if geometry != self.geometries[value]:
            self.geometries[value], self.is_new = geometry, True
        self.sizes[value] = nbytes
        return given is None or storage_address(given) != storage_address(result)

    def captures_saved(self, tensor: Tensor, key: tuple[int, int]) -> None:
        self.saved_views[key] = geometry_of(tensor)

    def takes(self, tensor: Any, value: int) -> bool:
        """Arms `tensor` and notes it as `value`. False if it is not a new, dense tensor."""
        is_new = (
            type(tensor) is Tensor
            and is_dense(tensor)
            and tensor.dtype is self.geometries[value].dtype
            and not is_copy_on_write(tensor)
            and ref(tensor.untyped_storage()) not in self.tracked
            and not is_weight(tensor)
        )
        if not (is_new and self.captures(tensor, value) and arming.arm(tensor)):
            return False
        self.tensors[value], self.versions[value] = ref(tensor), tensor._version
        self.storages[value] = ref(tensor.untyped_storage())
        return True

    def keep(self, value: int, tensor: Tensor) -> None:
        self.tracker.keep(value, tensor, self.sizes[value])

    def saves_slowly(self, saved: Saved, tensor: Tensor, result: Any) -> None:
        tracker, place = self.tracker, self.line.place
        tracker.calls += self._calls[len(tracker.calls) : place + 1]
        self._number_up_to(self._following().values)
        tracker.save(saved, tensor, result)

    def stay_in_step(self) -> None:
        """Hands over to the writer if saving a weight has used up a number of the next line."""
        if len(self.tracker.sizes) > self.line.values:
            self.hand_over()

    def _following(self) -> Line:
        return self._segment.lines[self.line.place + 1 - self._segment.places.start]

    # Any other call.

    def makes_call(
        self,
        known: Invocation,
        reading: Reading,
        positional: Positional | None,
        func: Any,
        args: Arguments,
        kwargs: Keywords | None,
    ) -> Any:
        writer, op, line = self.writer, known.op, self.line
        call, views = self._calls[line.place], self.views[line.views : self._following().views]
        outcome = result, draws, pending = writer.run_on(reading, (), op, func, args, kwargs or {})
        if positional is None:
            invocation = self.invocations[line.place]._replace(draws=draws)
        else:
            if not call.reads:
                positional.name_device(result)
            invocation = Invocation(op, positional, *known[2:5], draws, known.saves)
        is_unwritten = all(is_copy_on_write(reading.tensors[read.place]) for read in call.reads)
        if not is_unwritten and op.pure and writer.follower:
            is_unwritten = not writer.writes(op, reading, ())
        if not (
            writer.follower  # or it has handed over, for lack of memory
            and is_unwritten
            and not (draws and writer.pins_draws)
            and self._takes_results(call, result)
            and (saved := self._takes_saved(call, known, outcome)) is not None
        ):
            return self._deviates(invocation, reading._replace(views=views), outcome)
        self.invocations[line.place] = invocation
        for make in call.makes:
            if make.value in self.keeps:
                self.keep(make.value, self.tensors[make.value]())  # type: ignore[arg-type]
        self._save(pending, saved, result)
        self.line = self._following()
        self.stay_in_step()
        return result

    def _takes_results(self, call: Call, result: Any) -> bool:
        results = result if isinstance(result, (tuple, list)) else (result,)
        tensors = [each for each in results if each is not None]
        makes = [make for make in call.makes if make.origin is RESULT]
        return len(tensors) == len(makes) and all(
            make.place == place
            and self.takes(x, make.value)
            and x.requires_grad is make.requires_grad
            for place, (x, make) in enumerate(zip(tensors, makes, strict=True))
        )

    def _takes_saved(
        self, call: Call, known: Invocation, outcome: Outcome
    ) -> list[int | None] | None:
        """Gives the value of each tensor that the call has saved, or None if any is amiss."""
        if len(outcome.pending) != len(known.saves):
            return None
        values: list[int | None] = []
        for (saved, tensor), (how, which) in zip(outcome.pending, known.saves, strict=True):
            if how is SavedAs.ARGUMENT:
                which = next(read.value for read in call.reads if read.place == which)
            elif how is SavedAs.RESULT:
                which = call.makes[0].value
            elif how is not SavedAs.VIEW:
                which = -1
            is_due = which not in self.tensors and any(each.value == which for each in call.makes)
            if is_due and not (saved and self.takes(tensor, which)):
                return None
            if which in self.tensors and not (saved and self._lies_in(tensor, which)):
                return None
            values.append(which if which in self.tensors else None)
        return values

    def _lies_in(self, tensor: Tensor, value: int) -> bool:
        key = self.storages.get(value)
        return key is not None and is_dense(tensor) and tensor.untyped_storage() is key()

    def _save(self, pending: Pending, values: list[int | None], result: Any) -> None:
        for (saved, tensor), value in zip(pending, values, strict=True):
            if saved is not None and value is None:
                self.saves_slowly(saved, tensor, result)
            elif saved is not None and value is not None:
                cell = self.cells.get(value) or self.cells.setdefault(value, SavedStorage())
                cell.value = value
                saved.storage, saved.counter, saved.geometry = cell, None, geometry_of(tensor)
                if tensor is not result:
                    self.saved_inputs.append((ref(tensor), saved))

    def _deviates(self, call: Invocation, reading: Reading, outcome: Outcome) -> Any:
        """Records, by the writer, a call that matched its line and then made something else."""
        self.miss(with_reads=True)
        tensors = [reading.tensors[read.place] for read in reading.reads]
        sources = [
            known or self.tracked[ref(tensor.untyped_storage())]
            for known, tensor in zip(reading.sources, tensors, strict=True)
        ]
        writer, reading = self.writer, reading._replace(sources=sources)
        if outcome.draws and writer.pins_draws:
            return writer.pin_afterwards(call.op, CONTESTED, tensors, outcome)
        makes = writer.new_values(call.op, reading.reads, outcome)
        makes += writer.writes(call.op, reading, ())
        return writer.append(*call[:4], reading, makes, outcome)

    # The end of a segment.

    def miss(self, with_reads: bool = False) -> None:
        if self.line.op is not None and self.missed is None:
            self.missed = self.line.place
        if with_reads and self.writer.follower:
            first = self._calls[self.line.place].makes[0].value
            # A weight whose cast was to stand in for it is the writer's to number.
            given = range(len(self.tracker.sizes), first)
            unread = [x for x in given if x >= self.line.values and x not in self.weights]
            self._number_up_to(min(unread, default=first))
        self.hand_over()

    def hand_over(self, is_last: bool = False) -> None:
        """Gives the tracker all that it would know, had the writer written these calls."""
        if self.writer.follower is None:
            return
        tracker, line, segment = self.tracker, self.line, self._segment
        self.line, self.writer.follower = IDLE, None
        tracker.calls += self._calls[len(tracker.calls) : line.place]
        self.tape.invocations += self.invocations[segment.places.start : line.place]
        tracker.views += self.views[len(tracker.views) : line.views]
        tracker.followed_saves += segment.saves[: line.saves]
        tracker.has_new_figures |= self.is_new
        self._number_up_to(line.values)
        for value, weight in self.weights.items():
            if value < len(tracker.sizes):
                tracker.store.add_weight(value, weight)
                if weight.twin is not None:
                    self.tape.twinned.append(weight)
                if not (is_last or weight.is_copy):
                    geometry = geometry_of(weight.tensor)  # type: ignore[arg-type]
                    self.tracked.setdefault(weight.storage, Tracked(WEIGHT, value, geometry))
        self._adopt_the_living(line.values, is_last)
        tracker.store.add_all_saved(self.cells)
        self.weights = self.cells = self.tensors = self.storages = {}  # type: ignore[assignment]

    def _adopt_the_living(self, count: int, is_last: bool) -> None:
        tensors, storages, kept = self.tensors, self.storages, self.tracker.store.kept
        living = {value: found for value, key in storages.items() if (found := key()) is not None}
        for value in tensors.keys() - storages.keys():
            tensor = kept[value] if value in kept else tensors[value]()
            # After `set_`, it lies in a storage that is not this value's.
            if tensor is not None and tensor._version == self.versions.get(value, 0):
                living[value] = tensor.untyped_storage()
            elif value in kept:
                living[value] = kept[value].untyped_storage()
        for value, storage in living.items():
            is_done = is_last and value in kept and storage_users(storage) == 1
            is_done = is_done and is_copy_on_write(kept[value]) and ref(storage) not in self.tracked
            if value < count and not is_done:
                self._adopt(value, storage, tensors[value])

    def _adopt(self, value: int, storage: UntypedStorage, result: Callable[[], Any]) -> None:
        tracker, key, tensor = self.tracker, ref(storage), result()
        if key in self.tracked:  # it came where the trace has something from outside
            tracker.overwritten.add(value)  # or it may have been, and is armed anew
            tracker.store.drop([value])
            if (cell := self.cells.get(value)) is not None:
                cell.counter = None if tensor is None else version_counter(tensor)
                cell.empty(key)
            return
        tracked = self.tracked[key] = Tracked(MADE, value, self.geometries[value])
        tracked.saved, tracked.result = self.cells.pop(value, None), result
        tracked.version, tracker.adopted[value] = self.versions.get(value, 0), tracked
        if tensor is not None:
            tracker.results[id(tensor)] = tracked
