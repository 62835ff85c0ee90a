"""How many tiles a stretch takes, and what tiles would make of a block that ran without them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from relight.ir.layout import Layout
from relight.ir.op import Op, Tiles
from relight.ir.records import RESULT, Call
from relight.ir.trace import trace_of

_FEWEST_ROWS = 16  # in a tile: below that, reading the weights is all that a product does
_MOST_TILES = 64
_AMPLE_ROWS = 1024  # with these, a GPU's products run at nearly their full speed


def count(work_bytes: int, block_bytes: int, length: int, rows: int) -> int:
    """Enough that one tile takes no more than twice the block's input. Only shapes decide it.

    Where tiles stay long, it goes on to an eighth of that input.
    `length` is that of the tiled axis, and `rows` counts those of the whole batch.
    """
    tiles, most = 1, min(length, rows // _FEWEST_ROWS, _MOST_TILES)
    while work_bytes > 2 * tiles * block_bytes and 2 * tiles <= most:
        tiles *= 2
    while 8 * work_bytes > tiles * block_bytes and 2 * tiles <= min(length, rows // _AMPLE_ROWS):
        tiles *= 2
    return tiles


def as_if_tiled(layout: Layout, block_bytes: int) -> Layout:
    """For advice alone: each run of calls whose ops may be row-wise counts as one tiled call."""
    last_reader = {r.value: at for at, call in enumerate(layout.calls) for r in call.reads}
    last_reader |= dict.fromkeys(layout.graph.outputs, len(layout.calls))
    saved_by: dict[int, list[int]] = {}
    for calls_so_far, value in layout.graph.saves:
        saved_by.setdefault(calls_so_far - 1, []).append(value)
    calls, saves = list[Call](), list[tuple[int, int]]()
    for places in _runs(layout):
        call, saved = layout.calls[places[0]], saved_by.get(places[0], [])
        if len(places) > 1:
            own = [layout.calls[place] for place in places]
            made = {make.value: make for each in own for make in each.makes}
            reads = {r.value: r for each in own for r in each.reads if r.value not in made}
            used = [make for value, make in made.items() if last_reader.get(value, 0) > places[-1]]
            makes = [make._replace(origin=RESULT) for make in used or own[-1].makes]
            trained = [x for x in layout.weights & reads.keys() if reads[x].requires_grad]
            sums = sum(4 * layout.geometries[value].size.numel() for value in trained)
            op = Op("tiles", tiles=Tiles(1, scratch_bytes=2 * block_bytes, sum_bytes=sums))
            call, saved = Call(op, tuple(reads.values()), tuple(makes)), list(reads)
        calls.append(call)
        saves += [(len(calls), value) for value in saved]
    wiring = layout.trace.wiring._replace(calls=tuple(calls), saves=tuple(saves), nested=())
    return replace(layout, trace=trace_of(wiring))


def _runs(layout: Layout) -> Iterator[list[int]]:
    def may_be_row_wise(place: int) -> bool:
        rule = layout.calls[place].op.rows
        return rule is not None and rule.form.has_tiles

    for is_row_wise, group in groupby(range(len(layout.calls)), may_be_row_wise):
        places = list(group)
        yield from [places] if is_row_wise else ([place] for place in places)
