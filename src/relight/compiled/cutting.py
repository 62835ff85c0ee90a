"""Cuts a traced forward into pieces: costly calls stand alone, and the work between is fused."""

import math
import operator
from collections.abc import Iterator
from enum import Enum
from typing import Any

import networkx as nx
import torch
from torch import Tensor
from torch.fx import Graph, Node

from relight.compat import inductor, private
from relight.ir import ops
from relight.ir.op import Op

Piece = list[Node]

_TRIFLE = 8  # times smaller than the largest weight


class Unfit(Exception):
    """A graph that a tape could not replay, and why."""


class Role(Enum):
    FREE = "makes no storage: an input, a view, or arithmetic on sizes"
    ALONE = "runs as in eager mode, as a call of its own"
    FUSED = "is compiled together with its neighbours"
    CHECK = "gives nothing, and may raise"


def op_of(node: Node) -> Op:
    target: Any = node.target
    return Op(target.__name__) if is_opaque(node) else ops.describe(target)


def roles_in(graph: Graph) -> dict[Node, Role]:
    roles: dict[Node, Role] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            roles[node] = Role.FREE
        elif node.target is operator.getitem:
            is_fused = roles[node.all_input_nodes[0]] is Role.FUSED
            roles[node] = Role.FUSED if is_fused else Role.FREE
        else:
            roles[node] = _role_of_call(node)
    return roles


def _role_of_call(node: Node) -> Role:
    target: Any = node.target
    if inductor.depends_on_data(node):
        raise Unfit(f"the size of what {target} gives depends on the data")
    if isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool):
        return Role.FREE
    if is_opaque(node):
        if not inductor.is_kernel(target):
            raise Unfit(f"it calls {target}, which a tape cannot look into")
        return Role.FUSED  # with the allocations that it fills
    if target.is_view:
        return Role.FREE
    if node.meta.get("val") is None and target.namespace == "aten":
        return Role.CHECK
    op = op_of(node)
    # The recorder has rules for these: it rewinds generators, and checks what may not repeat.
    has_rule = op.discrete or op.adds or op.names_twice or op.pinned_if or op.raw or op.writes
    is_alone = op.flops or has_rule or not op.kind.replayable or draws(node)
    return Role.ALONE if is_alone else Role.FUSED


def is_opaque(node: Node) -> bool:
    return not isinstance(node.target, private.OPERATOR_TYPES)


def draws(node: Node) -> bool:
    target: Any = node.target
    if target.namespace not in ("aten", "prims"):
        return True
    is_seeded = torch.Tag.nondeterministic_seeded in target.tags
    return is_seeded and inductor.argument(node, "dropout_p") != 0


def cut(graph: Graph, roles: dict[Node, Role]) -> Iterator[Piece]:
    """In the order in which they run. Calls that stand alone keep theirs, as their draws must."""
    place = {node: index for index, node in enumerate(graph.nodes)}
    # Work waits for the first call that needs it, so that as much as possible joins it.
    due: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        is_fixed = roles[node] in (Role.ALONE, Role.CHECK) or not node.users
        due[node] = place[node] if is_fixed else min(due[user] for user in node.users)

    joined: nx.Graph[Node] = nx.Graph()
    for node in graph.nodes:
        if roles[node] is Role.FUSED:
            joined.add_node(node)
            sources = _sources(node, roles)
            if node.target is operator.getitem:  # a tuple cannot leave a piece
                due[node] = due[node.all_input_nodes[0]]
            joined.add_edges_from(
                (node, each) for each in sources if each in joined and due[each] == due[node]
            )
    pieces = [sorted(part, key=place.__getitem__) for part in nx.connected_components(joined)]
    trifles, pieces = _trifles_among(graph, pieces, roles)
    yield from [trifles] if trifles else []
    pieces += [[node] for node in graph.nodes if roles[node] in (Role.ALONE, Role.CHECK)]
    yield from sorted(pieces, key=lambda x: (min(map(due.__getitem__, x)), place[x[-1]]))


def _trifles_among(
    graph: Graph, pieces: list[Piece], roles: dict[Node, Role]
) -> tuple[Piece, list[Piece]]:
    """Small work on weights, such as the casts of all adapters, is one piece. And the others."""
    sizes = [_fixed_bytes(each) for each in graph.find_nodes(op="placeholder")]
    most = max([each for each in sizes if each < math.inf], default=0) / _TRIFLE
    trifles, others = list[Node](), []
    for piece in pieces:
        sources = {each for node in piece for each in _sources(node, roles)}
        if sources.issubset(piece) and all(_fixed_bytes(node) <= most for node in piece):
            trifles += piece
        else:
            others.append(piece)
    return trifles, others


def _fixed_bytes(node: Node) -> float:
    """Infinite if they depend on the batch."""
    value = node.meta.get("val")
    is_fixed = isinstance(value, Tensor) and all(type(each) is int for each in value.shape)
    if not (isinstance(value, Tensor) and is_fixed):
        return math.inf
    return math.prod(value.shape) * value.dtype.itemsize


def _sources(node: Node, roles: dict[Node, Role]) -> Iterator[Node]:
    """What it reads, seen through views."""
    for each in node.all_input_nodes:
        yield from _sources(each, roles) if roles[each] is Role.FREE else (each,)


def wanting_gradients(graph: Graph, inputs: list[inductor.Input]) -> set[Node]:
    """Autograd sees none of these calls, so the price of their backward is worked out from this."""
    placeholders = graph.find_nodes(op="placeholder")
    found = {node for node, each in zip(placeholders, inputs, strict=True) if each.requires_grad}
    for node in graph.nodes:
        value = node.meta.get("val")
        may = value.is_floating_point() if isinstance(value, Tensor) else type(value) is tuple
        if may and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
