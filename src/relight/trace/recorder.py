"""Runs a block once, and routes each torch call and each Function that it makes to the writer."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from relight.compat import allocations, checkpoints, guard, patches, patching, private
from relight.compat.private import any_autocast
from relight.compat.private import storage_address as address
from relight.errors import ReplayError, is_out_of_memory
from relight.ir import ops
from relight.ir.op import Kind, Op, wobbling
from relight.replay.saved import Saved, unpack
from relight.replay.tape import Tape, around_optimizer_step
from relight.replay.trial import Buffers, Likeness, Trial, has_gaps, likeness_of
from relight.trace import casts, foreign, functions, kernels, shared_casts
from relight.trace.closing import close
from relight.trace.collectives import finished
from relight.trace.follower import Follower
from relight.trace.guide import example_of
from relight.trace.lines import MISS
from relight.trace.request import Casts, Request
from relight.trace.tracker import UNSEEN, WEIGHT
from relight.trace.writer import NO_KEYWORDS, Arguments, Keywords, Writer
from relight.values import arming, engines
from relight.values.kinds import Positional, Splitter, is_dense, tensors_in
from relight.values.snapshots import before_write
from relight.values.weights import before_resizing

_PASS = Kind.PASS
_passing: set[Any] = set()  # the functions of that kind
_UNDER_A_MODE = "it ran under a torch mode, or on a subclass"
_NEVER_CAST = ("out", "out_dtype")


class _Recording(threading.local):
    recorder: "Recorder | None" = None
    off = False  # during the plain run of `relight.check`


current = _Recording()


def record(
    request: Request,
    device: torch.device,
    function: Callable[[], Any],
    kind: Callable[[Request, torch.device], "Recorder"] | None = None,
) -> Any:
    """Calls `function`, and hands its tape to `request`. The caller is `guarded`."""
    intercept()
    recorder = (kind or Recorder)(request, device)
    debt = guard.owe(recorder.stop_listening)
    current.recorder = recorder
    private.insert_innermost_mode(recorder)
    recorder.push_hooks()
    if request.listens_below or request.audits:
        recorder.listen_below(True)
    try:
        result = function()
        recorder.ends()
    except Exception:
        request.has_failed = True
        recorder.leave(debt, None)  # a hook may have let out a tensor that is trained on
        raise
    except BaseException:  # it may have come in the middle of a line of the tape
        recorder.writer.tracker.tape.finish = _interrupted
        raise
    recorder.leave(debt, result)
    return result


def _interrupted() -> None:
    raise ReplayError("relight: this block's forward was interrupted. Run the forward again.")


@contextmanager
def paused() -> Iterator[None]:
    """Leaves these calls off the tape. What they make is pinned if anything needs it."""
    recorder = current.recorder
    if recorder is None or not recorder.listening():
        yield
        return
    recorder.catch_up()
    private.remove_mode(recorder)
    recorder.on_stack = False
    try:
        yield
    finally:
        recorder.on_stack = True
        private.insert_innermost_mode(recorder)


def pin(tensor: Tensor) -> None:
    if (recorder := current.recorder) is not None:
        recorder.catch_up()
        recorder.writer.tracker.pins_asked_for += 1
        with private.without_torch_function():
            for inner in tensors_in(tensor):
                recorder.writer.tracker.lose(inner, "relight.pin", "the code asked for it")


class Recorder(TorchFunctionMode):
    follower: Follower | None

    def __init__(self, request: Request, device: torch.device) -> None:
        self.request = request
        self.device = device
        self.on_stack = True
        self.listens_below = self.has_listened_below = False
        self.hooks_lifted = False
        self.expects_function = False  # the next one to begin has come through `apply`
        self._start()
        is_watchful = request.audits or request.looks_closely
        if (
            request.expects
            and request.expects.guide
            and request.keeps is not None
            and not is_watchful
        ):
            self.follower = Follower(self.writer, request.expects)

    def _start(self) -> None:
        self.writer = Writer(self.request, self.device)
        self.writer.tracker.tape.finish = self.cut
        self.follower = None

    def listening(self) -> bool:
        return self.on_stack and self.writer.pending is None

    def take_over(self) -> None:
        """Ends the fast way of recording, so that the tracker knows all calls so far."""
        tracker = self.writer.tracker
        if self.writer.follower:
            with private.without_torch_function():
                self.writer.follower.hand_over()
        tracker.breaks.add(len(tracker.calls))

    def catch_up(self) -> None:
        """Brings the tape and its tensors up to date, before other code looks at them."""
        self.take_over()

    def ends(self) -> None:
        """Is called when the block has returned, while the recorder still listens."""

    def listen_below(self, on: bool) -> None:
        if (observer := allocations.observer()) is not None:
            self.listens_below, self.has_listened_below = on, True
            observer.intercept(self.call_from_below if on else None)

    def stop_listening(self) -> None:
        current.recorder = None
        if self.has_listened_below:
            self.listen_below(False)

    def leave(self, debt: int, result: Any) -> None:
        guard.repay(debt)
        private.pop_saved_hooks()
        private.remove_mode(self)
        self.finish(result)

    def finish(self, result: Any = None) -> None:
        tracker, follower = self.writer.tracker, self.follower
        del self.writer, self.follower  # autograd may hold this object as long as the graph
        tracker.tape.finish = None
        # A transform's own backward may end the tape.
        with private.without_torch_function(), private.without_transforms():
            if follower:
                follower.hand_over(is_last=True)
            tape = close(tracker, list(tensors_in(result)))
            missed = follower.missed if follower else None
            self.request.recorded(tape, example_of(tracker, self.request.expects, missed))
            tape.casts.clear()
            if tape.talks_to_ranks:
                # Ranks must meet at one point, and where the first unpack comes depends on data.
                for tensor in private.tree_leaves(result):
                    if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                        tensor.grad_fn.register_prehook(_Entrance(tape))

    def cut(self) -> None:
        """Ends the tape here and begins a new one, for a backward inside the block."""
        self.finish()
        self._start()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        has_subclass = types and types.count(Tensor) < len(types) and private.subclasses_enabled()
        if (run := self.writer.follower) and func is run.line[0] and not self.listens_below:
            if not has_subclass and (result := run.line[1](run, func, args, kwargs)) is not MISS:
                return result
        elif func in _passing:
            return func(*args, **kwargs) if kwargs else func(*args)
        op = ops.known.get(func) or ops.describe(func)
        kind = op.kind
        if kind is _PASS:
            _passing.add(func)
            return func(*args, **kwargs) if kwargs else func(*args)
        if has_subclass:
            return NotImplemented  # the subclass goes first, and the calls it makes come back here
        writer, kwargs = self.writer, kwargs or NO_KEYWORDS
        if writer.pending is not None:
            return func(*args, **kwargs)
        if self.listens_below:  # this call is seen here, and its kernels would each pass Python
            self.listen_below(False)
            try:
                return self.__torch_function__(func, types, args, kwargs)
            finally:
                self.listen_below(True)
        if writer.tracker.exposed:
            writer.tracker.look_before_freeing()
        if op.regular:
            if op.spread:
                func, args, kwargs = op.spread(func, args, kwargs)
            elif op.is_view and args and type(args[0]) is Tensor and op.is_view(args, kwargs):
                return func(*args, **kwargs) if kwargs else func(*args)
        if kind.replayable:
            if op.autocasts and any_autocast() and kwargs.keys().isdisjoint(_NEVER_CAST):
                return self._under_autocast(op, func, args, kwargs)
            return self.write(op, func, args, kwargs)
        self.take_over()
        if kind is Kind.ALIAS:
            if args and is_dense(args[0]):
                writer.tracker.aliased(args[0])
            return func(*args, **kwargs)
        if kind is Kind.REPOINT:
            for tensor in tensors_in(args):
                writer.tracker.touch(tensor)
            func(*args)
            if is_dense(args[0]):
                writer.tracker.repointed(args[0])
            return None
        if kind is Kind.BACKWARD:
            self.cut()
        elif op.on_tape:
            return writer.nested_call(op, partial(finished, func), args, kwargs)
        elif op.is_foreign:
            return foreign.call(writer, kernels.of_operator(op.name), op, func, args, kwargs)
        return self.writer.pinned_call(op, func, args, kwargs, op.reason)

    def _under_autocast(self, op: Op, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if private.transforms_active() or private.dispatch_modes():
            return self.write(op, func, args, kwargs)
        args = casts.of_activations(args, self._record) or args
        is_own = self.request.casts is Casts.OWN
        if not (places := is_own and casts.own_places(args, self.request.shared_weights)):
            return self.write(op, func, args, kwargs)
        self.take_over()
        with casts.of_weights(args, places, self._record) as args:
            for place in places:  # it may be a tensor that the tape knows with other memory
                self.writer.tracker.results.pop(id(args[place]), None)
            return self.write(op, func, args, kwargs)

    def write(
        self, op: Op, func: Any, args: Arguments, kwargs: Keywords, opaque: bool = False
    ) -> Any:
        """Makes a replayable call, by the line that is expected or else by the writer."""
        writer, run = self.writer, self.follower
        if op.converts and args and not writer.follower:
            # A line lets such a call pass, so the writer must not number what it reads either.
            is_outside = isinstance(args[0], Tensor) and not writer.tracker.knows(args[0])
            if is_outside and (result := _if_view(func, args, kwargs)) is not MISS:
                return result
        if run and (writer.follower or run.begin()):
            if run.line.op is op:
                run.is_opaque = opaque
                result = run.line.follow(run, func, args, kwargs)
                run.is_opaque = False
                if result is not MISS:
                    return result
            if op.converts and args and (result := _if_view(func, args, kwargs)) is not MISS:
                return result
            if writer.follower and run.line.op is None:  # the next segment may begin here
                run.hand_over()
                return self.write(op, func, args, kwargs, opaque)
            run.miss()
        if opaque:
            return writer.nested_call(op, func, args, kwargs, opaque)
        return writer.call(op, func, args, kwargs)

    def call_from_below(self, operator: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Records a call that C++ makes, such as TorchScript's, on its way to a kernel."""
        op = ops.known.get(operator) or ops.describe(operator)
        if not (self.listening() and private.is_on_stack(self)) or is_compiling():
            return operator(*args, **kwargs)
        if op.kind in (_PASS, Kind.ALIAS) or not all(
            is_dense(x) for x in args if isinstance(x, Tensor)
        ):
            return operator(*args, **kwargs)
        self.take_over()
        if not op.kind.replayable:
            return self.writer.pinned_call(op, operator, args, kwargs, op.reason)
        before = len(self.writer.tracker.calls)
        self.writer.tracker.from_below.add(before)
        result = self.writer.call(op, allocations.below_autograd(operator), args, kwargs)
        self.request.listens_below |= len(self.writer.tracker.calls) > before
        return result

    def _record(self, op: Op, func: Any, *args: Any) -> Any:
        cast = self.write(op, func, args, NO_KEYWORDS)
        if op is ops.AS_AUTOCAST and self.request.casts is Casts.OWN:
            shared_casts.note_explicit(cast)  # autocast would not have taken it from its cache
        return cast

    def push_hooks(self) -> None:
        private.push_saved_hooks(self.pack, unpack)

    def pack(self, tensor: Tensor) -> Saved:
        writer = self.writer
        handles, pending = writer.handles, writer.pending
        saved = handles[-1] if handles else Saved()
        if sent := writer.tracker.sent:
            writer.tracker.late_saves.append((len(sent), ref(saved)))
        if handles:
            writer.packed.append(tensor)
            return handles.pop()
        saved.tape, saved.counter = writer.tracker.tape, tensor
        if pending is not None:
            saved.version = tensor._version
            base = tensor._base if type(tensor) is Tensor else None
            if type(base) is Parameter and not (engines.gathering and engines.gatherer(base)):
                # A view of a weight, such as every linear layer saves, stays as it is.
                tracked = writer.tracker.storages.get(ref(tensor.untyped_storage()))
                if tracked is None or tracked.state == WEIGHT:  # or the block has made it
                    saved.parameter = base
            pending.append((saved if saved.parameter is None else None, tensor))
        else:
            self.take_over()
            with private.without_torch_function():
                saved.version = tensor._version
                writer.tracker.save(saved, tensor)
        return saved

    def apply(self, function: type, args: Arguments, kwargs: Keywords) -> Any:
        known = functions.facts_of(function)
        call = (
            functions.caller(function, known.rule)
            if known.rule
            else patches.unpatched_apply(function)
        )
        # Replay runs a Function under no mode, so forward must too.
        may_be_whole = (known.rule or known.is_raw) and not private.foreign_modes(Recorder)
        if known.compiled or (may_be_whole and not (known.rule or known.kernel.is_given_up)):
            with paused():
                if may_be_whole and not functions.takes_subclass(args, kwargs):
                    return self._apply_checked(known, call, args, kwargs)
                if known.compiled:
                    return self.writer.pinned_call(known.pinned, call, args, kwargs, _UNDER_A_MODE)
        elif may_be_whole and known.rule and not kwargs:
            private.remove_mode(self)
            self.on_stack = False
            try:
                with private.without_subclasses():
                    if (result := self._apply_whole(known, call, args)) is not MISS:
                        return result
            finally:
                self.on_stack = True
                private.insert_innermost_mode(self)
        self.take_over()
        return self._apply_through(known, call, args, kwargs)

    def _apply_checked(
        self, known: functions.Facts, call: Any, args: Arguments, kwargs: Keywords
    ) -> Any:
        self.take_over()
        if listens := self.listens_below:
            self.listen_below(False)
        try:
            return foreign.call(self.writer, known.kernel, known.pinned, call, args, kwargs)
        finally:
            if listens:
                self.listen_below(True)

    def _apply_through(
        self, known: functions.Facts, call: Any, args: Arguments, kwargs: Keywords
    ) -> Any:
        tracker = self.writer.tracker
        with private.without_torch_function():
            tracker.check_all(given := list(tensors_in(args)))  # so that it is not blamed for those
            for weight in args:  # it may give out a part, as DTensor's `to_local` does
                if isinstance(weight, Parameter) and private.is_wrapper_subclass(weight):
                    for part in tensors_in(weight):
                        tracker.read(part, weight)
        watch = functions.RawWatch(tracker)
        blamed, tracker.blamed = tracker.blamed, known.name
        self.expects_function = True
        try:
            result = call(*args, **kwargs)
            self.take_over()
            with private.without_torch_function():
                for tensor in tensors_in((args, result)):
                    tracker.check(tensor)
                inputs = {tensor.untyped_storage() for tensor in tensors_in(args)}
                for tensor in tensors_in(result):
                    if not (tracker.knows(tensor) or tensor.untyped_storage() in inputs):
                        tracker.unseen_bytes += tensor.nbytes or 1
                        tracker.lose(tensor, known.name, UNSEEN)
                if tracker is self.writer.tracker and not (known.rule or known.is_raw):
                    known.is_raw = watch.has_found_raw_code(given)
        finally:
            tracker.blamed, self.expects_function = blamed, False
        return result

    def _try(
        self, known: functions.Facts, usage: functions.Usage, call: Any, args: Arguments
    ) -> list[Tensor] | None:
        """Runs the Function on copies, and learns what it writes. Gives its results."""
        splitter, buffers = Splitter(any_object=True), Buffers()
        positional = Positional(call, splitter.split(args), {})
        tensors = splitter.tensors
        self.request.make_room(2 * sum(tensor.nbytes for tensor in tensors))
        try:
            Trial(tensors, tensors, splitter.generators).run(partial(buffers.noting, positional))
            trial = Trial(tensors, tensors, splitter.generators)
            found = list(tensors_in(trial.run(partial(buffers.marked, positional))))
        except Exception as error:
            if not is_out_of_memory(error):
                known.failed_audit()  # if the fault is the caller's, the real call raises it again
            return None
        written = trial.written()
        usage.learn({place for place, x in enumerate(args) if _holds(x, written)}, has_gaps(found))
        return [each.detach() for each in found]

    def _apply_whole(self, known: functions.Facts, call: Any, args: Arguments) -> Any:
        if (usage := known.usage(args)) is None:
            return MISS
        found = self._try(known, usage, call, args) if usage.audit_is_due() else None
        if not known.rule:
            return MISS
        result = self.write(usage.op, call, args, NO_KEYWORDS, opaque=not usage.is_flat)
        likeness = found and likeness_of(found, list(tensors_in(result)))
        if likeness is Likeness.NEAR:
            usage.op = wobbling(usage.op)
        elif likeness is Likeness.OTHER:
            known.failed_audit()
            self.take_over()
            self.writer.tracker.distrust_last(usage.op, "it failed the audit")
        return result


