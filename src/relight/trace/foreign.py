"""Kernels that have no rule: Functions of raw code, custom operators and compiled regions.

Such a call is replayed whole, and checked on every step. Forward looks at what it writes, at the
Python state that it can reach, and at whether it talks to other ranks. Replay gives it that state
again, and compares its results. Now and then a trial shows that it repeats at all.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from relight.compat import generators, groups, private
from relight.errors import is_out_of_memory, warn
from relight.ir.op import Op
from relight.ir.ops import COLLECTIVE
from relight.replay import audit, checks
from relight.replay.checks import Digest, Doubt, Flag
from relight.replay.tape import Tape
from relight.replay.trial import has_gaps, is_close, rehearse
from relight.trace.collectives import wait_for_all
from relight.trace.tracker import MADE, UNKNOWN, WEIGHT, Tracked
from relight.trace.writer import NO_KEYWORDS, Arguments, Keywords, Writer
from relight.values.kinds import Positional, Splitter, Unrepeatable, is_dense, tensors_in, writable
from relight.values.reachable import State, StateOfCode
from relight.values.views import copy_of
from relight.values.weights import is_weight

_MOST_ITEMS, _MOST_TENSORS = 5_000, 32  # of state, beyond which checking would cost too much
OTHER_RESULTS = "it gave other results in a trial"
_ADVICE = "Pass its results to relight.pin()."
_FAILED_TRIAL = (
    "{name} gave other results in a trial, so what it makes is pinned. If it has state that "
    "relight cannot reach, such as a C extension's generator, the trial has moved that on, and "
    "from here on this run differs from one without relight."
)


@dataclass
class _Way:
    """What is known of a kernel's calls with one kind of arguments."""

    op: Op
    calls: int = 0
    has_passed: bool = False  # a trial
    writes: set[int] = field(default_factory=set)  # places among its tensors
    gaps: set[int] = field(default_factory=set)  # places among its results, then its writes


class Kernel:
    """What is known of one."""

    def __init__(self, name: str, code: Callable[[], list[Any]], home: str) -> None:
        """`code` gives the Python that it runs, which is defined in the module `home`."""
        self.name, self._code, self._home = name, code, home
        self.failure = ""  # why it is pinned for good
        self._ways: dict[Any, _Way] = {}
        self._state: State | None = None

    def has_run(self, tape: Tape) -> None:
        if self.failure is OTHER_RESULTS:
            tape.runs_once = f"{self.name} does not repeat"

    def way(self, tensors: Sequence[Tensor], args: Arguments) -> _Way:
        flags = [each for each in args if type(each) is bool]
        key = *[(each.dtype, each.requires_grad) for each in tensors], *flags
        if key not in self._ways:
            self._ways[key] = _Way(Op(self.name, pure=True, is_foreign=True))
        return self._ways[key]

    def state(self, objects: list[Any]) -> State:
        """All that it can reach now. With no `objects`, the last walk serves while it holds."""
        if not objects and self._state is not None and not self._state.has_changed():
            return self._state
        state = StateOfCode([*self._code(), *objects], (), _MOST_ITEMS, self._home)
        if not objects:  # it must not keep a model's tensors alive
            self._state = None if state.tensors else state
        return state


def call(
    writer: Writer, kernel: Kernel, op: Op, func: Any, args: Arguments, kwargs: Keywords
) -> Any:
    """Makes the call, and puts it on the tape. `op` is what it is known as if it is pinned."""
    try:
        if kernel.failure:
            raise Unrepeatable(kernel.failure)
        checked = _Call(writer, kernel, op, func, args, kwargs)
    except Unrepeatable as why:
        result = writer.pinned_call(op, func, args, kwargs, str(why))
    else:
        result = checked.make()
    kernel.has_run(writer.tracker.tape)
    return result


