"""One engine's cells of the training matrix. Each must move the weights as plain training does."""

import gc
import itertools
import logging
import os
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from typing import NamedTuple

import measure
import peft
import torch
import torch.distributed as dist
import transformers
from support import VOCAB, causal_model
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

import relight
from relight.budget import policy

RANK = int(os.environ.get("RANK", "0"))
# In each step one rank is long and the other short, so under a budget their plans differ.
LENGTHS = [(96, 40, 12), (20, 56, 88)][RANK]
TILED_LENGTHS = [(400, 40, 384), (20, 391, 400)][RANK]


class Cell(NamedTuple):
    tuning: str
    loss: str = "causal"
    budget: str | int = "min"
    extra: str = ""


TUNINGS = [
    Cell(*x) for x in itertools.product(["full", "lora", "4bit", "8bit"], ["causal", "reward"])
]
CELLS = [
    *TUNINGS,
    Cell("full", budget=1_200_000),
    Cell("lora", "reward", 1_200_000),
    Cell("lora", budget=2**30),
]
CELLS += [Cell("full", extra=x) for x in ("enable last", "accumulate", "bf16", "tied chunks")]
CELLS += [Cell("lora head", budget=1_200_000, extra="chunks"), Cell("lora", extra="chunks")]
COMPILED = Cell("full", budget=1_200_000, extra="compiled")
# The budget makes the long rank tile, and leaves the short one whole.
TILED = [Cell("full", budget=2_000_000, extra="tiles"), Cell("lora", extra="tiles, accumulate")]
FEWER = {"ddp-unused": TUNINGS, "zero1": TUNINGS, "fsdp1": []}
ONLY = {
    "single": [Cell("lora", extra="fp16 scaler"), Cell("full", extra="fp16 scaler, chunks")],
    "ddp": [Cell("lora", extra="fp16 scaler"), COMPILED, *TILED],
    "zero2": TILED,
    "zero3": [TILED[0]._replace(budget=3_200_000), TILED[1]],  # which drops no inputs
    "fsdp2": [
        COMPILED,
        *TILED,
        Cell("full", extra="tiles, inner units"),
        Cell("full", extra="mixed precision"),
        Cell("full", budget=1_200_000, extra="own head, chunks"),
        Cell("full", extra="inner units"),
        Cell("lora", "reward", 1_200_000, "inner units"),
        Cell("full", budget=2**30, extra="inner units, mixed precision"),
    ],
    "fsdp1": [
        Cell("full"),
        *TILED,
        Cell("full", "reward", 1_200_000, "original parameters"),
        Cell("lora"),
        Cell("lora", "reward", 1_200_000),
        Cell("lora", budget=2**30, extra="accumulate"),
        Cell("lora", extra="original parameters, mixed precision, bf16"),
        Cell("lora", extra="gradients only"),
    ],
}


def build(cell):
    torch.manual_seed(0)
    model = causal_model(hidden_size=64, head_dim=16, tie_word_embeddings="tied" in cell.extra)
    if cell.loss == "reward":
        model.config.num_labels = 1
        model = transformers.LlamaForSequenceClassification(model.config)
    if "bit" in cell.tuning:
        packing = transformers.BitsAndBytesConfig(
            **{f"load_in_{cell.tuning}": True}, bnb_4bit_quant_storage=torch.float32
        )
        options = {"config": model.config, "state_dict": model.state_dict(), "device_map": "cpu"}
        model = type(model).from_pretrained(None, quantization_config=packing, **options)
    if cell.tuning != "full":
        targets = ["q_proj", "up_proj", *["lm_head"] * ("head" in cell.tuning)]
        adapter = peft.LoraConfig(
            r=4, lora_dropout=0.1, init_lora_weights=False, target_modules=targets
        )
        model = peft.get_peft_model(model, adapter)
    return model.train()


class Plain:
    """An optimizer, and whatever wraps the model."""

    def __init__(self, model, engine, cell):
        self.model = model
        if engine.startswith("ddp"):
            self.model = torch.nn.parallel.DistributedDataParallel(
                model, find_unused_parameters=engine == "ddp-unused"
            )
        if engine == "fsdp2":
            shard(model, cell)
        if engine == "fsdp1":
            self.model = shard_flat(model, cell)
        self.optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        self.scaler = torch.amp.GradScaler("cpu", 256.0, enabled="scaler" in cell.extra)

    def backward(self, loss):
        self.scaler.scale(loss).backward()

    def step(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


def shard(model, cell):
    kinds = {"DecoderLayer", "MLP"} if "inner" in cell.extra else {"DecoderLayer"}
    units = [m for m in model.modules() if type(m).__name__.removeprefix("Llama") in kinds][::-1]
    units += [model.lm_head] if "own head" in cell.extra else []
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if "mixed" in cell.extra else None)
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*units, model):
        fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy)


