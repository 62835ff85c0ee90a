"""What only matters on a GPU, as far as a CPU can try it."""

import sys

import pytest
import test_same_numbers as cases
import torch
import torch.nn.functional as F
from support import WIDE, assert_same_as_plain, one_step, share_held, stack
from torch import nn

import relight
from relight.compat import generators
from relight.ir import ops
from relight.model.fallbacks import stock_checkpoint
from relight.values import arming, snapshots


@pytest.fixture
def side_stream(monkeypatch):
    """As on another device or stream, where no write may force a copy."""
    monkeypatch.setattr(arming, "may_share", lambda tensor: False)
    monkeypatch.setattr(snapshots, "lazy_clone", None)


@pytest.mark.parametrize(
    "name", ["batch norm", "large buffer moved through .data", "writes a view", "repoints .data"]
)
def test_writes_inside_a_block_with_no_shared_memory(name, side_stream):
    assert_same_as_plain(lambda: stack(cases.MIDDLES[name]))


@pytest.mark.parametrize(
    "step", [cases.input_refilled, cases.written_between_blocks, cases.backward_twice]
)
@pytest.mark.filterwarnings("ignore:.*over its budget")  # a graph that stays needs copies here
def test_writes_around_a_block_with_no_shared_memory(step, side_stream):
    assert_same_as_plain(lambda: stack(nn.Dropout(0.2)), step)


def test_copied_inputs_are_held_once(monkeypatch, request):
    shared = share_held(stack)
    request.getfixturevalue("side_stream")
    assert share_held(stack) < 1.4 * shared


def test_a_write_that_is_seen_leaves_the_written_tensor_in_place():
    model = relight.enable(stack(cases.MovingAverage(rows=256)), "min")
    address = model[0].middle.mean.data_ptr()
    one_step(model)
    assert model[0].middle.mean.data_ptr() == address


def test_arming_does_not_change_which_kernel_is_chosen(monkeypatch):
    kernels = sys.modules.get("torch._native.ops.norm.rmsnorm_impl")
    if kernels is None:
        pytest.skip("this torch has no such kernel")
    one_step(relight.enable(stack(), "min"))
    monkeypatch.setattr(kernels, "_is_supported", lambda _: True)
    x, weight = torch.randn(8, 1024), torch.ones(1024)
    assert arming.arm(x) and arming.arm(weight)
    try:
        assert kernels._fused_rms_norm_cond(x, [1024], weight, None)
    except (AssertionError, RuntimeError) as error:  # it has gone on to ask about the card
        assert "CUDA" in str(error) or "NVIDIA driver" in str(error)


def test_the_fallback_shows_torch_the_tensors_that_come_by_keyword(monkeypatch):
    """It restores the generators of their devices."""
    seen, infer = [], torch.utils.checkpoint._infer_device_type
    monkeypatch.setattr(
        torch.utils.checkpoint,
        "_infer_device_type",
        lambda *args: seen.append(infer(*args)) or "cpu",
    )
    hidden = torch.ones(2, device="meta", requires_grad=True)
    stock_checkpoint(lambda hidden: hidden.sin(), (), {"hidden": hidden})
    assert seen == ["meta"]


def test_only_the_generators_in_use_are_read(monkeypatch):
    gpus, own = [torch.Generator() for _ in range(4)], torch.Generator()
    monkeypatch.setattr(torch.cuda, "default_generators", gpus)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    assert generators.generators_for([torch.ones(1)], {}) == [torch.default_generator]
    found = generators.generators_for([], {"device": "cuda:2", "generator": own})
    assert found == [torch.default_generator, own, gpus[2]]


def test_grouped_products_are_not_taken_to_write():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(2, WIDE, WIDE) / 8)

        def forward(self, h):
            ends = torch.tensor([20, len(h)], dtype=torch.int32)
            return F.grouped_mm(h, self.weight, offs=ends) * h

    assert_same_as_plain(lambda: stack(Experts()))
    assert share_held(lambda: stack(Experts())) < 0.15
    assert ops.describe(torch._grouped_mm).pure
