"""What the CUDA tests share. Sizes are small because the simulated card computes on a CPU."""

from contextlib import contextmanager

import torch
from support import ROOT, WIDTH, causal_model, stack, tokens, with_lora
from torch import nn

import relight

GPU, SECOND_GPU = torch.device("cuda", 0), torch.device("cuda", 1)
ROWS = 512
# For a stack of ROWS rows: the floor, a budget in which some tensors are kept, and one for all.
BUDGETS = "min", "3MiB", "8GiB"
EXTREMES = "min", "8GiB"
# Steps 1, 2, 4 and 8 are audited, so a short run never reaches the fast path.
STEPS = 12
PROGRAM = ROOT / "tests" / "programs" / "gpu.py"


def allocated():
    return sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))


def weighed(forward):
    """The loss, and the bytes that `forward` leaves allocated for backward."""
    before = allocated()
    loss = forward()
    return loss, allocated() - before


@contextmanager
def room_for(nbytes):
    """Makes allocations on the current GPU fail, once `nbytes` more than now are reserved."""
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() + nbytes
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def assert_same_on_gpu(
    make, loss_of, budgets=BUDGETS, tolerance=0.0, device=GPU, steps=STEPS, offload=False, **options
):
    """Compares losses, gradients, buffers and generators with plain training's, at each budget.

    With `device=None`, the model stays where `make` put it. Offloading is off unless it is asked
    for, since it would save memory at the floor even if nothing were replayed.
    """

    def train(budget):
        torch.manual_seed(0)
        model = make().to(device) if device else make()
        if budget:
            relight.enable(model, budget, offload=offload, **options)
        losses = []
        for _ in range(steps):
            loss, held = weighed(lambda: loss_of(model))
            loss.backward()
            losses.append(loss.detach())
        gradients = [p.grad for p in model.parameters() if p.requires_grad]
        results = [joined(each) for each in (losses, gradients, list(model.buffers())) if each]
        return results, joined(torch.cuda.get_rng_state_all()), held

    wanted, state, plain_held = train(None)
    for budget in budgets:
        results, own_state, held = train(budget)
        for got, want in zip(results, wanted, strict=True):
            assert (got - want).norm() <= tolerance * want.norm(), budget
        assert torch.equal(own_state, state)
        assert budget != "min" or held < plain_held, "all was pinned, so no replay was tested"


def joined(tensors):
    return torch.cat([each.detach().flatten().cpu().double() for each in tensors])


def stack_loss(model, device=GPU, rows=ROWS):
    return model(torch.randn(rows, WIDTH, device=device, requires_grad=True)).square().mean()


def dropout_stack(**options):
    return stack(nn.Dropout(0.3), **options)


def language_loss(model, length=64):
    return model(**{name: ids.to(GPU) for name, ids in tokens(2, length).items()}).loss


def wide_model():
    """Its activations are large beside the allocator's segments, for little arithmetic."""
    sizes = {"hidden_size": 32, "intermediate_size": 2048, "vocab_size": 4096}
    return with_lora(causal_model(num_hidden_layers=6, **sizes), lora_dropout=0.0)
