"""What a tape must know of the engines that shard weights. Their integrations register them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

# Takes what the engine noted of its fetches while a tape was recorded, and the weights which the
# tape read. Gives those whole, by id. Ranks read different ones, and must gather the same.
Gather = Callable[[list[Any], list[Any]], dict[int, Tensor]]


@dataclass(frozen=True, eq=False)
class Engine:
    package: str  # where the hooks come from that it puts on a module's outputs
    is_unit: Callable[[nn.Module], bool]  # it gathers this module's weights when that is called
    manages: Callable[[nn.Module], bool]  # this module's weights may be away
    transparent_nodes: tuple[str, ...] = ()  # its autograd nodes that pass a gradient on unchanged
    # For an engine that frees weights by swapping `.data`, which replay then gathers itself.
    marker: str = ""  # the attribute that it sets on them
    gather: Gather | None = None
    is_held: Callable[[Tensor], bool] | None = None  # such a weight, until the running block ends
    # By the name of a Function that it puts in a torch function's place: that one.
    plain_forms: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    prepare: Callable[[], bool] | None = None  # before each recording; whether it is in use


registered: list[Engine] = []
_prepared: list[Engine] = []
gathering: list[Engine] = []  # those with a marker, once in use: looking for one costs time


def prepare() -> None:
    for engine in registered:
        if engine.prepare and engine not in _prepared and engine.prepare():
            _prepared.append(engine)
            if engine.marker:
                gathering.append(engine)


def gatherer(parameter: Tensor) -> Gather | None:
    return next((each.gather for each in gathering if hasattr(parameter, each.marker)), None)


def may_leave(tensor: Tensor) -> bool:
    """Whether it is a weight that an engine may free before the running block ends."""
    owners = [each for each in gathering if hasattr(tensor, each.marker)]
    return not all(each.is_held and each.is_held(tensor) for each in owners)


def plain_form(function: type, args: tuple[Any, ...]) -> Callable[..., Any] | None:
    """Gives the torch function that an engine's Function stands for, if its weights are held.

    Every rank must choose alike, since the two give their gradients in different orders.
    """
    for engine in gathering:
        if (plain := engine.plain_forms.get(function.__name__)) is not None:
            weights = [each for each in args if hasattr(each, engine.marker)]
            return plain if weights and not any(map(may_leave, weights)) else None
    return None


def gather(fetched: list[Any], read: list[Any]) -> dict[int, Tensor]:
    found = [each.gather(fetched, read) for each in gathering if each.gather]
    return {key: whole for each in found for key, whole in each.items()}


def is_unit(module: nn.Module) -> bool:
    return any(engine.is_unit(module) for engine in registered)


def is_sharded(module: nn.Module) -> bool:
    """Whether its weights may be away while another block's backward runs."""
    return any(engine.is_unit(module) or engine.manages(module) for engine in registered)


def gathers_by_hand(module: nn.Module) -> bool:
    """Whether replay must gather this module's weights itself, on every rank alike."""
    return any(engine.gather and engine.is_unit(module) for engine in registered)
