"""What lazy logits know of each other, and how they all become real if one of them must."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from relight.compat import private
from relight.compat.guard import guarded
from relight.rows.lazy import LazyState, state_of, unseen_write
from relight.rows.loop import unobserved
from relight.rows.loss.head import HeadCall, Held, graft
from relight.rows.operation import as_tuple
from relight.rows.pending import Pending, Result, Value, calls_behind, given_to, run_whole


@dataclass(eq=False)
class LogitsState(LazyState):
    value: Result
    heads: tuple[HeadCall, ...]
    # Shared by all views of one memory: each call that was noted for one in place, and that one.
    writes: dict[Pending, Any] = field(default_factory=dict)
    is_grafted: bool = False

    @property
    def is_stale(self) -> bool:
        """Whether another view has been written since its own call."""
        return any(write.number > self.value.call.number for write in self.writes)

    def made_real(self, lazy: Tensor, cause: str) -> Tensor:
        if self.real is None and not (head := self.heads[0]).backward_has_run:
            head.room.goes_whole(head.logits, head.itemsize, cause)
        with torch.inference_mode(False), torch.enable_grad(), unobserved():
            if self.real is None:
                guarded(_make_real, _family_of(self))
            if not (self.is_grafted or is_ours(lazy)):
                self.real, self.is_grafted = graft(lazy, self.real), True
        assert self.real is not None
        return self.real


def is_ours(lazy: Tensor) -> bool:
    """Whether its calls tell how its gradient goes. An `apply` bound early escapes the patch."""
    with private.without_torch_function():
        return lazy.grad_fn is None or lazy.grad_fn.name() == "_LazyNodeBackward"


def check_unwritten(heads: tuple[HeadCall, ...]) -> None:
    if any(counter._version != version for head in heads for counter, version in head.versions):
        raise unseen_write()


def _family_of(state: LogitsState) -> list[Tensor]:
    heads, found = [*state.heads], dict[int, Any]()
    for head in heads:
        found |= {id(lazy): lazy for lazy in head.unmade()}
        heads += {each for x in found.values() for each in state_of(x).heads}.difference(heads)
    return [*found.values()]


def _make_real(family: list[Tensor]) -> None:
    """Computes all these logits at once, so that a later write or hook reaches them all."""
    states = list(map(state_of, family))
    writes = {call: func for each in states for call, func in each.writes.items()}
    ends = {each.value.call for each in states}
    calls, real = calls_behind([*ends, *writes]), dict[Value, Tensor]()
    heads = {head for each in states for head in each.heads}
    has_nodes = any(head.has_engine_nodes for head in heads)
    anchors = list(filter(is_ours, family)) if has_nodes else []
    for given in given_to(calls):
        assert isinstance(given, Held)
        if given.is_sharded:  # this backward comes before the engine's fetch
            given.witness.preserve()
        real[given] = given.checked(*anchors)

    def call(pending: Pending, args: Any, kwargs: Any) -> Any:
        results = as_tuple(writes.get(pending, pending.operation.template.func)(*args, **kwargs))
        for head in heads if results[0].requires_grad else ():
            head.versions.append((private.version_counter(results[0]), results[0]._version))
        return results

    run_whole(calls, ends, real, call)
    for each in states:
        each.real = real[each.value]
