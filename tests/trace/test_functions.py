"""Custom Functions and operators, and kernels that write where torch cannot see."""

import pytest
import torch
from support import WIDE, assert_same_as_plain, history, loss_of, one_step, share_held, stack
from torch import nn
from torch.autograd import Function

import relight


def raw(kernel, *tensors):
    """As Triton or a C extension would: no mode sees it, and no version moves."""
    with torch._C.DisableTorchFunction():
        kernel(*[tensor.detach().numpy() for tensor in tensors])


class Double(Function):
    @staticmethod
    def backward(ctx, gradient, *_):
        return gradient * 2, *[None] * (len(ctx.needs_input_grad) - 1)


class Pure(Double):
    @staticmethod
    def forward(ctx, h):
        result = torch.empty_like(h)
        raw(lambda out, x: out.__setitem__(..., 2 * x), result, h)
        return result


class InPlace(Double):
    @staticmethod
    def forward(ctx, h):
        raw(lambda x: x.__imul__(2), h)
        return h.view_as(h)


class WritesSometimes(Double):
    @staticmethod
    def forward(ctx, h, other):
        if float(other[0, 0]) > 0.5:
            raw(lambda x: x.__iadd__(1), other)
        return Pure.forward(ctx, h * other)


class LeavesGaps(Double):
    @staticmethod
    def forward(ctx, h):
        result = torch.empty_like(h)
        raw(lambda out, x: out.__setitem__(slice(1, None), 2 * x[1:]), result, h)
        return result


