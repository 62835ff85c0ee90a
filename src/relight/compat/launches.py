"""Merges a compiled graph's small casts, each of which would cost the host a launch.

Under autocast, a block with adapters casts a dozen small weights as it begins, and their gradients
as its backward ends. Inductor makes one kernel of a `_foreach` operator, as it does for optimizers.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

_CAST = torch.ops.prims.convert_element_type.default
_MOST_ITEMS = 2**20  # beyond, a cast takes the device longer than its launch takes the host


def cast_together(module: GraphModule) -> None:
    """Makes one call of the small casts of inputs, and one of those that only give results."""
    graph = module.graph
    casts = [x for x in graph.find_nodes(op="call_function", target=_CAST) if _is_small_matrix(x)]
    first = [each for each in casts if each.all_input_nodes[0].op == "placeholder"]
    last = [x for x in casts if x not in first and all(y.op == "output" for y in x.users)]
    for group, before in (first, first[:1]), (last, graph.find_nodes(op="output")):
        if len(group) > 1:
            with graph.inserting_before(before[0]):
                made = _as_one_call(graph, group)
            for cast, copy in zip(group, made, strict=True):
                cast.replace_all_uses_with(copy)
                graph.erase_node(cast)
    module.recompile()


def _is_small_matrix(node: Node) -> bool:
    """Whether it is one at every length of the batch, as a weight is."""
    value = node.meta["val"]
    is_fixed = all(type(each) is int for each in (*value.shape, *value.stride()))
    return is_fixed and value.ndim == 2 and value.numel() <= _MOST_ITEMS


def _as_one_call(graph: Graph, casts: list[Node]) -> list[Node]:
    def add(target: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(target, args, kwargs)
        node.meta["val"] = value
        return node

    values, empty = [each.meta["val"] for each in casts], torch.ops.aten.empty_strided.default
    blanks = [
        add(empty, x, [*x.shape], [*x.stride()], dtype=x.dtype, device=x.device) for x in values
    ]
    sources = [each.args[0] for each in casts]
    copies = add(torch.ops.aten._foreach_copy.default, values, blanks, sources)
    return [add(operator.getitem, each, copies, place) for place, each in enumerate(values)]
