"""A tile as one compiled graph for any number of rows: one for forward, and one for backward.

The second makes forward's values again by itself, and leaves out those that no gradient needs.
"""

from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from relight.compat import allocations, inductor, private
from relight.compiled.redoing import scale_after_products, without_round_trips

Calls = Sequence[tuple[Callable[..., Any], tuple[int, ...]]]  # with the slots that each reads

_MOST_COMPILED = 128  # for calls whose constants keep changing
_entries: dict[Hashable, tuple[Callable[..., Any], ...]] = {}  # empty after a failure


def run(
    key: Hashable, calls: Calls, inputs: Sequence[Tensor], others: list[Sequence[Any]]
) -> Tensor | None:
    """The last call's result, or None if the compiler fails. With gradients on, it has no values.

    Each kind of input has a compilation of its own, so replay finds the one that forward ran.
    """
    trains = torch.is_grad_enabled()
    given = calls, [each if trains else each.detach() for each in inputs], others
    key = key, trains, *map(_kind_of, given[1])
    if key not in _entries and len(_entries) < _MOST_COMPILED:
        entry = FunctionType(_if_compiled.__code__.replace(), globals())
        compiling = torch.compile(entry, backend=_backend, fullgraph=True, dynamic=True)
        _entries[key] = inductor.without_compiling(entry), compiling
    found: Tensor | None = None
    if entries := _entries.get(key):
        with allocations.hidden(True), private.without_dispatch_modes():
            try:
                if (found := entries[0](*given)) is None:
                    with inductor.tracing_settings(fixes_ints=True):
                        found = entries[1](*given)
            except inductor.ERRORS:
                _entries[key] = ()
    return found


def _if_compiled(calls: Calls, inputs: list[Tensor], others: list[Sequence[Any]]) -> Any:
    if not torch.compiler.is_compiling():
        return None
    values = [*inputs]
    for (call, reads), own in zip(calls, others, strict=True):
        made = call(*[values[each] for each in reads], *own)
        values += [made] if isinstance(made, Tensor) else made
    return _Unread.apply(values[-1]) if values[-1].requires_grad else values[-1]


class _Unread(torch.autograd.Function):
    """Its result depends on no value, so the compiler leaves all work to the backward graph."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _kind_of(x: Any) -> Hashable:
    order = sorted(range(x.ndim), key=x.stride().__getitem__)
    return x.dtype, x.device, x.requires_grad, x.is_contiguous(), *order, *[n == 1 for n in x.shape]


def _backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    def simplify(graph: fx.Graph) -> None:
        without_round_trips(graph, inputs_may_change=False)
        scale_after_products(graph)

    def build(module: fx.GraphModule, _: object) -> inductor.Boxed:
        simplify(module.graph)  # a graph with no backward has not been
        module.recompile()
        return inductor.compile_graph(module)

    compiled = inductor.compile_training(graph, examples, build, simplify, lambda *_: ())

    def call(*args: Any) -> Any:
        with allocations.hidden(False):
            return compiled(*args)

    return call