def shard_flat(model, cell):
    """PEFT's policy, which Trainer installs, makes a unit of each adapter."""
    by_layer = fsdp.wrap.ModuleWrapPolicy([type(model.get_decoder().layers[0])])
    is_lora = cell.tuning == "lora"
    return fsdp.FullyShardedDataParallel(
        model,
        device_id=torch.device("cpu"),
        auto_wrap_policy=peft.utils.other.fsdp_auto_wrap_policy(model) if is_lora else by_layer,
        use_orig_params="original" in cell.extra,
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16 if "mixed" in cell.extra else None),
        sharding_strategy=fsdp.ShardingStrategy[
            "SHARD_GRAD_OP" if "gradients only" in cell.extra else "FULL_SHARD"
        ],
    )


def start_zero(model, stage, cell):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would be compiled
    # Left alone, ZeRO-3 would never release weights as small as these.
    zero = dict.fromkeys(["stage3_param_persistence_threshold", "stage3_max_reuse_distance"], 0)
    zero |= dict.fromkeys(["reduce_bucket_size", "stage3_prefetch_bucket_size"], 20_000)
    config = {
        "zero_optimization": {"stage": stage, **zero},
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2 if "accumulate" in cell.extra else 1,
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    vars(engine)["model"] = engine
    return engine


def loss_of(model, cell, length):
    ids = torch.randint(3, VOCAB, (2, length))
    dtype = torch.float16 if "fp16" in cell.extra else torch.bfloat16
    with torch.autocast("cpu", dtype, enabled="16" in cell.extra):
        if cell.loss == "causal":
            return model(input_ids=ids, labels=ids).loss
        gap = model(input_ids=ids).logits - model(input_ids=ids.flip(1)[:, 3:]).logits
        return torch.nn.functional.softplus(-gap).mean()


def own_weights(model):
    shards = [getattr(p, "ds_tensor", p) for p in model.parameters() if p.requires_grad]
    return torch.cat(
        [(s.to_local() if isinstance(s, DTensor) else s).detach().flatten() for s in shards]
    )


def train(engine, cell, checkpointed):
    """How the weights moved, and the most that a forward left."""
    gc.collect()
    gc.freeze()
    model, is_zero = build(cell), engine.startswith("zero")
    if checkpointed and "enable last" not in cell.extra:
        options = {"chunk_loss": "chunks" in cell.extra, "compile": cell is COMPILED}
        relight.enable(model, cell.budget, tile="tiles" in cell.extra, **options)
    runner = start_zero(model, int(engine[-1]), cell) if is_zero else Plain(model, engine, cell)
    if checkpointed and "enable last" in cell.extra:
        relight.enable(runner.model, cell.budget)
    start, held, losses = own_weights(model), [], []
    torch.manual_seed(1 + RANK)
    for length in TILED_LENGTHS if "tiles" in cell.extra else LENGTHS:
        if "accumulate" in cell.extra:
            with runner.model.no_sync() if engine.startswith("ddp") else nullcontext():
                runner.backward(loss_of(runner.model, cell, length))
            if is_zero:
                runner.step()
        forward = lambda n=length: losses.append(loss_of(runner.model, cell, n))  # noqa: E731
        held.append(measure.allocations(forward)[-1])
        runner.backward(losses.pop())
        runner.step()
        if checkpointed and "chunks" in cell.extra:
            assert relight.report(model).to_dict()["loss_chunks"], cell
        if checkpointed and cell.extra == "tiles":
            is_tiled = bool(relight.report(model).to_dict()["tiled"])
            assert is_tiled == (length > 100), (engine, length)
        if checkpointed and cell is COMPILED:
            assert all(
                "compiled" in row["notes"] for row in relight.report(model).to_dict()["rows"]
            )
    return own_weights(model) - start, max(held[0], held[-1])  # DDP makes its buckets in step 2


def main(engines):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    policy._TRIFLE = 0  # these logits are so small that they would be left whole
    if engines != ["single"]:
        dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for engine in engines:
        for cell in FEWER.get(engine, CELLS) + ONLY.get(engine, []):
            if (engine, cell.tuning) == ("fsdp2", "8bit"):
                continue  # FSDP2 cannot train 8-bit weights at all
            (want, plain_held), (got, held) = train(engine, cell, False), train(engine, cell, True)
            error = float((got - want).norm() / want.norm())
            rounds = "chunks" in cell.extra or "tiles" in cell.extra or cell is COMPILED
            allowed = (2e-3 if "16" in cell.extra else 2e-5) * rounds
            assert error <= allowed, (engine, cell, error)
            limit = plain_held * (0.8 if "gradients only" in cell.extra else 0.5)
            if cell.budget != "min":
                limit = cell.budget + want.nbytes  # the room of gradients that do not exist yet
            assert held <= limit, (engine, cell, held)
        print(f"{engine} passed\n", end="", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
