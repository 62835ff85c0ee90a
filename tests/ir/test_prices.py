"""Each price against what torch counts in the kernels that the same call reaches."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from relight.integrations import flash_attention  # noqa: F401  (it registers its rules)
from relight.ir import ops, rules
from relight.plan.profile import profile_of
from relight.trace import recorder, selftest
from relight.trace.request import Request


class Noting(Request):
    def recorded(self, tape, example):
        self.layout = tape.layout


def priced(function, *inputs):
    assert not selftest.failure()
    recorder.record(request := Noting(), torch.device("cpu"), lambda: function(*inputs))
    return sum(forward for forward, _ in profile_of(request.layout).flops)


def counted(function, *inputs):
    """With the fused kernels off for which torch has no formula."""
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None)
    with unfused, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        function(*inputs)
    return counter.get_total_flops()


def tensors(*sizes):
    return [torch.randn(size, requires_grad=True) for size in sizes]


def einsum(equation):
    return lambda *operands: torch.einsum(equation, *operands)


def calling(module, **options):
    return lambda *inputs: module(*inputs, **options)


sdpa = F.scaled_dot_product_attention
QKV = (2, 4, 6, 8), (2, 4, 10, 8), (2, 4, 10, 8)
HEADS = nn.MultiheadAttention(8, 2)
CASES = {
    "linear": (F.linear, (2, 3, 5), (7, 5), (7,)),
    "matmul": (torch.matmul, (2, 1, 3, 5), (4, 5, 7)),
    "rmatmul": (torch.Tensor.__rmatmul__, (5, 7), (3, 5)),
    "mm": (torch.mm, (3, 5), (5, 7)),
    "bmm": (torch.bmm, (2, 3, 5), (2, 5, 7)),
    "addmm": (torch.addmm, (7,), (3, 5), (5, 7)),
    "baddbmm": (torch.baddbmm, (7,), (2, 3, 5), (2, 5, 7)),
    "inner": (torch.inner, (2, 3, 5), (7, 5)),
    "tensordot": (torch.tensordot, (2, 3, 5), (3, 5, 7)),
    "einsum": (einsum("bhqd,bhkd->bhqk"), *QKV[:2]),
    "einsum over two axes": (einsum("bshd,hde->bse"), (2, 3, 4, 5), (4, 5, 7)),
    "einsum over the first": (einsum("ki, kj"), (9, 3), (9, 5)),
    "einsum with an ellipsis": (einsum("...ij,...jk->...ik"), (2, 4, 3, 5), (4, 5, 7)),
    "einsum of three": (einsum("ij,jk,kl->il"), (2, 9), (9, 3), (3, 11)),
    "einsum that only multiplies": (einsum("i,j->ij"), (3,), (5,)),
    "conv1d": (nn.Conv1d(4, 6, 3, groups=2), (4, 9)),
    "conv2d": (nn.Conv2d(4, 6, 3, stride=2), (2, 4, 9, 9)),
    "conv3d": (nn.Conv3d(2, 3, 2), (2, 2, 4, 4, 4)),
    "conv_transpose1d": (nn.ConvTranspose1d(4, 6, 3, groups=2), (4, 9)),
    "conv_transpose2d": (nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
    "attention": (sdpa, *QKV),
    "masked attention": (lambda *qkv: sdpa(*qkv, attn_mask=torch.ones(6, 10) > 0), *QKV),
    "grouped attention": (calling(sdpa, enable_gqa=True), QKV[0], (2, 2, 10, 8), (2, 2, 10, 3)),
    "MultiheadAttention": (lambda x: HEADS(x, x, x), (5, 3, 8)),
    "cross attention": (
        calling(nn.MultiheadAttention(8, 2, kdim=4, vdim=6, batch_first=True), need_weights=False),
        *[(3, 5, 8), (3, 7, 4), (3, 7, 6)],
    ),
    "LSTM": (nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3), (5, 2, 4)),
    "GRU": (nn.GRU(4, 6, batch_first=True), (2, 5, 4)),
    "RNN": (nn.RNN(4, 6), (5, 4)),
    "LSTMCell": (nn.LSTMCell(4, 6), (2, 4)),
    "GRUCell": (nn.GRUCell(4, 6), (2, 4)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_price_is_what_torch_counts(case):
    function, *sizes = CASES[case]
    assert priced(function, *tensors(*sizes)) == counted(function, *tensors(*sizes))


@pytest.mark.parametrize(
    ("function", "sizes", "same_products"),
    [
        (torch.mv, [(3, 5), (5,)], lambda a, b: a @ b[:, None]),
        (torch.dot, [(5,), (5,)], lambda a, b: a[None] @ b[:, None]),
        (torch.addmv, [(3,), (3, 5), (5,)], lambda _, a, b: a @ b[:, None]),
        (torch.addbmm, [(7,), (2, 3, 5), (2, 5, 7)], torch.baddbmm),
        (
            F.bilinear,
            [(2, 3), (2, 5), (7, 3, 5)],
            lambda a, b, w: torch.einsum("nok,nk->no", torch.einsum("nj,ojk->nok", a, w), b),
        ),
    ],
)
def test_calls_that_torch_does_not_count(function, sizes, same_products):
    assert priced(function, *tensors(*sizes)) == counted(same_products, *tensors(*sizes))


@pytest.mark.parametrize(
    "causal", [calling(sdpa, is_causal=True), lambda *qkv: sdpa(*qkv, None, 0.0, True)]
)
def test_causal_attention_costs_half(causal):
    qkv = tensors(*[QKV[0]] * 3)
    assert 2 * priced(causal, *qkv) == priced(sdpa, *qkv) == counted(sdpa, *qkv)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize(
    ("packing", "parts"), [("", [(), (), ()]), ("KVPacked", [(), (2,)]), ("QKVPacked", [(3,)])]
)
def test_flash_attention_in_each_of_its_layouts(packing, parts, varlen, causal):
    """Its kernels need a GPU, so the rule is asked directly."""
    name = f"FlashAttn{'Varlen' * varlen}{packing}Func"
    rule = rules.for_function(type(name, (), {"__module__": "flash_attn.flash_attn_interface"}))
    tokens = (3 * 6,) if varlen else (3, 6)
    sizes = [(*tokens, *part, 4, 8) for part in parts] + [(3 + 1,)] * varlen
    args = [*[None] * len(sizes), *[6] * varlen, 0.0, None, causal, (-1, -1), 0.0, None, True]
    found = ops.of_rule(name, rule, ()).as_called(args, {}).flops(sizes, (*tokens, 4, 8))
    assert found * (1 + causal) == counted(sdpa, *tensors(*[(3, 4, 6, 8)] * 3))


def test_tensors_in_an_unusual_order_only_cost_the_price():
    x, weight, bias = tensors((2, 4, 9), (6, 4, 3), (6,))
    assert priced(lambda: F.conv1d(bias=bias, weight=weight, input=x)) >= 0
