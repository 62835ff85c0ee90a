"""Whatever a step holds can leave for the host. The simulated card raises at any missed wait."""

from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from gpu_support import GPU, assert_same_on_gpu, dropout_stack, joined, stack_loss, weighed
from measure import MIB, peak_bytes
from support import ROOT, WIDTH, Block, python, stack

import relight
from relight.budget import offload
from relight.budget.ledger import ledger_of
from relight.compat.devices import device_of
from relight.model.forward import manager_of
from relight.plan.profile import Profile
from relight.values import host

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:.*below this batch's floor")]
ROWS = 1024  # so that a block's input is worth sending
loss_of = partial(stack_loss, rows=ROWS)
SHORT = "64KiB", "3MiB", "5MiB"


def entries(model):
    return manager_of(model).books.logbook.last.entries


def trained(make, budget, steps=4, **options):
    model = relight.enable(make().to(GPU), budget, **options)
    for _ in range(steps):
        loss_of(model).backward()
    return model


@pytest.fixture(autouse=True)
def fast_link(monkeypatch):
    """Small blocks then have time for their tensors, on any card."""
    monkeypatch.setattr(host.Link, "rate", lambda self: 2e9)


def two_backwards(model):
    (loss := loss_of(model)).backward(retain_graph=True)
    return loss


def penalised(model):
    loss = model(x := torch.randn(ROWS, WIDTH, device=GPU, requires_grad=True)).square().mean()
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].norm()


@cache
def side_stream():
    return torch.cuda.Stream()


def on_a_side_stream(h):
    (side := side_stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = F.gelu(h).exp()
    h.record_stream(side)
    torch.cuda.current_stream().wait_stream(side)
    result.record_stream(torch.cuda.current_stream())
    return result


@pytest.mark.filterwarnings("ignore:.*over its budget")
@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (dropout_stack, loss_of),
        (dropout_stack, lambda model: loss_of(model) + loss_of(model)),
        (dropout_stack, two_backwards),
        (stack, penalised),
        (partial(stack, lambda h: relight.pin(h.cos())), loss_of),
        (partial(stack, on_a_side_stream), loss_of),
    ],
    ids=["usual", "two forwards", "two backwards", "penalty", "pins", "side stream"],
)
def test_every_schedule_gives_the_same_numbers(make, loss):
    assert_same_on_gpu(make, loss, SHORT, offload=None)


def test_compiled_blocks_leave_and_come_back():
    without_numbers = {"SIMCARD_MODE": "", "TRITON_INTERPRET": "0", "TORCH_COMPILE_DISABLE": "0"}
    result = python(ROOT / "tests" / "programs" / "compiled_schedules.py", env=without_numbers)
    assert result.returncode == 0, result.stderr[-3000:]


def test_tiles_read_inputs_that_come_back():
    assert_same_on_gpu(stack, loss_of, ["min"], 1e-5, steps=3, tile=True, offload=None)


def test_plain_blocks_leave_and_the_budget_holds():
    model = trained(partial(stack, depth=12), 5 * MIB, steps=5)
    assert peak_bytes(lambda: loss_of(model).backward(), GPU) <= 5 * MIB
    assert any(each.untaped and each.offloaded_bytes for each in entries(model))


def test_pins_leave_at_the_floor_unless_that_is_forbidden():
    make, held = partial(stack, lambda h: relight.pin(h.cos()), depth=12), {}
    with pytest.warns(relight.RelightWarning, match="pins stay"):
        models = {option: trained(make, "min", 2, offload=option) for option in (None, False)}
    for option, model in models.items():
        loss, held[option] = weighed(partial(loss_of, model))
        loss.backward()
    assert held[None] < held[False] / 3


def test_a_block_that_runs_a_backward_is_planned_by_its_size():
    def middle(h):
        return torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(h)

    model = trained(partial(stack, middle), "1GiB")
    assert relight.report(model).to_dict()["estimated_peak_bytes"] < 32 * MIB


def test_nothing_leaves_while_there_is_room():
    assert not any(each.offloaded_bytes for each in entries(trained(stack, "1GiB")))


@pytest.mark.parametrize("change", ["no room", "slow link"])
def test_a_worse_host_means_more_replay(change, monkeypatch):
    def sent():
        return sum(
            each.offloaded_bytes for each in entries(trained(partial(stack, depth=12), "5MiB"))
        )

    usual = sent()
    if change == "no room":
        monkeypatch.setattr(offload.Shipping, "_room", lambda *_: 0)
    else:
        monkeypatch.setattr(host.Link, "rate", lambda self: 1e7)
    assert sent() < usual / 4


def is_away(holder):
    return any(copy.on_device is None for copy in holder.copies())


