"""One trace serves every length. What a steady step does is counted, and never timed."""

import contextlib
import gc
import itertools
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from support import (
    WIDE,
    WIDTH,
    assert_same_as_plain,
    causal_model,
    loss_of,
    peak,
    stack,
    tokens,
    with_lora,
)
from torch import nn

import relight
from relight.budget import policy
from relight.compat import allocations
from relight.model.forward import manager_of
from relight.plan import pricing
from relight.trace.writer import Writer
from relight.values import weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(below this batch's floor|over its budget)")


@relight.replayable
class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.data_ptr()  # as a Triton kernel does
        ctx.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.aten.silu_backward(gradient, *ctx.saved_tensors)


def with_kernels():
    model = causal_model()
    for layer in model.model.layers:
        layer.input_layernorm.forward = layer.mlp.act_fn.forward = lambda x: Kernel.apply(x)
    return with_lora(model.bfloat16(), lora_dropout=0.0)


MODELS = {
    "lora": lambda: with_lora(causal_model().bfloat16(), lora_dropout=0.0),
    "lora with dropout": lambda: with_lora(causal_model().bfloat16()),
    "full": causal_model,
    "functions with a rule": with_kernels,
    "gpt2": lambda: causal_model("gpt2"),
    "eager attention": lambda: causal_model("gemma2", attn_implementation="eager"),
}


def real_step(model):
    """With autocast, and an optimizer that frees the gradients."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)

    def step(length, rows=1):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**tokens(rows, length)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@pytest.fixture
def counts(monkeypatch):
    found = Counter()

    def count(owner, name, label):
        original = getattr(owner, name)

        def counting(*args, **kwargs):
            found[label] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counting)

    relight.enable(stack(), "min")(torch.ones(2, WIDTH)).sum().backward()  # sets the gauge up
    count(Writer, "append", "calls of the writer")
    count(pricing, "price", "prices")
    count(weights, "checksum_of", "checksums")
    count(allocations.observer(), "listener", "kernels in Python")
    return found


@pytest.mark.parametrize("name", MODELS)
def test_a_new_length_takes_no_slow_path_and_gives_plain_trainings_numbers(name, counts):
    warm_up, new = [48, 33, 40, 47, 36, 44, 34, 46], [41, 35, 45, 38]

    def train(budget):
        torch.manual_seed(0)
        step = real_step(model := MODELS[name]())
        if budget:
            relight.enable(model, budget)
        losses = [step(length) for length in warm_up]
        counts.clear()
        return model, [*losses, *map(step, new), *model.parameters()]

    plain, want = train(None)
    want = [each.detach().clone() for each in want]
    model, got = train(peak(lambda: real_step(plain)(48)) // 3)
    assert not counts
    assert any(entry.programs for entry in manager_of(model).books.logbook.last.entries)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["lora", "full"])
def test_the_last_blocks_run_plainly_beside_taped_ones_and_the_budget_holds(name):
    model = causal_model(num_hidden_layers=12)
    model = with_lora(model.bfloat16(), lora_dropout=0.0) if name == "lora" else model
    step = real_step(model)
    step(64)
    gradients = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    relight.enable(model, budget := (peak(lambda: step(64)) - gradients) // 3)
    step(64)
    plain_blocks = {}
    for length in (60, 30, 50, 57, 44, 27):
        assert peak(lambda n=length: step(n)) - gradients <= 1.03 * budget
        entries = manager_of(model).books.logbook.last.entries
        plain_blocks[length] = [bool(each.untaped) for each in entries]
    assert all(each == sorted(each) for each in plain_blocks.values())
    assert 0 < sum(plain_blocks[57]) < sum(plain_blocks[27]) < 12


def test_with_ample_memory_no_length_needs_a_tape_and_the_report_follows_it():
    step = real_step(model := relight.enable(MODELS["lora"](), "1GiB"))
    for length in (64, 60):
        step(length)
    estimates = []
    for length in (20, 40):
        step(length)
        assert all(each.untaped for each in manager_of(model).books.logbook.last.entries)
        estimates.append(relight.report(model).to_dict()["plain_peak_bytes"])
    assert 1.5 < estimates[1] / estimates[0] < 2.1


def masked(h):
    return h * (h > 0).sum(0).clamp(max=1) + h[h[:, 0] > 0].sin().sum()


BY_LENGTH = {
    "a branch": lambda h: h.sin() if len(h) % 2 else h.cos().exp(),
    "a constant": lambda h: (h / len(h)).roll(len(h) // 2, 0).sin(),
    "a view or a copy": lambda h: (
        h.view(1 + len(h) % 2 * (len(h) - 1), -1).t().reshape(h.shape).sin()
    ),
    "an axis": lambda h: h.sum(len(h) % 2, keepdim=True).sin() * h,
    "a slice": lambda h: torch.cat([h[len(h) // 3 :].sin(), h[: len(h) // 3].cos()]),
    "a mask": masked,
    "a write in the middle": lambda h: h.sin().mul_(2).cos().add_(h).tanh(),
    "a pin in the middle": lambda h: h.gather(1, h.topk(2).indices).sum(1, True).sin() * h.cos(),
    "a factory": lambda h: (h + torch.arange(len(h))[:, None] / 50).sin(),
    "an empty part": lambda h: h + h[: len(h) % 2].sin().sum(),
}


@pytest.mark.parametrize("name", BY_LENGTH)
def test_what_depends_on_the_length(name):
    def step(model):
        model.lengths = getattr(model, "lengths", None) or iter([40, 40, 42, 37, 39, 44, 33])
        loss_of(model, next(model.lengths)).backward()

    assert_same_as_plain(lambda: stack(BY_LENGTH[name]), step, ["min", 130_000], steps=7)


def writes_unseen(h, on):
    h = h + 1
    before = h * 2
    if on:
        with torch._C.DisableTorchFunction():  # as an extension would
            h.detach().numpy()[0] = 3
    return before.sin() + h.cos()


def switches_gradients(h, on):
    one, other = h.detach() + 1, h.detach().cos()
    (one if on else other).requires_grad_()
    return h * (one * other)


class Weighted(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.calls = use, itertools.count()
        self.one, self.other = (nn.Parameter(torch.randn(WIDE, WIDE) / 8) for _ in range(2))

    def forward(self, h):
        return self.use(self, h, next(self.calls) in (2, 4))


def attends_to_nothing_at_first(h, on):
    query = (h if on else h[:0])[None, None]
    mixed = F.scaled_dot_product_attention(query, query * 2, query * 3, dropout_p=0.5)
    return h + mixed.sin().sum(2)[0]


def under_a_hook_that_draws(h, on):
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x + torch.rand_like(x), lambda x: x)
    with hooks if on else contextlib.nullcontext():
        return h.cos().exp()


def reads_a_negated_view(h, on):
    pairs = (h.detach().float() * 2).view(torch.complex64)
    return h * ((pairs.mH if on else pairs.mT).imag + 1).sin().mean()


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            args = [x.as_subclass(torch.Tensor) * 2 if type(x) is cls else x for x in args]
            return func(*args, **(kwargs or {}))


SCALE = torch.linspace(1, 2, WIDE)
SCALES = SCALE, SCALE.as_subclass(Doubling)

LATE = {
    "attention to more than nothing": lambda _, h, on: attends_to_nothing_at_first(h, on),
    "a hook of the user's": lambda _, h, on: under_a_hook_that_draws(h, on),
    "a negated view": lambda _, h, on: reads_a_negated_view(h, on),
    "a subclass": lambda _, h, on: torch.add(h.cos(), SCALES[on]).sin(),
    "one factor twice": lambda m, h, on: h @ ((y := m.one * 1.1) @ (y if on else y.t()) + y.cos()),
    "a write that torch cannot see": lambda _, h, on: writes_unseen(h, on),
    "requires_grad_": lambda _, h, on: switches_gradients(h, on),
    "one weight twice": lambda m, h, on: (h @ m.one).sin() @ (m.one if on else m.other),
    "a transposed weight": lambda m, h, on: (h @ (m.one.t() if on else m.one)).sin(),
    "a value for a weight": lambda m, h, on: (h @ (m.one * 1 if on else m.one)).sin(),
    "a frozen weight": lambda m, h, on: F.linear(h.sin(), m.one.requires_grad_(not on)).cos(),
    "a rate of one": lambda _, h, on: F.dropout(h.sin(), 0.5 if on else 1.0).cos() + h,
    "the same tensor twice": lambda _, h, on: (y := h.sin()) * (y if on else h.cos()),
    "no autocast": lambda m, h, on: torch.autocast("cpu", enabled=not on)(F.linear)(
        h.float(), m.one
    ),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", LATE)
def test_a_block_that_leaves_its_trace_on_a_later_step(name, autocast):
    def step(model):
        model.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = loss_of(model)
        loss.backward()

    make = lambda: stack(Weighted(lambda *given: LATE[name](*given).float()), depth=4)  # noqa: E731
    if name == "a write that torch cannot see" and autocast:
        make = lambda: stack(Weighted(lambda _, h, on: writes_unseen(h.float(), on)), 4)  # noqa: E731
    assert_same_as_plain(make, step, ["min", 150_000], steps=6)


class Cast(Weighted):
    def __init__(self, use):
        super().__init__(use)
        self.row, self.wide = (nn.Parameter(torch.randn(*x) / 8) for x in [(1, WIDE), (WIDE, 96)])


def written_between_uses(m, h, on):
    h = F.linear(h, m.one).sin()
    if on:
        with torch.no_grad():
            m.one.mul_(0.5)
    return F.linear(h, m.one if on else m.other).cos()


WITH_HELD_CASTS = {
    "a bias like the weight": lambda m, h, _: torch.addmm(m.other, h.sin(), m.one).sin() @ m.one,
    "a bias of one row": lambda m, h, _: torch.addmm(m.row, h.sin(), m.one).sin(),
    "a wider weight": lambda m, h, on: (
        h
        * torch.matmul(h.float().sin().view(2, -1, WIDE).transpose(0, 1), m.wide if on else m.one)
        .sin()
        .cos()
        .mean()
    ),
    "a weight that is written": written_between_uses,
}


@pytest.mark.parametrize("name", WITH_HELD_CASTS)
def test_a_held_cast_stands_in_for_its_own_weight_only(name, monkeypatch):
    def step(model):
        model.zero_grad()
        with torch.autocast("cpu"):
            loss = loss_of(model)
        loss.backward()

    monkeypatch.setattr(policy, "holds_casts", lambda *_: True)  # in a model this small
    make = lambda: stack(Cast(WITH_HELD_CASTS[name]), depth=4)  # noqa: E731
    assert_same_as_plain(make, step, [50_000, 150_000], steps=6)


def test_caches_stay_flat_over_many_lengths():
    model, sizes = relight.enable(stack(depth=2), 60_000), []
    lengths = random.Random(0).sample(range(100, 700), 300)
    for part in (lengths[:100], lengths[100:]):
        for rows in part:
            loss_of(model, rows).backward()
        gc.collect()
        sizes.append(sum("relight" in str(type(each).__module__) for each in gc.get_objects()))
    assert sizes[1] <= sizes[0] + 200
