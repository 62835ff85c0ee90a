"""Peak memory, FLOPs and time of each peer, and of relight in that peer's measured peak.

A peak is the higher of the first two steps, beyond weights and gradients. A time is the best of
interleaved rounds. FLOPs and times are ratios to the step without checkpointing.
"""

import argparse
from dataclasses import dataclass
from functools import partial

import contenders
import measure
import torch
from workloads import WORKLOADS


@dataclass
class Result:
    name: str
    step: measure.Step
    peak: int
    flops: float
    error: float
    first_seconds: float
    seconds: float = float("inf")


class Race:
    def __init__(self, workload):
        self.workload, self.results = workload, []
        self.weights = list(workload.model().parameters())
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        self.reference = None

    def model(self):
        model = self.workload.model()
        for own, shared in zip(model.parameters(), self.weights, strict=True):
            own.data, own.grad = shared.data, shared.grad  # so that all contenders fit at once
        return model

    def enter(self, name, contender):
        model = self.model()
        step = contender(model, self.workload.batch(model))
        peaks = []
        first_seconds = measure.seconds(lambda: peaks.append(measure.peak_bytes(step)))
        if name.startswith("compile"):
            peaks.clear()  # compiling allocates too
        model.zero_grad(set_to_none=False)
        peaks.append(measure.peak_bytes(step))
        gradients = [p.grad.to("cpu", copy=True) for p in self.weights if p.requires_grad]
        self.reference = self.reference or gradients
        pairs = zip(gradients, self.reference, strict=True)
        error = max(float((got - want).norm() / want.norm()) for got, want in pairs)
        result = Result(name, step, max(peaks), measure.flops(step), error, first_seconds)
        self.results.append(result)
        return result

    def run(self, rounds):
        for _ in range(rounds):
            for result in self.results:
                result.seconds = min(result.seconds, measure.seconds(result.step))

    def print(self):
        base = self.results[0]
        print(f"A plain step takes {base.seconds:.3f} s.\n")
        print(
            "| | Peak, MiB | FLOPs | Time | First step, s | Gradient error |\n" + "|---" * 6 + "|"
        )
        for each in self.results:
            print(
                f"| {each.name} | {each.peak / measure.MIB:.1f} | {each.flops / base.flops:.3f} "
                f"| {each.seconds / base.seconds:.2f} | {each.first_seconds:.1f} "
                f"| {each.error:.0e} |"
            )

    def draw(self, path):
        from matplotlib.figure import Figure

        base = self.results[0]
        figure = Figure(figsize=(9, 3.8), dpi=120, layout="constrained")
        families = {
            "relight": ("#c2410c", "o-", ("relight",)),
            "whole layers, by hand": ("#1d4ed8", "s-", ("every", "three", "half", "no check")),
            "selective checkpointing": ("#15803d", "^", ("keep",)),
            "torch.compile": ("#7e22ce", "D", ("compile",)),
            "stock": ("#111827", "x", ("stock",)),
        }
        for axes, what in zip(figure.subplots(1, 2), ("flops", "seconds"), strict=True):
            for label, (colour, style, prefixes) in families.items():
                points = sorted(
                    (each.peak / measure.MIB, getattr(each, what) / getattr(base, what))
                    for each in self.results
                    if each.name.startswith(prefixes)
                )
                if points:
                    axes.plot(*zip(*points, strict=True), style, color=colour, label=label, ms=5)
            axes.set_title(f"{'FLOPs' if what == 'flops' else 'Time'} (no checkpointing = 1)")
            axes.set_xlabel("peak beyond weights and gradients (MiB)")
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.3)
        figure.axes[0].legend(frameon=False)
        figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    peers = ["stock", "every-layer", "half"]
    parser.add_argument("--peers", nargs="*", choices=contenders.PEERS, default=peers)
    parser.add_argument("--also", nargs="*", choices=["min", "auto", "ample"], default=[])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--tile", action="store_true", help="give relight tile=True")
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    torch.compiler.config.force_disable_caches = True  # the compile time is part of the result

    with_relight = partial(contenders.with_relight, tile=options.tile)
    race = Race(WORKLOADS[options.workload])
    ample = 4 * race.enter("no checkpointing", contenders.plain).peak
    for name in options.peers:
        budget = race.enter(name, contenders.PEERS[name]).peak
        race.enter("relight in that peak", partial(with_relight, budget=budget))
    for name in options.also:
        budget = ample if name == "ample" else name
        race.enter(f"relight, {name}", partial(with_relight, budget=budget))
    race.run(options.rounds)
    race.print()
    if options.plot:
        race.draw(options.plot)


if __name__ == "__main__":
    main()
