"""A block that calls a checkpoint itself."""

from functools import partial

import pytest
import torch
from support import WIDE, Block, assert_same_as_plain, batch, flops, loss_of, one_step, peak, stack
from torch import nn
from torch.utils.checkpoint import checkpoint

import relight

STOCK = partial(checkpoint, use_reentrant=False)
INNER = {
    "non-reentrant": STOCK,
    "reentrant": partial(checkpoint, use_reentrant=True),
    "relight": relight.checkpoint,
}


class Chunked(Block):
    """Its wide part runs on an eighth of the rows at a time."""

    def __init__(self, middle, inner):
        super().__init__(middle)
        self.inner, self.runs = inner, 0
        self.up, self.down = nn.Linear(16, 4 * WIDE), nn.Linear(4 * WIDE, 16)

    def wide(self, x):
        self.runs += 1
        return self.down(self.middle(self.up(x)).sin().tanh())

    def forward(self, x):
        parts = [self.inner(self.wide, each) for each in self.norm(x).sin().chunk(8)]
        return x + torch.cat(parts).tanh()


def chunked(inner):
    return stack(nn.Dropout(0.1), 4, partial(Chunked, inner=inner))


def twice(model):
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    loss.backward()


@pytest.mark.parametrize("step", [one_step, twice])
def test_the_numbers_are_plain_trainings(step):
    assert_same_as_plain(partial(chunked, STOCK), step)


@pytest.mark.parametrize("inner", INNER)
def test_the_floor_is_no_higher_than_with_stock_checkpoints_around_it(inner):
    def stock_step():
        x = batch(1024)
        for block in model:
            x = STOCK(block, x)
        x.square().mean().backward()

    model = chunked(STOCK)
    stock = [peak(stock_step) for _ in range(2)][-1]
    model = relight.enable(chunked(INNER[inner]), "min")
    assert [peak(lambda: loss_of(model, 1024).backward()) for _ in range(3)][-1] <= stock
    assert model[0].runs == 3 * 8


@pytest.mark.parametrize("inner", INNER)
def test_an_ample_budget_recomputes_nothing(inner):
    plain = chunked(lambda function, x: function(x))
    model = relight.enable(chunked(INNER[inner]), 2**30)
    assert [flops(partial(one_step, model)) for _ in range(5)][-1] == flops(lambda: one_step(plain))
