"""Many steps, faults at any moment, and threads."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

import pytest
import torch
from support import batch, causal_model, loss_of, one_step, peak, stack, tokens
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import relight
from relight.compat import private
from relight.trace import recorder

pytestmark = pytest.mark.filterwarnings("ignore:.*below this batch's floor")


def census():
    gc.collect()
    objects = gc.get_objects()
    storages = {each.untyped_storage() for each in objects if type(each) is torch.Tensor}
    return len(objects), sum(each.nbytes() for each in storages)


@pytest.mark.filterwarnings("ignore:.*over its budget")
def test_two_thousand_steps_of_every_kind_leave_nothing_behind():
    model = causal_model(num_hidden_layers=2, hidden_size=8, intermediate_size=16, head_dim=2)
    relight.enable(model, 60_000, chunk_loss=True)
    draw, stored = random.Random(0), []

    def step():
        inputs, kind = tokens(draw.randint(1, 2), draw.randint(4, 20)), draw.random()
        if kind < 0.1:
            with torch.no_grad():
                model.eval()(**inputs)
            model.train()
        elif kind < 0.12:
            model.generate(inputs["input_ids"], max_new_tokens=2, do_sample=False)
        elif kind < 0.25:
            stored[:] = [model(**inputs).loss]  # as a logger does, and no backward follows
        else:
            model(**inputs).loss.backward()

    counts = []
    for _ in range(4):
        for _ in range(500):
            step()
        stored.clear()
        counts.append(census())
    (objects, nbytes), (objects_later, nbytes_later) = counts[1], counts[3]
    assert nbytes_later <= nbytes + 1024
    assert objects_later <= objects + 500  # half an object for each step, as caches fill


class Fault:
    """Raises at the n-th call that it hears of."""

    def __init__(self, error, at):
        self.error, self.left = error, at

    def __call__(self):
        self.left -= 1
        if not self.left:
            raise self.error


class RaisesInForward(TorchFunctionMode):
    def __init__(self, fault):
        self.fault = fault

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.fault()
        return func(*args, **kwargs or {})


class RaisesInKernels(TorchDispatchMode):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.fault()
        return func(*args, **kwargs or {})


def fails_in_forward(model, fault):
    with RaisesInForward(fault):
        loss_of(model)


def fails_in_backward(model, fault):
    loss = loss_of(model)
    with RaisesInKernels(fault):
        loss.backward()


def fails_in_replay(model, fault):
    """Replay hides from modes, so its own calls are made to raise."""
    loss = loss_of(model)
    for tape in relight.replay.tape._live:
        tape.invocations = [
            each._replace(func=lambda *a, f=each.func, **k: (fault(), f(*a, **k))[1])
            for each in tape.invocations
        ]
    loss.backward()


@pytest.mark.parametrize("fails", [fails_in_forward, fails_in_backward, fails_in_replay])
def test_a_fault_at_any_call_leaves_the_next_step_right_and_in_budget(fails):
    def gradients(model):
        torch.manual_seed(1)
        model.zero_grad(set_to_none=False)
        used = peak(lambda: one_step(model))
        return [each.grad.clone() for each in model.parameters()], used

    budget, model = 200_000, stack(nn.Dropout(0.1), depth=4)
    want, _ = gradients(model)
    relight.enable(model, budget)
    for at in range(1, 10_000, 5 if fails is fails_in_backward else 1):
        error = KeyboardInterrupt if at % 2 else ValueError
        with suppress(error):
            fails(model, fault := Fault(error, at))
        if fault.left > 0:
            break
        assert torch.is_grad_enabled() and recorder.current.recorder is None
        assert private.top_saved_hooks() is None
        got, used = gradients(model)
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        assert used <= 1.03 * budget, at
    assert at > 5


def test_two_models_in_two_threads_do_not_disturb_each_other():
    budgets, together = (300_000, 900_000), Barrier(2, timeout=60)
    models = [stack(depth=6 + 2 * place) for place in range(2)]
    inputs = [batch(128) for _ in models]

    def train(place, wait=lambda: None):
        model, found = models[place], []
        with model[3].register_forward_hook(lambda *_: [wait(), None][1]):
            for _ in range(6):
                model.zero_grad()
                model(inputs[place]).square().mean().backward()
                found.append([each.grad for each in model.parameters()])
        return found

    want = [train(place) for place in range(2)]
    for model, budget in zip(models, budgets, strict=True):
        relight.enable(model, budget)
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(train, range(2), [together.wait] * 2))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    for model, budget in zip(models, budgets, strict=True):
        facts = relight.report(model).to_dict()
        assert facts["steps"] == 6 and facts["steps_over_budget"] == 0
        assert facts["worst_peak_bytes"] <= budget
        assert 0.7 * budget <= facts["estimated_peak_bytes"] <= budget
