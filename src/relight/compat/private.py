"""Private names that are only read or called. One that this torch lacks fails the probes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode

T = TypeVar("T")

_torch: Any = torch
_C: Any = torch._C
_MOST_NODES_WALKED = 20_000

missing: list[str] = []  # the names that this torch lacks, which fails the probes


def find(name: str) -> Any:
    try:
        return reduce(getattr, name.split("."), torch)
    except AttributeError:
        missing.append(f"torch.{name}")
        return type(name, (), {})


# Copy-on-write storage guards a tensor for free, and is the only thing in torch that notices a
# write through a raw pointer: taking a mutable pointer ends the state.
lazy_clone: Callable[[Tensor], Tensor] = find("_lazy_clone")
is_copy_on_write: Callable[[Tensor], bool] = find("_C._is_cow_tensor")
data_address: Callable[[Tensor], int] = find("_C._data_address")  # data_ptr() would end the state

# Autograd makes tensors that read as zeros and have no memory, as for a missing tangent.
is_zero_tensor: Callable[[Tensor], bool] = find("Tensor._is_zerotensor")

# relight's own reads of a tensor must not reach a mode or a subclass.
without_torch_function = find("_C.DisableTorchFunction")
without_subclasses = find("_C.DisableTorchFunctionSubclass")
subclasses_enabled: Callable[[], bool] = find("_C._is_torch_function_enabled")
function_modes_enabled: Callable[[], bool] = find("_C._is_torch_function_mode_enabled")
without_transforms = find("_C._DisableFuncTorch")
without_dispatch_modes = find("utils._python_dispatch._disable_current_modes")

# Calls made under these cannot be repeated.
dispatch_modes: Callable[[], int] = find("_C._len_torch_dispatch_stack")
transforms_active: Callable[[], bool] = find("_C._are_functorch_transforms_active")

# A backward keeps the thread-local state that this begins with, so relight steps in around it.
find("autograd._engine_run_backward")

# One call for all device types.
any_autocast: Callable[[], bool] = find("_C._is_any_autocast_enabled")

# The public context manager costs three more Python calls, and hides whose hooks are on top.
push_saved_hooks = find("_C._autograd._push_saved_tensors_default_hooks")
pop_saved_hooks = find("_C._autograd._pop_saved_tensors_default_hooks")
saved_hooks_allowed: Callable[[], bool] = find("_C._autograd._saved_tensors_hooks_is_enabled")

# Replayed tensors belong to one backward, and must go when it ends if the graph stays.
backward_id: Callable[[], int] = find("_C._current_graph_task_id")
backward_keeps_graph: Callable[[], bool] = find("_C._autograd._get_current_graph_task_keep_graph")
after_backward = find("autograd.Variable._execution_engine.queue_callback")

OPERATOR_TYPES = (find("_ops.OpOverload"), find("_ops.OpOverloadPacket"))
CastNode = find("_C._functions.ToCopyBackward0")
TensorBase = find("_C.TensorBase")
is_wrapper_subclass = find("utils._python_dispatch.is_traceable_wrapper_subclass")
tree_leaves = find("utils._pytree.tree_leaves")
tree_map_only = find("utils._pytree.tree_map_only")

# Hooks for all modules can be registered in public, and listed only here.
has_global_module_hooks: Callable[[], Any] = find("nn.modules.module._has_any_global_hook")

# DeepSpeed replaces `F.linear` with a Function of its own, which a mode does not see.
native_linear = find("_C._nn.linear")


def cuda_stream_id() -> tuple[int, int]:
    """The current device and stream, without the cost of a `torch.cuda.Stream`."""
    device = _C._cuda_getDevice()
    return device, _C._cuda_getCurrentRawStream(device)


def use_cuda_stream(stream: Any, stack: ExitStack) -> None:
    """Switches to `stream` until `stack` closes, five times faster than `torch.cuda.stream`."""
    if stream.device_index != _C._cuda_getDevice():
        stack.enter_context(torch.cuda.stream(stream))
        return
    stack.callback(_C._cuda_setStream, *_C._cuda_getCurrentStream(stream.device_index))
    _C._cuda_setStream(stream.stream_id, stream.device_index, stream.device_type)


def cuda_segments(device: torch.device) -> list[tuple[int, int]]:
    """The address of each that the allocator has there, and the stream that it serves."""
    if torch.cuda.get_allocator_backend() != "native":  # CUDA's own pools keep streams in order
        return []
    own = [each for each in torch.cuda.memory_snapshot() if each["device"] == device.index]
    return sorted((each["address"], each["stream"]) for each in own)


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors use `storage`. Its Python object counts as one more, which is left out."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


storage_address: Callable[[Tensor], int] = find("_C._storage_address")  # raises if it has none


def is_held_by_cpp(tensor: Tensor) -> bool:
    """Whether anything but its Python object holds it: a view, a graph, or DLPack."""
    return bool(_torch.Tensor._use_count(tensor) > 1)


def storage_identity(owner: Tensor | torch.UntypedStorage) -> int:
    """Gives a storage's number. `untyped_storage()` would add a user to it for good."""
    return storage_address(owner) if isinstance(owner, Tensor) else int(owner._cdata)


