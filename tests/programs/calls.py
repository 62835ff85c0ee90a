"""Direct calls of torch's checkpoint, in a process that relight has taken over."""

from functools import partial

import torch
import torch.utils.checkpoint
from support import WIDE, WIDTH, batch, flops, peak, stack
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, checkpoint_sequential

import relight

ROWS = 512
NON_REENTRANT = partial(checkpoint, use_reentrant=False)


def by_layer(model, x, call=NON_REENTRANT, every=1):
    for index, layer in enumerate(model):
        x = call(layer, x) if index % every == every - 1 else layer(x)
    return x


def in_closures(model, x):
    for layer in model:
        x = checkpoint(lambda x, scale, f=layer: f(x) * scale, x, scale=1, use_reentrant=False)
    return x


def selective(layer, x):
    contexts = partial(
        torch.utils.checkpoint.create_selective_checkpoint_contexts,
        lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE,
    )
    return checkpoint(layer, x, use_reentrant=False, context_fn=contexts)


def wrapped(model, x, kind):
    return nn.Sequential(*[wrappers.checkpoint_wrapper(each, kind) for each in model])(x)


WAYS = {
    "non-reentrant": by_layer,
    "reentrant": partial(by_layer, call=partial(checkpoint, use_reentrant=True)),
    "selective": partial(by_layer, call=selective),
    "every third layer": partial(by_layer, every=3),
    "closures": in_closures,
    "sequential": lambda model, x: checkpoint_sequential(model, 6, x, use_reentrant=False),
    "wrapper": partial(wrapped, kind=wrappers.CheckpointImpl.NO_REENTRANT),
    "reentrant wrapper": partial(wrapped, kind=wrappers.CheckpointImpl.REENTRANT),
}


def observe(forward, meter=peak):
    torch.manual_seed(0)
    model, runs = stack(nn.Dropout(0.1), depth=12), []
    model[2].up.register_forward_pre_hook(lambda *_: runs.append(None))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    found = [meter(lambda: forward(model, batch(ROWS)).square().mean().backward()) for _ in "12345"]
    return [each.grad for each in model.parameters()], len(runs), found


def left_to_torch():
    """These ask for more than memory, and so the function runs twice."""
    for options, around in [
        ({"context_fn": lambda: (torch.enable_grad(), torch.enable_grad())}, torch.enable_grad),
        ({}, torch.autograd.graph.save_on_cpu),
    ]:
        runs = []
        layer = nn.Sequential(nn.Linear(WIDTH, WIDE), nn.Tanh(), nn.Linear(WIDE, 1))
        layer[1].register_forward_pre_hook(lambda *_, runs=runs: runs.append(None))
        with around():
            checkpoint(layer, batch(), use_reentrant=False, **options).sum().backward()
        assert len(runs) == 2


def main():
    want, runs, plain = observe(lambda model, x: model(x))
    stock = {name: max(observe(way)[2]) for name, way in WAYS.items()}
    stock_flops = observe(by_layer, flops)[2][-1]
    for name, way in WAYS.items():
        budget = (plain[-1] + stock[name]) // 2
        relight.install(budget)
        got, runs_now, peaks = observe(way)
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        assert runs_now == runs, name
        assert max(peaks) <= 1.03 * budget, (name, peaks, budget)
        assert peaks[-1] >= 0.8 * budget, (name, peaks, budget)
    assert observe(by_layer, flops)[2][-1] < stock_flops
    relight.install("min")
    assert max(observe(by_layer)[2]) <= stock["non-reentrant"]
    left_to_torch()


if __name__ == "__main__":
    main()
