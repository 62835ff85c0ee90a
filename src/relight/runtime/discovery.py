"""Finding a model's repeated blocks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# Lists by these names run in turn. Others inside a block, such as experts, run side by side.
_STAGE_LISTS = {"blocks", "block", "layers", "layer", "resnets", "attentions", "transformer_blocks"}
_STAGE_SHARE = 0.6
_FIX = "Name them with blocks=, as modules or module classes: blocks=[MyBlock]."


class NoBlocksError(ValueError):
    pass


def find_blocks(model: nn.Module, blocks: Any = None) -> dict[str, nn.Module]:
    """The blocks by name, none inside another."""
    if blocks is not None:
        return _named_by_user(model, blocks)
    found = list(_repeated(model)) or list(_repeated_layers(model))
    if not found:
        raise NoBlocksError(f"relight found no repeated blocks in {type(model).__name__}. {_FIX}")
    # A stage may have just one block, of a class that repeats elsewhere.
    classes = tuple({type(block) for block in found if _is_composite(block)} - set(_CONTAINERS))
    return dict(_outermost(model, set(found), classes))


def find_outer_leaves(model: nn.Module, blocks: Iterable[nn.Module]) -> dict[str, nn.Module]:
    """The leaf modules outside every block, such as the embedding and the head."""
    inside = {module for block in blocks for module in block.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if module not in inside and _is_leaf(module) and _is_callable(module)
    }


def _named_by_user(model: nn.Module, blocks: Any) -> dict[str, nn.Module]:
    if isinstance(blocks, nn.ModuleDict):
        blocks = blocks.values()
    many = isinstance(blocks, Iterable) and not isinstance(blocks, str)
    given, modules = list(blocks) if many else [blocks], set(model.modules())
    if not given:
        raise ValueError("blocks is empty. Name at least one block, or leave the argument out.")
    for item in given:
        if isinstance(item, type) and issubclass(item, nn.Module):
            if not any(isinstance(module, item) for module in modules):
                raise ValueError(
                    f"blocks names the class {item.__name__}, but the model has no such module. "
                    "print(model) shows the classes that it has."
                )
        elif not isinstance(item, nn.Module):
            raise TypeError(
                f"blocks takes modules or module classes, not {item!r}. "
                "For a name, pass model.get_submodule(name)."
            )
        elif item not in modules:
            raise ValueError(
                f"blocks names a {type(item).__name__} that is not in the model. Pass the model's "
                "own submodules, not those of a copy."
            )
    chosen = {
        block
        for item in given
        if isinstance(item, nn.Module)
        for block in ([item] if _is_callable(item) else item.children())
    }
    return dict(_outermost(model, chosen, tuple(x for x in given if isinstance(x, type))))


def _outermost(
    model: nn.Module, chosen: set[nn.Module], classes: tuple[type, ...]
) -> Iterator[tuple[str, nn.Module]]:
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in inside or not _is_callable(module):
            continue
        # A class does not name the model itself, as nn.Sequential easily would.
        if module in chosen or (
            isinstance(module, classes) and (name or _is_alone(model, classes))
        ):
            inside.update(module.modules())
            yield name, module


def _is_alone(model: nn.Module, classes: tuple[type, ...]) -> bool:
    return not any(isinstance(module, classes) for module in model.modules() if module is not model)


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    members = _members(module)
    for child in module.children():
        if _declares_itself(child) or (child in members and not _is_stage(child)):
            yield child
        else:
            yield from _repeated(child)


def _members(module: nn.Module) -> list[nn.Module]:
    """The blocks of a container in which some class of block repeats."""
    if not isinstance(module, _CONTAINERS):
        return []
    items = module.values() if isinstance(module, nn.ModuleDict) else module
    members = [item for item in items if item is not None and _is_composite(item)]
    return members if len(set(map(type, members))) < len(members) else []


def _is_stage(module: nn.Module) -> bool:
    """Whether it is mostly a run of smaller blocks."""
    if not _is_callable(module) or _members(module):
        return True
    inner = {
        block
        for name, child in module.named_children()
        if name in _STAGE_LISTS or isinstance(child, nn.Sequential)
        for block in _members(child)
    }
    return bool(inner) and sum(map(_weights, inner)) >= _STAGE_SHARE * _weights(module)


def _repeated_layers(model: nn.Module) -> Iterator[nn.Module]:
    """A flat run of torch's own layers, where each layer has to serve as a block."""
    for module in model.modules():
        if isinstance(module, nn.Sequential | nn.ModuleList):
            counts = Counter(type(item) for item in module if item is not None and _weights(item))
            if max(counts.values(), default=0) >= 3:
                yield from module.children()


def _declares_itself(module: nn.Module) -> bool:
    return any(cls.__name__ == "GradientCheckpointingLayer" for cls in type(module).__mro__)


def _is_composite(module: nn.Module) -> bool:
    return not (_is_leaf(module) and type(module).__module__.startswith("torch."))


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _is_callable(module: nn.Module) -> bool:
    forward = vars(type(module)).get("forward") or getattr(type(module), "forward", None)
    return callable(forward) and forward is not nn.Module.forward


def _weights(module: nn.Module) -> int:
    return sum(
        getattr(p, "ds_numel", 0) or (1 if is_lazy(p) else p.numel()) for p in module.parameters()
    )