class _Entrance:
    """Begins a tape's backward, and lets go of the tape unless the graph stays."""

    def __init__(self, tape: Tape) -> None:
        self.tape: Tape | None = tape

    def __call__(self, _: Any) -> None:
        if self.tape is not None:
            self.tape.enter_backward()
        if not private.backward_keeps_graph():
            self.tape = None


def _if_view(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Makes a conversion that no line expects. Gives its result if a view, and else `MISS`."""
    if type(given := args[0]) not in (Tensor, Parameter) or not is_dense(given):
        return MISS
    try:
        result = func(*args, **kwargs)
    except RuntimeError:  # such as a lack of memory, which the writer deals with
        return MISS
    is_view = result is given or (is_dense(result) and address(result) == address(given))
    return result if is_view else MISS


def _holds(argument: Any, ids: set[int]) -> bool:
    return any(id(tensor) in ids for tensor in tensors_in(argument))


# Tensor classes that no Function may be given as they are, and what to call instead, with a way
# to go on. Filled by rows/loss/.
stand_ins: dict[type, Callable[[Any, type, Arguments, Keywords], Any]] = {}
# By the name of a library's Function: what gives it other arguments. Filled by integrations/.
rewrites: dict[str, Callable[[type, Arguments], Arguments]] = {}


def apply(function: type, *args: Any, **kwargs: Any) -> Any:
    if (rewrite := rewrites.get(function.__name__)) and not is_compiling():
        args = rewrite(function, args)
    for kind, instead in stand_ins.items():
        if kind in map(type, (*args, *kwargs.values()) if kwargs else args):
            return instead(_apply, function, args, kwargs)
    return _apply(function, args, kwargs)


def _apply(function: type, args: Arguments, kwargs: Keywords) -> Any:
    recorder = current.recorder
    if recorder is None or not recorder.listening() or is_compiling():
        return patches.unpatched_apply(function)(*args, **kwargs)
    if engines.gathering and (plain := engines.plain_form(function, args)):
        return plain(*args, **kwargs)
    return recorder.apply(function, args, kwargs)


def _function_begins(ctx: Any) -> None:
    if (recorder := current.recorder) is None:
        return
    functions.keep_identities(type(ctx))
    if recorder.listening() and not recorder.expects_function:
        recorder.take_over()
        with private.without_torch_function():
            recorder.writer.tracker.expose()
    recorder.expects_function = False


def nested(function: Any, args: Arguments, kwargs: Keywords, stock: Callable[[], Any]) -> Any:
    """Runs a checkpoint that a block calls, on the block's tape and as a stage of its own."""
    if (recorder := current.recorder) is None or not recorder.listening() or is_compiling():
        return stock()
    recorder.take_over()
    tracker = recorder.writer.tracker
    start, before = len(tracker.calls), len(tracker.nested)
    result = function(*args, **kwargs)
    recorder.take_over()
    tracker.nested[before:] = [range(start, len(tracker.calls))]
    return result


def catch_up() -> None:
    """Makes lazy tensors real, before code whose calls no mode sees."""
    if (recorder := current.recorder) is not None and recorder.listening() and not is_compiling():
        recorder.catch_up()


def _lift_hooks() -> None:
    catch_up()
    recorder, hooks = current.recorder, private.top_saved_hooks()
    if recorder is not None and hooks is not None and hooks[1] is unpack:
        private.pop_saved_hooks()
        recorder.hooks_lifted = True


def _restore_hooks() -> None:
    if (recorder := current.recorder) is not None and recorder.hooks_lifted:
        recorder.hooks_lifted = False
        recorder.push_hooks()


@patching.once
def intercept() -> None:
    """Patches torch on relight's first use. None of this changes what torch computes."""
    patches.intercept_functions(apply, _function_begins)
    patches.intercept_hook_bans(_lift_hooks, _restore_hooks)
    patches.intercept_storage_upkeep(before_resizing, before_write)
    patches.announce_exports(arming.exposed)
    patches.hide_copy_on_write_from_kernels()
    checkpoints.intercept_checkpoint(nested, patching.replace)
    patching.hook(register_optimizer_step_pre_hook, around_optimizer_step)
    # An optimizer's closure makes tapes in between.
    patching.hook(register_optimizer_step_post_hook, around_optimizer_step)


private.hide_from_dynamo(
    record,
    apply,
    _apply,
    _function_begins,
    Recorder.__torch_function__,
    Recorder.write,
    Recorder.listen_below,
    Recorder.pack,
    Recorder.call_from_below,
)
