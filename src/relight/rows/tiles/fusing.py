"""With `compile=True`, the calls between a tile's products become one line, which is compiled."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

from relight.ir.rowwise import EACH, PRODUCTS, Form
from relight.rows.operation import Hole, Template
from relight.rows.program import Program, TileCall


class Fuser(NamedTuple):
    compile: Callable[[Hashable, Any, tuple[int, ...]], Callable[..., Any]]
    least_bytes: float  # that fusing must spare a tile, to pay for the call of compiled code


# A view's constants may hold the length, and would make each one compile anew.
_ALONE = *PRODUCTS, Form.KERNEL, Form.VIEW, Form.RESHAPE


@dataclass(frozen=True)
class _Fused(Program):
    unread: frozenset[TileCall] = frozenset()  # as before: one line would seem to read all
    is_raw: bool = True


def fused(program: Program, count: int, fuser: Fuser) -> Program | None:
    def group_of(line: TileCall) -> object:
        return line if line.operation.rule.form in _ALONE else line.operation.settings

    lines = list[TileCall]()
    for run in [[*each] for _, each in groupby(program.lines, group_of)]:
        made = [line.makes[0] for line in run]
        reads = [*{slot: None for line in run for slot in line.reads if slot not in made}]
        others = {slot for line in program.lines if line not in run for slot in line.reads}
        makes = [slot for slot in made if slot in others or slot == program.output]
        inner = [line.operation.results[0] for line in run if line.makes[0] not in makes]
        if 2 * sum(each.nbytes for each in inner) > count * fuser.least_bytes:
            own = [*reads, *made].index
            calls = [(line.operation.template, (*map(own, line.reads),)) for line in run]
            key = repr((calls, run[0].operation.settings))
            function = fuser.compile(key, calls, (*map(own, makes),))
            template = Template(function, (*map(Hole, range(len(reads))),), {})
            operation = replace(run[-1].operation, rule=EACH, template=template)
            run = [TileCall(operation, run[-1].rows, (*reads,), (*makes,))]
        lines += run
    is_same = len(lines) == len(program.lines)
    return None if is_same else _Fused(program.inputs, (*lines,), program.unread)
