"""Time against memory for an 8B Llama with LoRA: stock checkpointing, Unsloth and relight.

It takes your GPU, or else the simulated card that is named. All but Unsloth and `fast` have Liger's
fused kernels and loss. Unsloth runs only with --unsloth: it wants other versions of its libraries.
"""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from workloads import SMOLLM2, is_simulated, llama_8b, python_on_a_card

WAYS = "stock", "no checkpointing", "Unsloth", "Unsloth, no checkpointing", "exact", "fast"
RANK = 16
ADAPTED = [f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")]


def save_zeros(model, folder):
    """Unsloth loads from a folder. A sparse file takes no room on the disk."""
    import transformers

    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    table, size = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in model.state_dict().items():
        place = [size, size + weight.nbytes]
        table[name], size = (
            {"dtype": "BF16", "shape": weight.shape, "data_offsets": place},
            place[1],
        )
    header = json.dumps(table).encode()
    header = header.ljust(-(-len(header) // 8) * 8)
    (path := Path(folder, "model.safetensors")).write_bytes(
        len(header).to_bytes(8, "little") + header
    )
    os.truncate(path, path.stat().st_size + size)


def from_unsloth(options, folder):
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(Path(tempfile.gettempdir(), "unsloth_compiled"))
    sys.path.insert(0, options.unsloth)
    from unsloth import FastLanguageModel

    save_zeros(llama_8b(False, "meta"), folder)
    checkpointing = {"use_gradient_checkpointing": options.way == "Unsloth" and "unsloth"}
    model, _ = FastLanguageModel.from_pretrained(
        folder, options.tokens, load_in_4bit=options.quantize, **checkpointing
    )
    return FastLanguageModel.get_peft_model(model, RANK, ADAPTED, RANK, **checkpointing)


def from_peft(options):
    import peft

    if options.way != "fast":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    model = llama_8b(options.quantize)
    if options.way == "stock":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=ADAPTED))


def measured(model, optimizer, options):
    """The last three steps' median time, and their peak beyond what stays between steps."""
    import torch

    ids = torch.randint(model.config.vocab_size, (1, options.tokens), device="cuda")
    times, peaks = [], []
    # What replay needs is compiled only once that pays, so `fast` warms up for longer.
    for _ in range(options.steps * (2 if options.way == "fast" else 1)):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.reset_peak_memory_stats()
        start.record()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        at_rest = torch.cuda.memory_allocated()
        optimizer.zero_grad()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
        peaks.append(torch.cuda.max_memory_allocated() - at_rest)
    return {"seconds": statistics.median(times[-3:]), "gib": max(peaks[-3:]) / 2**30}


def train(options):
    import torch

    with tempfile.TemporaryDirectory() as folder:
        model = from_unsloth(options, folder) if "Unsloth" in options.way else from_peft(options)
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0, fused=True)
    for budget in options.budgets if options.way in ("exact", "fast") else [None]:
        if budget:
            import relight

            relight.enable(relight.disable(model), budget, fast=options.way == "fast")
        gc.collect()
        gc.freeze()  # or a full collection would land in some timed steps, and not in others
        torch.cuda.empty_cache()
        row = {"card": torch.cuda.get_device_name(), "way": options.way, "budget": budget}
        try:
            row |= measured(model, optimizer, options) | {"is_simulated": is_simulated()}
        except torch.OutOfMemoryError:
            print(f"{options.way}: out of memory")
            continue
        print(
            f"{options.way} {budget or ''}: {row['seconds']:.3f} s in {row['gib']:.2f} GiB",
            flush=True,
        )
        with options.results.open("a") as file:
            print(json.dumps(row), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("card", choices=["h100", "a100", "4090", "t4"])
    add("--tokens", type=int, default=4096)
    add("--steps", type=int, default=7, help="relight audits steps 1, 2, 4 and 8 (default 7)")
    add("--quantize", action="store_true", help="QLoRA")
    add("--ways", nargs="+", choices=WAYS, default=WAYS)
    add("--budgets", nargs="+", default=["1400MiB", "2GiB", "4GiB", "8GiB", "auto"])
    add("--unsloth", metavar="FOLDER", help="that `pip install --target` has put it in")
    add("--results", type=Path, default=Path(os.devnull), help="add JSON lines, for picture.py")
    add("--way", help=argparse.SUPPRESS)
    if (options := parser.parse_args()).way:
        return train(options)
    print("These figures are simulated.\n" * is_simulated(), end="", flush=True)
    for way in [each for each in options.ways if options.unsloth or "Unsloth" not in each]:
        python_on_a_card(options.card, __file__, *sys.argv[1:], "--way", way)


if __name__ == "__main__":
    main()