# Autograd numbers the nodes that a thread makes.
next_node_number: Callable[[], int] = find("_C._autograd._get_sequence_nr")


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def gradient_dtype(node: Any) -> torch.dtype:
    """Of its first result in forward."""
    dtype: torch.dtype = node._input_metadata[0].dtype
    return dtype


# The pack and unpack hooks in force, if any.
top_saved_hooks: Callable[[], tuple[Callable[..., Any], Callable[..., Any]] | None] = partial(
    find("_C._autograd._top_saved_tensors_default_hooks"), True
)

_dispatch_key = find("_C._dispatch_key_parse")
_OLD_VMAP = None if missing else _dispatch_key("VmapMode")
_without_transforms = find("_functorch.pyfunctorch.temporarily_clear_interpreter_stack")


def batching_active() -> bool:
    """Whether backward runs under vmap, as for a vectorised Jacobian."""
    return transforms_active() or bool(_C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP))


@contextmanager
def without_batching() -> Iterator[None]:
    old_vmap = _C.DispatchKeySet(_OLD_VMAP)
    with _without_transforms(), _C._ExcludeDispatchKeyGuard(old_vmap):
        yield


def forward_mode_active() -> bool:
    """Tangents live beside a tensor's storage, where a tape does not see them."""
    return bool(_torch.autograd.forward_ad._current_level >= 0)


def written_by_schema(op: Any) -> tuple[tuple[int, str], ...]:
    """The place and name of each argument that some overload of a `torch.ops` operator writes."""
    schemas = op._schemas.values() if isinstance(op, OPERATOR_TYPES[1]) else [op._schema]
    return tuple(
        {
            (place, argument.name)
            for schema in schemas
            for place, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        }
    )


def is_collective(op: Any) -> bool:
    """Whether a `torch.ops` operator is one of torch's for several ranks, or names a group."""
    namespace = operator_name(op).partition("::")[0]
    schemas = op._schemas.values() if isinstance(op, OPERATOR_TYPES[1]) else [op._schema]
    names_group = any(each.name == "group_name" for one in schemas for each in one.arguments)
    return names_group or "c10d" in namespace or namespace == "symm_mem"


def as_operator(candidate: Any) -> Any:
    """The `torch.ops` operator that this is, or that `torch.library.custom_op` made for it."""
    operator = getattr(candidate, "_opoverload", candidate)
    return operator if isinstance(operator, OPERATOR_TYPES) else None


def operator_name(op: Any) -> str:
    """`namespace::name` of a `torch.ops` operator, without its overload."""
    return str(getattr(op, "overloadpacket", op)._qualified_op_name)


def coo_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Gives a sparse tensor's indices and values, even if it is not coalesced."""
    return sparse._indices(), sparse._values()


def flip_signs(tensor: Tensor, conj: bool, neg: bool) -> Tensor:
    """A view with these lazy bits turned over. Only `conj` has a public name."""
    tensor = tensor.conj() if conj else tensor
    return _torch._neg_view(tensor) if neg else tensor


def name_ragged_axis(parts: dict[str, Any], size: torch.Size) -> None:
    """Tells torch that a rebuilt jagged tensor has the same ragged axis as `size`."""
    for length in size:
        if isinstance(length, torch.SymInt) and length.node.is_nested_int():
            source = parts.get("_lengths", parts["_offsets"])
            _torch.nested._internal.nested_tensor._tensor_symint_registry[source] = length


def insert_innermost_mode(mode: TorchFunctionMode) -> None:
    """Put `mode` under all others, so that it sees the calls that they really make."""
    others = _pop_modes() if _C._len_torch_function_stack() else ()
    for each in (mode, *others):
        _C._push_on_torch_function_stack(each)


def insert_lasting_mode(mode: TorchFunctionMode) -> None:
    """Under all that a `with` will pop. The mode of the default device must stay the lowest."""
    others = _pop_modes()
    at = int(bool(others) and isinstance(others[0], torch.utils._device.DeviceContext))
    for each in (*others[:at], mode, *others[at:]):
        _C._push_on_torch_function_stack(each)


def remove_mode(mode: TorchFunctionMode) -> None:
    if _C._len_torch_function_stack() == 1 and _C._get_function_stack_at(0) is mode:
        _C._pop_torch_function_stack()
        return
    for each in _pop_modes():
        if each is not mode:
            _C._push_on_torch_function_stack(each)


def function_modes() -> list[TorchFunctionMode]:
    return [_C._get_function_stack_at(at) for at in range(_C._len_torch_function_stack())]


def set_function_modes(modes: list[TorchFunctionMode]) -> None:
    _pop_modes()
    for each in modes:
        _C._push_on_torch_function_stack(each)


def is_on_stack(innermost: TorchFunctionMode) -> bool:
    return bool(_C._len_torch_function_stack()) and _C._get_function_stack_at(0) is innermost


