"""Nothing waits for the garbage collector."""

from contextlib import suppress

import measure
import pytest
import torch
from support import CPU, batch, causal_model, language_step, loss_of, one_step, stack
from torch import nn

import relight
from relight.budget.ledger import ledger_of
from relight.replay import tape

pytestmark = pytest.mark.usefixtures("no_collector")


def dropped_forward(model):
    loss_of(model)


def failing_backward(model):
    x = model[:3](batch())
    x.register_hook(lambda _: 1 / 0)
    with suppress(ZeroDivisionError):
        model[3:](x).sum().backward()


def failing_forward(model):
    with model[3].down.register_forward_hook(lambda *_: 1 / 0), suppress(ZeroDivisionError):
        loss_of(model)


def retained_graph(model):
    loss_of(model).backward(retain_graph=True)


@pytest.mark.parametrize("budget", ["min", 220_000, 2**30])
@pytest.mark.parametrize(
    "step", [one_step, dropped_forward, failing_backward, failing_forward, retained_graph]
)
def test_memory_stays_flat(step, budget):
    model = relight.enable(stack(nn.Dropout(0.1)), budget)
    one_step(model)
    counted = ledger_of(CPU).counted
    steps = 200 if (step, budget) == (one_step, 220_000) else 12

    def run():
        for _ in range(steps):
            step(model)
        one_step(model)  # torch keeps a failed backward's graph until the next one

    assert measure.allocations(run)[-1] <= 0
    assert not tape._live
    assert ledger_of(CPU).counted == counted


def test_a_loss_that_is_kept_holds_no_activations():
    model = relight.enable(causal_model(), "min", chunk_loss=True)
    language_step(model)
    losses = []
    assert measure.allocations(lambda: losses.append(language_step(model)))[-1] < 2_000


def test_a_retained_graph_goes_back_to_what_forward_left():
    model = relight.enable(stack(depth=10), "min")
    one_step(model)
    losses = []

    def forward_and_backward():
        losses.append(loss_of(model))
        torch.autograd.grad(losses[-1], model[0].up.weight, retain_graph=True)

    after_forward = measure.allocations(lambda: losses.append(loss_of(model)))[-1]
    assert measure.allocations(forward_and_backward)[-1] <= after_forward
