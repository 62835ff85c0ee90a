"""The table of torch's ops: each name stands in one row, which holds all its facts.

An in-place call shares the row of its stem. An op with no row is replayed as `Kind.OTHER`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from relight.compat import private
from relight.ir import flops, indices, rules
from relight.ir.arguments import (
    always,
    casts_to_own_dtype,
    copies_to_host_unawaited,
    drops_in_cudnn,
    drops_nothing,
    indexes_plainly,
    is_contiguous,
    is_float32,
    moves_to_host_unawaited,
    needs_no_folding,
    spread_keywords,
    spread_list,
)
from relight.ir.op import Argument, Backward, Kind, Op
from relight.ir.rowwise import (
    ADDS,
    BY_RESULT,
    CAST,
    COPY,
    DIVIDES,
    EACH,
    PRODUCT,
    REDUCES,
    RESHAPE,
    SCALES,
    SUMS,
    VIEW,
    Form,
    Needs,
    RowRule,
)
from relight.ir.rules import Rule

COLLECTIVE = "other ranks would not replay this collective"
HANDED_OUT = "its memory was handed out"

_FIRST = Argument(0, "input"), Argument(0, "tensor")  # the latter in torch.nn.init
_STATISTICS = Argument(1, "running_mean"), Argument(2, "running_var")
_OUTPUTS = tuple(Argument(0, name) for name in ("tensor", "tensor_list", "output_tensor", "output"))
_ALIKE = "all_reduce", "all_gather", "all_to_all", "reduce_scatter", "broadcast", "shard_dim_all"
_rows: dict[str, Op] = {}


def _row(names: str, kind: Kind = Kind.OTHER, **facts: Any) -> None:
    for name in names.split():
        assert name not in _rows, name
        _rows[name] = Op(name, kind, **facts)


_passes = partial(_row, kind=Kind.PASS)
_pure = partial(_row, pure=True, draws=False, regular=True)
_pointwise = partial(_pure, kind=Kind.POINTWISE, ignores_grad=always)
_simple = partial(_pointwise, backward=Backward.SIMPLE)
_copies = partial(_pointwise, backward=Backward.PASSES_ON)
_product = partial(_pure, kind=Kind.PRODUCT, saves_first=True, autocasts=True, flops=flops.product)
_in_place = partial(_row, writes=_FIRST)
_pinned = partial(_row, kind=Kind.PINNED)

_passes(
    "__get__ __len__ __bool__ __int__ __float__ __index__ __hash__ __format__ __repr__ item tolist "
    "size dim ndimension numel nelement stride storage_offset element_size get_device "
    "is_contiguous is_floating_point is_complex untyped_storage const_data_ptr "
    "register_hook retain_grad view_as t expand expand_as swapaxes diagonal broadcast_to "
    "split_with_sizes _set_grad_enabled promote_types result_type"
)
_passes("view squeeze unsqueeze unflatten", rows=RESHAPE)
_passes("narrow select split chunk unbind transpose permute movedim", rows=VIEW)
_row("detach", Kind.ALIAS, rows=COPY)
_row("requires_grad_", Kind.ALIAS)

_copies("add __add__ __radd__", rows=ADDS)
_copies("clone", rows=COPY)
_copies("contiguous", converts=True, is_view=is_contiguous, rows=COPY)
_copies("reshape", converts=True, is_view=is_contiguous, rows=RESHAPE)
_pointwise("flatten", converts=True, is_view=is_contiguous, rows=RESHAPE)
_simple("mul __mul__", rows=SCALES)
_simple("__rmul__", rows=SCALES)
_simple("to", converts=True, is_view=casts_to_own_dtype, rows=CAST, lags=moves_to_host_unawaited)
_row("copy", lags=copies_to_host_unawaited)
_simple("float", converts=True, is_view=is_float32, rows=CAST)
_simple("neg", rows=ADDS)
_simple("exp tanh sigmoid relu", rows=BY_RESULT)
_pointwise("softmax", backward=Backward.SOFTMAX, rows=RowRule(Form.ALONG, Needs.RESULT))
_simple("log_softmax", rows=RowRule(Form.ALONG, Needs.RESULT))
_simple("sum", rows=SUMS)
_simple("silu", rows=EACH)
_simple("cat", spread=spread_list, rows=RowRule(Form.ALONG, Needs.NOTHING))
_row("concat", rows=RowRule(Form.ALONG, Needs.NOTHING))
_simple("layer_norm", spread=spread_keywords, rows=RowRule(Form.NORM))
_simple("__getitem__", is_view=indexes_plainly, rows=VIEW)
_pointwise("div __truediv__", backward=Backward.DIVIDES, rows=DIVIDES)
_pointwise("true_divide", rows=DIVIDES)
_pointwise("sub __sub__ __rsub__ rsub __neg__", rows=ADDS)
_pointwise("rsqrt sqrt reciprocal", rows=BY_RESULT)
_pointwise(
    "__rtruediv__ __rdiv__ clamp pow __pow__ __rpow__ log sin cos softplus square abs", rows=EACH
)
_pointwise("repeat")
_row("expm1", rows=BY_RESULT)
_row(
    "log1p log2 exp2 log_sigmoid logaddexp xlogy special_xlogy special_entr lerp maximum minimum "
    "clamp_min clamp_max clip nan_to_num erf relu6 leaky_relu elu selu celu mish hardswish "
    "hardsigmoid hardtanh addcmul gt ge lt le __gt__ __ge__ __lt__ __le__",
    rows=EACH,
)
_row(
    "kl_div mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits",
    rows=RowRule(Form.LOSS),
)
_pointwise("half bfloat16 type_as", converts=True, rows=CAST)
_pointwise("reshape_as", converts=True)
_pointwise("mean", rows=SUMS)
_pointwise("where masked_fill", rows=EACH)
_pointwise("stack", spread=spread_list, rows=RowRule(Form.STACKS, Needs.NOTHING))
_row("double type", rows=CAST)
_row("glu", rows=RowRule(Form.ALONG))
_row("logsumexp var std", rows=REDUCES)
_row("amax amin", rows=REDUCES, compares=True)
_row("norm", rows=REDUCES._replace(place=2), compares=True)
_row("normalize", rows=RowRule(Form.ALONG, place=2), compares=True)
_row(
    "aminmax max min median nanmedian linalg_norm linalg_vector_norm linalg_matrix_norm "
    "cdist pdist dist pairwise_distance segment_reduce",
    compares=True,
)
_row("gather", backward=Backward.SIMPLE, rows=RowRule(Form.PICKS))

# A backend switch or `requires_grad` may choose the kernel of these.
_pure("gelu", backward=Backward.SIMPLE, rows=EACH)
_pure("rms_norm", spread=spread_keywords, rows=RowRule(Form.NORM))
_pure("dropout", draws=True, draws_by_shard=True, is_view=drops_nothing, backward=Backward.SIMPLE)

_product("linear matmul __matmul__", ignores_grad=needs_no_folding, rows=PRODUCT)
_product("__rmatmul__", flops=flops.product_of_the_rest)
_product("mm bmm", ignores_grad=always, rows=PRODUCT)
_adds_a_product = partial(_product, ignores_grad=always, flops=flops.product_of_the_rest)
_adds_a_product("addmm", rows=PRODUCT._replace(place=2))
_adds_a_product("baddbmm")
_product(
    "_grouped_mm grouped_mm",
    raw=True,
    leaves_gaps=True,
    regular=False,
    saves_first=False,
    autocasts=False,
    rows=RowRule(Form.GROUPED, Needs.OTHER_FACTOR),
)
_row("einsum", Kind.PRODUCT, flops=flops.einsum, priced_by=flops.equation_of)
_row("mv dot vdot inner linalg_matmul _scaled_mm _int_mm", flops=flops.product)
_row("addmv", flops=flops.product_of_the_rest)
_row("addbmm", flops=flops.summed_products)
_row("tensordot", flops=flops.tensordot)
_row("bilinear", flops=flops.bilinear)
_row("multi_head_attention_forward", flops=flops.multi_head_attention)
_row("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", flops=flops.cell)
_convolution = partial(_row, kind=Kind.CONVOLUTION, flops=flops.convolution)
_convolution("convolution _convolution", priced_by=flops.transposition_of)
_convolution(
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    flops=partial(flops.convolution, transposed=True),
)
_product("conv1d conv2d conv3d", kind=Kind.CONVOLUTION, flops=flops.convolution)
_attention = partial(
    _pure,
    kind=Kind.ATTENTION,
    draws=True,
    flops=flops.attention,
    priced_by=flops.causality_of,
)
_attention("scaled_dot_product_attention", spread=spread_keywords)
_attention(
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_attention_math"
)

_row(
    "topk msort kthvalue multinomial nonzero argwhere unique "
    "unique_consecutive searchsorted bucketize",
    discrete=True,
)
_row("sort argsort", discrete=True, permutes=True)
_row("randperm", permutes=True)
_row("argmax argmin", discrete=True, rows=RowRule(Form.PICKS))
_row("dropout1d dropout2d dropout3d bernoulli normal uniform", draws_by_shard=True)
_row("rand_like randn_like randint_like", draws_by_shard=True)
_row(
    "empty empty_like empty_strided empty_permuted new new_empty new_empty_strided "
    "resize resize_as",
    leaves_gaps=True,
)

_row("round floor ceil trunc sign sgn", rounds=True)

_row("index_add scatter_add bincount cumsum", adds=always)
_row("index_reduce scatter_reduce", adds=always, compares=True)
_row("index_put", adds=indices.accumulates, names_twice=indices.of_index_put)
_row("put", adds=indices.accumulates, names_twice=indices.of_put)
_row("scatter", adds=indices.reduces, names_twice=indices.of_scatter)
_row("index_copy", names_twice=indices.of_index_copy, backward=Backward.SIMPLE)
for _axes in (1, 2, 3):
    _row(f"max_unpool{_axes}d", names_twice=partial(indices.of_unpooling, _axes))
_in_place("__setitem__", names_twice=indices.of_assignment)
_in_place("__iadd__", backward=Backward.PASSES_ON)
_in_place(
    "__isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__ "
    "__ixor__ __ilshift__ __irshift__"
)

# These write state that neither their name nor their schema admits to.
_row(
    "batch_norm instance_norm",
    writes=_STATISTICS,
    writes_if=lambda _, kwargs: kwargs.get("training", True),
)
_row(
    "embedding embedding_bag",
    writes=(Argument(1, "weight"),),
    writes_if=lambda _, kwargs: kwargs.get("max_norm") is not None,
)
_row("fused_moving_avg_obs_fake_quant", writes=tuple(map(Argument, range(3, 7))))

_pinned("numpy __array__ data_ptr __dlpack__ __set__", reason=HANDED_OUT)
_pinned("set_", reason="it was given another storage", writes=_FIRST)
_pinned("record_stream", reason="another stream uses it", writes=_FIRST)
_pinned("linalg_lstsq", reason="its default driver gives other bits on each run")
_row(
    "lstm gru rnn_tanh rnn_relu",
    reason="cuDNN keeps the state of its dropout to itself",
    pinned_if=drops_in_cudnn,
    flops=flops.recurrence,
)

# The cast of an argument that autocast would make within the call that follows.
AS_AUTOCAST = replace(_rows["to"], converts=False, is_view=None, lags=None)

_CORE_MODULES = ("torch._C", "torch._tensor", "torch.functional", "torch.nn.", "torch._lobpcg")
_DATA: Any = vars(private.TensorBase).get("data")

known: dict[Any, Op] = {}  # by the function


def describe(func: Callable[..., Any]) -> Op:
    if (op := known.get(func)) is not None:
        return op
    name = getattr(func, "__name__", type(func).__name__)
    module = getattr(func, "__module__", None) or ""
    is_method = hasattr(func, "__objclass__") or getattr(Tensor, name, None) is func
    if isinstance(func, private.OPERATOR_TYPES):
        op = _of_operator(func)
    elif name in ("backward", "grad") and module in ("torch.autograd", "torch._tensor"):
        op = Op(name, Kind.BACKWARD, "it comes from a backward inside the block")
    elif module.startswith("torch.distributed"):
        op = _of_collective(name, name, _OUTPUTS)
    elif func == _DATA.__set__:
        op = Op("data", Kind.REPOINT, "it was set as a tensor's data")
    elif func == _DATA.__get__:
        op = Op(name, Kind.ALIAS)
    elif module == "torch" or module.startswith(_CORE_MODULES) or is_method:
        op = _of_name(name)
    else:
        # Not remembered: it may be a closure that is made anew for every call.
        return Op(name, Kind.PINNED, "it is not one of torch's own functions")
    known[func] = op
    return op


def of_rule(name: str, rule: Rule, writes: Iterable[Argument]) -> Op:
    facts: dict[str, Any] = {"flops": rule.flops, "leaves_gaps": rule.leaves_gaps}
    if rule.kind is Kind.PRODUCT:
        facts["flops"] = rule.flops or flops.product
    elif rule.kind is Kind.ATTENTION:
        facts |= {"flops": rule.flops or flops.flash_attention, "priced_by": flops.causality_of}
    rows = None if (writes := tuple(writes)) else rows_by(rule)
    return Op(name, rule.kind, writes=writes, pure=True, raw=True, rows=rows, **facts)


def rows_by(rule: Rule) -> RowRule | None:
    if rule.writes or not rule.rows:
        return None
    return RowRule(Form.KERNEL, rows=rule.rows, is_product=rule.kind is Kind.PRODUCT)


def _of_operator(func: Any) -> Op:
    qualified = private.operator_name(func)
    namespace, name = qualified.split("::")
    writes = tuple(Argument(*each) for each in private.written_by_schema(func))
    if namespace in ("aten", "prims"):
        return _of_name(name, writes)
    if (rule := rules.for_operator(qualified)) is not None:
        return of_rule(qualified, rule, writes)
    if "c10d_functional" in namespace or namespace == "_dtensor":
        return _of_collective(qualified, name, writes)
    if "c10d" in namespace or namespace == "symm_mem":
        return Op(qualified, Kind.COLLECTIVE, COLLECTIVE)
    return Op(qualified, Kind.PINNED, "an operator with no rule", writes=writes, is_foreign=True)


def _of_collective(name: str, stem: str, writes: tuple[Argument, ...]) -> Op:
    """Describes a collective. It can be replayed if all ranks do alike in it."""
    if stem in ("wait_tensor", "_wrap_tensor_autograd"):
        return Op(name, Kind.ALIAS)
    on_tape = Op(name, writes=writes, pure=True, raw=True, draws=False)
    return Op(
        name, Kind.COLLECTIVE, COLLECTIVE, on_tape=on_tape if stem.startswith(_ALIKE) else None
    )


def _of_name(name: str, writes: tuple[Argument, ...] = ()) -> Op:
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _rows
    row = _rows.get(name.rstrip("_") if is_in_place else name)
    if row is None or (is_in_place and not row.kind.replayable):
        row = Op(name)
    if not (writes := writes or _FIRST * is_in_place) or not row.kind.replayable:
        return row
    unlike: dict[str, Any] = {
        "regular": False,
        "saves_first": False,
        "autocasts": False,
        "converts": False,
        "is_view": None,
        "spread": None,
    }
    return replace(row, name=name, writes=writes, writes_if=always, rows=None, **unlike)
