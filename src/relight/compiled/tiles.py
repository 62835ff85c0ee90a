"""Row-wise calls of a tile as one function, compiled for any number of rows."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from relight.compat import allocations, inductor, private

Calls = Sequence[tuple[Callable[[list[Tensor]], Tensor], tuple[int, ...]]]  # with what each reads

SECONDS_PER_CALL = 2e-4  # for the host, with the guards and the node in the graph
_MOST_COMPILED = 128  # for calls whose constants keep changing
_entries: dict[Hashable, tuple[Callable[..., Any], ...]] = {}  # empty after a failure


def fuse(key: Hashable, calls: Calls, results: tuple[int, ...]) -> Callable[..., Any]:
    return partial(_run, key, calls, results)


def _in_turn(calls: Calls, results: tuple[int, ...], *inputs: Tensor) -> list[Tensor]:
    values = [*inputs]
    for call, reads in calls:
        values.append(call([values[each] for each in reads]))
    return [values[each] for each in results]


def _if_compiled(calls: Calls, results: tuple[int, ...], *inputs: Tensor) -> list[Tensor] | None:
    return _in_turn(calls, results, *inputs) if torch.compiler.is_compiling() else None


def _run(key: Hashable, calls: Calls, results: tuple[int, ...], *inputs: Tensor) -> Any:
    """Each kind of input has a compilation of its own, so replay finds the one that forward ran."""
    trains = torch.is_grad_enabled()
    given: Any = calls, results, *[each if trains else each.detach() for each in inputs]
    key, found = (key, results, trains, *map(_kind_of, given[2:])), None
    if key not in _entries and len(_entries) < _MOST_COMPILED:
        entry = FunctionType(_if_compiled.__code__.replace(), globals())
        compiling = torch.compile(entry, backend=_backend, fullgraph=True, dynamic=True)
        _entries[key] = inductor.without_compiling(entry), compiling
    if entries := _entries.get(key):
        with allocations.hidden(True), private.without_dispatch_modes():
            try:
                if (found := entries[0](*given)) is None:
                    with inductor.tracing_settings(fixes_ints=True):
                        found = entries[1](*given)
            except inductor.ERRORS:
                _entries[key] = ()
    return found or _in_turn(*given)


def _kind_of(x: Any) -> Hashable:
    order = sorted(range(x.ndim), key=x.stride().__getitem__)
    return x.dtype, x.device, x.requires_grad, x.is_contiguous(), *order, *[n == 1 for n in x.shape]


def _backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    compiled = inductor.compile_whole(graph, examples)

    def call(*args: Any) -> Any:
        with allocations.hidden(False):
            return compiled(*args)

    return call
