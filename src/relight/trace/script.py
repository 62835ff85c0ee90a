"""Recording a block whose layout is expected: each call is only checked against the last run.

A script is generated from what the writer wrote. A pure call with the same function, constants,
settings and inputs reads and makes the same, so its record is shared and not built again. Every
line stands alone: one that does not match goes to the writer, and the next may match again.

Between two kernels the interpreter runs on cold caches, where each call of a helper or of torch
costs a microsecond or two. That is why `follow` is one long function, and why a line has slots,
which cost less to read than a named tuple does to unpack.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.nn import Parameter

from relight.compat import settings
from relight.compat.private import (
    any_autocast,
    dispatch_modes,
    is_copy_on_write,
    is_zero_tensor,
    transforms_active,
)
from relight.compat.settings import Checks
from relight.ir.arguments import is_constant
from relight.ir.layout import Layout, gives_one_result
from relight.ir.op import Op
from relight.ir.records import Call, Geometry
from relight.replay.executor import Invocation
from relight.replay.tape import Tape
from relight.trace.tracker import PINNED, WEIGHT
from relight.trace.writer import Arguments, Keywords, Outcome, Writer
from relight.values import engines
from relight.values.kinds import Positional


@dataclass(frozen=True, slots=True)
class Expected:
    """A `Read`, with its geometry looked up."""

    place: int
    value: int
    geometry: Geometry
    is_as_made: bool
    requires_grad: bool


@dataclass(frozen=True, slots=True)
class Line:
    func: Any
    arity: int
    constants: tuple[tuple[int, Any], ...]
    kwargs: Keywords
    reads: tuple[Expected, ...]
    grad: bool
    autocasts: bool
    threads: int
    checks: tuple[Checks, Checks] | None  # further settings: on a GPU, on the CPU
    value: int  # of its result
    geometry: Geometry
    nbytes: int
    is_alone: bool  # it makes nothing but that result
    call: Call
    invocation: Invocation
    draws: bool  # its constants decide that
    saves: tuple[Geometry | None, ...]


Script = list[Line | None]

scripts: WeakKeyDictionary[Layout, Script] = WeakKeyDictionary()


def learn(tape: Tape) -> None:
    """Writes the script of a new layout. An audit also renews lines that have stopped matching."""
    layout, script = tape.layout, scripts.get(tape.layout)
    if script is None:
        pairs = zip(layout.calls, tape.invocations, strict=True)
        scripts[layout] = [_line(layout, *pair) for pair in pairs]
    elif tape.audit:
        for index, (line, invocation) in enumerate(zip(script, tape.invocations, strict=True)):
            if line is not None and line.invocation is not invocation:
                script[index] = _line(layout, layout.calls[index], invocation)


def _line(layout: Layout, call: Call, invocation: Invocation) -> Line | None:
    op, state = call.op, invocation.settings
    if not op.scriptable or isinstance(invocation.func, Positional):
        return None
    reads = tuple(
        Expected(r.place, r.value, layout.geometry_of(r), r.view is None, r.requires_grad)
        for r in call.reads
    )
    dtypes = {read.geometry.dtype for read in reads if not read.geometry.dtype.is_floating_point}
    is_usual = (
        not invocation.kwargs.get("inplace")
        # Two arguments that look alike may be one object on one run and two on the next.
        and len({(read.value, read.geometry) for read in reads}) == len(reads)
        and gives_one_result(call)
        # An index can decide its result's shape, and complex views carry bits that no geometry has.
        and (not dtypes or (dtypes == {torch.bool} and op.takes_masks))
        # A tensor with no dimensions may stand for a rate, and so decide whether the call draws.
        and not (op.draws and any(not read.geometry.size for read in reads))
    )
    if not is_usual:
        return None
    places = {read.place for read in reads}
    on_gpu, on_cpu = (settings.checks(state, is_cpu, bool(dtypes)) for is_cpu in (False, True))
    outline, result = settings.outline(state), call.makes[0]
    return Line(
        invocation.func,
        len(invocation.args),
        tuple((place, x) for place, x in enumerate(invocation.args) if place not in places),
        invocation.kwargs,
        reads,
        *outline,
        (on_gpu, on_cpu) if on_gpu or on_cpu else None,
        result.value,
        result.geometry,
        layout.sizes[result.value],
        len(call.makes) == 1 and not outline.autocasts,
        call,
        invocation,
        bool(invocation.draws),
        invocation.saves,
    )


def follow(
    writer: Writer, script: Script, op: Op, func: Any, args: Arguments, kwargs: Keywords
) -> Any:
    tracker = writer.tracker
    at = len(tracker.calls)
    line = script[at] if at < len(script) else None
    if (
        line is None
        or line.func is not func
        or len(args) != line.arity
        or ((kwargs or line.kwargs) and not _same_keywords(kwargs, line.kwargs))
        or is_grad_enabled() is not line.grad
        or any_autocast() is not line.autocasts
        or get_num_threads() != line.threads
        or dispatch_modes()
        or transforms_active()
        or (writer.stream is not None and not writer.on_own_stream())
    ):
        return writer.call(op, func, args, kwargs)
    for place, constant in line.constants:
        if args[place] is not constant and not _same_constant(args[place], constant):
            return writer.call(op, func, args, kwargs)

    tensor: Any = None
    for read in line.reads:
        tensor, geometry = args[read.place], read.geometry
        tracked = tracker.results.get(id(tensor))
        # `set_` reaches no mode, but it moves the version.
        if (
            tracked is not None
            and tracked.result() is tensor
            and tracked.version == tensor._version
        ):
            matches = read.is_as_made and tracked.geometry == geometry and is_copy_on_write(tensor)
        elif (kind := type(tensor)) is Tensor or kind is Parameter:
            try:
                tracked = tracker.storages.get(key := ref(tensor.untyped_storage()))
                found: Any = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
            except RuntimeError:
                return writer.call(op, func, args, kwargs)
            if found != geometry or tensor.is_neg() or (kind is Tensor and is_zero_tensor(tensor)):
                return writer.call(op, func, args, kwargs)
            if tracked is None and kind is Parameter:
                tracked = tracker.read_weight(tensor, key, geometry, tensor)
            elif tracked is None or tracked.state > PINNED or not is_copy_on_write(tensor):
                tracked = tracker.read(tensor)
            matches = read.is_as_made == (tracked.geometry == geometry)
            if not read.is_as_made and tracked.state == WEIGHT and engines.gathering:
                matches = False  # its view may count from another start
        else:
            return writer.call(op, func, args, kwargs)
        if not (
            matches and tracked.value == read.value and tensor.requires_grad is read.requires_grad
        ):
            return writer.call(op, func, args, kwargs)
    if line.value != len(tracker.sizes):
        return writer.call(op, func, args, kwargs)
    if line.checks:
        for setting, wanted in line.checks[tensor.is_cpu]:
            if setting() != wanted:
                return writer.call(op, func, args, kwargs)

    call, invocation = line.call, line.invocation
    if line.draws:
        result, draws, pending = writer.run(op, func, args, kwargs, retry=True)
        invocation = invocation._replace(draws=draws)
    else:
        pending = writer.pending = []
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except BaseException as error:
            if not writer.recover(error, pending):
                raise
            return writer.call(op, func, args, kwargs)
        finally:
            writer.pending = None

    if (
        type(result) is not Tensor  # as for `where` with one argument
        or len(pending) != len(line.saves)
        or (key := ref(result.untyped_storage())) in tracker.storages
        or not tracker.made(result, key, line.nbytes, line.geometry)
    ):
        outcome = Outcome(result, invocation.draws, pending)
        call = call._replace(makes=writer.new_values(outcome))
        return writer.append(call, func, invocation.args, line.kwargs, args, outcome)
    # What autocast saves depends on its cache, so that is looked at afresh.
    if (
        pending
        and not line.is_alone
        and (makes := (call.makes[0], *writer.saved_besides(pending))) != call.makes
    ):
        call = call._replace(makes=makes)
    tracker.calls.append(call)
    tracker.tape.invocations.append(invocation)
    if pending:
        for (saved, tensor), shape in zip(pending, line.saves):  # noqa: B905
            if saved is not None:
                tracker.save(saved, tensor, result, shape)
    if tracker.tape.audit:
        tracker.tape.audit.note(call, args, result)
    return result


def _same_constant(given: Any, expected: Any) -> bool:
    if type(given) is not type(expected) or not is_constant(given) or given != expected:
        return False
    return given != 0 or repr(given) == repr(expected)  # 0.0 equals -0.0


def _same_keywords(given: Keywords, expected: Keywords) -> bool:
    if len(given) != len(expected):
        return False
    for name, value in expected.items():
        if name not in given or not (given[name] is value or _same_constant(given[name], value)):
            return False
    return True
