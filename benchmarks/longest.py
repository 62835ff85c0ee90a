"""The longest sequence, in steps of 64 tokens, whose measured peak fits a given memory."""

import argparse
from functools import partial

import contenders
import measure
from workloads import Workload

from relight.sizes import parse_size

STEP = 64
WAYS = {
    "stock checkpointing": contenders.stock,
    "every layer by hand, with a chunked loss": contenders.PEERS["every-layer"],
    "the same, with MLPs tiled by hand": contenders.hand_tiled,
    'relight, "min"': partial(contenders.with_relight, budget="min"),
    'relight, "min", with tiles': partial(contenders.with_relight, budget="min", tile=True),
}


def peak_at(tokens, hidden, contender):
    workload = Workload(hidden, tokens, lora_rank=max(2, hidden // 128), is_mixed=False)
    model = workload.model()
    ids = workload.batch(model)
    contenders.plain(model, workload.autocast)(ids[:, :8])  # allocates the gradients
    return measure.peak_bytes(partial(contender(model, workload.autocast), ids))


def longest(peak, memory):
    # The peak is close to linear in the length, so two runs give a good guess.
    tokens = 8 * memory // peak(8 * STEP) * STEP
    tokens = tokens * memory // peak(tokens) // STEP * STEP
    if peak(tokens) <= memory:
        while peak(tokens + STEP) <= memory:
            tokens += STEP
        return tokens
    while (tokens := tokens - STEP) and peak(tokens) > memory:
        pass
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=parse_size, default="48MiB")
    parser.add_argument("--hidden", type=int, default=128)
    options = parser.parse_args()
    print("| | Longest sequence |\n|---|---|")
    for name, contender in WAYS.items():
        peak = partial(peak_at, hidden=options.hidden, contender=contender)
        print(f"| {name} | {longest(peak, options.memory)} |", flush=True)


if __name__ == "__main__":
    main()
