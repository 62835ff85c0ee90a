"""Compiled blocks on a card, under budgets that keep, offload, refill and run them plainly.

The simulated card runs this without numbers, since it cannot compute Inductor's kernels. It still
raises at any missed wait. A real one compares the gradients too.
"""

import os
import warnings

import torch
from gpu_support import GPU, joined, room_for, stack_loss
from measure import MIB, peak_bytes
from support import Block, stack

import relight
from relight.compiled import refill
from relight.model.forward import manager_of
from relight.values import host

ROWS, DEPTH = 2**14, 12


class Gated(Block):
    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh() * self.up(x.sin()).sigmoid())


def step(model):
    torch.manual_seed(0)
    model.zero_grad(set_to_none=False)
    stack_loss(model, rows=ROWS).backward()


def main():
    warnings.simplefilter("ignore", relight.RelightWarning)
    refill.SECONDS_TO_COMPILE, host.Link.rate = 0, lambda _: 1e10
    step(model := stack(depth=DEPTH, block=Gated).to(GPU))
    want, seen = joined(p.grad for p in model.parameters()), set()
    for budget in (64 * MIB, 96 * MIB, 128 * MIB):
        relight.enable(model, budget, compile=True)
        for _ in range(6):
            step(model)
        assert peak_bytes(lambda: step(model), GPU) <= 1.03 * budget, budget
        if "SIMCARD_BUILT" not in os.environ:
            assert (joined(p.grad for p in model.parameters()) - want).norm() < 1e-4 * want.norm()
        for each in manager_of(model).books.logbook.last.entries:
            assert each.layout.is_compiled
            is_refill = any(len(x.instructions) < len(each.layout.calls) for x in each.programs)
            way = "plain" if each.untaped else "refill" if is_refill else "other"
            seen.add((way, bool(each.offloaded_bytes)))
    assert seen >= {("plain", True), ("refill", True)}, seen


def on_a_full_card():
    """Plain blocks are watched for failed allocations then, which must need no new code."""
    step(model := relight.enable(stack(depth=DEPTH, block=Gated).to(GPU), compile=True))
    with room_for(160 * MIB), torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(5):
            step(model)
    entries = manager_of(model).books.logbook.last.entries
    assert all(each.layout.is_compiled for each in entries) and any(x.untaped for x in entries)


if __name__ == "__main__":
    main()
    on_a_full_card()
