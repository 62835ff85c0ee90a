"""Makes one call and writes it on the tape: the one definition of what a call reads and makes."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from relight.compat import generators, groups, private, settings
from relight.compat.devices import device_of
from relight.compat.generators import Draws
from relight.compat.private import any_autocast, dispatch_modes, is_copy_on_write, transforms_active
from relight.compat.settings import Settings
from relight.errors import is_out_of_memory
from relight.ir.arguments import is_constant
from relight.ir.op import Kind, Op, wobbling
from relight.ir.ops import COLLECTIVE
from relight.ir.records import RESULT, SAVED, WRITTEN, Call, Geometry, Make, Read
from relight.replay.executor import Invocation
from relight.replay.saved import Saved
from relight.trace import collectives, races, shared_casts
from relight.trace.request import Casts, Request
from relight.trace.saves import Pending, SavingTracker
from relight.trace.tracker import MADE, PINNED, UNKNOWN, WEIGHT, Tracked
from relight.values.arming import rearm
from relight.values.kinds import (
    Positional,
    Splitter,
    Unrepeatable,
    inner_tensors,
    is_dense,
    tensors_in,
)
from relight.values.snapshots import Snapshot, before_write
from relight.values.views import geometry_of
from relight.values.weights import is_weight

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

NO_KEYWORDS: Keywords = {}
MOST_TWINS = 16
NOT_OURS = "it writes a weight, or memory that torch does not own"
CONTESTED = "another thread may draw from its generator"
_DISCRETE = "a discrete choice must not flip"

takes_pointers: set[Op] = set()  # pure calls that were seen to disarm what they read


class Outcome(NamedTuple):
    result: Any
    draws: Draws  # the generator states that it drew from
    pending: Pending  # what autograd saved


class Reading(NamedTuple):
    """What a call reads."""

    tensors: Sequence[Any]  # by place
    reads: tuple[Read, ...]
    sources: Sequence[Any]  # a `Tracked` for each read, or None for a follower's own
    views: Sequence[Geometry]  # those that the reads name


class Writer:
    def __init__(self, request: Request, device: torch.device) -> None:
        self.tracker = SavingTracker(request, device)
        self.stream = private.cuda_stream_id() if device_of(device).is_card else None
        self.pins_draws = private.backward_id() < 0 and generators.is_contested(device)
        self.settings: Settings = ()
        # While a call runs: what it has saved so far. Its results are not known yet.
        self.pending: Pending | None = None
        self.handles: list[Saved] = []  # that a line has made for the tensors that it expects
        self.packed: Any = None  # those tensors
        self.follower: Any = None  # while one is at work, the tracker lacks what its calls make

    def call(self, op: Op, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Makes and records a call that may be replayable."""
        if op.compares:
            races.steady(self.tracker, op.name, (args, kwargs))
        template, places = list(args), []
        for place, argument in enumerate(args):
            kind = type(argument)
            if kind is Tensor or kind is Parameter:
                if not is_dense(argument):
                    return self.nested_call(op, func, args, kwargs)
                template[place] = None
                places.append(place)
            elif not is_constant(argument):
                return self.nested_call(op, func, args, kwargs)
        if not places or not all(map(is_constant, kwargs.values())):
            return self.nested_call(op, func, args, kwargs)
        try:
            self.check_surroundings(op, args, args, kwargs)
            reading = self.read(args, places)
            targets = self._prepare_writes(op, args, kwargs)
        except Unrepeatable as why:
            return self.pinned_call(op, func, args, kwargs, str(why))
        outcome = self.run_on(reading, targets, op, func, args, kwargs)
        if reason := self._reason_to_pin(op, reading, outcome):
            return self.pin_afterwards(op, reason, args, outcome)
        makes = self.new_values(op, reading.reads, outcome) + self.writes(op, reading, targets)
        return self.append(op, func, template, kwargs, reading, makes, outcome)

    def nested_call(
        self, op: Op, func: Any, args: Arguments, kwargs: Keywords, opaque: bool = False
    ) -> Any:
        """Records a call with tensors in lists, keywords or wrappers, or a ruled Function."""
        is_collective, op = op.on_tape is not None, (given := op).on_tape or op
        splitter = Splitter(any_object=opaque or is_collective)
        tensors = splitter.tensors
        try:
            positional = Positional(func, splitter.split(args), splitter.split(kwargs))
            self.check_surroundings(op, () if opaque else tensors, args, kwargs)
            if splitter.has_wrappers and op.draws_by_shard:
                raise Unrepeatable("a wrapper subclass may keep a generator of its own")
            reading = self.read(tensors, range(len(tensors)), splitter.owners)
            if is_collective:
                written = list(tensors_in(list(op.written(args, kwargs))))
                targets, odd = self.prepare_any_writes(written)
            else:
                targets, odd = self._prepare_writes(op, args, kwargs), []
        except Unrepeatable as why:
            return self.pinned_call(given, func, args, kwargs, str(why))
        # Other ranks would not repeat a collective, and a DTensor's call may hide one.
        may_talk = is_collective or splitter.has_wrappers
        before = groups.count() if may_talk else 0
        outcome = self.run_on(reading, targets, op, func, args, kwargs, retry=not may_talk)
        talks = is_collective or (may_talk and groups.count() != before)
        if talks and not is_collective:
            positional.func = partial(collectives.finished, func)
            collectives.wait_for_all(outcome.result)
        if talks and not self.tracker.request.replays_collectives:
            return self.pin_afterwards(op, COLLECTIVE, tensors, outcome)
        if (reason := self._reason_to_pin(op, reading, outcome)) and not talks:
            return self.pin_afterwards(op, reason, tensors, outcome)
        for tensor in odd:
            self.tracker.lose(tensor, op.name, NOT_OURS)
        if not tensors:
            positional.name_device(outcome.result)
        makes = self.new_values(op, reading.reads, outcome) + self.writes(op, reading, targets)
        makes += (collectives.note(self.tracker, outcome.pending, targets),) if talks else ()
        template = [None] * len(tensors)
        result = self.append(op, positional, template, NO_KEYWORDS, reading, makes, outcome)
        if reason:
            self.tracker.distrust_last(op, reason)
        return result

    def pinned_call(self, op: Op, func: Any, args: Arguments, kwargs: Keywords, why: str) -> Any:
        """Makes a call that is never replayed. What it makes is pinned if anything needs it."""
        targets = list(tensors_in(list(op.written(args, kwargs))))
        tensors = list(tensors_in((args, kwargs)))
        for tensor in targets:
            self.tracker.about_to_write(tensor)
        if op.kind is Kind.COLLECTIVE:
            for tensor in tensors:
                before_write(tensor.untyped_storage())
        retry = op.kind.replayable and not targets and not _has_wrapper((args, kwargs))
        outcome = self.run(op, func, args, kwargs, retry)
        with private.without_transforms():
            return self.pin_afterwards(op, why, tensors, outcome)

    def run_on(
        self,
        reading: Reading,
        targets: Collection[Tracked],
        op: Op,
        func: Any,
        args: Arguments,
        kwargs: Keywords,
        retry: bool = True,
    ) -> Outcome:
        """Makes a call, with no snapshot sharing an input that its raw pointer would then copy."""
        shared = {
            snapshot: reading.tensors[read.place]
            for read, source in (zip(reading.reads, reading.sources, strict=True) if op.raw else ())
            if source and source.state == PINNED and source not in targets
            if (snapshot := self._sharing(source))
        }
        try:
            for snapshot in shared:
                snapshot.tensor = None
            return self.run(op, func, args, kwargs, retry and not targets)
        finally:
            for snapshot, tensor in shared.items():
                snapshot.retake(tensor)

    def run(self, op: Op, func: Any, args: Arguments, kwargs: Keywords, retry: bool) -> Outcome:
        before: Draws = ()
        while True:
            pending = self.pending = []
            try:
                if not op.draws:
                    return Outcome(func(*args, **kwargs), (), pending)
                with settings.LOCK if op.kind.replayable else nullcontext():
                    before = generators.states_of(generators.generators_for(args, kwargs))
                    return Outcome(func(*args, **kwargs), generators.moved(before), pending)
            except BaseException as error:
                if not (self.recover(error, pending) and retry):
                    raise
                generators.restore(before)
            finally:
                self.pending = None

    def recover(self, error: BaseException, pending: Pending) -> bool:
        """Tidies up after a failed call. True if it lacked memory, and some has been freed."""
        tracker = self.tracker
        if self.follower:
            self.follower.hand_over()
        tracker.save_all(pending)
        return is_out_of_memory(error) and tracker.request.out_of_memory(
            error, tracker.keep_nothing()
        )

    def new_values(self, op: Op, reads: Sequence[Read], outcome: Outcome) -> tuple[Make, ...]:
        """Numbers a call's results, and what else it has made for autograd."""
        tracker, makes = self.tracker, []
        for place, tensor in enumerate(tensors_in(outcome.result)):
            if tracker.made(tensor):
                makes.append(Make(RESULT, place, len(tracker.sizes) - 1, tensor.requires_grad))
            else:
                tracker.touch(tensor)  # `unsafe_chunk` gives aliases that are no views
        return (*makes, *self.saved_besides(op, reads, outcome.pending))

    def saved_besides(self, op: Op, reads: Sequence[Read], pending: Pending) -> tuple[Make, ...]:
        tracker, place = self.tracker, -1
        makes: tuple[Make, ...] = ()
        for index, (saved, whole) in enumerate(pending):
            known = tracker.results.get(id(whole))
            if saved is None or (known and known.result() is whole):
                place += 1
                continue
            for tensor in inner_tensors(whole):
                place += 1
                if ref(storage := tensor.untyped_storage()) in tracker.storages:
                    continue
                if op.autocasts and tensor is whole and self._is_held_cast(storage, reads):
                    tracker.tape.casts.append(whole)
                    pending[index] = None, whole
                elif not is_weight(tensor) and tracker.made(tensor):
                    makes += (Make(SAVED, place, len(tracker.sizes) - 1, tensor.requires_grad),)
        return makes

    def _is_held_cast(self, storage: UntypedStorage, reads: Sequence[Read]) -> bool:
        """Whether autocast holds this storage, judging by size: an error costs only memory."""
        tracker, twice = self.tracker, 2 * storage.nbytes()
        if tracker.request.casts is Casts.HELD:
            for _, value, _, requires_grad, _ in reversed(reads):
                if requires_grad and tracker.sizes[value] == twice:
                    return value in tracker.store.weights
        return False

    def append(
        self,
        op: Op,
        func: Any,
        template: list[Any],
        kwargs: Keywords,
        reading: Reading,
        makes: tuple[Make, ...],
        outcome: Outcome,
    ) -> Any:
        """Puts a call that has been made on the tape, and gives its result."""
        tracker, (result, draws, pending) = self.tracker, outcome
        if not makes:
            if not op.converts:  # a follower lets those pass
                tracker.breaks.add(len(tracker.calls))
            tracker.save_all(pending, result)
            return result
        given = (func.args, func.kwargs) if type(func) is Positional else (template, kwargs)
        call = Call(op.as_called(*given), reading.reads, makes)
        if op.converts and tracker.request.casts is Casts.OWN and type(result) is Tensor:
            shared_casts.note_explicit(result)
        if op.adds and races.wobbles(op, given[0], given[1], result):
            call = call._replace(op=wobbling(call.op))
        # Replay compares them by identity, and further switches do a call no harm.
        if (present := settings_for(op)) != self.settings[: len(present)]:
            self.settings = present
        tracker.written_calls.append(len(tracker.calls))
        tracker.calls.append(call)
        tracker.views += reading.views
        saves = tracker.save_all(pending, result, reading.tensors)
        invocation = Invocation(op, func, template, kwargs, self.settings, draws, saves)
        tracker.tape.invocations.append(invocation)
        if op.permutes:
            races.note_permutation(tracker, result)
        # Memory that a kernel leaves uninitialised differs between runs, and is no fault.
        audit = tracker.tape.audit
        if audit and makes[0].value not in tracker.unsure.after(tracker.calls).with_gaps:
            audit.note(call, reading.tensors, result)
        if tracker.request.labels:
            tracker.modules.append(tracker.request.locate())
        return result

    def on_own_stream(self) -> bool:
        return self.stream == private.cuda_stream_id()

    def pin_afterwards(self, op: Op, why: str, args: Any, outcome: Outcome) -> Any:
        """Pins the results of a call that has been made already, and gives them."""
        tracker, tensors = self.tracker, list(tensors_in(args))
        inputs = {tensor.untyped_storage() for tensor in tensors}
        tracker.breaks.add(len(tracker.calls))
        if op.kind is Kind.COLLECTIVE or why == COLLECTIVE:
            tracker.unreplayed_collectives += 1
        for tensor in tensors:
            tracker.check(tensor, op.name, why)
            tracker.touch(tensor)  # it may have been given an alias
        for tensor in tensors_in([outcome.result, [tensor for _, tensor in outcome.pending]]):
            if not (tensor.untyped_storage() in inputs or tracker.knows(tensor)):
                tracker.lose(tensor, op.name, why)
        tracker.save_all(outcome.pending, outcome.result)
        if op.permutes:
            races.note_permutation(tracker, outcome.result)
        return outcome.result

    def _reason_to_pin(self, op: Op, reading: Reading, outcome: Outcome) -> str:
        """Says why a call's results must be pinned, as a draw or a choice that may flip."""
        if outcome.draws and self.pins_draws:
            return CONTESTED
        tracker, result = self.tracker, outcome.result
        nbytes = sum(tensor.nbytes for tensor in tensors_in(result)) if op.discrete else 0
        is_small = op.discrete and nbytes <= tracker.request.discrete_bytes
        return _DISCRETE if is_small or races.may_flip(tracker, op, reading.reads, result) else ""

    def check_surroundings(
        self, op: Op, inputs: Sequence[Any], args: Arguments, kwargs: Keywords
    ) -> None:
        if dispatch_modes() or transforms_active() or torch.is_inference_mode_enabled():
            raise Unrepeatable("it ran under a torch mode or transform")
        if not torch.is_grad_enabled() and any_autocast() and _depends_on_cast_cache(op, inputs):
            raise Unrepeatable("without gradients, autocast's cache chooses its kernel")
        if op.autocasts and self._has_stale_cast(inputs):
            raise Unrepeatable("autocast's cache holds a weight as it was before a write")
        if self.stream is not None and not self.on_own_stream():
            raise Unrepeatable("it ran on another stream")
        if op.lags and op.lags(args, kwargs) and any(x.is_cuda for x in tensors_in((args, kwargs))):
            raise Unrepeatable("replay would not wait for its copy to the host")
        if op.pinned_if and op.pinned_if(args, kwargs):
            raise Unrepeatable(op.reason)
        if op.names_twice:
            races.check_places(self.tracker, op, args, kwargs)

    def _has_stale_cast(self, inputs: Sequence[Any]) -> bool:
        """Whether the block has written a weight that autocast had cast before."""
        tracker, weights = self.tracker, self.tracker.store.weights
        if not ((tracker.preserved or tracker.has_written_weights) and any_autocast()):
            return False
        trained = {id(each) for each in inputs if type(each) is Parameter and each.requires_grad}
        return any(
            (weight := weights.get(read.value))
            and weight.is_copy
            and id(weight.parameter) in trained
            for call in tracker.calls
            if call.op.autocasts
            for read in call.reads
        )

    def read(
        self, args: Sequence[Any], places: Sequence[int], owners: dict[int, Tensor] | None = None
    ) -> Reading:
        tracker = self.tracker
        reads: list[Read] = []
        sources: list[Tracked] = []
        views: list[Geometry] = []
        twins = MOST_TWINS * (len({id(args[place]) for place in places}) < len(places))
        for place in places:
            tensor = args[place]
            # Attention branches on `query is key`, so replay keeps both sameness and difference.
            # That only steers functions of a few arguments, and a long list must stay linear.
            for earlier, source in zip(reads[:twins], sources, strict=False):
                if args[earlier.place] is tensor:
                    reads.append(earlier._replace(place=place, twin=earlier.place))
                    sources.append(source)
                    break
            else:
                key, geometry, view = ref(tensor.untyped_storage()), geometry_of(tensor), None
                tracked, owner = tracker.storages.get(key), owners.get(place) if owners else None
                if tracked is None and owner is None and type(tensor) is Parameter:
                    tracked = tracker.read_weight(tensor, key, geometry, tensor)
                elif tracked is None or tracked.state != MADE or not is_copy_on_write(tensor):
                    tracked = tracker.read(tensor, owner)
                if geometry != tracked.geometry or tracked in sources[:MOST_TWINS]:
                    view = len(tracker.views) + len(views)
                    views.append(tracker.for_replay(tracked, geometry))
                reads.append(Read(place, tracked.value, view, tensor.requires_grad))
                sources.append(tracked)
        return Reading(args, tuple(reads), sources, views)

    def _prepare_writes(self, op: Op, args: Arguments, kwargs: Keywords) -> list[Tracked]:
        if not (op.writes or kwargs):
            return []
        wholes = list(op.written(args, kwargs))
        if any(each.layout not in (torch.strided, torch.jagged) for each in wholes):
            raise Unrepeatable("it may give a sparse tensor other parts")
        targets = [self.tracker.about_to_write(tensor) for tensor in tensors_in(wholes)]
        if None in targets:
            raise Unrepeatable(NOT_OURS)
        return [each for each in targets if each]

    def prepare_any_writes(self, tensors: list[Tensor]) -> tuple[list[Tracked], list[Tensor]]:
        """Prepares a collective's writes. Gives those that make a value, and the others."""
        tracker = self.tracker
        for tensor in tensors:
            if (tracked := tracker.check(tensor)) and tracked.state == WEIGHT:
                tracker.store.weights[tracked.value].preserve()
        found = [(tracker.about_to_write(tensor), tensor) for tensor in tensors]
        return [each for each, _ in found if each], [x for each, x in found if not each]

    def _sharing(self, tracked: Tracked) -> Snapshot | None:
        snapshot = self.tracker.store.snapshots[tracked.value] if tracked.state == PINNED else None
        return snapshot if snapshot and snapshot.shares and snapshot.tensor is not None else None

    def writes(self, op: Op, reading: Reading, targets: Collection[Tracked]) -> tuple[Make, ...]:
        """Numbers the values that a call has written, which are those that it has disarmed."""
        tracker, (args, reads, sources, _), makes = self.tracker, reading, []
        for read, source in zip(reads, sources):  # noqa: B905
            if is_copy_on_write(tensor := args[read.place]) or (source and source.state == UNKNOWN):
                continue
            if source is None:  # of a pure call
                if type(tensor) is Tensor:  # a parameter here was never armed
                    rearm(tensor)
                continue
            is_weight = source.state == WEIGHT
            if op.pure and source not in targets:
                if not is_weight or tracker.store.weights[source.value].watch:
                    takes_pointers.add(op)
                    if is_weight:
                        weight = tracker.store.weights[source.value]
                        weight.twin = None  # the pointer has parted them, if it had one
                        tracker.tape.read_raw.append(weight)
                        tracker.unshared_weights.append(weight)
                    snapshot = self._sharing(source)
                    snapshot.retake(tensor) if snapshot else rearm(tensor)
            elif source not in targets and tracker.was_only_read(tensor, source):
                continue
            elif not is_weight and tracker.written(tensor, source):
                makes.append(Make(WRITTEN, read.place, source.value, tensor.requires_grad))
        return tuple(makes)


