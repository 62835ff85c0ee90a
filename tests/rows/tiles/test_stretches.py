"""Whatever a block does in or around a stretch, the numbers are plain training's."""

import copy
import pickle
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import WIDE, WIDTH, Block, assert_same_as_plain, history, stack
from torch import nn

import relight

ROWS = 250  # no multiple of a tile's


def step(model):
    model.zero_grad()
    x = torch.randn(2, ROWS, WIDTH, requires_grad=True)
    loss = model(x).square().mean()
    loss.backward()
    return loss, x.grad


def assert_agrees(make, step=step, tiles=True, **options):
    """Within rounding at the floor, and bit for bit where the batch fits."""
    want, models = history(make, step, lambda model: None, 3), []
    for budget, tolerance in (("min", 1e-5), (2**30, 0.0)):
        got = history(
            make,
            step,
            lambda m, b=budget: models.append(relight.enable(m, b, tile=True, **options)),
            3,
        )
        for mine, plain in zip(*map(torch.utils._pytree.tree_leaves, (got, want)), strict=True):
            assert (mine - plain).double().norm() <= tolerance * plain.double().norm()
    at_floor, with_room = (relight.report(model).to_dict()["tiled"] for model in models)
    assert (bool(at_floor), with_room) == (tiles, {})
    return models[0]


class Between(nn.Module):
    """Around a module that wants its channels second."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, h):
        return self.inner(F.gelu(h).transpose(1, 2)).transpose(1, 2)


class Twice(nn.Linear):
    def forward(self, h):
        return super().forward(super().forward(h).tanh()) * self.weight[0]


class Rewritten(nn.Linear):
    """It overwrites what a waiting call has read."""

    def __init__(self):
        super().__init__(WIDE, WIDE)
        self.register_buffer("shift", torch.ones(WIDE))

    def forward(self, h):
        h = (super().forward(h) + self.shift).sin()
        self.shift.mul_(1.5)
        return h


class Marked(torch.Tensor):
    pass


class Overwriting(torch.autograd.Function):
    """Its gradient takes the place of what it saved, as a fused kernel's may."""

    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h * h

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].data.mul_(2 * gradient)


class Upcast(nn.Linear):
    def __init__(self):
        super().__init__(WIDE, WIDE)
        self.requires_grad_(False).half()

    def forward(self, h):
        self.float()
        h = super().forward(F.gelu(h)).sin()
        self.half()
        return h


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return 2 * h

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


def overwrites_an_input(h):
    mixed = h.flip(1)
    result = (mixed + 1).sin() * h
    mixed.mul_(3)
    return result + mixed


def without_gradients(h):
    with torch.no_grad():
        scale = h.abs().mean(-1, keepdim=True)
    return h.sin() * scale


def writes_a_view(h):
    h = h * 2
    h[..., :8].mul_(3)
    return h.tanh()


def hooked(h):
    h = h.sin()
    h.register_hook(lambda gradient: gradient.roll(1, 1))
    return h * h


def gated(h):
    gate, up = h.chunk(2, -1)
    return torch.cat([F.silu(gate) * up, up.flatten(0, 1).softmax(-1).view_as(up)], -1)


