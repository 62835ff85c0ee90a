"""Finding a model's repeated blocks."""

import dis
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# Lists by these names run in turn. Others inside a block, such as experts, run side by side.
_STAGE_LISTS = {"blocks", "block", "layers", "layer", "resnets", "attentions", "transformer_blocks"}
_STAGE_SHARE = 0.6
_CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_NO_CODE = (lambda: None).__code__
_FIX = "Name them with blocks=, as modules or module classes: blocks=[MyBlock]."


class NoBlocksError(ValueError):
    pass


def find_blocks(
    model: nn.Module, blocks: Any = None, heads: Iterable[nn.Module] = ()
) -> dict[str, nn.Module]:
    """The blocks by name, none inside another."""
    if blocks is not None:
        return _named_by_user(model, blocks)
    found = list(_repeated(model))
    if all(map(_is_one_convolution, found)):  # at most a stem
        found += _one_to_a_stage(model)
    found = found or list(_repeated_layers(model)) or list(_lone_members(model))
    if not found:
        raise NoBlocksError(f"relight found no repeated blocks in {type(model).__name__}. {_FIX}")
    # A stage may have just one block, of a class that repeats elsewhere.
    classes = {type(block) for block in found if _is_composite(block)} - set(_CONTAINERS)
    # Such a stage passes for a block itself, until it is seen beside the longer ones of its class.
    stages = {type(each) for each in model.modules() if type(each) in classes and _is_stage(each)}
    stages -= {type(block) for block in found if _declares_itself(block)}
    inner = tuple(classes - stages)
    chosen = {
        block
        for block in found
        if type(block) not in stages or not any(isinstance(m, inner) for m in block.modules())
    }
    chosen = set(_outermost(model, chosen, inner).values())
    if not any(map(_declares_itself, chosen)):  # or its library has said what the blocks are
        chosen.update(list(_large_others(model, {*chosen, *heads}, max(map(_weights, chosen)))))
    return _outermost(model, chosen)


def _large_others(module: nn.Module, taken: set[nn.Module], weights: int) -> Iterator[nn.Module]:
    """What does not repeat, such as an encoder before the stack and a decoder after it.

    A part is large if it has so many `weights`, or convolutions, whose results dwarf theirs.
    """
    for child in (each for each in module.children() if each not in taken):
        layers = list(_layers(child))
        is_large = (
            sum(isinstance(x, _CONVOLUTIONS) for x in layers) > 1 or _weights(child) >= weights
        )
        is_apart = taken.isdisjoint(child.modules()) and _is_sizeable(child)
        has_vocabulary = any(isinstance(x, nn.Embedding) for x in layers) or any(
            map(is_wide, layers[-1:])
        )
        if is_large and is_apart and not (has_vocabulary or _is_stage(child)):
            yield child
        else:
            yield from _large_others(child, taken, weights)


def is_wide(module: nn.Module) -> bool:
    """Whether it is a linear layer that gives more columns than it takes, as a head does."""
    own = vars(module)
    return bool(own.get("in_features") and own.get("out_features", 0) > own["in_features"])


