"""Every private torch name that relight uses, each with its reason."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch import pyfunctorch
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _python_dispatch, _pytree

_torch: Any = torch
_C: Any = torch._C

# Copy-on-write storage guards a tensor for free, and is the only thing in torch that notices a
# write through a raw pointer: taking a mutable pointer ends the state.
lazy_clone: Callable[[Tensor], Tensor] = _torch._lazy_clone
is_copy_on_write: Callable[[Tensor], bool] = _C._is_cow_tensor
data_address: Callable[[Tensor], int] = _C._data_address  # data_ptr() would end the state

# relight's own reads of a tensor must not reach a mode or a subclass.
without_torch_function = _C.DisableTorchFunction
without_subclasses = _C.DisableTorchFunctionSubclass
subclasses_enabled: Callable[[], bool] = _C._is_torch_function_enabled
without_dispatch_modes = _python_dispatch._disable_current_modes

# Calls made under these cannot be repeated.
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active

# One call for all device types.
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled

# The public context manager costs three more Python calls, and hides whose hooks are on top.
push_saved_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks = _C._autograd._pop_saved_tensors_default_hooks
saved_hooks_allowed: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled

# Replayed tensors belong to one backward, and must go when it ends if the graph stays.
backward_id: Callable[[], int] = _C._current_graph_task_id
backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
after_backward = _torch.autograd.Variable._execution_engine.queue_callback

OPERATOR_TYPES = (_torch._ops.OpOverload, _torch._ops.OpOverloadPacket)
TensorBase = _C.TensorBase
is_wrapper_subclass: Callable[[Any], bool] = _python_dispatch.is_traceable_wrapper_subclass
DispatchMode = _python_dispatch.TorchDispatchMode
tree_leaves = _pytree.tree_leaves
tree_map_only: Any = _pytree.tree_map_only

Flag = tuple[Callable[[], Any], Callable[[Any], Any]]


def _flag(name: str, setter: str = "") -> Flag:
    return getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{setter or name}")


def _precision(backend: str, op: str) -> Flag:
    read, write = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    return partial(read, backend, op), partial(write, backend, op)


def _reduction(dtype: str) -> Flag:
    read, write = _flag(f"cublas_allow_{dtype}_reduced_precision_reduction")
    return read, lambda pair: write(*pair)


def _set_deterministic(state: tuple[bool, bool]) -> None:
    _C._set_deterministic_algorithms(state[0], warn_only=state[1])


# The switches that choose a kernel. The properties in torch.backends are too slow to read per call.
CPU_PRODUCT_FLAGS: tuple[Flag, ...] = (_precision("mkldnn", "matmul"), _flag("mkldnn_enabled"))
GPU_PRODUCT_FLAGS: tuple[Flag, ...] = ()
if torch.backends.cuda.is_built():
    GPU_PRODUCT_FLAGS = (
        _precision("cuda", "matmul"),
        _flag("cublas_allow_fp16_accumulation"),
        _reduction("fp16"),
        _reduction("bf16"),
    )
OTHER_FLAGS: tuple[Flag, ...] = (
    _flag("flash_sdp_enabled", "sdp_use_flash"),
    _flag("mem_efficient_sdp_enabled", "sdp_use_mem_efficient"),
    _flag("math_sdp_enabled", "sdp_use_math"),
    _flag("cudnn_sdp_enabled", "sdp_use_cudnn"),
    _flag("sdp_priority_order"),
    _flag("math_sdp_allow_fp16_bf16_reduction"),
    _flag("cudnn_enabled"),
    _flag("cudnn_benchmark"),
    _flag("cudnn_deterministic"),
    _flag("nnpack_enabled"),
    _precision("cuda", "conv"),
    _precision("cuda", "rnn"),
    _precision("mkldnn", "conv"),
    _precision("mkldnn", "rnn"),
    (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        _set_deterministic,
    ),
)


def cuda_stream_id() -> tuple[int, int]:
    """The current device and stream, without the cost of a `torch.cuda.Stream`."""
    device = _C._cuda_getDevice()
    return device, _C._cuda_getCurrentRawStream(device)


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors use `storage`. Its Python object counts as one more, which is left out."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def top_saved_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The pack and unpack hooks in force, if any."""
    hooks: tuple[Any, Any] | None = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks


_OLD_VMAP = _C._dispatch_key_parse("VmapMode")


def batching_active() -> bool:
    """Whether backward runs under vmap, as for a vectorised Jacobian."""
    return transforms_active() or bool(_C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP))


@contextmanager
def without_batching() -> Iterator[None]:
    old_vmap = _C.DispatchKeySet(_OLD_VMAP)
    with pyfunctorch.temporarily_clear_interpreter_stack(), _C._ExcludeDispatchKeyGuard(old_vmap):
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


def as_operator(candidate: Any) -> Any:
    """The `torch.ops` operator that this is, or that `torch.library.custom_op` made for it."""
    operator = getattr(candidate, "_opoverload", candidate)
    return operator if isinstance(operator, OPERATOR_TYPES) else None


def operator_name(op: Any) -> str:
    """`namespace::name` of a `torch.ops` operator, without its overload."""
    return str(getattr(op, "overloadpacket", op)._qualified_op_name)


