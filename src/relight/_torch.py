"""Every private torch name that relight uses, each with its reason."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce, wraps
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils._device
import torch.utils.checkpoint
import wrapt
from torch import Tensor
from torch.overrides import TorchFunctionMode

_torch: Any = torch
_C: Any = torch._C

missing: list[str] = []  # the names that this torch lacks, which fails the probes


def _find(name: str) -> Any:
    try:
        return reduce(getattr, name.split("."), torch)
    except AttributeError:
        missing.append(f"torch.{name}")
        return type(name, (), {})


# Copy-on-write storage guards a tensor for free, and is the only thing in torch that notices a
# write through a raw pointer: taking a mutable pointer ends the state.
lazy_clone: Callable[[Tensor], Tensor] = _find("_lazy_clone")
is_copy_on_write: Callable[[Tensor], bool] = _find("_C._is_cow_tensor")
data_address: Callable[[Tensor], int] = _find("_C._data_address")  # data_ptr() would end the state

# relight's own reads of a tensor must not reach a mode or a subclass.
without_torch_function = _find("_C.DisableTorchFunction")
without_subclasses = _find("_C.DisableTorchFunctionSubclass")
subclasses_enabled: Callable[[], bool] = _find("_C._is_torch_function_enabled")
without_dispatch_modes = _find("utils._python_dispatch._disable_current_modes")

# Calls made under these cannot be repeated.
dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack")
transforms_active: Callable[[], bool] = _find("_C._are_functorch_transforms_active")

# One call for all device types.
any_autocast: Callable[[], bool] = _find("_C._is_any_autocast_enabled")

# The public context manager costs three more Python calls, and hides whose hooks are on top.
push_saved_hooks = _find("_C._autograd._push_saved_tensors_default_hooks")
pop_saved_hooks = _find("_C._autograd._pop_saved_tensors_default_hooks")
saved_hooks_allowed: Callable[[], bool] = _find("_C._autograd._saved_tensors_hooks_is_enabled")

# Replayed tensors belong to one backward, and must go when it ends if the graph stays.
backward_id: Callable[[], int] = _find("_C._current_graph_task_id")
backward_keeps_graph: Callable[[], bool] = _find("_C._autograd._get_current_graph_task_keep_graph")
after_backward = _find("autograd.Variable._execution_engine.queue_callback")

OPERATOR_TYPES = (_find("_ops.OpOverload"), _find("_ops.OpOverloadPacket"))
TensorBase = _find("_C.TensorBase")
is_wrapper_subclass = _find("utils._python_dispatch.is_traceable_wrapper_subclass")
DispatchMode = _find("utils._python_dispatch.TorchDispatchMode")
tree_leaves = _find("utils._pytree.tree_leaves")
tree_map_only = _find("utils._pytree.tree_map_only")

# DeepSpeed replaces `F.linear` with a Function of its own, which a mode does not see.
native_linear = _find("_C._nn.linear")

Flag = tuple[Callable[[], Any], Callable[[Any], Any]]


def _flag(name: str, setter: str = "") -> Flag:
    return _find(f"_C._get_{name}"), _find(f"_C._set_{setter or name}")


def _precision(backend: str, op: str) -> Flag:
    read, write = _find("_C._get_fp32_precision_getter"), _find("_C._set_fp32_precision_setter")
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


_dispatch_key = _find("_C._dispatch_key_parse")
_OLD_VMAP = None if missing else _dispatch_key("VmapMode")
_without_transforms = _find("_functorch.pyfunctorch.temporarily_clear_interpreter_stack")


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
    harmless = own, torch.utils._device.DeviceContext
    modes = (_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack()))
    return not all(isinstance(mode, harmless) for mode in modes)


def _pop_modes() -> list[TorchFunctionMode]:
    return [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]


_set_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_Action = _find("_C._dynamo.eval_frame._FrameAction")


def hide_from_dynamo(*functions: Any) -> None:
    """Keep dynamo off these frames. `compiler.disable` would import it, and wrap each call."""
    for function in () if missing else functions:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))


def apply_function(cls: type, *args: Any, **kwargs: Any) -> Any:
    """`cls.apply`, past `intercept_functions`."""
    return _C._FunctionBase.__dict__["apply"].__get__(None, cls)(*args, **kwargs)


def intercept_functions(apply: Callable[..., Any], begins: Callable[[Any], None]) -> None:
    """Send `autograd.Function.apply` to `apply(cls, *args)`: modes do not see it.

    From torch 2.14 it is C++ throughout, so an alias that was bound earlier escapes. Every call
    makes a context, though, and `begins(ctx)` sees those.
    """
    module = _torch.autograd.function
    is_python = isinstance(vars(module.Function)["apply"], classmethod)
    (module._SingleLevelFunction if is_python else module.Function).apply = classmethod(apply)
    module.BackwardCFunction.__init__ = begins


def saved_tensors_of(ctx: Any) -> tuple[Tensor | None, ...]:
    """`ctx.saved_tensors`, for a class that overrides it."""
    saved: tuple[Tensor | None, ...] = _C._FunctionBase.saved_tensors.__get__(ctx)
    return saved


def intercept_storage_upkeep(
    before_resize: Callable[[torch.UntypedStorage], None],
    before_record: Callable[[torch.UntypedStorage], None],
) -> None:
    """Resizing corrupts a copy-on-write storage, and `record_stream` silently skips one."""
    resize, record = torch.UntypedStorage.resize_, Tensor.record_stream

    @wraps(resize)
    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        before_resize(storage)
        return resize(storage, size)

    @wraps(record)
    def record_stream(tensor: Tensor, stream: Any) -> None:
        with without_torch_function():
            if (
                type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
                and not tensor.is_sparse
            ):
                before_record(tensor.untyped_storage())
        record(tensor, stream)

    _torch.UntypedStorage.resize_, _torch.Tensor.record_stream = resize_, record_stream


class _Overlay(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, wrapped: Any, **names: Any) -> None:
        super().__init__(wrapped)
        self._self_names = names

    def __getattr__(self, name: str) -> Any:
        return self._self_names.get(name) or getattr(self.__wrapped__, name)


def hide_copy_on_write_from_kernels() -> None:
    """torch's kernels written in Python, such as RMSNorm's on an H100, decline such a tensor.

    Another kernel would run then, and round differently from plain training.
    """
    blind = _Overlay(torch, _C=_Overlay(_C, _is_cow_tensor=lambda _: False))
    for name, module in list(sys.modules.items()):
        if name.startswith("torch._native.ops.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = blind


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


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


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
