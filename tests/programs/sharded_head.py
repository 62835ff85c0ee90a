"""Uses of lazy logits under engines that hook them. Each must learn as plain training does."""

import logging
import os
import sys
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import causal_model, tokens, with_lora
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import relight
from relight.rows.lazy import is_unmade

RANK = int(os.environ["RANK"])
SETUPS = {
    "ddp": ["unused parameters", "static graph"],
    "fsdp2": ["own head", "own head, adapted", "root reshards"],
    "zero3": ["plain", "adapted"],
}


def written_through_a_view(model, lazy):
    result = model(**tokens())
    result.logits[:, 1:].mul_(3)
    return result.loss + result.logits.square().sum(-1).mean()


def only_the_logits_are_used(model, lazy):
    return model(tokens()["input_ids"]).logits.tanh().square().sum(-1).mean()


def own_loss(model, lazy):
    batch = tokens()
    logits = model(batch["input_ids"]).logits.flatten(0, 1)
    loss = F.cross_entropy(logits, batch["labels"].flatten()) + logits.logsumexp(-1).mean()
    assert not lazy or is_unmade(logits)
    return loss


def one_rank_has_no_labels(model, lazy):
    batch = tokens()
    labels = torch.full_like(batch["labels"], -100) if RANK else batch["labels"]
    return model(input_ids=batch["input_ids"], labels=labels, num_items_in_batch=40).loss


USES = own_loss, written_through_a_view, only_the_logits_are_used, one_rank_has_no_labels


def start(model, engine, setup):
    """Gives what to call, and what takes a step on a loss."""
    if engine == "fsdp2":
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        units = [m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"]
        for unit in (*units, *[model.lm_head] * ("own head" in setup), model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01)
    if engine == "zero3":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would be compiled
        zero = dict.fromkeys(["stage3_param_persistence_threshold", "stage3_max_reuse_distance"], 0)
        zero |= dict.fromkeys(["reduce_bucket_size", "stage3_prefetch_bucket_size"], 100_000)
        config = {
            "zero_optimization": {"stage": 3, **zero},
            "train_micro_batch_size_per_gpu": 2,
            "zero_allow_untested_optimizer": True,
        }
        runner = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        return runner, lambda loss: (runner.backward(loss), runner.step())
    if engine == "ddp":
        option = "static_graph" if "static" in setup else "find_unused_parameters"
        model = torch.nn.parallel.DistributedDataParallel(model, **{option: True})
    return model, lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())


def own_weights(model):
    shards = [getattr(p, "ds_tensor", p) for p in model.parameters() if p.requires_grad]
    return torch.cat(
        [(s.to_local() if isinstance(s, DTensor) else s).detach().flatten() for s in shards]
    )


def moves(engine, setup, lazy):
    torch.manual_seed(0)
    model = causal_model(vocab_size=1500, num_hidden_layers=2)
    if "adapted" in setup:
        model = with_lora(model, target_modules=["q_proj", "lm_head"])
    if lazy:
        relight.enable(model, "min", chunk_loss=True)
    runner, learn = start(model, engine, setup)
    torch.manual_seed(1 + RANK)
    for use in USES:
        before = own_weights(model)
        learn(use(runner, lazy))
        yield own_weights(model) - before


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for engine in sys.argv[1:]:
        for setup in SETUPS[engine]:
            plain, ours = list(moves(engine, setup, False)), list(moves(engine, setup, True))
            for use, want, got in zip(USES, plain, ours, strict=True):
                error = float((got - want).norm() / want.norm())
                assert error < 1e-3, (engine, setup, use.__name__, error)
        print(f"{engine} passed\n", end="", flush=True)
    dist.destroy_process_group()
