"""The CUDA tests that need a process of their own."""

import os
import sys
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import stack
from test_cuda import GPU, language_loss, stack_loss, weighed, wide_model
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import relight


def sharded_run(device, dtype, budget):
    torch.manual_seed(0)
    model = stack(torch.nn.Dropout(0.3)).to(device)
    if budget:
        relight.enable(model, budget)
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rows = 4096 >> 2 * dist.get_rank()  # so that under a budget the ranks' plans differ
    for _ in range(3):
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
        for budget in ("min", "16MiB", "8GiB"):
            got, held = sharded_run(device, dtype, budget)
            assert torch.equal(got, want), (dtype, budget)
            assert budget != "min" or held < plain_held / 2, (dtype, held, plain_held)
    dist.destroy_process_group()


def failure():
    model = relight.enable(wide_model().to(GPU), "8GiB", chunk_loss=True)
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() + 400 * 2**20
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    with pytest.warns(relight.RelightWarning, match="allocation failed"):
        language_loss(model, 1024).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


warnings.filterwarnings("ignore", ".*more than twice")
{"fsdp2": fsdp2, "failure": failure}[sys.argv[1]]()
print("passed\n", end="", flush=True)
