"""Draws what card.py has measured: python benchmarks/picture.py RESULTS PICTURE"""

import json
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

STYLES = {
    "stock": ("stock checkpointing", "D", "#1d4ed8"),
    "no checkpointing": ("no checkpointing", "^", "#6b7280"),
    "Unsloth": ("Unsloth", "s", "#15803d"),
    "Unsloth, no checkpointing": ("Unsloth, no checkpointing", "v", "#15803d"),
    "exact": ("relight", "o--", "#c2410c"),
    "fast": ("relight, fast=True", "o-", "#7c2d12"),
}


def draw(axes, rows):
    for way, (label, style, color) in STYLES.items():
        if points := sorted((each["gib"], each["seconds"]) for each in rows if each["way"] == way):
            axes.plot(*zip(*points, strict=True), style, color=color, label=label)
    axes.set_title(f"{'Simulated ' * rows[0]['is_simulated']}{rows[0]['card']}", fontsize=10)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.set(xlabel="GiB beyond what stays between steps", ylabel="seconds a step")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def main(results, picture):
    rcParams["svg.fonttype"] = "none"
    rows = [json.loads(line) for line in Path(results).read_text().splitlines()]
    cards = list(dict.fromkeys(each["card"] for each in rows))
    figure = Figure(figsize=(4.5 * len(cards), 3.9), layout="constrained")
    for axes, card in zip(figure.subplots(1, len(cards), squeeze=False)[0], cards, strict=True):
        draw(axes, [each for each in rows if each["card"] == card])
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=3,
        frameon=False,
    )
    figure.savefig(picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
