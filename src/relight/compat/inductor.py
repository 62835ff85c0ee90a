"""The private parts of torch's compiler. Importing this is slow, so only `compiled/` does."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
import torch._dynamo.exc as dynamo_errors
import torch._inductor.exc
import torch.fx.experimental._config
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import compile_fx, ir
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils.checkpoint import CheckpointPolicy

from relight.compat.launches import cast_together
from relight.compat.private import dispatch_modes, next_node_number, nodes_behind, tree_leaves

_torch: Any = torch
_compile_fx: Any = compile_fx
_MUST_SAVE = CheckpointPolicy.MUST_SAVE

Boxed = Callable[[list[Any]], Sequence[Any]]  # empties its list, so that it can free the tensors

# Raised before any of the function has run. dynamo wraps all a backend's errors but IndexError.
ERRORS = (dynamo_errors.TorchDynamoException, dynamo_errors.FailOnRecompileLimitHit, IndexError)
CodeError = torch._inductor.exc.InductorError  # one of those: it could not write or build code

_WATCHER = "_AnalyzeCustomOpInputOutputMode"
_KERNELS = "triton_kernel_wrapper_functional", "auto_functionalized", "flex_attention"
_TRACING = {
    # Without these guards, a block would run what was compiled for one with other hooks.
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "specialize_float": True,
    "suppress_errors": False,
    "optimize_ddp": False,  # it would split the graph, and a block ends often enough for overlap
    "recompile_limit": 256,  # all models share the code. Each has a limit of its own
}
_PARTITIONING = {
    "enable_autograd_cache": False,  # it holds only what Inductor has compiled whole
    "donated_buffer": False,  # backward must not overwrite what a tape keeps
    "force_non_lazy_backward_lowering": True,  # so that a failure comes while there is a way out
    "activation_memory_budget": 1.0,
    "backward_pass_autocast": "off",  # as in eager training, where backward is called outside it
    "recompute_views": True,  # free there, whereas forward would make each by a call of its own
    # Backward redoes all pointwise work, so that little more than products' results is saved.
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
    "ban_recompute_materialized_backward": False,
}
_LOWERING = {
    "emulate_precision_casts": True,  # or backward would redo in float32 what forward has rounded
    "fallback_random": True,  # dropout draws what it draws in eager mode
    "comprehensive_padding": False,  # each graph is compiled for the strides that were traced
    "layout_optimization": False,
    "triton.cudagraphs": False,  # a CUDA graph would hold memory that no plan can free
}


class Input(NamedTuple):
    requires_grad: bool
    is_written: bool


@contextmanager
def tracing_settings(fixes_ints: bool = False) -> Iterator[None]:
    # With duck sizing, a length that happens to equal the width would be tied to it.
    shapes = _torch.fx.experimental._config.patch(use_duck_shape=False)
    own = {"specialize_int": True} if fixes_ints else {}
    with _torch._dynamo.config.patch(_TRACING | own), shapes:
        yield


@contextmanager
def _lowering() -> Iterator[None]:
    """Inductor asks whether attention's length is a multiple of 8, and compiles for each answer.

    Its way for other lengths serves all, so that is taken unless the answer is always yes.
    """
    ask = ir.is_aligned_realized_tensor

    def is_always_aligned(*args: Any) -> bool:
        sizes = _torch._inductor.virtualized.V.graph.sizevars
        with mock.patch.object(sizes, "guard_or_false", sizes.statically_known_true):
            return ask(*args)

    aligned = mock.patch.object(ir, "is_aligned_realized_tensor", is_always_aligned)
    with _torch._inductor.config.patch(_LOWERING), aligned:
        yield


def compile_training(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    forward: Callable[[fx.GraphModule, list[Input]], Boxed],
    simplify: Callable[[fx.Graph], None],
    unrepeatable: Callable[[list[fx.Node], list[fx.Node], set[fx.Node]], Iterable[fx.Node]],
) -> Callable[..., Any]:
    """Inductor compiles the backward whole, and `forward` makes what it likes of the forward."""
    unused = _UnusedResults()
    constant_places = {
        place
        for place, each in enumerate(examples)
        if type(each) is torch.Tensor and not each.requires_grad
    }

    def partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        simplify(joint.graph)
        (output,) = joint.graph.find_nodes(op="output")
        outputs = tree_leaves(output.args)[: options["num_fwd_outputs"]]
        results = [each for each in outputs if isinstance(each, fx.Node)]
        constants = {
            node
            for node in joint.graph.find_nodes(op="placeholder")
            if getattr(node.meta["desc"], "idx", None) in constant_places
        }
        unused.descriptions = output.meta["desc"][: options["num_fwd_outputs"]]
        for node in unrepeatable(list(joint.graph.nodes), results, constants):
            node.meta["recompute"] = _MUST_SAVE
        # Not Inductor's own: it first rewrites the graph, erasing the copy of a buffer, and turning
        # attention by hand into a kernel whose gradient differs on a row that is masked throughout.
        halves = min_cut_rematerialization_partition(joint, inputs, "inductor", **options)
        for node in halves[1].graph.nodes:
            if node.op == "call_function" and node.meta.get("recompute") is _MUST_SAVE:
                raise RuntimeError(f"its backward would redo {node.target} on what may change")
        return halves

    def compile_forward(module: fx.GraphModule, _: Any) -> Any:
        metadata = _torch._guards.TracingContext.get().fw_metadata
        metadata.bw_donated_idxs = []  # left unset, it would forbid retain_graph=True
        infos = metadata.input_info
        inputs = [Input(i.requires_grad, i.mutates_data or i.mutates_metadata) for i in infos]
        boxed = _unwatched(forward(module, inputs))
        vars(boxed)["_boxed_call"] = True
        return boxed

    def compile_backward(module: fx.GraphModule, inputs: Any) -> Any:
        sources = unused.sources_in(module.graph)
        _prepare(module)
        compiled = _compile_fx.compile_fx_inner(module, inputs, is_backward=True)
        return unused.around(compiled, sources)

    with _torch._functorch.config.patch(_PARTITIONING), _lowering():
        backend: Any = aot_autograd(
            fw_compiler=compile_forward,
            bw_compiler=compile_backward,
            partition_fn=partition,
            decompositions=select_decomp_table(),
        )
        compiled: Callable[..., Any] = backend(graph, examples)
    return partial(unused.forward, compiled) if unused.matter else compiled


def _unwatched(forward: Boxed) -> Boxed:
    """Skips torch's check of a first run, under whose mode a tape would pin everything."""
    modes = _torch.utils._python_dispatch

    def run(arguments: list[Any]) -> Sequence[Any]:
        if dispatch_modes() and type(modes._get_current_dispatch_mode()).__name__ == _WATCHER:
            with modes._pop_mode_temporarily():
                return forward(arguments)
        return forward(arguments)

    return run


