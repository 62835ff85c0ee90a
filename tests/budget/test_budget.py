import re
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    CPU,
    Block,
    assert_same_as_plain,
    batch,
    causal_model,
    flops,
    history,
    language_step,
    loss_of,
    one_step,
    peak,
    stack,
    tokens,
    with_lora,
)
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import relight
from relight.budget import memory
from relight.budget.ledger import ledger_of
from relight.cache import Cache
from relight.compat import groups
from relight.compat.devices import device_of
from relight.model import blocks
from relight.model.forward import manager_of
from relight.plan import pricing
from relight.sizes import parse_size


def language_model(lora):
    torch.manual_seed(0)
    model = causal_model(hidden_size=64, intermediate_size=224, head_dim=16, num_hidden_layers=8)
    model = with_lora(model, lora_dropout=0.0) if lora else model
    stepper(model, [(1, 8)])()  # gradients are not the budget's to count
    return model


def stepper(model, shapes):
    batches = [tokens(*shape) for shape in shapes]
    return lambda: sum(model(**each).loss for each in batches).backward()


SCHEDULES = {
    "steady": [[(1, 256)]] * 3,
    "a rare long sample": [[(1, 16)], [(1, 24)], [(1, 16)], [(1, 320)], [(1, 16)], [(1, 320)]],
    "rows for tokens": [[(1, 256)], [(8, 32)], [(3, 70)], [(8, 32)]],
    "more forwards appear": [[(1, 16)]] * 3 + [[(1, 16), (1, 256), (1, 128)]] * 2,
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("chunk_loss", [True, False])
def test_a_budget_holds_on_every_step_and_is_used(schedule, lora, chunk_loss):
    budget, model = 5 * 2**20, language_model(lora)
    relight.enable(model, budget, chunk_loss=chunk_loss)
    gradients = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    for shapes in SCHEDULES[schedule]:
        used = peak(stepper(model, shapes))
        assert used <= budget + gradients * (len(shapes) > 1)
    assert used >= 0.85 * budget


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("holds_logits", [True, False])
def test_whole_logits_leave_the_rest_of_the_budget_in_use(kind, holds_logits):
    model, batch = with_lora(causal_model(kind, vocab_size=2000)), tokens(2, 128)

    def step():
        output = model(**batch)
        loss, output = output.loss, output if holds_logits else None
        loss.backward()

    step()
    budget = peak(step) - 2**20
    relight.enable(model, budget)
    assert 0.9 * budget <= max(peak(step) for _ in range(3)) <= budget


@pytest.mark.parametrize("chunk_loss", [True, False])
def test_a_budget_counts_the_casts_that_autocast_caches(chunk_loss):
    model, batch = language_model(lora=False), tokens(1, 128)
    relight.enable(model, "2.5MiB", chunk_loss=chunk_loss)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()

    assert max(peak(step) for _ in range(3)) <= 1.01 * 2.5 * 2**20


def test_more_memory_never_costs_more_flops_and_enough_costs_none():
    model = language_model(lora=True)
    step = stepper(model, [(1, 128)])
    plain, most = flops(step), peak(step)
    counts = []
    for budget in ("min", most // 4, most // 2, 3 * most // 4, 2 * most):
        relight.enable(model, budget)
        step()
        counts.append(flops(step))
    assert counts == sorted(counts, reverse=True)
    assert counts[0] > counts[-1] == plain


def test_blocks_of_several_kinds_run_plainly_when_all_fit():
    model = torch.nn.Sequential(*[Block(kind) for kind in (F.gelu, F.silu) * 6])
    relight.enable(model, 3 * peak(lambda: one_step(model)))
    for _ in range(3):
        one_step(model)
    assert all(
        "runs plainly" in entry.untaped for entry in manager_of(model).books.logbook.last.entries
    )


def test_the_last_product_of_a_block_is_never_replayed():
    model = stack(depth=1)
    plain = flops(lambda: one_step(model))
    replayed = flops(lambda: relight.checkpoint(model, batch()).square().mean().backward()) - plain
    assert replayed == plain / 6  # one of six equal products


def test_under_autocast_a_product_stops_once_its_casts_are_back():
    model = stack(depth=1)

    def step(run):
        with torch.autocast("cpu", torch.bfloat16):
            loss = run(model, batch()).square().mean()
        loss.backward()

    plain = flops(lambda: step(lambda model, x: model(x)))
    assert flops(lambda: step(relight.checkpoint)) - plain == plain / 6


def test_the_floor_is_below_checkpointing_every_block():
    model = stack(depth=36)
    one_step(model)

    def stock():
        x = batch()
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        x.square().mean().backward()

    every_block = peak(stock)
    relight.enable(model, "min")
    assert peak(lambda: one_step(model)) < 0.6 * every_block


def test_below_the_floor_warns_once_with_a_floor_that_works():
    model = language_model(lora=True)
    step = stepper(model, [(1, 256)])
    relight.enable(model, "min")
    step()
    lowest = peak(step)
    relight.enable(model, 1000)
    with pytest.warns(relight.RelightWarning, match="below this batch's floor") as caught:
        assert peak(step) <= lowest
        step()
    (warning,) = caught
    floor = parse_size(re.search(r"floor of (\S+ \w+)", str(warning.message))[1])
    relight.enable(model, int(1.05 * floor))
    assert 0.85 * floor <= peak(step) <= 1.05 * floor


def test_the_warning_points_at_large_logits():
    make = partial(history, lambda: causal_model(vocab_size=8000), language_step, steps=1)
    with pytest.warns(relight.RelightWarning, match="try chunk_loss=True"):
        got = make(prepare=lambda model: relight.enable(model, 1000))
    torch.testing.assert_close(got, make(prepare=id), rtol=0, atol=0)


@pytest.fixture
def readings(monkeypatch):
    """The memory that is free, as the test sets it."""
    free = {"bytes": 10_000_000}
    monkeypatch.setattr(memory, "usable", lambda device: free["bytes"])
    return free


def budget_of_next_step(model):
    one_step(model)
    return manager_of(model).books.logbook.last.budget


def gradient_bytes(model):
    return sum(p.nbytes for p in model.parameters())


def test_auto_leaves_room_for_optimizer_state_and_follows_free_memory(readings):
    model = relight.enable(stack())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    state = 2 * gradient_bytes(model)
    budgets = [10_000_000 - state - gradient_bytes(model), *[10_000_000 - state] * 2]
    assert [budget_of_next_step(model) for _ in range(3)] == budgets  # accumulating
    optimizer.step()
    optimizer.zero_grad()
    assert budget_of_next_step(model) == 10_000_000 - gradient_bytes(model)
    assert budget_of_next_step(model) == 10_000_000  # the gradients exist now
    readings["bytes"] = 200_000  # a neighbour moves in
    assert budget_of_next_step(model) == 200_000
    assert peak(lambda: one_step(model)) <= 200_000


def test_auto_sees_an_update_by_hand(readings):
    model = relight.enable(stack())
    assert budget_of_next_step(model) == 10_000_000 - 3 * gradient_bytes(model)
    with torch.no_grad():
        model[0].up.weight -= model[0].up.weight.grad
    assert budget_of_next_step(model) == 10_000_000


def test_auto_leaves_room_for_another_model_and_its_optimizer(readings):
    first, second = relight.enable(stack()), relight.enable(stack())
    one_step(first), one_step(second)
    torch.optim.AdamW(first.parameters()).step()
    assert budget_of_next_step(first) == 10_000_000 - 2 * gradient_bytes(second)
    assert budget_of_next_step(second) == 10_000_000 - 2 * gradient_bytes(second)


def test_auto_sets_aside_only_a_ranks_share_of_gradients_that_an_engine_takes(
    readings, monkeypatch
):
    monkeypatch.setattr(groups, "world_size", lambda: 8)
    model = relight.enable(stack())
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
    one_step(model)
    torch.optim.SGD([torch.zeros(1)]).step()  # as ZeRO steps its flat copies
    assert budget_of_next_step(model) == 10_000_000 - gradient_bytes(model) // 8


def test_each_card_decides_for_its_own_blocks_whether_they_run_plainly(monkeypatch):
    model, cards = relight.enable(stack(depth=8)), [torch.device("cpu", n) for n in (0, 1)]
    monkeypatch.setattr(blocks, "device_of", lambda block, _: cards[block in model[4:]])
    monkeypatch.setattr(memory, "usable", lambda each: 2**30 if each.place.index != 1 else 150_000)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(6):
        one_step(model)
        optimizer.step()
    entries = manager_of(model).books.logbook.last.entries
    assert [bool(each.untaped) for each in entries] == [True] * 4 + [False] * 4


@pytest.mark.filterwarnings("ignore:.*below this batch's floor")
def test_a_step_that_is_over_its_budget_on_two_cards_counts_once(monkeypatch):
    model, cards = relight.enable(stack(depth=8), 2**12), [torch.device("cpu", n) for n in (0, 1)]
    monkeypatch.setattr(blocks, "device_of", lambda block, _: cards[block in model[4:]])
    for _ in range(8):
        one_step(model)
    found = relight.report(model).to_dict()
    assert 0 < found["steps_over_budget"] <= found["steps"] == 8


def test_host_memory_is_capped_by_the_cgroup_and_split_between_ranks(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("9000\n")
    (tmp_path / "memory.current").write_text("1000\n")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory.usable(device_of(CPU)) == 1000


class Scarce(torch.autograd.Function):
    """Stands for a kernel whose allocation fails on the calls that the test names."""

    calls, failing = 0, ()

    @staticmethod
    def forward(ctx, h):
        Scarce.calls += 1
        if Scarce.calls in Scarce.failing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return F.dropout(h, 0.1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


relight.replayable(Scarce)


@pytest.fixture
def forgiving_ledger():
    yield
    ledger_of(CPU).ceiling, Scarce.failing = float("inf"), ()


@pytest.mark.parametrize("call", [4, 7], ids=["forward", "replay"])
def test_a_failed_allocation_is_tried_again(call, forgiving_ledger):
    def step(model):
        model.steps = getattr(model, "steps", 0) + 1
        Scarce.calls, Scarce.failing = 0, [call] * (model.steps == 3 and bool(manager_of(model)))
        one_step(model)

    for _ in range(12):  # so that the audit's next trial is far away
        one_step(relight.enable(stack(Scarce.apply), "min"))
    with pytest.warns(relight.RelightWarning, match="allocation failed"):
        assert_same_as_plain(lambda: stack(Scarce.apply), step, budgets=[150_000])
    assert ledger_of(CPU).ceiling < 150_000


class Communicating(TwoTensor):
    """Stands for a DTensor, whose call runs out of memory after its all-gather."""

    calls = 0

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.cos.default:
            Communicating.calls += 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().__torch_dispatch__(func, types, args, kwargs)


def test_a_call_that_may_have_communicated_is_not_tried_again(forgiving_ledger):
    sharded, fails = Communicating(torch.ones(2), torch.ones(2)), []
    model = relight.enable(stack(lambda h: (fails and sharded.cos(), h.sin())[1]), 220_000)
    one_step(model)
    one_step(model)
    loss, _ = loss_of(model), fails.append(True)  # so there are kept values to give up
    with warnings.catch_warnings(), pytest.raises(torch.OutOfMemoryError):
        warnings.simplefilter("ignore", relight.RelightWarning)
        loss + loss_of(model)
    assert Communicating.calls == 1


def test_when_the_floor_does_not_fit_the_error_says_what_would_help(forgiving_ledger):
    Scarce.calls, Scarce.failing = 0, range(1000)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        loss_of(relight.enable(stack(Scarce.apply), "min"))
    (note,) = caught.value.__notes__
    assert "even the floor does not fit" in note and "smaller or shorter batch" in note


def test_the_floor_of_a_batch_does_not_depend_on_the_one_before_it(monkeypatch):
    def floor_after(length):
        for cache in ("_plans", "_pricings"):
            monkeypatch.setattr(pricing, cache, Cache(10_000))
        sizes = {"vocab_size": 1500, "hidden_size": 128, "intermediate_size": 448, "head_dim": 32}
        model = relight.enable(causal_model(**sizes), "min", chunk_loss=True)
        for each in (length, 192):
            stepper(model, [(1, each)])()
        return peak(stepper(model, [(1, 192)]))

    assert floor_after(500) == pytest.approx(floor_after(192), rel=0.01)


def test_what_goes_for_a_reference_pass_does_not_hide_the_loss_that_follows():
    model, ids = causal_model(vocab_size=512, num_hidden_layers=8), tokens(2, 64)["input_ids"]

    def step():
        logits = model(input_ids=ids).logits
        with torch.no_grad():
            reference = model(input_ids=ids.repeat(8, 1)).logits.mean()
        (logits.repeat(1, 1, 3) - reference).logsumexp(-1).mean().backward()

    step()
    plain = peak(step)
    relight.enable(model, "min")
    floor = max(peak(step) for _ in range(2))
    for share in (0.3, 0.6):
        relight.enable(relight.disable(model), budget := int(floor + share * (plain - floor)))
        assert max(peak(step) for _ in range(4)) <= budget
