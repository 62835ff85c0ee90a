"""Rules for Liger's Triton kernels, checked against the source of liger-kernel 0.8."""

from relight.ir.op import Kind
from relight.ir.rules import Rule, register_named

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