class _UnusedResults:
    """A compiled backward takes zeros for a result that no loss has used, and gives zeros.

    Eager training leaves `None` there, which weight decay and an optimizer's state can tell apart.
    """

    def __init__(self) -> None:
        self.descriptions: list[Any] = []  # of forward's results
        self.matter = False
        self._thread = threading.local()  # .used: the places of those that have a gradient

    def sources_in(self, backward: fx.Graph) -> list[frozenset[int]]:
        """For each gradient that it gives, the results that it follows from."""
        found: dict[Any, frozenset[int]] = {}
        for node in backward.nodes:
            result = getattr(node.meta.get("desc"), "output", None)
            is_given = node.op == "placeholder" and result in self.descriptions
            own = frozenset([self.descriptions.index(result)] if is_given else [])
            found[node] = own.union(*[found[each] for each in node.all_input_nodes])
        (output,) = backward.find_nodes(op="output")
        sources = [found.get(each, frozenset()) for each in output.args[0]]
        self.matter = len(frozenset().union(*sources)) > 1
        return sources

    def around(self, backward: Boxed, sources: list[frozenset[int]]) -> Boxed:
        def run(arguments: list[Any]) -> Sequence[Any]:
            used = vars(self._thread).pop("used", None)
            pairs = zip(backward(arguments), sources, strict=True)
            return [None if used and own and used.isdisjoint(own) else x for x, own in pairs]

        vars(run)["_boxed_call"] = True
        return run if self.matter else backward

    def forward(self, compiled: Callable[..., Any], *args: Any) -> Any:
        first, results = next_node_number(), compiled(*args)
        nodes = nodes_behind([getattr(x, "grad_fn", None) for x in tree_leaves(results)], first)
        if own := next((each for each in nodes if hasattr(each, "_forward_cls")), None):
            own.register_prehook(self._note_used)
        return results

    def _note_used(self, gradients: Sequence[Any]) -> None:
        self._thread.used = {place for place, each in enumerate(gradients) if each is not None}


def compile_graph(module: fx.GraphModule) -> Boxed:
    """A part of the forward that is being compiled. Its results have the strides of the trace."""
    _prepare(module)
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    context = _torch._guards.TracingContext.get()
    with mock.patch.object(context, "output_strides", None):  # those are the whole forward's
        compiled = _compile_fx.compile_fx_inner(module, examples)
    boxed: Boxed = getattr(compiled, "current_callable", compiled)  # a function, if it has no calls
    return boxed


