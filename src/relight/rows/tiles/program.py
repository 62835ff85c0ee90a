"""A stretch's program with its memory, its number of tiles, and its cost on a tape."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from relight.cache import Cache
from relight.ir import ops
from relight.ir.op import Backward, Op, Tiles
from relight.ir.rowwise import Form, Needs
from relight.plan import tiles
from relight.rows.operation import Outline
from relight.rows.pending import Value
from relight.rows.program import Program, TileCall, numbered
from relight.rows.tiles.fusing import Fuser, fused
from relight.rows.tiles.stretches import Stretch


@dataclass(frozen=True)
class TileProgram(Program):
    block_bytes: int  # of the block's input
    fuser: Fuser | None

    @cached_property
    def fused(self) -> Program | None:
        return fused(self, self.count, self.fuser) if self.fuser else None

    @cached_property
    def outlines(self) -> dict[int, Outline]:
        found: dict[int, Outline] = {}
        for operation, _, reads, makes in self.lines:
            found.update(zip((*reads, *makes), operation.inputs + operation.results, strict=True))
        return found

    @cached_property
    def _with_rows(self) -> set[int]:
        return self.outlines.keys() - {at for at, rows in enumerate(self.inputs) if rows is None}

    @cached_property
    def _bases(self) -> dict[int, int]:
        """For each slot in memory of the stretch's own making, the slot that owns that memory."""
        bases: dict[int, int] = {}
        for operation, _, reads, makes in self.lines:
            if not operation.is_view:
                bases[makes[0]] = makes[0]
            elif reads[0] in bases:
                bases |= dict.fromkeys(makes, bases[reads[0]])
        return bases

    def _sizes(self, slots: set[int]) -> list[int]:
        owners = {self._bases[slot] for slot in slots if slot in self._bases}
        return [self.outlines[slot].nbytes for slot in owners]

    @cached_property
    def _savers(self) -> dict[int, int]:
        """For each slot of its own making that plain autograd holds: the first line to save it."""
        savers: dict[int, int] = {}
        for at, (operation, _, reads, makes) in enumerate(self.lines):
            slots = [reads[place] for place in operation.read_by_backward()]
            for slot in makes if slots and operation.rule.needs is Needs.RESULT else slots:
                if slot in self._bases:
                    savers.setdefault(self._bases[slot], at)
        return savers

    @cached_property
    def whole_bytes(self) -> int:
        """What its backward takes without tiles, besides its inputs."""
        size = {slot: outline.nbytes for slot, outline in self.outlines.items()}
        gradients, peak = {self.output: size[self.output]}, 0
        for at, (operation, _, reads, makes) in reversed(list(enumerate(self.lines))):
            if operation.is_view:
                continue
            trained = [x for x in reads if x in self._with_rows and self.outlines[x].requires_grad]
            new = {self._bases.get(slot, slot): size[slot] for slot in trained}
            held = sum(size[slot] for slot, saver in self._savers.items() if saver <= at)
            is_kernel = operation.rule.form is Form.KERNEL
            backward = None if is_kernel else ops.describe(operation.template.func).backward
            rise = 0 if backward is Backward.PASSES_ON else sum(size[slot] for slot in trained)
            if backward is Backward.SCRATCH and not operation.flops and trained:
                rise += 2 * size[makes[0]]
            peak = max(peak, held + sum(gradients.values()) + rise)
            gradients.pop(makes[0], None)
            gradients |= new
        return max(peak, 2 * max(self._sizes(set(self._bases))))

    @cached_property
    def _tile_bytes(self) -> int:
        """Of all tiles together. Each also copies its rows, and has gradients for them."""
        edges = [slot for slot in self._with_rows if slot < len(self.inputs) or slot == self.output]
        return self.whole_bytes + sum(self.outlines[slot].nbytes for slot in edges)

    @cached_property
    def count(self) -> int:
        rows = prod(self.outlines[self.output].size[:-1])
        return tiles.count(self._tile_bytes, self.block_bytes, self.output_rows.length, rows)

    @cached_property
    def _sum_bytes(self) -> int:
        """The float32 sums of the weights' gradients, and one tile's share of the largest."""
        whole = [self.outlines[slot] for slot, rows in enumerate(self.inputs) if rows is None]
        sizes = [4 * prod(each.size) for each in whole if each.requires_grad]
        return sum(sizes) + max(sizes, default=0)

    def saves_memory(self) -> bool:
        inner = sum(self._sizes(set(self._bases.values()) - {self.output}))
        price = 2 * self._sum_bytes + self.block_bytes // 2
        return self.count > 1 and min(inner, self.whole_bytes) > price

    @cached_property
    def op(self) -> Op:
        """How a tape sees it: as one call."""
        operations, count = [line.operation for line in self.lines], len(self.ranges(self.count))
        working = [each for each in operations if not each.is_view]
        products = [each for each in operations if each.flops]
        facts = Tiles(
            count,
            flops=sum(each.flops for each in products),
            backward_flops=sum(
                x.flops * each.requires_grad
                for x in products
                for each in x.inputs[x.factors[0] :][:2]
            ),
            repeated_flops=sum(x.operation.flops for x in self.lines if x not in self.unread),
            moved_bytes=sum(x.nbytes for each in working for x in each.inputs + each.results),
            calls=len(operations),
            scratch_bytes=self._tile_bytes // count,
            sum_bytes=self._sum_bytes,
            plain_bytes=sum(self._sizes(set(self._savers))),
            whole_bytes=self.whole_bytes,
        )
        gaps = any(each.rule.form is Form.GROUPED for each in operations)
        raw = gaps or self.is_raw or self.fused is not None
        return Op("tiles", pure=True, draws=False, raw=raw, leaves_gaps=gaps, tiles=facts)


_programs: Cache[TileProgram] = Cache(512)


def program_of(
    stretch: Stretch, block_bytes: int, fuser: Fuser | None
) -> tuple[TileProgram, list[Value]]:
    """With the values that it reads. Equal stretches share a program, and so tapes their plans."""
    calls = []
    for call in stretch.calls:
        rows = stretch.rows[call]
        reads = zip(call.reads, call.operation.rows_read(rows) or (), strict=True)
        calls.append(
            TileCall(call.operation, rows, (*reads,), (*[(x, rows) for x in call.results],))
        )
    values, inputs, lines = numbered(calls)
    program = TileProgram(inputs, lines, block_bytes, fuser)
    return _programs.get(program) or _programs.put(program, program), values
