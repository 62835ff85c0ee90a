"""A compiled backward redoes forward's pointwise work. This finds what it must not redo."""

import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from relight.compat import private

_ROUNDINGS = {getattr(torch.ops.aten, name) for name in ("ceil", "floor", "round", "sign", "trunc")}


def unrepeatable(
    nodes: Sequence[Node], results: Sequence[Node], constants: set[Node]
) -> Iterator[Node]:
    """Among the `nodes` of forward and backward together, in the order in which they run.

    `results` are forward's, and `constants` the inputs that are not weights and need no gradient.
    """
    forward = set(results)
    for node in reversed(nodes):
        if node in forward:
            forward.update(node.all_input_nodes)
    for node in nodes:
        if not isinstance(node.meta.get("val"), Tensor) or _is_view(node):
            continue
        reads = [_base_of(each) for each in node.all_input_nodes]
        # Another kernel may round otherwise, and then no element equals the maximum of them all.
        if _jumps(node):
            yield from (node,) if node in forward else forward.intersection(reads)
        # A buffer may be updated before backward, which eager training need not notice.
        if node in forward and not constants.isdisjoint(reads):
            yield node


def _jumps(node: Node) -> bool:
    """Whether the last bit of what it reads can decide its result, as in a comparison."""
    is_rounding = getattr(node.target, "overloadpacket", None) in _ROUNDINGS
    return any(map(_is_floating, node.all_input_nodes)) and (is_rounding or not _is_floating(node))


def _is_floating(node: Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and value.is_floating_point()


def _is_view(node: Node) -> bool:
    target = node.all_input_nodes[0].target if node.target is operator.getitem else node.target
    return isinstance(target, private.OPERATOR_TYPES) and target.is_view


def _base_of(node: Node) -> Node:
    return _base_of(node.all_input_nodes[0]) if _is_view(node) else node
