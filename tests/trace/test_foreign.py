"""Kernels that have no rule are replayed, and checked on every step."""

import ctypes
import itertools
import random
from contextvars import ContextVar
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import WIDE, assert_same_as_plain, loss_of, one_step, pinned_calls, share_held, stack
from torch.autograd import Function

import relight
from relight.values import checks

pytestmark = pytest.mark.filterwarnings("ignore:.*(more than twice|below this batch's floor)")
_names = itertools.count()


def array(tensor):
    """Its memory, by a raw pointer."""
    with torch._C.DisableTorchFunction():
        memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
        return np.ctypeslib.as_array(memory).reshape(tensor.shape)


def kernel(work):
    """A Function that saves its input, and fills its result by `work(input, *others)`."""

    class Kernel(Function):
        @staticmethod
        def forward(ctx, h, *others):
            result = torch.empty_like(h)
            array(result)[...] = work(array(h), *others)
            ctx.save_for_backward(h)
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].cos(), *[None] * (len(ctx.needs_input_grad) - 1)

    return lambda *args: Kernel.apply(*args)


def operator(work):
    def run(h: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(work(h.numpy())).clone()

    made = torch.library.custom_op(f"relight_tests::k{next(_names)}", run, mutates_args=())
    made.register_autograd(lambda ctx, gradient: 2 * gradient)
    return lambda h: made(h)


def doubles_in_place(h):
    h *= 2
    return h


def with_a_table():
    table = torch.randn(WIDE)
    return kernel(lambda h: h * array(table))


PURE = {
    "a Function": lambda: kernel(np.sin),
    "an operator": lambda: operator(np.sin),
    "one that overwrites its input": lambda: kernel(doubles_in_place),
    "one that reads a table": with_a_table,
    "one that draws": lambda: kernel(
        lambda h: h * array(noise := torch.rand(h.shape)) + len(noise)
    ),
    "a compiled region": lambda: torch.compile(lambda h: h.sin() * h, backend="aot_eager"),
}


@pytest.fixture(params=["CPU", "GPU"])
def either_device(request, monkeypatch):
    """A GPU's answers are not read at once, and its results are compared within rounding."""
    if request.param == "GPU":
        monkeypatch.setattr(checks, "can_read", lambda device: False)


@pytest.mark.parametrize("name", PURE)
def test_it_is_replayed(name, either_device, monkeypatch):
    # Any operator may be a part of a compiled region, and other tests define some with state.
    monkeypatch.setattr(torch._library.custom_ops, "OPDEFS", {})

    def make():
        return stack(PURE[name]())

    assert_same_as_plain(make, budgets=["min", 220_000])
    assert not pinned_calls(make) and share_held(make) < 0.15


def counts():
    state = SimpleNamespace(calls=0)

    def work(h):
        state.calls += 1
        return np.sin(h)

    return kernel(work), lambda: state.calls


def counts_now_and_then():
    state = SimpleNamespace(calls=0)

    def work(h):
        if h[0, 0] > 0.8:
            state.calls += 1
        return np.sin(h)

    return kernel(work), lambda: state.calls


def counts_in_an_argument():
    state = SimpleNamespace(calls=0)
    run = kernel(lambda h, given: setattr(given, "calls", given.calls + 1) or h * given.calls)
    return lambda h: run(h, state), lambda: state.calls


def averages():
    mean = torch.zeros(WIDE)
    return kernel(lambda h: h - array(mean).__iadd__(h.mean(0))), mean.sum


def iterates():
    count = itertools.count()
    return operator(lambda h: h * next(count)), lambda: next(count)


def draws_from_python():
    random.seed(0)
    return kernel(lambda h: h * random.random()), random.random


def draws_now_and_then():
    random.seed(0)
    return kernel(lambda h: h + 0 * (h[0, 0] > 0.8 and random.random())), random.random


def averages_in_a_weight():
    mean = torch.nn.Parameter(torch.zeros(WIDE), requires_grad=False)
    return kernel(lambda h: h + 0 * float(mean.data.add_(float(h.mean()))[0])), mean.sum


def counts_in_a_singleton():
    @cache
    def state():
        return SimpleNamespace(calls=0)

    def work(h):
        state().calls += 1
        return np.sin(h)

    return operator(work), lambda: state().calls


def counts_behind_the_dispatcher():
    calls, name = [], f"k{next(_names)}"
    torch.library.define(f"relight_tests::{name}", "(Tensor h) -> Tensor")
    torch.library.impl(f"relight_tests::{name}", "cpu", lambda h: calls.append(None) or h.sin())
    run = getattr(torch.ops.relight_tests, name)
    return lambda h: h * run(h.detach()[:1]), lambda: len(calls)


STATEFUL = [counts, counts_now_and_then, counts_in_an_argument, counts_in_a_singleton, iterates]
STATEFUL += [averages, averages_in_a_weight, draws_from_python, draws_now_and_then]
STATEFUL += [counts_behind_the_dispatcher]


@pytest.mark.parametrize("make", STATEFUL)
def test_its_state_moves_as_in_plain_training(make, either_device):
    def build():
        middle, look = make()
        vars(model := stack(middle))["look"] = look
        return model

    def step(model):
        return one_step(model), torch.as_tensor(model.look())

    assert_same_as_plain(build, step, ["min"], steps=6)


def test_replay_finds_the_state_and_the_tables_that_forward_found():
    options, table = {"scale": 1.0}, torch.ones(WIDE)
    run = kernel(lambda h: h * options["scale"] * array(table))

    def step(model):
        options["scale"] = 2.0
        table.fill_(1)
        loss = loss_of(model)
        options["scale"] = 3.0
        table.fill_(5)
        loss.backward()
        return torch.tensor(options["scale"]), table

    assert_same_as_plain(lambda: stack(run), step, ["min"])
    assert not pinned_calls(lambda: stack(run))


def into_a_buffer(work):
    def run(h: torch.Tensor, out: torch.Tensor) -> None:
        array(out)[1:] = work(array(h))[1:]

    made = torch.library.custom_op(f"relight_tests::k{next(_names)}", run, mutates_args=["out"])
    return lambda h: (made(h.detach(), out := torch.empty_like(h)), h * out)[1]


def only_saved(work):
    class Saves(Function):
        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(torch.from_numpy(work(array(h))).clone())
            return h * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    return lambda h: Saves.apply(h)


def beside_an_infinity(work):
    run = kernel(lambda h: np.where(np.arange(WIDE), work(h), -np.inf))
    return lambda h: run(h).exp()


@pytest.mark.parametrize("wrap", [kernel, operator, into_a_buffer, only_saved, beside_an_infinity])
def test_state_out_of_reach_raises_before_backward_returns(wrap, either_device, tmp_path):
    (scale := tmp_path / "scale").write_text("1")
    model = relight.enable(stack(wrap(lambda h: h * float(scale.read_text()))), "min")
    for _ in range(4):
        one_step(model)
    loss = loss_of(model)
    scale.write_text("1.01")
    with pytest.raises(relight.ReplayError, match=r"replaying .* gave other numbers"):
        loss.backward()


def test_a_kernel_that_fails_its_trial_stays_pinned():
    make = partial(stack, kernel(lambda h: h * (ctypes.CDLL(None).rand() % 1000)))
    with pytest.warns(relight.RelightWarning, match="Kernel gave other results in a trial"):
        assert pinned_calls(make)


def test_a_kernel_that_adds_in_any_order_is_replayed_and_choices_after_it_are_pinned():
    def work(h):
        order = np.random.default_rng().permutation(WIDE)
        return h + h[:, order].sum(1, keepdims=True) / WIDE

    run = kernel(work)
    assert not pinned_calls(lambda: stack(run))
    assert pinned_calls(lambda: stack(lambda h: h * (run(h) > 0))) == {"gt"}
    chooses = operator(np.sign)
    assert len(pinned_calls(lambda: stack(lambda h: chooses(run(h))))) == 1
    for budget in range(100_000, 300_000, 40_000):
        model = relight.enable(stack(lambda h: (y := run(h)) / y.amax(-1, keepdim=True)), budget)
        for _ in range(4):
            one_step(model)
        assert all(each.grad.isfinite().all() for each in model.parameters())


def test_padding_that_first_comes_between_trials_is_no_fault():
    def run(h: torch.Tensor, rows: int) -> torch.Tensor:
        (result := torch.empty_like(h))[:rows] = h[:rows].sin()
        return result

    made, rows = torch.library.custom_op("relight_tests::pads", run, mutates_args=()), [64]
    model = relight.enable(stack(lambda h: h * made(h.detach(), rows[0])[0]), "min")
    for rows[0] in (64, 64, 64, 5):
        one_step(model)


def test_replay_finds_the_context_that_forward_found():
    scale = ContextVar("scale", default=1.0)
    run = kernel(lambda h: h * scale.get())

    def middle(h):
        token, result = scale.set(2.0), run(h)
        scale.reset(token)
        return result

    assert_same_as_plain(lambda: stack(middle), budgets=["min"])


def writes_when_told(h, is_told):
    if array(is_told)[0]:
        h += 1
    return np.sin(h)


def late_writer():
    run, is_told = kernel(writes_when_told), torch.zeros(1)
    vars(model := stack(lambda h: run(h, is_told) * h))["is_told"] = is_told
    return model


def step_of_late_writer(model):
    model.steps = getattr(model, "steps", 0) + 1
    model.is_told.fill_(model.steps == 5)
    return one_step(model)


def test_a_write_that_first_comes_late_is_noticed(either_device):
    assert_same_as_plain(late_writer, step_of_late_writer, ["min", 220_000, 600_000], steps=6)


def test_a_result_that_is_never_filled_is_no_fault():
    def run(h: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return h.sin(), torch.empty(2 * WIDE, dtype=torch.int64)

    made = torch.library.custom_op("relight_tests::with_seed", run, mutates_args=())
    assert not pinned_calls(lambda: stack(lambda h: h * made(h.detach())[0]))


def test_a_flag_is_read_only_when_backward_ends(monkeypatch):
    monkeypatch.setattr(checks, "can_read", lambda device: False)
    model = relight.enable(stack(kernel(np.sin)), "min")
    for _ in range(4):
        one_step(model)
    waiting = []
    model[0].norm.weight.register_hook(lambda _: waiting.append(len(checks._unread)))
    one_step(model)
    assert waiting[0] >= len(model) and not checks._unread
