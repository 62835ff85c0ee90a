"""Blocks that a tape cannot explain. Their pins stay, and the numbers are plain training's."""

import itertools
import random
from contextvars import ContextVar
from functools import partial

import numpy as np
import pytest
import torch
from support import WIDE, Block, assert_same_as_plain, batch, loss_of, one_step, stack
from torch import nn

import relight
from relight.replay.tape import live_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(more than twice|below this batch's floor)")

CALLS = 0
COLLECTOR = ContextVar("collector")


def through_numpy(h, scale=1.0):
    return h * torch.from_numpy(np.cos(h.detach().numpy()) * np.float32(scale))


TICKS = itertools.count(1)


@torch.library.custom_op("tests::ticks", mutates_args=())
def ticks(h: torch.Tensor) -> torch.Tensor:
    """It keeps no block from running again but those that call it."""
    return torch.full_like(h, next(TICKS) % 6)


def blocked_layout(h):
    return h.to_mkldnn().relu().relu().relu().to_dense()


def counts_in_a_global(h):
    global CALLS
    CALLS += 1
    return through_numpy(h, 1 + CALLS % 6)


class Counts(nn.Module):
    calls = 0

    def forward(self, h):
        self.calls += 1
        return through_numpy(h, self.calls)


class RawState(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(1))

    def forward(self, h):
        self.scale.numpy()[0] += 1
        return through_numpy(h, float(self.scale))


class ReadsABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.ones(WIDE))
        self.scale = 1.0

    def forward(self, h):
        return through_numpy(h + self.shift, self.scale)


class Iterates(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = itertools.count(1)

    def forward(self, h):
        return through_numpy(h, next(self.count))


class Touchy(nn.Module):
    class Lazy:
        def __getattribute__(self, name):
            raise OSError("not connected yet")

    def __init__(self):
        super().__init__()
        self.client = [self.Lazy()]

    def __deepcopy__(self, _):
        return self

    def forward(self, h):
        return through_numpy(h)


def hooks_its_input(_):
    block = Block(through_numpy)
    forward = block.forward
    block.forward = lambda x: (x.register_hook(lambda grad: 2 * grad), forward(x))[1]
    return block


def through_hooks_that_are_gone_by_backward(model):
    seen = vars(model).setdefault("seen", [])
    hooks = [each.up.register_forward_hook(lambda *x: seen.append(x[2].sum())) for each in model]
    loss = loss_of(model)
    for hook in hooks:
        hook.remove()
    loss.backward()
    return torch.tensor(len(seen))


def collects(model, collected):
    """As transformers gathers attentions and router logits."""
    collected.clear()
    token = COLLECTOR.set(collected)
    loss = loss_of(model) + sum(collected)
    COLLECTOR.reset(token)
    loss.backward()
    return torch.tensor(len(collected))


def seeded_step(model):
    random.seed(0)
    np.random.seed(0)
    return one_step(model), torch.tensor([random.random(), np.random.rand()])


UNEXPLAINED = {
    "numpy": through_numpy,
    "a layout that is not known": blocked_layout,
    "dropout": lambda h: nn.functional.dropout(through_numpy(h), 0.3),
    "Python's generators": lambda h: through_numpy(h, random.random() + np.random.rand()),
    "a counter": Counts(),
    "a global": counts_in_a_global,
}


@pytest.mark.parametrize("name", UNEXPLAINED)
def test_the_numbers_are_plain_trainings(name):
    assert_same_as_plain(lambda: stack(UNEXPLAINED[name]), seeded_step)


def changes_before_backward(model):
    loss = loss_of(model)
    for block in model:
        block.middle.shift.data.add_(1)
        block.middle.scale += 1
    loss.backward()


def two_forwards_and_two_backwards(model):
    loss = loss_of(model) + loss_of(model)
    loss.backward(retain_graph=True)
    loss.backward()


def under_autocast(model):
    with torch.autocast("cpu", torch.float16):
        loss = loss_of(model)
    loss.backward()


def gradient_penalty(model):
    loss = model(x := batch()).square().mean()
    (loss + torch.autograd.grad(loss, x, create_graph=True)[0].norm()).backward()


@pytest.mark.filterwarnings("ignore:.*over its budget")
@pytest.mark.parametrize(
    "step",
    [changes_before_backward, two_forwards_and_two_backwards, under_autocast, gradient_penalty],
)
def test_pins_hold_what_forward_found(step):
    assert_same_as_plain(lambda: stack(ReadsABuffer()), step)


def test_state_that_is_out_of_reach_by_backward_stays_as_forward_left_it():
    assert_same_as_plain(lambda: stack(through_numpy), through_hooks_that_are_gone_by_backward)


def test_a_collector_in_a_context_variable_gets_each_tensor_once():
    def middle(h):
        COLLECTOR.get().append(h.mean())
        return through_numpy(h)

    assert_same_as_plain(lambda: stack(middle), partial(collects, collected=[]))


def test_a_hook_on_the_input_is_not_added_twice():
    assert_same_as_plain(partial(stack, block=hooks_its_input))


@pytest.mark.parametrize(
    "middle",
    [
        RawState(),
        Touchy(),
        Iterates(),
        lambda h: through_numpy(h) + 0 * ticks(h.detach()),
        nn.Sequential(nn.BatchNorm1d(WIDE), Counts()),
    ],
)
def test_state_moves_once(middle):
    assert_same_as_plain(lambda: stack(middle))


def test_one_warning_names_the_edit_that_frees_them():
    model = relight.enable(stack(through_numpy), "min")
    with pytest.warns(
        relight.RelightWarning, match=r"pins .* make that work an autograd.Function"
    ) as said:
        for _ in range(3):
            one_step(model)
    assert len(said) == 1


def test_nothing_waits_for_the_collector(no_collector):
    model = relight.enable(stack(through_numpy), "min")
    one_step(model)
    loss_of(model)
    assert not live_weights()
