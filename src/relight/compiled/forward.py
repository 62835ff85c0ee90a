"""Builds a block's forward from its pieces. Replay runs the very same ones, so all plans agree."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import SymInt
from torch.fx import Graph, GraphModule, Node, map_arg

from relight.compat import inductor, private
from relight.compiled import static
from relight.compiled.cutting import (
    Piece,
    Role,
    Unfit,
    cut,
    draws,
    is_opaque,
    op_of,
    roles_in,
    wanting_gradients,
)
from relight.compiled.precedent import Precedent, precedent_of
from relight.ir.op import Kind, Op
from relight.trace import recorder
from relight.trace.kernels import Kernel
from relight.trace.recorder import Recorder
from relight.values.kinds import is_dense

_aten = torch.ops.aten
# These take half the host's time that the operators do.
_BINDINGS: dict[Any, Any] = {
    getattr(_aten, name).default: getattr(torch, name, None) or getattr(torch.Tensor, name)
    for name in ("mm", "bmm", "addmm", "view", "permute", "unsqueeze", "expand")
}


def build(
    module: GraphModule,
    inputs: list[inductor.Input],
    results: int,
    begin: Callable[[int], None],
    progress: Callable[[], None],
) -> inductor.Boxed:
    """`begin` is told how many pieces there are to compile, and `progress` of each."""
    if any(each.is_written for each in inputs):
        raise Unfit("it writes to an argument, a buffer or a weight")
    builder = _Builder(module)
    pieces = list(cut(module.graph, builder.roles))
    trained = wanting_gradients(module.graph, inputs)
    begin(sum(builder.roles[piece[0]] is Role.FUSED for piece in pieces))
    for piece in pieces:
        if (role := builder.roles[first := piece[0]]) is Role.FUSED:
            builder.add_fused(piece)
            progress()
        elif role is Role.ALONE:
            builder.add_alone(first, len(trained.intersection(first.all_input_nodes)))
        else:
            builder.copy(first)
            builder.is_regular = False  # straight code would leave the check out
    builder.copy(*module.graph.find_nodes(op="output"))
    return _Forward(module, builder, results)


class _Call(NamedTuple):
    """As a tape knows it."""

    op: Op
    func: Any
    module: str
    kernel: Kernel | None = None


class _Forward:
    """One graph's: as it is, as a repeat of the last recorded run, or call by call on a tape."""

    def __init__(self, module: GraphModule, builder: "_Builder", results: int) -> None:
        self._results, self._is_regular = results, builder.is_regular
        self._plainly = GraphModule(module, builder.graph).forward
        self._calls = list(builder.calls.values())
        with builder.graph.inserting_before():
            caller = builder.graph.placeholder("caller")
        for place, node in enumerate(builder.calls):
            node.target, node.args, node.kwargs = (
                _through,
                (caller, place, node.args, node.kwargs),
                {},
            )
        self._by_calls = GraphModule(module, builder.graph).forward
        self._last: Precedent | None = None

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        present = recorder.current.recorder
        outputs = self._plainly(*arguments) if present is None else self._taped(present, arguments)
        arguments.clear()
        return outputs

    def _taped(self, present: Recorder, arguments: list[Any]) -> Sequence[Any]:
        writer, tracker = present.writer, present.writer.tracker
        tracker.compiled_graphs += 1
        is_first = self._is_regular and not (tracker.sizes or tracker.storages or writer.follower)
        last = self._last if is_first else None
        if last and (found := static.repeat(last, self._by_calls, writer, arguments)):
            self._last = found[0]
            return found[1]

        def record(place: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            op, func, module, kernel = self._calls[place]
            return present.compiled_call(op, func, args, kwargs, module, kernel)

        for each in arguments if is_first else ():  # as they are given, whatever view is read first
            if isinstance(each, torch.Tensor) and is_dense(each):
                tracker.read(each)
        outputs: Sequence[Any] = self._by_calls(record, *arguments)
        if is_first and writer is present.writer:
            present.take_over()
            if len(tracker.calls) == len(self._calls):
                self._last = precedent_of(tracker, arguments, outputs, self._results)
        return outputs


class _Builder:
    def __init__(self, traced: GraphModule) -> None:
        self.roles, self._traced = roles_in(traced.graph), traced
        self.graph = Graph()
        self.calls: dict[Node, _Call] = {}
        self.is_regular = True  # nothing in it is checked or pinned
        placeholders = traced.graph.find_nodes(op="placeholder")
        self._copies = {node: self.graph.placeholder(node.name) for node in placeholders}
        self._sizes = [node for node in placeholders if isinstance(node.meta["val"], SymInt)]

    def copy(self, node: Node) -> Node:
        """Views and sizes are made when they are first needed."""
        if node not in self._copies:
            made = self._copies[node] = self.graph.node_copy(node, self.copy)
            made.target = _BINDINGS.get(node.target, node.target)
        return self._copies[node]

    def add_alone(self, node: Node, gradients: int) -> None:
        op, func = op_of(node), _BINDINGS.get(node.target, node.target)
        has_rule = op.discrete or op.adds or op.names_twice or op.pinned_if
        self.is_regular &= op.kind.replayable and not has_rule
        op = _compiled(op, gradients, draws(node)) if op.kind.replayable else op
        args, kwargs = map_arg(node.args, self.copy), map_arg(node.kwargs, self.copy)
        call = self._copies[node] = self.graph.call_function(func, args, kwargs)
        self.calls[call] = _Call(op, func, inductor.module_of(node))

    def add_fused(self, piece: Piece) -> None:
        inside = self._with_views(piece)
        reads = [each for node in inside for each in node.all_input_nodes if each not in inside]
        inside = {**{each: None for each in reads if _is_subgraph(each)}, **inside}
        reads = [each for each in dict.fromkeys([*self._sizes, *reads]) if each not in inside]
        makes = [node for node in piece if self._leaves(node, inside)]
        graph, copies = Graph(), {}
        for index, node in enumerate(reads):
            copies[node] = graph.placeholder(f"input_{index}")
            copies[node].meta["val"] = node.meta["val"]
        for node in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in makes))
        func = inductor.compile_piece(GraphModule(self._traced, graph))

        calls = [node for node in piece if node.target is not operator.getitem]
        fused = [op_of(node) for node in calls]
        names = ", ".join(dict.fromkeys(each.name for each in fused))
        op = _fused(names, any(each.leaves_gaps for each in fused))
        kernel = None
        if any(map(is_opaque, calls)):
            op, self.is_regular = Op(op.name, Kind.PINNED), False
            kernel = Kernel(op.name, partial(_python_of, _wrapped_operators(calls)), __name__)
        results = self.graph.call_function(func, tuple(map(self.copy, reads)))
        self.calls[results] = _Call(op, func, inductor.module_of(piece[-1]), kernel)
        for place, node in enumerate(makes):
            self._copies[node] = self.graph.call_function(operator.getitem, (results, place))

    def _with_views(self, piece: Piece) -> dict[Node, None]:
        """In order, with the views that lie between its nodes."""
        inside: dict[Node, None] = {}

        def follows(node: Node) -> bool:
            if node not in inside and self.roles[node] is Role.FREE:
                inside.update({node: None} if sum(map(follows, node.all_input_nodes)) else {})
            return node in inside

        for node in piece:
            for each in node.all_input_nodes:
                follows(each)
            inside[node] = None
        return inside

    def _leaves(self, node: Node, inside: dict[Node, None]) -> bool:
        """Whether anything outside reads it, or a view of it."""
        return any(
            user not in inside or (self.roles[user] is Role.FREE and self._leaves(user, inside))
            for user in node.users
        )


def _is_subgraph(node: Node) -> bool:
    """Such as the function that flex attention applies to its scores."""
    return node.op == "get_attr" and not isinstance(node.meta.get("val"), torch.Tensor)


def _through(caller: Callable[..., Any], place: int, args: Any, kwargs: Any) -> Any:
    return caller(place, args, kwargs)


# Traces compare ops by identity.
@lru_cache(maxsize=1024)
def _compiled(op: Op, gradients: int, draws: bool) -> Op:
    return replace(op, gradients=gradients, draws=draws)


@lru_cache(maxsize=1024)
def _fused(names: str, leaves_gaps: bool) -> Op:
    op = Op(f"fused({names})", Kind.POINTWISE, pure=True, raw=True, draws=False, gradients=0)
    return replace(op, leaves_gaps=leaves_gaps)


def _wrapped_operators(calls: list[Node]) -> list[str]:
    given = [each for node in calls for each in node.args]
    return [private.operator_name(x) for x in given if isinstance(x, private.OPERATOR_TYPES)]


def _python_of(operators: list[str]) -> list[Any]:
    return [code for name in operators for code in private.custom_operator_kernels(name)]
