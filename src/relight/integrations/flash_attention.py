"""Rules for flash-attention, checked against the source of its version 2 interface.

Forward writes no input, and draws its dropout from the device's default generator.
"""

from functools import partial

from relight.ir import flops
from relight.ir.op import Kind
from relight.ir.rules import Rule, register_named

for _layout, _tensors in (("", 3), ("KVPacked", 2), ("QKVPacked", 1)):
    for _lengths in ("", "Varlen"):
        _flops = partial(flops.flash_attention, tensors=_tensors, varlen=bool(_lengths))
        _rule = Rule(kind=Kind.ATTENTION, flops=_flops)
        register_named("flash_attn", f"FlashAttn{_lengths}{_layout}Func", _rule)
