"""How a block runs when it needs no tape, or can have none."""

from contextlib import nullcontext

import pytest
import torch
from support import Block, batch, loss_of, one_step, stack
from torch.utils.flop_counter import FlopCounterMode

import relight
from relight.model import fallbacks
from relight.model.forward import manager_of

pytestmark = pytest.mark.filterwarnings("error::relight.RelightWarning")


def counting():
    """Gives a block's middle, and a list that grows with each of its calls."""
    calls = []
    return lambda h: calls.append(None) or h.sin(), calls


def reasons(model):
    return {entry.untaped for entry in manager_of(model).books.logbook.last.entries}


def under_a_mode():
    return FlopCounterMode(display=False)


@pytest.mark.parametrize(
    ("budget", "why"), [("min", ""), ("1GiB", "there is room, so it runs plainly")]
)
def test_a_block_has_a_tape_unless_there_is_room(budget, why):
    model = relight.enable(stack(), budget)
    for _ in range(6):
        one_step(model)
    assert reasons(model) == {why}


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize(
    ("context", "outcome", "runs"),
    [(nullcontext, "torch's checkpoint runs it twice", 2), (under_a_mode, "runs plainly", 1)],
)
def test_another_device_gets_stock_where_safe(monkeypatch, is_enabled, context, outcome, runs):
    monkeypatch.setattr(fallbacks, "_DEVICE_TYPES", ())
    middle, calls = counting()
    model = stack(middle, depth=1)
    if is_enabled:
        relight.enable(model, "min", blocks=Block)
    with context(), pytest.warns(relight.RelightWarning, match=outcome):
        result = model(batch()) if is_enabled else relight.checkpoint(model, batch())
        result.sum().backward()
    assert len(calls) == runs


def test_a_failed_probe_gets_stock_even_where_there_is_room():
    middle, calls = counting()
    model = relight.enable(stack(middle, depth=2), "1GiB")
    for _ in range(6):
        one_step(model)
    manager_of(model).failure, calls[:] = "a probe", []
    one_step(model)
    assert (len(calls), reasons(model)) == (4, {"a probe"})


def test_a_block_inside_another_is_a_part_of_it_even_after_a_failed_probe():
    middle, calls = counting()
    model = relight.enable(stack(middle, depth=2), "min")
    manager_of(model).failure = "a probe"
    loss_of(lambda x: relight.checkpoint(model, x)).backward()
    assert (len(calls), reasons(model)) == (2, set())


def test_a_frozen_block_needs_no_fallback():
    model = relight.enable(stack(depth=2).requires_grad_(False), "min")
    x = torch.ones(2, 16, requires_grad=False)
    model(x)
    with under_a_mode():
        model(x)
    assert "nothing in it needs a gradient" in reasons(model)
    assert not relight.report(model).to_dict()["fallbacks"]
