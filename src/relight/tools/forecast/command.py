"""The line that starts the run that was planned."""

from relight.sizes import parse_size, rounded_down
from relight.tools.forecast.question import Question

_PER_MACHINE = 8
_FSDP = "--use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP"


def command_for(question: Question, budget: int | None, floor: int, chunks_loss: bool) -> str:
    options = "--chunk-loss " * chunks_loss + "--tile " * question.tile
    options += {True: "--offload ", False: "--no-offload ", None: ""}[question.offload]
    if budget is not None:
        tidy = rounded_down(budget)
        options = f"--budget {tidy if parse_size(tidy) >= floor else budget} {options}"
    return f"{_launcher(question)}relight run {options}train.py"


def _launcher(question: Question) -> str:
    shard, gpus = question.shard, question.gpus
    if shard is None:
        return ""
    each = max(n for n in range(1, _PER_MACHINE + 1) if gpus % n == 0)
    machines = gpus // each
    if shard == "ddp":
        cluster = f" --nnodes {machines} --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR"
        return f"torchrun --nproc-per-node {each}{cluster * (machines > 1)} -m "
    engine = _FSDP if shard == "fsdp" else f"--use_deepspeed --zero_stage {shard[-1]}"
    if machines > 1:
        engine += " --deepspeed_multinode_launcher standard" * (shard != "fsdp")
        engine += (
            f" --num_machines {machines} --machine_rank $NODE_RANK --main_process_ip $MASTER_ADDR"
            " --main_process_port 29500"
        )
    return f"accelerate launch --num_processes {gpus} {engine} -m "
