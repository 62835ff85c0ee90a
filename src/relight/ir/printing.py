"""A tape as text: one line for each value that comes from outside, and one for each call."""

import itertools
from collections.abc import Callable, Sequence

from relight.ir.layout import Layout
from relight.ir.records import Call, Geometry, Read


def format_tape(layout: Layout, modules: Sequence[str], fate: Callable[[int], str]) -> str:
    """`modules` made the calls, if that is known. `fate` says what happens to a value."""

    def name(value: int) -> str:
        return f"{'w' if value in layout.weights else 'v'}{value}"

    def declared(value: int) -> str:
        return f"{name(value)}:{_type(layout.geometries[value])}"

    def argument(read: Read) -> str:
        viewed = "" if read.view is None else f" as {_type(layout.geometry_of(read))}"
        return name(read.value) + viewed

    read = {each.value for call in layout.calls for each in call.reads}
    outside = sorted(read - layout.graph.producer.keys() - layout.weights)
    rows = [(declared(value), "", fate(value)) for value in outside]
    for call, module in itertools.zip_longest(layout.calls, modules, fillvalue=""):
        assert isinstance(call, Call)
        arguments = list(map(argument, call.reads))
        values = [make.value for make in call.makes]
        text = f"{' '.join(map(declared, values))} = {call.op.name}({', '.join(arguments)})"
        rows.append((text, str(module), ", ".join(map(fate, values))))
    left, middle = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    return "\n".join(f"{text:<{left}}  {module:<{middle}}  {end}" for text, module, end in rows)


def _type(geometry: Geometry) -> str:
    dtype = str(geometry.dtype).removeprefix("torch.").replace("float", "f").replace("int", "i")
    return f"{dtype}[{','.join(map(str, geometry.size))}]"
