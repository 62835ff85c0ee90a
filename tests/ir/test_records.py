import pytest
import torch
from support import WIDTH, batch, one_step, stack

import relight
from relight.ir import ops
from relight.ir.op import Kind
from relight.trace import recorder
from relight.trace.request import Request


class Noting(Request):
    keeps, allowance = frozenset({2}), 2**20

    def recorded(self, tape, example):
        self.tape = tape


def recorded():
    request, x, weight = Noting(), batch(3), torch.nn.Parameter(torch.ones(WIDTH, 2))
    result = recorder.record(request, x.device, lambda: (x @ weight).cos().t().exp() + 1)
    return request.tape, result


def test_a_tape_prints_one_line_for_each_call():
    assert [" ".join(line.split()) for line in str(recorded()[0]).splitlines()] == [
        "v0:f32[3,16] pinned",
        "v2:f32[3,2] = matmul(v0, w1) kept",
        "v3:f32[3,2] = cos(v2) replayed",
        "v4:f32[2,3] = exp(v3 as f32[2,3]) replayed",
        "v5:f32[2,3] = add(v4) freed",
    ]


def test_a_layout_cannot_be_changed():
    layout = recorded()[0].layout
    call = layout.calls[0]
    for record, name in (
        (layout, "graph"),
        (call, "op"),
        (call.op, "pure"),
        (call.reads[0], "value"),
    ):
        with pytest.raises(AttributeError):
            setattr(record, name, None)


def test_a_report_prints_a_tape_with_its_modules():
    one_step(model := relight.enable(stack(), "min"))
    lines = [line.split() for line in relight.report(model).tape("5").splitlines()]
    assert [line[-2:] for line in lines if "linear(" in " ".join(line)] == [
        ["up", "replayed"],
        ["down", "freed"],
    ]
    with pytest.raises(ValueError, match="only 0-5"):
        relight.report(model).tape("6")


def test_every_row_of_the_table_names_a_real_op():
    homes = torch, torch.Tensor, torch.nn.functional, torch.ops.aten, torch._C, torch.Tensor.data
    unknown = {name for name in ops._rows if not any(hasattr(home, name) for home in homes)}
    newer = {"grouped_mm", "const_data_ptr"}  # than the oldest torch
    assert {name for name in unknown if not hasattr(torch.Tensor, f"{name}_")} <= newer


def test_an_in_place_call_shares_the_row_of_its_stem():
    add, add_ = ops.describe(torch.Tensor.add), ops.describe(torch.Tensor.add_)
    assert (add_.kind, add_.backward, add_.writes[0].place) == (Kind.POINTWISE, add.backward, 0)
    assert add.regular and not add_.regular
    assert ops.describe(torch.Tensor.t_).kind is Kind.OTHER
