"""Records a kernel that has no rule: a Function of raw code, a custom operator, a compiled region.

Such a call is replayed whole, and checked on every step. Forward looks at what it writes, at the
Python state that it can reach, and at whether it talks to other ranks. Replay compares all that it
makes. Now and then a trial shows that it repeats at all.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from relight.compat import allocations, groups, private
from relight.errors import is_out_of_memory, warn
from relight.ir.arguments import CONSTANT_TYPES
from relight.ir.op import Argument, Op, wobbling
from relight.ir.ops import COLLECTIVE
from relight.replay.foreign import Replay, made_by
from relight.replay.trial import Likeness, Trial, likeness_of
from relight.trace import collectives, races
from relight.trace.kernels import OTHER_RESULTS, Kernel
from relight.trace.tracker import MADE, UNKNOWN, WEIGHT
from relight.trace.writer import CONTESTED, NO_KEYWORDS, NOT_OURS, Arguments, Keywords, Writer
from relight.values import checks
from relight.values.digests import Digest, checksum_of, differ
from relight.values.kinds import (
    Positional,
    Splitter,
    Unrepeatable,
    is_dense,
    storages_in,
    tensors_in,
)
from relight.values.reachable import State
from relight.values.weights import is_weight

_MOST_REACHED = 32  # tensors
_LARGEST_STATE = 2**16  # bytes of a weight that is looked at on every call, and not just in audits
_STILL_RUNNING = "its collective may still be running"
_FAILED_TRIAL = (
    "{name} gave other results in a trial, so what it makes is pinned. If it has state that "
    "relight cannot reach, such as a C extension's generator, the trial has moved that on, and "
    "from here on this run differs from one without relight."
)


def call(
    writer: Writer, kernel: Kernel, op: Op, func: Any, args: Arguments, kwargs: Keywords
) -> Any:
    """Makes the call, and puts it on the tape. `op` is what it is known as if it is pinned."""
    try:
        if kernel.is_given_up:
            raise Unrepeatable(kernel.failure)
        checked = _Call(writer, kernel, op, func, args, kwargs)
    except Unrepeatable as why:
        return writer.pinned_call(op, func, args, kwargs, str(why))
    return checked.make()


class _Call:
    """Makes one call of a kernel with no rule in forward, and prepares the checks of its replay.

    It may turn out to communicate. So what could differ between ranks only pins its results, and
    never keeps it off the tape.
    """

    def __init__(
        self, writer: Writer, kernel: Kernel, op: Op, func: Any, args: Arguments, kwargs: Keywords
    ) -> None:
        tracker = self._tracker = writer.tracker
        self._writer, self._kernel, self._given = writer, kernel, (func, args, kwargs)
        self._why = kernel.failure  # its results are pinned
        writer.check_surroundings(op, (), args, kwargs)
        # An operator's objects live in C++, where nothing can be put back.
        splitter = self._splitter = Splitter(any_object=not op.is_foreign)
        positional = Positional(func, splitter.split(args), splitter.split(kwargs))
        own = self._own = len(tensors := splitter.tensors)
        if allocations.observer() is None:
            self._pin("this torch does not show what it allocates")
        self._way = way = kernel.way(tensors, args)
        way.calls += 1
        self._is_audited = checks.is_due(way.calls) or not way.has_passed
        reached = self._look_at_state()
        self._replay = Replay(kernel.name, positional, self._states, reached)
        tensors += reached
        races.steady(tracker, kernel.name, tensors)
        self._reading = writer.read(tensors, range(len(tensors)), splitter.owners)
        declared = set(map(id, tensors_in(list(op.written(args, kwargs)))))
        way.writes.update(at for at, tensor in enumerate(tensors[:own]) if id(tensor) in declared)
        self._written = self._replay.written = sorted(way.writes)
        self._targets, self._odd = writer.prepare_any_writes([tensors[at] for at in self._written])
        self._device = tensors[0].device if tensors else tracker.tape.device

    def _pin(self, why: str) -> None:
        self._why = self._why or why

    def _look_at_state(self) -> list[Tensor]:
        """Notes the kernel's Python state. Gives the tensors in it that replay must bring."""
        tensors, kernel = self._splitter.tensors, self._kernel
        hung = [(x, each) for x in tensors for each in vars(x).values()]
        objects = self._objects = self._splitter.objects + [
            each for x, each in hung if not (is_weight(x) or type(each) in CONSTANT_TYPES)
        ]
        state = (self._is_audited and kernel.state_of_library(objects)) or kernel.state(objects)
        self._states = [state, State([]).with_generators(of_torch=False)]
        # Weights are too large to bring, so it must only leave those alone.
        self._watched = [each for each in state.tensors if is_weight(each)]
        self._watched += [each for x, each in hung if is_weight(x) and isinstance(each, Tensor)]
        reached = [each for each in state.tensors if not is_weight(each)]
        if not state.can_mend or len(reached) > _MOST_REACHED:
            self._pin("it has state that cannot be put back")
        elif any(each.grad_fn or each.is_inference() or not is_dense(each) for each in reached):
            self._pin("it reaches tensors that are not among its arguments")
        else:
            return reached
        return []

    def make(self) -> Any:
        writer, tracker, way, reading = self._writer, self._tracker, self._way, self._reading
        func, args, kwargs = self._given
        blank = tracker.unsure.after(tracker.calls).blank  # the buffers that it is given to fill
        self._replay.blank = [at for at in self._written if reading.reads[at].value in blank]
        before, trial = self._checksums(), None
        if self._is_audited and not self._why:
            allocations.know_new_operators()
            written = [reading.tensors[place] for place in self._written]
            trial = Trial(reading.tensors, written, self._splitter.generators)
        count, unnumbered = groups.count(), allocations.collectives_seen()
        known_writes = len(self._written)
        run = partial(self._replay.buffers.noting, self._kernel.watched, func)
        outcome = writer.run(way.op, run, args, kwargs, retry=False)
        if outcome.draws and writer.pins_draws:
            self._pin(CONTESTED)
        talks = self._replay.talks = groups.count() != count
        if not talks and allocations.collectives_seen() != unnumbered:
            self._kernel.failure = self._why = COLLECTIVE
        if talks:
            self._kernel.talks = True
            collectives.wait_for_all(outcome.result)
            if not tracker.request.replays_collectives:
                return writer.pin_afterwards(way.op, COLLECTIVE, reading.tensors, outcome)
        self._look_for_effects(talks, outcome.result)
        is_suspect = self._find_writes(before, outcome.result)
        saved = [tensor for _, tensor in outcome.pending]
        made = made_by(outcome.result, [reading.tensors[at] for at in self._written], saved)
        makes = writer.new_values(way.op, reading.reads, outcome)
        if talks or self._device.type == "meta":
            way.has_passed = True  # other ranks would not make a trial
        elif len(self._written) > known_writes and self._is_audited:
            way.has_passed, tracker.tape.has_new_kernel = False, True
        elif self._is_audited:
            may_try = not self._why and (makes or self._written) and self._owns(outcome.result)
            way.has_passed = bool(trial and may_try and self._try(trial, made))
        if not way.has_passed:
            self._pin("it has had no trial")
            tracker.tape.has_new_kernel |= way.calls == 1
        if talks or not self._why:
            self._expect(made, before)
        makes += writer.writes(way.op, reading, self._targets)
        if is_suspect:
            tracker.tape.findings.suspects |= {each.value for each in makes[:1]}
        makes += (collectives.note(tracker, outcome.pending, self._targets),) if talks else ()
        # The executor gives a collective that writes copies of all its arguments.
        op = replace(way.op, writes=(Argument(0),)) if talks and self._odd else way.op
        again = Positional(self._replay, Splitter().split(tuple(reading.tensors)), {})
        template = [None] * len(reading.tensors)
        result = writer.append(op, again, template, NO_KEYWORDS, reading, makes, outcome)
        if self._why and makes:
            tracker.distrust_last(op, self._why)
        return result

    def _checksums(self) -> dict[int, Any]:
        """Takes checksums of the kernel's inputs, since its raw pointers end their arming."""
        tensors, sources = self._reading.tensors, self._reading.sources
        self._watched = list(tensors_in(self._watched))
        if not checks.can_read(
            self._device
        ):  # a copy spares waiting to learn whether it is written
            for tensor, source in zip(tensors, sources, strict=True):
                if source.state == WEIGHT and tensor.untyped_storage().nbytes() <= _LARGEST_STATE:
                    self._tracker.store.weights[source.value].preserve()
        return {
            place: checksum_of(tensor)
            for place, tensor in enumerate((*tensors, *self._watched))
            if (place < len(sources) and sources[place].state != WEIGHT)
            or self._is_audited
            or tensor.nbytes <= _LARGEST_STATE
        }

    def _find_writes(self, before: dict[int, Any], result: Any) -> bool:
        """Notes which tensors the kernel has written. True if some answer comes in backward."""
        (given, _, sources, _), tracker, kernel = self._reading, self._tracker, self._kernel
        tensors, is_suspect = (*given, *self._watched), False
        may_wait = not (self._is_audited or self._why or tracker.request.audits or tracker.sent)
        may_wait = may_wait and not (kernel.talks or checks.can_read(self._device))
        may_wait = may_wait and not set(storages_in(result)) <= set(storages_in(given))
        for place in sorted(before.keys() - self._written):
            tensor, state = tensors[place], sources[place].state if place < len(given) else WEIGHT
            if state not in (UNKNOWN, WEIGHT) and private.is_copy_on_write(tensor):
                continue
            is_written = differ(before[place], checksum_of(tensor))
            if may_wait and place < self._own and self._can_be_had_as_it_was(place):
                learn = partial(self._way.writes.add, place)
                tracker.tape.findings.suspect(torch.as_tensor(is_written), learn)
                is_suspect = True
            elif is_written and state == WEIGHT:
                if place < len(given):
                    tracker.store.weights[sources[place].value].distrust()
                kernel.failure = "it writes a weight"
            elif is_written:
                self._written.append(place)
                self._targets.append(sources[place])
                if place < self._own:
                    self._way.writes.add(place)
                else:
                    kernel.failure = "it writes a tensor that is not its argument"
        self._pin(kernel.failure)
        return is_suspect

    def _can_be_had_as_it_was(self, place: int) -> bool:
        """Whether replay could make this call again, should it turn out to have written there.

        Not for a pin: backward is handed that as it was taken, and so would miss the write.
        """
        source = self._reading.sources[place]
        if source.state == WEIGHT:
            return bool(self._tracker.store.weights[source.value].is_copy)
        return bool(source.state == MADE)

    def _look_for_effects(self, talks: bool, result: Any) -> None:
        for tensor in self._odd:
            self._tracker.lose(tensor, self._kernel.name, NOT_OURS)
            self._pin(NOT_OURS)
        if any(each.has_changed() for each in self._states):
            self._pin("it changes Python state")
        if not talks and self._states[0].reaches_ranks:  # it may do so past torch, as DeepEP does
            self._pin("it may talk to other ranks")
        if talks:
            leaves = private.tree_leaves(result)
            contexts = [getattr(getattr(each, "grad_fn", None), "__dict__", {}) for each in leaves]
            if any(map(groups.is_work, [*leaves, *private.tree_leaves(contexts)])):
                self._pin(_STILL_RUNNING)

    def _owns(self, result: Any) -> bool:
        """Whether the results are new memory. A trial would overwrite a CUDA graph's pool."""
        given = set(storages_in(self._reading.tensors))
        new = [each for each in tensors_in(result) if each.untyped_storage() not in given]
        return all((known := self._tracker.check(each)) and known.state == MADE for each in new)

    def _try(self, trial: Trial, made: list[Tensor]) -> bool:
        """Runs the kernel once more, after the real call, and tells whether it has repeated."""
        kernel, way, writer = self._kernel, self._way, self._writer
        self._tracker.request.make_room(2 * sum(each.nbytes for each in made))
        # The real call may have set up state that was not there to be seen.
        state = kernel.state_of_library(self._objects) or kernel.state(self._objects)
        writer.pending = []  # so that the recorder lets Functions inside it pass
        try:
            _, found = trial.run(self._replay.run)
        except Exception as error:
            if not is_out_of_memory(error):
                kernel.failure = f"in a trial it raised {type(error).__name__}"
            self._pin(kernel.failure)
            return False
        finally:
            writer.pending = None
            if state.has_changed():
                state.mend()
                self._pin("it changes Python state")
        if self._why:
            return False
        if (likeness := likeness_of(found, made)) is Likeness.OTHER:
            warn(_FAILED_TRIAL.format(name=kernel.name))
            kernel.failure = self._why = OTHER_RESULTS
            return False
        way.op = wobbling(way.op) if likeness is Likeness.NEAR else way.op
        way.has_infinities |= any(_has_infinities(each) for each in found)
        return True

    def _expect(self, made: list[Tensor], before: dict[int, Any]) -> None:
        """Takes the digests that replay's results must match."""
        replay, way, tracker = self._replay, self._way, self._tracker
        replay.findings = tracker.tape.findings
        if self._device.type == "meta" or self._why is _STILL_RUNNING:
            return
        is_exact = checks.can_read(self._device) and not way.op.wobbles
        tensors = self._reading.tensors
        seen = {_place_of(x) for place, x in enumerate(tensors) if place not in self._written}
        for place, tensor in enumerate(made):
            if tensor.numel() and not is_weight(tensor) and _place_of(tensor) not in seen:
                seen.add(_place_of(tensor))
                replay.results[place] = Digest(tensor, is_exact, way.has_infinities)
        with_gaps = tracker.unsure.after(tracker.calls).with_gaps
        for place, value, *_ in self._reading.reads:
            if value in with_gaps and place not in replay.blank:
                replay.inputs[place] = before[place]


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    return private.storage_identity(tensor), tensor.storage_offset(), tensor.numel()


def _has_infinities(tensor: Tensor) -> bool:
    is_summed = tensor.is_floating_point() and tensor.element_size() > 1
    return is_summed and bool(tensor.isinf().any())
