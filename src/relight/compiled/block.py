"""Runs a block through torch's compiler: traced whole, for any length, and once for all alike."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Parameter

from relight.compat import allocations, inductor, private
from relight.compiled import forward
from relight.compiled.cutting import Unfit
from relight.compiled.redoing import unrepeatable
from relight.trace import recorder


@dataclass(slots=True)
class Attempt:
    """One call of a block."""

    name: str
    refusal: str  # why it must not be traced, if nothing that was compiled before will do
    was_traced: bool = False
    has_begun: bool = False


_thread = threading.local()  # .attempt


def run(attempt: Attempt, kind: type, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Raises `Unfit` only while nothing of `function` has run."""
    _thread.attempt = attempt
    try:
        # The compiler's guards must not see what depends on the plan.
        with recorder.paused(), allocations.hidden(True), inductor.tracing_settings():
            return _entry_for(kind)(function, args, kwargs)
    except inductor.ERRORS as error:
        if attempt.has_begun:
            raise
        raise Unfit(attempt.refusal or inductor.first_line_of(error)) from None
    finally:
        _thread.attempt = None


def _enter(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_compiling():
        raise Unfit("torch's compiler is switched off")
    _tracing_begins()
    return function(*args, **kwargs)


@private.run_while_compiling
def _tracing_begins() -> None:
    if _thread.attempt.refusal:
        raise Unfit(_thread.attempt.refusal)
    _thread.attempt.was_traced = True


@cache
def _entry_for(kind: type) -> Callable[..., Any]:
    """The compiler keeps its work by code object, so each class of block gets one."""
    entry = FunctionType(_enter.__code__.replace(co_name=kind.__name__), _enter.__globals__)
    return torch.compile(entry, backend=relight_pieces, fullgraph=True, dynamic=True)


def relight_pieces(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    for each in examples:
        if isinstance(each, Tensor) and type(each) not in (Tensor, Parameter):
            raise Unfit(f"it reads a {type(each).__name__}, which only the eager tape takes apart")
    progress = _Progress(_thread.attempt.name)
    build = partial(forward.build, begin=progress.begin, progress=progress.advance)
    try:
        compiled = inductor.compile_training(graph, examples, build, unrepeatable, progress.advance)
    finally:
        progress.end()

    def call(*args: Any) -> Any:
        _thread.attempt.has_begun = True
        # The graph already holds what torch function modes made of the block's calls.
        with allocations.hidden(False), private.without_torch_function():
            return compiled(*args)

    return call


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
