"""What a call costs in time, from its FLOPs and the bytes that it moves."""

from typing import NamedTuple

import torch

from relight.ir.layout import Layout
from relight.ir.op import Kind
from relight.ir.records import RESULT, Call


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


def speeds_of(device_type: str) -> Speeds:
    return _CPU if device_type == "cpu" else _GPU


class Cost(NamedTuple):
    flops: float
    backward_flops: float
    seconds: float
    early_seconds: float  # if it stops as soon as it has saved its inputs


def price(layout: Layout, call: Call) -> Cost:
    op, sizes = call.op, layout.sizes
    inputs = list(map(layout.geometry_of, call.reads))
    results = [make for make in call.makes if make.origin is RESULT]
    first = (results or call.makes[-1:])[0].geometry
    try:
        count = op.flops([each.size for each in inputs], first.size) if op.flops else 0.0
    except (IndexError, ValueError):  # keywords or a wrapper's parts put its tensors out of order
        count = 0.0
    read = sum(min(layout.geometry_of(each).nbytes, sizes[each.value]) for each in call.reads)
    made = sum(sizes[make.value] for make in call.makes)
    copies = made - sum(sizes[make.value] for make in results)
    speeds = speeds_of(layout.device_type)
    if tiles := op.tiles:
        seconds = speeds.seconds(tiles.flops, tiles.moved_bytes, first.dtype)
        seconds += tiles.tiles * tiles.calls * speeds.per_call
        return Cost(tiles.flops, tiles.backward_flops, seconds, seconds)
    gradients = sum(r.requires_grad for r in call.reads) if op.gradients is None else op.gradients
    # Whatever is neither a product nor known to be simple usually takes a few passes.
    passes = 3 if op.kind is Kind.OTHER else 1
    efficiency = _ATTENTION_EFFICIENCY if op.kind is Kind.ATTENTION else 1
    return Cost(
        count,
        count * (2.5 if op.kind is Kind.ATTENTION else min(2, gradients)),
        speeds.seconds(count / efficiency, passes * (read + made), first.dtype),
        speeds.seconds(0, 3 * copies, first.dtype),
    )