@pytest.mark.parametrize("forwards", [1, 2])
def test_backward_fetches_all_that_it_will_need_once_there_is_room(forwards):
    model = trained(partial(stack, depth=12), 16 * MIB)
    ledger, seen = ledger_of(GPU), []
    model[9].register_full_backward_pre_hook(lambda *_: seen.append([*map(is_away, holders)]))
    losses = [loss_of(model) for _ in range(forwards)]
    ledger.give_up_all()
    holders = [each() for each in ledger.shipping._holders]
    assert len(holders) == 12 * forwards and all(map(is_away, holders[:12]))
    losses[0].backward()  # the oldest first, as in a pipeline
    assert not any(seen[0][:10]) and all(seen[0][13:])


def test_less_is_sent_where_blocks_are_quicker_than_estimated(monkeypatch):
    def sent(steps):
        model = trained(partial(stack, depth=12), "5MiB", steps)
        return sum(each.offloaded_bytes for each in entries(model))

    monkeypatch.setattr(host.Link, "rate", lambda self: 1e6)
    monkeypatch.setattr(Profile, "link_seconds", (1.0, 1.0))
    assert sent(3) > 2 * sent(12)


def test_a_host_that_cannot_pin_gives_pageable_memory(monkeypatch):
    link, empty = host.Link(device_of(GPU)), torch.empty

    def without_pinning(*args, pin_memory=False, **kwargs):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*args, **kwargs)

    monkeypatch.setattr(offload, "link_of", lambda _: link)
    monkeypatch.setattr(torch, "empty", without_pinning)
    assert_same_on_gpu(stack, loss_of, ["min"], steps=3, offload=None)
    assert link.taken and not link.can_pin


def test_the_audit_compares_what_comes_back():
    model = relight.enable(stack().to(GPU), "min")
    loss = loss_of(model)
    torch.cuda.synchronize()
    slab = host.link_of(device_of(GPU))._open
    slab.memory[: slab.used].fill_(0)
    with pytest.raises(relight.ReplayError, match="came back from host memory"):
        loss.backward()


def test_a_saved_tensor_that_somebody_holds_stays_and_keeps_its_version_check():
    held = []
    model = trained(
        partial(stack, lambda h: held.append(y := h.tanh()) or y, depth=12), 16 * MIB, 0
    )
    for _ in range(5):
        held.clear()
        loss_of(model).backward()
    held.clear()
    loss = loss_of(model)
    manager_of(model).books.steps[GPU].ledger.give_up_all()
    held[[bool(each.untaped) for each in entries(model)].index(True)].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class OverwritesWhatItSaved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone().cos_(), x.exp().neg_())
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul_(gradient).clone()


