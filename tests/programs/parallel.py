"""Blocks that communicate, on two ranks with different plans and, where they may, batches."""

import tempfile
import warnings
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
import transformers.distributed
from support import Block, causal_model, loss_of, stack, tokens
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import relight

warnings.simplefilter("ignore")
dist.init_process_group("gloo", timeout=timedelta(seconds=60))
RANK, WORLD = dist.get_rank(), dist.group.WORLD
mesh = dist.device_mesh.init_device_mesh("cpu", (2,))


def tensor_parallel(local):
    model = stack()
    plan = {"up": ColwiseParallel(use_local_output=local), "down": RowwiseParallel()}
    for block in model:
        parallelize_module(block, mesh, plan)
    return model


def summed_by_hand(h):
    total = h.detach().mean(0) * (1 + RANK)
    dist.all_reduce(total, async_op=True).wait()
    return h * total


def over_all_rows(h):
    """Context parallelism. The all-gather hides in a DTensor's call."""
    rows = DTensor.from_local(h, mesh, [Shard(0)], run_check=False)
    return h + 64 * rows.softmax(0).redistribute(mesh, [Shard(0)]).to_local()


def gathered_rows(h):
    whole = DTensor.from_local(h, mesh, [Shard(0)]).redistribute(mesh, [Replicate()], async_op=True)
    return h * whole.to_local().sin().mean(0)


@torch.library.custom_op("relight_tests::exchange", mutates_args=())
def exchange(h: torch.Tensor, group_name: str) -> torch.Tensor:
    """Sequence parallelism, as DeepSpeed's Ulysses hides it."""
    dist.all_to_all_single(result := torch.empty_like(h), h.contiguous())
    return result


exchange.register_autograd(lambda _, gradient: (exchange(gradient, "all"), None))


class Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        result, own = torch.empty_like(h), h.contiguous()
        for work in dist.isend(own, 1 - RANK), dist.irecv(result, 1 - RANK):
            work.wait()
        return result

    @staticmethod
    def backward(ctx, gradient):
        return Ring.forward(ctx, gradient)


def all_rows_to_one_rank(h):
    """Expert parallelism, in which rank 1 gets nothing."""
    counts = [32, 48]
    sent, got = [len(h), 0], [0, 0] if RANK else counts
    arrived = functional.all_to_all_single_autograd(h, got, sent, WORLD).sin().cos()
    return functional.all_to_all_single_autograd(arrived, sent, got, WORLD) * h


class SendsItsWeight(Block):
    def forward(self, x):
        sent = torch.empty(16) if RANK else self.norm.weight.data
        dist.broadcast(sent, 0)
        return super().forward(x * (sent if RANK else sent.clone()))


class LogsOnOneRank(Block):
    def forward(self, x):
        result = super().forward(x)
        dist.all_reduce(total := result.detach().mean(0))
        result = result + total
        if not RANK:
            result.norm().item()
        return result


class TalksLater(Block):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        self.middle = summed_by_hand if self.calls > 4 else F.gelu
        return super().forward(x)


def under_fsdp(model):
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def uneven(model):
    torch.manual_seed(RANK)
    return loss_of(model, 32 + 16 * RANK)


def own_rows(model):
    torch.manual_seed(RANK)
    return loss_of(model)


def twice(model):
    (loss := uneven(model)).backward(retain_graph=True)
    return loss


def from_transformers(folder, **parallel):
    config = transformers.distributed.DistributedConfig(**parallel)
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, distributed_config=config).train()


def language(model, seed=0):
    torch.manual_seed(seed)
    return model(**tokens(1, 96 + 8 * seed)).loss


def train(make, forward, budget):
    torch.manual_seed(0)
    model = relight.enable(make(), budget) if budget else make()
    for _ in range(6):
        forward(model).backward()
    gradients = [getattr(p.grad, "_local_tensor", p.grad) for p in model.parameters()]
    rows = relight.report(model).to_dict()["rows"] if budget else []
    return gradients, sum(pin["bytes"] for pin in rows[-1]["pinned"]) if rows else 0


def check(name, make, forward, most_pinned):
    want, _ = train(make, forward, None)
    got, pinned = train(make, forward, ["min", 2**30][RANK])
    torch.testing.assert_close(got, want, rtol=0, atol=0, msg=lambda text: f"{name}: {text}")
    assert RANK or pinned <= most_pinned, (name, pinned)


INPUT = 64 * 16 * 4
for name, (make, forward) in {
    "tensor parallel": (partial(tensor_parallel, True), loss_of),
    "with DTensor activations": (partial(tensor_parallel, False), loss_of),
    "by hand": (partial(stack, summed_by_hand), uneven),
    "two backwards": (partial(stack, summed_by_hand), twice),
    "from a later step on": (partial(stack, block=TalksLater), uneven),
    "a weight on one rank": (partial(stack, block=SendsItsWeight), uneven),
    "logging on one rank": (partial(stack, block=LogsOnOneRank), uneven),
    "hidden in a DTensor": (partial(stack, over_all_rows), own_rows),
    "asynchronous": (partial(stack, gathered_rows), own_rows),
    "hidden in an operator": (partial(stack, lambda h: exchange(h, "all")), own_rows),
    "a ring": (partial(stack, lambda h: Ring.apply(h)), own_rows),
    "a rank with no rows": (partial(stack, all_rows_to_one_rank), uneven),
    "under FSDP2": (lambda: under_fsdp(stack(lambda h: exchange(h, "all"))), own_rows),
}.items():
    check(name, make, forward, 1.1 * INPUT)

with tempfile.TemporaryDirectory() as own:
    dist.broadcast_object_list(folder := [own])
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    causal_model("qwen3_moe", num_hidden_layers=2, **experts).save_pretrained(folder[0])
    dist.barrier()
    make = partial(from_transformers, folder[0], fsdp_size=2, ep_size=2)
    check("experts under FSDP2", make, partial(language, seed=RANK), 3 * 96 * 32 * 4)
    dist.barrier()
print("passed")
dist.destroy_process_group()
