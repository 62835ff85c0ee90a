"""From a step's log to one row for each group of blocks that are alike."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby

from relight.budget.log import BlockLog
from relight.ir.printing import format_tape
from relight.ir.records import Cause
from relight.plan.profile import profile_of
from relight.tools.report.text import printable


@dataclass(frozen=True)
class Item:
    module: str  # within the block
    call: str
    reason: str
    bytes: int = 0


@dataclass
class Row:
    """Figures are for one block of the group."""

    blocks: list[str]
    kept: list[Item] = field(default_factory=list)
    replayed: list[Item] = field(default_factory=list)
    pinned: list[Item] = field(default_factory=list)
    replayed_flops: float = 0.0
    notes: list[str] = field(default_factory=list)


def rows_of(entries: list[BlockLog]) -> list[Row]:
    rows: dict[object, Row] = {}
    for entry in entries:
        programs = tuple(program.instructions for program in entry.programs)
        key = (
            entry.layout,
            id(entry.modules),
            entry.kept,
            tuple(entry.pins),
            programs,
            tuple(_notes(entry)),
        )
        if key not in rows:
            rows[key] = _row(entry)
        rows[key].blocks.append(entry.name)
    return list(rows.values())


def kinds_of(entries: list[BlockLog]) -> list[list[Row]]:
    """The rows, by kind of block: those whose modules make the same calls."""
    kinds: dict[object, list[BlockLog]] = {}
    for entry in entries:
        calls = tuple(node.name for node in entry.layout.graph.nodes) if entry.layout else ()
        kinds.setdefault((calls, tuple(entry.modules)), []).append(entry)
    return [rows_of(alike) for alike in kinds.values()]


def _notes(entry: BlockLog) -> list[str]:
    notes = {
        entry.untaped: entry.untaped,
        "compiled": entry.layout and entry.layout.is_compiled,
        "tiled": entry.tiled(),
        "replayed in stages": entry.staged,
        "input dropped, and rebuilt by the block before": entry.input_dropped,
        "offloaded to the host": entry.offloaded_bytes,
    }
    return [note for note, applies in notes.items() if applies]


def _row(entry: BlockLog) -> Row:
    row = Row([], notes=_notes(entry))
    if (layout := entry.layout) is None:
        return row
    graph, profile = layout.graph, entry.profile()

    def where(call: int) -> tuple[str, str]:
        return entry.modules[call] if entry.modules else "", graph.nodes[call].name.strip("_")

    kept: Counter[tuple[str, str]] = Counter()
    for value in sorted(profile.wanted if entry.untaped else entry.kept):
        kept[where(graph.producer[value])] += profile.bytes_of([value])
    row.kept = [Item(*key, "the budget has room for it", size) for key, size in kept.items()]
    calls = sorted({each.call for program in entry.programs for each in program.instructions})
    why = "backward needs it, and other tensors save more time per byte"
    row.replayed = [Item(*key, why) for key in dict.fromkeys(map(where, calls))]
    pinned: Counter[Cause] = Counter()
    for cause, size in entry.pins:
        pinned[cause] += size
    row.pinned = [Item(*cause, size) for cause, size in pinned.items()]
    row.replayed_flops = profile.repeated_flops + sum(map(profile.flops_of, entry.programs))
    return row


def fold_names(names: list[str]) -> str:
    """layers.0, layers.1, layers.2 and layers.7 become layers.0-2, 7."""
    numbers: dict[str, list[int]] = {}
    for name in dict.fromkeys(names):
        match = re.fullmatch(r"(.*\.|)(0|[1-9][0-9]*)", name, re.DOTALL)
        numbers.setdefault(match[1] if match else name, []).extend([int(match[2])] if match else [])
    parts = []
    for stem, found in numbers.items():
        runs = [
            [number for _, number in run]
            for _, run in groupby(enumerate(sorted(found)), lambda pair: pair[1] - pair[0])
        ]
        parts.append(stem + ", ".join(f"{r[0]}-{r[-1]}" if r[1:] else f"{r[0]}" for r in runs))
    return "; ".join(parts)


def tape_of(entry: BlockLog) -> str:
    """One line for each call, with what happened to its results."""
    if (layout := entry.layout) is None:
        return f"{entry.name} has no tape: {entry.untaped}"
    kept = profile_of(layout).wanted if entry.untaped else entry.kept
    replayed = {value for program in entry.programs for value in program.made}

    def fate(value: int) -> str:
        if value not in layout.graph.producer:
            return "pinned"
        return "kept" if value in kept else "replayed" if value in replayed else "freed"

    return format_tape(layout, list(map(printable, entry.modules)), fate)
