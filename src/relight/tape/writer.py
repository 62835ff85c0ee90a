"""Makes one call and writes it on the tape. It takes any call; `script` is the fast way."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter

from relight import _torch
from relight._torch import any_autocast, dispatch_modes, is_copy_on_write, transforms_active
from relight.tape import ambient, ops
from relight.tape.arguments import (
    CollectiveWatch,
    Positional,
    Splitter,
    Unrepeatable,
    inner_tensors,
    is_constant,
    is_dense,
    tensors_in,
)
from relight.tape.arming import rearm
from relight.tape.layout import RESULT, SAVED, WRITTEN, Make, Read
from relight.tape.ops import Kind, Op
from relight.tape.replay import Call
from relight.tape.storages import GUARDED, MADE, WEIGHT, Slot, Storages, is_weight, relative
from relight.tape.tape import Host, Saved, Tape, is_out_of_memory
from relight.tape.values import before_write

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Pending = list[tuple[Saved | None, Tensor]]  # with None for what needs no settling

NO_KEYWORDS: Keywords = {}
_POINTWISE, _PRODUCT = Kind.POINTWISE, Kind.PRODUCT
_DISCRETE = "a discrete choice must not flip"
_NOT_DENSE = "it takes a tensor that is not dense"


class Writer:
    def __init__(self, host: Host, device: torch.device) -> None:
        self.storages = Storages(Tape(host, device))
        self.stream = _torch.cuda_stream_id() if device.type == "cuda" else None
        self.settings: ambient.Settings = ()
        # While a call runs: what it has saved so far. Its results are not known yet.
        self.pending: Pending | None = None

    def call(self, op: Op, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Record a call that may be replayable."""
        template, places = list(args), []
        for place, argument in enumerate(args):
            kind = type(argument)
            if kind is Tensor or kind is Parameter:
                template[place] = None
                places.append(place)
            elif not is_constant(argument):
                return self.nested_call(op, func, args, kwargs)
        if not places or not all(map(is_constant, kwargs.values())):
            return self.nested_call(op, func, args, kwargs)
        try:
            self._check_surroundings(op, args)
            self._check_order(op, args, kwargs)
            reads, slots = self.read(args, places)
            targets = self._prepare_writes(op, args, kwargs)
        except Unrepeatable as why:
            return self.pinned_call(op, func, args, kwargs, str(why))
        result, draws, pending = self.run(op, func, args, kwargs, not targets)
        if op.discrete and self._is_small(result):
            return self.pin_afterwards(op, _DISCRETE, args, result, pending)
        makes = self._effects(op, args, reads, slots, targets, result, pending)
        self._append(op, (func, template, kwargs), reads, makes, draws, pending, result)
        return result

    def nested_call(
        self, op: Op, func: Any, args: Arguments, kwargs: Keywords, opaque: bool = False
    ) -> Any:
        """The same for tensors in lists, keywords or wrappers, and for a Function with a rule."""
        splitter = Splitter(any_object=opaque)
        tensors = splitter.tensors
        try:
            positional = Positional(func, splitter.split(args), splitter.split(kwargs))
            self._check_surroundings(op, () if opaque else tensors)
            self._check_order(op, args, kwargs)
            if splitter.has_wrappers and op.name in ops.SHARDED_DRAWS:
                raise Unrepeatable("a wrapper subclass may keep a generator of its own")
            reads, slots = self.read(tensors, range(len(tensors)), splitter.owners)
            targets = self._prepare_writes(op, args, kwargs)
        except Unrepeatable as why:
            return self.pinned_call(op, func, args, kwargs, str(why))
        # A raw kernel takes mutable pointers even to read, which would copy what is guarded.
        lifted = [
            (guard, tensor)
            for tensor, slot in zip(tensors, slots, strict=True)
            if op.raw and slot not in targets and (guard := self.storages.guard_of(slot))
            if guard.shares and (op.pure or not guard.in_graph)
        ]
        try:
            for guard, _ in lifted:
                guard.tensor = None
            with CollectiveWatch() if splitter.has_wrappers else nullcontext() as watch:
                result, draws, pending = self.run(op, func, args, kwargs, not targets)
        finally:
            for guard, tensor in lifted:
                guard.retake(tensor)
        if (watch and watch.seen) or (op.discrete and self._is_small(result)):
            reason = _DISCRETE if op.discrete else ops.COLLECTIVE
            return self.pin_afterwards(op, reason, tensors, result, pending)
        if not tensors and isinstance(result, Tensor) and not result.is_cpu:
            positional.kwargs["device"] = result.device  # the default one may be another later
        makes = self._effects(op, tensors, reads, slots, targets, result, pending)
        call = positional, [None] * len(tensors), NO_KEYWORDS
        self._append(op, call, reads, makes, draws, pending, result)
        return result

    def pinned_call(self, op: Op, func: Any, args: Arguments, kwargs: Keywords, why: str) -> Any:
        """Make a call that is never replayed. What it makes is pinned if anything needs it."""
        targets = list(tensors_in(list(ops.declared_writes(op, args, kwargs))))
        tensors = list(tensors_in((args, kwargs)))
        for tensor in targets:
            self.storages.about_to_write(tensor)
        if op.kind is Kind.COLLECTIVE:
            for tensor in tensors:
                before_write(tensor.untyped_storage())
        retry = op.kind not in (Kind.COLLECTIVE, Kind.BACKWARD) and not targets
        result, _, pending = self.run(op, func, args, kwargs, retry)
        return self.pin_afterwards(op, why, tensors, result, pending)

    def finish_call(
        self, op: Op, call: Call, reads: list[Read], result: Any, pending: Pending
    ) -> Any:
        """Take over a pure call that `script.follow` has made, whose results are not the usual."""
        makes = self._new_values(result, pending)
        if fingerprints := self.storages.tape.fingerprints:
            fingerprints.note((op, tuple(reads), tuple(makes)), (), result)
        self._append(op, call[:3], reads, makes, call[4], pending, result)
        return result

    def pin_afterwards(self, op: Op, why: str, args: Any, result: Any, pending: Pending) -> Any:
        """Give up on replaying a call that has been made. Gives its result."""
        storages, cause, tensors = self.storages, (op.name, why), list(tensors_in(args))
        inputs = {tensor.untyped_storage() for tensor in tensors}
        for tensor in tensors:
            storages.check(tensor, cause)
            storages.touch(tensor)  # it may have been given an alias
        for tensor in tensors_in([result, [tensor for _, tensor in pending]]):
            if not (tensor.untyped_storage() in inputs or storages.knows(tensor)):
                storages.lose(tensor, cause)
        for saved, tensor in pending:
            storages.settle(saved, tensor, result)
        return result

    def recover(self, error: BaseException, pending: Pending) -> bool:
        """Tidy up after a call that failed. Whether it lacked memory, and some has been freed."""
        for saved, tensor in pending:
            self.storages.settle(saved, tensor)
        if not is_out_of_memory(error):
            return False
        tape = self.storages.tape
        freed = bool(tape.kept)
        tape.kept.clear()
        self.storages.keeps = frozenset()
        return tape.host.out_of_memory(error, freed)

    def on_own_stream(self) -> bool:
        return self.stream == _torch.cuda_stream_id()

    def _is_small(self, result: Any) -> bool:
        nbytes = sum(tensor.nbytes for tensor in tensors_in(result))
        return nbytes <= self.storages.tape.host.discrete_bytes

    def _check_surroundings(self, op: Op, args: Sequence[Any]) -> None:
        if dispatch_modes() or transforms_active() or torch.is_inference_mode_enabled():
            raise Unrepeatable("it ran under a torch mode or transform")
        if not torch.is_grad_enabled() and any_autocast() and _depends_on_cast_cache(op, args):
            raise Unrepeatable("without gradients, autocast's cache chooses its kernel")
        if self.stream is not None and not self.on_own_stream():
            raise Unrepeatable("it ran on another stream")

    def _check_order(self, op: Op, args: Arguments, kwargs: Keywords) -> None:
        if op.races and ops.may_race(list(tensors_in((args, kwargs)))) and op.races(args, kwargs):
            raise Unrepeatable("its threads may write one place in any order")

    def read(
        self, args: Sequence[Any], places: Sequence[int], owners: dict[int, Tensor] | None = None
    ) -> tuple[list[Read], list[Slot]]:
        storages = self.storages
        reads: list[Read] = []
        slots: list[Slot] = []
        first_place: dict[int, int] = {}
        for place in places:
            tensor = args[place]
            try:
                slot = storages.slots.get(ref(tensor.untyped_storage()))
                shape: Any = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
            except RuntimeError:
                raise Unrepeatable(_NOT_DENSE) from None
            if tensor.is_conj() or tensor.is_neg() or (slot is None and tensor.is_quantized):
                raise Unrepeatable(_NOT_DENSE)
            if slot is None or slot.state != MADE or not is_copy_on_write(tensor):
                if reads and (twin := _twin(args, reads, tensor)) is not None:
                    slot = slots[[read[0] for read in reads].index(twin)]
                else:
                    slot = storages.read(tensor, owners.get(place) if owners else None)
            value = slot.value
            # Attention branches on `query is key`, so replay keeps both sameness and difference.
            first = first_place.setdefault(value, place)
            if first == place and shape == slot.geometry:
                shape = None
            elif first != place and (twin := _twin(args, reads, tensor)) is not None:
                shape = twin
            elif slot.state == WEIGHT and (weight := storages.tape.weights[value]).sharded:
                shape = relative(shape, weight.parameter)
            reads.append((place, value, shape, tensor.requires_grad))
            slots.append(slot)
        return reads, slots

    def _prepare_writes(self, op: Op, args: Arguments, kwargs: Keywords) -> list[Slot]:
        if not (op.writes or kwargs):
            return []
        tensors = tensors_in(list(ops.declared_writes(op, args, kwargs)))
        slots = [self.storages.about_to_write(tensor) for tensor in tensors]
        if None in slots:
            raise Unrepeatable("it writes a weight, or memory that torch does not own")
        return [slot for slot in slots if slot]

    def run(
        self,
        op: Op,
        func: Any,
        args: Arguments,
        kwargs: Keywords,
        retry: bool,
    ) -> tuple[Any, ambient.Draws, Pending]:
        """Make the call: its result, the generator states that it drew from, and what it saved."""
        before: ambient.Draws = ()
        while True:
            pending = self.pending = []
            try:
                if not op.draws:
                    return func(*args, **kwargs), (), pending
                with ambient.LOCK if op.kind.replayable else nullcontext():
                    before = ambient.states_of(ambient.generators_for(args, kwargs))
                    return func(*args, **kwargs), ambient.moved(before), pending
            except BaseException as error:
                if not (self.recover(error, pending) and retry):
                    raise
                ambient.restore(before)
            finally:
                self.pending = None

    def _new_values(self, result: Any, pending: Pending) -> list[Make]:
        """A call's results, and what it saved besides."""
        makes: list[Make] = []
        for place, tensor in enumerate(tensors_in(result)):
            if not self.note(RESULT, place, tensor, makes):
                self.storages.touch(tensor)  # `unsafe_chunk` gives aliases that are no views
        dense = [inner for _, tensor in pending for inner in inner_tensors(tensor)]
        for place, tensor in enumerate(dense):
            if not is_weight(tensor):
                self.note(SAVED, place, tensor, makes)
        return makes

    def _effects(
        self,
        op: Op,
        args: Sequence[Any],
        reads: list[Read],
        slots: list[Slot],
        targets: Collection[Slot],
        result: Any,
        pending: Pending,
    ) -> list[Make]:
        """The values that a call has made: its results, what it saved, and what it wrote."""
        storages, makes = self.storages, self._new_values(result, pending)
        for (place, _, _, _), slot in zip(reads, slots):  # noqa: B905
            if slot.state <= GUARDED and not is_copy_on_write(tensor := args[place]):
                if op.pure and slot not in targets:
                    ops.takes_pointers.add(op)
                    if (guard := storages.guard_of(slot)) and guard.shares:
                        guard.retake(tensor)
                    rearm(tensor)
                elif storages.made(tensor, tensor.untyped_storage(), slot):
                    makes.append((WRITTEN, place, slot.value, slot.geometry, tensor.requires_grad))
            elif slot.state == WEIGHT and op.pure and not is_copy_on_write(args[place]):
                if not storages.tape.weights[slot.value].watch:
                    continue
                storages.tape.reads_raw = True
                ops.takes_pointers.add(op)
                rearm(args[place])  # it was armed when this call read it
        if makes and (fingerprints := storages.tape.fingerprints):
            fingerprints.note((op, tuple(reads), tuple(makes)), args, result)
        return makes

    def note(self, origin: int, place: int, tensor: Tensor, makes: list[Make]) -> Slot | None:
        """Adds `tensor` to `makes` if its storage is new, and gives its slot then."""
        storages, storage = self.storages, tensor.untyped_storage()
        if ref(storage) in storages.slots or not (slot := storages.made(tensor, storage)):
            return None
        makes.append((origin, place, slot.value, slot.geometry, tensor.requires_grad))
        return slot

    def _append(
        self,
        op: Op,
        call: tuple[Callable[..., Any], list[Any], Keywords],
        reads: list[Read],
        makes: list[Make],
        draws: ambient.Draws,
        pending: Pending,
        result: Any,
    ) -> None:
        storages = self.storages
        if makes:
            if op.kind is _POINTWISE:
                settings = ambient.core_settings()
            elif op.kind is _PRODUCT:
                settings = ambient.core_settings() + ambient.product_switches()
            else:
                settings = ambient.all_settings()
            if settings != self.settings:
                self.settings = settings
            storages.wiring.append((op, tuple(reads), tuple(makes)))
            storages.tape.calls.append((*call, self.settings, draws, len(pending)))
            if storages.tape.host.labels:
                storages.tape.places.append(storages.tape.host.locate())
        for saved, tensor in pending:
            storages.settle(saved, tensor, result)


def _depends_on_cast_cache(op: Op, args: Sequence[Any]) -> bool:
    """A cached cast requires a gradient even in `no_grad`, and replay runs without the cache."""
    tensors = [each for each in args if isinstance(each, Tensor) and is_dense(each)]
    return (
        op.kind in (_PRODUCT, Kind.OTHER)
        and any(each.requires_grad and each.dtype is torch.float32 for each in tensors)
        and not (op.ignores_grad and op.ignores_grad([(t.shape, t.stride()) for t in tensors]))
    )


def _twin(args: Sequence[Any], reads: list[Read], tensor: Tensor) -> int | None:
    # Identity only steers functions of a few arguments, and a long list must stay linear.
    for read in reads[:16]:
        if args[read[0]] is tensor:
            return read[0]
    return None