class _Replay:
    """Makes one call again, as forward found things, and leaves no trace of that."""

    def __init__(self, name: str, func: Positional, state: State, reached: list[Tensor]) -> None:
        """It takes the tensors of `func`, and then what stands in for those that it `reached`."""
        self.name, self._func, self._state, self._reached = name, func, state, reached
        self.talks = False
        self.doubts: list[Doubt] = []  # its tape's
        self.written: list[int] = []  # places among its tensors
        self.inputs: dict[int, Any] = {}  # checksums, of those that replay may not give exactly
        self.results: dict[int, Digest] = {}

    def run(self, *tensors: Tensor) -> Any:
        with ExitStack() as undo:
            present = self._state.again() if self._state.has_changed() else self._state
            undo.callback(present.mend)
            if present is not self._state:
                self._state.mend()
            for tensor, then in zip(self._reached[::-1], tensors[::-1], strict=False):
                undo.callback(setattr, tensor, "data", tensor.detach())
                tensor.data = then.detach()
            result = self._func(*tensors)
        if self.talks:
            wait_for_all(result)
        return result

    def __call__(self, *tensors: Tensor) -> Any:
        is_same: Flag = True
        for place, then in self.inputs.items():
            is_same = is_same & (checks.differ(then, checks.checksum(tensors[place])) ^ True)
        result = self.run(*tensors)
        made = [*tensors_in(result), *[tensors[place] for place in self.written]]
        what = f"replaying {self.name} gave other numbers than forward did. {_ADVICE}"
        for place, digest in self.results.items():
            differs = place >= len(made) or digest.differs_from(made[place])
            self.doubts.append(Doubt(is_same & differs, what))
        return result


