"""A compiled forward as the calls of a trace, so that it is planned and reported like any block.

These calls are never made. There is one for each product, and one for each fused value that reaches
memory: because a product reads it, or because the forward gives it.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from relight.compat import inductor
from relight.compiled import nodes
from relight.compiled.nodes import Role, base_of, is_tensor, op_of
from relight.ir.op import Kind, Op
from relight.ir.records import RESULT, Call, Geometry, Make, Read
from relight.ir.trace import Unsure


class Kernel(NamedTuple):
    op: Op
    reads: list[Node]
    makes: list[Node]
    module: str


class Numbered(NamedTuple):
    """An outline, with the numbers that one tape has given to its inputs and results."""

    calls: list[Call]
    values: dict[Node, int]
    audited: list[int]  # the places of the results that hold no uninitialised memory


class Figures(NamedTuple):
    """Of the values that the forward does not give, and of the views that products read."""

    sizes: list[int]
    geometries: list[Geometry]
    views: list[Geometry]


class Outline:
    def __init__(self, module: GraphModule, results: list[Node], trained: set[Node]) -> None:
        """`trained` are the inputs that need a gradient."""
        roles = self._roles = {node: nodes.role_of(node) for node in module.graph.nodes}
        alone = [node for node, role in roles.items() if role is Role.ALONE]
        stored = {*results, *[base_of(each) for node in alone for each in node.all_input_nodes]}
        self._stored = {node for node in stored if roles[node] is Role.FUSED and is_tensor(node)}
        self._results, self._sizes = results, nodes.sizes_in(module)
        self._kernels: list[Kernel] = []
        for node, role in roles.items():
            if not trained.isdisjoint(node.all_input_nodes) and _may_have_gradient(node):
                trained = trained | {node}
            if role is Role.ALONE:
                self._add_alone(node, len(trained.intersection(node.all_input_nodes)))
            elif node in self._stored:
                self._add_fused(node)
        self.modules = [each.module for each in self._kernels]
        self._unseen = [x for each in self._kernels for x in each.makes if x not in results]
        self._views = [x for each in self._kernels for x in each.reads if nodes.is_view(x)]
        self._numbered: dict[Any, Numbered] = {}
        self._last: tuple[Sequence[Any], Figures] | None = None

    def _add_alone(self, node: Node, gradients: int) -> None:
        reads: list[Node] = []
        map_arg((node.args, node.kwargs), reads.append)
        reads = [each for each in reads if is_tensor(each) and base_of(each).op != "get_attr"]
        makes = [node] if is_tensor(node) else sorted(filter(is_tensor, node.users), key=_place)
        op = op_of(node).as_called(node.args, node.kwargs)
        op = _compiled(op, gradients, any(map(nodes.is_exact, [node, *makes])))
        if makes:
            self._kernels.append(Kernel(op, reads, makes, inductor.module_of(node)))

    def _add_fused(self, node: Node) -> None:
        inside, reads, waiting = {node}, set[Node](), list(node.all_input_nodes)
        while waiting:
            if (each := waiting.pop()) in inside or isinstance(each.meta.get("val"), nodes.SIZES):
                continue
            is_made = each in self._stored or self._roles[each] in (Role.ALONE, Role.PART)
            (reads if is_made or each.op == "placeholder" else inside).add(each)
            waiting += () if each in reads else each.all_input_nodes
        fused = [each for each in sorted(inside) if self._roles[each] is Role.FUSED]
        ops = [op_of(each) for each in fused if each.target is not operator.getitem]
        op = _fused(
            ", ".join(dict.fromkeys(each.name for each in ops)),
            any(map(nodes.is_exact, fused)),
            any(map(nodes.adds_in_any_order, fused)),
            any(each.leaves_gaps for each in ops),
        )
        self._kernels.append(Kernel(op, sorted(reads), [node], inductor.module_of(node)))

    def numbered(self, inputs: list[Node], real: Call, values: int, views: int) -> Numbered:
        """`real` is the call of the whole forward, on a tape with so many values and views."""
        if (found := self._numbered.get(key := (real.reads, real.makes, values, views))) is None:
            numbers = {node: read.value for node, read in zip(inputs, real.reads, strict=False)}
            numbers |= {node: x.value for node, x in zip(self._results, real.makes, strict=True)}
            numbers |= {node: values + place for place, node in enumerate(self._unseen)}
            viewed = {node: views + place for place, node in enumerate(self._views)}
            calls = [_call_of(each, numbers, viewed) for each in self._kernels]
            # What a kernel gives for its own backward often has padding.
            firsts = {call.makes[0].value for call in calls} - Unsure().after(calls).with_gaps
            audited = [at for at, node in enumerate(self._results) if numbers[node] in firsts]
            found = self._numbered[key] = Numbered(calls, numbers, audited)
        return found

    def figures(self, sizes: Sequence[Any]) -> Figures:
        """For the numbers that the forward is given."""
        if self._last is None or self._last[0] != sizes:
            evaluate = inductor.evaluator(self._sizes, sizes)

            def geometry_of(node: Node) -> Geometry:
                x = node.meta["val"]
                size, stride = torch.Size(map(evaluate, x.shape)), tuple(map(evaluate, x.stride()))
                return Geometry(size, stride, 0, x.dtype)

            made = list(map(geometry_of, self._unseen))
            views = list(map(geometry_of, self._views))
            self._last = sizes, Figures([each.nbytes for each in made], made, views)
        return self._last[1]


def _call_of(kernel: Kernel, numbers: dict[Node, int], views: dict[Node, int]) -> Call:
    pairs = enumerate(kernel.reads)
    reads = tuple(Read(at, numbers[base_of(node)], views.get(node), False) for at, node in pairs)
    makes = tuple(Make(RESULT, at, numbers[node], False) for at, node in enumerate(kernel.makes))
    return Call(kernel.op, reads, makes)


def _place(part: Node) -> Any:
    return part.args[1]


def _may_have_gradient(node: Node) -> bool:
    value = node.meta.get("val")
    return (
        value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, tuple | dict)
    )


# Traces compare ops by identity.
@lru_cache(maxsize=1024)
def _compiled(op: Op, gradients: int, is_exact: bool) -> Op:
    return replace(op, gradients=gradients, discrete=is_exact)


@lru_cache(maxsize=1024)
def _fused(names: str, is_exact: bool, wobbles: bool, leaves_gaps: bool) -> Op:
    op = Op(f"fused({names})", Kind.POINTWISE, gradients=0)
    return replace(op, discrete=is_exact, wobbles=wobbles, leaves_gaps=leaves_gaps)
