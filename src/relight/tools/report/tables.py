"""The cells of the report's two tables: one folded by kind of block, and the whole one."""

from collections import Counter
from collections.abc import Iterable

from relight.sizes import format_size
from relight.tools.report.rows import Item, Row, fold_names
from relight.tools.report.text import printable

HEADERS = "Blocks", "Kept", "Replayed", "Pinned"
_MOST_LINES = 6


def folded_cells(rows: list[Row]) -> list[str]:
    """For blocks of one kind, whatever their plans. Sizes are sums."""
    names = [name for row in rows for name in row.blocks]
    kept, pinned, replayed, notes = Counter[str](), Counter[Item](), Counter[str](), Counter[str]()
    for row in rows:
        count = len(row.blocks)
        for item in row.kept:
            kept[_module(item)] += count * item.bytes
        for item in row.pinned:
            pinned[Item(item.module, item.call, item.reason)] += count * item.bytes
        replayed.update(dict.fromkeys(map(_part, row.replayed), count))
        notes.update(dict.fromkeys(row.notes, count))

    def in_some(counts: Counter[str]) -> list[str]:
        return [x if n == len(names) else f"{x} ({n} of {len(names)})" for x, n in counts.items()]

    columns = _kept(kept), in_some(replayed), [_pin(*each) for each in pinned.most_common()]
    return [_blocks(names, in_some(notes)), *(_cell(_shortened(each)) for each in columns)]


def whole_cells(row: Row) -> list[str]:
    """For blocks that had the same plan. Sizes are those of one."""
    kept: Counter[str] = Counter()
    for item in row.kept:
        kept[_module(item)] += item.bytes
    replayed: dict[str, list[str]] = {}
    for item in row.replayed:
        call = printable(item.call).replace("scaled_dot_product_", "")
        replayed.setdefault(_module(item), []).append(call)
    return [
        _blocks(row.blocks, row.notes),
        _cell(_kept(kept)),
        _cell(f"{name}: {', '.join(calls)}" for name, calls in replayed.items()),
        _cell(_pin(item, item.bytes) for item in row.pinned),
    ]


def _blocks(names: list[str], notes: list[str]) -> str:
    return "\n".join(map(printable, [fold_names(names) or "(the model)", *notes]))


def _kept(sizes: Counter[str]) -> list[str]:
    total = [f"{format_size(sizes.total())} in all"] * (len(sizes) > 1)
    return total + [f"{format_size(size)} {name}" for name, size in sizes.most_common()]


def _module(item: Item) -> str:
    return printable(item.module) or "(block)"


def _part(item: Item) -> str:
    return _module(item).partition(".")[0]


def _pin(item: Item, nbytes: int) -> str:
    place = f"{printable(item.module)} " if item.module else ""
    return f"{format_size(nbytes)} {place}{printable(item.call)}: {item.reason}"


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_LINES:
        return lines
    return [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1} more"]


def _cell(lines: Iterable[str]) -> str:
    return "\n".join(lines) or "nothing"