def make_wrapper(cls: type, like: Tensor, shape: tuple[int, ...]) -> Any:
    """A tensor of class `cls` that has a shape and no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def insert_innermost_mode(mode: TorchFunctionMode) -> None:
    """Put `mode` under all others, so that it sees the calls that they really make."""
    others = _pop_modes()
    for each in (mode, *others):
        _C._push_on_torch_function_stack(each)


def remove_mode(mode: TorchFunctionMode) -> None:
    for each in _pop_modes():
        if each is not mode:
            _C._push_on_torch_function_stack(each)


def foreign_function_modes(own: type) -> bool:
    """Whether any mode is active besides `own` and the one that sets the default device."""
    harmless = own, _device.DeviceContext
    modes = (_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack()))
    return not all(isinstance(mode, harmless) for mode in modes)


def _pop_modes() -> list[TorchFunctionMode]:
    return [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]


def hide_from_dynamo(*functions: Any) -> None:
    """Keep dynamo off these frames. `compiler.disable` would import it, and wrap each call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def apply_function(cls: type, *args: Any, **kwargs: Any) -> Any:
    """`cls.apply`, past `intercept_functions`."""
    return _C._FunctionBase.__dict__["apply"].__get__(None, cls)(*args, **kwargs)


def intercept_functions(handler: Callable[..., Any]) -> None:
    """Send every `autograd.Function.apply` to `handler(cls, *args)`: modes do not see it."""
    _torch.autograd.function._SingleLevelFunction.apply = classmethod(handler)


def intercept_hook_bans(before: Callable[[], None], after: Callable[[], None]) -> None:
    """`torch.func.grad` refuses to start under saved-tensor hooks, so ours must step aside."""
    autograd = _C._autograd
    ban, lift = autograd._saved_tensors_hooks_disable, autograd._saved_tensors_hooks_enable

    def _saved_tensors_hooks_disable(*args: Any, **kwargs: Any) -> None:
        before()
        ban(*args, **kwargs)

    def _saved_tensors_hooks_enable() -> None:
        lift()
        after()

    autograd._saved_tensors_hooks_disable = _saved_tensors_hooks_disable
    autograd._saved_tensors_hooks_enable = _saved_tensors_hooks_enable


@contextmanager
def bare_modules(root: torch.nn.Module, weights: dict[int, Tensor]) -> Iterator[None]:
    """Run `root` without its module hooks, on stand-ins for weights, given by the weight's id.

    `functional_call` swaps weights too, but the hooks of a sharding engine would still gather.
    """
    originals = []
    for module in root.modules():
        own = {name: weights.get(id(p), p) for name, p in dict.items(module._parameters)}
        bare = {"_parameters": own, "_forward_hooks": {}, "_forward_pre_hooks": {}}
        originals.append((module, {name: vars(module)[name] for name in bare}))
        vars(module).update(bare)
    try:
        yield
    finally:
        for module, state in originals:
            vars(module).update(state)


@contextmanager
def watch_stock_checkpoints(bypass: bool) -> Iterator[list[None]]:
    """Gives a list with an item for each call of torch's checkpoint, and can make them plain calls.

    Callers bind `checkpoint` itself at import, so the two names that it looks up are replaced.
    """
    calls: list[None] = []
    stock: Any = torch.utils.checkpoint
    reentrant, other = stock.CheckpointFunction, stock._checkpoint_without_reentrant_generator

    def apply(function: Any, preserve: bool, *args: Any) -> Any:
        calls.append(None)
        return function(*args) if bypass else reentrant.apply(function, preserve, *args)

    def generator(*args: Any, **kwargs: Any) -> Any:
        calls.append(None)
        return (step for step in [None]) if bypass else other(*args, **kwargs)

    stock.CheckpointFunction = SimpleNamespace(apply=apply)
    stock._checkpoint_without_reentrant_generator = generator
    try:
        yield calls
    finally:
        stock.CheckpointFunction, stock._checkpoint_without_reentrant_generator = reentrant, other


def profiler_running() -> bool:
    return bool(_C._autograd._profiler_enabled())


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def accumulation_hooks(parameter: Tensor) -> dict[int, Any]:
    """The hooks that run once its gradient is in, such as an optimizer fused into backward."""
    return parameter._post_accumulate_grad_hooks or {}


def flash_attention_on_meta(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """Saves what a fused kernel saves. The public function takes the quadratic path on meta."""
    result: Tensor = _torch._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, causal
    )[0]
    return result


def shard_kind(module: torch.nn.Module) -> str:
    """ "own" if FSDP gathers `module`'s weights when it is called, "managed" if a parent does."""
    # A miss of `hasattr` on a module costs an exception, and this runs for every block.
    if hasattr(type(module), "_get_fsdp_state") or "_fsdp_wrapped_module" in module._modules:
        return "own"
    return "managed" if vars(module).get("_is_fsdp_managed_module") else ""


def own_parameters(module: torch.nn.Module) -> list[Tensor]:
    """`parameters(recurse=False)` goes through four generators, and this runs at every step."""
    return [each for each in module._parameters.values() if each is not None]


def running_modules() -> Iterator[torch.nn.Module]:
    """The modules being called on this thread, innermost first. Hooks would have to be added."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code is _MODULE_CALL:
            yield frame.f_locals["self"]


_MODULE_CALL = torch.nn.Module._call_impl.__code__

# DataParallel copies a module's attributes, and a wrapped forward must follow the copy.
REPLICATE = "_replicate_for_data_parallel"
