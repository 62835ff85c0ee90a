"""A block's time as it ran, under stock checkpointing and compiled. For reports and forecasts."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from relight.compat.devices import Rates
from relight.ir.graph import Program
from relight.ir.layout import Layout
from relight.plan import costs
from relight.plan.costs import Duration

_FUSED = 0.25  # of the time of pointwise work is left once it is compiled
_BACKWARD = 1.5  # times the pointwise work of forward
# The host's time for one call, in that of a bare call of torch's.
_STOCK_FORWARD, _STOCK_BACKWARD = 3.0, 4.5


class Seconds(NamedTuple):
    own: float = 0.0
    kernels: float = 0.0  # of those, on the device
    forward_kernels: float = 0.0
    stock: float = 0.0
    fast: float = 0.0  # with the same replay, compiled


class _Call(NamedTuple):
    product: float
    its_backward: float
    pointwise: float
    eager_pointwise: float
    repeated: float  # the products that its own backward makes again


@lru_cache(maxsize=8)
def _calls_of(layout: Layout, rates: Rates) -> list[_Call]:
    found = []
    for call in layout.calls:
        (flops, backward), summary = costs.flops_in(layout, call), call.op.summary
        seconds = costs.price(layout, call, rates).seconds - rates.per_call
        if summary:
            each = costs.arithmetic(layout, call, rates, 1.0)
            eager = summary.eager_bytes / rates.bandwidth
            own = min(eager, summary.moved_bytes / rates.bandwidth)
            found.append(
                _Call(each * flops, each * backward, own, eager, each * summary.repeated_flops)
            )
        elif flops:
            found.append(_Call(seconds, seconds * backward / flops, 0, 0, 0))
        else:
            found.append(_Call(0, 0, seconds, seconds, 0))
    return found


def of_block(
    layout: Layout,
    programs: Sequence[Program] | None,
    rates: Rates,
    scale: float = 1.0,
    fused_bytes: float = 0,
) -> Seconds:
    """Estimates a block that replayed `programs`, on `scale` times the layout's batch."""
    calls, graph = _calls_of(layout, rates), layout.graph
    product, backward, pointwise, eager, repeated = (
        scale * sum(x) for x in zip(*calls, strict=True)
    )
    eager += 2 * fused_bytes / rates.bandwidth * layout.is_compiled
    again = [
        calls[x.call] for each in programs or () for x in each.instructions if not x.stops_early
    ]
    repeated += scale * sum(each.product for each in again)
    replayed = scale * sum(each.pointwise + (each.repeated > 0) * each.pointwise for each in again)
    count = len(calls) + sum(each.calls for each in layout.summaries.values())

    forward, is_taped = Duration(count * rates.per_call, product + pointwise), programs is not None
    replay = Duration(len(again) * rates.per_call, repeated + replayed) if is_taped else None
    in_backward, count_of_own = backward + _BACKWARD * pointwise, costs.calls_of(layout, count)
    own = costs.forward_seconds(rates, count_of_own, forward, is_taped)
    own += costs.backward_seconds(rates, count_of_own, in_backward, replay)
    kernels = forward.kernels + in_backward + repeated + replayed

    # Stock stops its second run at the last tensor that is saved, before an MLP's last product.
    last = graph.saves[-1][0] - 1 if graph.saves and not layout.is_compiled else len(calls)
    skipped = scale * sum(each.product - each.repeated for each in calls[max(last, 0) :])
    host = count * rates.per_call
    in_backward = backward + product - skipped + (1 + _BACKWARD) * eager
    stock = costs.together(rates, _STOCK_FORWARD * host, product + eager)
    stock += costs.together(rates, _STOCK_BACKWARD * host, in_backward)
    fast = product + backward + repeated + _FUSED * ((1 + _BACKWARD) * eager + replayed)
    return Seconds(own, kernels, forward.kernels, stock, costs.together(rates, 2 * host, fast))


def total(blocks: Sequence[Seconds]) -> Seconds:
    return Seconds(*map(sum, zip(*blocks, strict=True)))
