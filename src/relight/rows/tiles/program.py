"""A stretch's program with its memory and its cost, for any number of tiles."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

from relight.ir import ops
from relight.ir.op import Backward, Op, Summary
from relight.ir.rowwise import Form, Needs
from relight.plan.peaks import COMPILED_WORK
from relight.rows.operation import Outline
from relight.rows.pending import Pending, Value
from relight.rows.program import Program, TileCall, numbered
from relight.rows.rows import Rows
from relight.values.kinds import Positional


@dataclass(frozen=True)
class TileProgram(Program):
    @cached_property
    def to_compile(self) -> tuple[Hashable, list[tuple[Positional, tuple[int, ...]]]] | None:
        """Its calls, and a key that is the same at every length. None if their settings differ."""
        calls = list(zip(self.templates, [line.own_reads for line in self.lines], strict=True))
        settings = {repr(line.operation.settings) for line in self.lines}
        return (repr((calls, settings)), calls) if len(settings) == 1 else None

    @property
    def rows(self) -> int:
        return prod(self.outlines[self.output].size[:-1])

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
    def edge_bytes(self) -> int:
        """Gives the bytes of the inputs that have rows, and of the output."""
        edges = [slot for slot in self._with_rows if slot < len(self.inputs) or slot == self.output]
        return sum(self.outlines[slot].nbytes for slot in edges)

    @cached_property
    def inner_bytes(self) -> int:
        """Gives the bytes of the values that tiles never hold in full."""
        return sum(self._sizes(set(self._bases.values()) - {self.output}))

    @cached_property
    def facts(self) -> Summary:
        """Sums up the stretch as one eager tile, which copies its rows and has their gradients."""
        operations = [line.operation for line in self.lines]
        working = [each for each in operations if not each.is_view]
        products = [each for each in operations if each.flops]
        whole = [self.outlines[slot] for slot, rows in enumerate(self.inputs) if rows is None]
        sums = [4 * prod(each.size) for each in whole if each.requires_grad]
        moved = sum(x.nbytes for each in working for x in each.inputs + each.results)
        return Summary(
            1,
            flops=sum(each.flops for each in products),
            backward_flops=sum(
                x.flops * each.requires_grad
                for x in products
                for each in x.inputs[x.factors[0] :][:2]
            ),
            repeated_flops=sum(x.operation.flops for x in self.lines if x not in self.unread),
            moved_bytes=moved,
            eager_bytes=sum(
                x.nbytes for each in working if not each.flops for x in each.inputs + each.results
            ),
            calls=len(operations),
            scratch_bytes=self.whole_bytes + self.edge_bytes,
            sum_bytes=sum(sums) + max(sums, default=0),
            plain_bytes=sum(self._sizes(set(self._savers))),
            whole_bytes=self.whole_bytes,
        )

    @cached_property
    def compiled_facts(self) -> Summary:
        """Sums up the stretch as one compiled tile, where only products' tensors reach memory."""
        made = [x.operation.results[0].nbytes for x in self.lines if x.operation.flops]
        scratch = sum(made) + COMPILED_WORK * max(made, default=0) + 2 * self.edge_bytes
        moved = 3 * (sum(made) + self.edge_bytes)
        return self.facts._replace(scratch_bytes=scratch, moved_bytes=moved, calls=len(made) + 8)


@lru_cache(maxsize=512)  # traces compare ops by identity
def op_for(program: TileProgram, count: int, is_compiled: bool) -> Op:
    """How a tape sees a stretch: as one call."""
    facts = program.compiled_facts if is_compiled else program.facts
    count = len(program.ranges(count))
    facts = facts._replace(rounds=count, scratch_bytes=facts.scratch_bytes // count)
    gaps = any(line.operation.rule.form is Form.GROUPED for line in program.lines)
    raw = gaps or program.is_raw or is_compiled
    return Op("tiles", pure=True, draws=False, raw=raw, leaves_gaps=gaps, summary=facts)


_shared = lru_cache(maxsize=512)(TileProgram)  # so that each works out its figures once


def program_of(calls: list[Pending], rows: dict[Pending, Rows]) -> tuple[TileProgram, list[Value]]:
    """Gives the program that makes these `rows` of each call, and the values that it reads."""
    lines = []
    for call in calls:
        reads = zip(call.reads, call.operation.rows_read(rows[call]) or (), strict=True)
        makes = [(each, rows[call]) for each in call.results]
        lines.append(TileCall(call.operation, rows[call], (*reads,), (*makes,)))
    values, inputs, numbered_lines = numbered(lines)
    return _shared(inputs, numbered_lines), values
