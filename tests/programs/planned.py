"""What `relight plan` says that each of two ranks holds, beside what they do hold."""

import io
import json
import sys
from contextlib import redirect_stdout

import deepspeed
import measure
import torch
import torch.distributed as dist
from support import causal_model, tokens
from torch.distributed import fsdp

import relight
from relight.cli import main

WIDTH, TOKENS = 256, 256
PARTS = "weights", "gradients", "optimizer", "master", "engine", "floor_peak"


def build():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 896, "head_dim": 64, "vocab_size": 1024}
    return causal_model(num_hidden_layers=8, **sizes)


def train(shard):
    model = relight.enable(build(), "min", chunk_loss=True)
    if shard == "fsdp":
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for unit in (*model.model.layers, model):
            fsdp.fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=shard != "fsdp")
    if shard.startswith("zero"):
        zero = {"stage": int(shard[-1]), "reduce_bucket_size": WIDTH**2}  # as accelerate sets them
        if shard == "zero3":
            zero |= {"prefetch_bucket_size": WIDTH**2, "param_persistence_threshold": 10 * WIDTH}
            zero = {f"stage3_{k}" if k.startswith("p") else k: v for k, v in zero.items()}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
        model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    elif shard == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(3):
        loss = model(**tokens(1, TOKENS)).loss
        if shard.startswith("zero"):
            model.backward(loss)
            model.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def planned(folder, shard):
    arguments = f"--device cpu --gpus 2 --shard {shard} --tokens {TOKENS} --json".split()
    with redirect_stdout(io.StringIO()) as printed:
        main(["plan", folder, *arguments])
    return json.loads(printed.getvalue())


def run(folder):
    dist.init_process_group("gloo")
    build().config.save_pretrained(folder := f"{folder}/{dist.get_rank()}")
    ratios = {}
    for shard in ("ddp", "zero1", "zero2", "zero3", "fsdp"):
        held = measure.allocations(lambda shard=shard: train(shard))
        answer = planned(folder, shard)
        ratios[shard] = sum(answer[f"{x}_bytes"] for x in PARTS) / max(held[2 * len(held) // 3 :])
    print(ratios)
    assert all(0.9 < each < 1.1 for each in ratios.values()), ratios
    dist.destroy_process_group()


if __name__ == "__main__":
    run(sys.argv[1])
