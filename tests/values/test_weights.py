"""Replay reads the weights that forward read, wherever they have gone, or it raises."""

import itertools
from functools import partial

import pytest
import torch
from support import WIDE, WIDTH, Block, assert_same_as_plain, history, loss_of, one_step, stack
from torch import nn

import relight
from relight.values import engines

BUDGETS = "min", 90_000, 220_000, 2**30


def frozen_stack():
    model = stack(depth=8)
    for block in model:
        block.up.requires_grad_(False), block.down.requires_grad_(False)
    return model


class Swapper:
    """Keeps frozen weights on a "host", and lends each block one of a few slots."""

    def __init__(self, model, slots, evicts=True, rotates=False):
        self.weights = [[block.up.weight, block.down.weight] for block in model]
        self.host = [[weight.data for weight in pair] for pair in self.weights]
        self.slots = [[torch.empty_like(w) for w in self.weights[0]] for _ in range(slots)]
        self.evicts, self.turns = evicts, itertools.count() if rotates else None

    def fetch(self, place, *_):
        slots = self.slots[(next(self.turns) if self.turns else place) % len(self.slots)]
        for weight, slot, master in zip(self.weights[place], slots, self.host[place], strict=True):
            weight.data = slot.data.copy_(master)

    def evict(self, place, *_):
        for weight, master in zip(self.weights[place], self.host[place], strict=True):
            weight.data = master if self.evicts else weight.data


class Freer(Swapper):
    """Frees a weight's storage, and fills it again."""

    def __init__(self, model):
        super().__init__(model, 0)
        self.host = [[master.clone() for master in pair] for pair in self.host]

    def fetch(self, place, *_):
        for weight, master in zip(self.weights[place], self.host[place], strict=True):
            weight.untyped_storage().resize_(master.nbytes)
            weight.data.copy_(master)

    def evict(self, place, *_):
        for weight in self.weights[place]:
            weight.untyped_storage().resize_(0)


def by_module_hooks(model, swapper):
    if not hasattr(model, "hooked"):
        model.hooked = True
        for place, block in enumerate(model):
            block.register_forward_pre_hook(partial(swapper.fetch, place))
            block.register_forward_hook(partial(swapper.evict, place))
            block.register_full_backward_pre_hook(partial(swapper.fetch, place))
    return model


def from_the_loop(model, swapper):
    def forward(x):
        for place, block in enumerate(model):
            swapper.fetch(place)
            x = block(x)
            swapper.evict(place)
            x.register_hook(lambda _, place=place: swapper.fetch(place))
        return x

    return forward


SWAPPERS = {
    "two slots": partial(Swapper, slots=2),
    "another slot in backward": partial(Swapper, slots=3, rotates=True),
    "never evicted": partial(Swapper, slots=2, evicts=False),
    "freed": Freer,
}


@pytest.mark.filterwarnings("ignore:.*below this batch's floor")
@pytest.mark.parametrize("drive", [by_module_hooks, from_the_loop])
@pytest.mark.parametrize("name", SWAPPERS)
def test_swapped_blocks_train_as_if_they_had_stayed(name, drive):
    def gradients(budget):
        torch.manual_seed(0)
        model = forward = frozen_stack()
        if budget:
            forward = drive(relight.enable(model, budget), SWAPPERS[name](model))
        for rows in (16, 16, 64, 16, 64):
            loss_of(forward, rows).backward()
        return [block.norm.weight.grad for block in model]

    want = gradients(None)
    for budget in BUDGETS:
        torch.testing.assert_close(gradients(budget), want, rtol=0, atol=0)


def test_weights_that_first_move_on_a_later_step_are_found_in_their_new_place():
    def step(model):
        model.steps = getattr(model, "steps", 0) + 1
        loss = loss_of(model)
        if model.steps == 3 and hasattr(model[0], "_relight"):
            for weight in model.parameters():
                old, weight.data = weight.data, torch.cat([weight.data] * 2)[len(weight) :]
                old.fill_(torch.nan)
        loss.backward()

    assert_same_as_plain(stack, step, ["min", 130_000])  # no block runs plainly


WRITES = {
    "through .data": lambda weight: weight.data.mul_(1.1),
    "one element through numpy": lambda weight: weight.detach().numpy().__setitem__((3, 3), 0),
    "negated": lambda weight: weight.data.neg_(),
    "rows exchanged": lambda weight: weight.data.copy_(weight.data.flip(0)),
    "by a fused optimizer": lambda weight: torch.optim.Adam([weight], fused=True).step(),
}


@pytest.mark.parametrize("wide", [WIDE, 8 * WIDE])
@pytest.mark.parametrize("write", WRITES)
def test_a_weight_that_is_gone_raises_on_any_step_before_its_block_has_a_gradient(write, wide):
    model = stack().double()
    model[2].up, model[2].down = nn.Linear(WIDTH, wide).double(), nn.Linear(wide, WIDTH).double()
    relight.enable(model, "min")
    for _ in range(4):  # past the audits
        model(torch.randn(64, WIDTH).double()).sum().backward()
    loss = model(torch.randn(64, WIDTH).double()).sum()
    WRITES[write](model[2].up.weight)
    model.zero_grad()
    with pytest.raises(relight.ReplayError, match=r"weight of 2 .* between forward and backward"):
        loss.backward()
    assert all(p.grad is None for p in (*model[:2].parameters(), *model[2].up.parameters()))


@pytest.mark.parametrize(
    "look",
    [
        lambda weight: weight.data_ptr(),
        lambda weight: weight.detach().numpy(),
        lambda weight: weight.share_memory_(),
        lambda weight: weight.data.copy_(weight.data.clone()),
    ],
)
def test_a_pointer_that_changes_nothing_does_no_harm(look):
    def step(model):
        loss = loss_of(model)
        for weight in model.parameters():
            look(weight)
        loss.backward()

    assert_same_as_plain(stack, step)


@pytest.mark.parametrize("beside_zero3", [False, True])
def test_weights_in_one_flat_buffer(beside_zero3, monkeypatch):
    """As under ZeRO-1 and -2, where ZeRO-3's code is loaded too."""
    gathering = [each for each in engines.registered if each.marker and beside_zero3]
    monkeypatch.setattr(engines, "gathering", gathering)

    def make():
        model = stack()
        flat = torch.cat([torch.zeros(1), nn.utils.parameters_to_vector(model.parameters())])
        nn.utils.vector_to_parameters(flat.detach()[1:], model.parameters())
        return model

    def step(model):
        loss = loss_of(model)
        model[0].up.weight.data_ptr()
        loss.backward()

    assert_same_as_plain(make, step)


def test_a_weight_that_a_raw_kernel_changes_and_puts_back_is_never_replayed_wrongly():
    class Perturbed(Block):
        def forward(self, x):
            first, array = self.up(x), self.up.weight.detach().numpy()
            array *= 2
            second = self.up(x)
            array /= 2
            return x + self.down((first * second).sin())

    with pytest.raises(relight.ReplayError):
        history(lambda: stack(block=Perturbed), one_step, lambda m: relight.enable(m, "min"), 1)


def test_disable_leaves_the_weights_resizable():
    model = relight.enable(stack(), "min")
    one_step(model)
    weight = relight.disable(model)[0].up.weight.data
    assert weight.resize_(WIDE * WIDE).fill_(1).sum() == WIDE * WIDE
