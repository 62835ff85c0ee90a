"""Rules for Liger's Triton kernels, checked against the source of liger-kernel 0.8."""

import sys
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from relight.compat import patching, private
from relight.ir.op import Kind
from relight.ir.rules import Rule, register_named
from relight.model import compiling

# Several of these overwrite what they saved in backward, which replay is ordered for.
for _name, _rows in {
    "LigerRMSNormFunction": (0,),
    "LigerLayerNormFunction": (0,),
    "LigerSiLUMulFunction": (0, 1),
    "LigerGELUMulFunction": (0, 1),
    "LigerFusedAddRMSNormFunction": (),
    "LigerFusedGateUpSiLUMulFunction": (),
}.items():
    register_named("liger_kernel", _name, Rule(rows=_rows))

# The rotary kernels rotate query and key where they lie.
for _name in ("LigerRopeFunction", "LigerQwen2VLMRopeFunction"):
    register_named("liger_kernel", _name, Rule(writes=(0, 1)))

# Its forward sorts the tokens by expert in a fixed order, and its only atomic sums are of integers.
register_named("liger_kernel", "LigerFusedMoEFunction", Rule(kind=Kind.PRODUCT))


def _with_traceable_rope(run: Callable[[], Any]) -> Any:
    """Liger chooses its rotary kernel in a function that it hides from the compiler."""
    if hasattr(sys.modules.get(_ROPE), "dispatch"):
        _choose_while_compiling()
    return run()


@patching.once
def _choose_while_compiling() -> None:
    dispatch = sys.modules[_ROPE].dispatch
    resolve = sys.modules[dispatch.__module__].resolve_impl

    @private.run_while_compiling
    def is_triton() -> bool:
        return bool(resolve("rope").impl_name == "nvidia-triton")

    from liger_kernel.ops.backends._triton.rope import rope_triton

    def traceable(name: str, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and is_triton():
            return rope_triton(*args, **kwargs)
        return dispatch(name, *args, **kwargs)

    patching.replace(sys.modules[_ROPE], "dispatch", traceable)


_ROPE = "liger_kernel.transformers.rope"
compiling.surroundings.append(_with_traceable_rope)
