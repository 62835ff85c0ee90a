"""ZeRO-3 with experts as leaf modules, on two ranks that route to different ones."""

import logging
import warnings
from datetime import timedelta
from functools import partial
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from support import loss_of, stack
from torch import nn
from torch.utils.checkpoint import checkpoint

import relight

WIDTH, LAYERS = 16, 3


class Experts(nn.ModuleList):
    def forward(self, x, chosen):
        return sum((self[expert](x) for expert in chosen), x * 1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)
        experts = (
            nn.Sequential(nn.Linear(WIDTH, 9), nn.GELU(), nn.Linear(9, WIDTH)) for _ in "abc"
        )
        self.experts = Experts(experts).requires_grad_(False)

    def forward(self, x, chosen):
        return self.experts(self.mix(x).tanh(), chosen)


class Model(nn.Module):
    def __init__(self, regions):
        super().__init__()
        self.layers, self.regions = nn.ModuleList(Layer() for _ in range(LAYERS)), regions

    def forward(self, x, chosen):
        for layer in self.layers:
            x = relight.checkpoint(layer, x, chosen) if self.regions else layer(x, chosen)
        return x.square().mean()


def start(way):
    torch.manual_seed(0)
    model = Model(regions=way == "regions")
    deepspeed.utils.set_z3_leaf_modules(model, [Experts])
    if way in ("layers", "experts"):
        relight.enable(model, "min", blocks=Layer if way == "layers" else nn.Sequential)
    return engine_of(model)


def engine_of(model, reuse_distance=0, bucket=20_000):
    zero = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": reuse_distance}
    zero |= {"stage": 3, "reduce_bucket_size": bucket, "stage3_prefetch_bucket_size": 0}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True}
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    options = {"optimizer": optimizer, "config": config | {"zero_optimization": zero}}
    return deepspeed.initialize(model=model, **options)[0]


def train(way):
    """The trained weights."""
    engine, rank = start(way), dist.get_rank()
    torch.manual_seed(rank)
    routes = [0, 1], [0, 1], [0, 1], [rank + 1, 0], [2] * rank, [[2, 1], [0]][rank]
    for number, chosen in enumerate(routes):
        if number == 2 and way == "tiles, later":  # when DeepSpeed knows the order of its fetches
            relight.enable(engine.module, "min", blocks=Layer, tile=True)
        if number == 3:
            with torch.no_grad():
                engine(torch.randn(6, WIDTH), chosen)
                engine.module.layers[0].mix(torch.randn(6, WIDTH))
        engine.backward(engine(torch.randn(6, WIDTH), chosen))
        engine.step()
    weights = [p.ds_tensor for p in engine.module.parameters() if p.requires_grad]
    return torch.cat(weights)


def bytes_gathered(prepare):
    """In a steady step, with room to keep one block's weights for its backward."""
    prepare(model := stack())
    limit = 3 * sum(each.numel() for each in model[0].parameters()) // 2
    engine = engine_of(model, limit)
    gather, sizes = deepspeed.comm.allgather_fn, []

    def counted(whole, *args, **kwargs):
        sizes.append(whole.nbytes)
        return gather(whole, *args, **kwargs)

    for _ in range(3):
        sizes.clear()
        with mock.patch.object(deepspeed.comm, "allgather_fn", counted):
            engine.backward(loss_of(engine))
        engine.step()
    return sum(sizes)


def train_on_two_lengths(prepare):
    """`zero.Init` puts a Function in the place of `linear`, whose bias gets its gradient last."""
    torch.manual_seed(0)
    prepare(model := stack(depth=3))
    engine = engine_of(model, bucket=1030)  # so that one ends between a weight and its bias
    torch.manual_seed(dist.get_rank())
    with mock.patch("torch.nn.functional.linear", deepspeed.runtime.zero.linear.zero3_linear_wrap):
        for rows in [(2048, 16, 2000), (16, 2040, 24)][dist.get_rank()]:
            engine.backward(loss_of(engine, rows))
            engine.step()
    return model, torch.cat([each.ds_tensor for each in model.parameters()])


def stock(model):
    for block in model:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would be compiled
dist.init_process_group("gloo", timeout=timedelta(seconds=60))
want = train("plain")
for way in ("layers", "regions", "experts"):
    assert torch.equal(train(way), want), way
torch.testing.assert_close(train("tiles, later"), want)
model, weights = train_on_two_lengths(partial(relight.enable, budget=2_000_000, tile=True))
assert bool(relight.report(model).to_dict()["tiled"]) is (dist.get_rank() == 0)
torch.testing.assert_close(weights, train_on_two_lengths(lambda model: None)[1])
ours, theirs = map(bytes_gathered, (partial(relight.enable, budget="min"), stock))
assert 0 < ours <= 1.02 * theirs, (ours, theirs)

# These options need hardware of their own, so they are set where DeepSpeed keeps them.
for name, value in (("offload_device", "nvme"), ("zero_quantized_weights", True)):
    engine = start("layers")
    setattr(engine.optimizer.parameter_offload, name, value)
    with pytest.raises(NotImplementedError, match="offload_param" if value == "nvme" else name):
        engine(torch.randn(6, WIDTH), [0])
print("passed\n", end="", flush=True)
dist.destroy_process_group()