class LateCompiler:
    """Compiles other parts of that forward later, as torch does a lazy backward.

    The guards of the block are settled by then, so it checks any new ones itself.
    """

    def __init__(self, sizes: list[fx.Node]) -> None:
        self._sizes, self._context = sizes, _torch._guards.TracingContext.get()
        self._guards: list[Any] = []
        self._last: tuple[Any, bool] = None, False

    def compile(self, module: fx.GraphModule) -> Boxed | None:
        """None if the compiler fails."""
        guards = self._context.fake_mode.shape_env.guards
        with (
            _torch._dynamo.convert_frame.compile_lock,
            _torch._guards.tracing(self._context),
            _torch._dynamo.utils.get_metrics_context(),
            _lowering(),
            _torch._C._DisableAutocast(),
        ):
            before = len(guards)
            try:
                return compile_graph(module)
            except ERRORS:
                return None
            finally:
                self._guards += [each.expr for each in guards[before:]]
                self._last = None, False

    def serves(self, sizes: Sequence[Any]) -> bool:
        if self._last[0] != sizes:
            symbols = _symbols(self._sizes, sizes)
            self._last = sizes, all(each.xreplace(symbols) is sympy.true for each in self._guards)
        return self._last[1]


def evaluator(inputs: list[fx.Node], sizes: Sequence[Any]) -> Callable[[Any], int]:
    """Gives the value of a traced size, where the graph's `inputs` are these numbers."""
    symbols, known = _symbols(inputs, sizes), dict[Any, int]()

    def evaluate(size: Any) -> int:
        if type(size) is int:
            return size
        if (found := known.get(formula := size.node.expr)) is None:
            value = sympy.sympify(formula.xreplace(symbols))
            found = known[formula] = int(value if value.is_number else size.node.hint)
        return found

    return evaluate


def is_linear(size: Any) -> bool:
    """Whether a traced size has no axis of the batch in it twice."""
    return type(size) is int or not size.node.expr.has(sympy.Pow)


def _symbols(inputs: list[fx.Node], sizes: Sequence[Any]) -> dict[Any, Any]:
    pairs = zip([each.meta["val"] for each in inputs], sizes, strict=True)
    return {x.node._expr: sympy.sympify(size) for x, size in pairs if hasattr(x, "node")}


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs what has been compiled for it, if the guards hold, and else the function itself."""
    known: Callable[..., Any] = _torch._dynamo.run(function)
    return known


def is_kernel(target: Any) -> bool:
    """Whether it wraps a Triton kernel, an operator that writes, or flex attention."""
    is_wrapper = isinstance(target, _torch._ops.HigherOrderOperator)
    return is_wrapper and target.name().startswith(_KERNELS)


def argument(node: fx.Node, name: str) -> Any:
    """Gives a node's argument by name, or None if its operator has no such argument."""
    target: Any = node.target
    for place, each in enumerate(target._schema.arguments):
        if each.name == name:
            given = node.args[place : place + 1]
            return given[0] if given else node.kwargs.get(name, each.default_value)
    return None


def _prepare(module: fx.GraphModule) -> None:
    """Merges its small casts, and makes Inductor keep the strides of its results."""
    cast_together(module)
    (output,) = module.graph.find_nodes(op="output")
    places = [place for place, each in enumerate(output.args[0]) if isinstance(each, fx.Node)]
    output.meta["user_visible_output_idxs"] = places
    _compile_fx.record_original_output_strides(module)


def was_traced_in_forward(node: fx.Node) -> bool:
    """Also if no result depends on it, as with what a Function works out for its backward."""
    return node.meta.get("partitioner_tag") == "is_forward"


def depends_on_data(node: fx.Node) -> bool:
    """Whether the shape or the number that it gives is known only once it has run."""
    return "val" in node.meta and bool(free_unbacked_symbols(node.meta["val"]))


def first_line_of(error: BaseException) -> str:
    cause = getattr(error, "inner_exception", error)
    return next(iter(str(cause).strip().splitlines()), type(cause).__name__)


def module_of(node: fx.Node) -> str:
    """Within the block. The tracer names modules by the way to them, from a `partial`."""
    ways = [way for way, _ in node.meta.get("nn_module_stack", {}).values()]
    paths = [path for way in ways if (path := way.partition(".args[0].")[2])]
    path = re.sub(r"\w+\.__self__", "", paths[-1]) if paths else ""  # a patched-in method's owner
    return ".".join(re.findall(r"\w+", path))


def ends_a_call(node: fx.Node) -> bool:
    """Whether its result leaves the call of torch's that it was made from, such as one `gelu`."""
    own = node.meta.get("source_fn_stack")
    return any(user.meta.get("source_fn_stack") != own for user in node.users)
