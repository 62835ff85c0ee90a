"""A run over samples of many lengths, in the memory that stock checkpointing needs for the longest.

The peers are tuned to that sample: `by hand` checkpoints the fewest layers that fit, and
`torch.compile` takes the highest `activation_memory_budget` that does.
"""

import argparse
from functools import partial

import contenders
import torch
from race import Race
from workloads import WORKLOADS

LONGEST = 1024
LENGTHS = [168, 72, 1024, 120, 232, 48, 392, 144, 96, 280, 200, 568]  # log-normal, as chats are
PROMPT = 0.4  # of each sample
KEPT_BY_COMPILER = [0.3, 0.2, 0.15, 0.1, 0.05, 0.0]


def tune(race, name, contender, shares, memory):
    for share in shares:
        entry = race.start(f"{name}, {share:.2f}", partial(contender, share=share))
        if entry.peak <= memory:
            return entry
    raise RuntimeError(f"no setting of {name} fits")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kept", type=float, nargs="+", default=KEPT_BY_COMPILER)
    options = parser.parse_args()
    torch.compiler.config.force_disable_caches = True  # the compile time is part of the result

    workload = WORKLOADS[options.workload]
    workload = workload._replace(tokens=2 * workload.tokens)
    race = Race(workload, [length * workload.tokens // LONGEST for length in LENGTHS], PROMPT)
    race.enter(race.start("No checkpointing", contenders.plain))
    memory = race.enter(race.start("Stock checkpointing", contenders.stock)).peak
    race.enter(tune(race, "By hand", contenders.by_hand, [n / 32 for n in range(24, 33)], memory))
    race.enter(tune(race, "torch.compile", contenders.compiled, options.kept, memory))
    for name, compile in {"relight": False, "relight, compiled": True}.items():
        contender = partial(contenders.with_relight, budget=memory, compile=compile)
        race.enter(race.start(name, contender))
    race.run(options.rounds)
    race.print()


if __name__ == "__main__":
    main()