class BackwardOverwrites(Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h * h

    @staticmethod
    def backward(ctx, gradient):
        (h,) = ctx.saved_tensors
        raw(lambda x, g: x.__imul__(2 * g), h, gradient)
        return h.detach()


class RunsAutograd(Double):
    @staticmethod
    def forward(ctx, h):
        with torch.enable_grad():
            inner = h.detach().requires_grad_()
            return torch.autograd.grad(inner.sin().sum(), inner)[0]


def writes_sometimes(h):
    other = torch.rand_like(h)
    return WritesSometimes.apply(h, other) * other


def extension_fills_a_buffer(h):
    gate = torch.zeros_like(h)
    raw(lambda out, x: out.__iadd__(x), gate, h)
    return h * gate


MIDDLES = {
    "pure": Pure.apply,
    "in place": lambda h: InPlace.apply(h * 3),
    "writes sometimes": writes_sometimes,
    "leaves gaps": lambda h: nn.functional.pad(LeavesGaps.apply(h)[1:], (0, 0, 1, 0)),
    "backward overwrites what it saved": lambda h: (h + 1).sin() + BackwardOverwrites.apply(h),
    "runs autograd": RunsAutograd.apply,
    "outside any Function": extension_fills_a_buffer,
}


@pytest.mark.parametrize("name", MIDDLES)
def test_raw_kernels_give_the_same_numbers(name):
    assert_same_as_plain(lambda: stack(MIDDLES[name]), steps=5)


def pins(make):
    one_step(model := relight.enable(make(), "min"))
    rows = relight.report(model).to_dict()["rows"]
    return {pin["call"] for row in rows for pin in row["pinned"]} - {"input"}


@pytest.mark.parametrize("function", [Pure, InPlace, LeavesGaps])
@pytest.mark.filterwarnings("ignore:.*more than twice")
def test_a_declared_kernel_is_replayed_from_its_first_call(function):
    own = type("Own", (function,), {})

    def make():
        return stack(lambda h: nn.functional.pad(own.apply(h * 3)[1:], (0, 0, 1, 0)))

    assert pins(make) == {"Own"}
    relight.replayable(own)
    assert not pins(make) and share_held(make) < 0.15
    assert_same_as_plain(make)


@pytest.mark.parametrize("declare", [lambda function: function, relight.replayable])
def test_a_kernel_reads_what_hung_on_a_weight_in_forward(declare):
    @declare
    class Scaled(Double):
        @staticmethod
        def forward(ctx, h, weight):
            return Pure.forward(ctx, h * getattr(weight, "scale", 1.0))

    weight = nn.Parameter(torch.ones(1))

    def step(model):
        model.steps = getattr(model, "steps", 0) + 1
        weight.scale = 1.0 if model.steps < 5 else 2.0
        loss = loss_of(model)
        weight.scale = 7.0
        loss.backward()

    assert_same_as_plain(lambda: stack(lambda h: Scaled.apply(h, weight)), step, ["min"], steps=6)


def test_an_alias_of_apply_that_escapes_the_interception_is_noticed():
    class Overwrites(Double):
        @staticmethod
        def forward(ctx, h, other):
            raw(lambda x: x.__imul__(2), other)
            return h * 2

    # As `Overwrites.apply` is on torch 2.14, if it was bound before relight was first used.
    alias = torch._C._FunctionBase.__dict__["apply"].__get__(None, Overwrites)

    def middle(h):
        saved = h + 1
        return alias(saved.sin(), saved.detach())

    assert_same_as_plain(lambda: stack(middle))


def with_state(declare=lambda function: function):
    state = {"scale": 1.0}

    @declare
    class Delayed(Double):
        @staticmethod
        def forward(ctx, h):
            state["scale"] *= 1.1
            return Pure.forward(ctx, h * state["scale"])

    return stack(Delayed.apply)


def test_a_function_with_state_is_never_replayed():
    assert_same_as_plain(with_state, steps=5)


def test_heavy_pinning_warns_once_and_names_the_call():
    with pytest.warns(relight.RelightWarning, match="pins .* for Delayed") as caught:
        got = history(with_state, one_step, lambda model: relight.enable(model, "min"), steps=2)
    assert len(caught) == 1
    torch.testing.assert_close(got, history(with_state, one_step, id, steps=2), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*more than twice")
def test_a_false_declaration_is_found_out_and_the_numbers_are_right():
    def make(declare):
        class Noisy(Double):
            @staticmethod
            def forward(ctx, h):
                # Only a run on other memory, as a trial or a replay is, gives other results.
                return Pure.forward(ctx, h + (id(h) != real[-1]))

        real = []
        declare(Noisy)
        return stack(lambda h: (real.append(id(h)), Noisy.apply(h))[1])

    with pytest.warns(relight.RelightWarning, match="Noisy has a rule"):
        assert_same_as_plain(lambda: make(relight.replayable), budgets=["min"])


def test_a_declaration_lets_a_function_with_any_arguments_be_replayed():
    class Rotate(Double):
        @staticmethod
        def forward(ctx, h, options):
            raw(lambda x: x.__imul__(options["by"]), h)
            return h.view_as(h)

    def make():
        return stack(lambda h: Rotate.apply(h + 1, {"by": 2}))

    assert pins(make) == {"Rotate"}
    relight.replayable(Rotate, writes=[0])
    assert not pins(make) and share_held(make) < 0.15
    assert_same_as_plain(make)


def test_a_custom_operator_with_a_side_effect_is_pinned_until_declared():
    calls = []

    @torch.library.custom_op("relight_tests::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        calls.append(None)
        x.add_(1)

    def middle(h):
        bump(gate := h.detach().cos())
        return h * gate

    for replays in (False, True):
        if replays:
            relight.replayable(bump)
        assert_same_as_plain(lambda: stack(middle))
        calls.clear()
        with pytest.warns(relight.RelightWarning) if not replays else torch.enable_grad():
            one_step(relight.enable(stack(middle), "min"))
        assert (len(calls) > 6) == replays


def test_backward_still_sees_the_attributes_of_saved_tensors():
    class Scaled(Function):
        @staticmethod
        def forward(ctx, h, weight):
            ctx.save_for_backward(weight, h)
            return h * weight

        @staticmethod
        def backward(ctx, gradient):
            weight, h = ctx.saved_tensors
            return gradient * weight * boost_of(weight) * boost_of(h), None

    def boost_of(tensor):
        return getattr(tensor, "boost", 1)

    def middle(h):
        h.boost = 0.5
        return Scaled.apply(h, weight)

    weight = nn.Parameter(torch.randn(WIDE))
    weight.boost = 3
    assert_same_as_plain(lambda: stack(middle))


def test_a_pinned_tensor_is_never_made_again():
    model = relight.enable(stack(lambda h: relight.pin(h.sum(-1, keepdim=True)) * h), "min")
    loss_of(model).backward()
    row = relight.report(model).to_dict()["rows"][0]
    assert "sum" not in [item["call"] for item in row["replayed"]]
    assert "relight.pin" in [item["call"] for item in row["pinned"]]


@pytest.mark.parametrize("wrong", [lambda: relight.replayable(torch.sin), lambda: relight.pin(3)])
def test_declarations_refuse_other_things(wrong):
    with pytest.raises(TypeError, match="takes a"):
        wrong()


def test_a_raw_write_to_a_kept_value_that_no_later_call_reads():
    def middle(h):
        scratch = h @ torch.eye(WIDE)
        result = (scratch + 1).sin() + (scratch + 2).sin() + (scratch + 3).sin()
        raw(lambda x: x.fill(0), scratch)
        return result

    assert_same_as_plain(lambda: stack(middle), budgets=range(200_000, 700_000, 50_000))


def test_a_raw_write_to_a_saved_value_that_is_then_freed():
    def middle(h):
        result = (saved := h + 1).sin()
        raw(lambda x: x.fill(0), saved)
        return result

    assert_same_as_plain(lambda: stack(middle), steps=4)