MIDDLES = {
    "mean over the sequence": lambda h: h.sin() - h.mean(1, keepdim=True),
    "softmax over the sequence": lambda h: h.sin().softmax(1) * ROWS * h,
    "shift": lambda h: torch.cat([h[:, 1:], h[:, :1]], 1).sin() * h,
    "first row": lambda h: h.sin() * h[:, :1],
    "rows as columns": lambda h: h.sin().view(2, WIDE, ROWS).softmax(-1).view(2, ROWS, WIDE) * ROWS,
    "attention by hand": lambda h: (h @ h.transpose(1, 2) / 8).softmax(-1) @ h,
    "positions": lambda h: h.sin() * torch.arange(ROWS)[:, None] / ROWS,
    "batch norm": Between(nn.BatchNorm1d(WIDE, affine=False)),
    "convolution": Between(nn.Conv1d(WIDE, WIDE, 3, padding=1)),
    "dropout": lambda h: F.dropout(F.gelu(h), 0.3),
    "dropout, transposed": lambda h: F.dropout(F.gelu(h).mT, 0.3).mT + torch.rand(()),
    "dropout in place": lambda h: F.dropout(h + 1, 0.3, inplace=True).sin(),
    "dropout of a held tensor": lambda h: F.dropout(h, 0.5) * F.dropout(h.sin(), 0.1).cos(),
    "in place": lambda h: F.relu(h + 1, inplace=True),
    "a weight used twice": Twice(WIDE, WIDE),
    "a rewritten buffer": Rewritten(),
    "an overwritten input": overwrites_an_input,
    "a Function": lambda h: Doubling.apply(h.sin()),
    "no_grad": without_gradients,
    "detach": lambda h: h.sin() * h.detach(),
    "a write through a view": writes_a_view,
    "a tensor hook": hooked,
    "parts": gated,
    "an overwriting backward": lambda h: (h + 1).sin().tanh() + Overwriting.apply(h),
    "weights that are cast for the call": Upcast(),
    "a mask": lambda h: h * (h.sin() > 0),
    "a subclass": lambda h: h.sin().as_subclass(Marked).as_subclass(torch.Tensor),
    "a transform": lambda h: h * torch.func.grad(lambda h: h.sin().sum())(h.tanh()),
    "float64": lambda h: h.double().sin().to(h),
    "pin": lambda h: relight.pin(h.sin()).tanh(),
    "a checkpoint": lambda h: torch.utils.checkpoint.checkpoint(F.gelu, h, use_reentrant=False),
    "a copy": lambda h: h * copy.deepcopy(h.detach()) + pickle.loads(pickle.dumps(h.detach())),
}


@pytest.mark.filterwarnings("ignore:.*more than twice its input")
@pytest.mark.parametrize("name", MIDDLES)
def test_a_stretch_ends_where_rows_mix_or_somebody_looks(name):
    assert_agrees(lambda: stack(MIDDLES[name], depth=2))


@pytest.mark.parametrize("seed", range(12))
def test_random_middles(seed):
    square = [  # on a tensor whose last three axes are equally long, so that none can be told by it
        lambda h, g: h.transpose(1, 2),
        lambda h, g: h.transpose(-1, -2),
        lambda h, g: h.sin() + g,
        lambda h, g: h * g.tanh(),
        lambda h, g: h.softmax(1) * 8,
        lambda h, g: h.softmax(-2) * 8,
        lambda h, g: h - g.mean(2, keepdim=True),
        lambda h, g: h + g.sum(1)[:, None] / 32,
        lambda h, g: h + g.mean(-1)[0],
        lambda h, g: h @ g / 32,
        lambda h, g: h @ g[0, 0] / 32,
        lambda h, g: F.layer_norm(h, (32, 32)),
        lambda h, g: h.reshape(-1, 32).tanh().reshape(h.shape),
        lambda h, g: h.reshape(64, -1).softmax(1).reshape(h.shape) * 64,
        lambda h, g: torch.stack(h.unbind(2), 1),
        lambda h, g: torch.cat(h.chunk(2, 1)[::-1], 1),
        lambda h, g: torch.where(g > 0, h, h / (2 + g.sin())),
    ]
    choices = random.Random(seed)
    program = [(choices.choice(square), choices.randrange(at + 1)) for at in range(7)]

    class Random(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(32, 1024), nn.Linear(1024, 32)

        def middle(self, h):
            values = [h.view(-1, 32, 32, 32)]
            for call, other in program:
                values.append(call(values[-1], values[other]))
            return values[-1].reshape(h.shape)

        def forward(self, x):
            return x + self.down(self.middle(self.up(x)).sin())

    def step(model):
        model.zero_grad()
        model(torch.randn(16, 32, 32)).square().mean().backward()

    assert_agrees(lambda: nn.Sequential(Random(), Random()), step)


def test_python_runs_once_and_a_hook_sees_whole_values():
    def make():
        model = stack(depth=2)
        model.seen = []
        model[1].up.register_forward_hook(lambda _, __, h: model.seen.append(h))
        return model

    def looking(model):
        model.seen.clear()
        loss = model(torch.randn(2, ROWS, WIDTH)).square().mean()
        (seen,) = model.seen
        assert type(seen) is torch.Tensor
        seen.retain_grad()
        (loss + seen.mean()).backward()
        return seen, seen.grad

    assert_agrees(make, looking)


def test_each_weight_gets_its_gradient_once_and_in_the_order_of_plain_training():
    def arrivals(model):
        order = []
        for place, weight in enumerate(model.parameters()):
            weight.register_post_accumulate_grad_hook(lambda _, at=place: order.append(at))
        step(model)
        return order

    model = relight.enable(stack(depth=2), "min", tile=True)
    assert arrivals(model) == arrivals(stack(depth=2))
    assert relight.report(model).to_dict()["tiled"]


def test_a_second_backward_and_a_second_derivative():
    def penalised(model):
        model.zero_grad()
        x = torch.randn(2, ROWS, WIDTH, requires_grad=True)
        loss = model(x).square().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        loss.backward(retain_graph=True)
        slope.square().sum().backward()

    assert_agrees(lambda: stack(depth=2), penalised)


@partial(relight.replayable, rows=[0, 1])
class Gate(torch.autograd.Function):
    """As Liger's do, its backward overwrites what it saved."""

    @staticmethod
    def forward(ctx, a, b, weight, scale):
        ctx.save_for_backward(a, b, weight)
        ctx.factor = scale() if callable(scale) else scale
        return a * b * weight * ctx.factor

    @staticmethod
    def backward(ctx, gradient):
        (a, b, weight), gradient = ctx.saved_tensors, gradient * ctx.factor
        of_weight = (gradient * a * b).sum_to_size(weight.shape)
        return b.data.mul_(gradient * weight), a.data.mul_(gradient * weight), of_weight, None


class Gated(nn.Module):
    def __init__(self, scale=2.0):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.rand(WIDE)), scale

    def forward(self, h):
        return Gate.apply(h.sin(), h.cos(), self.weight, self.scale)