def settings_for(op: Op) -> Settings:
    """Gives as many of the present settings as can affect `op`."""
    if op.kind is Kind.POINTWISE:
        return settings.core_settings()
    if op.kind is Kind.PRODUCT:
        return settings.core_settings() + settings.product_switches()
    return settings.all_settings()


def count_of_settings(op: Op) -> int:
    counts = {Kind.POINTWISE: settings.CORE_COUNT, Kind.PRODUCT: settings.PRODUCT_COUNT}
    return counts.get(op.kind, settings.ALL_COUNT)


def _has_wrapper(item: Any) -> bool:
    """Whether it holds a wrapper subclass, such as a DTensor, whose calls may communicate."""
    if isinstance(item, list | tuple | dict):
        return any(map(_has_wrapper, item.values() if isinstance(item, dict) else item))
    return isinstance(item, Tensor) and private.is_wrapper_subclass(item)


def _depends_on_cast_cache(op: Op, args: Sequence[Any]) -> bool:
    """Whether a cached cast, which wants a gradient even in `no_grad`, picks the kernel."""
    tensors = [each for each in args if isinstance(each, Tensor) and is_dense(each)]
    return (
        op.kind in (Kind.PRODUCT, Kind.OTHER)
        and any(each.requires_grad and each.dtype is torch.float32 for each in tensors)
        and not (op.ignores_grad and op.ignores_grad(list(map(geometry_of, tensors))))
    )