def test_what_comes_back_is_not_read_again_after_a_backward_has_overwritten_it():
    model = trained(partial(stack, OverwritesWhatItSaved.apply, depth=2), "1GiB", steps=5)
    loss = loss_of(model)
    manager_of(model).books.steps[GPU].ledger.give_up_all()
    assert all(each.untaped and each.offloaded_bytes for each in entries(model))
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_overwritten_tensor_fails_only_the_backward_that_reads_it():
    model = trained(partial(stack, OverwritesWhatItSaved.apply, depth=2), "1GiB", steps=5)
    loss = loss_of(model)
    model[1].down.weight.register_hook(lambda _: ledger_of(GPU).give_up_all())
    for inputs in (None, [model[1].down.weight]):
        loss.backward(retain_graph=True, inputs=inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("budget", ["3MiB", "1GiB"])
def test_what_a_kept_graph_has_fetched_is_not_freed_under_a_side_stream_that_lags(budget):
    class Branch(Block):
        def forward(self, x):
            h, beside = self.up(self.norm(x)), self.down(self.up(x).sin()).sin().tanh()
            return x + beside + self.down(on_a_side_stream(h))

    def gradients(prepare):
        torch.manual_seed(0)
        prepare(model := stack(depth=3, block=Branch).to(GPU))
        for _ in range(5):
            loss_of(model).backward()
        loss = loss_of(model)
        ledger_of(GPU).give_up_all()
        loss.backward(retain_graph=True)
        on_host = torch.empty(32 * MIB, dtype=torch.uint8, pin_memory=True)
        with torch.cuda.stream(side_stream()):
            target = torch.empty_like(on_host, device=GPU)
            for _ in range(100):
                target.copy_(on_host, non_blocking=True)
        loss.backward()
        return joined(each.grad for each in model.parameters())

    assert torch.equal(gradients(partial(relight.enable, budget=budget)), gradients(id))


def test_a_forward_may_be_dropped_while_its_copies_are_on_the_way():
    model = relight.enable(stack(depth=12).to(GPU), "8MiB")
    for rows in (512, 512, ROWS, ROWS, ROWS, ROWS):
        stack_loss(model, rows=rows).backward()
    loss_of(model).item()
    assert any(each.offloaded_bytes for each in entries(model))
    stack_loss(model, rows=256).backward()


def test_blocks_may_lie_on_the_host_and_on_the_card():
    def split():
        (model := stack(depth=4))[2:].to(GPU)
        model[2].register_forward_pre_hook(lambda _, args: args[0].to(GPU))
        return model

    assert_same_on_gpu(
        split, partial(loss_of, device="cpu"), ["auto"], device=None, steps=5, offload=None
    )


def test_host_memory_that_was_taken_in_inference_mode_serves_training(monkeypatch):
    link = host.Link(device_of(GPU))
    monkeypatch.setattr(offload, "link_of", lambda _: link)
    model = trained(stack, "1GiB")
    for mode in torch.inference_mode, torch.enable_grad:
        loss = loss_of(model)
        with mode():
            manager_of(model).books.steps[GPU].ledger.give_up_all()
        loss.backward()
    assert link.taken == host.SLAB


def test_host_memory_that_one_step_has_filled_is_free_for_the_next(monkeypatch):
    link = host.Link(device_of(GPU))
    monkeypatch.setattr(offload, "link_of", lambda _: link)
    model = trained(stack, "1GiB")
    link.take(host.SLAB)
    loss_of(model).backward()
    assert link.free_bytes() == link.taken == host.SLAB


def test_an_interrupt_frees_nothing_that_is_being_copied(monkeypatch):
    model, copy = trained(stack, "min"), host.Link.copy

    def interrupted(*args):
        copy(*args)
        raise KeyboardInterrupt

    loss = loss_of(model)
    monkeypatch.setattr(host.Link, "copy", interrupted)
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    assert all(each.all() for each in [torch.ones(ROWS, WIDTH, device=GPU) for _ in range(32)])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_other_models_can_still_be_scripted():
    trained(stack, "1GiB", steps=1)
    assert torch.jit.script(torch.nn.MultiheadAttention(8, 2)).code


def test_no_mode_is_left_after_backward_and_fast_paths_do_not_see_it():
    model = trained(stack, "1GiB")
    loss = loss_of(model)
    assert not torch.overrides.has_torch_function([loss])
    with torch.device("cpu"):
        assert torch.empty(1).is_cpu
    loss.backward()
    assert not torch._C._len_torch_function_stack()


SURPRISE = """
import contextlib, sys, warnings, torch, relight
from gpu_support import *
from support import stack
warnings.simplefilter("ignore")

def train(prepare, room=None):
    torch.manual_seed(0)
    prepare(model := stack(torch.nn.Dropout(0.1), depth=24).to(GPU))
    for step in range(7):
        loss, held = weighed(lambda: stack_loss(model, rows=2**13))
        if sys.argv[1] == "between backwards" and step == 4:
            loss.backward(retain_graph=True)
        if sys.argv[1] == "between backwards" and step == 6:
            with contextlib.suppress(RuntimeError):
                loss.backward(torch.ones(2, device=GPU))
        if room and step in (4, 6):
            surprise = lambda *_: torch.empty(room, dtype=torch.uint8, device=GPU).numel() and None
            loss.register_hook(surprise) if sys.argv[1] == "backward" else surprise()
        loss.backward()
    return joined(p.grad for p in model.parameters()), held

want, held = train(lambda model: None)
with room_for(1.6 * held):
    got, _ = train(relight.enable, int(1.1 * held))
assert torch.equal(got, want) and torch.cuda.memory_stats()["num_ooms"]
"""


@pytest.mark.parametrize("when", ["forward", "backward", "between backwards"])
def test_an_allocation_that_fails_in_the_users_own_code_is_made_again(when):
    result = python("-c", SURPRISE, when, timeout=120)
    assert result.returncode == 0, result.stderr[-3000:]


HOLES = """
import sys, warnings, torch, relight
from gpu_support import *
from support import stack
warnings.simplefilter("ignore")
MIB, empty = 2**20, lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device=GPU)

def break_up_free_memory(cap):
    torch.cuda.empty_cache()
    pieces, splinters = [], []
    while (reserved := torch.cuda.memory_reserved()) + 20 * MIB <= cap:  # a segment's size
        piece = empty(MIB + 512)
        (splinters if torch.cuda.memory_reserved() > reserved else pieces).append(piece)
    return splinters

def train(prepare, cap=None):
    torch.manual_seed(0)
    prepare(model := stack(depth=24).to(GPU))
    for step in range(6):
        loss, held = weighed(lambda: stack_loss(model, rows=2**13))
        loss = loss.expand(6 * MIB).exp().mean()  # its backward takes 24 MiB at once
        if sys.argv[1] == "further":
            loss.backward(retain_graph=True)
        splinters = cap and step == 5 and break_up_free_memory(cap)
        loss.backward()
    return joined(p.grad for p in model.parameters()), held

want, held = train(lambda model: None)
with room_for(room := 3 * held):
    got, _ = train(relight.enable, torch.cuda.memory_reserved() + room)
assert torch.equal(got, want)
"""


@pytest.mark.parametrize("backward", ["first", "further"])
def test_room_is_made_for_a_loss_whose_backward_fits_in_none_of_the_holes(backward):
    result = python("-c", HOLES, backward, timeout=120)
    assert result.returncode == 0, result.stderr[-3000:]
