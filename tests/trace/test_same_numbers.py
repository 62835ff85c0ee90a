"""Whatever a block does, training gives the numbers that it gives without relight."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import (
    ROWS,
    WIDE,
    WIDTH,
    Block,
    assert_same_as_plain,
    batch,
    held_bytes,
    loss_of,
    share_held,
    stack,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import relight


class MovingAverage(nn.Module):
    """Saves a buffer and then moves it, so plain backward reads the moved one."""

    def __init__(self, rows=1, as_parameter=False):
        super().__init__()
        mean = torch.ones(rows, WIDE)
        self.mean = nn.Parameter(mean, requires_grad=False) if as_parameter else nn.Buffer(mean)

    def forward(self, h):
        result = h * self.mean[:1] + self.mean[-1]
        self.mean.data.lerp_(h.detach().mean(0), 0.5)
        return result


class SelfAttention(nn.Module):
    def __init__(self, same):
        super().__init__()
        self.same, self.attention = same, nn.MultiheadAttention(WIDE, 2, dropout=0.1)

    def forward(self, h):
        return self.attention(h, *[h if self.same else h.view_as(h)] * 2)[0]


class Recurrent(nn.LSTM):
    def forward(self, h):
        return super().forward(h)[0]


def attend(h):
    heads = h.view(2, ROWS // 2, 4, -1).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(h.shape)


def writes_a_view(h):
    h = h * 2
    h[:, ::2].mul_(h[:, 1::2].detach().clone())
    return h.t_().relu_().t()


def writes_through_numpy(h):
    h = h + 1
    array = h.detach().numpy()
    first = h * 3
    array[0] = 5
    return first + h


def fills_out(h):
    scale = torch.empty(0)
    torch.add(h.detach(), 1, out=scale)
    return h * scale


def repoints_data(h):
    h = h + 0
    before = h.sin()
    h.data = h.data.sign()
    return before + h


def routes(h):
    weights, chosen = h[:, :4].softmax(-1).topk(2)
    result = torch.zeros_like(h)
    for expert in range(4):
        rows, ranks = torch.where(chosen == expert)
        result.index_add_(0, rows, h[rows].cos() * weights[rows, ranks, None])
    return result


def switches_inside(h):
    with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
        h = attend(h @ torch.eye(WIDE)).float()
    with torch.no_grad():
        scale = h.abs().amax()
    with torch.inference_mode():
        shift = h.mean()
    return h / scale + shift


def differentiates_inside(h):
    (slope,) = torch.autograd.grad(h.sin().square().sum(), h, create_graph=True)
    return h + slope


def writes_an_unsafe_chunk(h):
    first, second = (h * 2).unsafe_chunk(2, -1)
    return torch.cat([first.sin(), second.sigmoid_()], -1)


class UngradedProduct(nn.Linear):
    def __init__(self):
        super().__init__(WIDE, WIDE, bias=False)

    def forward(self, h):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            gate = super().forward(h.view(8, -1, WIDE).mT.contiguous().mT)
        return h * gate.float().view_as(h)


class Wrapped(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, strides=inner.stride())
        made.inner = inner
        return made

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Wrapped(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda each: each.inner, args), **(kwargs or {}))
        return cls(result) if func.__name__ in ("detach.default", "t.default") else result


class WrappedWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.weights = nn.LayerNorm(WIDE), []

    def forward(self, h):
        self.weights = self.weights or [nn.Parameter(Wrapped(torch.randn(WIDE, WIDE)))]
        return self.norm(F.linear(h, *self.weights))


MIDDLES = {
    "dropout": nn.Dropout(0.3),
    "rrelu": nn.RReLU(),
    "batch norm": nn.BatchNorm1d(WIDE),
    "small buffer moved through .data": MovingAverage(),
    "large buffer moved through .data": MovingAverage(rows=256),
    "frozen parameter moved through .data": MovingAverage(as_parameter=True),
    "spectral norm": nn.utils.parametrizations.spectral_norm(nn.Linear(WIDE, WIDE)),
    "lazy module": nn.LazyLinear(WIDE),
    "fake quantisation": torch.ao.quantization.FusedMovingAvgObsFakeQuantize(),
    "one object thrice": SelfAttention(same=True),
    "equal but distinct objects": SelfAttention(same=False),
    "lstm": Recurrent(WIDE, WIDE),
    "writes a view": writes_a_view,
    "writes through numpy": writes_through_numpy,
    "out= that resizes": fills_out,
    "repoints .data": repoints_data,
    "routes": routes,
    "switches inside": switches_inside,
    "autograd.grad inside": differentiates_inside,
    "torch.func inside": lambda h: torch.vmap(torch.func.grad(lambda r: r.sin().sum()))(h),
    "stock checkpoint inside": lambda h: checkpoint(F.dropout, h.cos(), use_reentrant=False),
    "relight inside": lambda h: relight.checkpoint(F.dropout, h.cos()),
    "complex and conjugate": lambda h: (z := torch.fft.fft(h)).conj().mul(z + 1).imag / WIDE,
    "viewed as another dtype": lambda h: h * (h.detach().view(torch.int32) & 1),
    "sparse": lambda h: torch.sparse.mm(torch.eye(ROWS).to_sparse(), h),
    "uninitialised, then filled": lambda h: h * h.data.new(h.shape).bernoulli_(0.5),
    "a mask decides a shape": lambda h: h + h[h > 0].sin().mean(),
    "a large sort": lambda h: h.sort().values,
    "pinned": lambda h: relight.pin(h.exp()).cos(),
    "unsafe chunks": writes_an_unsafe_chunk,
    "a product under autocast and no_grad": UngradedProduct(),
    "a weight in a wrapper subclass": WrappedWeight(),
    "a scalar that changes": lambda h: h * float(torch.rand(())),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_inside_a_block(name):
    assert_same_as_plain(lambda: stack(MIDDLES[name]))


@pytest.mark.parametrize(
    "name", ["dropout", "batch norm", "writes a view", "routes", "a large sort", "lstm"]
)
def test_memory_is_saved_all_the_same(name):
    assert share_held(lambda: stack(MIDDLES[name])) < 0.25


def test_python_runs_once_and_may_branch():
    def make():
        chooser, generator = random.Random(0), torch.Generator().manual_seed(1)
        calls = torch.zeros(())

        def middle(h):
            calls.add_(1)
            noise = torch.rand(h.shape, generator=generator)
            return h * noise if chooser.random() < 0.5 else h.cos() * chooser.random()

        model = stack(middle)
        model.register_buffer("calls", calls)
        return model

    assert_same_as_plain(make, steps=6)


def overwrites_what_was_saved(h, on):
    h = h.exp()
    result = h.cos()
    if on:
        h.data.mul_(2)
    return result


def scales_a_mask(h, on):
    mask = h > 0
    torch.set_default_dtype(torch.float64 if on else torch.float32)
    scale = mask * 0.1
    torch.set_default_dtype(torch.float32)
    return (h * scale).float()


CHANGES = {
    "set_": lambda h, on: h * ((y := h.detach() * 2).set_(y.flip(0)) if on else h.detach() * 2),
    "negative zero": lambda h, on: h.copysign(h.detach().clamp(min=-0.0 if on else 0.0)),
    "strides": lambda h, on: (h.t() if on else h) @ h.cos() / WIDE,
    "dtype": lambda h, on: h.to(torch.float64 if on else torch.float32).exp().float(),
    "dropout's rate": lambda h, on: F.dropout(h, 0.5 if on else 0.0),
    "a rate in a tensor": lambda h, on: F.scaled_dot_product_attention(
        h, h.cos(), h.sin(), None, torch.tensor(0.5 * on)
    ),
    "a mask's content": lambda h, on: h + h[torch.where(h[:, 0].relu() * on)[0]].sin().sum(),
    "a write through .data": overwrites_what_was_saved,
    "default dtype": scales_a_mask,
    "grad mode": lambda h, on: h * torch.set_grad_enabled(not on)(torch.exp)(h),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_block_that_changes_on_a_step_that_follows_its_trace(name):
    def make():
        calls = itertools.count()
        return stack(lambda h: CHANGES[name](h, next(calls) // 6 == 2))

    assert_same_as_plain(make)


@pytest.mark.parametrize("strides", ["rows", "transposed", "broadcast"])
def test_products_whose_kernel_depends_on_requires_grad(strides):
    class Product(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(WIDE, WIDE) / 8)

        def forward(self, h):
            rows = h.view(8, -1, WIDE)
            rows = rows.transpose(0, 1) if strides == "transposed" else rows
            weight = self.weight[None] if strides == "broadcast" else self.weight
            return (self.weight @ (rows @ weight).mT).sin().reshape(h.shape)

    assert_same_as_plain(lambda: stack(Product()))


class Softer(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.cos if func is torch.Tensor.sin else func)(*args, **(kwargs or {}))


CONTEXTS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "attention backend": lambda: sdpa_kernel(SDPBackend.MATH),
    "function mode": Softer,
    "default device": lambda: torch.device("cpu"),
    "saved-tensor hooks": torch.autograd.graph.save_on_cpu,
}


@pytest.mark.parametrize("name", CONTEXTS)
@pytest.mark.parametrize("where", ["forward", "backward", "every other forward"])
def test_state_around_one_pass_only(name, where):
    def step(model):
        model.steps = getattr(model, "steps", 0) + 1
        on = where == "forward" or (where == "every other forward" and model.steps % 2)
        with CONTEXTS[name]() if on else nullcontext():
            loss = loss_of(model)
        with CONTEXTS[name]() if where == "backward" else nullcontext():
            loss.backward()

    assert_same_as_plain(lambda: stack(attend), step, budgets=["min", 220_000], steps=5)


def test_a_dispatch_mode_makes_blocks_run_plainly():
    class Halve(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result / 2 if func is torch.ops.aten.sin.default else result

    def step(model):
        with Halve():
            loss = loss_of(model)
        loss.backward()

    with pytest.warns(relight.RelightWarning, match="TorchDispatchMode"):
        assert_same_as_plain(stack, step)


def backward_twice(model):
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    loss.sqrt().backward()


def gradient_penalty(model):
    loss = model(x := batch()).square().mean()
    (loss + torch.autograd.grad(loss, x, create_graph=True)[0].norm()).backward()


def some_inputs_first(model):
    loss = loss_of(model)
    first = torch.autograd.grad(loss, model[3].down.weight, retain_graph=True)
    loss.backward()
    return first


def two_forwards(model):
    (loss_of(model) - loss_of(model).sqrt()).backward()


def backwards_out_of_order(model):
    first, second = loss_of(model), loss_of(model)
    first.backward()
    second.backward()


def eval_before_backward(model):
    loss = loss_of(model.train())
    model.eval()
    loss.backward()


def input_refilled(model):
    staging = torch.randn(ROWS * 8, WIDTH)
    loss = relight.checkpoint(lambda x: model(x * 2), staging).square().mean()
    staging.normal_()
    loss.backward()


def written_between_blocks(model):
    x = batch()
    for block in model:
        x = block(x).mul_(0.5)
        x.data.add_(1)
    x.square().mean().backward()


def trained_block_by_block(model):
    x = batch()
    for block in model:
        x = block(x)
        x.square().mean().backward(inputs=list(block.parameters()))


def vectorised_jacobian(model):
    return torch.autograd.functional.jacobian(lambda x: model(x).sum(0), batch(4), vectorize=True)


def taps_and_hooks(model):
    taps = []

    def tap(module, args, result):
        result.register_hook(lambda gradient: gradient * 0.5)
        result.retain_grad()
        taps.append(result)

    with model[1].up.register_forward_hook(tap):
        loss = loss_of(model)
    (loss + taps[0].abs().mean()).backward()
    return taps[0].grad


def inside_stock_checkpoint(model):
    checkpoint(model, batch(), use_reentrant=False).square().mean().backward()
    checkpoint(model, batch(), use_reentrant=True).square().mean().backward()


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is torch.Tensor.sin else result


def subclass_input(model):
    model(batch().as_subclass(Doubling)).square().mean().as_subclass(torch.Tensor).backward()


def shared_memory_input(model):
    model(torch.randn(ROWS, WIDTH).share_memory_().requires_grad_()).square().mean().backward()


@pytest.mark.parametrize(
    "step",
    [
        backward_twice,
        gradient_penalty,
        some_inputs_first,
        two_forwards,
        backwards_out_of_order,
        eval_before_backward,
        input_refilled,
        written_between_blocks,
        trained_block_by_block,
        vectorised_jacobian,
        taps_and_hooks,
        inside_stock_checkpoint,
        subclass_input,
        shared_memory_input,
    ],
)
def test_around_the_blocks(step):
    assert_same_as_plain(lambda: stack(nn.Dropout(0.2)), step)


def test_one_block_at_every_depth():
    assert_same_as_plain(lambda: nn.Sequential(*[Block(nn.Dropout(0.2))] * 7), two_forwards)


def test_per_sample_gradients():
    def step(model):
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        loss = torch.func.grad(lambda w, x: torch.func.functional_call(model, w, x).sum())
        return torch.vmap(loss, (None, 0))(weights, torch.randn(3, 4, WIDTH))

    with pytest.warns(relight.RelightWarning, match="torch.func"):
        assert_same_as_plain(stack, step)


def test_two_threads_train_at_once():
    def gradients(model, x):
        return [torch.autograd.grad(model(x).square().mean(), x) for _ in range(10)]

    models, inputs = [stack(), stack()], [batch(), batch()]
    want = list(map(gradients, models, inputs))
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(gradients, [relight.enable(m, "min") for m in models], inputs))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("budget", ["min", 600_000])
def test_overwriting_a_saved_tensor_raises_as_in_plain_autograd(budget):
    loss = loss_of(relight.enable(stack(lambda h: h.exp().add_(1)), budget))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


WRITES = {
    "in place": lambda h: h.add_(1),
    "through a view": lambda h: h[0].zero_(),
    "through an alias": lambda h: h.detach().mul_(2),
    "with out=": lambda h: torch.neg(h.detach(), out=h.detach()),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("when", ["inside the block", "afterwards"])
def test_a_saved_tensor_that_is_first_overwritten_on_a_later_step(write, when):
    def middle(h):
        saved.append(h.exp())
        if late and when == "inside the block":
            WRITES[write](saved[-1])
        return saved[-1] + 1 if late and when == "afterwards" else saved.pop() + 1

    model, saved, late = relight.enable(stack(middle), "min"), [], False
    for _ in range(2):
        loss_of(model).backward()
    late = True
    loss = loss_of(model)
    for each in saved:
        WRITES[write](each)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_are_left_resizable_after_a_step():
    x = torch.randn(ROWS * 8, WIDTH)
    relight.enable(stack(), "min")(x).sum().backward()
    assert x.resize_(ROWS * 16, WIDTH).fill_(1).sum() == ROWS * 16 * WIDTH


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def test_compile_inside_a_block():
    gate = compiled(lambda h: h.sigmoid() * F.dropout(h, 0.2), fullgraph=True)
    assert_same_as_plain(lambda: stack(gate))


def test_compile_around_the_blocks_saves_memory():
    x, model = batch(), stack(depth=3)
    want = torch.autograd.grad(model(x).sum(), x)
    plain = held_bytes(lambda: model(x).sum())
    whole = compiled(relight.enable(model, "min"), fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(whole(x).sum(), x), want)
    assert held_bytes(lambda: whole(x).sum()) < plain / 3


def test_a_budget_that_the_compiler_takes_away_is_not_lost_in_silence():
    whole = compiled(relight.enable(stack(depth=3), "1MiB"), fullgraph=True)
    with pytest.warns(relight.RelightWarning, match="neither the budget"):
        loss_of(whole).backward()


def test_a_block_that_the_compiler_gives_up_on_still_runs_once():
    calls = []

    @torch.compiler.disable
    def middle(h):
        calls.append(None)
        return h.cos()

    loss_of(compiled(relight.enable(stack(middle, depth=3), "min"))).backward()
    assert len(calls) == 3


def test_a_block_whose_kernel_depends_on_the_cast_cache_pins_its_result():
    model = relight.enable(stack(UngradedProduct()), "min")
    loss_of(model).backward()
    assert "autocast's cache chooses its kernel" in str(relight.report(model).to_dict()["rows"])


def test_a_least_squares_solution_is_not_solved_again():
    def fitted(hidden):  # with a driver that repeats, so that the numbers can be compared
        found = torch.linalg.lstsq(hidden[:2, :3], hidden[:2, 3:4], driver="gels")
        return hidden + found.solution.sum()

    def solutions(model):
        with torch.profiler.profile() as profile:
            loss_of(model).backward()
        return [event.name for event in profile.events()].count("aten::linalg_lstsq")

    assert solutions(relight.enable(stack(fitted, 2), "min")) == solutions(stack(fitted, 2)) > 0
    assert_same_as_plain(lambda: stack(fitted, 2))
