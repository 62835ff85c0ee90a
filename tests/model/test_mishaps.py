"""Default settings and small accidents, each of which once gave other numbers or said nothing."""

import ctypes
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ROWS, WIDE, assert_same_as_plain, causal_model, loss_of, one_step, python, stack
from torch import nn

import relight

pytestmark = pytest.mark.filterwarnings("ignore:.*more than twice")


def counted(make_middle):
    """A model whose blocks are given the step's number and their own, and its step."""
    now = [0]

    def make():
        now[0], model, middle = 0, stack(), make_middle()
        for place, block in enumerate(model):
            block.middle = lambda h, place=place, block=block: middle(h, now[0], place, block)
        return model

    def step(model):
        now[0] += 1
        return one_step(model)

    return make, step


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_workspace_is_refilled_through_dlpack(when):
    def make_middle():
        workspace, views = torch.zeros(2, ROWS, WIDE), []

        def middle(h, step, place, _):
            views[:] = views or [np.from_dlpack(workspace.detach())]
            views[0][...] = (step >= 5) * (step + place)
            return h + workspace.sum(0)

        views += [np.from_dlpack(workspace)] * (when == "before")
        return middle

    assert_same_as_plain(*counted(make_middle), ["min"], steps=7)


def test_a_write_through_an_old_pointer_raises_before_backward_returns():
    workspace = torch.zeros(2, ROWS, WIDE)
    address, model = (
        workspace.data_ptr(),
        relight.enable(stack(lambda h: h + workspace.sum(0)), "min"),
    )
    for _ in range(4):
        one_step(model)
    loss = loss_of(model)
    ctypes.memset(address, 60, 64)
    with pytest.raises(relight.ReplayError, match="a pointer that was taken earlier"):
        loss.backward()
    loss = loss_of(model)  # it is copied from now on
    ctypes.memset(address, 61, 64)
    loss.backward()


def test_denormals_are_flushed_inside_a_block():
    def middle(h, step, *_):
        torch.set_flush_denormal(step >= 5)
        tiny = h * 1e-39
        torch.set_flush_denormal(False)
        return tiny * 1e20 * 1e19 + h

    assert_same_as_plain(*counted(lambda: middle), ["min"], steps=7)


def test_a_weight_is_used_with_and_without_the_cache_of_casts():
    def middle(h, step, _, block):
        with torch.autocast("cpu", cache_enabled=step < 5):
            return h * block.up(block.down(h).float().sin())

    make, step = counted(lambda: middle)
    assert_same_as_plain(make, torch.autocast("cpu")(step), ["min"], steps=7)


def test_a_bfloat16_head_is_as_near_to_the_truth_as_plain_trainings():
    ids, hidden = torch.multinomial(1 / torch.arange(1.0, 1025), 1024, True).view(8, -1), []

    def gradient(prepare):
        torch.manual_seed(0)
        prepare(model := causal_model(vocab_size=1024, num_hidden_layers=2).bfloat16())
        model.model.norm.register_forward_hook(lambda *given: hidden.append(given[2].detach()))
        model(input_ids=ids, labels=ids).loss.backward()
        return model.lm_head.weight

    plain, ours = gradient(id), gradient(lambda x: relight.enable(x, "min", chunk_loss=True))
    true = plain.detach().double().requires_grad_()
    logits = hidden[0][:, :-1].double() @ true.T
    F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
    assert (ours.grad - true.grad).norm() <= 1.5 * (plain.grad - true.grad).norm()


def test_it_says_so_if_no_block_is_ever_called(monkeypatch):
    monkeypatch.setattr("relight.model.fallbacks.compiler_has_run", False)  # in an earlier test
    model = relight.enable(stack(), "min")
    with pytest.warns(relight.RelightWarning, match="calls none of the blocks"):
        loss_of(lambda x: model[0].down(model[0].up(x))).backward()


def test_a_batch_of_over_twice_the_largest_keeps_what_fits():
    model = relight.enable(stack(), "64MiB")
    for rows in (64, 64, 64, 200):
        loss_of(model, rows).backward()
    assert relight.report(model).to_dict()["extra_compute"] == 0


def test_models_train_in_several_threads():
    def train(model):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        try:
            for _ in range(10):
                one_step(model)
                optimizer.step()
                optimizer.zero_grad()
        except Exception as error:
            errors.append(error)

    errors, before = [], sys.getswitchinterval()
    models = [relight.enable(stack(nn.Dropout(0.1), depth=3), x) for x in ("auto", "min") * 2]
    threads = [threading.Thread(target=train, args=(each,)) for each in models]
    sys.setswitchinterval(1e-5)
    try:
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, threads))
    finally:
        sys.setswitchinterval(before)
    assert not errors


TAKEN_KEY = """
import warnings, torch
library = torch.library.Library("_", "IMPL")
library.fallback(torch.library.fallthrough_kernel, "Fake")
import relight, support
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    model = relight.enable(support.stack(), "1GiB")
    for _ in range(4):
        support.one_step(model)
assert relight.report(model).to_dict()["extra_compute"] > 0.2
print(*[each.message for each in caught])
"""


def test_without_the_gauges_dispatch_key_a_cpu_runs_at_the_floor_and_says_so():
    result = python("-c", TAKEN_KEY)
    assert "every step runs at the floor" in result.stdout, result.stderr
