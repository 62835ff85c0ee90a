"""Work that no estimate foresees is measured, and later steps make room for it."""

import pytest
import torch
from support import WIDTH, Block, batch, causal_model, flops, loss_of, peak, stack, tokens
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import relight
from relight.compat import allocations

ROWS = 512


def pairwise_loss(model):
    hidden = model(batch(ROWS))
    return (hidden @ hidden.T).softmax(-1).square().mean()


def warmed_up(model):
    for each in model.parameters():
        each.grad = torch.zeros_like(each)
    return model


def test_the_first_step_holds_the_budget_too_and_later_ones_use_it():
    model = warmed_up(stack(depth=12))
    plain = peak(lambda: pairwise_loss(model).backward())
    relight.enable(model, budget := int(0.75 * plain))
    peaks = [peak(lambda: pairwise_loss(model).backward()) for _ in range(4)]
    assert max(peaks) <= 1.03 * budget and peaks[-1] >= 0.85 * budget
    facts = relight.report(model).to_dict()
    assert facts["worst_peak_bytes"] == pytest.approx(max(peaks), rel=0.03)


def test_a_surprise_is_told_once_with_its_figure_and_cause_and_does_not_come_again():
    model = warmed_up(stack(depth=12))
    relight.enable(model, budget := int(0.75 * peak(lambda: pairwise_loss(model).backward())))
    for _ in range(4):
        loss_of(model, ROWS).backward()
    with pytest.warns(relight.RelightWarning, match=r"took .* as measured.* after 11") as caught:
        peaks = [peak(lambda: pairwise_loss(model).backward()) for _ in range(4)]
    assert len(caught) == 1 and peaks[0] > budget >= max(peaks[1:]) / 1.03
    assert relight.report(model).to_dict()["steps_over_budget"] == 1


def test_a_tensor_that_was_given_another_storage_does_not_hold_a_later_one():
    def churn(gradient):
        aliases = []
        for _ in range(16):
            aliases.append(torch.empty(0).set_(gradient.untyped_storage()))
            torch.ones(2**20)

    def step():
        (hidden := model(batch(ROWS))).register_hook(churn)
        hidden.square().mean().backward()

    model = relight.enable(warmed_up(stack()), "min")
    real = peak(step)
    assert relight.report(model).to_dict()["worst_peak_bytes"] == pytest.approx(real, rel=0.1)


def test_it_measures_under_the_users_own_profiler():
    model = relight.enable(warmed_up(stack()), 2**21)
    with profile(profile_memory=True):
        loss_of(model, ROWS).backward()
    measured = relight.report(model).to_dict()["measured_peak_bytes"]
    other = relight.enable(warmed_up(stack()), 2**21)
    assert measured == pytest.approx(peak(lambda: loss_of(other, ROWS).backward()), rel=0.05)


@pytest.mark.filterwarnings("ignore:.*over its budget")
def test_three_forwards_of_a_wide_model_before_one_backward():
    """autograd holds a second set of gradients until the last forward's part is in."""
    model = warmed_up(causal_model(hidden_size=256, intermediate_size=768, head_dim=64))

    def step():
        sum(model(**tokens(1, 96)).loss for _ in range(3)).backward()

    plain = peak(step)
    relight.enable(model, "min")
    floor = [peak(step) for _ in range(2)][-1]
    relight.enable(model, budget := (floor + plain) // 2)
    peaks = [peak(step) for _ in range(4)]
    assert max(peaks) <= 1.03 * budget and peaks[-1] >= 0.85 * budget


class Wide(Block):
    def __init__(self, _):
        super().__init__(nn.Sequential(nn.Linear(64, 1024), nn.Linear(1024, 64)))


def test_cached_casts_are_no_floor():
    def step(forward):
        with torch.autocast("cpu", torch.bfloat16):
            loss = forward(torch.randn(32, WIDTH)).float().square().mean()
        loss.backward()

    def stock(x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    model = warmed_up(stack(depth=12, block=Wide))
    theirs, plain = peak(lambda: step(stock)), flops(lambda: step(model))
    relight.enable(model, "min")
    assert max(peak(lambda: step(model)) for _ in range(3)) <= theirs / 2
    relight.enable(model, 2**30)
    assert [flops(lambda: step(model)) for _ in range(3)][-1] == pytest.approx(plain)


def test_subclasses_and_the_compiler_work_while_it_listens():
    class Passing(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return super().__torch_dispatch__(func, types, args, kwargs or {})

    torch.compiler.reset()
    hidden = relight.enable(stack(), 2**21)(batch())
    assert (torch.ones(3).as_subclass(Passing) + 1).tolist() == [2, 2, 2]
    torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(hidden).backward()


def test_a_step_that_is_over_does_not_follow_the_backward_of_another_model(monkeypatch):
    loss_of(relight.enable(stack(), "min")).backward()
    loss, observed = loss_of(stack()), []
    monkeypatch.setattr(allocations.observer(), "listener", lambda *seen: observed.append(seen))
    loss.backward()
    assert len(observed) == 0


def test_a_followed_step_sums_gradients_in_place_as_plain_training_does():
    class Looped(nn.Module):
        def __init__(self, _):
            super().__init__()
            self.experts = nn.Parameter(torch.randn(8, 2**12, WIDTH) / 4)

        def forward(self, x):
            return x + sum((x @ self.experts[n].t()).mean(-1, keepdim=True) for n in range(8))

    model = warmed_up(stack(depth=2, block=Looped))
    plain = peak(lambda: loss_of(model, 2).backward())
    relight.enable(model, "min")
    assert peak(lambda: loss_of(model, 2).backward()) <= 1.05 * plain


def test_small_work_beside_a_forward_that_is_held_soon_leaves_the_gauge(monkeypatch):
    held, observed, x = loss_of(relight.enable(stack(), "min"), ROWS), [], torch.ones(4)
    listener = allocations.observer().listener
    monkeypatch.setattr(
        allocations.observer(), "listener", lambda *seen: (observed.append(1), listener(*seen))
    )
    for _ in range(5_000):
        x + 1
    assert len(observed) <= 1_100
    held.backward()


def test_the_room_of_the_gradients_is_used_while_they_do_not_exist():
    model = causal_model(hidden_size=128, intermediate_size=448, head_dim=32, num_hidden_layers=8)
    gradients, batch = sum(p.nbytes for p in model.parameters()), tokens(1, 96)

    def step(set_to_none):
        model.zero_grad(set_to_none)
        model(**batch).loss.backward()

    def extra_compute(set_to_none):
        for _ in range(4):
            used = peak(lambda: step(set_to_none)) - gradients * set_to_none
            model.zero_grad(set_to_none)
            assert used <= 1.03 * budget
        facts = relight.report(model).to_dict()
        assert facts["measured_peak_bytes"] <= 1.03 * budget and not facts["steps_over_budget"]
        return facts["extra_compute"]

    step(False)
    relight.enable(model, budget := peak(lambda: step(False)) // 4)
    accumulating = extra_compute(set_to_none=False)
    model.zero_grad()
    assert accumulating > 0.1 and extra_compute(set_to_none=True) < 0.6 * accumulating
