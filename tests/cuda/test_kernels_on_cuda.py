"""Faults that only a card has: answers that the host cannot wait for, and kernels' own streams."""

import os
from contextlib import contextmanager

import pytest
import torch
import torch.distributed._symmetric_memory
from gpu_support import BUDGETS, GPU, ROWS, STEPS, assert_same_on_gpu, stack_loss
from support import WIDE, WIDTH, stack
from torch.autograd import Function

import relight
from relight.compat import private
from relight.ir import indices
from relight.trace.writer import Writer

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::relight.RelightWarning")]
unseen = torch._C.DisableTorchFunction  # as a raw kernel's work is


@contextmanager
def counter():
    """Its count lies outside Python, where relight can neither see it nor put it back."""
    reader, writer = os.pipe()
    os.set_blocking(reader, False)

    def read():
        os.write(writer, b"x")
        return len(os.read(reader, 2**16)) - 1

    yield (lambda: os.write(writer, b".")), read
    os.close(reader), os.close(writer)


def by_step(middle):
    """A model, and a loss that tells its blocks the step's number."""
    now = [0]

    def loss(model):
        now[0] = now[0] % STEPS + 1
        return stack_loss(model)

    return lambda: stack(lambda h: middle(h, now[0])), loss


def test_tokens_that_overflow_late_share_a_spare_row():
    def route(h, step):
        slots, rows = torch.randperm(ROWS, device=GPU), h.new_zeros(ROWS + 1, WIDE)
        slots[: 2 * (step >= 11)] = ROWS
        rows[slots] = h
        return rows[:ROWS]

    assert_same_on_gpu(*by_step(route))


def test_a_write_by_a_sorts_order_needs_no_check(monkeypatch):
    monkeypatch.setattr(indices, "_twice_along", lambda *_: pytest.fail("it has been checked"))

    def unsorts(h):
        order = h[:, 0].sort().indices
        return torch.empty_like(h).index_copy_(0, order, h[order].cos())

    assert_same_on_gpu(lambda: stack(unsorts), stack_loss, ["min"])


class AddInto(Function):
    @staticmethod
    def forward(ctx, x, y):
        with unseen():
            return x.data.add_(y).clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient


@pytest.mark.parametrize("first", [5, 11])
def test_a_kernel_whose_write_changes_nothing_at_first(first):
    class Late(AddInto):
        """What is learnt of one Function must not help the next."""

    def middle(h, step):
        before = (x := h + 1).sin()
        return Late.apply(x, h.cos() * (0.1 * (step >= first))) * x * before

    assert_same_on_gpu(*by_step(middle), BUDGETS[1::-1])


def test_a_kernel_that_first_writes_the_blocks_own_input_late():
    class Late(AddInto):
        pass

    class Block(torch.nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return Late.apply(x, torch.full_like(x, self.calls >= 10)).sin() + super().forward(x)

    blocks = lambda: torch.nn.Sequential(*[Block(WIDTH, WIDTH) for _ in range(3)])  # noqa: E731
    assert_same_on_gpu(blocks, stack_loss, ["64KiB"])


def test_nothing_is_queued_after_a_kernels_own_stream_has_waited():
    side = torch.cuda.Stream()

    class Exchange(Function):
        @staticmethod
        def forward(ctx, x):
            side.wait_stream(torch.cuda.current_stream())
            with unseen():
                result = torch.empty_like(x)
                with torch.cuda.stream(side):
                    result[1:] = x[1:]  # the first row is padding
            torch.cuda.current_stream().wait_stream(side)
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def middle(h):
        return torch.cat([h[:1], Exchange.apply(h)[1:]])

    assert_same_on_gpu(lambda: stack(middle), stack_loss)


@pytest.mark.parametrize("budget", BUDGETS)
def test_a_pointer_to_a_hidden_state_forces_no_copy(budget):
    model = relight.enable(stack().to(GPU), budget)
    for _ in range(4):
        states = [torch.randn(ROWS, model[0].up.in_features, device=GPU, requires_grad=True) + 0]
        for block in model:
            states.append(block(states[-1]))
        with unseen():
            assert [private.data_address(x) for x in states] == [x.data_ptr() for x in states]
        states[-1].sum().backward()


def test_a_collective_with_no_sequence_number_is_made_as_often_under_every_plan():
    class AllReduce(Function):
        @staticmethod
        def forward(ctx, x):
            return torch.ops.symm_mem.one_shot_all_reduce(x, "sum", "0")

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    with counter() as (note, read), torch.library._scoped_library("symm_mem", "IMPL") as library:
        library.impl("one_shot_all_reduce", lambda x, *_: note() and x * 2, "CUDA")
        for budget in BUDGETS:
            model = relight.enable(stack(lambda h: AllReduce.apply(h)).to(GPU), budget)
            for _ in range(5):
                stack_loss(model).backward()
                assert read() == len(model)


def test_a_conversion_that_does_nothing_keeps_a_block_on_the_fast_path(monkeypatch):
    table, written = torch.rand(ROWS, WIDE, device=GPU), []
    model = relight.enable(stack(lambda h: (table.to(h.device), h.neg() * table)[1]).to(GPU), "min")
    for _ in range(STEPS):
        stack_loss(model).backward()
    monkeypatch.setattr(Writer, "append", lambda *args: written.append(args) or pytest.fail("slow"))
    stack_loss(model).backward()
    assert not written
