"""Rules for 4-bit and 8-bit layers, checked against bitsandbytes 0.50."""

from typing import Any

from relight.ir.op import Kind
from relight.ir.rules import Rule, register_named, register_operator


def _has_no_out(args: tuple[Any, ...]) -> bool:
    return len(args) == 5 and args[2] is None


def _is_frozen_int8(args: tuple[Any, ...]) -> bool:
    """With fp16 weights, forward quantises them again and rewrites the layer's state."""
    return _has_no_out(args) and not args[4].has_fp16_weights and args[4].CB is not None


def _forget_activation(ctx: Any) -> None:
    """8-bit layers hang their input on `ctx`, though only a weight's gradient would read it."""
    if ctx.needs_input_grad[1] or getattr(ctx, "is_empty", False):
        return
    if hasattr(ctx, "A"):
        ctx.A = None
    if hasattr(ctx, "tensors"):
        ctx.tensors = (None, None, None)


_4BIT = Rule(rows=(0,), has_fixed_objects=True, kind=Kind.PRODUCT, applies=_has_no_out)
register_named("bitsandbytes", "MatMul4Bit", _4BIT)
# These mix rows: an outlier in one decides how its column is multiplied in all.
for _name in ("MatMul8bitLt", "MatMul8bitFp"):
    _rule = Rule(kind=Kind.PRODUCT, applies=_is_frozen_int8, tidy=_forget_activation)
    register_named("bitsandbytes", _name, _rule)

# A 4-bit layer calls these directly when its input needs no gradient.
register_operator("bitsandbytes::gemm_4bit", Rule(rows=(0,), kind=Kind.PRODUCT))
register_operator("bitsandbytes::dequantize_4bit", Rule())
register_operator("bitsandbytes::dequantize_blockwise", Rule())
