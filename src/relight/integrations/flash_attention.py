"""Rules for flash-attention, checked against the source of its version 2 interface.

Forward writes no input, and draws its dropout from the device's default generator.
"""

from relight.ir.op import Kind
from relight.ir.rules import Rule, register_named

for _layout in ("", "QKVPacked", "KVPacked"):
    for _lengths in ("", "Varlen"):
        register_named("flash_attn", f"FlashAttn{_lengths}{_layout}Func", Rule(kind=Kind.ATTENTION))
