"""Peak memory, FLOPs and time of each peer, and of relight in that peer's measured peak."""

import argparse
from functools import partial

import contenders
import measure
import torch
from race import Race
from workloads import WORKLOADS

FAMILIES = {
    "relight": ("#c2410c", "o-", ("relight",)),
    "whole layers, by hand": ("#1d4ed8", "s-", ("every", "three", "half", "no check")),
    "selective checkpointing": ("#15803d", "^", ("keep",)),
    "torch.compile": ("#7e22ce", "D", ("compile",)),
    "stock": ("#111827", "x", ("stock",)),
}


def draw(race, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), dpi=120, layout="constrained")
    ratios = {"FLOPs": lambda entry: entry.flops / race.entries[0].flops, "Time": race.time_of}
    for axes, (title, ratio) in zip(figure.subplots(1, 2), ratios.items(), strict=True):
        for label, (colour, style, prefixes) in FAMILIES.items():
            family = [each for each in race.entries if each.name.startswith(prefixes)]
            if points := sorted((each.peak / measure.MIB, ratio(each)) for each in family):
                axes.plot(*zip(*points, strict=True), style, color=colour, label=label, ms=5)
        axes.set_title(f"{title} (no checkpointing = 1)")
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

    workload = WORKLOADS[options.workload]
    if options.rounds > workload.tokens - 2:
        parser.error(f"each round is a token shorter, so there can be {workload.tokens - 2}")
    race = Race(workload, [workload.tokens])

    def peak_of(name, contender):
        return race.enter(race.start(name, contender)).peak

    with_relight = partial(contenders.with_relight, tile=options.tile)
    ample = 4 * peak_of("no checkpointing", contenders.plain)
    for name in options.peers:
        budget = peak_of(name, contenders.PEERS[name])
        peak_of("relight in that peak", partial(with_relight, budget=budget))
    for name in options.also:
        peak_of(
            f"relight, {name}", partial(with_relight, budget=ample if name == "ample" else name)
        )
    race.run(options.rounds)
    race.print()
    if options.plot:
        draw(race, options.plot)


if __name__ == "__main__":
    main()