@pytest.mark.parametrize("scale", [2.0, lambda: 2.0], ids=["constant", "object"])
def test_a_function_that_keeps_rows_apart_is_tiled_unless_an_object_may_change(scale):
    model = assert_agrees(lambda: stack(Gated(scale), depth=3))
    assert ("Gate" in relight.report(model).tape("1")) == callable(scale)


@partial(relight.replayable, rows=[0])
class Drops(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(mask := torch.rand_like(x) < 0.5)
        return x * mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def test_a_function_that_draws_stays_whole():
    assert_agrees(lambda: stack(lambda h: Drops.apply(h.sin().cos()), depth=3))


def test_a_weight_that_changes_before_backward_raises():
    model = relight.enable(stack(depth=2), "min", tile=True)
    loss = model(torch.randn(2, ROWS, WIDTH)).sum()
    model[1].up.bias.data.add_(1)
    with pytest.raises(relight.ReplayError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_torchscript_gets_real_tensors():
    def turned(h: torch.Tensor) -> torch.Tensor:
        return h.transpose(0, 1)

    def middle(h):
        h = h * 2
        view = scripted(h)
        h.add_(1)
        return view.transpose(0, 1)

    scripted = torch.jit.script(turned)
    assert_agrees(lambda: stack(middle, depth=2))


@pytest.mark.filterwarnings("ignore:.*more than twice its input")
def test_other_code_that_python_does_not_see_gets_the_values_or_raises():
    with pytest.warns(relight.RelightWarning, match="such as vmap"):
        model = assert_agrees(lambda: stack(torch.vmap(torch.tanh), depth=2), tiles=False)
    assert "Not tiled: 0-1" in relight.report(model).summary()

    def hooked_afterwards(h):
        result = torch.vmap(torch.tanh)(h)
        h.register_hook(torch.zeros_like)
        return result

    with pytest.raises(relight.ReplayError, match="given a hook"):
        step(relight.enable(stack(hooked_afterwards, depth=2), "min", tile=True))


@pytest.mark.parametrize("write", [torch.relu_, lambda y: y.data.clamp_(0)])
def test_what_a_stretch_has_read_may_be_written_after_the_block(write):
    class Last(Block):
        def forward(self, x):
            x = super().forward(x + 1)
            self.aside = super().forward(x + 1)
            return x

    def writing(model):
        model.zero_grad()
        x = torch.randn(2, ROWS, WIDTH, requires_grad=True) * 2
        y = model(x)
        write(x), write(y)
        (y.mean() + model[1].aside.square().mean()).backward()

    assert_agrees(lambda: stack(block=Last, depth=2), writing)


def test_backward_does_not_reach_the_weights_of_an_unused_result():
    class Two(Block):
        def __init__(self, middle):
            super().__init__(middle)
            self.side = Block()
            self.side.up.weight.register_hook(lambda _: pytest.fail("it has no gradient"))

        def forward(self, x):
            self.unused = self.side(x)
            return super().forward(x)

    assert_agrees(lambda: stack(block=Two, depth=2))


def test_calls_that_are_put_off_share_the_casts_of_autocast_and_leave_none_behind():
    class Casting(Block):
        def forward(self, x):
            with torch.autocast("cpu"):
                return super().forward(x).float()

    def trained(model):
        step(model)
        torch.optim.SGD(model.parameters(), 0.1).step()

    make = partial(stack, Twice(WIDE, WIDE), 2, Casting)
    assert_same_as_plain(make, trained, budgets=[2**30], tile=True)


@pytest.mark.filterwarnings("ignore:.*more than twice its input")
def test_a_block_with_pins_is_tiled_around_them():
    def unexplained(h):
        return h * torch.from_numpy(h.detach().clone().numpy()).sin()

    assert_agrees(lambda: stack(unexplained, depth=10))


def test_a_tensor_that_a_failed_block_let_out_has_its_value():
    class Failing(Block):
        def forward(self, x):
            self.kept = self.up(self.norm(x)).sin()
            raise KeyError

    model, x = (
        relight.enable(stack(block=Failing, depth=2), "min", tile=True),
        torch.randn(ROWS, WIDTH),
    )
    with pytest.raises(KeyError):
        model(x)
    assert torch.equal(model[0].kept, model[0].up(model[0].norm(x)).sin())


@partial(relight.replayable, rows=[0])
@torch.library.custom_op("relight_tests::scaled_rows", mutates_args=())
def scaled_rows(rows: torch.Tensor, table: torch.Tensor, power: int = 1) -> torch.Tensor:
    rows.data_ptr(), table.data_ptr()  # as a raw kernel would
    return rows * table**power


scaled_rows.register_autograd(
    lambda ctx, gradient: (gradient * ctx.factor, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1] ** inputs[2]),
)


def test_a_stretch_goes_through_an_operator_that_is_declared_with_rows():
    table = torch.rand(WIDE)

    def middle(h):
        return scaled_rows(scaled_rows(h.sin(), table).tanh(), table=table, power=2)

    model = assert_agrees(lambda: stack(middle, depth=2))
    assert [len(each) for each in relight.report(model).to_dict()["tiled"].values()] == [1, 1]


@partial(relight.replayable, rows=[0])
class Flat(torch.autograd.Function):
    """As a raw kernel may, it counts on contiguous tensors."""

    @staticmethod
    def forward(ctx, x):
        return (2 * x.view(-1)).view(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        return (2 * gradient.view(-1)).view(gradient.shape)


def test_a_kernel_gets_its_rows_with_no_gaps():
    def middle(h):
        inner = Flat.apply(h.cumsum(1) / ROWS).sin().tanh()
        return Flat.apply(inner).cumsum(1).contiguous() / ROWS

    assert_agrees(lambda: stack(middle, depth=2))


def test_a_kernel_that_takes_a_pointer_to_a_stretchs_input_does_not_pin_it():
    def middle(h):
        return scaled_rows(h.flip(-2), h[0, 0].detach().flip(0)).sin().tanh()

    model = assert_agrees(lambda: stack(middle, depth=2))
    pinned = relight.report(model).to_dict()["rows"][-1]["pinned"]
    assert [each["call"] for each in pinned] == ["input"]
