"""Blocks that the compiler cannot take whole, and kernels that it cannot look into."""

import itertools
import random
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from agreement import assert_all_budgets_agree, assert_compiled
from support import WIDE, WIDTH, Block, assert_same_as_plain, held_bytes, loss_of, one_step, stack
from torch import nn

import relight
from relight.compat import inductor
from relight.compiled import refill

pytestmark = pytest.mark.filterwarnings("ignore:.*(below this batch's floor|more than twice its)")
runs = []


class Short(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDE, bias=False), nn.Linear(WIDE, WIDTH, bias=False)
        self.middle = middle

    def forward(self, x):
        return self.down(self.middle(self.up(x)).tanh())


@torch.compiler.disable
def counted(hidden):
    runs.append(None)
    return hidden.cos()


def selects(hidden):
    return hidden + hidden[hidden > 0].mean()


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (counted, "disable"),
        (selects, "depends on the data"),
    ],
)
def test_a_block_with_a_break_runs_on_the_eager_tape(middle, reason):
    runs.clear()
    with pytest.warns(relight.RelightWarning, match=reason):
        assert_same_as_plain(lambda: stack(middle, 4, Short), budgets=["min"], compile=True)
    assert len(runs) == 2 * 3 * 4 * (middle is counted)


def test_fast_leaves_out_in_silence_what_does_not_apply():
    model = relight.enable(stack(counted, 4, Short), "1GiB", fast=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", relight.RelightWarning)
        one_step(model), one_step(model)
    assert len(relight.report(model).to_dict()["not_compiled"]) == 4


@pytest.mark.parametrize("failing", ["forward", "refill"])
def test_the_run_goes_on_if_the_compiler_fails(failing, monkeypatch):
    class Own(Block):
        pass

    tries, compile_graph = [], inductor.compile_graph

    def compile_or_fail(graph):
        tries.append(graph)
        if failing == "forward" or tries[1:]:
            raise inductor.CodeError(RuntimeError("a worker has died"), None)
        return compile_graph(graph)

    monkeypatch.setattr(inductor, "compile_graph", compile_or_fail)
    monkeypatch.setattr(refill, "SECONDS_TO_COMPILE", 0)
    with pytest.warns(match="worker has died") if failing == "forward" else nullcontext():
        assert_all_budgets_agree(partial(stack, block=Own), one_step, ["min"], check=bool)
    assert len(tries) == (1 if failing == "forward" else 2)


def test_a_block_that_writes_a_buffer_runs_on_the_eager_tape():
    make = partial(stack, nn.BatchNorm1d(WIDE), 3, type("Normed", (Block,), {}))
    with pytest.warns(relight.RelightWarning, match="it writes to an argument, a buffer or a"):
        assert_same_as_plain(make, budgets=["min"], compile=True)


def test_a_block_that_draws_in_vain_runs_on_the_eager_tape():
    def middle(hidden):
        nn.functional.dropout(hidden, 0.5)
        return hidden

    with pytest.warns(relight.RelightWarning, match="draws random numbers that it does not use"):
        assert_same_as_plain(lambda: stack(middle, 2, Short), budgets=["min"], compile=True)


def test_a_break_in_one_block_leaves_the_others_whole():
    model = relight.enable(stack(nn.Identity(), 3, Short), "min", compile=True)
    model[0].up.register_forward_hook(lambda _, __, result: counted(result))
    with pytest.warns(relight.RelightWarning, match="0 is not compiled"):
        one_step(model)
    assert list(relight.report(model).to_dict()["not_compiled"]) == ["0"]


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda _, gradient: 2 * gradient)


@torch.library.custom_op("tests::filled", mutates_args=["out"])
def filled(x: torch.Tensor, out: torch.Tensor) -> None:
    torch.mul(x, 3, out=out)


CALLS = itertools.count()


@torch.library.custom_op("tests::unrelated", mutates_args=())
def unrelated(x: torch.Tensor) -> torch.Tensor:
    """No block calls it, so its state must pin nothing."""
    return x + next(CALLS)


class Tripled(torch.autograd.Function):
    """As around a Triton kernel, which fills a tensor that it is given."""

    @staticmethod
    def forward(ctx, x):
        filled(x, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


def test_kernels_with_no_rule_are_no_break():
    def make():
        return stack(lambda hidden: doubled(Tripled.apply(hidden)), 8, Short)

    assert_all_budgets_agree(make, one_step, ("min", 2**30))
    model = make()
    plain = held_bytes(lambda: loss_of(model))
    relight.enable(model, "min", compile=True)
    assert [held_bytes(lambda: loss_of(model)) for _ in range(3)][-1] < plain / 4
    assert_compiled(model)


NOISE = random.Random()


@torch.library.custom_op("tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + NOISE.random()


noisy.register_fake(torch.empty_like)
noisy.register_autograd(lambda _, gradient: gradient)


def test_a_graph_with_an_operator_that_has_state_never_runs_again():
    def make():
        NOISE.seed(0)
        return stack(lambda hidden: noisy(hidden), 3, Short)

    assert_all_budgets_agree(make, one_step, ["min"], check=bool)


def test_a_block_that_multiplies_by_a_complex_number_gives_the_same_numbers():
    make = partial(stack, lambda hidden: torch.exp(1j * hidden).real, 2, Short)
    assert_same_as_plain(make, budgets=["min"], steps=2, tolerance=1e-5, compile=True)
