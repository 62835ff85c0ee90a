"""A block's whole forward, compiled once for all rungs. On a tape it is a single call.

It gives all that its backward needs. Those values reach memory anyway, so the tape can choose
afterwards which to keep, and can step down later like any other.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from relight.budget import rescue
from relight.compat import inductor, private
from relight.compat.private import data_address
from relight.compiled import nodes
from relight.compiled.nodes import Role, Unfit, op_of, role_of
from relight.compiled.outline import Outline
from relight.compiled.refill import Refills, Replay
from relight.ir import ops
from relight.ir.op import Op
from relight.ir.records import RESULT
from relight.plan.peaks import COMPILED_WORK
from relight.trace import foreign, recorder
from relight.trace.kernels import Kernel
from relight.trace.writer import NO_KEYWORDS, Writer
from relight.values import snapshots

_TRIFLE = 8  # times smaller than the block's input
# These take half the host's time that the operators do.
_BINDINGS: dict[Any, Any] = {
    getattr(torch.ops.aten, name).default: getattr(torch.Tensor, name)
    for name in ("view", "permute")
}
_NAME = "a compiled block"
# The audit is told of each result that has no gaps.
_WHOLE = Op(_NAME, pure=True, raw=True, leaves_gaps=True, gradients=0)


class Work(NamedTuple):
    """What a block's backward takes, and what compiling spares its forward, roughly."""

    nbytes: float = 0
    is_linear: bool = False  # in the batch's size. Attention that is written by hand is not
    fused_bytes: float = 0  # of the values that reach memory only in eager mode
    calls: int = 0  # that it would make eagerly
    input_bytes: int = 0  # of the call that it was traced on, if that is known


class Forward:
    def __init__(self, module: GraphModule, inputs: list[inductor.Input]) -> None:
        if any(each.is_written for each in inputs):
            raise Unfit("it writes to an argument, a buffer or a weight")
        given = module.graph.find_nodes(op="placeholder")
        self._with_views, results = _views_apart(module)
        whole, self._inputs = nodes.part_of(module, results, checks=True)
        if _count_of_draws(whole) != _count_of_draws(module):  # the compiler would leave those out
            raise Unfit("it draws random numbers that it does not use")
        trained = {node for node, each in zip(given, inputs, strict=True) if each.requires_grad}
        self._outline, self._kernel = Outline(module, results, trained), _kernel_to_check(module)
        self._sizes = list(map(given.index, nodes.sizes_in(module)))
        self._places = list(map(given.index, self._inputs))
        as_traced = inductor.evaluator([], [])
        nbytes = [as_traced(x.meta["val"].numel()) * x.meta["val"].itemsize for x in results]
        made = [x for x in module.graph.nodes if nodes.is_tensor(x) and role_of(x) is not Role.FREE]
        is_linear = all(inductor.is_linear(each.meta["val"].numel()) for each in made)
        spared = [x for x in made if role_of(x) is Role.FUSED and x not in results]
        inner = [
            x.meta["val"] for x in spared if inductor.ends_a_call(x) and not nodes.is_opaque(x)
        ]
        fused = sum(as_traced(each.numel()) * each.itemsize for each in inner)
        self.work = Work(sum(nbytes) + COMPILED_WORK * max(nbytes, default=0), is_linear, fused)
        self._code = inductor.compile_graph(whole)
        self._rescued = _WHOLE if _count_of_draws(whole) else Op(_NAME, draws=False)
        self._refills = None if self._kernel else Refills(module, self._inputs, results)

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        sizes = [arguments[place] for place in self._sizes]
        tensors = [arguments[place] for place in self._places]
        if (present := recorder.current.recorder) is not None:
            present.take_over()
            made = self._taped(present.writer, sizes, tuple(tensors))
        elif self._kernel is None:
            shared = [(x, data_address(x)) for x in tensors if private.is_copy_on_write(x)]
            made = rescue.call(self._rescued, partial(self._run, sizes), tensors)
            for tensor in [x for x, address in shared if address != data_address(x)]:
                snapshots.has_no_pointers(tensor.untyped_storage())
        else:
            made = self._run(sizes, *tensors)
        outputs: Sequence[Any] = self._with_views(made, *arguments)
        arguments.clear()
        return outputs

    def _run(self, sizes: list[Any], /, *tensors: Any) -> Sequence[Any]:
        return self._code([*sizes, *tensors])

    def _taped(self, writer: Writer, sizes: list[Any], tensors: tuple[Any, ...]) -> Any:
        tracker, run = writer.tracker, partial(self._run, sizes)
        if self._kernel is None:
            made = writer.call(_WHOLE, run, tensors, NO_KEYWORDS)
        else:
            made = foreign.call(writer, self._kernel, _WHOLE, run, tensors, NO_KEYWORDS)
        origins = [make.origin for call in tracker.calls for make in call.makes]
        if len(tracker.calls) != 1 or origins != [RESULT] * len(made):
            return made  # it is pinned, or is replayed as any other call is
        (real,), tape = tracker.calls, tracker.tape
        numbered = self._outline.numbered(
            self._inputs, real, len(tracker.sizes), len(tracker.views)
        )
        figures, known = self._outline.figures(sizes), len(tracker.sizes)
        tracker.calls, tracker.modules = [*numbered.calls], [*self._outline.modules]
        tracker.sizes += figures.sizes
        tracker.geometries += figures.geometries
        tracker.views += figures.views
        tracker.overwritten.update(range(known, len(tracker.sizes)))
        least = tracker.request.input_bytes / _TRIFLE  # a difference spreads to the large ones
        if tape.audit:
            for place in [each for each in numbered.audited if made[each].nbytes >= least]:
                tape.audit.note_value(real.makes[place].value, made[place])
        tracker.request.chains &= not real.op.wobbles  # as a trial may have found
        is_early = tracker.request.is_warming_up
        tape.compiled = Replay(real, numbered.values, sizes, self._refills, is_early)
        return made


