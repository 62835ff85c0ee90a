"""Builds a block's forward from its pieces. Replay runs the very same ones, so all plans agree."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from torch import SymInt
from torch.fx import Graph, GraphModule, Node, map_arg

from relight.compat import inductor
from relight.compiled.cutting import Piece, Role, Unfit, cut, op_of, roles_in, wanting_gradients
from relight.ir.op import Kind, Op
from relight.trace import recorder


def build(
    module: GraphModule,
    inputs: list[inductor.Input],
    begin: Callable[[int], None],
    progress: Callable[[], None],
) -> inductor.Boxed:
    """`begin` is told how many pieces there are to compile, and `progress` of each."""
    if any(each.is_written for each in inputs):
        raise Unfit("it writes to an argument, a buffer or a weight")
    builder = _Builder(module.graph)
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
    builder.copy(*module.graph.find_nodes(op="output"))
    run = GraphModule(module, builder.graph).forward

    def forward(arguments: list[Any]) -> Sequence[Any]:
        results: Sequence[Any] = run(*arguments)
        arguments.clear()
        return results

    return forward


class _Builder:
    def __init__(self, traced: Graph) -> None:
        self.roles = roles_in(traced)
        self.graph = Graph()
        placeholders = traced.find_nodes(op="placeholder")
        self._copies = {node: self.graph.placeholder(node.name) for node in placeholders}
        self._sizes = [node for node in placeholders if isinstance(node.meta["val"], SymInt)]

    def copy(self, node: Node) -> Node:
        """Views and sizes are made when they are first needed."""
        if node not in self._copies:
            self._copies[node] = self.graph.node_copy(node, self.copy)
        return self._copies[node]

    def add_alone(self, node: Node, gradients: int) -> None:
        call = _recorded(_compiled(op_of(node), gradients), node.target, node)
        args, kwargs = map_arg(node.args, self.copy), map_arg(node.kwargs, self.copy)
        self._copies[node] = self.graph.call_function(call, args, kwargs)

    def add_fused(self, piece: Piece) -> None:
        inside = self._with_views(piece)
        reads = [each for node in inside for each in node.all_input_nodes if each not in inside]
        reads = list(dict.fromkeys([*self._sizes, *reads]))
        makes = [node for node in piece if self._leaves(node, inside)]
        graph, copies = Graph(), {}
        for index, node in enumerate(reads):
            copies[node] = graph.placeholder(f"input_{index}")
            copies[node].meta["val"] = node.meta["val"]
        for node in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in makes))
        boxed = inductor.compile_piece(GraphModule({}, graph))

        fused = [op_of(node) for node in piece if node.target is not operator.getitem]
        names = ", ".join(dict.fromkeys(each.name for each in fused))
        op = _fused(names, any(each.leaves_gaps for each in fused))
        call = _recorded(op, lambda *args: boxed(list(args)), piece[-1])
        results = self.graph.call_function(call, tuple(map(self.copy, reads)))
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


def _recorded(op: Op, func: Any, node: Node) -> Callable[..., Any]:
    module = inductor.module_of(node)

    def call(*args: Any, **kwargs: Any) -> Any:
        if (present := recorder.current.recorder) is None:
            return func(*args, **kwargs)
        return present.compiled_call(op, func, args, kwargs, module)

    return call


# Traces compare ops by identity.
@lru_cache(maxsize=1024)
def _compiled(op: Op, gradients: int) -> Op:
    return replace(op, gradients=gradients)


@lru_cache(maxsize=1024)
def _fused(names: str, leaves_gaps: bool) -> Op:
    op = Op(f"fused({names})", Kind.POINTWISE, pure=True, raw=True, draws=False, gradients=0)
    return replace(op, leaves_gaps=leaves_gaps)
