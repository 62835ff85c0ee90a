import pytest
import torch
from support import Block, batch, loss_of, stack
from torch import nn

import relight
from relight.compat import allocations
from relight.values.digests import Digest


def faulty_operator():
    """Declared replayable, which it is only until its `drift` is set."""
    state = {"drift": 0.0, "calls": 0}

    @torch.library.custom_op(f"relight_tests::drift{id(state)}", mutates_args=())
    def drifting(x: torch.Tensor) -> torch.Tensor:
        state["calls"] += 1
        return x + state["drift"] * state["calls"]

    relight.replayable(drifting)
    return (lambda h: h * drifting(h.detach())), state


CALLERS = {
    "module": lambda layer, x: relight.checkpoint(layer, x),
    "closure": lambda layer, x: relight.checkpoint(lambda x: layer(x), x),
    "hidden in a list": lambda layer, x: relight.checkpoint(lambda x, of: of[0](x), x, [layer]),
}


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("place", range(7))
def test_every_region_is_audited_on_a_step_that_is_due(place, caller):
    middle, state = faulty_operator()
    layers = nn.ModuleList(Block(middle if n == place else torch.cos) for n in range(7))

    def step():
        x = batch()
        for layer in layers:
            x = CALLERS[caller](layer, x)
        x.sum().backward()

    step()
    state["drift"] = 0.1
    with pytest.raises(relight.ReplayError, match="gave other numbers"):
        for _ in range(1 if caller != "hidden in a list" else 64):
            step()


def test_every_run_of_a_shared_block_is_audited():
    middle, state = faulty_operator()
    model = relight.enable(nn.Sequential(*[Block(middle)] * 5), "min")
    x = batch()
    for place, block in enumerate(model):
        state["drift"] = 0.1 * (place == 2)
        x = block(x)
    with pytest.raises(relight.ReplayError, match="gave other numbers"):
        x.sum().backward()


def test_an_audit_keeps_the_calls_that_it_sees_out_of_the_slow_observer(monkeypatch):
    observed, layer, x = [], Block(), batch()
    allocations.observer().listen(False)  # a gauge may still wait for an earlier test's backward
    monkeypatch.setattr(allocations.observer(), "listener", lambda *seen: observed.append(seen))

    def unseen(x):
        with torch._C.DisableTorchFunction():
            x.detach().cos()
        return layer(x)

    relight.checkpoint(unseen, x)
    assert len(observed) == 1


def test_stale_casts_of_autocast_are_found():
    model = relight.enable(stack(), "min")
    with torch.autocast("cpu"), pytest.raises(relight.ReplayError, match="inside autocast"):
        for _ in range(2):
            loss_of(model).backward()
            torch.optim.SGD(model.parameters(), lr=10).step()


def differs(first, second):
    return bool(Digest(first).differs_from(second, 1e-4))


@pytest.mark.parametrize("offset", [0.0, 5.0])
def test_rounding_is_no_fault(offset):
    values = torch.randn(256, 256) + offset
    assert not differs(values, values * (1 + 2e-5 * torch.randn_like(values)))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.roll(1),
        lambda x: x * 1.001,
        lambda x: -x,
        lambda x: x.index_fill(0, torch.tensor(4), torch.nan),
    ],
)
def test_other_numbers_are_a_fault(spoil):
    values = torch.randn(2**16)
    assert differs(values, spoil(values))


@pytest.mark.parametrize("garbage", [0.0, 1e12, torch.nan])
def test_what_uninitialised_rows_held_neither_hides_a_fault_nor_is_one(garbage):
    values, gaps = torch.randn(64, 256), torch.arange(64)[:, None].expand(64, 256) == 0
    digest = Digest(values.masked_fill(gaps, garbage))
    assert digest.differs_from(values * 1.01, 1e-3, gaps)
    assert not digest.differs_from(values, 1e-3, gaps)