class _Call:
    """One call in forward. Raises `Unrepeatable` before it has done anything."""

    def __init__(
        self, writer: Writer, kernel: Kernel, op: Op, func: Any, args: Arguments, kwargs: Keywords
    ) -> None:
        self._writer, self._tracker, self._kernel = writer, writer.tracker, kernel
        self._given = func, args, kwargs
        writer.check_surroundings(op, (), args, kwargs)
        # An operator's objects live in C++, where nothing can be put back.
        splitter = self._splitter = Splitter(any_object=not op.is_foreign)
        positional = Positional(func, splitter.split(args), splitter.split(kwargs))
        own = self._own = len(tensors := splitter.tensors)
        hung = [
            each for tensor in tensors if not is_weight(tensor) for each in vars(tensor).values()
        ]
        state = self._state = kernel.state([*splitter.objects, *hung])
        reached = [each for each in state.tensors if not is_weight(each)]
        if not state.can_mend or len(reached) > _MOST_TENSORS:
            raise Unrepeatable("it has state that cannot be put back")
        if any(each.grad_fn or each.is_inference() or not is_dense(each) for each in reached):
            raise Unrepeatable("it reaches tensors that are not among its arguments")
        self._way = way = kernel.way(tensors, args)
        self._replay = _Replay(kernel.name, positional, state, reached)
        tensors += reached
        self._reading = writer.read(tensors, range(len(tensors)), splitter.owners)
        declared = set(map(id, tensors_in(list(op.written(args, kwargs)))))
        way.writes.update(at for at, tensor in enumerate(tensors[:own]) if id(tensor) in declared)
        self._written = set(way.writes)
        targets = [self._tracker.about_to_write(tensors[place]) for place in self._written]
        if None in targets:
            raise Unrepeatable("it writes a weight, or memory that torch does not own")
        self._targets: list[Tracked] = [each for each in targets if each]
        way.calls += 1
        self._known_writes = len(self._written)
        self._device = tensors[0].device if tensors else self._tracker.tape.device
        self._is_audited = audit.is_due(way.calls) or not way.has_passed

    def make(self) -> Any:
        writer, tracker, way, reading = self._writer, self._tracker, self._way, self._reading
        before = self._checksums()
        trial = self._prepare_trial() if self._is_audited else None
        shared = State([]).with_generators(of_torch=False) if self._is_audited else None
        versions, count = self._versions(), groups.count()
        outcome = writer.run(way.op, *self._given, retry=False)
        talks = self._replay.talks = groups.count() != count
        if talks:
            wait_for_all(outcome.result)
            if not tracker.request.replays_collectives:
                return writer.pin_afterwards(way.op, COLLECTIVE, reading.tensors, outcome)
        why = self._find_writes(before)
        if shared and shared.has_changed():
            why = self._kernel.failure = "it draws from Python's or numpy's generator"
        if self._state.has_changed() or versions != self._versions():
            why = why or "it changes Python state"
        why = why or self._doubt_of_ranks(talks, outcome.result)
        makes = writer.new_values(way.op, reading.reads, outcome)
        made = [*tensors_in(outcome.result), *[reading.tensors[at] for at in sorted(self._written)]]
        if talks or self._device.type == "meta":
            way.has_passed = True  # other ranks would not make a trial
        elif trial and not why and (makes or self._written) and self._owns(outcome.result):
            why = self._try(trial, made)
        elif not way.has_passed:
            why = why or "it has had no trial"
        why = why or self._expect(made, before)
        makes += writer.writes(way.op, reading, self._targets)
        makes += (tracker.communicated(),) if talks else ()
        template = [None] * len(reading.tensors)
        again = Positional(self._replay, Splitter().split(tuple(reading.tensors)), {})
        given = again, template, NO_KEYWORDS, reading, makes, outcome
        result = writer.append(way.op, *given)
        if why and makes:
            tracker.distrust_last(way.op, why)
        return result

    def _checksums(self) -> dict[int, Any]:
        """Of what it may read. A raw kernel disarms that too, so arming cannot tell a write."""
        pairs = enumerate(zip(self._reading.tensors, self._reading.sources, strict=True))
        return {
            place: checks.checksum(tensor)
            for place, (tensor, source) in pairs
            if self._is_audited or source.state != WEIGHT
        }

    def _versions(self) -> list[int]:
        return [each._version for each in self._state.tensors if not each.is_inference()]

    def _find_writes(self, before: dict[int, Any]) -> str:
        """Gives why the call must be pinned for them, if it must."""
        (tensors, _, sources, _), why = self._reading, ""
        for place in before.keys() - self._written:
            tensor, source = tensors[place], sources[place]
            if source.state not in (UNKNOWN, WEIGHT) and private.is_copy_on_write(tensor):
                continue
            is_written = checks.differ(before[place], checks.checksum(tensor))
            if not (self._is_audited or checks.can_read(tensor.device)):
                what = f"{self._kernel.name} has overwritten an argument, as it never did before."
                advice = " Declare that with relight.replayable(..., writes=...)."
                self._tracker.tape.doubts.append(Doubt(is_written, what + advice))
            elif is_written and source.state == WEIGHT:
                self._tracker.store.weights[source.value].distrust()
                why = self._kernel.failure = "it writes a weight"
            elif is_written:
                self._written.add(place)
                self._targets.append(source)
                if place < self._own:
                    self._way.writes.add(place)
                else:
                    why = self._kernel.failure = "it writes a tensor that is not its argument"
        return why

    def _doubt_of_ranks(self, talks: bool, result: Any) -> str:
        if not talks:  # or it does so past torch, as DeepEP does
            return "it may talk to other ranks" * self._state.reaches_ranks
        leaves = private.tree_leaves(result)
        contexts = [getattr(getattr(each, "grad_fn", None), "__dict__", {}) for each in leaves]
        is_running = any(map(groups.is_work, [*leaves, *private.tree_leaves(contexts)]))
        return "its collective may still be running" * is_running

    def _owns(self, result: Any) -> bool:
        """A CUDA graph's results lie in a pool, which another run would overwrite."""
        found = [self._tracker.check(each) for each in tensors_in(result) if self._is_new(each)]
        return all(each is not None and each.state == MADE for each in found)

    def _is_new(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return all(storage is not each.untyped_storage() for each in self._reading.tensors)

    def _prepare_trial(self) -> Callable[[], list[Tensor]]:
        """It runs after the real call, and only if that had no other effect than its writes."""
        tensors, known = self._reading.tensors, sorted(self._written)
        copies = {id(tensors[place]): copy_of(tensors[place].detach()) for place in known}
        own = [*tensors, *self._splitter.generators]
        draws = generators.states_of(generators.generators_for(own, {}))

        def trial() -> list[Tensor]:
            given = {id(each): _as_in_replay(each, copies.get(id(each))) for each in tensors}
            results = rehearse(self._replay.run, [given[id(each)] for each in tensors], draws)
            return [*results, *[copies[id(tensors[place])] for place in known]]

        return trial

    def _try(self, trial: Callable[[], list[Tensor]], made: list[Tensor]) -> str:
        kernel, way = self._kernel, self._way
        if len(self._written) != self._known_writes:  # what it would start from is gone
            way.has_passed, self._tracker.tape.has_new_kernel = False, True
            return "it has had no trial"
        self._tracker.request.make_room(2 * sum(each.nbytes for each in made))
        self._writer.pending = []  # so that the recorder lets Functions inside it pass
        try:
            found = trial()
        except Exception as error:
            if is_out_of_memory(error):
                return "" if way.has_passed else "there was no memory for a trial"
            kernel.failure = f"in a trial it raised {type(error).__name__}"
            return kernel.failure
        finally:
            self._writer.pending = None
        pairs = list(zip(found, made, strict=False))
        is_exact = len(found) == len(made) and all(is_close(*pair, 0.0) for pair in pairs)
        if not is_exact:
            is_near = all(is_close(one, x, checks.order_of(x.dtype)) for one, x in pairs)
            if not (is_near and len(found) == len(made)):
                warn(_FAILED_TRIAL.format(name=kernel.name))
                kernel.failure = OTHER_RESULTS
                return kernel.failure
        way.gaps.update(at for at, (one, real) in enumerate(pairs) if has_gaps(one, real))
        facts = {"wobbles": way.op.wobbles or not is_exact, "leaves_gaps": bool(way.gaps)}
        if facts != {name: getattr(way.op, name) for name in facts}:
            way.op = replace(way.op, **facts)  # type: ignore[arg-type]
        way.has_passed = True
        return ""

    def _expect(self, made: list[Tensor], before: dict[int, Any]) -> str:
        """Notes what replay must give."""
        replay, way, tracker = self._replay, self._way, self._tracker
        places = [at for at, each in enumerate(made) if at not in way.gaps and each.numel()]
        if way.gaps and not places:
            return "it leaves its results uninitialised in part, so they cannot be checked"
        is_exact = checks.can_read(self._device) and not way.op.wobbles
        if self._device.type != "meta":
            replay.results = {place: Digest(made[place], is_exact) for place in places}
        unsure = tracker.unsure.after(tracker.calls)
        for place, value, *_ in self._reading.reads:
            if value in unsure.wobbling or value in unsure.with_gaps:
                replay.inputs[place] = before[place]
        replay.written, replay.doubts = sorted(self._written), tracker.tape.doubts
        return ""


def _as_in_replay(tensor: Tensor, copy: Tensor | None) -> Tensor:
    if copy is not None and tensor.requires_grad:
        return writable(copy)
    return (tensor if copy is None else copy).detach().requires_grad_(tensor.requires_grad)


_operators: dict[str, Kernel] = {}


def of_operator(name: str) -> Kernel:
    if name not in _operators:
        code = partial(private.custom_operator_kernels, name)
        home = next((str(getattr(each, "__module__", "")) for each in code()), "")
        _operators[name] = Kernel(name, code, home)
    return _operators[name]
