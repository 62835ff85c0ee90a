"""Fine-tunes SmolLM2-135M with LoRA on Python's own help texts, in three ways.

It fails if checkpointing moves the loss of any step by more than rounding does.
"""

import statistics
import sys
from pydoc_data.topics import topics
from typing import NamedTuple

import measure
import peft
import torch
import transformers
from rich.console import Console
from rich.table import Table
from workloads import SMOLLM2

import relight

# The last step is on the first step's batch, so that their losses show what was learnt.
STEPS, BATCHES, TOKENS = 10, 3, 384
ROUNDING = 1e-4  # as a share of the loss: the chunked loss adds in another order


class Run(NamedTuple):
    name: str
    peak: int  # of the second step
    seconds: float  # the median of the later steps
    losses: list[float]


def load():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model.config.use_cache = False
    adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    return peft.get_peft_model(model, adapter).to(measure.DEVICE).train()


def fine_tune(name, model, batches, plain=None):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    losses, seconds, peak = [], [], 0
    for number in range(STEPS):

        def step(ids=batches[number % BATCHES]):
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            losses.append(loss.item())

        if number == 1:
            peak = measure.peak_bytes(step)
        else:
            seconds.append(measure.seconds(step))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        print(f"{name:<20} step {number + 1:>2}/{STEPS}  loss {losses[-1]:.6f}", flush=True)
        if plain and not gap(losses[-1], want := plain.losses[number]) <= ROUNDING:  # or NaN
            sys.exit(f"FAILED: plain training's loss at this step is {want:.6f}.")
    return Run(name, peak, statistics.median(seconds[1:]), losses)


def gap(got, want):
    return abs(got - want) / want


def main():
    print(f"Loading {SMOLLM2} (the first run downloads 270 MB).", flush=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = "\n".join(topics.values())[: 8 * BATCHES * TOKENS]
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids
    batches = ids[0, : BATCHES * TOKENS].view(BATCHES, 1, TOKENS).to(measure.DEVICE)

    plain = fine_tune("no checkpointing", load(), batches)
    model = load()
    model.activation_checkpointing_enable()
    stock = fine_tune("stock checkpointing", model, batches, plain)
    del model
    model = relight.enable(load(), budget=stock.peak, chunk_loss=True)
    ours = fine_tune("relight", model, batches, plain)

    table = Table("", "Peak memory", "Step time", "First loss", "Last loss")
    table.caption = "relight's budget is the peak of stock checkpointing."
    for name, peak, seconds, losses in (plain, stock, ours):
        cells = f"{peak / measure.MIB:.0f} MiB", f"{seconds:.2f} s"
        table.add_row(name, *cells, f"{losses[0]:.4f}", f"{losses[-1]:.4f}")
    Console().print(table)
    worst = max(map(gap, ours.losses, plain.losses))
    print(f"At every step, relight's loss is plain training's to a relative {worst:.0e}.")


if __name__ == "__main__":
    main()
