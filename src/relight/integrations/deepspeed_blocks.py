"""ZeRO-3 gathers a block's weights at once, for tiles, whose stretches cross its modules.

Ranks must gather alike, and only some of them may tile. So `tile=True` decides it, and no batch.
DeepSpeed's own leaf modules would not do: they must be named before the engine starts, and reduce
their gradients by a hook on their inputs, of which a first layer's may need no gradient.
"""

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from relight.model.forward import wrapper_of

_BACKWARD_HOOKS = "pre_bwd_fn", "post_bwd_fn"  # the Functions that fetch and release in backward

_blocks: set[int] = set()  # by the number that ZeRO-3 gives a module
_witnesses: WeakKeyDictionary[nn.Module, list[Tensor]] = WeakKeyDictionary()


def is_held(weight: Any) -> bool:
    """Whether it stays until the block that is running ends."""
    return not _blocks.isdisjoint(weight.ds_active_sub_modules)


def is_covered(module: nn.Module) -> bool:
    """Whether a block around it has gathered its weights. Then its own hooks must do nothing."""
    return bool(_blocks) and any(map(is_held, _witnesses.get(module, ())))


def widen_if_tiled(offload: Any, block: Any) -> None:
    """Before ZeRO-3 fetches for a module."""
    wrapper = wrapper_of(block)
    if wrapper is None or wrapper.kind != "block" or not wrapper.manager.options.tile:
        return
    from deepspeed.utils import set_z3_leaf_module, z3_leaf_module

    if block.ds_id in _blocks and z3_leaf_module(block):
        return
    inner = [each for each in block.modules() if each is not block and "ds_id" in vars(each)]
    weight = next(block.parameters(), None)
    if weight is None or not all(name in vars(x) for x in inner for name in _BACKWARD_HOOKS):
        return
    # Its trace expects the weights one module at a time, and no public call drops it.
    if not hasattr(coordinator := offload.get_param_coordinator(), "_invalidate_trace"):
        return
    if coordinator.is_complete_trace():
        coordinator._invalidate_trace()
    for module in inner:
        _witnesses.setdefault(module, []).append(weight)
        for name in _BACKWARD_HOOKS:
            vars(module)[name] = _UnlessCovered(module, vars(module)[name])
    set_z3_leaf_module(block, True)
    _blocks.add(block.ds_id)


class _UnlessCovered:
    def __init__(self, module: nn.Module, function: Any) -> None:
        self._module, self._function = module, function

    def apply(self, tensor: Tensor) -> Any:
        return tensor if is_covered(self._module) else self._function.apply(tensor)
