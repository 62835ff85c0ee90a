"""Fine-tunes an 8B Llama with QLoRA through TRL, with stock checkpointing and with relight.

The model has its real size and random weights, so only a tokenizer is downloaded. Without a GPU it
runs on the simulated card of tests/card.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from workloads import SMOLLM2, is_simulated, llama_8b, python_on_a_card

# The first steps compile, and relight audits steps 1, 2, 4 and 8.
STEPS, UNTIMED, TOKENS = 14, 9, 2048
# Both train with the same script, which knows nothing of relight.
LAUNCHERS = {
    "stock checkpointing": [],
    "relight run --fast": ["-m", "relight", "run", "--fast"],
}


def train(result: Path):
    import datasets
    import peft
    import transformers
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            # Events give the card's own time. `time` would count a simulator's work too.
            ends.append(torch.cuda.Event(enable_timing=True))
            ends[-1].record()
            print(f"  step {len(ends):>2}/{STEPS}", flush=True)

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    samples = torch.randint(len(tokenizer), (STEPS, TOKENS)).tolist()
    settings = trl.SFTConfig(
        str(result.parent),
        activation_checkpointing=True,
        bf16=True,
        max_length=None,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        report_to=[],
        logging_strategy="no",
        save_strategy="no",
    )
    trainer = trl.SFTTrainer(
        llama_8b(is_quantised=True),
        settings,
        train_dataset=datasets.Dataset.from_dict({"input_ids": samples}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
        callbacks=[Clock()],
    )
    # They would print a speed by the wall's clock, and a loss of random weights.
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.remove_callback(transformers.ProgressCallback)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()  # the weights in bfloat16 are no part of training
    trainer.train()
    torch.cuda.synchronize()
    figures = {
        "card": torch.cuda.get_device_name(),
        "seconds": ends[UNTIMED - 1].elapsed_time(ends[-1]) / 1000 / (STEPS - UNTIMED),
        "peak": torch.cuda.max_memory_allocated(),
    }
    result.write_text(json.dumps(figures))


def figures_of(name):
    """Trains in a process of its own, so that neither run inherits the other's memory."""
    print(f"Training with {name}.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "figures.json")
        python_on_a_card("4090", *LAUNCHERS[name], __file__, "--train", result)
        return json.loads(result.read_text())


def compare():
    if is_simulated():
        print("There is no GPU here, so this runs on a simulated one.", flush=True)
    runs = {name: figures_of(name) for name in LAUNCHERS}
    stock, ours = runs.values()

    table = Table("", "Step time", "Tokens a second", "Peak memory")
    table.title = f"Llama 8B, QLoRA, 1 x {TOKENS} tokens\n"
    table.title += "SIMULATED " * is_simulated() + stock["card"]
    for name, run in runs.items():
        speed = f"{run['seconds']:.2f} s", f"{TOKENS / run['seconds']:,.0f}"
        table.add_row(name, *speed, f"{run['peak'] / 2**30:.1f} GiB")
    Console().print(table)
    print(f"relight trains at {stock['seconds'] / ours['seconds']:.2f} times the speed of stock.")
    print('Its budget is "auto", so it spends the memory that is free on replaying less.')
    print(f"Times are the mean of steps {UNTIMED + 1} to {STEPS}. Peaks include the weights.")
    if is_simulated():
        print("These figures are simulated, and no GPU measured them: see tests/card/README.md.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", type=Path, metavar="FILE", help="train once, and write figures")
    result = parser.parse_args().train
    train(result) if result else compare()
