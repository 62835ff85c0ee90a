"""Fine-tunes SmolLM2-135M with LoRA on Python's own help texts, in three ways."""

import statistics
from pydoc_data.topics import topics

import measure
import peft
import torch
import transformers
from rich.console import Console
from rich.progress import track
from rich.table import Table
from workloads import SMOLLM2

import relight

STEPS, TOKENS = 10, 384


def load():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model.config.use_cache = False
    adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    return peft.get_peft_model(model, adapter).to(measure.DEVICE).train()


def fine_tune(name, model, batches):
    """The peak of the second step, the median time of the later ones, and the losses."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    losses, seconds, peak = [], [], 0
    for number, ids in enumerate(track(batches, f"{name:<20}")):

        def step(ids=ids):
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            losses.append(loss.item())

        if number == 1:
            peak = measure.peak_bytes(step)
        else:
            seconds.append(measure.seconds(step))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return name, peak, statistics.median(seconds[1:]), losses


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = "\n".join(topics.values())[: 8 * STEPS * TOKENS]
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids
    batches = ids[0, : STEPS * TOKENS].view(STEPS, 1, TOKENS).to(measure.DEVICE)

    runs = [fine_tune("no checkpointing", load(), batches)]
    model = load()
    model.activation_checkpointing_enable()
    runs.append(fine_tune("stock checkpointing", model, batches))
    model = relight.enable(load(), budget=runs[-1][1], chunk_loss=True)
    runs.append(fine_tune("relight", model, batches))

    table = Table("", "Peak memory", "Step time", "First loss", "Last loss")
    table.caption = "relight's budget is the peak of stock checkpointing."
    for name, peak, seconds, losses in runs:
        cells = f"{peak / measure.MIB:.0f} MiB", f"{seconds:.2f} s"
        table.add_row(name, *cells, f"{losses[0]:.4f}", f"{losses[-1]:.4f}")
    Console().print(table)


if __name__ == "__main__":
    main()
