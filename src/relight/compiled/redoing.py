"""A compiled backward redoes forward's pointwise work. This finds what it must not redo."""

import operator
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph, Node

from relight.compat import inductor
from relight.compiled.nodes import EXACT, base_of, is_tensor, is_view, jumps

_aten = torch.ops.aten
_NARROW = 4  # times smaller
_CASTS = (torch.ops.prims.convert_element_type.default, torch.ops.aten._to_copy.default)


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
    calls = [node for node in nodes if _makes_tensors(node)]
    eager_forward = forward.union(filter(inductor.was_traced_in_forward, calls))
    exposed = {node for node in nodes if node.op == "placeholder" and is_tensor(node)}
    exposed.update(map(base_of, filter(is_tensor, results)))  # the caller may write those too
    eager_backward = [node for node in calls if node not in eager_forward]
    unread = exposed - {base_of(each) for node in eager_backward for each in node.all_input_nodes}
    for node in calls:
        reads = [base_of(each) for each in node.all_input_nodes]
        # Another kernel may round otherwise, and then no element equals the maximum of them all.
        if jumps(node):
            for each in (node,) if node in forward else forward.intersection(reads):
                each.meta[EXACT] = True
                yield each
        # These may change before backward, and eager training would not notice.
        if node in eager_forward and any(each in constants or each in unread for each in reads):
            yield node


def simplify(graph: Graph) -> None:
    without_round_trips(graph, inputs_may_change=True)
    _copy_before_widening(graph)
    scale_after_products(graph)


def scale_after_products(graph: Graph) -> None:
    """`(x * c) @ w` becomes `(x @ w) * c`, where only products with smaller results read `x * c`.

    An adapter's scaling would otherwise copy the gradient of every wide tensor.
    """
    for node in graph.find_nodes(op="call_function", target=_aten.mul.Tensor):
        factor = node.args[1]
        if type(factor) not in (int, float) or not (readers := _products_of(node)):
            continue
        value, own = node.meta["val"], node.all_input_nodes[0].meta["val"]
        is_like = value.dtype is own.dtype and str(value.stride()) == str(own.stride())
        size = inductor.evaluator([], [])
        is_smaller = all(
            _NARROW * size(x.meta["val"].numel()) < size(value.numel()) for x in readers
        )
        # In float16, a product that is not scaled yet could overflow or vanish.
        if (
            is_like
            and is_smaller
            and value.dtype is not torch.float16
            and len(set(readers)) == len(readers)
        ):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
            for product in readers if factor != 1 else ():
                with graph.inserting_after(product):
                    scaled = graph.call_function(_aten.mul.Tensor, (product, factor))
                scaled.meta = dict(product.meta)
                product.replace_all_uses_with(scaled, partial(operator.is_not, scaled))


def _products_of(node: Node) -> list[Node]:
    """Lists the products that read `node` or its views. Empty if anything else reads it."""
    found: list[Node] = []
    for user in node.users:
        is_product = user.target is _aten.mm.default and user.args[0] is not user.args[1]
        if not (own := [user] if is_product else _products_of(user) if is_view(user) else []):
            return []
        found += own
    return found


def _copy_before_widening(graph: Graph) -> None:
    """A norm saves its input in float32. A copy of that input is as safe, in half the bytes."""
    for node in [each for each in graph.nodes if each.target in _CASTS]:
        source, value = node.all_input_nodes[0], node.all_input_nodes[0].meta["val"]
        is_wider = node.meta["val"].itemsize > value.itemsize and value.is_floating_point()
        if is_wider and source.op == "placeholder" and inductor.was_traced_in_forward(node):
            with graph.inserting_before(node), value.fake_mode:
                copy = graph.call_function(torch.ops.aten.clone.default, (source,))
                copy.meta = node.meta | {"val": value.detach().clone(), "tensor_meta": None}
            node.replace_input_with(source, copy)


def without_round_trips(graph: Graph, inputs_may_change: bool) -> None:
    """PEFT casts an adapter's input to float32, and autocast casts it back. Read the original."""
    for node in list(graph.nodes):
        if node.target not in _CASTS or (wide := node.all_input_nodes[0]).target not in _CASTS:
            continue
        source = wide.all_input_nodes[0]
        first, middle, last = (each.meta["val"] for each in (source, wide, node))
        is_exact = first.dtype.is_floating_point and first.dtype.itemsize == 2
        is_exact &= middle.dtype is torch.float32 and last.dtype is first.dtype
        is_like = first.device == last.device and str(first.stride()) == str(last.stride())
        # An input may be written before backward, and a result must not come to be an alias.
        may_change = inputs_may_change and base_of(source).op == "placeholder"
        if is_exact and is_like and not (may_change or _is_given(node)):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
            if not wide.users:
                graph.erase_node(wide)


def _is_given(node: Node) -> bool:
    return any(x.op == "output" or (is_view(x) and _is_given(x)) for x in node.users)


def _makes_tensors(node: Node) -> bool:
    is_call = node.op == "call_function" and not is_view(node)
    return is_call and isinstance(node.meta.get("val"), Tensor | tuple | list)
