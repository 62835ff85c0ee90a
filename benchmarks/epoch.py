"""A run over samples of many lengths, in the memory that stock checkpointing needs for the longest.

The peers are tuned to that sample: `by hand` checkpoints the fewest layers that fit, and
`torch.compile` takes the highest `activation_memory_budget` that does. A peak is the highest of all
steps. Contenders take turns at each sample, and a time is the median ratio within a round.
"""

import argparse
import statistics
from functools import partial

import contenders
import measure
import torch
from frontier import Race
from workloads import WORKLOADS

LONGEST = 1024
LENGTHS = [168, 72, 1024, 120, 232, 48, 392, 144, 96, 280, 200, 568]  # log-normal, as chats are
PROMPT = 0.4  # of each sample
KEPT_BY_COMPILER = [0.3, 0.2, 0.15, 0.1, 0.05, 0.0]


class Epoch(Race):
    def __init__(self, workload):
        super().__init__(workload._replace(tokens=2 * workload.tokens))
        self.longest = self.workload.batch(self.model())
        lengths = [length * self.workload.tokens // LONGEST for length in LENGTHS]
        self.samples = [(self.longest[:, :n], int(PROMPT * n)) for n in lengths]

    def start(self, contender):
        """Its step, and the seconds and the peak of the first two on the longest sample."""
        step = contender(self.model(), self.longest)
        on_longest = partial(step, *max(self.samples, key=lambda each: each[1]))
        return step, measure.seconds(on_longest), measure.peak_bytes(on_longest)

    def tune(self, contender, shares, memory):
        for share in shares:
            step, seconds, peak = self.start(partial(contender, share=share))
            if peak <= memory:
                return step, seconds, peak
        raise RuntimeError("no setting fits")

    def cost(self, step):
        """The FLOPs and the gradient of all samples."""
        trained = [weight for weight in self.weights if weight.requires_grad]
        for weight in trained:
            weight.grad.zero_()
        flops = sum(measure.flops(partial(step, *sample)) for sample in self.samples)
        return flops, torch.cat([weight.grad.flatten().float() for weight in trained])

    def time(self, steps, backwards):
        totals = dict.fromkeys(steps, 0.0)
        for sample in self.samples:
            for name in reversed(steps) if backwards else steps:
                totals[name] += measure.seconds(partial(steps[name], *sample))
        return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kept", type=float, nargs="+", default=KEPT_BY_COMPILER)
    options = parser.parse_args()
    torch.compiler.config.force_disable_caches = True  # the compile time is part of the result

    epoch = Epoch(WORKLOADS[options.workload])
    entries = {"No checkpointing": epoch.start(contenders.plain)}
    _, _, memory = entries["Stock checkpointing"] = epoch.start(contenders.stock)
    entries["By hand"] = epoch.tune(contenders.by_hand, [n / 32 for n in range(24, 33)], memory)
    compiled = partial(contenders.compiled, dynamic=True)
    entries["torch.compile"] = epoch.tune(compiled, options.kept, memory)
    for name, compile in {"relight": False, "relight, compiled": True}.items():
        entries[name] = epoch.start(
            partial(contenders.with_relight, budget=memory, compile=compile)
        )

    steps = {name: step for name, (step, _, _) in entries.items()}
    costs = {name: epoch.cost(step) for name, step in steps.items()}
    peaks = {name: peak for name, (_, _, peak) in entries.items()}
    for name in ("relight", "relight, compiled"):  # these fill the memory on shorter samples too
        peaks[name] = max(measure.peak_bytes(partial(steps[name], *x)) for x in epoch.samples)
    rounds = [epoch.time(steps, backwards=turn % 2) for turn in range(options.rounds)]

    plain_flops, want = costs[plain := "No checkpointing"]
    print("| | Peak, MiB | FLOPs | Time | First step, s | Gradient error |\n" + "|---" * 6 + "|")
    for name, (flops, gradient) in costs.items():
        time = statistics.median(each[name] / each[plain] for each in rounds)
        print(
            f"| {name} | {peaks[name] / measure.MIB:.0f} | {flops / plain_flops:.2f} | {time:.3f} "
            f"| {entries[name][1]:.0f} | {(gradient - want).norm() / want.norm():.0e} |"
        )


if __name__ == "__main__":
    main()
