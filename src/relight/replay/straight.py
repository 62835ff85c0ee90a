"""Programs of a compiled block as straight code. Its calls need no autograd, and write nothing."""

from collections.abc import Callable, Sequence
from textwrap import indent
from typing import Any

from torch import Tensor

from relight.cache import Cache
from relight.compat import private
from relight.ir.graph import Program
from relight.ir.records import Call, Geometry
from relight.ir.trace import Trace
from relight.values.views import view

# Takes an invocation's place, its function and its arguments, and makes the call.
Drawing = Callable[..., Any]
# Turns a program's inputs into the values that are wanted, as `executor.run` does.
Straight = Callable[[dict[int, Tensor], Sequence[Any], Sequence[Geometry], Drawing], None]

_CACHED_CALLS = 10_000
_written: Cache[Straight] = Cache(_CACHED_CALLS)


def straight(trace: Trace, wanted: frozenset[int], kept: frozenset[int] = frozenset()) -> Straight:
    """The code holds no shape and no function, so it serves every run of the trace."""
    if (found := _written.get(key := (trace, wanted, kept))) is None:
        program = trace.graph.program(wanted, kept)
        code = _write(trace.wiring.calls, program, wanted - kept)
        found = _written.put(key, code, len(program.instructions) + 1)
    return found


def _write(calls: Sequence[Call], program: Program, wanted: frozenset[int]) -> Straight:
    body = [f"v{value} = values.pop({value})" for value in program.inputs]
    for place, stores, frees, _ in program.instructions:
        op, reads, makes = calls[place]
        body.append(f"_, func, args, kwargs, _, _, _ = calls[{place}]; args = args.copy()")
        for read in reads:
            source = f"v{read.value}"
            source = source if read.view is None else f"view({source}, views[{read.view}])"
            body.append(f"args[{read.place}] = {source}")
        call = f"drawing({place}, func, " if op.draws else "func("
        body.append(f"made = tensors({call}*args, **kwargs))")
        body += [f"v{each.value} = made[{each.place}]" for each in makes if each.value in stores]
        body.append(", ".join(["del made, args", *[f"v{value}" for value in frees]]))
    body += [f"values[{value}] = v{value}" for value in wanted]
    source = "def run(values, calls, views, drawing):\n" + indent("\n".join([*body, "pass"]), " ")
    scope: dict[str, Any] = {"view": view, "tensors": tensors_of}
    exec(compile(source, "<relight straight>", "exec"), scope)
    private.hide_from_dynamo(scope["run"])
    code: Straight = scope["run"]
    return code


def tensors_of(result: Any) -> Sequence[Tensor]:
    return (result,) if type(result) is Tensor else [x for x in result if type(x) is Tensor]
