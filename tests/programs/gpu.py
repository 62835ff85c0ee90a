"""The CUDA tests that need a process of their own."""

import os
import sys
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from gpu_support import GPU, ROWS, STEPS, joined, room_for, stack_loss, weighed
from support import stack
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import relight


def sharded_run(device, dtype, budget):
    torch.manual_seed(0)
    model = stack(torch.nn.Dropout(0.3)).to(device)
    if budget:
        relight.enable(model, budget, offload=False)
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rows = ROWS >> 2 * dist.get_rank()  # so that under a budget the ranks' plans differ
    for _ in range(STEPS):
        loss, held = weighed(lambda: stack_loss(model, device, rows))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([p.detach().full_tensor().flatten() for p in model.parameters()]), held


def fsdp2():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl", timeout=timedelta(seconds=60), **alone)
    for dtype in (None, torch.bfloat16):
        want, plain_held = sharded_run(device, dtype, None)
        for budget in ("min", "2MiB", "8GiB"):
            got, held = sharded_run(device, dtype, budget)
            assert torch.equal(got, want), (dtype, budget)
            assert budget != "min" or held < plain_held / 2, (dtype, held, plain_held)
    dist.destroy_process_group()


def failure():
    def step(model):
        # Enough that the allocator's segments of 20 MiB do not blur the cap.
        loss, held = weighed(lambda: stack_loss(model, rows=2**13))
        loss.backward()
        return held

    def warmed_up(prepare):
        """An early step may run at the floor, where there is nothing to drop."""
        torch.manual_seed(0)
        model = prepare(stack(torch.nn.Dropout(0.3), depth=32).to(GPU))
        return model, [step(model) for _ in range(2)][-1]

    plain, plain_held = warmed_up(lambda model: model)
    for _ in range(2):
        step(plain)
    budget = int(0.5 * plain_held)
    model, held = warmed_up(lambda model: relight.enable(model, budget))
    with room_for(0.6 * held):
        with pytest.warns(relight.RelightWarning, match="allocation failed"):
            step(model)
        step(model)
    assert torch.cuda.memory_stats()["num_ooms"] > 0
    got, want = (joined(p.grad for p in each.parameters()) for each in (model, plain))
    assert torch.equal(got, want)


warnings.filterwarnings("ignore", ".*more than twice")
{"fsdp2": fsdp2, "failure": failure}[sys.argv[1]]()
print("passed\n", end="", flush=True)