def _count_of_draws(module: GraphModule) -> int:
    return sum(not nodes.is_opaque(each) and nodes.draws(each) for each in module.graph.nodes)


def _views_apart(module: GraphModule) -> tuple[Callable[..., Any], list[Node]]:
    """A function that makes its outputs from their bases and its inputs, and those bases.

    The compiler might copy a view, or not. This way each result is one whole storage.
    """
    graph, bases = Graph(), list[Node]()
    made = graph.placeholder("made")
    copies = {x: graph.placeholder(x.name) for x in module.graph.find_nodes(op="placeholder")}

    def copy(node: Node) -> Node:
        if node not in copies and role_of(node) is Role.FREE:
            copies[node] = graph.node_copy(node, copy)
            copies[node].target = _BINDINGS.get(node.target, node.target)
        elif node not in copies:
            copies[node] = graph.call_function(operator.getitem, (made, len(bases)))
            bases.append(node)
        return copies[node]

    copy(*module.graph.find_nodes(op="output"))
    return GraphModule(module, graph).forward, bases


def _kernel_to_check(module: GraphModule) -> Kernel | None:
    """Gives the kernel that replay must check, or None if the graph is proved to repeat."""
    wobbling, is_in_doubt, operators = set[Node](), False, list[str]()
    for node in [each for each in module.graph.nodes if role_of(each) is not Role.FREE]:
        wrapped = [x for x in (node.target, *node.args) if isinstance(x, private.OPERATOR_TYPES)]
        unknown = [x for x in wrapped if not ops.describe(x).kind.replayable]
        operators += map(private.operator_name, unknown)
        follows_sum = not wobbling.isdisjoint(map(nodes.base_of, node.all_input_nodes))
        if follows_sum or nodes.adds_in_any_order(node):
            wobbling.add(node)
        is_in_doubt |= follows_sum and (op_of(node).discrete or nodes.jumps(node))
        is_in_doubt |= nodes.may_write_twice(node) or op_of(node).pinned_if is not None
    if not (operators or is_in_doubt):
        return None
    return Kernel(_NAME, partial(_python_of, operators), __name__)


def _python_of(operators: list[str]) -> list[Any]:
    return [code for name in operators for code in private.custom_operator_kernels(name)]
