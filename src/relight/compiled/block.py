"""Runs a block through torch's compiler: traced whole, for any length, and once for all alike."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch.nn import Parameter

from relight.compat import allocations, inductor, private
from relight.compiled.arguments import wanting_gradient, with_original, without_bases, would_show
from relight.compiled.forward import Forward, Work
from relight.compiled.nodes import Unfit
from relight.compiled.redoing import simplify, unrepeatable
from relight.trace import recorder
from relight.values.kinds import tensors_in


@dataclass(slots=True)
class Attempt:
    """One call of a block."""

    name: str
    refusal: str  # why it must not be traced, if nothing that was compiled before will do
    input_bytes: int = 0
    was_traced: bool = False
    has_begun: bool = False
    work: Work | None = None  # of the code that it has come to
    stops_early: bool = False  # as soon as there is compiled code for it
    has_copy: bool = False  # of its input, which needs a gradient where the input does not


class Broken(Unfit):
    """The compiler could not make code, as when its workers die. It is not asked again."""


class _NotRun(Exception):
    """The graph is compiled, but must not run on these arguments."""


_thread = threading.local()  # .attempt
_NOT_COMPILED = object()


def run(
    attempt: Attempt, module: nn.Module, function: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Raises `Unfit` only while nothing of `function` has run."""
    _thread.attempt = attempt
    try:
        # The compiler's guards must not see what depends on the plan.
        with recorder.paused(), allocations.hidden(True):
            if (copy := wanting_gradient(module, args)) is not None:
                attempt.has_copy = True
                with suppress(_NotRun):
                    result = _run(attempt, module, function, (copy, *args[1:]), kwargs)
                    if result is _NOT_COMPILED:
                        raise _NotRun
                    return with_original(result, copy, args[0])
                if attempt.stops_early:
                    return None
                attempt.has_copy = False
            if (result := _run(attempt, module, function, args, kwargs)) is _NOT_COMPILED:
                raise Unfit("torch's compiler is switched off")
            return result
    except inductor.ERRORS as error:
        if attempt.has_begun:
            raise
        kind = Broken if isinstance(error, inductor.CodeError) else Unfit
        raise kind(attempt.refusal or inductor.first_line_of(error)) from None
    finally:
        _thread.attempt, attempt.has_copy = None, False


def _run(attempt: Attempt, module: nn.Module, function: Any, args: Any, kwargs: Any) -> Any:
    kind: type = type(module)
    known, compiling = _entries_for(kind)
    if (result := known(function, args, kwargs)) is not _NOT_COMPILED:
        return result
    with inductor.tracing_settings():
        with suppress(_NotRun), mock.patch.object(attempt, "stops_early", True):
            compiling(function, *without_bases(args, kwargs))
        return compiling(function, args, kwargs)


def prepare(attempt: Attempt, module: nn.Module, function: Any, args: Any, kwargs: Any) -> None:
    """Compiles it, and runs nothing."""
    attempt.stops_early = True
    with suppress(_NotRun):
        run(attempt, module, function, args, kwargs)


def is_compiled(module: nn.Module, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the guards of some compiled code hold for this call. Nothing of it runs."""
    _thread.attempt, copy = Attempt("", "", stops_early=True), wanting_gradient(module, args)
    kind: type = type(module)
    try:
        with allocations.hidden(True):
            for given in [args] if copy is None else [(copy, *args[1:]), args]:
                _entries_for(kind)[0](function, given, kwargs)
    except _NotRun:
        return True
    finally:
        _thread.attempt = None
    return False


def _enter(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_compiling():
        return _NOT_COMPILED
    _tracing_begins()
    # So that there is a graph to stop at, even if the block makes no call. Otherwise its Python
    # would run on the stand-ins for its arguments, and could hand those out.
    torch.empty(0)
    return function(*args, **kwargs)


@private.run_while_compiling
def _tracing_begins() -> None:
    if _thread.attempt.refusal:
        raise Unfit(_thread.attempt.refusal)
    _thread.attempt.was_traced = True


@cache
def _entries_for(kind: type) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The compiler keeps its work by code object, so each class of block gets one."""
    entry = FunctionType(_enter.__code__.replace(co_name=kind.__name__), _enter.__globals__)
    compiling = torch.compile(entry, backend=relight_whole, fullgraph=True, dynamic=True)
    return inductor.without_compiling(entry), compiling


def relight_whole(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    # The first is that of `_enter`.
    if not (calls := sum("call" in each.op for each in graph.graph.nodes) - 1):
        return partial(_without_calls, graph)
    wrappers = [at for at, each in enumerate(examples) if _is_wrapped_weight(each)]
    shows_copy = would_show(graph.graph)
    with _progress(_thread.attempt.name):
        passes = simplify, unrepeatable
        compiled = inductor.compile_training(graph, examples, _build, *passes)
    if work := _thread.attempt.work:
        work = work._replace(calls=calls, input_bytes=_thread.attempt.input_bytes)

    def call(*args: Any) -> Any:
        _thread.attempt.work = work
        if _thread.attempt.stops_early or (_thread.attempt.has_copy and shows_copy):
            raise _NotRun
        _thread.attempt.has_begun = True
        # The graph already holds what torch function modes made of the block's calls.
        with recorder.paused(), allocations.hidden(False), private.without_torch_function():
            if (present := recorder.current.recorder) is not None:
                for place in wrappers:  # the graph gets their parts, which nothing marks as weights
                    for part in tensors_in(args[place]):
                        present.writer.tracker.read(part, args[place])
            return compiled(*args)

    return call


def _without_calls(graph: fx.GraphModule, *args: Any) -> Any:
    """Runs the graph of a block that makes no call, as when it is skipped."""
    if _thread.attempt.stops_early or _thread.attempt.has_copy:
        raise _NotRun
    with private.without_torch_function():
        return graph.forward(*args)


def _build(module: fx.GraphModule, inputs: list[inductor.Input]) -> Forward:
    _thread.attempt.work = (forward := Forward(module, inputs)).work
    return forward


def _is_wrapped_weight(argument: Any) -> bool:
    return isinstance(argument, Parameter) and private.is_wrapper_subclass(argument)


@contextmanager
def _progress(name: str) -> Iterator[None]:
    ranks, start = torch.distributed, time.monotonic()
    is_shown = not (ranks.is_available() and ranks.is_initialized() and ranks.get_rank())
    print(f"relight: compiling {name} ..." * is_shown, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print(f" {time.monotonic() - start:.0f} s\n" * is_shown, end="", file=sys.stderr)
