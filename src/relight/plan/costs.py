"""What a call costs in time, from its FLOPs and the bytes that it moves."""

from collections.abc import Sequence
from typing import NamedTuple

from relight.compat.devices import Rates, rates_of
from relight.ir.graph import Program
from relight.ir.layout import Layout
from relight.ir.op import Kind
from relight.ir.records import RESULT, Call, Geometry

# The host's time for one call of a block, in that of a bare call of torch's.
_FORWARD, _BACKWARD, _TAPING, _REPLAY_ON_A_CARD = 3.0, 2.5, 4.0, 2.0
_COMPILED_CALL = 0.4  # of the host's time for an eager one
_PER_TAPE, _RAW, _CHECKED = 120, 8, 40  # on a card: for a tape itself, and for replaying a Function
# By whether the device is a card, where such calls are single kernels.
_FOREIGN_PASSES = 10, 4  # somebody has written a kernel for it, and its check comes on top
_OTHER_PASSES = 3, 1
_ATTENTION_EFFICIENCY = 0.4, 0.6  # its share of a product's rate: softmax is not in its FLOPs


def arithmetic(layout: Layout, call: Call, rates: Rates, flops: float) -> float:
    """The seconds that so many of this call's FLOPs take."""
    is_half = _first_result(layout, call).dtype.itemsize <= 2
    efficiency = _ATTENTION_EFFICIENCY[rates.runs_ahead] if call.op.kind is Kind.ATTENTION else 1
    return flops / efficiency / (rates.half_flops if is_half else rates.single_flops)


def _kernel_seconds(rates: Rates, computing: float, nbytes: float) -> float:
    moving = nbytes / rates.bandwidth
    return rates.per_call + (max(computing, moving) if rates.runs_ahead else computing + moving)


def calls_of(layout: Layout, count: int) -> float:
    """How many eager calls cost the host as much as so many of this layout's."""
    return count * (_COMPILED_CALL if layout.is_compiled else 1)


class Cost(NamedTuple):
    seconds: float
    early_seconds: float  # if it stops as soon as it has saved its inputs


class Duration(NamedTuple):
    """Seconds, of which only the kernels' grow with the batch."""

    host: float
    kernels: float


def together(rates: Rates, host: float, kernels: float) -> float:
    """Gives the time of host and device together: the slower one's, and more if near."""
    return float((host**4 + kernels**4) ** 0.25) if rates.runs_ahead else host + kernels


def forward_seconds(rates: Rates, calls: float, forward: Duration, is_taped: bool) -> float:
    """Gives a block's forward time. `forward` is the time of replaying all its calls."""
    host = (_FORWARD + _TAPING * is_taped) * calls * rates.per_call
    if is_taped and rates.runs_ahead:
        host += _PER_TAPE * rates.per_call + 2 * (forward.host - calls * rates.per_call)
    return together(rates, host, forward.kernels)


def backward_seconds(rates: Rates, calls: float, own: float, replay: Duration | None) -> float:
    """Gives a block's backward time. `own` is its kernels', and no `replay` means no tape."""
    host = _BACKWARD * calls * rates.per_call
    if replay is None:
        replay = Duration(0, 0)
    elif rates.runs_ahead:
        host += (_PER_TAPE + calls) * rates.per_call + (_REPLAY_ON_A_CARD - 1) * replay.host
    host += replay.host
    return together(rates, host, own + replay.kernels)


def seconds_of(program: Program, costs: Sequence[Cost]) -> float:
    return sum(
        costs[each.call].early_seconds if each.stops_early else costs[each.call].seconds
        for each in program.instructions
    )


def duration_of(layout: Layout, program: Program, costs: Sequence[Cost]) -> Duration:
    rates, ops = (
        rates_of(layout.device_type),
        [layout.calls[x.call].op for x in program.instructions],
    )
    weights = [_CHECKED if op.is_foreign else _RAW if op.raw else 1 for op in ops]
    calls = sum(weights) if rates.runs_ahead else len(ops)
    return Duration(calls * rates.per_call, seconds_of(program, costs) - len(ops) * rates.per_call)


def _first_result(layout: Layout, call: Call) -> Geometry:
    make = next((each for each in call.makes if each.origin is RESULT), call.makes[-1])
    return layout.geometries[make.value]


def flops_in(layout: Layout, call: Call) -> tuple[float, float]:
    """Gives a call's FLOPs in forward, and in backward."""
    op = call.op
    if op.summary:
        return op.summary.flops, op.summary.backward_flops
    if op.flops is None:
        return 0.0, 0.0
    try:
        inputs = [layout.geometry_of(read).size for read in call.reads]
        count = op.flops(inputs, _first_result(layout, call).size)
    except (IndexError, ValueError):  # keywords or a wrapper's parts put its tensors out of order
        return 0.0, 0.0
    gradients = sum(r.requires_grad for r in call.reads) if op.gradients is None else op.gradients
    return count, count * (2.5 if op.kind is Kind.ATTENTION else min(2, gradients))


def price(layout: Layout, call: Call, rates: Rates | None = None) -> Cost:
    op, sizes, rates = call.op, layout.sizes, rates or rates_of(layout.device_type)
    computing = arithmetic(layout, call, rates, flops_in(layout, call)[0])
    if summary := op.summary:
        seconds = _kernel_seconds(rates, computing, summary.moved_bytes)
        seconds += summary.rounds * summary.calls * rates.per_call
        return Cost(seconds, seconds)
    read = sum(min(layout.geometry_of(each).nbytes, sizes[each.value]) for each in call.reads)
    made = sum(sizes[make.value] for make in call.makes)
    copies = sum(sizes[make.value] for make in call.makes if make.origin is not RESULT)
    # Whatever is neither a product nor known to be simple usually takes a few passes.
    on_card = rates.runs_ahead
    passes = _OTHER_PASSES[on_card and op.pure] if op.kind is Kind.OTHER else 1
    passes = _FOREIGN_PASSES[on_card] if op.is_foreign else passes
    seconds = _kernel_seconds(rates, computing, passes * (read + made))
    return Cost(seconds, _kernel_seconds(rates, 0, 3 * copies))
