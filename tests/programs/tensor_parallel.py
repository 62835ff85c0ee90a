"""DTensor weights and activations, and a collective by hand, with a different plan on each rank."""

import warnings

import torch
import torch.distributed as dist
from support import held_bytes, loss_of, stack
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import relight

warnings.simplefilter("ignore")
dist.init_process_group("gloo")
mesh = dist.device_mesh.init_device_mesh("cpu", (2,))


def sharded(local):
    model = stack()
    plan = {"up": ColwiseParallel(use_local_output=local), "down": RowwiseParallel()}
    for block in model:
        parallelize_module(block, mesh, plan)
    return model


def summed_by_hand(h):
    total = h.detach() * (1 + dist.get_rank())
    dist.all_reduce(total, async_op=True).wait()
    return h * total


def train(make, budget):
    torch.manual_seed(0)
    model = relight.enable(make(), budget) if budget else make()
    held = [held_bytes(lambda: loss_of(model)) for _ in range(3)][-1]
    gradients = [p.grad for p in model.parameters()]
    return [g.to_local() if isinstance(g, DTensor) else g for g in gradients], held


for make in (lambda: sharded(True), lambda: sharded(False), lambda: stack(summed_by_hand)):
    want, plain = train(make, None)
    got, held = train(make, ["min", 2**30][dist.get_rank()])
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert dist.get_rank() or held < 0.5 * plain, (held, plain)
print("passed")
dist.destroy_process_group()
