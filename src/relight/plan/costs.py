"""What a call costs in time, from its FLOPs and the bytes that it moves."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from relight.ir.graph import Program
from relight.ir.layout import Layout
from relight.ir.op import Kind
from relight.ir.records import RESULT, Call, Geometry


class Speeds(NamedTuple):
    """Rough ones: they rank calls, and say which calls of a tile are worth compiling."""

    half_flops: float
    single_flops: float
    bandwidth: float
    per_call: float  # seconds of host time
    runs_ahead: bool  # the host does not wait for each kernel

    def taping_seconds(self, calls: int, forward_kernel_seconds: float) -> float:
        """What a tape adds to a step. A busy device hides it, if the host runs ahead."""
        host = calls * self.per_call
        if not self.runs_ahead:
            return _TAPING * host
        idle = (_PLAIN_STEP + _TAPING) * host - 3 * forward_kernel_seconds
        return min(_TAPING * host, max(idle, 0.0))

    def seconds(self, flops: float, nbytes: float, dtype: torch.dtype) -> float:
        rate = self.half_flops if dtype.itemsize <= 2 else self.single_flops
        return flops / rate + nbytes / self.bandwidth + self.per_call


_CPU = Speeds(half_flops=1e11, single_flops=1e11, bandwidth=2e10, per_call=1e-5, runs_ahead=False)
_GPU = Speeds(half_flops=4e14, single_flops=5e13, bandwidth=2e12, per_call=4e-6, runs_ahead=True)
_TAPING, _PLAIN_STEP = 4.0, 4.5  # host time for a call, in that of replaying it
_FOREIGN_PASSES = 10  # somebody has written a kernel for it, and its check comes on top
_ATTENTION_EFFICIENCY = 0.4  # its share of a matrix product's rate: softmax is not in its FLOPs


def speeds_of(device_type: str) -> Speeds:
    return _CPU if device_type == "cpu" else _GPU


class Cost(NamedTuple):
    seconds: float
    early_seconds: float  # if it stops as soon as it has saved its inputs


class Duration(NamedTuple):
    """Seconds, of which only the kernels' grow with the batch."""

    host: float
    kernels: float


def seconds_of(program: Program, costs: Sequence[Cost]) -> float:
    return sum(
        costs[each.call].early_seconds if each.stops_early else costs[each.call].seconds
        for each in program.instructions
    )


def duration_of(layout: Layout, program: Program, costs: Sequence[Cost]) -> Duration:
    host = len(program.instructions) * speeds_of(layout.device_type).per_call
    return Duration(host, seconds_of(program, costs) - host)


def _first_result(layout: Layout, call: Call) -> Geometry:
    make = next((each for each in call.makes if each.origin is RESULT), call.makes[-1])
    return layout.geometries[make.value]


def flops_in(layout: Layout, call: Call) -> tuple[float, float]:
    """In its forward, and in its backward."""
    op = call.op
    if op.tiles:
        return op.tiles.flops, op.tiles.backward_flops
    if op.flops is None:
        return 0.0, 0.0
    try:
        inputs = [layout.geometry_of(read).size for read in call.reads]
        count = op.flops(inputs, _first_result(layout, call).size)
    except (IndexError, ValueError):  # keywords or a wrapper's parts put its tensors out of order
        return 0.0, 0.0
    gradients = sum(r.requires_grad for r in call.reads) if op.gradients is None else op.gradients
    return count, count * (2.5 if op.kind is Kind.ATTENTION else min(2, gradients))


def price(layout: Layout, call: Call) -> Cost:
    op, sizes, speeds = call.op, layout.sizes, speeds_of(layout.device_type)
    (count, _), dtype = flops_in(layout, call), _first_result(layout, call).dtype
    if tiles := op.tiles:
        seconds = speeds.seconds(count, tiles.moved_bytes, dtype)
        seconds += tiles.tiles * tiles.calls * speeds.per_call
        return Cost(seconds, seconds)
    read = sum(min(layout.geometry_of(each).nbytes, sizes[each.value]) for each in call.reads)
    made = sum(sizes[make.value] for make in call.makes)
    copies = sum(sizes[make.value] for make in call.makes if make.origin is not RESULT)
    # Whatever is neither a product nor known to be simple usually takes a few passes.
    passes = _FOREIGN_PASSES if op.is_foreign else 3 if op.kind is Kind.OTHER else 1
    efficiency = _ATTENTION_EFFICIENCY if op.kind is Kind.ATTENTION else 1
    return Cost(
        speeds.seconds(count / efficiency, passes * (read + made), dtype),
        speeds.seconds(0, 3 * copies, dtype),
    )
