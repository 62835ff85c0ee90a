"""What a call costs in time, from its FLOPs and the bytes that it moves."""

from math import prod
from typing import NamedTuple

import torch

from relight.tape.layout import RESULT, Layout, Wiring
from relight.tape.ops import Kind


class Speeds(NamedTuple):
    """Only the ratios matter: they rank calls, and never reach the numbers of a model."""

    half_flops: float
    single_flops: float
    bandwidth: float
    per_call: float  # seconds of host time

    def seconds(self, flops: float, nbytes: float, dtype: torch.dtype) -> float:
        rate = self.half_flops if dtype.itemsize <= 2 else self.single_flops
        return flops / rate + nbytes / self.bandwidth + self.per_call


_CPU = Speeds(half_flops=1e11, single_flops=1e11, bandwidth=2e10, per_call=1e-5)
_GPU = Speeds(half_flops=4e14, single_flops=5e13, bandwidth=2e12, per_call=4e-6)
_ATTENTION_EFFICIENCY = 0.4  # its share of a matrix product's rate: softmax is not in its FLOPs

# The device that `relight plan` answers for.
stand_ins = {"meta": "cuda"}


def is_cpu(device_type: str) -> bool:
    return stand_ins.get(device_type, device_type) == "cpu"


def speeds_of(device_type: str) -> Speeds:
    return _CPU if is_cpu(device_type) else _GPU


class Cost(NamedTuple):
    flops: float
    backward_flops: float
    seconds: float
    early_seconds: float  # if it stops as soon as it has saved its inputs


def price(layout: Layout, wiring: Wiring) -> Cost:
    op, reads, makes = wiring
    inputs = [layout.geometry_of(read) for read in reads]
    results = [make[3] for make in makes if make[0] == RESULT] or [makes[-1][3]]
    flops = _flops(op.kind, op.name, [each[0] for each in inputs], results[0][0])
    read = sum(min(prod(size) * dtype.itemsize, layout.sizes[r[1]])
               for (size, _, _, dtype), r in zip(inputs, reads, strict=True))  # fmt: skip
    made = sum(layout.sizes[make[2]] for make in makes)
    copies = made - sum(layout.sizes[make[2]] for make in makes if make[0] == RESULT)
    speeds, dtype = speeds_of(layout.device_type), results[0][3]
    # Whatever is neither a product nor known to be simple usually takes a few passes.
    passes = 3 if op.kind is Kind.OTHER else 1
    efficiency = _ATTENTION_EFFICIENCY if op.kind is Kind.ATTENTION else 1
    return Cost(
        flops,
        flops * (2.5 if op.kind is Kind.ATTENTION else min(2, sum(read[3] for read in reads))),
        speeds.seconds(flops / efficiency, passes * (read + made), dtype),
        speeds.seconds(0, 3 * copies, dtype),
    )


def _flops(kind: Kind, name: str, inputs: list[torch.Size], result: torch.Size) -> float:
    if len(inputs) < 2:
        return 0.0
    if kind is Kind.PRODUCT:
        left = inputs[1] if name.startswith(("addmm", "baddbmm")) else inputs[0]
        return 2.0 * prod(result) * (left[-1] if left else 1)
    if kind is Kind.CONVOLUTION:
        return 2.0 * prod(result) * prod(inputs[1][1:])
    if kind is Kind.ATTENTION and len(inputs[1]) >= 3:
        keys = inputs[1][-2] if "scaled_dot_product" in name else inputs[1][-3]
        return 2.0 * prod(inputs[0]) * keys  # causal; full attention takes twice as many
    return 0.0
