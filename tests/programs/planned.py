"""What `relight plan` says that each of two ranks holds, beside what they do hold."""

import gc
import io
import json
import sys
from contextlib import redirect_stdout

import deepspeed
import torch
import torch.distributed as dist
from support import causal_model, tokens
from torch.distributed import fsdp

import relight
from relight.tools.cli import main
from relight.values.kinds import storages_in

WIDTH, TOKENS = 256, 256
PARTS = "weights", "gradients", "optimizer", "master"
MOST = {"zero1": 1.2}  # by then it has let go of the other rank's part of the gradients


def build():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 896, "head_dim": 64, "vocab_size": 1024}
    return causal_model(num_hidden_layers=8, **sizes)


def bytes_in_tensors():
    """The profiler misses what gloo's threads free."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    tensors += [each.grad for each in tensors if each.is_leaf]
    return sum(each.nbytes() for each in set(storages_in(tensors)) if each.device.type == "cpu")


def held_after_backward(shard):
    before = bytes_in_tensors()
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
    is_zero = shard.startswith("zero")
    for _ in range(2):
        loss = model(**tokens(1, TOKENS)).loss
        model.backward(loss) if is_zero else loss.backward()
        held = bytes_in_tensors() - before
        model.step() if is_zero else (optimizer.step(), optimizer.zero_grad())
    return held


def planned(folder, shard):
    arguments = f"--device cpu --gpus 2 --shard {shard} --tokens {TOKENS} --json".split()
    with redirect_stdout(io.StringIO()) as printed:
        main(["plan", folder, *arguments])
    return json.loads(printed.getvalue())


def run(folder):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would be compiled
    dist.init_process_group("gloo")
    build().config.save_pretrained(folder := f"{folder}/{dist.get_rank()}")
    ratios = {}
    for shard in ("ddp", "zero1", "zero2", "zero3", "fsdp"):
        answer = planned(folder, shard)
        state = sum(answer[f"{x}_bytes"] for x in PARTS)
        state += answer["engine_bytes"] * (shard == "ddp")  # the others' come and go in backward
        ratios[shard] = state / held_after_backward(shard)
    print(ratios)
    assert all(0.95 < ratio < MOST.get(shard, 1.05) for shard, ratio in ratios.items()), ratios
    dist.destroy_process_group()


if __name__ == "__main__":
    run(sys.argv[1])
