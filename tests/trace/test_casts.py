"""A block's own casts of its weights, where somebody else looks at them."""

import pytest
import torch
from support import WIDE, Block, assert_same_as_plain, batch, loss_of, stack
from torch import nn


class Product(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.weight = call, nn.Parameter(torch.randn(WIDE, WIDE) / WIDE)

    def forward(self, h):
        return self.call(lambda h: h @ self.weight, h)


def under_other_hooks(product, h):
    with torch.autograd.graph.save_on_cpu():
        return product(h)


def under_a_transform(product, h):
    return sum(torch.func.jvp(product, (h,), (torch.ones_like(h),)))


def step(model):
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model)
    loss.backward()


@pytest.mark.filterwarnings("ignore:.*(is deprecated|over its budget)")
@pytest.mark.parametrize("call", [under_other_hooks, under_a_transform])
def test_they_are_left_to_autocast(call):
    assert_same_as_plain(lambda: stack(Product(call)), step)


OTHER_USES = {
    "afterwards": lambda model, x: model[0].up(model(x)).float().mean(),
    "before": lambda model, x: model[2].up(x).sin().mean() + model(x).mean(),
    "often": lambda model, x: model[1].up(model(model(model[1].up(x)[:, :16].float()))).mean(),
    "by a penalty": lambda model, x: model(x).mean() + model[0].up.weight.square().sum(),
}


@pytest.mark.filterwarnings("ignore:.*over its budget")
@pytest.mark.parametrize("first", [1, 4], ids=["at once", "from a later step on"])
@pytest.mark.parametrize("name", OTHER_USES)
def test_a_weight_that_is_also_used_outside_its_block_has_one_cast(name, first):
    def step(model):
        model.steps = getattr(model, "steps", 0) + 1
        with torch.autocast("cpu", torch.bfloat16):
            loss = OTHER_USES[name](model, batch()) if model.steps >= first else loss_of(model)
        loss.backward(retain_graph=True)
        loss.backward()

    assert_same_as_plain(stack, step, ["min"], steps=5)


def test_a_cast_by_hand_or_in_another_context_stays_apart():
    class ByHand(Block):
        def forward(self, x):
            return super().forward(x) + self.up(x) @ self.up.weight.bfloat16()

    def step(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model)
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss + model[0].down(torch.randn(8, WIDE)).mean()
        loss.backward()

    assert_same_as_plain(lambda: stack(block=ByHand), step, ["min"], steps=4)
