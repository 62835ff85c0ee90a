"""What a tape needs to know about each torch function."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from relight import _torch
from relight.tape import rules
from relight.tape.arguments import Invocation, spread_keywords, spread_list

ViewTest = Callable[[tuple[Any, ...], dict[str, Any]], bool]
LayoutTest = Callable[[list[tuple[torch.Size, tuple[int, ...]]]], bool]  # of sizes and strides


class Kind(Enum):
    PASS = "makes no value and writes none"
    ALIAS = "gives a view that does not remember its base"
    REPOINT = "gives a tensor another storage"
    POINTWISE = "is priced in bytes, and no backend switch affects it"
    PRODUCT = "is a matrix product"
    ATTENTION = "is attention"
    CONVOLUTION = "is a convolution"
    OTHER = "is anything else that can be replayed"
    PINNED = "is never replayed"
    COLLECTIVE = "writes its arguments, perhaps later and from another thread"
    BACKWARD = "runs autograd"

    def __init__(self, _: str) -> None:
        self.replayable = self.name in ("POINTWISE", "PRODUCT", "ATTENTION", "CONVOLUTION", "OTHER")


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    name: str
    kind: Kind
    reason: str = ""  # why its results are pinned
    writes: tuple[tuple[int, str], ...] = ()  # place and name of arguments that it may write
    pure: bool = False  # writes nothing but `writes`, even if it takes a mutable pointer
    raw: bool = False  # takes mutable pointers to all that it reads
    draws: bool = True  # may move a generator
    saves_first: bool = False  # all that it saves is ready before its kernel runs
    races: ViewTest | None = None  # tells whether a GPU's threads may write one place at once
    discrete: bool = False  # a rounding difference could flip its result
    scriptable: bool = False  # pure, works in no place, and its constants decide whether it draws
    takes_masks: bool = False  # what a boolean argument holds never decides its result's shape
    spread: Callable[..., Invocation] | None = None  # makes all its tensors positional
    is_view: ViewTest | None = None  # tells from the arguments that it only gives a view
    leaves_gaps: bool = False  # may leave memory uninitialised
    # Tells from its inputs' layouts that `requires_grad` does not choose its kernel.
    ignores_grad: LayoutTest | None = None


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PASS = _names(
    "__get__ __len__ __bool__ __int__ __float__ __index__ __hash__ __format__ __repr__ item tolist "
    "size dim ndimension numel nelement stride storage_offset element_size get_device "
    "is_contiguous is_floating_point is_complex untyped_storage const_data_ptr requires_grad_ "
    "register_hook retain_grad view view_as transpose t permute expand expand_as unsqueeze squeeze "
    "unflatten narrow select split chunk unbind movedim swapaxes _set_grad_enabled"
)
_POINTWISE = _names(
    "add sub rsub mul div true_divide neg pow rsqrt sqrt exp log sin cos tanh sigmoid silu relu "
    "softplus square abs reciprocal clamp where masked_fill mean sum softmax log_softmax cat stack "
    "to type_as float half bfloat16 clone contiguous reshape flatten repeat __getitem__ "
    "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __rdiv__ "
    "__neg__ __pow__ __rpow__ layer_norm"
)
# A backend switch or `requires_grad` may choose the kernel of these.
_PURE = _names("gelu rms_norm dropout")
_PRODUCT = _names("linear matmul __matmul__ __rmatmul__ mm bmm addmm baddbmm")
_MASKED = _names("where masked_fill mul __mul__")
_GROUPED = _names("_grouped_mm grouped_mm")
_DISCRETE = _names(
    "topk argmax argmin sort argsort msort kthvalue multinomial nonzero argwhere unique "
    "unique_consecutive searchsorted bucketize"
)
_RACING = _names(
    "index_add index_reduce scatter_add scatter_reduce index_put put bincount histc cumsum "
    "index_copy max_unpool1d max_unpool2d max_unpool3d"
)
_RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
_GAPS = _names(
    "empty empty_like empty_strided empty_permuted new new_empty new_empty_strided resize resize_as"
)
_IN_PLACE = _names(
    "__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ "
    "__iand__ __ior__ __ixor__ __ilshift__ __irshift__"
)
# These write state that neither their name nor their schema admits to.
_HIDDEN_WRITES = {
    "batch_norm": ((1, "running_mean"), (2, "running_var")),
    "instance_norm": ((1, "running_mean"), (2, "running_var")),
    "fused_moving_avg_obs_fake_quant": tuple((place, "") for place in range(3, 7)),
}
_FIRST = ((0, "input"),)
_CORE_MODULES = ("torch._C", "torch._tensor", "torch.functional", "torch.nn.", "torch._lobpcg")
COLLECTIVE = "a collective is never replayed"
SHARDED_DRAWS = _names(
    "dropout dropout_ dropout1d dropout2d dropout3d bernoulli bernoulli_ rand_like randn_like "
    "randint_like normal normal_ uniform_"
)


def _casts_to_own_dtype(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (
        len(args) + len(kwargs) == 2
        and (args[-1] if not kwargs else kwargs.get("dtype")) is args[0].dtype
    )


def _indexes_plainly(args: tuple[Any, ...], _: dict[str, Any]) -> bool:
    index = args[1] if type(args[1]) is tuple else (args[1],)
    return args[0].layout is torch.strided and _BASIC_INDICES.issuperset(map(type, index))


def _is_contiguous(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return not kwargs and args[0].layout is torch.strided and bool(args[0].is_contiguous())


def _drops_nothing(_: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return kwargs.get("training") is False or (type(p := kwargs.get("p")) is float and p == 0)


def _always(*_: object) -> bool:
    return True


def _scatters_values(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """One scalar gives the same result in any order."""
    return isinstance(args[3] if len(args) > 3 else kwargs.get("src"), Tensor)


def _assigns_by_index(args: tuple[Any, ...], _: dict[str, Any]) -> bool:
    """Slices and masks name no place twice."""
    index = args[1] if type(args[1]) is tuple else (args[1],)
    masks = [each for each in index if isinstance(each, Tensor) and each.dtype is torch.bool]
    basic = [each for each in index if type(each) in _BASIC_INDICES]
    return isinstance(args[2], Tensor) and len(masks) + len(basic) < len(index)


def may_race(tensors: list[Tensor]) -> bool:
    return any(each.is_cuda for each in tensors) and not (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )


def _needs_no_folding(layouts: list[tuple[torch.Size, tuple[int, ...]]]) -> bool:
    """matmul copies a batch to make one product of it if, and only if, gradients are wanted."""
    if len(layouts) < 2:
        return False
    (size, stride), (other, _) = layouts[:2]
    if len(other) > 2:
        return size[:-2] == other[:-2]
    return len(size) > 1 and stride == tuple(prod(size[axis + 1 :]) for axis in range(len(size)))


_BASIC_INDICES = {int, slice, type(None), type(...)}
_VIEW_TESTS: dict[str, ViewTest] = {
    "to": _casts_to_own_dtype,
    "float": lambda args, kwargs: not kwargs and args[0].dtype is torch.float32,
    "dropout": _drops_nothing,
    "__getitem__": _indexes_plainly,
    **dict.fromkeys(("contiguous", "reshape", "flatten"), _is_contiguous),
}

_RACES: dict[str, ViewTest] = {
    **dict.fromkeys(_RACING, _always),
    "scatter": _scatters_values,
    "__setitem__": _assigns_by_index,
}
_SPREADS = {
    **dict.fromkeys(("cat", "stack"), spread_list),
    **dict.fromkeys(("layer_norm", "rms_norm", "scaled_dot_product_attention"), spread_keywords),
}
_FOLDING: dict[str, LayoutTest | None] = {
    **dict.fromkeys(("linear", "matmul", "__matmul__"), _needs_no_folding),
    "__rmatmul__": None,
}

known: dict[Any, Op] = {}
takes_pointers: set[Op] = set()  # pure calls that were seen to disarm what they read


def describe(func: Callable[..., Any]) -> Op:
    name = getattr(func, "__name__", type(func).__name__)
    module = getattr(func, "__module__", None) or ""
    owner = getattr(func, "__objclass__", None)
    if isinstance(func, _torch.OPERATOR_TYPES):
        op = _describe_operator(func)
    elif name in ("backward", "grad") and module in ("torch.autograd", "torch._tensor"):
        op = Op(name, Kind.BACKWARD, "it comes from a backward inside the block")
    elif module.startswith("torch.distributed"):
        op = Op(name, Kind.COLLECTIVE, COLLECTIVE)
    elif func == _DATA.__set__:
        op = Op("data", Kind.REPOINT, "it was set as a tensor's data")
    elif name == "detach" or func == _DATA.__get__:
        op = Op(name, Kind.ALIAS)
    elif module == "torch" or module.startswith(_CORE_MODULES) or owner or _is_method(func):
        op = _describe_core(name)
    else:
        # Not remembered: it may be a closure that is made anew for every call.
        return Op(name, Kind.PINNED, "it is not one of torch's own functions")
    known[func] = op
    return op


_DATA: Any = vars(_torch.TensorBase)["data"]


def _is_method(func: Any) -> bool:
    return getattr(Tensor, getattr(func, "__name__", ""), None) is func


def _describe_operator(func: Any) -> Op:
    qualified = _torch.operator_name(func)
    namespace, name = qualified.split("::")
    writes = _torch.written_by_schema(func)
    if namespace == "c10d":
        return Op(qualified, Kind.COLLECTIVE, COLLECTIVE)
    if namespace in ("aten", "prims"):
        return _describe_core(name, writes)
    rule = rules.for_operator(qualified)
    if rule is None:
        reason = COLLECTIVE if "c10d" in namespace else "a custom operator with no rule"
        return Op(qualified, Kind.PINNED, reason, writes)
    gaps = rule.leaves_gaps
    return Op(qualified, Kind[rule.cost], writes=writes, pure=True, raw=True, leaves_gaps=gaps)


def _describe_core(name: str, writes: tuple[tuple[int, str], ...] = ()) -> Op:
    if name in _PASS:
        return Op(name, Kind.PASS)
    in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    if in_place:
        writes = writes or _FIRST
    writes = writes or _HIDDEN_WRITES.get(name, ())
    stem = name if name.endswith("__") else name.rstrip("_")
    if stem in _DISCRETE:
        return Op(name, Kind.OTHER, writes=writes, discrete=True)
    if name in ("numpy", "__array__", "data_ptr", "__dlpack__", "__set__"):
        return Op(name, Kind.PINNED, "its memory was handed out")
    if name in _RECURRENT and torch.cuda.is_initialized():
        return Op(name, Kind.PINNED, "cuDNN keeps the state of its dropout to itself")
    if name == "set_":
        return Op(name, Kind.PINNED, "it was given another storage", _FIRST)
    if name == "record_stream":
        return Op(name, Kind.PINNED, "another stream uses it", _FIRST)
    if (op := _describe_pure(name, stem, writes)) is not None:
        return op
    if stem in _GROUPED:
        return Op(name, Kind.PRODUCT, pure=True, raw=True, draws=False, leaves_gaps=True)
    kind = Kind.PRODUCT if stem == "einsum" else Kind.OTHER
    return Op(name, kind, writes=writes, races=_RACES.get(stem), leaves_gaps=stem in _GAPS)


def _describe_pure(name: str, stem: str, writes: tuple[tuple[int, str], ...]) -> Op | None:
    pure = partial(
        Op,
        name,
        writes=writes,
        pure=True,
        draws=False,
        scriptable=not writes,
        is_view=_VIEW_TESTS.get(name),
        spread=_SPREADS.get(name),
    )
    if stem in _POINTWISE:
        return pure(Kind.POINTWISE, takes_masks=name in _MASKED, ignores_grad=_always)
    if stem in _PRODUCT:
        return pure(Kind.PRODUCT, saves_first=not writes, ignores_grad=_FOLDING.get(name, _always))
    if stem in ("conv1d", "conv2d", "conv3d"):
        return pure(Kind.CONVOLUTION, saves_first=True)
    if "scaled_dot_product" in stem:
        return pure(Kind.ATTENTION, draws=True, takes_masks=True)
    return pure(Kind.OTHER, draws=name == "dropout") if name in _PURE else None


def declared_writes(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that a call says it writes. Arming finds the rest, but only afterwards."""
    found = [args[place] if place < len(args) else kwargs.get(name) for place, name in op.writes]
    if op.name in ("batch_norm", "instance_norm") and not kwargs.get("training", True):
        found.clear()
    found.append(kwargs.get("out"))
    if kwargs.get("inplace"):
        found.append(args[0])
    if kwargs.get("max_norm") is not None:
        found.append(args[1])
    for item in found:
        for each in item if isinstance(item, list | tuple) else (item,):
            if isinstance(each, torch.Tensor):
                yield each
