"""What one loop over rows computes, as plain data: calls over numbered slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from relight.ir.rowwise import Form
from relight.rows.operation import Operation
from relight.rows.pending import Value
from relight.rows.rows import Picked, Rows
from relight.values.kinds import Positional

Part = tuple[Value, Rows | Picked | None]  # None: every tile reads it whole, as a weight


class TileCall(NamedTuple):
    operation: Operation
    rows: Rows
    reads: tuple[Any, ...]  # parts, until they are numbered
    makes: tuple[Any, ...]

    @property
    def own_reads(self) -> tuple[Any, ...]:
        """Without the ends of a grouped product's groups, which differ from tile to tile."""
        return self.reads[:2] if self.operation.rule.form is Form.GROUPED else self.reads


def numbered(
    calls: Sequence[TileCall],
) -> tuple[list[Value], tuple[Any, ...], tuple[TileCall, ...]]:
    """The values that come from outside, their rows, and the calls. Those have the first slots."""
    made = dict.fromkeys(part for call in calls for part in call.makes)
    inputs = dict.fromkeys(part for call in calls for part in call.reads if part not in made)
    slot = {part: number for number, part in enumerate(inputs | made)}.__getitem__
    lines = [TileCall(*x[:2], (*map(slot, x.reads),), (*map(slot, x.makes),)) for x in calls]
    return [value for value, _ in inputs], tuple(rows for _, rows in inputs), tuple(lines)


@dataclass(frozen=True)
class Program:
    inputs: tuple[Rows | Picked | None, ...]
    lines: tuple[TileCall, ...]

    @property
    def output(self) -> int:
        return int(self.lines[-1].makes[-1])

    @property
    def output_rows(self) -> Rows:
        return self.lines[-1].rows

    @cached_property
    def is_raw(self) -> bool:
        return any(line.operation.rule.form is Form.KERNEL for line in self.lines)

    @cached_property
    def templates(self) -> list[Positional]:
        return [line.operation.for_tiles(line.rows) for line in self.lines]

    @cached_property
    def casts(self) -> dict[int, torch.dtype]:
        """The inputs that autocast would cast anew for each tile, and nothing else reads."""
        wanted: dict[int, set[torch.dtype]] = {}
        for operation, _, reads, _ in self.lines:
            is_product = operation.rule.form is Form.PRODUCT
            for slot, given in zip(reads, operation.inputs, strict=True):
                if slot < len(self.inputs) and self.inputs[slot] is None:
                    read_as = operation.results[0] if is_product else given
                    wanted.setdefault(slot, set()).add(read_as.dtype)
        return {slot: dtypes.pop() for slot, dtypes in wanted.items() if len(dtypes) == 1}

    @cached_property
    def frees(self) -> list[list[int]]:
        """For each line, the slots that no later one reads."""
        last = {slot: at for at, x in enumerate(self.lines) for slot in (*x.makes, *x.reads)}
        frees: list[list[int]] = [[] for _ in self.lines]
        for slot in last.keys() - {self.output}:
            frees[last[slot]].append(slot)
        return frees

    @cached_property
    def unread(self) -> frozenset[TileCall]:
        """The products on whose results no gradient depends, such as an MLP's last."""
        needed, unread = set[int](), []
        for line in reversed(self.lines):
            if not needed.isdisjoint(line.makes):
                needed.update(line.reads)
            elif line.operation.has_one_matrix:
                unread.append(line)
            needed.update(line.reads[place] for place in line.operation.read_by_backward())
        return frozenset(unread)

    def ranges(self, count: int) -> list[range]:
        length = self.output_rows.length
        size = -(-length // count)
        return [range(at, min(at + size, length)) for at in range(0, length, size)]
