"""A block's own casts of its weights, where somebody else looks at them."""

import pytest
import torch
from support import WIDE, assert_same_as_plain, loss_of, stack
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
