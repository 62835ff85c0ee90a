"""What each node of a traced forward is to a tape, and how to take a part of that graph."""

import operator
from collections.abc import Collection, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from relight.compat import inductor, private
from relight.ir import ops
from relight.ir.op import Op

EXACT = "relight: exact"  # in a node's `meta`: backward relies on its last bit
SIZES = torch.SymInt | torch.SymFloat | torch.SymBool


class Unfit(Exception):
    """A graph that a tape could not replay, and why."""


class Role(Enum):
    FREE = "makes no storage: an input, a view, or arithmetic on sizes"
    ALONE = "is a kernel of its own, such as a product"
    PART = "is one result of such a kernel"
    FUSED = "shares a kernel with its neighbours"
    CHECK = "gives nothing, and may raise"


def role_of(node: Node) -> Role:
    target: Any = node.target
    value = node.meta.get("val")
    if node.op != "call_function" or is_view(node):
        return Role.FREE
    if inductor.depends_on_data(node):
        raise Unfit(f"the size of what {target} gives depends on the data")
    if isinstance(value, SIZES):
        return Role.FREE
    if target is operator.getitem:
        return Role.PART if role_of(node.all_input_nodes[0]) is Role.ALONE else Role.FUSED
    if is_opaque(node):
        if not inductor.is_kernel(target):
            raise Unfit(f"it calls {target}, which a tape cannot look into")
        return Role.FUSED
    if value is None:
        return Role.CHECK
    return Role.ALONE if (op := op_of(node)).flops or op.raw else Role.FUSED


def op_of(node: Node) -> Op:
    target: Any = node.target
    return Op(target.__name__) if is_opaque(node) else ops.describe(target)


def is_opaque(node: Node) -> bool:
    return not isinstance(node.target, private.OPERATOR_TYPES)


def is_view(node: Node) -> bool:
    target = node.all_input_nodes[0].target if node.target is operator.getitem else node.target
    is_view = isinstance(target, private.OPERATOR_TYPES) and target.is_view
    return is_view and bool(node.all_input_nodes)  # `conj` may be given a number


def base_of(node: Node) -> Node:
    return base_of(node.all_input_nodes[0]) if is_view(node) else node


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def is_floating(node: Node) -> bool:
    return is_tensor(node) and node.meta["val"].is_floating_point()


def jumps(node: Node) -> bool:
    """Whether the last bit of what it reads can decide its result, as in a comparison."""
    is_discrete = op_of(node).rounds or (is_tensor(node) and not is_floating(node))
    return is_discrete and any(map(is_floating, node.all_input_nodes))


def is_exact(node: Node) -> bool:
    """Whether only the forward's own code may make it again. Any other may round otherwise."""
    if is_opaque(node):  # a Triton kernel's integers may be choices, or an order that threads made
        found = private.tree_leaves(node.meta.get("val"))
        has_integers = any(isinstance(x, Tensor) and not x.is_floating_point() for x in found)
        return EXACT in node.meta or (has_integers and node.target is not operator.getitem)
    op, is_choice = op_of(node), role_of(node) is Role.FUSED and jumps(node)
    return EXACT in node.meta or op.discrete or is_choice or draws(node)


def draws(node: Node) -> bool:
    target: Any = node.target
    is_seeded = torch.Tag.nondeterministic_seeded in target.tags
    return is_seeded and inductor.argument(node, "dropout_p") != 0


def adds_in_any_order(node: Node) -> bool:
    given: Any = map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    return bool(is_floating(node) and (adds := op_of(node).adds) and adds(*given))


def may_write_twice(node: Node) -> bool:
    """By index, where any write may win. A sorting order names each place once."""
    if not op_of(node).names_twice or adds_in_any_order(node) or len(node.all_input_nodes) < 3:
        return False
    _, index, *others = node.all_input_nodes
    is_order = index.target is operator.getitem and op_of(index.all_input_nodes[0]).permutes
    return not (is_order and index.meta["val"].ndim == len(others) == 1)


def part_of(
    module: GraphModule, wanted: Sequence[Node], given: Collection[Node] = (), checks: bool = False
) -> tuple[GraphModule, list[Node]]:
    """The graph that makes `wanted`, and the tensors that it takes after the sizes.

    Those are inputs of `module`, or are among the `given`.
    """
    nodes = list(module.graph.nodes)
    needed = {*wanted, *[each for each in nodes if checks and role_of(each) is Role.CHECK]}
    for node in reversed(nodes):
        if node in needed and node not in given:
            needed.update(node.all_input_nodes)
    inputs = [x for x in nodes if x in needed and (x in given or x.op == "placeholder")]
    tensors, graph, copies = list(filter(is_tensor, inputs)), Graph(), dict[Node, Node]()
    for node in (*sizes_in(module), *tensors):
        copies[node] = graph.placeholder(f"input_{len(copies)}")
        copies[node].meta["val"] = node.meta["val"]
    for node in nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in wanted))
    return GraphModule(module, graph), tensors


def sizes_in(module: GraphModule) -> list[Node]:
    """Lists the graph's inputs that are numbers."""
    return [each for each in module.graph.find_nodes(op="placeholder") if not is_tensor(each)]
