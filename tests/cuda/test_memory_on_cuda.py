"""Budgets, offloading and failed allocations, as CUDA's allocator counts them."""

from functools import partial

import pytest
import torch
from gpu_support import (
    GPU,
    PROGRAM,
    assert_same_on_gpu,
    dropout_stack,
    joined,
    language_loss,
    room_for,
    stack_loss,
    weighed,
    wide_model,
)
from measure import MIB, peak_bytes
from support import python, stack

import relight

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:.*more than twice")]


def test_offload_gives_the_same_numbers_in_less_memory():
    large_loss = partial(stack_loss, rows=4096)
    assert_same_on_gpu(dropout_stack, large_loss, ("min", "24MiB"), offload=True)
    model, held = stack(depth=40).to(GPU), []
    for offload in (False, True):
        relight.enable(model, "min", offload=offload)
        loss, size = weighed(lambda: large_loss(model))
        held.append(size)
        loss.backward()
    assert held[1] < held[0]


def test_a_budget_holds_and_leaves_the_peak_statistics_alone():
    def peak(length):
        return peak_bytes(lambda: language_loss(model, length).backward(), GPU)

    model, budget = wide_model().to(GPU), 60 * MIB
    language_loss(model, 16).backward()  # cuBLAS allocates its workspaces
    assert peak(256) > 1.5 * budget
    relight.enable(model, budget, chunk_loss=True)
    for length in (16, 256, 32, 256):
        assert peak(length) <= budget
    highest = torch.cuda.max_memory_allocated()
    language_loss(model, 16).backward()
    assert torch.cuda.max_memory_allocated() == highest


def test_auto_uses_what_is_free_and_no_more():
    def train(budget):
        torch.manual_seed(0)
        model = stack(depth=24).to(GPU)
        optimizer = torch.optim.AdamW(model.parameters())
        if budget:
            relight.enable(model, budget, offload=False)
        for _ in range(3):
            loss, held = weighed(lambda: stack_loss(model, rows=2**14))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return joined(model.parameters()), held

    want, plain_held = train(None)
    with room_for(plain_held * 0.8):
        got, held = train("auto")  # a failed allocation would warn, which is an error here
    assert torch.equal(got, want)
    assert plain_held / 5 < held < plain_held * 0.8  # the floor holds far less than a fifth


def test_a_real_allocation_failure_is_survived():
    # In a process of its own, because a failure lowers every later budget on that device.
    result = python(PROGRAM, "failure", timeout=90)
    assert "passed" in result.stdout, result.stderr[-6000:]
