"""What a compiled backward must not redo, on traced graphs alone."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from relight.compat.launches import cast_together
from relight.compiled.redoing import scale_after_products, unrepeatable


def kept_of(function):
    """`function` takes a tensor that needs a gradient, and a buffer."""

    def joint(x, buffer, gradient):
        result = function(x, buffer)
        return result, torch.autograd.grad(result, x, gradient)[0]

    x = torch.rand(4, 4, requires_grad=True)
    graph = make_fx(joint, tracing_mode="fake")(x, torch.rand(4), torch.rand(4, 4)).graph
    nodes = list(graph.nodes)
    return {node.name for node in unrepeatable(nodes, nodes[-1].args[0][:1], {nodes[1]})}


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda x, _: x.sin().exp(), set()),
        (lambda x, _: x.cos() * (x.sin() - x.sin().mean() >= 0), {"ge"}),
        (lambda x, _: x.cos() * x.sin().floor().detach(), {"floor"}),
        (lambda x, _: x * x.sin().t().amax(0), {"sin", "amax"}),  # backward compares these two
        (lambda x, buffer: (x.sin() + buffer[None]).exp(), {"add"}),
        (lambda x, _: x.sigmoid().sin(), {"sigmoid"}),  # backward reads its result, and not `x`
        (lambda x, _: x.double().sin().float(), {"_to_copy"}),
    ],
)
def test_only_what_decides_a_jump_or_reads_what_may_change_is_kept(function, kept):
    assert kept_of(function) == kept


def test_work_on_a_frozen_weight_of_integers_is_kept():
    def joint(x, codes, gradient):
        result = (x.sin() + codes).exp()
        return result, torch.autograd.grad(result, x, gradient)[0]

    x = torch.rand(4, requires_grad=True)
    nodes = list(make_fx(joint, tracing_mode="fake")(x, torch.arange(4), torch.rand(4)).graph.nodes)
    assert [node.name for node in unrepeatable(nodes, nodes[-1].args[0][:1], set())] == ["add"]


def test_a_scaling_moves_behind_the_narrow_products_that_read_it():
    def adapter(gradient, up, hidden):
        scaled = (gradient * 2.0).view(-1, 64)
        return scaled @ up, scaled.t() @ hidden, (gradient * 3.0).view(-1, 64) @ up.repeat(1, 32)

    given = torch.randn(2, 32, 64), torch.randn(64, 2), torch.randn(64, 2)
    module = make_fx(adapter, tracing_mode="fake")(*given)
    scale_after_products(module.graph)
    module.recompile()
    torch.testing.assert_close(module(*given), adapter(*given))
    scalings = module.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
    assert sorted(each.meta["val"].numel() for each in scalings) == [128, 128, 4096]


def test_the_small_casts_at_either_end_of_a_graph_become_one_call_each():
    cast = torch.ops.prims.convert_element_type.default

    def adapters(x, down, up, large):
        hidden = x @ cast(down, torch.bfloat16).t()
        result = hidden @ cast(up, torch.bfloat16)
        return cast(hidden.t(), torch.float32), cast(result, torch.float32), cast(large, x.dtype)

    given = torch.randn(5, 8).bfloat16(), torch.randn(2, 8), torch.randn(8, 2).t()
    given += (torch.randn(2048, 1024),)
    module = make_fx(adapters, tracing_mode="fake")(*given)
    cast_together(module)
    torch.testing.assert_close(module(*given), adapters(*given), rtol=0, atol=0, check_stride=True)
    targets = [node.target for node in module.graph.nodes]
    assert (targets.count(torch.ops.aten._foreach_copy.default), targets.count(cast)) == (2, 1)
