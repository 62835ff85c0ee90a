"""Runs a block through torch's compiler: traced whole, for any length, and once for all alike."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import Parameter

from relight.compat import allocations, inductor, private
from relight.compiled import forward
from relight.compiled.arguments import wanting_gradient, without_bases, would_show
from relight.compiled.cutting import Unfit
from relight.compiled.redoing import unrepeatable, without_round_trips
from relight.trace import recorder
from relight.values.kinds import tensors_in


@dataclass(slots=True)
class Attempt:
    """One call of a block."""

    name: str
    refusal: str  # why it must not be traced, if nothing that was compiled before will do
    was_traced: bool = False
    has_begun: bool = False
    is_broken: bool = False  # the compiler has failed on one of its parts
    only_compiles: bool = False
    has_copy: bool = False  # of its input, which needs a gradient where the input does not


class Broken(Unfit):
    """The compiler could not make code, as when its workers die. Parts would fare no better."""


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
                    if any(each is copy for each in private.tree_leaves(result)):
                        return private.tree_map_only(
                            Tensor, lambda x: args[0] if x is copy else x, result
                        )
                    return result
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
        if next(module.parameters(), None) is not None:  # or there may be no graph to stop at
            attempt.only_compiles = True
            try:
                return compiling(function, *without_bases(args, kwargs))
            except _NotRun:
                pass
            finally:
                attempt.only_compiles = False
        return compiling(function, args, kwargs)


def run_in_parts(attempt: Attempt, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Compiles what it can. The recorder stays on, for what runs in between."""
    _thread.attempt = attempt
    try:
        with inductor.tracing_settings(in_parts=True):
            return _entry_for_parts()(function, args, kwargs)
    finally:
        _thread.attempt = None


@cache
def _entry_for_parts() -> Callable[..., Any]:
    def enter(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    private.hide_only_its_frame(enter)  # so that each class's forward counts its own compilations
    return torch.compile(enter, backend=relight_parts, dynamic=True)


def relight_parts(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    try:
        if _thread.attempt.is_broken:
            raise Broken
        with allocations.hidden(True):
            return relight_pieces(graph, examples)
    except Exception as error:
        _thread.attempt.is_broken |= isinstance(error, inductor.CodeError)
        raise inductor.SkipFrame(str(error)) from error


def _enter(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_compiling():
        return _NOT_COMPILED
    _tracing_begins()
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
    compiling = torch.compile(entry, backend=relight_pieces, fullgraph=True, dynamic=True)
    return inductor.without_compiling(entry), compiling


def relight_pieces(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    wrappers = [at for at, each in enumerate(examples) if _is_wrapped_weight(each)]
    progress, shows_copy = _Progress(_thread.attempt.name), would_show(graph.graph)
    build = partial(forward.build, begin=progress.begin, progress=progress.advance)
    try:
        passes = without_round_trips, unrepeatable
        compiled = inductor.compile_training(graph, examples, build, *passes, progress.advance)
    finally:
        progress.end()

    def call(*args: Any) -> Any:
        if _thread.attempt.only_compiles or (_thread.attempt.has_copy and shows_copy):
            raise _NotRun
        _thread.attempt.has_begun = True
        # The graph already holds what torch function modes made of the block's calls.
        with recorder.paused(), allocations.hidden(False), private.without_torch_function():
            if (present := recorder.current.recorder) is None:
                return compiled(*args)
            for place in wrappers:  # the graph gets their parts, which nothing marks as weights
                for part in tensors_in(args[place]):
                    present.writer.tracker.read(part, args[place])
            try:
                return compiled(*args)
            finally:
                present.writer.ready.clear()

    return call


def _is_wrapped_weight(argument: Any) -> bool:
    return isinstance(argument, Parameter) and private.is_wrapper_subclass(argument)


class _Progress:
    def __init__(self, name: str) -> None:
        self._name, self._start, self._is_shown = name, time.monotonic(), False

    def begin(self, pieces: int) -> None:
        ranks = torch.distributed
        self._is_shown = not (ranks.is_available() and ranks.is_initialized() and ranks.get_rank())
        self._show(f"relight: compiling {self._name}, {pieces} pieces and their backward ")

    def advance(self) -> None:
        self._show(".")

    def end(self) -> None:
        self._show(f" {time.monotonic() - self._start:.0f} s\n")

    def _show(self, text: str) -> None:
        if self._is_shown:
            print(text, end="", file=sys.stderr, flush=True)
