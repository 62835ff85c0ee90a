"""A step's time as it ran, under stock checkpointing and compiled. For reports and forecasts."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from relight.compat.devices import Rates
from relight.ir.graph import Program
from relight.ir.layout import Layout
from relight.plan import costs
from relight.plan.profile import profile_of

_FUSED = 0.25  # of the time of pointwise work is left once it is compiled
_BACKWARD = 1.5  # times the pointwise work of forward
FUSED_PASSES = 3  # that eager mode makes over each value that compiled code leaves in registers
# The host's time in forward and in backward, in that of one call. Fitted to 17 kinds of model.
_CALL, _TRAINED_WEIGHT, _RAW_KERNEL = (1.1, 1.0), (1.35, 2.45), (10.6, 6.7)
_FUSED_CALL, _VIEW = 0.5, 0.35  # for what an outline's calls leave out, both ways
_HOOKS, _REPLAYED_CALL, _OFFLOADING = 1.1, 1.2, 100  # for a saved tensor, a call, and a block
_OWN_HOST, _TAPING_HOST, _COMPILED_HOST = 1.13, 1.4, 0.45  # of plain training's


class Fused(NamedTuple):
    """What a compiled block would do in eager mode, and its outline does not show."""

    calls: int = 0  # in all
    nbytes: float = 0  # of the values that would reach memory


class Clocks(NamedTuple):
    """The seconds that some blocks take on the host, and on the device."""

    host_forward: float = 0.0
    host_backward: float = 0.0
    forward: float = 0.0
    backward: float = 0.0

    def scaled(self, host: float = 1.0, device: float = 1.0) -> "Clocks":
        return Clocks(*[host * each for each in self[:2]], *[device * each for each in self[2:]])

    def with_kernels(self, forward: float, backward: float) -> "Clocks":
        return self._replace(forward=self.forward + forward, backward=self.backward + backward)

    def step_seconds(self, rates: Rates, between: float, on_the_host: float) -> float:
        """Gives the time of a step whose loss takes so long, of which the host spends so much.

        A card works while the host goes on, so the host's lead after forward carries over.
        """
        if not rates.runs_ahead:
            return sum(self) + between
        device = max(self.host_forward, self.forward) + max(between, on_the_host)
        host = min(self.host_forward + on_the_host, device)
        return max(host + self.host_backward, device + self.backward)


class Estimates(NamedTuple):
    own: Clocks
    stock: Clocks
    fast: Clocks  # with the same replay, compiled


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


@lru_cache(maxsize=8)
def _host_calls(layout: Layout, eager_calls: int, more_raw: int) -> list[float]:
    """Gives the host's work in plain forward, in plain backward, and in stock's hooks."""
    calls, hidden = layout.calls, sum(each.calls for each in layout.summaries.values())
    if layout.is_compiled:
        each = len(calls) + _FUSED_CALL * eager_calls + _VIEW * len(layout.views)
        return [each, each, each / 2]
    # Whether a weight's cast is on the tape depends on the budget, so none counts.
    of_weights = profile_of(layout).of_weights
    count = sum(call.makes[0].value not in of_weights for call in calls) + hidden
    saved = sum(value not in of_weights for _, value in layout.graph.saves) + hidden / 2
    trained = layout.weights & {x.value for call in calls for x in call.reads if x.requires_grad}
    raw = more_raw + sum(x.op.raw or x.op.is_foreign for x in calls if not x.op.summary)
    prices = zip(_CALL, _TRAINED_WEIGHT, _RAW_KERNEL, strict=True)
    return [*[a * count + b * len(trained) + c * raw for a, b, c in prices], _HOOKS * saved]


def of_block(
    layout: Layout,
    programs: Sequence[Program] | None,
    rates: Rates,
    scale: float = 1.0,
    fused: Fused = Fused(),  # noqa: B008
    offloads: bool = False,
    more_raw: int = 0,
) -> Estimates:
    """Estimates a block that replayed `programs`, on `scale` times the layout's batch.

    `programs` is None if it had no tape.
    `more_raw` of its calls stand for kernels that Python launches, as a quantised layer's does.
    """
    calls, graph = _calls_of(layout, rates), layout.graph
    product, backward, pointwise, eager, repeated = (
        scale * sum(x) for x in zip(*calls, strict=True)
    )
    eager += FUSED_PASSES * fused.nbytes / rates.bandwidth * layout.is_compiled
    steps = [x for each in programs or () for x in each.instructions]
    again = [calls[each.call] for each in steps if not each.stops_early]
    repeated += scale * sum(each.product for each in again)
    replayed = scale * sum(each.pointwise + (each.repeated > 0) * each.pointwise for each in again)
    # Stock stops its second run at the last tensor that is saved, before an MLP's last product.
    last = graph.saves[-1][0] - 1 if graph.saves and not layout.is_compiled else len(calls)
    second = product - scale * sum(each.product - each.repeated for each in calls[max(last, 0) :])
    ahead, back, hooks = (x * rates.per_call for x in _host_calls(layout, fused.calls, more_raw))
    own = product + pointwise, backward + repeated + _BACKWARD * pointwise + replayed
    stock = product + eager, backward + second + (1 + _BACKWARD) * eager
    fast = product + _FUSED * eager, backward + repeated + _FUSED * (_BACKWARD * eager + replayed)
    recording = (_OWN_HOST + _TAPING_HOST * (programs is not None)) * ahead
    more = (_REPLAYED_CALL * len(steps) + _OFFLOADING * offloads) * rates.per_call
    return Estimates(
        Clocks(recording, _OWN_HOST * back + more, *own),
        Clocks(ahead + hooks, ahead + hooks + back, *stock),
        Clocks(ahead, back, *fast).scaled(host=_COMPILED_HOST),
    )


def total(blocks: Iterable[Estimates]) -> Estimates:
    ways = zip(*blocks, strict=True)
    return Estimates(*[Clocks(*map(sum, zip(*each, strict=True))) for each in ways])