def find_heads(model: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """The widest of the wide layers outside the blocks. Those that follow a block go first."""
    places, blocks = {module: place for place, module in enumerate(model.modules())}, list(blocks)
    wide = list(filter(is_wide, find_outer_leaves(model, blocks).values()))
    first = min(map(places.__getitem__, blocks))
    later = [each for each in wide if places[each] > first] or wide
    widest = max((vars(each)["out_features"] for each in later), default=0)
    return [each for each in later if each.out_features == widest]


def name_of_head(model: nn.Module, blocks: Iterable[nn.Module], head: nn.Module) -> str:
    name: str | None = next(
        (name for name, module in model.named_modules() if module is head), None
    )
    if name is None or any(head in x.modules() or x in head.modules() for x in blocks):
        raise ValueError(
            f"chunk_loss names a {type(head).__name__} that is no part of the model outside its "
            "blocks. Pass the model's own module that gives the logits."
        )
    return name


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
    return _outermost(model, chosen, tuple(x for x in given if isinstance(x, type)))


def _outermost(
    model: nn.Module, chosen: set[nn.Module], classes: tuple[type, ...] = ()
) -> dict[str, nn.Module]:
    """Gives the modules that are chosen or of these classes by name, but none inside another."""
    named = [each for each in model.modules() if isinstance(each, classes)]
    # A class names the model itself only if it names nothing else, as nn.Sequential easily would.
    chosen = chosen.union([each for each in named if each is not model] or named)
    found, inside = {}, set[nn.Module]()
    for name, module in model.named_modules():
        if module in chosen and module not in inside and _is_callable(module):
            inside.update(module.modules())
            found[name] = module
    return found


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    members, looped = _members(module), _names_in_loops(_code_of(module))
    for name, child in module.named_children():
        if _declares_itself(child) or (child in members and not _is_stage(child)):
            yield child
        elif found := list(_repeated(child)):
            yield from found
        elif name in looped and _is_sizeable(shared := _without_shells(child)):
            yield shared


def _walks_its_children(module: nn.Module) -> bool:
    """Whether its forward loops over its children, as a container's does."""
    return not {"children", "named_children"}.isdisjoint(_code_of(module).co_names)


def _code_of(module: nn.Module) -> CodeType:
    if _is_leaf(module) or not _is_callable(module):
        return _NO_CODE
    return getattr(inspect.unwrap(_forward_of(module)), "__code__", _NO_CODE)


@lru_cache(256)
def _names_in_loops(code: CodeType) -> frozenset[str]:
    """Lists the attributes that it reads in loops. Nothing else shows that a layer is shared."""
    steps = list(dis.get_instructions(code))
    jumps = [each for each in steps if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs]
    loops = [range(each.argval, each.offset) for each in jumps]  # empty unless it jumps back
    return frozenset(
        each.argval
        for each in steps
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and any(each.offset in x for x in loops)
    )


def _without_shells(module: nn.Module) -> nn.Module:
    """The one member of a list, and of a module that is only such a list."""
    while len(children := list(module.children())) == 1 and (
        not _is_callable(module) or not _is_callable(children[0])
    ):
        module = children[0]
    return module


def _lone_members(model: nn.Module) -> Iterator[nn.Module]:
    """Finds the members of lists of one, which are runs of blocks all the same."""
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and _is_sizeable(lone := _without_shells(module)):
            yield lone


def _one_to_a_stage(model: nn.Module) -> list[nn.Module]:
    """Blocks whose class repeats only from one container to the next."""
    lone = [
        item
        for module in model.modules()
        if isinstance(module, _CONTAINERS)
        for item in module.children()
        if _is_sizeable(item) and type(item) not in _CONTAINERS
    ]
    counts = Counter(map(type, lone))
    return [item for item in lone if counts[type(item)] > 1]


def _members(module: nn.Module) -> list[nn.Module]:
    """The blocks of a container in which some class of block repeats."""
    items: Iterable[nn.Module | None]
    if isinstance(module, _CONTAINERS):
        items = module.values() if isinstance(module, nn.ModuleDict) else module
    else:
        items = module.children() if _walks_its_children(module) else ()
    return _if_repeating([item for item in items if item is not None and _is_composite(item)])


def _if_repeating(members: list[nn.Module]) -> list[nn.Module]:
    return members if len(set(map(type, members))) < len(members) else []


def _inner_blocks(module: nn.Module) -> list[nn.Module]:
    """Finds a module's run of blocks. Single convolutions are only a residual branch."""
    members = _members(module)
    larger = [each for each in members if not _is_one_convolution(each)]
    return members if _if_repeating(larger) else []


def _is_stage(module: nn.Module) -> bool:
    """Whether it is mostly a run of smaller blocks."""
    only_chains = _forward_of(module) is nn.Sequential.forward or _walks_its_children(module)
    if not _is_callable(module) or (_members if only_chains else _inner_blocks)(module):
        return True
    inner = {
        block
        for name, child in module.named_children()
        if name in _STAGE_LISTS or isinstance(child, nn.Sequential)
        for block in _inner_blocks(child)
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


def _is_one_convolution(module: nn.Module) -> bool:
    """Whether it is one convolution, with or without a norm and an activation."""
    layers = list(_layers(module))
    return len(layers) == 1 and isinstance(layers[0], _CONVOLUTIONS)


def _is_sizeable(module: nn.Module) -> bool:
    return _is_callable(module) and len(list(_layers(module))) > 1


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """Finds the layers that multiply by a weight. One with a PEFT adapter counts once."""
    children = dict(module.named_children())
    if "base_layer" in children:
        yield children["base_layer"]
    elif isinstance(module, (nn.Linear, *_CONVOLUTIONS)) or any(
        not is_lazy(p) and p.dim() > 1 for p in module.parameters(recurse=False) if not children
    ):
        yield module
    else:
        for child in children.values():
            yield from _layers(child)


def _is_composite(module: nn.Module) -> bool:
    return not (_is_leaf(module) and type(module).__module__.startswith("torch."))


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _forward_of(module: nn.Module) -> Any:
    return vars(type(module)).get("forward") or getattr(type(module), "forward", None)


def _is_callable(module: nn.Module) -> bool:
    return callable(forward := _forward_of(module)) and forward is not nn.Module.forward


def _weights(module: nn.Module) -> int:
    return sum(
        getattr(p, "ds_numel", 0) or (1 if is_lazy(p) else p.numel()) for p in module.parameters()
    )