def foreign_modes(own: type) -> bool:
    """Whether any mode is active besides `own` and the one that sets the default device."""
    if dispatch_modes():
        return True
    if _C._len_torch_function_stack() == 1 and isinstance(_C._get_function_stack_at(0), own):
        return False
    harmless = own, torch.utils._device.DeviceContext
    return not all(isinstance(x, harmless) or is_transparent(x) for x in function_modes())


def is_transparent(mode: TorchFunctionMode) -> bool:
    """Whether it is one of ours that makes every call just as it is given."""
    return bool(getattr(type(mode), "is_transparent", False))


def has_subclass(types: tuple[type, ...]) -> bool:
    """Whether a tensor subclass is among the `types` that a mode is given."""
    return types.count(Tensor) < len(types)


def _pop_modes() -> list[TorchFunctionMode]:
    return [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]


_set_strategy = find("_C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = find("_C._dynamo.eval_frame._FrameExecStrategy")
_Action = find("_C._dynamo.eval_frame._FrameAction")


def hide_from_dynamo(*functions: Any) -> None:
    """Keep dynamo off these frames. `compiler.disable` would import it, and wrap each call."""
    for function in () if missing else functions:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))


def run_while_compiling(function: Callable[[], T]) -> Callable[[], T]:
    """Makes dynamo call `function` and not trace it, without importing dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def profiler_running() -> bool:
    return bool(_C._autograd._profiler_enabled())


def flash_attention_on_meta(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """Saves what a fused kernel saves. The public function takes the quadratic path on meta."""
    result: Tensor = _torch._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, causal
    )[0]
    return result


_NOTHING = torch.empty(0, device="cpu")


def version_counter(tensor: Tensor) -> Tensor:
    """A tensor that shares `tensor`'s version counter, and none of its memory."""
    counter = tensor.detach()
    if not tensor.is_meta:
        counter.data = _NOTHING
    return counter


def has_notes(tensor: Tensor) -> bool:
    """Whether anybody has hung attributes on it, besides the compiler's on its dynamic axes."""
    return any("dynamo" not in name for name in vars(tensor))


def nodes_behind(nodes: Iterable[Any], since: int = 0) -> Iterator[Any]:
    """Walks these nodes of a graph and all that backward reaches from them, down to that number."""
    seen: set[Any] = {None, *(waiting := list(dict.fromkeys(filter(None, nodes))))}
    while waiting:
        if (node := waiting.pop())._sequence_nr() >= since:
            yield node
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    waiting.append(following)


def nodes_of_backward(roots: Iterable[Any]) -> Iterator[Any]:
    """Walks the graph of a backward that starts from these tensors or edges."""
    return nodes_behind(x.grad_fn if isinstance(x, Tensor) else x.node for x in roots)


def saved_by_nodes(nodes: list[Any], since: int = 0) -> Iterator[tuple[Any, str, Any, Tensor]]:
    """What these nodes, and those before them from that number on, hold with no hooks.

    For each tensor: its node, its name there, autograd's record of it, and itself.
    """
    for node in islice(nodes_behind(nodes, since), _MOST_NODES_WALKED):
        for name in _saved_names(node.__class__):
            try:
                found = getattr(node, name)
            except RuntimeError:  # an earlier backward has freed them
                continue
            for record in found if type(found) is tuple else (found,):
                if isinstance(data := getattr(record, "data", None), Tensor):
                    yield node, name, record, data


def saved_on_the_way_to(tensors: list[Tensor], since: int = 0) -> list[Tensor]:
    """What the nodes from that number on hold for their backward. No unpack hook runs."""
    return [each[3] for each in saved_by_nodes([x.grad_fn for x in tensors], since)]


def are_as_saved(node: Any, name: str) -> bool:
    """Whether the tensors of that name are known to pass autograd's check of their versions."""
    found = getattr(node, name)
    if any(x.unpack_hook for x in (found if type(found) is tuple else (found,)) if x is not None):
        return False  # to look would run that hook
    try:
        getattr(node, "saved_tensors" if hasattr(node, "_forward_cls") else name[len("_raw") :])
    except RuntimeError:
        return False
    return True


def put_hooks_on(record: Any, handle: Any, unpack: Any) -> bool:
    """Makes autograd hold `handle` in place of a saved tensor, and ends its check of that."""
    # autograd keeps the first hook, which must not hold the handle longer than backward does.
    handles = [handle]
    try:
        record.register_hooks(lambda _: handles.pop(), unpack)
    except RuntimeError:  # it has hooks already
        return False
    return True


@cache
def _saved_names(node_type: object) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def custom_operator_kernels(name: str = "") -> list[Any]:
    """The Python behind one `torch.library.custom_op`, or all. Nothing else leads to it."""
    definitions = dict(getattr(_torch._library.custom_ops, "OPDEFS", {}))
    chosen = [each for key, each in definitions.items() if name in ("", key)]
    return [getattr(each, "_init_fn", None) for each in chosen]


def has_python_kernel(name: str) -> bool:
    """Whether `torch.library` was given one for this operator."""
    start = name.replace("::", "/")
    return any(key.startswith((f"{start}/", f"{start}.")) for key in _torch.library._impls)
